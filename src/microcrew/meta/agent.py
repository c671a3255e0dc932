"""`MetaAgent`: given only a goal, it plans a crew, runs it, and judges the result."""

from __future__ import annotations

import contextvars
import inspect
import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from microcrew._core.graph import plan_alone
from microcrew._messages import Budget, Question
from microcrew._models.llm import LLMLike
from microcrew._run import Run
from microcrew.crew import Crew
from microcrew.errors import ConfigError, GraphError
from microcrew.events import Event
from microcrew.meta.planner import PlanningLoop
from microcrew.meta.toolbox import Toolbox, source_of
from microcrew.meta.toolmaker import ACTIONS
from microcrew.result import Result
from microcrew.spec import CrewSpec, to_yaml
from microcrew.toolkits import Files, Web, ask_user
from microcrew.tools import Tool, by_name, listed

if TYPE_CHECKING:
    from microcrew._stores import Store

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
        self._last: PlanningLoop | None = None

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
        node = contextvars.Context().run(PlanningLoop, self, by_name(self.tools))  # so that it joins no crew

        def keep(result: Result, _: object) -> None:
            self.last_result, self._last = result, node

        shared = ("max_concurrency", "store", "verbose", "on_event", "on_question")
        settings = {name: getattr(self, name) for name in shared}
        settings |= {"run_id": run_id or "", "answers": answers or {}, "budget": self.budget or Budget()}
        return Run(plan=plan_alone(node), crew_name=node.name, inputs=query, resume=resume, on_result=keep, **settings)


# Writing a plan that worked as a YAML crew.


def save_plan(spec: CrewSpec, crew: Crew, box: Toolbox | None, path: Path) -> None:
    """Each agent keeps the tools that it had in the end, but for the tool maker. With no `box`, one is made."""
    agents, unnamed = [], set()
    held = {agent.name: agent.toolset() for agent in crew.agents}
    path.parent.mkdir(parents=True, exist_ok=True)
    for agent in spec.agents:
        entries: list[Any] = []
        for one in (one for name, one in held[agent.name].items() if name not in ACTIONS):
            if source := source_of(one):
                keeper = box or Toolbox(path.with_name(f"{path.stem}_tools"))
                if not (box and (box.folder / f"{source.name}.py").exists()):
                    keeper._keep(source)
            entry = _toolkit_entry(keeper if source else getattr(one.fn, "__self__", None), one, path.parent)
            entries.append(entry or _code_name(one) or one.name)
            if entries[-1] == one.name != ask_user.name:
                unnamed.add(one.name)
        agents.append(agent.model_copy(update={"tools": entries}))
    text = to_yaml(spec.model_copy(update={"name": path.stem, "agents": agents}))
    if unnamed:
        note = (
            f"Replace {', '.join(sorted(unnamed))} under `tools` with a toolkit and its settings, or module:function."
        )
        warnings.warn(f"{path} needs an edit before it loads. {note}", stacklevel=3)
        text = f"# {note}\n{text}"
    path.write_text(text, "utf-8")


def _toolkit_entry(kit: object, one: Tool, folder: Path) -> dict[str, Any] | None:
    """Only toolkits whose settings hold no secret are written out."""
    settings: dict[str, Any]
    if type(kit) is Files:
        settings = {"root": _relative(kit.root, folder), "approve": one.approve}
        settings |= {"hidden": kit.hidden, "encoding": kit.encoding, "shared": kit.shared}
    elif type(kit) is Web and not one.approve:
        settings = {"max_results": kit.max_results, "timeout": kit.timeout, "max_bytes": kit.max_bytes}
        private = kit.allow_private if isinstance(kit.allow_private, bool | str) else [*map(str, kit.allow_private)]
        settings |= {"allow_private": private, "search_url": kit.search_url}
    elif isinstance(kit, Toolbox):
        settings = {"folder": _relative(kit.folder, folder), "packages": bool(kit._runner.venv)}
        settings |= {"seconds": kit._runner.seconds, "max_bytes": kit._runner.max_bytes}
    else:
        return None
    defaults = {name: p.default for name, p in inspect.signature(type(kit)).parameters.items()}
    return {type(kit).__name__: {k: v for k, v in settings.items() if v != defaults[k]} | {"only": one.name}}


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix() if path.anchor == folder.anchor else str(path)


def _code_name(one: Tool) -> str | None:
    """`module:function`, if that gives the same tool. Loading the script itself would run the meta agent again."""
    module, name = getattr(one.fn, "__module__", ""), getattr(one.fn, "__name__", "")
    found = getattr(sys.modules.get(module), name, None)
    same = found is one or (found is one.fn and one.name == name and not one.approve)
    return f"{module}:{name}" if same and module != "__main__" else None
