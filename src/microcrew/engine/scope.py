"""What a node sees while it runs: its place, its inputs, and the one seam to the outside world."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from microcrew.engine.calls import Call, Row
from microcrew.engine.slots import Slot, Slots
from microcrew.graph.node import Node
from microcrew.graph.plan import Plan
from microcrew.records.calls import Path, Question, label
from microcrew.records.errors import describe
from microcrew.records.events import Event, Status
from microcrew.records.messages import Message

T = TypeVar("T")
Section = tuple[str, Any]  # a label, and a value that an agent is shown under it


class Output(NamedTuple):
    """What a node hands on: steps and conditions get the `value`, agents are shown the `sections`."""

    value: Any
    sections: tuple[Section, ...] = ()


Upstream = Sequence[Output | None]  # in edge order; None for a skipped node


class Stopped(Exception):
    """Work did not finish: for these failures, or with none, because a question waits for its answer."""

    def __init__(self, failures: Sequence[tuple[Path, Exception]] = (), partial: Any = None) -> None:
        self.failures, self.partial = failures, partial

    def __str__(self) -> str:
        first_places: dict[int, tuple[Path, Exception]] = {}  # a spent budget counts once
        for path, error in self.failures:
            first_places.setdefault(id(error), (path, error))
        causes = list(first_places.values())
        lines = [f"{label(path)} failed: {describe(error)}" if path else describe(error) for path, error in causes[:5]]
        if len(causes) > 5:
            lines.append(f"… and {len(causes) - 5} more")
        return "\n".join(lines)

    @property
    def status(self) -> Status:
        return "failed" if self.failures else "paused"


class World(Protocol):
    """All that the engine needs from outside. `runtime.Runtime` provides it."""

    halted: Exception | None  # why nothing new may start
    questions: dict[Question, Path]  # that wait for their answers
    key_format: int  # in which the run began

    async def perform(self, call: Call[T], key_path: Path) -> T:
        """The outcome of a call: replayed, or else made and recorded."""

    async def compute(self, fn: Callable[[], T]) -> T:
        """The value of a pure function that may be slow, worked out where it holds up nobody."""

    async def spread(self, scope: Scope, batch: Any) -> list[Any]:
        """Run a map's members for each item of a `Batch`: `nodes.map.run_items`, here or elsewhere."""

    async def rows(self, scope: Scope, items: Sequence[Any], over: object) -> list[str]:
        """The content by which each item of a map is known, so that a resumed run finds its calls."""

    def retract(self, path: Path) -> None:
        """Forget a node's last call, or last attempts at an answer, so that a resumed run does not fail alike."""

    def result_at(self, path: Path) -> Any:
        """The `NodeResult` of a node that has ended."""

    def emit(self, kind: type[Event], path: Path, *fields: Any) -> None: ...

    def start(self, path: Path) -> None: ...

    def finish(self, path: Path, status: Status, output: Any = None, error: str = "") -> None: ...


@dataclass(eq=False, slots=True)
class Environment:
    """What the members of a group have in common."""

    inputs: Mapping[str, Any]
    turns: tuple[Message, ...] = ()  # of the session
    earlier: tuple[Section, ...] = ()  # shown to every agent: the earlier rounds of the loops around it
    previous: Any = None  # the output of the innermost loop's last round
    mapped: bool = False
    row: Row | None = field(default=None, kw_only=True)  # That of the innermost map.
    approved: bool = field(default=False, kw_only=True)  # Whether all this is one tool call that a person allowed.
    depth: int = 0  # how many agents called each other to get here
    received: dict[Node, tuple[Section, ...]] = field(default_factory=dict)  # by each agent, to leave as hand-overs


@dataclass(eq=False, slots=True)
class Scope:
    """One node at work."""

    world: World
    slot: Slot
    plan: Plan
    path: Path
    key_path: Path  # the same, but with a map's item named by its content in place of its number
    environment: Environment
    delegated: list[str] = field(default_factory=list)  # the nodes that it has called as tools

    @classmethod
    def root(cls, world: World, plan: Plan, environment: Environment, max_concurrency: int) -> Scope:
        return cls(world, Slot(Slots(max_concurrency), 0, needed=False), plan, (), (), environment)

    def enter(self, plan: Plan) -> Scope:
        """The scope of a node inside this one. Its priority is the longest path that it has left to go."""
        ahead = self.slot.priority - self.plan.length
        slot = Slot(self.slot.slots, ahead + plan.length + plan.ahead, needed=not plan.members)
        return Scope(self.world, slot, plan, (*self.path, plan.name), (*self.key_path, plan.name), self.environment)

    def numbered(self, number: int, environment: Environment, key: str | None = None) -> Scope:
        """This scope in one round, item or tool call."""
        key_path = (*self.key_path, key or number)
        return Scope(self.world, self.slot, self.plan, (*self.path, number), key_path, environment)

    async def perform(self, call: Call[T]) -> T:
        return await self.world.perform(call, self.key_path)

    def emit(self, kind: type[Event], *fields: Any) -> None:
        self.world.emit(kind, self.path, *fields)
