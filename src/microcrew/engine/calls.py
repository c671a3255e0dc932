"""The four kinds of call that cross the seam. Each knows its own key, its outcome and its events."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from microcrew import bridge
from microcrew.engine.function import Function
from microcrew.graph.plan import Plan
from microcrew.records import events
from microcrew.records.calls import Path, ToolResult, approves, permission_for, refusal
from microcrew.records.codec import adapter, as_text, jsonable
from microcrew.records.digests import digest_of_content, encode
from microcrew.records.messages import ModelRequest, Reply
from microcrew.records.usage import NOTHING, Usage
from microcrew.tools.attempt import attempt
from microcrew.tools.tool import Tool

T = TypeVar("T")
Emit = Callable[..., None]  # takes an event's class, then its own fields
MISSING: Any = object()  # no outcome


class Keys(Protocol):
    """The parts of a key that only the runtime can work out, each as JSON. See `runtime/keys.py`."""

    def model(self, llm: Any) -> str: ...
    def messages(self, request: ModelRequest) -> list[str]: ...
    def code(self, fn: Callable[..., Any]) -> str: ...
    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str: ...


@dataclass(eq=False, slots=True)
class Means:
    """What the machine that makes a call has for it."""

    models: Any  # a `models.Models`
    tool_slots: asyncio.Semaphore
    emit: Emit
    # Told of a thread that goes on after its call was cancelled. The future gets the outcome.
    left_running: Callable[[Future[Any]], None] | None = None


class Call(Generic[T]):
    """Something that the engine needs from outside, whose outcome is a `T`."""

    path: Path
    requests: ClassVar[int] = 0  # to a model, which a budget counts
    is_approval: ClassVar[bool] = True  # whether its `question` takes a yes or a no
    mutable_outcome: ClassVar[bool] = False

    def key(self, keys: Keys) -> list[str]:
        """All that decides the outcome, as JSON in pieces. Stored runs depend on this staying as it is."""
        raise NotImplementedError

    def question(self) -> str | None:
        """What a person must be asked first."""
        return None

    def after_answer(self, answer: Any) -> T:
        """The outcome that the person's answer settles, or `MISSING` if the call is still to be made."""
        raise NotImplementedError

    async def make(self, means: Means) -> T:
        raise NotImplementedError

    def dump(self, outcome: T) -> str:
        return json.dumps(jsonable(outcome))

    def load(self, text: str) -> T:
        """Raises a `ValueError` if the text does not fit, as after a step's return type has changed."""
        raise NotImplementedError

    def report_start(self, emit: Emit, model_name: Callable[[Any], str]) -> None:
        pass

    def report_end(self, emit: Emit, outcome: T, reused: bool) -> None:
        pass

    def usage(self, outcome: T) -> Usage:
        return NOTHING

    def is_attempt_at_answer(self) -> bool:
        """Such calls in a row are retracted together."""
        return False

    def bound_to(self, plan: Plan | None) -> Self:
        """With the model, tool or function of its node's plan. With None it is plain data, for another machine."""
        return self


@dataclass(eq=False)
class AskModel(ModelRequest, Call[Reply]):
    """A request, and the setting that says which model gets it."""

    llm: Any = field(kw_only=True)  # as a rule, `scope.plan.llm`
    requests = 1

    def key(self, keys: Keys) -> list[str]:
        tools = [[tool.name, tool.description, tool.parameters] for tool in self.tools]
        return [f'["model",{keys.model(self.llm)},[', *keys.messages(self), f"],{encode(tools)},{encode(self.schema)}]"]

    async def make(self, means: Means) -> Reply:
        reply: Reply = await means.models.complete(self.llm, self, means.emit)
        return reply

    def load(self, text: str) -> Reply:
        return adapter(Reply).validate_python(json.loads(text))

    def report_start(self, emit: Emit, model_name: Callable[[Any], str]) -> None:
        emit(events.ModelStarted, model_name(self.llm), self.messages[self.known :], self.tools, self.schema)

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
    """Its approval is part of it and is not recorded alone, so a call that was in flight is asked about again."""

    path: Path
    name: str
    arguments: dict[str, Any]
    id: str = ""
    approve: bool = False
    inputs: dict[str, Any] = field(default_factory=dict)  # for its `Input` parameters
    tool: Tool | None = None

    def key(self, keys: Keys) -> list[str]:
        """The tool's code and description are left out, so that editing a comment never sends an email twice."""
        inputs = [digest_of_content(self.inputs)] if self.inputs else []
        return [encode(["tool", self.name, self.arguments, *inputs])]

    def question(self) -> str | None:
        return permission_for(self.name, self.arguments) if self.approve else None

    def after_answer(self, answer: Any) -> ToolResult:
        return MISSING if approves(answer) else refusal(answer)

    async def make(self, means: Means) -> ToolResult:
        assert self.tool
        tool, arguments = self.tool, self.arguments | self.inputs
        async with means.tool_slots:
            return await attempt(tool.name, tool.fn, tool.reader, arguments, tool.timeout, means.left_running)

    def load(self, text: str) -> ToolResult:
        return adapter(ToolResult).validate_python(json.loads(text))

    def report_end(self, emit: Emit, outcome: ToolResult, reused: bool) -> None:
        emit(events.ToolFinished, self.id, self.name, outcome.text, outcome.failed, reused, outcome.attachments)

    def bound_to(self, plan: Plan | None) -> Self:
        return replace(self, tool=plan.node.toolset()[self.name] if plan else None)


@dataclass(eq=False)
class RunFunction(Call[Any]):
    """A step's function, or an agent's check. Make the last field as `Function(name, fn)`."""

    path: Path
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Function = None  # type: ignore[assignment]
    mutable_outcome = True

    def key(self, keys: Keys) -> list[str]:
        return [f'["step",{keys.code(self.function.code)},{keys.arguments(self.args, self.kwargs)}]']

    async def make(self, means: Means) -> Any:
        fn = self.function.fn
        if inspect.iscoroutinefunction(fn):
            return await bridge.call(fn, *self.args, **self.kwargs)
        thread = bridge.start(lambda: fn(*self.args, **self.kwargs))
        try:
            value = await bridge.result_of(thread)
        except asyncio.CancelledError:
            if means.left_running:
                means.left_running(thread)
            raise
        return await bridge.awaited(value)

    def dump(self, outcome: Any) -> str:
        return self.function.dump(outcome)

    def load(self, text: str) -> Any:
        return self.function.load(text)

    def report_end(self, emit: Emit, outcome: Any, reused: bool) -> None:
        emit(events.StepFinished, reused)

    def is_attempt_at_answer(self) -> bool:
        return self.function.is_check

    def bound_to(self, plan: Plan | None) -> Self:
        return replace(self, function=plan.node.function() if plan else None)  # type: ignore[arg-type]


@dataclass(eq=False)
class AskPerson(Call[str]):
    """A question, whose outcome is the answer's text."""

    path: Path
    text: str
    is_approval: bool = False  # type: ignore[misc]

    def key(self, keys: Keys) -> list[str]:
        return [encode(["ask", self.text])]

    def question(self) -> str:
        return self.text

    def after_answer(self, answer: Any) -> str:
        return as_text(answer)

    def load(self, text: str) -> str:
        return adapter(str).validate_python(json.loads(text))
