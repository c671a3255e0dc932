"""`ScriptedLLM`: a model that says what a test tells it to, with no network and no key."""

from __future__ import annotations

import inspect
import json
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from microcrew.models.llm import StandIn
from microcrew.models.reading import tool_call
from microcrew.records.calls import Path, address
from microcrew.records.errors import ModelError
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall, ToolSpec
from microcrew.records.usage import Usage
from microcrew.records.values import as_text


@dataclass(frozen=True)
class Request:
    """What an agent asked of the model."""

    agent: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    path: Path

    @property
    def prompt(self) -> str:
        """The text of all the messages."""
        return "\n".join(message.content for message in self.messages)


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A reply that calls a tool. A tuple of them is one reply with several calls."""
    return tool_call(tool, json.loads(as_text(arguments)))


class ScriptedLLM(StandIn):
    """Replies from a list, in order; from a dict, by the agent's name; or from a function of the `Request`.

    A reply is text, a `call(...)`, an exception to raise, or any other value, which is sent as JSON. In a dict, a
    list is that agent's replies in order, and anything else is its reply every time. Usage counts words.
    """

    def __init__(self, replies: Sequence[Any] | Mapping[str, Any] | Callable[[Request], Any]) -> None:
        super().__init__("scripted", base_url="scripted:")
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._script = _queued(replies)

    @property
    def unused(self) -> list[Any]:
        """The listed replies that nobody has asked for."""
        scripts = self._script.values() if isinstance(self._script, dict) else [self._script]
        return [reply for script in scripts if isinstance(script, deque) for reply in script]

    async def reply(self, request: ModelRequest) -> Reply:
        said = self._next(Request(address(request.path)[-1], request.messages, request.tools, request.path))
        if inspect.isawaitable(said):
            said = await said
        if isinstance(said, BaseException):
            raise said
        several = tuple(said) if isinstance(said, list | tuple) else (said,)
        calls = several if all(isinstance(one, ToolCall) for one in several) else ()
        text = "" if calls or said is None else as_text(said)
        words = sum(len(message.content.split()) for message in request.messages)
        return Reply(Message("assistant", text, calls), Usage(words, len(text.split()), 1))

    def _next(self, request: Request) -> Any:
        with self._lock:
            self.requests.append(request)
            script = self._script.get(request.agent, deque()) if isinstance(self._script, dict) else self._script
            if isinstance(script, deque):
                if not script:
                    raise ModelError(f"The script has no reply left for {request.agent!r}. Add one to the ScriptedLLM.")
                script = script.popleft()
        return script(request) if callable(script) else script


def _queued(replies: Any) -> Any:
    if isinstance(replies, Mapping):
        return {name: deque(own) if isinstance(own, list) else own for name, own in replies.items()}
    return deque(replies) if isinstance(replies, list | tuple) else replies
