"""`Tool` and `@tool`: a function, what a model is told about it, and calling it for that model."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import itertools
import re
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypeVar, overload

from microcrew import _sync
from microcrew._attachments import Attachment
from microcrew._messages import FromTheRun, ToolResult, ToolSpec
from microcrew._values import is_secret, show, valid_unicode, without
from microcrew.errors import ToolError, describe

if TYPE_CHECKING:
    from microcrew._core.scheduler import Scope
    from microcrew._schemas import Arguments

T = TypeVar("T")

Input: TypeAlias = Annotated[T, FromTheRun()]
"""A tool's parameter that the run's input or dependency of that name fills, and that a model never sees."""


# `Tool` and `@tool`: a function together with what a model needs to know to call it.


class _Default(float):
    """A default that can be told from the same number when it is given."""


TIMEOUT = _Default(300)
Approve = bool | Callable[..., Any]


class Tool:
    """A function that a model may call. It is callable as `fn` is. See `tool` for `approve` and `timeout`."""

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
        from microcrew._schemas import Arguments

        return Arguments.of_schema(self.parameters)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in their declared types, or a `ToolError` that says what is wrong with them."""
        return self.reader.read(arguments)

    def run(self, /, **kwargs: Any) -> Any:
        """Check the arguments and call the function, sync or async. Returns its value, or raises its error."""
        value = self.fn(**self.check(kwargs))
        return _sync.wait(lambda: value) if inspect.iscoroutine(value) else value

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
                return bool(await _sync.call(self.approve, **given))
        except Exception:
            return True


class CompositeTool(Tool):
    """A tool that runs as a node does, so that the calls it makes are journalled one by one."""

    async def run_within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        """Do the work as the caller's `number`th tool call. A `ToolError` goes to the model."""
        raise NotImplementedError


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
        from microcrew._foreign_tools import ForeignTool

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

    from microcrew._schemas import Arguments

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


# Turning whatever was given as `tools=` into tools.


def listed(tools: Any) -> list[Any]:
    """One or several tools as a list. Functions and nodes become tools; a toolkit is opened only when needed."""
    if tools is None:
        return []
    return [_adopt(item) for item in (tools if isinstance(tools, list | tuple) else [tools])]


def _adopt(item: Any) -> Any:
    if isinstance(item, Tool):
        return item
    if hasattr(type(item), "toolset") and hasattr(item, "as_tool"):  # a node
        return item.as_tool()
    if is_foreign(item):
        return tool(item)
    if hasattr(type(item), "tools") or "tools" in getattr(item, "__dict__", ()):
        if isinstance(item, type):
            raise ToolError(f"{item.__name__} is a toolkit's class. Give an instance: {item.__name__}(...).")
        return item
    if not callable(item):
        raise ToolError(f"{item!r} can't be a tool. Give a function, a Tool, a toolkit, an agent or a crew.")
    return tool(item)


def by_name(tools: list[Any]) -> dict[str, Tool]:
    """The tools on offer now. A toolkit's may change between rounds."""
    found: dict[str, Tool] = {}
    for one in _unpacked(tools):
        namesake = found.get(one.name)
        if namesake and namesake.fn != one.fn and one.named_after not in ("", namesake.named_after):
            one = _told_apart(one)
        first = found.setdefault(one.name, one)
        if first.fn != one.fn:
            raise ToolError(
                f"Two tools are named {one.name!r}. Rename one, with @tool(name=...) or a node's as_tool(name=...)."
            )
        if one.approve is True or not first.approve:  # Of one tool given twice, the one that asks more wins.
            found[one.name] = one
    return found


def _unpacked(tools: list[Any]) -> Iterator[Tool]:
    for index, item in enumerate(tools):
        item = tools[index] = _adopt(item)  # the list is public, and may have been added to
        if isinstance(item, Tool):
            yield item
        else:
            yield from _unpacked(list(item.tools))


def _told_apart(one: Tool) -> Tool:
    """A tool whose node's name differs from another's only in what services refuse, such as Chinese characters."""
    renamed = copy.copy(one)
    renamed.name = f"{one.name[:55]}_{zlib.crc32(ascii(one.named_after).encode()):08x}"
    return renamed


# Calling a tool's function for a model, which is told of a failure instead of being stopped by it.

MAX_ITEMS = 100_000  # A tool may yield this many.
_CREDENTIAL = re.compile("token|key|secret|passw|auth|credential|cookie", re.IGNORECASE)


class Secrets(NamedTuple):
    """The texts that are blanked out of what a tool or a step says.

    A dependency such as a user's name may rightly be part of a result, so only a credential is taken out of those.
    """

    in_results: list[str]
    in_errors: list[str]

    @classmethod
    def among(cls, deps: Mapping[str, Any], inputs: Mapping[str, Any]) -> Secrets:
        marked = [str(value.get_secret_value()) for value in (*deps.values(), *inputs.values()) if is_secret(value)]
        texts = {name: value for name, value in deps.items() if isinstance(value, str)}
        credentials = [text for name, text in texts.items() if _CREDENTIAL.search(name)]
        return cls(marked + credentials, [*marked, *texts.values()])


class Attempt:
    """One call of a tool's function. It goes on after its time-out, so that a repeat can get its result."""

    def __init__(self, tool: Tool, arguments: dict[str, Any], secrets: Secrets) -> None:
        self._tool, self._arguments, self._secrets = tool, arguments, secrets
        self._thread: Future[Any] | None = None
        self._work = asyncio.ensure_future(self._run())

    async def result(self, left_running: Callable[[Future[Any]], None] | None = None) -> ToolResult:
        """If this is cancelled and the function can't be stopped, `left_running` gets the result to come."""
        try:
            await asyncio.wait([self._work], timeout=self._tool.timeout)
        except asyncio.CancelledError:
            try:
                if self._work.cancel():
                    await asyncio.wait([self._work])
            finally:
                if left_running and (outcome := self._outcome_to_come()):
                    left_running(outcome)
            raise
        return self._work.result() if self._work.done() else self._tool.too_late

    def cancel(self) -> None:
        self._work.cancel()

    def _outcome_to_come(self) -> Future[Any] | None:
        if self._work.done() and not self._work.cancelled():  # It ended just as it was cancelled.
            ended: Future[Any] = Future()
            ended.set_result(self._work.result())
            return ended
        if self._thread:
            _sync.settle_after(self._thread, self._tool.timeout, self._tool.too_late)
        return self._thread

    async def _run(self) -> ToolResult:
        fn, reader = self._tool.fn, self._tool.reader
        try:
            if not inspect.iscoroutinefunction(fn):
                self._thread = _sync.start(self._call_blocking)
                return await self._finish(await _sync.result_of(self._thread))
            if reader.may_block:
                return await self._finish(fn(**await _sync.call(reader.read, self._arguments)))
            return await self._finish(fn(**reader.read(self._arguments)))
        except Exception as error:
            return self._failure(error)

    def _call_blocking(self) -> Any:
        """The result, or else the async work that the function has returned."""
        try:
            value = self._tool.fn(**self._tool.reader.read(self._arguments))
            if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
                return value
            return self._shown(value)
        except Exception as error:
            return self._failure(error)

    async def _finish(self, value: Any) -> ToolResult:
        with _sync.contained():
            if inspect.isawaitable(value):
                value = await value
            if isinstance(value, AsyncIterator):
                items = []
                async for item in value:
                    items.append(item)
                    _check_count(items)
                value = items
        if isinstance(value, Iterator):
            return await _sync.result_of(_sync.start(lambda: self._shown(value)))
        return self._shown(value)

    def _shown(self, value: Any) -> ToolResult:
        result = result_of(value)
        if not self._secrets.in_results:
            return result
        return replace(result, text=without(self._secrets.in_results, result.text))

    def _failure(self, error: Exception) -> ToolResult:
        text = valid_unicode(f"Error: {without(self._secrets.in_errors, describe(error))}")
        return ToolResult(text, failed=True, raised=not isinstance(error, ToolError))


def result_of(value: Any) -> ToolResult:
    """What a model is shown of a tool's value."""
    if isinstance(value, ToolResult):
        return value
    if isinstance(value, Iterator):
        value = list(itertools.islice(value, MAX_ITEMS + 1))
        _check_count(value)
    attachments: list[Attachment] = []
    text = "Done." if value is None else show(value, attachments)
    return ToolResult(text, attachments=tuple(attachments))


def _check_count(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise ToolError(f"The tool gave more than {MAX_ITEMS:,} items. Ask it for fewer.")
