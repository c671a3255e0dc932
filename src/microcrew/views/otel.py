"""A run as OpenTelemetry spans, by the GenAI semantic conventions."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from microcrew import events
from microcrew._core.trace import Trace
from microcrew._messages import Message, NodePath, Reply, address, label
from microcrew._models.providers import PROVIDERS
from microcrew._values import as_text
from microcrew.errors import require
from microcrew.tools import tool_name
from microcrew.views.progress import Address, walk

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

__all__ = ["Spans"]

# An open span is kept by its path and a key: None for the node, MODEL for its model call, `(id,)` for a tool call.
MODEL = "model"


@dataclass
class _Run:
    shape: Trace = field(default_factory=Trace)  # only the events that give the graph
    kinds: dict[Address, str] = field(default_factory=dict)
    session: str | None = None
    open: dict[tuple[NodePath, Any], Span] = field(default_factory=dict)
    calls: dict[NodePath, list[str]] = field(default_factory=dict)  # the ids of each node's tool calls, in order
    unanswered: dict[NodePath, dict[str, str]] = field(
        default_factory=dict
    )  # the tool of each call that may start a node
    history: dict[NodePath, tuple[Message, ...]] = field(default_factory=dict)


class Spans:
    """A listener for `Crew(on_event=Spans())`: a span for each run, node, model call and tool call.

    One serves many runs at once. Prompts, replies, arguments, results and error texts are sent only with `content`.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None, *, content: bool = False) -> None:
        self._api = require("opentelemetry.trace", "otel")
        self._tracer = self._api.get_tracer("microcrew", tracer_provider=tracer_provider)
        self._content = content
        self._runs: dict[str, _Run] = {}

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._runs[event.run_id] = _Run(session=event.session)
        run = self._runs.get(event.run_id)
        if run is None:
            return
        if isinstance(event, events.RunStarted | events.Planned):
            run.shape.add(event)
            run.kinds = {place: node.kind for place, node in walk(run.shape.graph)}
        path = event.path
        match event:
            case events.RunStarted(graph=graph):
                span = self._start(run, event, None, None, "invoke_workflow", graph.name)
                span.set_attributes({"gen_ai.workflow.name": graph.name, "microcrew.run.id": event.run_id})
            case events.NodeStarted():
                self._start_node(run, event)
            case events.ModelStarted():
                provider, model = _provider_and_model(event.model)
                span = self._start(run, event, MODEL, run.open.get((path, None)), "chat", model)
                span.set_attributes({"gen_ai.provider.name": provider, "gen_ai.request.model": model})
                if self._content:
                    run.history[path] = run.history.get(path, ()) + event.messages
                    span.set_attribute("gen_ai.input.messages", _messages(run.history[path]))
            case events.ModelFinished():
                self._end(run, event, MODEL, self._about_reply(event.reply, event.reused))
            case events.ToolStarted() if event.call_id not in run.calls.get(path, ()):  # An edit tells it again.
                run.calls.setdefault(path, []).append(event.call_id)
                if event.arguments.keys() == {"message"}:
                    run.unanswered.setdefault(path, {})[event.call_id] = event.name
                span = self._start(run, event, (event.call_id,), run.open.get((path, None)), "execute_tool", event.name)
                call = {"name": event.name, "type": "function", "call.id": event.call_id}
                call |= {"call.arguments": as_text(event.arguments)} if self._content else {}
                span.set_attributes({f"gen_ai.tool.{key}": value for key, value in call.items()})
            case events.ToolFinished():
                run.unanswered.get(path, {}).pop(event.call_id, None)
                result = {"gen_ai.tool.call.result": event.result} if self._content else {}
                error = event.result if event.failed else None
                self._end(run, event, (event.call_id,), {"microcrew.reused": event.reused, **result}, error)
            case events.Waiting() | events.Retrying() | events.FellBack() if (path, MODEL) in run.open:
                names = ("model", "to", "seconds", "reason") if self._content else ("model", "to", "seconds")
                facts = {f"microcrew.{name}": getattr(event, name) for name in names if hasattr(event, name)}
                run.open[path, MODEL].add_event(f"microcrew.{event.kind}", facts, int(event.time * 1e9))
            case events.NodeFinished() | events.RunFinished():
                error = event.error if event.status == "failed" else None
                # A call that fails, or is cut short, has no event of its own.
                for key in (MODEL, *((call_id,) for call_id in run.calls.pop(path, ())), None):
                    facts = {"microcrew.status": event.status}
                    if key == MODEL and error is not None:
                        facts["gen_ai.response.finish_reasons"] = ["error"]
                    self._end(run, event, key, facts, error)
                run.history.pop(path, None)
                run.unanswered.pop(path, None)
        if isinstance(event, events.RunFinished):
            for span in self._runs.pop(event.run_id).open.values():
                span.end(int(event.time * 1e9))

    def _start_node(self, run: _Run, event: events.NodeStarted) -> None:
        path, name = event.path, str(event.path[-1])
        around = path[:-2] if len(path) > 1 and isinstance(path[-2], int) else path[:-1]
        parent = run.open.get((around, None))
        calls = run.unanswered.get(around)
        if calls and around != path[:-1]:  # it serves as a tool
            call_id = min(calls, key=lambda key: calls[key] != tool_name(name))  # one that is renamed: the oldest call
            del calls[call_id]
            parent = run.open.get((around, (call_id,)), parent)
        kind = run.kinds.get(address(path), "agent")
        if kind in ("agent", "remote", "meta"):
            self._start(run, event, None, parent, "invoke_agent", name).set_attribute("gen_ai.agent.name", name)
        else:
            self._start(run, event, None, parent, kind, name, standard=False)

    def _start(
        self, run: _Run, event: events.Event, key: Any, parent: Span | None, verb: str, name: str, standard: bool = True
    ) -> Span:
        """With no parent, the span joins the caller's current one."""
        attributes = {
            "gen_ai.operation.name": verb if standard else None,
            "gen_ai.conversation.id": run.session,
            "microcrew.path": label(event.path),
        }
        run.open[event.path, key] = self._tracer.start_span(
            f"{verb} {name}",
            context=parent and self._api.set_span_in_context(parent),
            kind=self._api.SpanKind.CLIENT if key == MODEL else self._api.SpanKind.INTERNAL,
            attributes={name: value for name, value in attributes.items() if value},
            start_time=int(event.time * 1e9),
        )
        return run.open[event.path, key]

    def _end(self, run: _Run, event: events.Event, key: Any, facts: dict[str, Any], error: str | None = None) -> None:
        if span := run.open.pop((event.path, key), None):
            span.set_attributes({name: value for name, value in facts.items() if value is not None})
            if error is not None:
                span.set_attribute("error.type", "_OTHER")
                span.set_status(self._api.StatusCode.ERROR, error if self._content else None)
            span.end(int(event.time * 1e9))

    def _about_reply(self, reply: Reply, reused: bool) -> dict[str, Any]:
        reason = reply.finish_reason or ("tool_call" if reply.message.tool_calls else "stop")
        facts = {
            "gen_ai.provider.name": _provider_and_model(reply.model)[0],
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.output.messages": _messages([reply.message], finish_reason=reason) if self._content else None,
            "microcrew.reused": reused,
        }
        if reused:  # a replay costs nothing, so it must not add to a dashboard's sums
            return facts
        return facts | {
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
            "gen_ai.usage.reasoning.output_tokens": reply.usage.reasoning_tokens,
        }


def _provider_and_model(name: str) -> tuple[str, str]:
    prefix, _, model = name.partition(":")
    if prefix not in PROVIDERS:
        return "custom", name
    return PROVIDERS[prefix].otel_name or prefix, model or name


def _messages(messages: Iterable[Message], **more: str) -> str:
    def parts(message: Message) -> list[dict[str, Any]]:
        if message.role == "tool":
            return [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}]
        calls = [
            {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in message.tool_calls
        ]
        return [{"type": "text", "content": message.content}, *calls] if message.content else calls

    return json.dumps([{"role": message.role, "parts": parts(message), **more} for message in messages])
