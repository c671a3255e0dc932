"""What a node sees while it runs: its place, its inputs, and the one seam to the outside world."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from microcrew.engine.slots import Slot, Slots
from microcrew.records.calls import Call, Path, label
from microcrew.records.errors import describe
from microcrew.records.events import Event, Status
from microcrew.records.messages import Message

if TYPE_CHECKING:
    from microcrew.engine.node import Node
    from microcrew.engine.plan import Plan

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
        causes = {id(error): (path, error) for path, error in reversed(self.failures)}  # a spent budget counts once
        lines = [f"{label(path)} failed: {describe(e)}" if path else describe(e) for path, e in causes.values()][::-1]
        return "\n".join([*lines[:5], f"… and {len(lines) - 5} more"] if len(lines) > 5 else lines)

    @property
    def status(self) -> Status:
        return "failed" if self.failures else "paused"


class World(Protocol):
    """All that the engine needs from outside. `runtime.Runtime` provides it."""

    halted: Exception | None  # why nothing new may start

    async def perform(self, call: Call, by: Any) -> Any:
        """The outcome of a call. `by` is what answers it in this process: a model setting, a tool or a step."""

    async def spread(self, scope: Scope, items: Sequence[Any]) -> list[Any]:
        """Run a map's members for each item: `flow.run_items`, here or elsewhere."""

    def retract(self, path: Path) -> None:
        """Forget a node's last call, or last replies in a row, so that a resumed run does not fail the same way."""

    def emit(self, kind: type[Event], path: Path, *fields: Any) -> None: ...

    def start(self, path: Path) -> None: ...

    def finish(self, path: Path, status: Status, output: Any = None, error: str = "") -> None: ...


@dataclass(frozen=True, slots=True)
class Setting:
    """What the members of a group have in common."""

    inputs: Mapping[str, Any]
    turns: tuple[Message, ...] = ()  # of the session
    earlier: tuple[Section, ...] = ()  # shown to every agent: the earlier rounds of the loops around it
    previous: Any = None  # the output of the innermost loop's last round
    mapped: bool = False
    depth: int = 0  # how many agents called each other to get here
    received: dict[Node, tuple[Section, ...]] = field(default_factory=dict)  # by each agent, to leave as hand-overs


@dataclass(slots=True)
class Scope:
    """One node at work."""

    world: World
    slot: Slot
    plan: Plan
    path: Path
    setting: Setting
    delegated: list[str] = field(default_factory=list)  # the nodes that it has called as tools

    @classmethod
    def root(cls, world: World, plan: Plan, setting: Setting, max_concurrency: int, path: Path = ()) -> Scope:
        return cls(world, Slot(Slots(max_concurrency), 0), plan, path, setting)

    def enter(self, plan: Plan) -> Scope:
        """The scope of a node inside this one. Its priority is the longest path that it has left to go."""
        ahead = self.slot.priority - self.plan.length
        slot = Slot(self.slot.slots, ahead + plan.length + plan.ahead)
        return Scope(self.world, slot, plan, (*self.path, plan.name), self.setting)

    def numbered(self, number: int, setting: Setting) -> Scope:
        """This scope in one round, item or tool call."""
        return Scope(self.world, self.slot, self.plan, (*self.path, number), setting)

    async def perform(self, call: Call, by: Any = None) -> Any:
        return await self.world.perform(call, by)

    def emit(self, kind: type[Event], *fields: Any) -> None:
        self.world.emit(kind, self.path, *fields)
