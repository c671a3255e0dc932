"""Wire formats: what each module here provides, and what they all share.

In an encoded request, a key whose value is None is left out, and a value in bytes is JSON already.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from microcrew._attachments import Attachment
from microcrew._messages import Message, ModelRequest, ToolCall, ToolSpec, Usage
from microcrew._models import providers
from microcrew._models.providers import Provider, Workaround

if TYPE_CHECKING:
    from microcrew._models.llm import Endpoint, ServiceState

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


@dataclass(slots=True)
class Encoded:
    """What one agent has sent so far. Each round sends it all again, and only the new messages are encoded."""

    messages: Sequence[Message] = ()
    workarounds: Collection[Workaround] = ()
    items: Sequence[bytes] = ()


@dataclass(slots=True)
class Prompt:
    """All that goes into one request, in terms of no format."""

    provider: Provider
    model: str
    issuer: str  # only a message that it issued may go back with its opaque fields
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    schema: dict[str, Any] | None
    temperature: float | None
    reasoning: str | None
    max_tokens: int | None
    stop: list[str] | None
    stream: bool
    workarounds: Collection[Workaround]
    state: ServiceState
    encoded: Encoded

    def items(self, encode: Callable[[Sequence[Message], Prompt], Iterable[Any]]) -> list[bytes]:
        """The JSON of each item that `encode` makes of the messages. It gets them in parts, cut before a reply."""
        sent = self.encoded
        new = self.messages[len(sent.messages) :]
        goes_on = new and new[0].role == "assistant" and sent.workarounds == self.workarounds
        if not (goes_on and self.messages[: len(sent.messages)] == sent.messages):
            sent.items, new = (), self.messages
        items = [*sent.items, *map(to_json, encode(new, self))]
        sent.messages, sent.workarounds, sent.items = self.messages, self.workarounds, items
        return items

    def parameters(self, tool: ToolSpec) -> dict[str, Any]:
        """A tool's schema. Some services refuse an empty list of required arguments, and others insist on one."""
        schema: dict[str, Any] = _with_items(_as_one_object(tool.parameters))
        if providers.EMPTY_REQUIRED in self.workarounds:
            schema["required"] = schema.get("required") or []
        elif providers.NO_EMPTY_REQUIRED in self.workarounds and not schema.get("required"):
            schema.pop("required", None)
        return schema

    def function(self, tool: ToolSpec) -> dict[str, Any]:
        return {"name": tool.name, "description": tool.description, "parameters": self.parameters(tool)}

    def kept(self, message: Message) -> Any:
        """What the service sent with a message, if it is this model's to see."""
        return message.opaque if message.issuer == self.issuer else None


@dataclass(slots=True)
class Decoded:
    """All that is read from one reply, in terms of no format."""

    text: str
    calls: Sequence[ToolCall]
    reasoning: str
    ending: Any  # the service's own word for why it stopped
    usage: Usage
    cache_writes: int | None = None
    opaque: Any = None
    logprobs: Sequence[dict[str, Any]] = ()  # Each `token` with its `logprob`, if they were asked for.


class Stream(Protocol):
    """Adds the pieces of a streamed reply up to the body that a whole one has."""

    ended: Any  # true once the last piece that matters has come

    def feed(self, piece: dict[str, Any]) -> str:
        """Take a piece, and give the text of the answer in it."""

    def body(self) -> dict[str, Any]: ...


class Format(Protocol):
    Stream: Callable[[], Stream]

    def encode(self, prompt: Prompt) -> dict[str, Any]: ...

    def decode(self, body: dict[str, Any]) -> Decoded: ...


def to_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode(errors="replace")


def json_list(items: Iterable[bytes]) -> bytes:
    return b"[%s]" % b",".join(items)


def parts(message: Message, text_type: str, encode: Callable[[Attachment], dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's text and attachments. Where there are several, each comes under the name that the text gives it."""
    found = [{"type": text_type, "text": message.content}] if message.content.strip() else []
    for attachment in message.attachments:
        if len(message.attachments) > 1:
            found.append({"type": text_type, "text": str(attachment)})
        found.append(encode(attachment))
    return found


def in_order(kept: Any, call_type: str, calls: list[dict[str, Any]], text: list[dict[str, Any]]) -> list[Any]:
    """A turn's items in the order in which the service sent them, with its calls as they were run."""
    kept = kept or []
    if sum(item.get("type") == call_type for item in kept) == len(calls) > 0:
        remaining = iter(calls)
        return [next(remaining) if item.get("type") == call_type else item for item in kept]
    # The calls were written in its text, or only its reasoning was stored.
    return [*(item for item in kept if item.get("type") not in (call_type, "text", "message")), *text, *calls]


def count(holder: Any, *path: str) -> int | None:
    """The number of tokens at a path in a reply's usage, if there is one."""
    for key in path:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder if type(holder) is int and holder >= 0 else None


# A request's body: the user's settings and the changes that a service needs, put into its format.


def body_of(
    endpoint: Endpoint,
    request: ModelRequest,
    extra: dict[str, Any],
    needed: Collection[Workaround],
    cap: int | None,
    stream: bool,
) -> bytes:
    """`extra` is what a tool protocol adds. The user's own is merged in after it."""
    llm, provider = endpoint.llm, endpoint.provider
    if "cache_control" in llm.extra:  # the user has taken charge of caching
        needed = {*needed, providers.NO_CACHING}
    schema = _schema(endpoint, request, needed)
    temperature = provider.temperature if llm.temperature is None else llm.temperature
    prompt = Prompt(
        provider=provider,
        model=endpoint.model,
        issuer=endpoint.issuer,
        messages=rewritten(request, needed, endpoint.stale),
        tools=request.tools,
        schema=schema,
        temperature=None if providers.NO_TEMPERATURE in needed else temperature,
        reasoning=_reasoning(llm.reasoning, needed),
        max_tokens=cap,
        stop=None if providers.NO_STOP in needed else extra.get("stop"),
        stream=stream and (provider.streams_schemas or not schema),
        workarounds=needed,
        state=endpoint.state,
        encoded=endpoint.encoded[request.path],
    )
    body = endpoint.format.encode(prompt) | {key: value for key, value in extra.items() if key != "stop"}
    body = _merged(body, llm.extra) if llm.extra else body
    plain = to_json({key: value for key, value in body.items() if not (value is None or type(value) is bytes)})
    encoded = [b'"%s":%s' % (key.encode(), value) for key, value in body.items() if type(value) is bytes]
    return b"{%s}" % b",".join(filter(None, [plain[1:-1], *encoded]))


def _schema(endpoint: Endpoint, request: ModelRequest, needed: Collection[Workaround]) -> dict[str, Any] | None:
    """The schema that the service is to enforce. It is in the prompt too, and the answer is validated either way."""
    if not request.schema or providers.NO_SCHEMA in needed:
        return None
    return request.schema if endpoint.provider.any_schema or request.schema.get("type") == "object" else None


def _reasoning(level: str | None, needed: Collection[Workaround]) -> str | None:
    if providers.NO_EFFORT in needed:
        return None
    return "low" if level == "none" and providers.LOW_EFFORT in needed else level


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


# JSON Schemas in the forms that services take.

_CHOICES = ("anyOf", "oneOf", "allOf")
_NO_STRICT_FORM = {"patternProperties", "propertyNames", "prefixItems", "allOf", "not", "if"}


def _as_one_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Services refuse a choice at a tool's root. So all the arguments are listed there, and the choice is described."""
    choices = {key: schema[key] for key in _CHOICES if key in schema}
    if not choices:
        return schema
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rules: dict[str, list[Any]] = {}
    for branch in (branch for branches in choices.values() for branch in branches if isinstance(branch, dict)):
        place, _, name = branch.get("$ref", "").removeprefix("#/").partition("/")
        branch = definitions.get(place, {}).get(name, branch)
        for name, rule in _as_one_object(definitions | branch).get("properties", {}).items():
            rules.setdefault(name, []).append(rule)
    properties = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in rules.items()}
    return {key: value for key, value in schema.items() if key not in choices} | {
        "type": "object",
        "properties": properties | schema.get("properties", {}),
        "description": f"{schema.get('description', '')} The arguments must fit {json.dumps(choices)}".lstrip(),
    }


def _with_items(schema: Any) -> Any:
    """A copy in which every array has `items`. Services insist on that, and a tuple has only `prefixItems`."""
    if isinstance(schema, list):
        return [_with_items(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: value if type(value) is str else _with_items(value) for key, value in schema.items()}
    if copy.get("type") in ("array", ["array", "null"]):
        copy.setdefault("items", {"anyOf": copy["prefixItems"]} if copy.get("prefixItems") else {})
    return copy


class _OpenEnded(Exception):
    """Closing this part would forbid answers that the schema allows."""


def enforced_schema(prompt: Prompt) -> dict[str, Any]:
    """The fields that ask OpenAI's formats for a typed answer: strictly, wherever that can be said."""
    if prompt.provider.strict_schemas and providers.NOT_STRICT not in prompt.workarounds:
        try:
            return {"name": "answer", "schema": _closed(prompt.schema), "strict": True}
        except _OpenEnded:
            pass
    return {"name": "answer", "schema": prompt.schema}


def _closed(schema: Any) -> dict[str, Any]:
    """Every object lists all its fields as required, and allows no others."""
    if not isinstance(schema, dict) or schema.keys() & _NO_STRICT_FORM:
        raise _OpenEnded
    if not schema.keys() & {"type", "anyOf", "oneOf", "enum", "const", "$ref"}:
        raise _OpenEnded
    closed = {key: value for key, value in schema.items() if key not in ("default", "discriminator", "oneOf")}
    if "anyOf" in schema or "oneOf" in schema:
        closed["anyOf"] = [_closed(option) for option in schema.get("anyOf") or schema["oneOf"]]
    for key in schema.keys() & {"properties", "$defs"}:
        closed[key] = {name: _closed(inner) for name, inner in schema[key].items()}
    if schema.get("type") == "array":
        closed["items"] = _closed(schema.get("items"))
    if schema.get("type") == "object":
        if not schema.get("properties") or schema.get("additionalProperties", False) is not False:
            raise _OpenEnded
        closed |= {"required": list(schema["properties"]), "additionalProperties": False}
    return closed


# Saying a conversation in another way, for services that refuse it as it is. No message is changed needlessly.

_AFTER_RESULTS = Message("assistant", "I have the results.")


def rewritten(request: ModelRequest, needed: Collection[Workaround], stale: Collection[str]) -> Sequence[Message]:
    """A request's messages, with those of the changes that concern them."""
    messages: Sequence[Message] = request.messages
    if providers.UNSIGNED in needed:
        messages = [_unsigned(message) for message in messages]
    elif stale:
        messages = [_unsigned(message) if signature(message) in stale else message for message in messages]
    if providers.CALLS_AS_TEXT in needed and not request.tools:
        messages = [_told(message) for message in messages]
    if providers.SHORT_IDS in needed:
        messages = [_with_short_ids(message) for message in messages]
    if providers.NO_SYSTEM in needed:
        messages = alternating(replace(m, role="user") if m.role == "system" else m for m in messages)
    return messages


def signature(message: Message) -> str:
    """All that a service sent with a message and wants back, or "" if it sent nothing."""
    return repr([message.opaque, *(call.opaque for call in message.tool_calls)]) if message.issuer else ""


def _unsigned(message: Message) -> Message:
    return replace(message, issuer="") if message.issuer else message


def _told(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"{message.name} gave: {message.content}", attachments=message.attachments)
    if not message.tool_calls:
        return message
    told = [f"I called {c.name} with {json.dumps(c.arguments, ensure_ascii=False)}." for c in message.tool_calls]
    return Message("assistant", "\n".join([message.content, *told]).strip())


def _with_short_ids(message: Message) -> Message:
    def short(id: str) -> str:
        if not id or (len(id) == 9 and id.isascii() and id.isalnum()):
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in message.tool_calls)
    return replace(message, tool_calls=calls, tool_call_id=short(message.tool_call_id))


def alternating(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The order that many chat templates insist on: no role speaks twice running, nor the user after a tool."""
    ordered: list[Message] = []
    for message in messages:
        last = ordered[-1] if ordered else None
        if last and last.role == message.role != "tool":
            content = "\n\n".join(filter(None, (last.content, message.content)))
            ordered[-1] = replace(message, content=content, attachments=last.attachments + message.attachments)
        elif last and last.role == "tool" and message.role == "user":
            ordered += [_AFTER_RESULTS, message]
        else:
            ordered.append(message)
    return tuple(ordered)


def attachments_after_results(messages: Sequence[Message]) -> list[Message]:
    """For a format whose results hold only text: their attachments follow them, in a message from the user."""
    moved: list[Message] = []
    waiting: list[Attachment] = []
    for position, message in enumerate(messages, 1):
        if message.role == "tool" and message.attachments:
            waiting += message.attachments
            message = replace(message, attachments=())
        moved.append(message)
        if waiting and (position == len(messages) or messages[position].role != "tool"):
            named = ", ".join(map(str, waiting))
            moved.append(Message("user", f"The tools returned {named}.", attachments=tuple(waiting)))
            waiting = []
    return moved
