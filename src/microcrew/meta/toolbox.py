"""`Toolbox`: written tools, kept in a folder as one readable file each."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from microcrew import _sync
from microcrew._core.calls import AskPerson, Function, RunFunction
from microcrew._core.react import use_tool
from microcrew._core.scheduler import Scope
from microcrew._files import write_whole
from microcrew._messages import ToolCall, ToolResult, approves
from microcrew.errors import ConfigError, ToolError, require
from microcrew.meta import sandbox
from microcrew.meta.sandbox import NAME, Source, read_source
from microcrew.meta.venv import PACKAGE, Venv
from microcrew.tools import CompositeTool, Tool, tool

VERSION = 1
HEADER = "# microcrew tool, format"


class Toolbox:
    """A toolkit of functions that never run in this process. Each call gets `seconds` and `max_bytes` of memory.

    With `packages=True`, one that imports what the sandbox lacks runs in a subprocess, once a person approves it.
    """

    def __init__(
        self, folder: str | Path, *, seconds: float = 5, max_bytes: int = 128_000_000, packages: bool = False
    ) -> None:
        require("pydantic_monty", "sandbox")
        if not (
            isinstance(seconds, int | float) and 0 < seconds < math.inf and isinstance(max_bytes, int) and max_bytes > 0
        ):
            raise ConfigError(f"seconds={seconds!r} and max_bytes={max_bytes!r} are limits. Give numbers above 0.")
        self.folder = Path(folder).expanduser().resolve()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Can't make the folder {self.folder}: {error.strerror}. Name another.") from None
        self._runner = Runner(seconds, max_bytes, Venv(self.folder) if packages else None)

    @property
    def tools(self) -> list[Tool]:
        """What the folder holds now."""
        return [self._runner.as_tool(self._read(file)) for file in self._files()]

    def add(self, source: str) -> Tool:
        """Keep a documented function with typed parameters, in place of any tool of its name."""
        return self._runner.as_tool(self._keep(read_source(source)))

    def remove(self, name: str) -> None:
        if not (NAME.fullmatch(name) and (file := self.folder / f"{name}.py").is_file()):
            held = ", ".join(file.stem for file in self._files()) or "none"
            raise ToolError(f"The toolbox has no tool named {name!r}. It has: {held}.")
        self._text(file)
        file.unlink()

    def _texts(self) -> dict[str, str]:
        # Format 1 of the keys knew this step by its bytecode, so runs of that format are found only while it stays.
        return {file.stem: self._read(file).text for file in self._files()}

    def _files(self) -> list[Path]:
        return sorted(file for file in self.folder.glob("*.py") if NAME.fullmatch(file.stem))

    def _keep(self, source: Source) -> Source:
        if (file := self.folder / f"{source.name}.py").exists():
            self._text(file)  # what is not ours is never replaced
        write_whole(file, f"{HEADER} {VERSION}\n{source.text}")
        return source

    def _read(self, file: Path) -> Source:
        text = self._text(file)
        try:
            return read_source(text, file.stem)
        except ToolError as error:
            raise ToolError(f"{file}: {error}") from None

    def _text(self, file: Path) -> str:
        try:
            first, _, text = file.read_text("utf-8-sig").lstrip().partition("\n")
        except (OSError, UnicodeError) as error:
            raise ToolError(f"Can't read {file} as UTF-8 text ({error}). Save it so, or move it away.") from None
        if not (found := re.fullmatch(rf"{HEADER} (\d{{1,9}})", first.strip())):
            raise ToolError(f"{file} is not a tool's file, which starts with `{HEADER} {VERSION}`. Move it away.")
        if int(found[1]) > VERSION:
            raise ToolError(f"{file} has format {found[1]}, and we read {VERSION}. Upgrade microcrew.")
        return text


# A written source as a tool: in the sandbox, in the sandbox with other tools to call, or in a subprocess.


class Refused(ToolError):
    """A source or an install was not allowed, or the install failed. Rewriting the code is not the cure."""


class MetaTool(CompositeTool):
    """One of this package's composite tools. Written code can't call these, so it can't recurse or make tools."""


class Calls:
    """The calls that a composite tool makes on the way, each journalled, and with an id of its own."""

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
            got = await _sync.call(next, steps)
            while isinstance(got, sandbox.Reach):
                sent = _arguments(got, others)
                got = await _sync.call(steps.send, await calls.use(others[got.name], **sent))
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
