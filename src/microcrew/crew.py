"""`Crew`: the nodes made inside `with Crew()`, and the ways to run them."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, Unpack

from microcrew._core.context import NO_BUDGET
from microcrew._core.graph import Group, Node, explains_mistakes, make_plan, open_groups
from microcrew._core.scheduler import Output, Scope, Upstream, run_members
from microcrew._messages import Budget, Question
from microcrew._models.llm import LLMLike
from microcrew._run import HandOvers, History, Inputs, Run, RunsTables, Sessions
from microcrew._sync import in_notebook, notebook_shell
from microcrew.agent import Agent
from microcrew.errors import ConfigError, GraphError, no_attribute
from microcrew.events import Event
from microcrew.result import Result

if TYPE_CHECKING:
    import graphviz

    from microcrew._stores import Store

# The functions that make a crew of a file. They are imported on first use, since they import `Crew`.
LOADERS = {"yaml": "microcrew.spec:load_crew", "crewai": "microcrew._crewai:from_crewai"}

_HOW_TO_MAKE = "with Crew() as crew:\n        Agent(...) >> Agent(...)"
_IN_OTHER_LIBRARIES = {
    **dict.fromkeys(("kickoff", "invoke", "run_sync"), 'crew.run({"topic": "the sea"})'),
    **dict.fromkeys(("kickoff_async", "akickoff", "ainvoke"), 'await crew.arun({"topic": "the sea"})'),
}
_results_in_notebook: dict[str, Result | None] = {}  # each crew's latest, by name, to outlast its cell being run again


class RunArguments(TypedDict, total=False):
    """The keyword arguments of `Crew.run`."""

    run_id: str | None
    resume: Result | None
    rerun: Iterable[str]
    answers: Mapping[str, Any] | None
    session: str | None
    engine: str | None
    deps: Mapping[str, Any] | None
    llm: LLMLike
    budget: Budget | None
    history: History


class _CurrentCrew:
    def __get__(self, instance: object, owner: type | None = None) -> Crew | None:
        return next((group for group in reversed(open_groups.get()) if isinstance(group, Crew)), None)


class Crew(Group, RunsTables):
    """A graph of agents and other nodes. One crew can serve many runs at once.

    Inside another crew it is one node, and of its settings only `llm` and `deps` apply. Every argument is an
    attribute that can be changed between runs.

    Args:
        name: Its runs and sessions are stored under this.
        llm: The model of each agent that names none.
        max_concurrency: How many nodes may be at work at once in one run.
        budget: The most that one run may spend.
        store: A file's path, a `postgresql://` address or a `Store`, in which runs outlast their process.
        verbose: Whether a run shows its progress.
        on_event: Gets each event, on the caller's thread.
        on_question: Gives the answer to a `Question`, or `None` to pause the run. By default the terminal asks.
        deps: Tokens and connections, by name, for tools' `Input`s and steps' parameters.
    """

    kind = "crew"
    current_crew: ClassVar = _CurrentCrew()  # the crew whose `with` block is open in this thread or task

    @explains_mistakes(_HOW_TO_MAKE)
    def __init__(
        self,
        name: str = "crew",
        *,
        llm: LLMLike = None,
        max_concurrency: int = 32,
        budget: Budget | None = None,
        store: Store | str | os.PathLike[str] | None = None,
        verbose: bool = True,
        on_event: Callable[[Event], Any] | None = None,
        on_question: Callable[[Question], Any] | None = None,
        deps: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise GraphError(f"A crew's first argument is its name. Make its agents inside it:\n    {_HOW_TO_MAKE}")
        self.deps = deps
        self.llm, self.max_concurrency, self.budget, self.store = llm, max_concurrency, budget, store
        self.verbose, self.on_event, self.on_question = verbose, on_event, on_question
        self._last_result: Result | None = None
        self._sessions = Sessions()
        super().__init__(None if name == "crew" else name)

    if not TYPE_CHECKING:  # A type checker would take any attribute for granted.

        def __getattr__(self, name):
            raise no_attribute(self, name, _IN_OTHER_LIBRARIES)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Crew:
        """The crew that a YAML file describes."""
        crew: Crew = pkgutil.resolve_name(LOADERS["yaml"])(path)
        return crew

    @classmethod
    def from_crewai(
        cls,
        source: Any,
        *,
        assign: Mapping[str, str] | None = None,
        tools: Mapping[str, Any] | None = None,
        llm: LLMLike = None,
    ) -> Crew:
        """The same crew as a `crewai.Crew`, or as a folder with `agents.yaml` and `tasks.yaml`."""
        crew: Crew = pkgutil.resolve_name(LOADERS["crewai"])(source, assign=assign, tools=tools, llm=llm)
        return crew

    @property
    def last_result(self) -> Result | None:
        """Its latest run's, also after a failure or Ctrl-C. In a notebook, a crew that is defined again keeps it."""
        earlier = _results_in_notebook.get(self._name_in_notebook)
        if self._last_result is None and earlier and any(node.name in earlier for node in self.agents):
            return earlier
        return self._last_result

    @last_result.setter
    def last_result(self, result: Result | None) -> None:
        self._last_result = result
        if name := self._name_in_notebook:
            _results_in_notebook[name] = result

    @property
    def _name_in_notebook(self) -> str:
        """By this a crew that is defined again finds its result: its name, or else the variable that holds it."""
        if not in_notebook():
            return ""
        if self._name:
            return self._name
        variables = notebook_shell().user_ns.items()
        return next((f"={name}" for name, value in list(variables) if value is self and not name.startswith("_")), "")

    @property
    def _stored_name(self) -> str:
        """Not `name`: an unnamed crew is called something else once it is inside another."""
        return self._name or "crew"

    @staticmethod
    def register_agent(agent: Node) -> None:
        """Add a node to the group whose `with` block is open, if there is one."""
        for group in open_groups.get()[-1:]:
            group.add_agent(agent)

    def topological_sort(self) -> list[Node]:
        """The nodes that a run schedules, each after its dependencies."""
        return [plan.node for plan in make_plan(self).members.values()]

    def plot(self, path: str | os.PathLike[str] | None = None) -> graphviz.Digraph:
        """The graph as a picture, which shows in a notebook. Its `outline` is the graph as text.

        With a `path` that ends in .svg, .png, .pdf or .dot, it is saved there too.
        """
        from microcrew.views.plot import draw

        return draw(make_plan(self).outline(), path=path)

    @explains_mistakes('crew.run({"topic": "the sea"})')
    def run(
        self,
        inputs: Inputs = None,
        *,
        run_id: str | None = None,
        resume: Result | None = None,
        rerun: Iterable[str] = (),
        answers: Mapping[str, Any] | None = None,
        session: str | None = None,
        engine: str | None = None,
        deps: Mapping[str, Any] | None = None,
        llm: LLMLike = None,
        budget: Budget | None = None,
        history: History = None,
    ) -> Result:
        """Run the crew. If a node fails, the other branches finish, and a `RunError` carries the result.

        Args:
            inputs: Values for the `{names}` in agents' texts. A string is short for `{"message": ...}`.
            run_id: Names the run. If the store holds it, it is resumed.
            resume: An earlier result, whose calls are replayed wherever the request is unchanged.
            rerun: Nodes whose calls are made again even so.
            answers: For a paused run, each question's answer by its id.
            session: Names a conversation, whose earlier turns the agents see.
            engine: `temporal://host:port` runs it on Temporal's workers.
            deps: Tokens and connections for tools and steps, on top of the crew's. They are never stored or shown.
            llm: Takes the place of the crew's for this run.
            budget: Likewise.
            history: Earlier chat messages, each with a `role` and `content`, from a caller who keeps them.
        """
        resumed: dict[str, Any] = {"run_id": run_id, "resume": resume, "rerun": rerun, "answers": answers}
        return self.prepare_run(
            inputs, **resumed, session=session, engine=engine, deps=deps, llm=llm, budget=budget, history=history
        ).run()

    async def arun(self, inputs: Inputs = None, **options: Unpack[RunArguments]) -> Result:
        """`run`, on the caller's event loop."""
        return await self.prepare_run(inputs, **options).arun()

    def stream(self, inputs: Inputs = None, **options: Unpack[RunArguments]) -> Generator[Event, None, None]:
        """Takes the arguments of `run`, and yields the run's events, down to text deltas.

        The last has the `result`. Leaving early cancels the run.
        """
        return self.prepare_run(inputs, **options).stream()

    def astream(self, inputs: Inputs = None, **options: Unpack[RunArguments]) -> AsyncGenerator[Event, None]:
        """`stream`, on the caller's event loop."""
        return self.prepare_run(inputs, **options).astream()

    def prepare_run(self, inputs: Inputs = None, **options: Unpack[RunArguments]) -> Run:
        """A run that has not started. A service changes its settings first, and leaves the crew's as they are."""
        if unknown := options.keys() - RunArguments.__annotations__.keys():
            raise TypeError(f"A run has no option {min(unknown)!r}. Inputs go in a dict: {{{min(unknown)!r}: ...}}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if given.get("engine") and given.get("deps"):
            raise ConfigError("deps never leave their process. Give them to the crew that the workers load.")
        plan = make_plan(self, given.pop("llm", None), given.pop("deps", None))
        given.setdefault("budget", self.budget or NO_BUDGET)

        def keep(result: Result, received: HandOvers) -> None:
            self.last_result = result
            for member in plan.walk():
                if isinstance(member.node, Agent):
                    member.node._upstream_outputs = received.get(member.node, ())

        return Run(
            plan=plan,
            crew_name=self._stored_name,
            inputs=inputs,
            **given,
            max_concurrency=self.max_concurrency,
            store=self.store,
            sessions=self._sessions,
            verbose=self.verbose,
            on_event=self.on_event,
            on_question=self.on_question,
            on_result=keep,
        )

    async def execute(self, scope: Scope, upstream: Upstream) -> Output:
        outputs = await run_members(scope, upstream)
        sections = [section for output in outputs.last for section in output.sections]
        shown = sections[0][1] if len(sections) == 1 else outputs.final  # a map's keeps its items apart
        return Output(outputs.final, ((scope.plan.name, shown),))

    def _answer(self, message: str) -> Any:
        return self.run(message).output
