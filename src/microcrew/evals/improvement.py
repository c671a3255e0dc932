"""`Improvement`: what `improve` found, and how much it helped."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from microcrew._core.graph import Node, make_plan
from microcrew._files import write_whole
from microcrew._messages import Usage
from microcrew._values import strict_json
from microcrew.agent import Agent
from microcrew.errors import ConfigError
from microcrew.evals.cases import Comparison
from microcrew.evals.evaluation import Evaluation
from microcrew.spec.shape import unknown
from microcrew.views import pages
from microcrew.views.words import count, dotted, harmless, one_line, saving, spent

Changes = dict[str, dict[str, Any]]  # By the agent's name, each changed attribute and its new value.
FORMAT = 1
EXAMPLES_SHOWN = 5


@dataclass(repr=False)
class Improvement:
    """`before`, `after` and `comparison` are on the cases that were kept aside. `error` says why it stopped early.

    One that was loaded has its `changes` and reads as it did, but holds no evaluations.
    """

    changes: Changes
    summary: list[str]
    diff: list[str]
    usage: Usage = field(default_factory=Usage)
    saved: Usage = field(default_factory=Usage)
    error: str = ""
    crew: Node | None = None
    before: Evaluation | None = None
    after: Evaluation | None = None
    comparison: Comparison | None = None

    @classmethod
    def of(
        cls, crew: Node, changes: Changes, before: Evaluation, after: Evaluation, usage: Usage, saved: Usage, error: str
    ) -> Improvement:
        comparison = after.against(before.scores_by_case())
        summary = [f"{before.name}, on cases that were kept aside", f"Before: {before.headline()}"]
        if changes:
            after.earlier = before.scores_by_case()
            summary += [f"After: {after.headline()}", str(comparison)]
        else:
            summary.append("Nothing better was found.")
        if after.not_run or before.not_run:
            summary.append("Some cases could not be run. They count as 0, and are left out of the comparison.")
        summary.append(dotted(count(usage.requests, "request"), spent(usage), saving(saved)))
        if error:
            summary.append(f"It stopped early: {one_line(error, 400)}")
        return cls(changes, summary, _diff(crew, changes), usage, saved, error, crew, before, after, comparison)

    def apply(self, crew: Node | None = None) -> None:
        """Make the changes to a crew's agents, by their names. By default it is the crew that was improved."""
        crew = crew or self.crew
        if not isinstance(crew, Node):
            raise ConfigError("Give apply() the crew that it is to change.")
        agents = agents_named(crew, self.changes) if self.changes else {}
        for name, own in self.changes.items():
            for attribute, value in own.items():
                setattr(agents[name], attribute, value[:])

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it as JSON, for `load`."""
        data = strict_json({"format": FORMAT, "summary": self.summary, "diff": self.diff, "changes": self.changes})
        write_whole(Path(path).expanduser(), json.dumps(data, indent=2, ensure_ascii=False) + "\n")
        return Path(path).expanduser()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Improvement:
        """One that `save` wrote. Give its `apply` the crew."""
        try:
            data = json.loads(Path(path).expanduser().read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']}, which takes a newer microcrew")
            for own in data["changes"].values():
                if "examples" in own:
                    own["examples"] = [(given, answer) for given, answer in own["examples"]]
            return cls(data["changes"], data["summary"], data["diff"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"Can't read {path} ({error}). Give a file that Improvement.save wrote.") from None

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page: the diff, and then the cases that were kept aside."""
        if not self.after:
            raise ConfigError("An improvement that was loaded has no cases to report on. Print it to see its diff.")
        values = self.after._values(self.comparison if self.changes else None)
        return pages.write(pages.render("improvement.html", "microcrew.evals", improvement=self, **values), path)

    def _repr_html_(self) -> str:
        return pages.render("diff.html", "microcrew.evals", improvement=self)

    def __str__(self) -> str:
        return harmless("\n".join([*self.summary, "", *self.diff]).strip())

    def __repr__(self) -> str:
        return f"Improvement(changed={list(self.changes)!r}, comparison={self.comparison!r})"


def agents_named(crew: Node, chosen: Collection[str | Agent[Any]] | None) -> dict[str, Agent[Any]]:
    """In the order in which they run."""
    agents = [plan.node for plan in make_plan(crew).walk() if isinstance(plan.node, Agent)]
    names = [agent.name for agent in agents]
    wanted = [str(one) for one in ([chosen] if isinstance(chosen, str | Agent) else chosen or names)]
    if not wanted:
        raise ConfigError(f"{crew.name!r} has no agent to improve.")
    for name in wanted:
        if name not in names:
            raise unknown("agent", name, names)
        if names.count(name) > 1:
            raise ConfigError(f"Two agents are named {name!r}. Rename one, or leave it out of agents=.")
    return {agent.name: agent for agent in agents if agent.name in wanted}


def _diff(crew: Node, changes: Changes) -> list[str]:
    lines = []
    for name, agent in agents_named(crew, changes).items() if changes else ():
        for attribute, new in changes[name].items():
            old = getattr(agent, attribute)
            lines.append(f"@@ {name}: {attribute}")
            if attribute == "examples":
                added = [f"+ {one_line(given, 100)} → {one_line(said, 100)}" for given, said in new[len(old or ()) :]]
                lines += added[:EXAMPLES_SHOWN]
                lines += [f"+ and {len(added) - EXAMPLES_SHOWN} more"] if added[EXAMPLES_SHOWN:] else []
            else:
                lines += [line for line in difflib.ndiff(old.splitlines(), new.splitlines()) if line[0] != "?"]
    return lines
