"""The interface of an engine, which takes a run to its end: in this process, or on other machines."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from microcrew.bridge import CurrentCall
from microcrew.engine.scope import Environment
from microcrew.graph.plan import Plan
from microcrew.records.calls import Budget, Question
from microcrew.records.events import Event, RunFinished
from microcrew.runtime.inputs import RunInputs
from microcrew.runtime.journal import Keeper, OlderKeys, Recorded
from microcrew.runtime.trace import Trace

Person = Callable[[Question], Awaitable[Any]]  # gives None if nobody is there


@dataclass
class Order:
    """All that an engine is given for one run."""

    run_id: str
    plan: Plan
    inputs: RunInputs
    environment: Environment
    max_concurrency: int
    budget: Budget
    answers: dict[str, Any]
    tell: Callable[[Event], None]  # gets every event but the last
    resumed: bool = False  # from a `Result`
    deltas: bool = False  # whether replies are streamed
    recorded: Recorded = field(default_factory=Recorded)
    trace: Trace = field(default_factory=Trace)  # what `tell` was told so far
    keeper: Keeper | None = None
    person: Person | None = None
    older: OlderKeys | None = None  # For a run that an earlier release began.
    outer: CurrentCall | None = None  # The tool or step that has started this run.


class Ending(NamedTuple):
    event: RunFinished
    cause: Exception | None = None  # the first failure


class Engine(Protocol):
    """One is opened for each run. `runner.ENGINES` says how."""

    earlier_inputs: RunInputs | None  # how the run began, if this engine keeps runs and knows this one

    def check(self, order: Order, plans: list[Plan]) -> None:
        """Raise a `ConfigError` if the run could never work. `plans` are those of all nodes that may run."""

    async def conduct(self, order: Order) -> Ending:
        """Run it to its end, whichever that is. Being cancelled is one, and is reported, not raised."""
