"""The kinds of call that a node makes. Each knows its own key, its outcome and its events."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from microcrew import _sync, events
from microcrew._core.graph import Plan
from microcrew._messages import (
    ZERO_USAGE,
    ModelRequest,
    NodePath,
    Question,
    Reply,
    ToolResult,
    Usage,
    address,
    after_edit,
    permission_for,
)
from microcrew._models.client import ModelClient
from microcrew._models.llm import LLMLike
from microcrew._values import Codec, adapter, as_text, canonical, clip, is_secret, jsonable, secrets_in, without
from microcrew.errors import NodeError, ToolError, describe
from microcrew.events import Emit
from microcrew.tools import Attempt, Secrets, Tool

if TYPE_CHECKING:
    from microcrew._core.journal import Key, NodeKeys

T = TypeVar("T")
MISSING: Any = object()  # No outcome is recorded.
LONGEST_SHOWN = 2_000  # A question shows this many characters of a row or an `Input`.


@dataclass(frozen=True)
class Row:
    """The item of a map that a node works on. `content` is the same for as long as it counts as the same row."""

    item: Any
    content: str
    # For a table or an evaluation. With a new `salt`, its tools and steps run again, but no model call.
    salt: str = ""
    # If this is a list, each tool call of the row joins it, so that the row can forget those that raised.
    tool_calls: list[tuple[str, Key, ToolResult]] | None = None


@dataclass(eq=False, slots=True)
class Resources:
    """What the machine that makes a call has for it."""

    client: ModelClient
    tool_slots: AbstractAsyncContextManager[Any]
    emit: Emit
    overdue: dict[str, Attempt]  # The tool calls that outlasted their time-out, by their `call_id`.
    copy: Callable[[Any], Any] = lambda value: value  # Gives the user's code an argument that it may change.
    # It is told of a thread that goes on after its call was cancelled. The future gets the outcome.
    left_running: Callable[[Future[Any]], None] | None = None


class Call(Generic[T]):
    """Something with an effect or a cost, whose outcome is a `T`."""

    path: NodePath
    returns: ClassVar[Any] = Any
    mutable_outcome: ClassVar[bool] = False

    def key(self, keys: NodeKeys) -> list[str]:
        """All that decides the outcome, as JSON in pieces. Stored runs depend on this staying as it is."""
        raise NotImplementedError

    def execute(self, resources: Resources) -> Awaitable[T]:
        raise NotImplementedError

    def completed(self, value: T) -> T:
        """The outcome, given what the user's function gave."""
        return value

    def dump(self, outcome: T) -> str:
        return json.dumps(jsonable(outcome))

    def load(self, text: str) -> T:
        """Raises a `ValueError` if the text does not fit, as after a step's return type has changed."""
        outcome: T = adapter(self.returns).validate_python(json.loads(text))
        return outcome

    def report_end(self, emit: Emit, outcome: T, reused: bool) -> None:
        pass

    def usage(self, outcome: T) -> Usage:
        return ZERO_USAGE

    def is_attempt_at_answer(self) -> bool:
        """Whether it is a try at an agent's answer. If the agent gives up, its last run of these is forgotten."""
        return False

    def bound_to(self, plan: Plan | None) -> Self:
        """With the model, code and deps of its node's plan. With None it is plain data, for another machine."""
        return self


@dataclass(eq=False)
class AskModel(ModelRequest, Call[Reply]):
    """A request, and the setting that says which model gets it."""

    llm: LLMLike = field(kw_only=True)
    reported: int = field(default=0, kw_only=True)  # How many of the messages earlier events have told.
    identity: str = field(default="", kw_only=True)  # What counts of the model in the key. The run fills it in.
    returns = Reply

    def key(self, keys: NodeKeys) -> list[str]:
        tools = canonical([[tool.name, tool.description, tool.parameters] for tool in self.tools])
        return [f'["model",{canonical(self.identity)},[', *keys.messages(self), f"],{tools},{canonical(self.schema)}]"]

    def execute(self, resources: Resources) -> Awaitable[Reply]:
        return resources.client.request(self.llm, self, resources.emit)

    def report_end(self, emit: Emit, outcome: Reply, reused: bool) -> None:
        emit(events.ModelFinished, outcome, reused)

    def usage(self, outcome: Reply) -> Usage:
        return outcome.usage

    def is_attempt_at_answer(self) -> bool:
        return True

    def bound_to(self, plan: Plan | None) -> Self:
        return replace(self, llm=plan.llm if plan else None)


@dataclass(eq=False)
class RunTool(Call[ToolResult]):
    """A call of a tool's function."""

    path: NodePath
    name: str
    arguments: dict[str, Any]  # As the model gave them.
    id: str = ""  # The model's own, which pairs the call with its result.
    approve: bool = False  # Whether a person is asked first.
    inputs: dict[str, Any] = field(default_factory=dict)  # For its `Input` parameters.
    tool: Tool | None = None
    deps: Mapping[str, Any] = field(default_factory=dict, repr=False)
    row: Row | None = None
    was_approved: bool = False  # It is part of a larger call that a person has allowed.
    is_repeat: bool = False  # The same call timed out before, so that one's result is waited for.
    is_edited: bool = False  # A person has changed its arguments.
    returns = ToolResult

    def key(self, keys: NodeKeys) -> list[str]:
        """The tool's code and description are left out, so that editing a comment never sends an email twice."""
        salt = [{"salt": self.row.salt}] if self.row and self.row.salt else []
        return [canonical(["tool", self.name, self.arguments, *keys.inputs(self), *salt])]

    @property
    def given(self) -> dict[str, Any]:
        """All that the function gets."""
        return self.arguments | self.inputs | self._own_deps

    @property
    def _own_deps(self) -> dict[str, Any]:
        assert self.tool
        return {name: self.deps[name] for name in self.tool.run_inputs if name in self.deps}

    @property
    def hidden(self) -> set[str]:
        """The parameters that no question shows, and no answer may change."""
        return {*self._own_deps, *(name for name, value in self.inputs.items() if is_secret(value))}

    def question(self, question_id: str, in_doubt: bool) -> Question:
        """It shows the arguments as the function will get them, with their defaults."""
        assert self.tool
        checked = self.tool.check(self.given)
        defaults = {name: value for name, value in self.tool.reader.defaults.items() if name not in checked}
        shown = {name: value for name, value in (checked | defaults).items() if name not in self.hidden}
        arguments = jsonable(shown, []) | abridged({name: shown[name] for name in shown.keys() & self.inputs})
        return _approval(question_id, self.path, self.name, arguments, self.row, in_doubt)

    def edited(self, changes: Mapping[str, Any]) -> RunTool:
        """The call with a person's changes, or a `ToolError` if the tool would not take them."""
        assert self.tool
        if refused := self.hidden.intersection(changes):
            raise ToolError(f"{', '.join(sorted(refused))} can't be changed.")
        inputs = {name: value for name, value in changes.items() if name in self.tool.run_inputs}
        arguments = {name: value for name, value in changes.items() if name not in inputs}
        call = replace(self, arguments=self.arguments | arguments, inputs=self.inputs | inputs, is_edited=bool(changes))
        self.tool.check(call.given)
        return call

    async def execute(self, resources: Resources) -> ToolResult:
        assert self.tool
        call_id = _sync.current_call.get().id
        async with resources.tool_slots:
            if self.is_repeat:
                attempt = resources.overdue.pop(call_id, None)
                if attempt is None:  # It was another process that made the call.
                    return self.tool.too_late
            else:
                given = {name: resources.copy(value) for name, value in (self.arguments | self.inputs).items()}
                attempt = Attempt(self.tool, given | self._own_deps, Secrets.among(self.deps, self.inputs))
            result = await attempt.result(resources.left_running)
        if result.timed_out:
            resources.overdue[call_id] = attempt
        return self.completed(result)

    def completed(self, value: ToolResult) -> ToolResult:
        return after_edit(value, self.arguments) if self.is_edited else value

    def report_end(self, emit: Emit, outcome: ToolResult, reused: bool) -> None:
        if outcome.edited is not None:
            emit(events.ToolStarted, self.id, self.name, outcome.edited)
        emit(events.ToolFinished, self.id, self.name, outcome.text, outcome.failed, reused, outcome.attachments)

    def bound_to(self, plan: Plan | None) -> Self:
        if plan is None:
            return replace(self, tool=None, deps={}, row=None)
        return replace(self, tool=plan.node.toolset()[self.name], deps=plan.deps)


@dataclass(eq=False)
class NeedsApproval(RunTool):
    """What a tool's `approve=` function says of a call. It is recorded, so a question that was put stays open."""

    returns = bool  # type: ignore[assignment]

    def key(self, keys: NodeKeys) -> list[str]:
        return ['["approve",', *super().key(keys), "]"]

    async def execute(self, resources: Resources) -> Any:
        assert self.tool
        given = {name: resources.copy(value) for name, value in (self.arguments | self.inputs).items()}
        return await self.tool.needs_approval(given | self._own_deps)

    def report_end(self, emit: Emit, outcome: Any, reused: bool) -> None:
        pass


@dataclass(eq=False)
class RunFunction(Call[Any]):
    """A step's function, or an agent's check. Make the fourth field as `Function(name, fn)`."""

    path: NodePath
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Function = None  # type: ignore[assignment]
    deps: Mapping[str, Any] = field(default_factory=dict, repr=False)
    row: Row | None = None
    mutable_outcome = True

    def key(self, keys: NodeKeys) -> list[str]:
        salt = f",{canonical(self.row.salt)}" if self.row and self.row.salt else ""
        return [f'["step",{keys.code(self)},{keys.arguments(self)}{salt}]']

    async def execute(self, resources: Resources) -> Any:
        copies = {name: resources.copy(value) for name, value in self.kwargs.items()}
        args, kwargs = self.function.with_deps(map(resources.copy, self.args), copies, self.deps)
        try:
            return await self._call(args, kwargs, resources)
        except Exception as error:
            said = without(Secrets.among(self.deps, self.kwargs).in_errors, describe(error))
            if said == describe(error):
                raise
        raise NodeError(said)  # Raised out here, it has no chain in which the secret would stay.

    async def _call(self, args: list[Any], kwargs: dict[str, Any], resources: Resources) -> Any:
        fn = self.function.fn
        if inspect.iscoroutinefunction(fn):
            return await _sync.call(fn, *args, **kwargs)
        thread = _sync.start(lambda: fn(*args, **kwargs))
        try:
            value = await _sync.result_of(thread)
        except asyncio.CancelledError:
            if resources.left_running:
                resources.left_running(thread)
            raise
        return await _sync.awaited(value)

    def dump(self, outcome: Any) -> str:
        return self.function.dump(outcome)

    def load(self, text: str) -> Any:
        return self.function.load(text)

    def report_end(self, emit: Emit, outcome: Any, reused: bool) -> None:
        emit(events.StepFinished, reused)

    def is_attempt_at_answer(self) -> bool:
        return self.function.is_check

    def bound_to(self, plan: Plan | None) -> Self:
        if plan is None:
            return replace(self, function=None, deps={}, row=None)  # type: ignore[arg-type]
        return replace(self, function=plan.node.function() or self.function, deps=plan.deps)


@dataclass(eq=False)
class AskPerson(Call[str]):
    """A question, whose outcome is the answer's text. With a `tool`, it is the approval of a node as a tool."""

    path: NodePath
    text: str
    is_approval: bool = False
    row: Row | None = None
    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)  # Those of the run that the node will use.
    returns = str

    def key(self, keys: NodeKeys) -> list[str]:
        return [canonical(["ask", self.text, *keys.inputs(self)])]

    def question(self, question_id: str) -> Question:
        if self.tool:
            arguments = self.arguments | abridged(self.inputs)
            return _approval(question_id, self.path, self.tool, arguments, self.row, in_doubt=False)
        item = jsonable(self.row.item, []) if self.row else None
        return Question(question_id, self.text, address(self.path)[-1], self.is_approval, item=item)


@dataclass(eq=False)
class Note(Call[Any]):
    """Some JSON that the run itself keeps in the journal, such as that an approved call has started."""

    path: NodePath

    def load(self, text: str) -> Any:
        return json.loads(text)


def abridged(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs as a question shows them. A long one, such as a whole table, is cut with a marker."""
    shown = {}
    for name, value in inputs.items():
        text = as_text(value)
        shown[name] = clip(text, LONGEST_SHOWN) if len(text) > LONGEST_SHOWN else jsonable(value, [])
    return shown


def _approval(
    question_id: str, path: NodePath, tool: str, arguments: dict[str, Any], row: Row | None, in_doubt: bool
) -> Question:
    text = permission_for(tool, arguments)
    if row:
        text = f"For {clip(as_text(row.item), LONGEST_SHOWN)}: {text}"
    if in_doubt:
        text = f"This call was started before and its end is unknown, so it may have happened already. {text}"
    item = jsonable(row.item, []) if row else None
    return Question(question_id, text, address(path)[-1], True, tool, arguments, item, in_doubt)


# A function that a node calls, and its value as JSON, for a store or another machine.


@dataclass(eq=False)
class Function:
    """`returns` is the type by which its value is stored, if pydantic knows that type."""

    name: str
    fn: Callable[..., Any]
    returns: Any = Any
    check: Callable[..., Any] | None = None  # The user's `check=`, if `fn` only wraps that.
    signature: inspect.Signature | None = None  # A step's, whose parameters may name deps.

    @property
    def is_check(self) -> bool:
        return self.check is not None

    @property
    def code(self) -> Callable[..., Any]:
        """The function whose code counts in the call's key."""
        return self.check or self.fn

    def with_deps(
        self, args: Iterable[Any], kwargs: dict[str, Any], deps: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each dependency that a parameter names in that parameter's place."""
        args, kwargs = list(args), dict(kwargs)
        parameters = self.signature.parameters.values() if self.signature and deps else ()
        for position, parameter in enumerate(parameters):
            if parameter.name not in deps or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind is parameter.KEYWORD_ONLY or position > len(args):
                kwargs[parameter.name] = deps[parameter.name]
            else:
                args.insert(position, deps[parameter.name])
        return args, kwargs

    def dump(self, value: Any) -> str:
        try:
            if secrets_in(value):
                raise ValueError("a secret is never stored")
            if not self._is_typed():
                return Codec().dumps(value)
            text = adapter(self.returns).dump_json(value, warnings="error", round_trip=True).decode()
            if self.load(text) != value:
                raise ValueError("JSON would change it")
            return text
        except Exception as error:
            raise NodeError(
                f"the step {self.name!r} returned a {type(value).__name__}, which can't travel as JSON to a store or "
                f"another machine ({str(error).splitlines()[0]}). Give it a return annotation that fits and that "
                "pydantic can serialise, or return plain data, such as a file's path."
            ) from error

    def load(self, text: str) -> Any:
        if self._is_typed():
            return adapter(self.returns).validate_json(text, by_name=True)
        return Codec().loads(text)

    def _is_typed(self) -> bool:
        if self.returns is Any:
            return False
        from pydantic import PydanticUserError

        try:
            adapter(self.returns)
        except PydanticUserError:  # It is a frame, say.
            return False
        return True
