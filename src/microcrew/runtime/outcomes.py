"""The outcome of a call as JSON, and back: for a store, or for another machine."""

from __future__ import annotations

import inspect
import json
from typing import Any

from microcrew.engine.step import Step
from microcrew.records.calls import Ask, Call, StepCall, ToolResult, ToolUse
from microcrew.records.codec import adapter, jsonable
from microcrew.records.errors import NodeError
from microcrew.records.messages import ModelRequest, Reply

_TYPES: dict[type, Any] = {ModelRequest: Reply, ToolUse: ToolResult, Ask: str}


def dump_outcome(call: Call, by: Any, outcome: Any) -> str:
    return _dump_value(by, outcome) if isinstance(call, StepCall) else json.dumps(jsonable(outcome))


def load_outcome(call: Call, by: Any, text: str) -> Any:
    """Raises a `ValueError` if the text does not fit, as after a step's return type has changed."""
    if not isinstance(call, StepCall):
        return adapter(_TYPES[type(call)]).validate_python(json.loads(text))
    return _load_value(by, text)


def _load_value(step: Step, text: str) -> Any:
    return json.loads(text) if _is_untyped(step) else adapter(step._returns).validate_json(text, by_name=True)


def _is_untyped(step: Step) -> bool:
    return step._returns is inspect.Signature.empty or step._returns is Any


def _dump_value(step: Step, value: Any) -> str:
    try:
        if _is_untyped(step):
            text = json.dumps(value)
        else:
            text = adapter(step._returns).dump_json(value, warnings="error", round_trip=True).decode()
        if _load_value(step, text) != value:
            raise ValueError("JSON would change it")
        return text
    except Exception as error:
        raise NodeError(
            f"the step {step.name!r} returned a {type(value).__name__}, which can't travel as JSON to a store or "
            f"another machine ({str(error).splitlines()[0]}). Give it a return annotation that fits and that "
            "pydantic can serialise, or return plain data, such as a file's path."
        ) from error
