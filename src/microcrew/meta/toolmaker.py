"""The tool maker: how a worker has a tool made, repaired or removed."""

from __future__ import annotations

import keyword
import re
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence, Sized
from typing import Any

from microcrew._core.graph import Node
from microcrew._core.react import Conversation, delegate, react
from microcrew._core.scheduler import Scope, Upstream
from microcrew._messages import Message
from microcrew.errors import ToolError
from microcrew.meta import prompts
from microcrew.meta.sandbox import MODULES, NAME, Source, read_source
from microcrew.meta.toolbox import Calls, MetaTool, Refused, Toolbox, reachable, value_of
from microcrew.tools import Tool, tool

Changes = dict[str, Source | None]  # by name; None for a tool that is removed
ACTIONS = {
    "make_tool": (prompts.MAKE_TOOL, "name", "purpose"),
    "repair_tool": ("Have a made tool repaired, when it fails or is wrong.", "name", "problem"),
    "remove_tool": ("Remove a made tool for good.", "name"),
}


class Workshop:
    """One worker's toolkit of written tools, for one run.

    It follows from recorded calls alone: what the toolbox held when the run began, and what the workers `before` this
    one and itself have changed. Reading the folder again would change the requests of a resumed run.
    """

    def __init__(self, box: Toolbox, granted: Mapping[str, Tool], before: Sequence[Changes], max_repairs: int) -> None:
        self.box, self.granted, self.before, self.max_repairs = box, granted, before, max_repairs
        self.changes: Changes = {}
        self.repairs: Counter[str] = Counter()
        self.hopeless: set[str] = set()

    @property
    def sources(self) -> dict[str, Source]:
        return present([*self.before, self.changes])

    @property
    def tools(self) -> list[Tool]:
        sources = self.sources.values()
        needed = [self.granted[name] for source in sources for name in source.outside if name in self.granted]
        works = [getattr(self, name) for name in actions(sources)]
        return [*needed, *map(self.box._runner.as_tool, sources), *map(_Action, works)]

    async def make_tool(self, calls: Calls, name: str, purpose: str) -> str:
        if not NAME.fullmatch(name) or keyword.iskeyword(name):
            raise ToolError(f"{name!r} can't name a Python function. Give a name such as count_words.")
        if name in (*self.granted, *ACTIONS, *calls.scope.plan.node.toolset()):
            raise ToolError(f"There is a tool named {name} already. Call it, or choose another name.")
        if name in self.hopeless:
            raise ToolError(f"{name} could not be made to work. Do without it, or say that you can't.")
        await _Toolmaker(self, name, purpose, "", "").work_for(calls)
        return f"Made {name}. Call it now."

    async def repair_tool(self, calls: Calls, name: str, problem: str) -> str:
        source = self._held(name)
        await _Toolmaker(self, name, source.doc, source.text, problem).work_for(calls)
        return f"Repaired {name}. Call it again."

    async def remove_tool(self, calls: Calls, name: str) -> str:
        self._held(name)
        await self.change(calls, name, None)
        return f"Removed {name}."

    async def change(self, calls: Calls, name: str, source: Source | None) -> None:
        def update_toolbox(name: str, code: str | None) -> None:
            if source:
                self.box._keep(source)
            elif (file := self.box.folder / f"{name}.py").exists():
                # A model decided this, and the tool may be the user's own work.
                (self.box.folder / ".removed").mkdir(exist_ok=True)
                shutil.copy(file, self.box.folder / ".removed")
                self.box.remove(name)

        value_of(await calls.use(tool(update_toolbox), name=name, code=source and source.text))
        self.changes[name] = source

    def _held(self, name: str) -> Source:
        if name not in self.sources:
            raise ToolError(f"{name!r} is not a made tool. These are: {', '.join(self.sources)}.")
        return self.sources[name]


def actions(made: Sized) -> list[str]:
    return list(ACTIONS) if made else ["make_tool"]


def present(history: Sequence[Changes]) -> dict[str, Source]:
    latest = {name: source for changes in history for name, source in changes.items()}
    return {name: source for name, source in latest.items() if source}


class _Action(MetaTool):
    def __init__(self, work: Callable[..., Awaitable[str]]) -> None:
        description, *names = ACTIONS[work.__name__]
        properties = {name: {"type": "string"} for name in names}
        super().__init__(
            work.__name__, description, {"type": "object", "properties": properties, "required": names}, work
        )

    async def run_within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        return await self.fn(Calls(scope, number), *(arguments[name] for name in self.parameters["required"]))


class _Toolmaker(Node):
    """Writes one tool and tries it, until it works or its repairs are used up. It starts from `code`, if any."""

    kind = "agent"

    def __init__(self, workshop: Workshop, wanted: str, purpose: str, code: str, problem: str) -> None:
        super().__init__("Toolmaker")
        self.workshop, self.wanted, self.purpose, self.code, self.problem = workshop, wanted, purpose, code, problem

    async def work_for(self, calls: Calls) -> None:
        self.others = reachable(calls.scope)
        await delegate(calls.scope, self, self.purpose)

    async def execute(self, scope: Scope, upstream: Upstream) -> str:
        workshop, name, code, problem, calls = self.workshop, self.wanted, self.code, self.problem, Calls(scope, 0)
        asserts = scope.context.key_format >= 3  # A run that an earlier release began keeps its prompts.
        rules = Message("system", prompts.toolmaker(self.others, bool(workshop.box._runner.venv), asserts))
        while not code or workshop.repairs[name] < workshop.max_repairs:
            workshop.repairs[name] += bool(code)
            reply = await react(
                scope,
                Conversation(scope, [rules, Message("user", prompts.write(name, self.purpose, code, problem))]),
                1,
            )
            code = _code_in(reply, name)
            try:
                source = read_source(code, name)
                if source.code == source.text:
                    raise ToolError(f"There is no example. After the function, call {name} with example inputs.")
                await workshop.box._runner.try_out(calls, source, self.others)
            except Refused:
                raise
            except ToolError as error:
                problem = str(error)
            else:
                await workshop.change(calls, name, source)
                return source.text
        workshop.hopeless.add(name)
        if name in workshop.sources:
            await workshop.change(calls, name, None)
        raise ToolError(f"{name} still fails after {workshop.max_repairs} repairs, and is removed. {problem}")


def _code_in(reply: str, tool_name: str) -> str:
    """A reply's last version of a tool, with the imports that it forgot: a small model can't mend that when told."""
    blocks = re.findall(r"^```[^\n]*\n(.*?)^```", reply, re.DOTALL | re.MULTILINE) or [reply]
    last = max((index for index, block in enumerate(blocks) if f"def {tool_name}(" in block), default=0)
    helpers = [block for block in blocks[:last] if not re.search(rf"\b{tool_name}\(", block)]
    code = "\n".join([*helpers, *blocks[last:]])
    used = [name for name in sorted(MODULES) if re.search(rf"(?<![\w.]){name}\.\w", code)]
    return "".join(f"import {name}\n" for name in used if not re.search(rf"\bimport\b.*\b{name}\b", code)) + code
