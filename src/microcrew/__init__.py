"""Wire LLM agents with >>, run them as a graph, see what happened."""

from typing import TYPE_CHECKING, Any

from microcrew import events
from microcrew._attachments import Attachment
from microcrew._core.graph import When
from microcrew._messages import Budget, Question, Usage
from microcrew._models.llm import LLM
from microcrew._sync import call_id
from microcrew.agent import Agent, ReactAgent
from microcrew.crew import Crew
from microcrew.errors import (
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
from microcrew.nodes import Human, Loop, Map, step
from microcrew.result import Result
from microcrew.tools import Input, Tool, tool

if TYPE_CHECKING:
    from microcrew._stores import Store
    from microcrew._tables.table import Table
    from microcrew.remote import Remote

__version__ = "0.3.0"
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
    "Table",
    "Tool",
    "ToolError",
    "Usage",
    "When",
    "call_id",
    "events",
    "step",
    "tool",
]

_ON_FIRST_USE = {"Remote": "microcrew.remote", "Store": "microcrew._stores", "Table": "microcrew._tables.table"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'microcrew' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
