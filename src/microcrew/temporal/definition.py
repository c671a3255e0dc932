"""What a caller and its workers must agree on: the crew's definition, node by node."""

from __future__ import annotations

import functools
import inspect
from importlib.metadata import version
from typing import Any

from microcrew.engine.node import Node
from microcrew.engine.plan import Plan, make_plan
from microcrew.engine.routine import Routine
from microcrew.models.llm import choose
from microcrew.runtime.keys import digest
from microcrew.temporal.values import Values

_SETTINGS = ("backstory", "task_description", "task_expected_output", "_notes", "max_rounds", "timeout")
_FUNCTIONS = ("fn", "until", "over")


class Definition:
    """A crew's plan and its fingerprint, which holds no key or address, and no bytecode or default model."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.plans = plan, _all_plans(plan)
        self.parts = {"the version of microcrew": version("microcrew")}
        for one in self.plans:
            self.parts[repr(one.name)] = digest([self.parts.get(repr(one.name)), _describe(one, one is plan)])[:12]
        self.fingerprint = digest(self.parts)
        if plan.llm is not None:  # a caller whose crew names no model leaves it to the workers
            self.parts["the crew's llm"] = digest(_models(plan.llm))[:12]
        self.values = Values(getattr(one.node, name, None) for one in self.plans for name in ("output", "_returns"))

    def mismatch(self, where: str, other: dict[str, str]) -> str:
        names = [name for name in other if other[name] != self.parts.get(name)]
        detail = f": they differ in {', '.join(names[:5])}" if names else ""
        return (
            f"{where} has a different definition of the crew {self.plan.name!r} than the run{detail}. "
            "Restart the workers with the caller's code, or give each version its own TEMPORAL_TASK_QUEUE."
        )


def _all_plans(root: Plan) -> list[Plan]:
    """Every node that may run, those that serve as tools included."""
    plans = list(root.walk())
    seen: set[Node] = set()
    for plan in plans:
        for tool in plan.node._toolset().values():
            if isinstance(tool, Routine) and tool.node and tool.node not in seen:
                seen.add(tool.node)
                plans += make_plan(tool.node, plan.llm).walk()
    return plans


def _describe(plan: Plan, is_root: bool) -> Any:
    node, tools = plan.node, plan.node._toolset().values()
    return [
        node.kind,
        list(plan.members),
        [[source.name, [[when.label, _source(when.test)] for when in whens]] for source, whens in plan.after],
        [getattr(node, name, None) for name in _SETTINGS],
        [_source(getattr(node, name, None)) for name in _FUNCTIONS],
        getattr(getattr(node, "_typed", None), "schema", None),
        [[tool.name, tool.description, tool.parameters, tool.approve, _source(tool.fn)] for tool in tools],
        None if is_root or node.llm is None else _models(node.llm),
    ]


def _models(setting: Any) -> Any:
    return [[llm.model, llm.temperature, llm.max_tokens, llm.tool_protocol] for llm in choose(setting)]


def _source(fn: Any) -> str:
    """A function's text, which unlike its bytecode is the same in every version of Python."""
    if not callable(fn):
        return fn if isinstance(fn, str) else ""
    fn = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
    # With its name, which is all that tells one condition in YAML from another.
    return getattr(fn, "__name__", "") + _text_of(getattr(fn, "__code__", None))


@functools.lru_cache(maxsize=4096)
def _text_of(code: Any) -> str:
    try:
        return " ".join(inspect.getsource(code).split())
    except (OSError, TypeError):  # built in, or typed at a prompt
        return ""
