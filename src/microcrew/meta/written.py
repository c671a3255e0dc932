"""A written source as a tool: in the sandbox, in the sandbox with other tools to call, or in a subprocess."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from microcrew import bridge
from microcrew.engine.calls import AskPerson, RunFunction
from microcrew.engine.function import Function
from microcrew.engine.scope import Scope
from microcrew.engine.tool_use import EngineTool, use_tool
from microcrew.meta import sandbox
from microcrew.meta.source import Source
from microcrew.meta.venv import PACKAGE, Venv
from microcrew.records.calls import ToolResult, approves
from microcrew.records.errors import ToolError
from microcrew.records.messages import ToolCall
from microcrew.tools.tool import Tool, tool


class Refused(ToolError):
    """A source or an install was not allowed, or the install failed. Rewriting the code is not the cure."""


class MetaTool(EngineTool):
    """One of this package's engine tools. Written code can't call these, so it can't recurse or make tools."""


class Calls:
    """The calls that an engine tool makes on the way, each through the seam and with an id of its own."""

    def __init__(self, scope: Scope, number: int) -> None:
        self.scope, self.number, self.made = scope, number, 0

    async def use(self, one: Tool, /, **arguments: Any) -> ToolResult:
        self.made += 1
        call = ToolCall(id=f"inner_{self.number}_{self.made}", name=one.name, arguments=arguments)
        return await use_tool(self.scope, {one.name: one}, call, self.number)


def reachable(scope: Scope) -> dict[str, Tool]:
    """What written code may call: the other tools of the agent that uses it."""
    held = scope.plan.node.toolset()
    return {name: one for name, one in held.items() if not (isinstance(one, MetaTool) or source_of(one))}


def source_of(one: Tool) -> Source | None:
    return getattr(one.fn, "_written_from", None)


def value_of(result: ToolResult) -> str:
    if result.failed:
        raise ToolError(result.text.removeprefix("Error: "))
    return result.text


@dataclass(frozen=True)
class Runner:
    """Runs sources within a toolbox's limits. `arguments=None` stands for a source's examples."""

    seconds: float
    max_bytes: int
    venv: Venv | None

    def needs_venv(self, source: Source) -> bool:
        return bool(self.venv and source.modules - sandbox.MODULES)

    def as_tool(self, source: Source) -> Tool:
        def fn(**arguments: Any) -> Any:
            if not (self.venv and self.needs_venv(source)):
                return next(sandbox.steps(source, arguments, self.seconds, self.max_bytes))
            if not self.venv.mark(source).exists():
                raise Refused(f"{source.name} is not approved yet. Give it to an agent, whose first call asks.")
            return self.venv.run(source, arguments, self.seconds)

        fn.__doc__ = source.doc
        vars(fn).update(__signature__=source.signature, _written_from=source)
        plain = tool(fn, name=source.name, timeout=None)
        return _Reaching(self, source, plain) if source.outside or self.needs_venv(source) else plain

    async def try_out(self, calls: Calls, source: Source, others: dict[str, Tool]) -> None:
        """Run the examples. Made-up inputs must have no effect, so the trial ends at a valid call to another tool."""
        if self.needs_venv(source):
            await self.in_venv(calls, source, None)
            return

        def try_examples(code: str) -> str:
            if unknown := [name for name in source.outside if name not in others]:
                raise ToolError(f"{unknown[0]} is not defined. Define it or import it.")
            if source.opens_files:  # it may catch the error, and so pass its trial
                raise ToolError("There are no files, so open() always fails. Take the data as a parameter.")
            steps = sandbox.steps(source, None, self.seconds, self.max_bytes, others)
            if isinstance(reach := next(steps), sandbox.Reach):
                steps.close()
                _arguments(reach, others)
                return f"The examples ran as far as the call of {reach.name}, which was not made."
            return "The examples ran."

        value_of(await calls.use(tool(try_examples, timeout=None), code=source.text))

    async def in_sandbox(self, calls: Calls, source: Source, arguments: dict[str, Any]) -> Any:
        """A resumed run executes the code again, so its clock and its random numbers come from the journal."""
        others = reachable(calls.scope)
        now = await calls.scope.perform(RunFunction(calls.scope.path, (calls.number,), {}, Function("now", _now)))
        steps = sandbox.steps(source, arguments, self.seconds, self.max_bytes, others, datetime.fromisoformat(now))
        try:
            got = await bridge.call(next, steps)
            while isinstance(got, sandbox.Reach):
                sent = _arguments(got, others)
                got = await bridge.call(steps.send, await calls.use(others[got.name], **sent))
            return got
        finally:
            with suppress(ValueError):  # cancelled while it computes: it ends at its limit
                steps.close()

    async def in_venv(self, calls: Calls, source: Source, arguments: dict[str, Any] | None) -> str:
        venv = self.venv
        assert venv
        if not venv.mark(source).exists():
            question = f"Run this code outside the sandbox, with all your rights?\n\n{source.text}"
            answer = await calls.scope.perform(AskPerson(calls.scope.path, question, is_approval=True))
            if not approves(answer):
                raise Refused(f"The user refused to run the code of {source.name}. They said: {answer}")
            venv.approve(source)

        async def run_code(code: str, given: Any) -> Any:
            return await venv.run(source, arguments, self.seconds)

        installed: list[str] = []
        while True:
            result = await calls.use(tool(run_code, timeout=None), code=source.text, given=arguments)
            missing = result.failed and re.match(r"Error: ModuleNotFoundError: No module named '(\w+)", result.text)
            if not missing or (package := _package(source, missing[1])) in installed:
                return value_of(result)
            install = await calls.use(tool(venv.install_package, approve=True, timeout=None), package=package)
            if install.failed:
                raise Refused(f"{source.name} needs the package {package}, which was not installed. {install.text}")
            installed.append(package)


class _Reaching(MetaTool):
    def __init__(self, runner: Runner, source: Source, plain: Tool) -> None:
        super().__init__(plain.name, plain.description, plain.parameters, plain.fn)
        self.reader, self.runner, self.source = plain.reader, runner, source

    async def run_within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        run = self.runner.in_venv if self.runner.needs_venv(self.source) else self.runner.in_sandbox
        value = await run(Calls(scope, number), self.source, arguments)
        return "Done." if value is None else value


def _now(call: int) -> str:
    return datetime.now().astimezone().isoformat()


def _arguments(reach: sandbox.Reach, others: dict[str, Tool]) -> dict[str, Any]:
    if reach.name not in others:
        raise ToolError(f"There is no tool named {reach.name!r}.")
    names = list(others[reach.name].parameters.get("properties", ()))
    if len(reach.args) > len(names):
        raise ToolError(f"{reach.name} takes only ({', '.join(names)}).")
    others[reach.name].check(sent := dict(zip(names, reach.args, strict=False)) | reach.kwargs)
    return sent


def _package(source: Source, module: str) -> str:
    """What to install for a module: its own name, or the one after it in `import bs4  # pip: beautifulsoup4`."""
    named = re.search(rf"^\s*(?:import|from)\s+{module}\b.*#\s*pip:(.*)", source.text, re.MULTILINE)
    if not PACKAGE.fullmatch(package := (named[1].strip() if named else module).replace(".", "-")):
        raise ToolError(f"{package!r} is no package name. Give a name alone, with no version, option or address.")
    return package
