"""A request's body: the user's settings and the changes that a service needs, put into its format."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from microcrew.models import changes
from microcrew.models.changes import Change
from microcrew.models.conversation import rewritten
from microcrew.models.formats import Prompt, to_json
from microcrew.models.route import Route
from microcrew.records.messages import ModelRequest


def body_of(
    route: Route,
    request: ModelRequest,
    extra: dict[str, Any],
    needed: Collection[Change],
    cap: int | None,
    stream: bool,
) -> bytes:
    """`extra` is what a tool protocol adds. The user's own is merged in after it."""
    llm, provider = route.llm, route.provider
    if "cache_control" in llm.extra:  # the user has taken charge of caching
        needed = {*needed, changes.NO_CACHING}
    schema = _schema(route, request, needed)
    temperature = provider.temperature if llm.temperature is None else llm.temperature
    prompt = Prompt(
        provider=provider,
        model=route.model,
        issuer=route.issuer,
        messages=rewritten(request, needed, route.stale),
        tools=request.tools,
        schema=schema,
        temperature=None if changes.NO_TEMPERATURE in needed else temperature,
        reasoning=_reasoning(llm.reasoning, needed),
        max_tokens=cap,
        stop=None if changes.NO_STOP in needed else extra.get("stop"),
        stream=stream and (provider.streams_schemas or not schema),
        changes=needed,
        account=route.account,
        encoded=route.encoded[request.path],
    )
    body = route.format.encode(prompt) | {key: value for key, value in extra.items() if key != "stop"}
    fields = (
        b"%s:%s" % (to_json(key), value if isinstance(value, bytes) else to_json(value))
        for key, value in _merged(body, llm.extra).items()
        if value is not None
    )
    return b"{%s}" % b",".join(fields)


def _schema(route: Route, request: ModelRequest, needed: Collection[Change]) -> dict[str, Any] | None:
    """The schema that the service is to enforce. It is in the prompt too, and the answer is validated either way."""
    if not request.schema or changes.NO_SCHEMA in needed:
        return None
    return request.schema if route.provider.any_schema or request.schema.get("type") == "object" else None


def _reasoning(level: str | None, needed: Collection[Change]) -> str | None:
    if changes.NO_EFFORT in needed:
        return None
    return "low" if level == "none" and changes.LOW_EFFORT in needed else level


def _merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """Objects are merged at every depth, so that one option does not replace the others beside it."""
    merged = dict(body)
    for key, value in extra.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged
