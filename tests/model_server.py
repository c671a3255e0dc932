"""A real HTTP server on loopback that stands in for a model service.

    with ModelServer() as server:            # or the `model_server` fixture
        server.reply = [tool_call("add", a=1, b=2), "3"]
        Agent("A", "", "Add 1 and 2.", tools=add, llm=server.llm()).run()
        server.requests[0]["messages"], server.requests[0].headers

`reply` is a list, used in order, or a function of the request's body, sync or async. A reply is text, a
`tool_call(...)`, a list of those, a `Say`, or a `Raw` response. With none left, or for `None`, the server says "ok",
or a value that fits the schema asked for. It answers in the format of the path asked, streamed if asked.
"""

import asyncio
import inspect
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from typing import Any

import pytest
from aiohttp import web

from microcrew._models.llm import LLM


@dataclass
class Call:
    name: str
    arguments: Any  # an object, or text to send as it is
    id: str | None = None


def tool_call(name, /, **arguments):
    return Call(name, arguments)


@dataclass
class Say:
    """A well-formed reply. Usage is (input, output) tokens; left out, it is counted, and `None` sends none."""

    text: str = ""
    calls: Any = ()
    usage: Any = ()
    cut_off: bool = False
    headers: dict = field(default_factory=dict)
    delay: float = 0
    logprobs: Any = None  # They are sent only if they are asked for.


@dataclass
class Raw:
    """A response as it is given. `body` is text, bytes or JSON; `events` are sent one by one, as a stream.

    `broken` drops the connection: after the body or the events, or with neither, before any response.
    """

    status: int = 200
    body: Any = None
    headers: dict = field(default_factory=dict)
    delay: float = 0
    broken: bool = False
    events: Any = None


def error(status, message, headers=None, **fields):
    """An error in the usual wrapper."""
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


class Request(dict):
    """A request's JSON body, with its `headers`, `path` and `query`."""

    @property
    def prompt(self):
        """The text of all its messages, in the chat formats."""
        return "\n".join(str(message.get("content") or "") for message in self["messages"])


class ModelServer:
    """`url` is for `base_url=`; `root` is for GROQ_BASE_URL, ANTHROPIC_BASE_URL and OLLAMA_HOST."""

    def __init__(self, reply=None, ssl=None):
        self.reply, self.requests, self.ssl = reply, [], ssl
        self.capabilities = ["completion", "vision"]  # of every model, as Ollama lists them
        self.parameters = 70_000_000_000
        self.refusal = lambda _: None  # gives the error for a request that the real service would not take
        # A process remembers what it learnt about an address, and a port can come round again.
        self.key = f"key-{next(_numbers):06}-{id(self):x}"

    def llm(self, model="test-model", **settings):
        return LLM(model, **{"base_url": self.url, "api_key": self.key, **settings})

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        while not self._runner.addresses or self._runner.addresses[-1][1] in _ports:
            await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048, ssl_context=self.ssl).start()
        _ports.add(port := self._runner.addresses[-1][1])
        self.root = f"{'https' if self.ssl else 'http'}://127.0.0.1:{port}"
        self.url = f"{self.root}/v1"

    async def _handle(self, http):
        if http.path.endswith("/api/show"):
            size = {"general.parameter_count": self.parameters}
            return web.json_response({"capabilities": self.capabilities, "model_info": size})
        body = Request(json.loads(await http.read() or "{}"))
        body.headers, body.path, body.query = http.headers, http.path, dict(http.query)
        self.requests.append(body)
        if refused := self.refusal(body):
            reply = refused
        elif callable(self.reply):
            reply = self.reply(body)
        elif isinstance(self.reply, list):
            reply = self.reply.pop(0) if self.reply else None
        else:
            reply = self.reply
        if inspect.isawaitable(reply):
            reply = await reply
        return await _send(http, reply if isinstance(reply, Raw) else render(reply, body))


_numbers = itertools.count(1)
_ports = set()


@pytest.fixture
def model_server():
    with ModelServer() as server:
        yield server


async def _send(http, raw):
    if raw.delay:
        await asyncio.sleep(raw.delay)
    ndjson = http.path.endswith("/api/chat")
    if raw.events is None:
        kind = "text/html" if isinstance(raw.body, str) else "application/json"
        chunks = [] if raw.body is None else [_bytes(raw.body)]
        if not raw.broken:
            return web.Response(status=raw.status, body=b"".join(chunks), headers={"Content-Type": kind, **raw.headers})
    else:
        kind = "application/x-ndjson" if ndjson else "text/event-stream"
        form = b"%s\n" if ndjson else b"data: %s\n\n"
        chunks = [event if isinstance(event, bytes) else form % _bytes(event) for event in raw.events]
    response = web.StreamResponse(status=raw.status, headers={"Content-Type": kind, **raw.headers})
    for chunk in chunks:
        await response.prepare(http)
        await response.write(chunk)
    if raw.broken:
        http.transport.close()
    return response


def _bytes(value):
    return value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()


def fitting(schema):
    """A simple value that a JSON Schema allows."""
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return fitting(options[0])
    kind = schema.get("type", "string")
    if kind == "object":
        return {name: fitting(inner) for name, inner in schema.get("properties", {}).items()}
    if kind == "array":
        items = [fitting(inner) for inner in schema.get("prefixItems", ())]
        return items or [fitting(schema.get("items", {}))] * max(1, schema.get("minItems", 1))
    if kind in ("integer", "number"):
        return min(max(1, schema.get("minimum", 1)), schema.get("maximum", 2**31))
    return {"boolean": True, "null": None}.get(str(kind), "ok")


def schema_of(body):
    """The output schema that a request asks the service to enforce, in any format."""
    holder = body.get("response_format") or (body.get("text") or body.get("output_config") or {}).get("format") or {}
    return holder.get("json_schema", holder).get("schema") or body.get("format")


def _default(body):
    # A schema that a service can't enforce is in the prompt alone.
    said = str((body.get("messages") or [{}])[-1].get("content"))
    if not (schema := schema_of(body)) and (found := re.search(r"fits this schema: (\{.*)", said, re.DOTALL)):
        schema = json.JSONDecoder().raw_decode(found[1])[0]
    if not schema and (found := re.search(r"exactly one of: ([^,\n]+)", said)):
        return found[1]
    return json.dumps(fitting(schema)) if schema else "ok"


def render(reply, body):
    """The response that carries a reply, in the format that a request asks for."""
    reply = _default(body) if reply is None else reply
    if not isinstance(reply, Say):
        reply = Say(reply) if isinstance(reply, str) else Say(calls=[reply] if isinstance(reply, Call) else reply)
    calls = [Call(c.name, c.arguments, f"id_{next(_numbers)}" if c.id is None else c.id) for c in reply.calls]
    usage = reply.usage
    if usage == ():
        usage = len(json.dumps(body.get("messages") or body.get("input"))) // 4, len(reply.text.split()) + len(calls)
    form = {"chat": _ollama, "responses": _responses, "messages": _messages}.get(body.path.split("/")[-1], _chat)
    whole, events = form(reply.text, calls, usage, reply.cut_off)
    if body.get("logprobs") and form is _ollama:
        whole["logprobs"] = reply.logprobs
    elif body.get("logprobs"):
        whole["choices"][0]["logprobs"] = {"content": reply.logprobs}
    return Raw(200, whole, reply.headers, reply.delay, events=events if body.get("stream") else None)


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)


def _json(call):
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


def _chat(text, calls, usage, cut_off):
    sent = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _json(c)}} for c in calls]
    finish = "length" if cut_off else "tool_calls" if calls else "stop"
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    message = {"role": "assistant", "content": text or None, **({"tool_calls": sent} if sent else {})}
    deltas = [{"content": word} for word in _words(text)]
    for index, call in enumerate(calls):
        deltas.append({"tool_calls": [{**sent[index], "index": index, "function": {"name": call.name}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in _words(_json(call))]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": counts}, "[DONE]"]
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": counts}, events


def _ollama(text, calls, usage, cut_off):
    sent = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    end = {"done": True, "done_reason": "length" if cut_off else "stop"}
    end |= {"prompt_eval_count": usage[0], "eval_count": usage[1]} if usage else {}
    parts = [{"content": word} for word in _words(text)] + [{"content": "", "tool_calls": [call]} for call in sent]
    events = [{"message": part, "done": False} for part in parts] + [{"message": {"content": ""}, **end}]
    return {"message": {"role": "assistant", "content": text, "tool_calls": sent}, **end}, events


def _responses(text, calls, usage, cut_off):
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}] * bool(text)
    output += [{"type": "function_call", "call_id": c.id, "name": c.name, "arguments": _json(c)} for c in calls]
    whole = {
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "error": None,
        "output": output,
        "usage": usage and {"input_tokens": usage[0], "output_tokens": usage[1]},
    }
    events = [{"type": "response.output_text.delta", "delta": word} for word in _words(text)]
    return whole, [*events, {"type": f"response.{whole['status']}", "response": whole}]


def _messages(text, calls, usage, cut_off):
    content = [{"type": "text", "text": text}] * bool(text)
    content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in calls]
    stop = "max_tokens" if cut_off else "tool_use" if calls else "end_turn"
    read, written = ({"input_tokens": usage[0]}, {"output_tokens": usage[1]}) if usage else ({}, {})
    events = [{"type": "message_start", "message": {"content": [], "usage": read}}]
    for index, block in enumerate(content):
        if block["type"] == "text":
            start, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in _words(text)]
        else:
            parts = _words(_json(Call("", block["input"])))
            start, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": part} for part in parts]
        events.append({"type": "content_block_start", "index": index, "content_block": block | start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": written}, {"type": "message_stop"}]
    return {"type": "message", "content": content, "stop_reason": stop, "usage": read | written}, events
