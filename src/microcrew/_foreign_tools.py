"""LangChain's and CrewAI's tool objects, known by their shape. Neither library is imported."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from microcrew._schemas import json_schema
from microcrew.errors import ToolError


@dataclass
class ForeignTool:
    """Another library's tool. A call goes through its own entry point, so its validation and limits still hold."""

    source: Any

    def __post_init__(self) -> None:
        source = self.source
        if isinstance(source, type):
            raise ToolError(f"{source.__name__} is a tool's class. Give an instance: {source.__name__}(...).")
        if not (hasattr(source, "name") and (hasattr(source, "invoke") or hasattr(source, "run"))):
            raise ToolError(f"A {type(source).__name__} can't be a tool: it needs a `name`, and `invoke` or `run`.")
        for setting in ("return_direct", "result_as_answer"):
            if getattr(source, setting, False):
                message = f"The tool {source.name!r} has {setting}=True. Here the model reads its result, and answers."
                warnings.warn(message, stacklevel=2)

    @property
    def name(self) -> str:
        """Its own name, or the nearest that services accept."""
        name: str = self.source.name
        if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            return name
        return "_".join(re.findall(r"[a-z0-9]+", name.lower()))[:64] or f"tool_{name.encode().hex()[:32]}"

    @property
    def description(self) -> str:
        # Older versions of CrewAI put the name and the schema before it.
        return re.sub(r"(?s)^Tool Name: .*?\nTool Description: ", "", self.source.description).strip()

    @property
    def parameters(self) -> dict[str, Any]:
        declared = getattr(self.source, "tool_call_schema", self.source.args_schema)  # less LangChain's injected ones
        if self.source.args_schema is None and list(getattr(self.source, "args", ())) == ["tool_input"]:
            declared = {"properties": self.source.args, "required": ["tool_input"]}  # LangChain's `Tool` of one text
        if isinstance(declared, dict | None):
            schema = declared or {}
        elif hasattr(declared, "model_json_schema"):
            schema = json_schema(TypeAdapter(declared))
        else:
            schema = declared.schema()  # pydantic 1
        rules = {key: rule for key, rule in schema.items() if key not in ("title", "description")}
        return {"type": "object", "properties": {}, "required": [], **rules}

    @property
    def _injected(self) -> set[str]:
        return set(getattr(self.source.args_schema, "model_fields", ())) - set(self.source.args)

    def __call__(self, /, **arguments: Any) -> Any:
        """The result or, from an async tool, something to await."""
        source = self.source
        invokes = hasattr(source, "invoke")
        if hasattr(source, "tool_call_schema") and isinstance(source.args_schema, type):
            # LangChain would take an injected argument, such as the user's id, from the model too.
            arguments = {name: value for name, value in arguments.items() if name not in self._injected}
        if getattr(source, "coroutine", None):
            return source.ainvoke(arguments)
        try:
            result = source.invoke(arguments) if invokes else source.run(**arguments)
        except NotImplementedError:  # how a subclass says that it is async only
            if getattr(source, "_arun", self).__module__.startswith(("langchain_core.", "crewai.", "microcrew.")):
                raise
            return source.ainvoke(arguments) if invokes else source.arun(**arguments)
        if hasattr(result, "as_agent_message"):  # CrewAI's ToolFailure
            raise ToolError(result.as_agent_message())
        return result
