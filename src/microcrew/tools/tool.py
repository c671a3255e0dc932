"""`Tool` and `@tool`: a function together with what a model needs to know to call it."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from microcrew import bridge
from microcrew.records.calls import ToolResult
from microcrew.records.codec import as_text, valid_unicode
from microcrew.records.errors import ToolError, describe
from microcrew.records.messages import ToolSpec

if TYPE_CHECKING:
    from microcrew.tools.schema import Arguments

TIMEOUT = 300.0


class Tool:
    """A function that a model may call. `approve=True` asks a person first; `timeout` is in seconds."""

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        fn: Callable[..., Any],
        *,
        approve: bool = False,
        timeout: float | None = TIMEOUT,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ToolError(
                f"Services refuse the tool name {name!r}. Give one of up to 64 ASCII letters, digits, _ and -, "
                "with @tool(name=...)."
            )
        self.name, self.description, self.parameters, self.fn = name, description, parameters, fn
        self.approve, self.timeout = approve, timeout

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        """Bind a tool that was declared on a method."""
        if instance is None or not _is_method(self.fn):
            return self
        bound = copy.copy(self)
        bound.fn = self.fn.__get__(instance, owner)
        return bound

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.parameters)

    @functools.cached_property
    def _arguments(self) -> Arguments:
        from microcrew.tools.schema import Arguments

        return Arguments.of_schema(self.parameters)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in their declared types, or a `ToolError` that says what is wrong with them."""
        return self._arguments.read(arguments)

    def run(self, /, **kwargs: Any) -> Any:
        """Check the arguments and call the function, sync or async. Returns its value, or raises its error."""
        value = self.fn(**self.check(kwargs))
        return bridge.wait(lambda: value) if inspect.iscoroutine(value) else value

    async def attempt(self, arguments: dict[str, Any]) -> ToolResult:
        """Call the function for a model, which is told of a failure instead of being stopped by it."""
        limit = asyncio.timeout(self.timeout)
        try:
            async with limit:
                value = await bridge.call(self.fn, **self.check(arguments))
            return ToolResult("Done." if value is None else as_text(value))
        except Exception as error:
            cause = f"{self.name} gave no result within {self.timeout:g} s." if limit.expired() else describe(error)
            return ToolResult(valid_unicode(f"Error: {cause}"), failed=True)


@overload
def tool(
    fn: Callable[..., Any], /, *, name: str | None = ..., approve: bool = ..., timeout: float | None = ...
) -> Tool: ...
@overload
def tool(
    *, name: str | None = ..., approve: bool = ..., timeout: float | None = ...
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    approve: bool = False,
    timeout: float | None = TIMEOUT,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a function or method: its annotations give the schema, and its docstring the description."""
    if fn is None:
        return lambda fn: tool(fn, name=name, approve=approve, timeout=timeout)
    if not callable(fn):
        raise ToolError(f"@tool takes a function, not {fn!r}. To name the tool, write @tool(name=...).")
    import docstring_parser

    from microcrew.tools.schema import Arguments, json_schema

    source = fn.func if isinstance(fn, functools.partial) else fn
    fixed = fn.keywords if isinstance(fn, functools.partial) else {}
    doc = docstring_parser.parse(inspect.getdoc(source) or "")
    parameters = [p for p in inspect.signature(fn).parameters.values() if p.name not in fixed][_is_method(fn) :]
    arguments = Arguments.of_function(fn, parameters, {p.arg_name: p.description for p in doc.params if p.description})
    schema = {"required": [], **json_schema(arguments.adapter)}
    schema.pop("additionalProperties", None)
    name = name or getattr(source, "__name__", type(source).__name__)
    made = Tool(name, (doc.description or "").strip(), schema, fn, approve=approve, timeout=timeout)
    made._arguments = arguments
    functools.update_wrapper(made, fn, updated=())
    return made


def _is_method(fn: Callable[..., Any]) -> bool:
    """Whether `fn` was written in a class and still waits for its `self`."""
    return inspect.isfunction(fn) and next(iter(inspect.signature(fn).parameters), "") == "self"
