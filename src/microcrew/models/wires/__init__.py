"""Wire formats. Each module has `encode`, `decode`, and a `Stream` that adds its pieces up to a whole body.

In an encoded request, a key whose value is None is left out.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall
from microcrew.records.usage import Usage

if TYPE_CHECKING:
    from microcrew.models.route import Route

CUT_OFF = "Your reply was cut off at the length limit. Keep it shorter."
STOPPED = "The service stopped your reply ({})."
_LENGTH = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
_BLOCKED = ("content_filter", "refusal", "schema_enforcement_failed", "error", "incomplete", "abort")


def schema_for(call: ModelRequest, route: Route) -> dict[str, Any] | None:
    """The schema that the service is to enforce. It is in the prompt too, and the answer is validated either way."""
    return call.schema if call.schema and (route.provider.any_schema or call.schema.get("type") == "object") else None


def reply(
    route: Route, text: str, calls: Iterable[ToolCall], reasoning: str, ending: Any, counts: Any, opaque: Any = None
) -> Reply:
    """`ending` is the service's reason for stopping, and `counts` are its input and output tokens."""
    calls, ending = tuple(calls), str(ending).lower().partition(":")[0]
    issuer = route.issuer if opaque or any(call.opaque for call in calls) else ""
    message = Message("assistant", text, calls, reasoning=reasoning, opaque=opaque or None, issuer=issuer)
    read, written = (count if type(count) is int and count >= 0 else None for count in counts)
    slip = CUT_OFF if ending in _LENGTH else STOPPED.format(ending) if ending in _BLOCKED else ""
    return Reply(message, Usage(read, written, 1), slip)
