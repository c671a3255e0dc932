"""`MetaAgent`: given only a goal, it plans a crew, runs it, and judges the result."""

from __future__ import annotations

import contextvars
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from microcrew.graph.plan import plan_alone
from microcrew.meta.conductor import Conductor
from microcrew.meta.saving import save_plan
from microcrew.meta.toolbox import Toolbox
from microcrew.models.llm import LLMLike
from microcrew.records.calls import Budget, Question
from microcrew.records.errors import ConfigError, GraphError
from microcrew.records.events import Event
from microcrew.result import Result
from microcrew.runner import Run
from microcrew.toolkits import Files, Web
from microcrew.tools.toolset import by_name, listed

if TYPE_CHECKING:
    from microcrew.stores import Store

Answers = Mapping[str, Any] | None


class MetaAgent:
    """Plans and runs a crew for a goal, as one run. The arguments from `max_concurrency` on are `Crew`'s.

    Args:
        tools: All that the crew may use. By default `Web()`, if installed, and `Files(".", approve=True)`.
        toolbox: A `Toolbox` or a folder for the tools that it writes. With None they last as long as this object,
            and with False it writes none.
        ask: Whether workers may put questions to the user. Approvals are asked for either way.
        max_plans: How often it plans for one goal.
        max_agents: How many sub-tasks a plan may have.
        max_repairs: How often a worker may have one tool rewritten before it is removed.
    """

    def __init__(
        self,
        tools: Any = None,
        llm: LLMLike = None,
        *,
        toolbox: Toolbox | str | Path | Literal[False] | None = None,
        ask: bool = True,
        max_plans: int = 3,
        max_agents: int = 5,
        max_repairs: int = 2,
        max_concurrency: int = 32,
        budget: Budget | None = None,
        store: Store | str | os.PathLike[str] | None = None,
        verbose: bool = True,
        on_event: Callable[[Event], Any] | None = None,
        on_question: Callable[[Question], Any] | None = None,
    ) -> None:
        self.tools = listed([Files(".", approve=True)] if tools is None else tools)
        if tools is None:
            with suppress(ConfigError):  # the extra is missing
                self.tools.insert(0, Web())
        self.toolbox: Toolbox | None = None
        self._temporary = toolbox is None
        if toolbox is None:
            weakref.finalize(self, shutil.rmtree, folder := tempfile.mkdtemp(prefix="microcrew-"), True)
            with suppress(ConfigError):
                self.toolbox = Toolbox(folder)
        elif toolbox is not False:
            self.toolbox = toolbox if isinstance(toolbox, Toolbox) else Toolbox(toolbox)
        self.llm, self.ask, self.budget, self.store, self.max_concurrency = llm, ask, budget, store, max_concurrency
        self.max_plans, self.max_agents, self.max_repairs = max_plans, max_agents, max_repairs
        self.verbose, self.on_event, self.on_question = verbose, on_event, on_question
        self.last_result: Result | None = None
        self._last: Conductor | None = None

    def run(
        self, query: str, *, run_id: str | None = None, resume: Result | None = None, answers: Answers = None
    ) -> Result:
        """Work on a goal. The output is the answer, or says what could not be done. See `Crew.run` for the rest."""
        return self._run(query, run_id, resume, answers).run()

    async def arun(
        self, query: str, *, run_id: str | None = None, resume: Result | None = None, answers: Answers = None
    ) -> Result:
        return await self._run(query, run_id, resume, answers).arun()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the plan that met the last goal as YAML, which `Crew.from_yaml` runs without the planner."""
        if not (self._last and self._last.good):
            raise ConfigError("There is no plan to save. That takes a run whose last plan finished and met the goal.")
        save_plan(*self._last.good, None if self._temporary else self.toolbox, Path(path).resolve())
        return Path(path)

    def _run(self, query: str, run_id: str | None, resume: Result | None, answers: Answers) -> Run:
        if not (isinstance(query, str) and query.strip()):
            raise GraphError(f"The goal is {query!r}. Say in words what is to be done.")
        for name, least in (("max_plans", 1), ("max_agents", 1), ("max_repairs", 0)):
            if not (isinstance(limit := getattr(self, name), int) and limit >= least):
                raise ConfigError(f"{name}={limit!r} is no limit. Give a whole number from {least} up.")
        node = contextvars.Context().run(Conductor, self, by_name(self.tools))  # so that it joins no crew

        def keep(result: Result, _: object) -> None:
            self.last_result, self._last = result, node

        shared = ("max_concurrency", "budget", "store", "verbose", "on_event", "on_question")
        settings = {name: getattr(self, name) for name in shared}
        return Run(plan_alone(node), node.name, query, run_id, resume, answers=answers, on_result=keep, **settings)
