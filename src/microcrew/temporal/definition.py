"""What a caller and its workers must agree on: the crew's definition, node by node."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from microcrew._core.code import is_ours
from microcrew._core.graph import Plan
from microcrew._core.journal import Functions
from microcrew._models.llm import choose
from microcrew._tables.each import CrewOnRow, plan_rows
from microcrew._values import digest
from microcrew.errors import ConfigError
from microcrew.temporal.payloads import Values

# Runs in flight hold digests of these, in this order. Any other setting of a node counts only when it is given.
_SETTINGS = ("backstory", "task_description", "task_expected_output", "notes", "max_rounds", "timeout")
_FUNCTIONS = ("fn", "until", "over")
_VERSION = "the version of microcrew"  # a part in format 1 alone


class Definition:
    """A crew's plan and its fingerprint, which holds no key or address, no bytecode, and none of our own code."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.plans = plan, plan.with_tools()
        self.parts: dict[str, str] = {}
        self._with_our_code = {_VERSION}  # the parts that format 1 made of what every release changes
        for one in self.plans:
            self.parts[repr(one.name)] = digest([self.parts.get(repr(one.name)), self._describe(one)])[:12]
        self.fingerprint = digest(self.parts)
        self.rows: dict[str, Any] | None = None
        for one in self.plans:
            if isinstance(one.node, CrewOnRow):  # The workers know only the crew inside.
                if one.targets:
                    raise ConfigError(f"The workers don't have {one.targets[0].name!r}. Leave out engine=.")
                self.rows, self.fingerprint = one.node.settings, Definition(one.node.crew).fingerprint
        if plan.llm is not None:  # a caller whose crew names no model leaves it to the workers
            self.parts["the crew's llm"] = digest(_models(plan.llm))[:12]
        self.functions = Functions()  # A worker reads the constants of its steps once, before any call changes them.
        self.values = Values(kind for one in self.plans for kind in _types_of(one))

    def over_rows(self, settings: dict[str, Any]) -> Definition:
        """That of a run of this crew for each row of a table."""
        definition = Definition(plan_rows(self.plan, **settings))
        definition.functions = self.functions
        return definition

    def differences(self, parts: dict[str, str]) -> list[str]:
        """The parts of a run's definition that are not as in this one."""
        unknown = self._with_our_code if _VERSION in parts else ()
        return [name for name in parts if name not in unknown and parts[name] != self.parts.get(name)]

    def is_same(self, parts: dict[str, str]) -> bool:
        return parts.keys() - {_VERSION} == self.parts.keys() and not self.differences(parts)

    def mismatch(self, where: str, parts: dict[str, str]) -> str:
        names = self.differences(parts)
        detail = f": they differ in {', '.join(names[:5])}" if names else ""
        return (
            f"{where} has a different definition of the crew {self.plan.name!r} than the run{detail}. "
            "Restart the workers with the caller's code, or give each version its own TEMPORAL_TASK_QUEUE."
        )

    def _describe(self, plan: Plan) -> Any:
        def source(fn: Any) -> str:
            """A function's text, which unlike its bytecode is the same in every version of Python."""
            if not callable(fn):
                return fn if isinstance(fn, str) else ""
            fn = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
            if is_ours(fn):
                self._with_our_code.add(repr(plan.name))
                return str(getattr(fn, "label", ""))  # of a condition in YAML
            return getattr(fn, "__name__", "") + _text_of(getattr(fn, "__code__", None))

        node, settings = plan.node, plan.node.definition()
        tools = node.toolset().values()
        described = [
            node.kind,
            list(plan.members),
            [[one.name, [[when.label, source(when.test)] for when in whens]] for one, whens in plan.after],
            [settings.pop(name, None) for name in _SETTINGS],
            [source(settings.pop(name, None)) for name in _FUNCTIONS],
            settings.pop("schema", None),
            [
                [tool.name, tool.description, tool.parameters, source(tool.approve) or tool.approve, source(tool.fn)]
                for tool in tools
            ],
            None if plan is self.plan or node.llm is None else _models(node.llm),
        ]
        for name, value in settings.items():
            if value is not None:
                described.append([name, source(value) if callable(value) else value])
        return described


def _types_of(plan: Plan) -> list[Any]:
    function = plan.node.function()
    return [getattr(plan.node, "output", None), function.returns if function else None]


def _models(setting: Any) -> Any:
    described = []
    for llm in choose(setting):
        added = [value for value in (getattr(llm, "reasoning", None), getattr(llm, "extra", None)) if value]
        described.append([llm.model, llm.temperature, llm.max_tokens, llm.tool_protocol, *added])
    return described


@functools.lru_cache(maxsize=4096)
def _text_of(code: Any) -> str:
    try:
        return " ".join(inspect.getsource(code).split())
    except (OSError, TypeError):  # built in, or typed at a prompt
        return ""
