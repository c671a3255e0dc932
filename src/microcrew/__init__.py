"""Wire LLM agents with >>, run them as a graph, see what happened."""

from typing import TYPE_CHECKING, Any

from microcrew import events
from microcrew.agent import Agent, ReactAgent
from microcrew.bridge import call_id
from microcrew.crew import Crew
from microcrew.graph.edges import When
from microcrew.models.llm import LLM
from microcrew.nodes.human import Human
from microcrew.nodes.loop import Loop
from microcrew.nodes.map import Map
from microcrew.nodes.step import step
from microcrew.records.attachment import Attachment
from microcrew.records.calls import Budget, Question
from microcrew.records.errors import (
    BudgetError,
    ConfigError,
    GraphError,
    MicrocrewError,
    ModelError,
    ModelTimeout,
    NodeError,
    RunError,
    StoreError,
    ToolError,
)
from microcrew.records.usage import Usage
from microcrew.result import Result
from microcrew.tools.inputs import Input
from microcrew.tools.tool import Tool, tool

if TYPE_CHECKING:
    from microcrew.remote import Remote
    from microcrew.stores import Store

__all__ = [
    "LLM",
    "Agent",
    "Attachment",
    "Budget",
    "BudgetError",
    "ConfigError",
    "Crew",
    "GraphError",
    "Human",
    "Input",
    "Loop",
    "Map",
    "MicrocrewError",
    "ModelError",
    "ModelTimeout",
    "NodeError",
    "Question",
    "ReactAgent",
    "Remote",
    "Result",
    "RunError",
    "Store",
    "StoreError",
    "Tool",
    "ToolError",
    "Usage",
    "When",
    "call_id",
    "events",
    "step",
    "tool",
]

_ON_FIRST_USE = {"Remote": "microcrew.remote", "Store": "microcrew.stores"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'microcrew' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
