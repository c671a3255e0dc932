"""`Agent`, a node that works on a task with a model and tools, and `ReactAgent`, its loop alone."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from microcrew.engine import prompts
from microcrew.engine.node import Node
from microcrew.engine.plan import plan_alone
from microcrew.engine.react import react
from microcrew.engine.scope import Scope, Section, Upstream
from microcrew.engine.toolset import by_name, listed
from microcrew.models.llm import LLMLike
from microcrew.records.codec import clip, valid_unicode
from microcrew.records.errors import GraphError, NodeError
from microcrew.records.messages import Message
from microcrew.result import Result
from microcrew.runner import Inputs, Run, Sessions
from microcrew.tools.tool import Tool

if TYPE_CHECKING:
    from microcrew.engine.typed import Typed


class ReactAgent:
    """A model that calls tools until it can answer."""

    def __init__(self, tools: Any = (), model: LLMLike = None, system_prompt: str = "") -> None:
        self.tools, self.model, self.system_prompt = tools, model, system_prompt

    @property
    def tools(self) -> list[Any]:
        return self._tools

    @tools.setter
    def tools(self, tools: Any) -> None:
        self._tools = listed(tools)

    def run(self, user_msg: str, max_rounds: int = 10, *, verbose: bool = True) -> str:
        return str(self._agent(user_msg, max_rounds).run(verbose=verbose))

    async def arun(self, user_msg: str, max_rounds: int = 10, *, verbose: bool = True) -> str:
        return str(await self._agent(user_msg, max_rounds).arun(verbose=verbose))

    def _agent(self, task: str, max_rounds: int) -> Agent:
        arguments = ("ReactAgent", self.system_prompt, task, "", self.tools, self.model)
        return contextvars.Context().run(Agent, *arguments, max_rounds=max_rounds)  # so that it joins no crew


class Agent(Node):
    """Works on its task with what its dependencies gave it, and hands its output to its dependents.

    `{name}` in its texts is replaced by that input of the run. `output` is any type that pydantic validates.
    `max_rounds` limits its rounds of tool calls, and `timeout` its whole task, in seconds.
    """

    kind = "agent"
    _uses_model = True

    def __init__(
        self,
        name: str,
        backstory: str,
        task_description: str,
        task_expected_output: str = "",
        tools: Any = None,
        llm: LLMLike = None,
        *,
        output: Any = None,
        max_rounds: int = 10,
        timeout: float | None = None,
    ) -> None:
        self.react_agent = ReactAgent(tools, llm, backstory)
        self.task_description, self.task_expected_output = task_description, task_expected_output
        self.output, self.max_rounds, self.timeout = output, max_rounds, timeout
        self._notes: tuple[Section, ...] = ()  # from receive_context
        self._handed: tuple[Section, ...] = ()  # by dependencies, for a run by hand
        self._sessions = Sessions()
        super().__init__(name)

    @property
    def backstory(self) -> str:
        return self.react_agent.system_prompt

    @backstory.setter
    def backstory(self, text: str) -> None:
        self.react_agent.system_prompt = text

    @property
    def tools(self) -> list[Any]:
        return self.react_agent.tools

    @tools.setter
    def tools(self, tools: Any) -> None:
        self.react_agent.tools = tools

    @property
    def llm(self) -> LLMLike:
        return self.react_agent.model

    @llm.setter
    def llm(self, llm: LLMLike) -> None:
        self.react_agent.model = llm

    @property
    def output(self) -> Any:
        return self._typed and self._typed.kind

    @output.setter
    def output(self, kind: Any) -> None:
        self._typed: Typed | None = None
        if kind is not None and kind is not str:
            from microcrew.engine import typed

            self._typed = typed.Typed(kind)

    @property
    def context(self) -> str:
        """What it was given by `receive_context`, and what its dependencies last handed over."""
        return prompts.context(self._notes + self._handed)

    @context.setter
    def context(self, text: str) -> None:
        self._notes, self._handed = (("", text),) if text else (), ()

    def receive_context(self, text: str) -> None:
        """Give it something to know in every run."""
        self._notes += (("", text),)

    def create_prompt(self) -> str:
        """The message that a run by hand sends, after the backstory."""
        return self._prompt({}, self._handed)

    def run(self, inputs: Inputs = None, *, session: str | None = None, verbose: bool = True) -> Any:
        """Run this agent alone, on its `context`. Returns its output, and hands that to each dependent."""
        return self._hand_on(self._alone(inputs, session, verbose).run())

    async def arun(self, inputs: Inputs = None, *, session: str | None = None, verbose: bool = True) -> Any:
        return self._hand_on(await self._alone(inputs, session, verbose).arun())

    def _alone(self, inputs: Inputs, session: str | None, verbose: bool) -> Run:
        """The crew around it, if there is one, lends its model and its person, and its store for a session."""
        groups = [self._group] if self._group else []
        while groups and (outer := groups[-1]._group) and outer not in groups:
            groups.append(outer)

        def lent(name: str) -> Any:
            return next((value for group in groups if (value := getattr(group, name, None)) is not None), None)

        run = Run(plan_alone(self, lent("llm")), inputs, session=session, sessions=self._sessions, verbose=verbose)
        run.on_question, run.store = lent("on_question"), None if session is None else lent("store")
        run.handed = self._handed
        return run

    def _hand_on(self, result: Result) -> Any:
        for target in self.dependents:
            if isinstance(target, Agent):
                order = [source.name for source in target.dependencies]
                handed = dict(target._handed) | {self.name: result.output}
                ranked = sorted(handed, key=lambda name: order.index(name) if name in order else -1)
                target._handed = tuple((name, handed[name]) for name in ranked)
        return result.output

    def _prompt(self, inputs: Mapping[str, Any], sections: tuple[Section, ...]) -> str:
        task, expected = prompts.fill(self.task_description, inputs), prompts.fill(self.task_expected_output, inputs)
        shown = self._notes + sections
        return prompts.task(
            task, expected, prompts.context(shown) if shown else "", self._typed.form if self._typed else ""
        )

    def _mentions(self) -> list[str]:
        return prompts.placeholders(f"{self.backstory}\n{self.task_description}\n{self.task_expected_output}")

    # As a node.

    def _answer(self, message: str) -> Any:
        return self._alone(message, None, False).run().output

    def _toolset(self) -> dict[str, Tool]:
        return by_name(self.tools)

    def _purpose(self) -> str:
        return clip(f"{self.backstory} {self.task_description}".strip(), 500)

    def _check(self, inputs: Collection[str], incoming: int) -> None:
        for text in ("backstory", "task_description", "task_expected_output"):
            if not isinstance(getattr(self, text), str):
                raise GraphError(f"{self.name!r} has {text}={getattr(self, text)!r}. Give it text.")
        if not (isinstance(self.max_rounds, int) and self.max_rounds >= 1):
            raise GraphError(f"{self.name!r} has max_rounds={self.max_rounds!r}. Give a whole number from 1 up.")

    async def _execute(self, scope: Scope, upstream: Upstream) -> Any:
        setting = scope.setting
        sections = tuple(section for output in upstream if output for section in output.sections)
        # Oldest first: a loop's upstream, its earlier rounds, then this round.
        sections = setting.earlier + sections if scope.plan.after else sections + setting.earlier
        if not setting.mapped:
            setting.received[self] = sections
        if setting.mapped and not scope.plan.after and "item" not in self._mentions():
            sections = (("item", setting.inputs["item"]), *sections)
        if "message" in setting.inputs and "message" not in self._mentions():
            sections = (("user", setting.inputs["message"]), *sections)

        backstory = valid_unicode(prompts.fill(self.backstory, setting.inputs))
        messages = [Message("system", backstory)] if backstory else []
        messages += [*setting.turns, Message("user", valid_unicode(self._prompt(setting.inputs, sections)))]
        if self.timeout is None:
            return await react(scope, messages, self.max_rounds, self._typed)
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await react(scope, messages, self.max_rounds, self._typed)
        except TimeoutError:
            if limit.expired():
                raise NodeError(f"it did not finish within its timeout of {self.timeout:g} s. Raise that.") from None
            raise
