"""`Result`: how a run ended, and what each node gave."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, overload

from microcrew._core.context import RunStart
from microcrew._core.journal import Journal
from microcrew._core.trace import NodeResult, OutputT, Trace
from microcrew._messages import Outline, Question, Usage
from microcrew._values import as_text
from microcrew.errors import RunError, no_attribute
from microcrew.events import RunFinished, Status

if TYPE_CHECKING:
    import graphviz


_IN_OTHER_LIBRARIES = {
    **dict.fromkeys(("raw", "pydantic", "json_dict", "final_output", "content", "text"), "result.output"),
    "tasks_output": "[result[name].output for name in result]",
    "token_usage": "result.usage",
}


class _Runnable(Protocol[OutputT]):  # type: ignore[misc]
    """An `Agent`, to a type checker."""

    def run(self) -> OutputT: ...


class Result:
    """`status` is `done`, `failed`, `paused` or `cancelled`.

    `usage` is what this run spent. Replayed calls are free, and `saved` is what they cost when they were made.
    """

    def __init__(
        self, trace: Trace, crew_name: str, start: RunStart, journal: Journal, cause: Exception | None
    ) -> None:
        end = trace.events.latest[-1]
        assert isinstance(end, RunFinished)
        self.run_id: str = end.run_id
        self.status: Status = end.status
        self.usage: Usage = end.usage
        self.saved: Usage = end.saved
        self.seconds: float = end.seconds
        self.error: str = end.error
        self.questions: list[Question] = list(end.questions)
        self._output, self._trace, self._cause = end.output, trace, cause
        self._usage_in_all = end.usage  # A resumed run adds what its earlier attempts spent.
        self._crew_name, self._start, self._journal = crew_name, start, journal  # what `resume=` needs

    @property
    def output(self) -> Any:
        """The output of the one final node that ran, or a dict by name if several did."""
        if self.status != "done":
            raise RunError(f"There is no output. {self._explanation()}", self) from self._cause
        return self._output

    @overload
    def __getitem__(self, name: _Runnable[OutputT]) -> NodeResult[OutputT]: ...
    @overload
    def __getitem__(self, name: object) -> NodeResult[Any]: ...
    def __getitem__(self, name: object) -> NodeResult[Any]:
        """A node, or its name. Where nested crews share a name, give the crew too: `result["inner", "Writer"]`."""
        parts = name if isinstance(name, tuple) else [name]
        *groups, own = [str(getattr(part, "name", part)) for part in parts]
        chains = self._trace.chains.get(own, [])
        chains = [chain for chain in chains if set(groups) <= {group.name for group in chain[:-1]}]
        if not chains:
            raise KeyError(f"The run has no node {name!r}. It has: {', '.join(list(self)[:30])}.")
        least = min(map(_crews_around, chains))
        nearest = [chain for chain in chains if _crews_around(chain) == least]
        if len(nearest) > 1 and not any(outline.kind == "meta" for outline in chains[0]):
            raise KeyError(f"Several crews have a node {own!r}. Say which: result[{chains[0][0].name!r}, {own!r}].")
        return self._trace.result(nearest[-1])

    def __iter__(self) -> Iterator[str]:
        return iter(self._trace.chains)

    def __str__(self) -> str:
        return as_text(self._output) if self.status == "done" else self._explanation()

    def __repr__(self) -> str:
        return f"Result(status={self.status!r}, run_id={self.run_id!r}, usage={self.usage!r})"

    def _repr_html_(self) -> str:
        from microcrew.views.notebook import result_html

        return result_html(self._trace, self._usage_in_all)

    if not TYPE_CHECKING:  # A type checker would take any attribute for granted.

        def __getattr__(self, name):
            raise no_attribute(self, name, _IN_OTHER_LIBRARIES)

    def plot(self, path: str | os.PathLike[str] | None = None) -> graphviz.Digraph:
        """The graph coloured by status, with time and tokens, and the critical path marked."""
        from microcrew.views.plot import draw

        return draw(self._trace.graph, self._trace, path)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write the whole run as one self-contained HTML page, and return its path."""
        from microcrew.views.report import write_report

        return write_report(self._trace, path, self._usage_in_all)

    def _explanation(self) -> str:
        if self.status == "paused":
            asked = "".join(f"\n  {question.id}: {question.text}" for question in self.questions)
            return f"The run is paused. Resume it with answers={{id: answer}} to:{asked}"
        return self.error or "The run was cancelled. What is done is kept: pass this result as resume= to go on."


def _crews_around(chain: tuple[Outline, ...]) -> int:
    return sum(outline.kind == "crew" for outline in chain[:-1])
