"""`Agent`, a node that works on a task with a model and tools, and `ReactAgent`, its loop alone."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, TypedDict, Unpack, overload

from microcrew import _sync
from microcrew._attachments import Attachment
from microcrew._core import prompts
from microcrew._core.calls import Function, RunFunction
from microcrew._core.graph import NodeWithOutput, explains_mistakes, plan_alone
from microcrew._core.react import Conversation, Rejected, react
from microcrew._core.scheduler import Scope, Section, Upstream
from microcrew._core.trace import OutputT
from microcrew._messages import Budget, Message, Task, name_in_session
from microcrew._models.llm import LLMLike
from microcrew._run import History, Inputs, Run, RunsTables, Sessions
from microcrew._values import clip, jsonable, valid_unicode
from microcrew.errors import GraphError, NodeError
from microcrew.result import Result
from microcrew.tools import Tool, by_name, listed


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
        """Work on a message, for up to `max_rounds` rounds of tool calls, and return the answer."""
        return str(self._agent(user_msg, max_rounds).run(verbose=verbose))

    async def arun(self, user_msg: str, max_rounds: int = 10, *, verbose: bool = True) -> str:
        """`run`, on the caller's event loop."""
        return str(await self._agent(user_msg, max_rounds).arun(verbose=verbose))

    def _agent(self, task: str, max_rounds: int) -> Agent:
        def make() -> Agent:
            return Agent("ReactAgent", self.system_prompt, task, "", self.tools, self.model, max_rounds=max_rounds)

        return contextvars.Context().run(make)  # so that it joins no crew


class _Settings(TypedDict, total=False):
    max_rounds: int
    timeout: float | None
    check: Callable[[Any], Any] | None
    sees: Collection[str] | None
    examples: Sequence[tuple[Any, Any]] | None
    context_tokens: int | None


class Agent(NodeWithOutput, RunsTables, Generic[OutputT]):
    """Works on its task with what its dependencies gave it, and hands its output to its dependents.

    Every argument is an attribute that can be changed between runs.

    Args:
        name: Unique within its crew.
        backstory: Its system prompt. Here and in the next two, `{name}` is replaced by that input of the run.
        task_description: What it is to do.
        task_expected_output: What its answer should look like.
        tools: One or a list of functions, `Tool`s, toolkits, agents or crews.
        llm: A model's name, an `LLM`, or a list of fallbacks. By default the crew's.
        output: Any type that pydantic validates. The answer is read as that type.
        max_rounds: How many rounds of tool calls it gets before it must answer.
        timeout: Seconds for its whole task.
        check: A function of the output. It returns `None` or `True` to accept it, or a reason to send it back.
        sees: The names of the dependencies whose outputs it is shown, if not all.
        examples: Pairs of an input and its right output. Of more than eight, those most like the input are shown.
        context_tokens: The most that one request may hold. By default, what the model's window allows.
    """

    kind = "agent"
    uses_model = True
    describes_output = True  # whether the prompt describes a typed output
    few_shot_turns: tuple[Message, ...] = ()  # Example turns that only a guided model is shown.

    @overload  # With a class as `output`, a type checker knows what the agent gives.
    def __init__(
        self,
        name: str,
        backstory: str,
        task_description: str,
        task_expected_output: str = "",
        tools: Any = None,
        llm: LLMLike = None,
        *,
        output: type[OutputT],
        **settings: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        backstory: str,
        task_description: str,
        task_expected_output: str = "",
        tools: Any = None,
        llm: LLMLike = None,
        *,
        output: object = None,
        **settings: Unpack[_Settings],
    ) -> None: ...
    @explains_mistakes('Agent("Poet", "You are a poet.", "Write a poem about {topic}.")')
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
        check: Callable[[Any], Any] | None = None,
        sees: Collection[str] | None = None,
        examples: Sequence[tuple[Any, Any]] | None = None,
        context_tokens: int | None = None,
    ) -> None:
        self.react_agent = ReactAgent(tools, llm, backstory)  # It only holds these. The loop is in `_core/react.py`.
        self.task_description, self.task_expected_output = task_description, task_expected_output
        self.output, self.max_rounds, self.timeout = output, max_rounds, timeout
        self.check, self.sees, self.examples, self.context_tokens = check, sees, examples, context_tokens
        self._notes: tuple[Section, ...] = ()  # from receive_context
        self._upstream_outputs: tuple[Section, ...] = ()  # by dependencies, for `run`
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
    def context(self) -> str:
        """What it was given by `receive_context`, and what its dependencies last handed over."""
        return prompts.context(prompts.as_shown(self._notes + self._upstream_outputs, []))

    @context.setter
    def context(self, text: str) -> None:
        self._notes, self._upstream_outputs = (), ()
        if text:
            self.receive_context(text)

    def receive_context(self, text: str) -> None:
        """Give it something to know in every run."""
        self._notes += (("", text),)

    def create_prompt(self) -> str:
        """The message that `run` sends, after the backstory."""
        return prompts.paragraphs(self.context, self._task({}, []))

    @explains_mistakes('agent.run({"topic": "the sea"})')
    def run(
        self,
        inputs: Inputs = None,
        *,
        session: str | None = None,
        verbose: bool = True,
        deps: Mapping[str, Any] | None = None,
        llm: LLMLike = None,
        budget: Budget | None = None,
        history: History = None,
    ) -> OutputT:
        """Run this agent alone, on its `context`. Returns its output, and hands that to each dependent."""
        return self._hand_on(self._alone(inputs, session, verbose, deps, llm, budget, history).run())

    async def arun(self, inputs: Inputs = None, **options: Any) -> OutputT:
        """`run`, on the caller's event loop. It takes the same arguments."""
        return self._hand_on(await self._alone(inputs, **options).arun())

    def _alone(
        self,
        inputs: Inputs,
        session: str | None = None,
        verbose: bool = True,
        deps: Mapping[str, Any] | None = None,
        llm: LLMLike = None,
        budget: Budget | None = None,
        history: History = None,
    ) -> Run:
        """The crew around it, if there is one, lends its model, deps and person, and its store for a session."""

        def lent(setting: str) -> Any:
            values = (getattr(group, setting, None) for group in self._groups_around())
            return next((value for value in values if value is not None), None)

        return Run(
            plan=plan_alone(self, llm or self.llm or lent("llm"), {**(lent("deps") or {}), **(deps or {})}),
            crew_name=self.name,
            inputs=inputs,
            session=session,
            history=history,
            budget=budget or Budget(),
            store=None if session is None else lent("store"),
            sessions=self._sessions,
            handed=self._upstream_outputs,
            verbose=verbose,
            on_question=lent("on_question"),
        )

    def _hand_on(self, result: Result) -> OutputT:
        output: OutputT = result.output
        for target in self.dependents:
            if isinstance(target, Agent) and (target.sees is None or self.name in target.sees):
                order = [source.name for source in target.dependencies]
                handed = dict(target._upstream_outputs) | {self.name: output}
                ranked = sorted(handed, key=lambda name: order.index(name) if name in order else -1)
                target._upstream_outputs = tuple((name, handed[name]) for name in ranked)
        return output

    # As a node.

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        inputs = scope.group.inputs
        attachments: list[Attachment] = []
        backstory = valid_unicode(prompts.fill_placeholders(self.backstory, inputs, attachments))
        shown = prompts.as_shown(self._notes + self._sections(scope, upstream), attachments)
        text = valid_unicode(self._task(inputs, attachments))

        messages = [prompts.system_message(backstory)] if backstory else []
        if self.examples:
            from microcrew._core.examples import with_examples

            messages, shown, text = with_examples(self, inputs, backstory, shown, text)
        history = len(messages)
        messages += scope.group.histories.get(name_in_session(scope.path), scope.group.turns)
        task = Task(len(messages), shown, text, self.few_shot_turns)
        messages.append(prompts.task_message(task, attachments))

        conversation = Conversation(scope, messages, task, history, self.context_tokens)
        accept = functools.partial(self._accept, scope, task)
        work = react(scope, conversation, self.max_rounds, accept, self._typed.schema if self._typed else None)
        return await (work if self.timeout is None else self._in_time(work))

    def _sections(self, scope: Scope, upstream: Upstream) -> tuple[Section, ...]:
        """What it is shown besides its own texts."""
        group = scope.group
        if self.sees is not None:
            sources = [source.name for source, _ in scope.plan.after]
            upstream = [output for name, output in zip(sources, upstream, strict=False) if name in self.sees]
        handed = prompts.handed_on(upstream)
        # Oldest first: a loop's upstream, its earlier rounds, then this round.
        sections = group.earlier + handed if scope.plan.after else handed + group.earlier
        if not group.mapped:
            group.received[self] = sections
        return prompts.unmentioned(scope, [prompts.input_of(name) for name in self.placeholders()]) + sections

    def _task(self, inputs: Mapping[str, Any], attachments: list[Attachment]) -> str:
        description = prompts.fill_placeholders(self.task_description, inputs, attachments)
        expected = prompts.fill_placeholders(self.task_expected_output, inputs, attachments)
        form = self._typed.form if self._typed and self.describes_output else ""
        return prompts.paragraphs(description, f"Expected output: {expected}" if expected else "", form)

    async def _accept(self, scope: Scope, task: Task, answer: str) -> Any:
        output: Any = prompts.without_copied_tag(answer, task.context, self.backstory + task.text)
        if self._typed:
            try:
                output = await scope.context.read_as(self._typed, output)
            except ValueError as error:
                raise Rejected(str(error), malformed=True) from None
        if check := self.function():
            objection = await scope.perform(RunFunction(scope.path, (output,), {}, check))
            if objection:
                raise Rejected(objection)
        return output

    async def _in_time(self, work: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await work
        except TimeoutError:
            if limit.expired():
                raise NodeError(f"it did not finish within its timeout of {self.timeout:g} s. Raise that.") from None
            raise

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        for text in ("backstory", "task_description", "task_expected_output"):
            if not isinstance(getattr(self, text), str):
                raise GraphError(f"{self.name!r} has {text}={getattr(self, text)!r}. Give it text.")
        if not (isinstance(self.max_rounds, int) and self.max_rounds >= 1):
            raise GraphError(f"{self.name!r} has max_rounds={self.max_rounds!r}. Give a whole number from 1 up.")
        if not (self.timeout is None or (isinstance(self.timeout, int | float) and self.timeout > 0)):
            raise GraphError(f"{self.name!r} has timeout={self.timeout!r}. Give a number of seconds, or None.")
        if not (self.context_tokens is None or (isinstance(self.context_tokens, int) and self.context_tokens >= 1)):
            raise GraphError(f"{self.name!r} has context_tokens={self.context_tokens!r}. Give a whole number, or None.")
        if self.check is not None and not callable(self.check):
            raise GraphError(f"{self.name!r} has check={self.check!r}. Give a function of its output.")
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in self.examples or ()):
            raise GraphError(f"The examples of {self.name!r} must be pairs. Give a list of (input, output).")
        if self.sees is not None and not set(self.sees) <= {source.name for source in self.dependencies}:
            raise GraphError(f"{self.name!r} has sees={self.sees!r}. Give a list of the names of its dependencies.")
        prompts.check_placeholders(self.name, self.placeholders(), inputs)
        for tool in self.toolset().values():
            for name, required in tool.run_inputs.items():
                if required and name not in inputs and name not in deps:
                    raise GraphError(
                        f"{self.name!r} has the tool {tool.name!r}, which needs the input {name!r}. "
                        "Pass it to run(): among the inputs, or in deps= if it is a token or a connection."
                    )

    def placeholders(self) -> list[str]:
        return prompts.placeholders_in(f"{self.backstory}\n{self.task_description}\n{self.task_expected_output}")

    def toolset(self) -> dict[str, Tool]:
        return by_name(self.tools)

    def function(self) -> Function | None:
        return None if self.check is None else _check_as_function(self.check)

    def definition(self) -> dict[str, Any]:
        texts = ("backstory", "task_description", "task_expected_output")
        settings = {name: getattr(self, name) for name in (*texts, "max_rounds", "timeout", "check")}
        settings["sees"] = None if self.sees is None else sorted(self.sees)
        settings["examples"] = jsonable(self.examples) if self.examples else None
        settings["context_tokens"] = self.context_tokens
        return settings | {"notes": self._notes, "schema": self._typed.schema if self._typed else None}

    def tool_description(self) -> str:
        return clip(f"{self.backstory} {self.task_description}".strip(), 500)

    def _answer(self, message: str) -> Any:
        return self._alone(message, None, False).run().output


# An agent's `check=`, as a function whose verdict the journal can keep.


def _check_as_function(check: Callable[[Any], Any]) -> Function:
    """It gives None to accept an output, or else what the model is told."""

    async def objection_async(pending: Any) -> str | None:
        try:
            return _objection(await pending)
        except ValueError as error:
            return _objection(str(error))

    async def run_async(output: Any) -> str | None:
        return await objection_async(_sync.call(check, output))

    def run(output: Any) -> Any:
        try:
            verdict = check(output)
        except ValueError as error:
            verdict = str(error)
        return objection_async(verdict) if inspect.isawaitable(verdict) else _objection(verdict)

    return Function("check", run_async if inspect.iscoroutinefunction(check) else run, check=check)


def _objection(verdict: Any) -> str | None:
    if isinstance(verdict, str):
        told = f"{prompts.REJECTED} {verdict}".strip()
        return f"{told}." if told[-1].isalnum() else told
    if verdict is not None and verdict not in (True, False):
        raise NodeError(
            f"its check returned a {type(verdict).__name__}, which could mean yes or no. "
            "Return True or None to accept, and False or a text to send the answer back."
        )
    return None if verdict is None or verdict else prompts.REJECTED
