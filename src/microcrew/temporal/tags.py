"""The names under which our own records travel. They are in histories, so they stay when a class moves."""

from __future__ import annotations

from typing import Any

from microcrew.engine.calls import AskModel, RunFunction, RunTool
from microcrew.engine.prompts import ItemOutputs
from microcrew.engine.scope import Environment
from microcrew.nodes.map import Batch
from microcrew.records.calls import Budget, Question
from microcrew.records.events import KINDS
from microcrew.records.messages import Message, Reply, Task, ToolCall, ToolSpec
from microcrew.records.prices import Charge
from microcrew.records.sketch import Sketch
from microcrew.records.usage import Usage
from microcrew.runtime.runtime import Tally
from microcrew.temporal.payloads import Assignment

CLASSES: dict[str, Any] = {
    **KINDS,
    "ask_model": AskModel,
    "assignment": Assignment,
    "batch": Batch,
    "budget": Budget,
    "charge": Charge,
    "environment": Environment,
    "item_outputs": ItemOutputs,
    "message": Message,
    "question": Question,
    "reply": Reply,
    "run_function": RunFunction,
    "run_tool": RunTool,
    "sketch": Sketch,
    "tally": Tally,
    "task": Task,
    "tool_call": ToolCall,
    "tool_spec": ToolSpec,
    "usage": Usage,
}
TAGS = {kind: tag for tag, kind in CLASSES.items()}

# Format 1 gave a class's module and name. Those that are not listed are the tag in CamelCase.
FORMAT_1 = {
    "Job": "assignment",
    "ModelCall": "ask_model",
    "Setting": "environment",
    "StepCall": "run_function",
    "ToolUse": "run_tool",
    "_Tally": "tally",
    **{tag.title().replace("_", ""): tag for tag in CLASSES},
}


def from_format_1(name: str, fields: dict[str, Any]) -> Any:
    if "slip" in fields:
        fields["problem"] = fields.pop("slip")
    if name == "ModelCall":
        fields["llm"] = None
    if name == "Job":
        items, first = fields.pop("items"), fields.pop("first")
        batch = Batch(items, [str(first + index) for index in range(len(items))], first)
        fields |= {"environment": fields.pop("setting"), "batch": batch, "key_path": fields["path"], "key_format": 1}
    return CLASSES[FORMAT_1[name]](**fields)
