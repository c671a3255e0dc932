"""`Tool` and `@tool`: a function together with what a model needs to know to call it."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, overload

from microcrew import bridge
from microcrew.records.calls import ToolResult
from microcrew.records.errors import ToolError
from microcrew.records.messages import ToolSpec
from microcrew.tools.attempt import Attempt, Secrets

if TYPE_CHECKING:
    from microcrew.tools.arguments import Arguments


class _Default(float):
    """A default that can be told from the same number when it is given."""


TIMEOUT = _Default(300)
Approve = bool | Callable[..., Any]


class Tool:
    """A function that a model may call. See `tool` for `approve` and `timeout`."""

    named_after = ""  # the node whose name this one's was made from
    run_inputs: Mapping[str, bool] = {}  # the `Input` parameters, and whether each is required
    _bound_to: tuple[object, str] | None = None  # for a method: the instance, and the attribute's name
    _attribute = ""

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        fn: Callable[..., Any],
        *,
        approve: Approve = False,
        timeout: float | None = TIMEOUT,
    ) -> None:
        self.name, self.description, self.parameters, self.fn = _valid(name), description, parameters, fn
        self.approve, self.timeout = approve, timeout

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        """Bind a tool that was declared on a method."""
        if instance is None or not _is_method(self.fn):
            return self
        bound = copy.copy(self)
        bound.fn = self.fn.__get__(instance, owner)
        vars(bound)["__wrapped__"] = bound.fn  # whose signature has no `self`
        bound._bound_to = (instance, self._attribute)
        return bound

    def __setattr__(self, name: str, value: Any) -> None:
        """After `kit.method.approve = True` the instance keeps this very tool, or the next access would not ask."""
        super().__setattr__(name, value)
        if name == "approve" and self._bound_to:
            instance, attribute = self._bound_to
            vars(instance)[attribute] = self

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.parameters)

    @functools.cached_property
    def reader(self) -> Arguments:
        """Reads what a model sent as the function's arguments."""
        from microcrew.tools.arguments import Arguments

        return Arguments.of_schema(self.parameters)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in their declared types, or a `ToolError` that says what is wrong with them."""
        return self.reader.read(arguments)

    def run(self, /, **kwargs: Any) -> Any:
        """Check the arguments and call the function, sync or async. Returns its value, or raises its error."""
        value = self.fn(**self.check(kwargs))
        return bridge.wait(lambda: value) if inspect.iscoroutine(value) else value

    async def attempt(self, arguments: dict[str, Any]) -> ToolResult:
        """Call the function as for a model: a failure is a result too."""
        attempt = Attempt(self, arguments, Secrets.among({}, arguments))
        try:
            return await attempt.result()
        finally:
            attempt.cancel()

    @property
    def too_late(self) -> ToolResult:
        text = f"Error: {self.name} gave no result within {self.timeout or 0:g} s. The call may have taken effect."
        return ToolResult(text, failed=True, timed_out=True)

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        """What the `approve` function says of a call. If it raises or hangs, a person is asked."""
        if not callable(self.approve):
            return bool(self.approve)
        try:
            given = dict.fromkeys(self.reader.optional) | self.reader.defaults | self.check(arguments)
            if (wanted := _named_parameters(self.approve)) is not None:
                given = {name: given[name] for name in wanted if name in given}
            async with asyncio.timeout(self.timeout):
                return bool(await bridge.call(self.approve, **given))
        except Exception:
            return True


@overload
def tool(
    fn: Callable[..., Any], /, *, name: str | None = ..., approve: Approve = ..., timeout: float | None = ...
) -> Tool: ...
@overload
def tool(
    *, name: str | None = ..., approve: Approve = ..., timeout: float | None = ...
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    approve: Approve = False,
    timeout: float | None = TIMEOUT,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a function or method: its annotations give the schema, and its docstring the description.

    Args:
        name: By default the function's.
        approve: `True` asks a person before each call. A function takes any of the tool's parameters by name, and a
            person is asked only if it returns true, or raises.
        timeout: Seconds after which the model is told that there is no result yet.
    """
    if fn is None:
        return lambda fn: tool(fn, name=name, approve=approve, timeout=timeout)
    if is_foreign(fn):
        from microcrew.tools.foreign import ForeignTool

        foreign = ForeignTool(fn)
        fn = Tool(foreign.name, foreign.description, foreign.parameters, foreign)
    if not callable(fn):
        raise ToolError(f"@tool takes a function, not {fn!r}. To name the tool, write @tool(name=...).")
    made = copy.copy(fn) if isinstance(fn, Tool) else _of_function(fn, name)
    made._bound_to = None
    if name:
        made.name, made.named_after = _valid(name), ""
    wrapped = _tools_in(fn)  # What is not given again stays, so wrapping a tool never takes its approval away.
    made.approve = approve or next((one.approve for one in wrapped if one.approve), False)
    made.timeout = wrapped[0].timeout if wrapped and timeout is TIMEOUT else timeout
    if callable(approve):
        _check_approve(made, approve)
    return made


def _check_approve(made: Tool, approve: Callable[..., Any]) -> None:
    known = [*made.parameters.get("properties", ()), *made.run_inputs]
    for name, required in (_named_parameters(approve) or {}).items():
        if required and name not in known:
            raise ToolError(f"The approve= of {made.name!r} takes {name!r}. Name the tool's own: {', '.join(known)}.")


def _named_parameters(fn: Callable[..., Any]) -> dict[str, bool] | None:
    """Each parameter's name, and whether it is required. None if the function takes any name."""
    parameters = inspect.signature(fn).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {one.name: one.default is one.empty for one in parameters if one.kind is not one.VAR_POSITIONAL}


def is_foreign(item: Any) -> bool:
    """Whether it is a tool of LangChain or CrewAI, or the class of one."""
    return hasattr(item, "args_schema") or "args_schema" in getattr(item, "__pydantic_fields__", ())


def _of_function(fn: Callable[..., Any], name: str | None) -> Tool:
    import docstring_parser

    from microcrew.tools.arguments import Arguments

    source, fixed = (fn.func, fn.keywords) if isinstance(fn, functools.partial) else (fn, {})
    doc = docstring_parser.parse(inspect.getdoc(source) or "")
    notes = {parameter.arg_name: parameter.description for parameter in doc.params if parameter.description}
    parameters = [parameter for parameter in inspect.signature(fn).parameters.values() if parameter.name not in fixed]
    reader = Arguments.of_function(fn, parameters[1:] if _is_method(fn) else parameters, notes)
    name = name or getattr(source, "__name__", type(source).__name__)
    made = Tool(name, (doc.description or "").strip(), reader.schema(), fn)
    made.reader, made.run_inputs = reader, reader.run_inputs
    functools.update_wrapper(made, fn, updated=())
    return made


def _tools_in(fn: Any) -> list[Tool]:
    """The tools that `fn` is or wraps, outermost first."""
    found = []
    while fn is not None:
        if isinstance(fn, Tool):
            found.append(fn)
        fn = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__wrapped__", None)
    return found


def tool_name(text: str) -> str:
    """The nearest name that services accept."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_")[:64] or f"tool_{text.encode().hex()[:32]}"


def _valid(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ToolError(
            f"Services refuse the tool name {name!r}. Give one of up to 64 ASCII letters, digits, _ and -, "
            "with @tool(name=...)."
        )
    return name


def _is_method(fn: Callable[..., Any]) -> bool:
    """Whether `fn` was written in a class and still waits for its `self`."""
    return inspect.isfunction(fn) and next(iter(inspect.signature(fn).parameters), "") == "self"
