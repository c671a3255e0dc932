"""A whole run as one HTML page. It has no script and loads nothing, and its policy forbids both."""

from __future__ import annotations

import json
import os
import pathlib
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any

from microcrew.models import local
from microcrew.models.providers import LOCAL
from microcrew.models.text_protocol import as_text_protocol
from microcrew.records import events
from microcrew.records.calls import Path, address, label
from microcrew.records.codec import as_text, jsonable
from microcrew.records.messages import Message, ModelRequest, Reply
from microcrew.runtime.trace import Trace
from microcrew.views.picture import HINT, can_draw
from microcrew.views.plot import LARGE, draw, measure, outline
from microcrew.views.progress import COLOURS, Address, progress_of, summary, walk
from microcrew.views.words import as_html, count, dotted, duration, tokens, trouble

MAX_WEIGHT = 8000  # of a graph that is drawn; the layout of a heavier one can take minutes
MAX_MESSAGES = 6  # of one request that show without a click
POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
BARS = {"model": "model call", "tool": "tool call", "wait": "rate limit or retry", "person": "waiting for a person"}


def write_report(trace: Trace, path: str | os.PathLike[str]) -> pathlib.Path:
    """The trace may come from a store, and may break off where its process was killed."""
    target = pathlib.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join(_Report(trace).page()), encoding="utf-8")
    return target


class _Report:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.nodes = trace, dict(walk(trace.graph))
        self.began = min((event.time for event in trace.events), default=0.0)
        self.seconds = max((event.time - self.began for event in trace.events), default=0.0) or 1e-3
        self.progress = progress_of(trace)
        paths = [event.path for event in trace.events if isinstance(event, events.NodeStarted | events.NodeFinished)]
        reached = set(map(address, paths))
        self.rows: dict[Path, int] = {}
        for path in (*paths, *(place for place in self.nodes if place not in reached)):
            self.rows.setdefault(path, len(self.rows))
        failed = (e.path for e in trace.events if isinstance(e, events.NodeFinished) and e.status == "failed")
        self.culprit = next(failed, None)

    def page(self) -> Iterator[str]:
        name, (status, facts) = as_html(self.trace.graph.name), summary(self.trace)
        colours = "".join(f".{status}{{--line:{line};--fill:{fill}}}" for status, (line, fill) in COLOURS.items())
        yield (
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><title>{name} · microcrew</title>'
            f"<style>{files(__package__).joinpath('report.css').read_text('utf-8')}{colours}</style>"
            f"<h1>{name} {_badge(status)}</h1>"
        )
        for start in self.trace.at((), events.RunStarted):
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(start.time))
            yield f"<p>{as_html(dotted(facts, f'run {start.run_id}', when))}</p>"
            yield from (_block(f"input: {key}", as_text(value)) for key, value in start.inputs.items())
        for end in self.trace.at((), events.RunFinished):
            yield from _ending(end)
            yield from (_block(f"question {one.id}", one.text, "person") for one in end.questions)
        yield f"<h2>Graph</h2><section class='graph'>{self.graph()}</section><h2>Timeline</h2>"
        key = "".join(f'<span><i class="{kind}"></i>{words}</span>' for kind, words in BARS.items())
        ticks = "".join(f"<span>{duration(self.seconds * n / 4) if n else 0}</span>" for n in range(5))
        yield f'<p class="key">Open a row to see its prompts and calls.{key}</p>'
        yield f'<section><div class="axis"><span></span><span class="ticks">{ticks}</span></div>'
        for path in sorted(self.rows, key=self.tree_order):
            yield from self.row(path)
        yield "</section></html>"

    def tree_order(self, path: Path) -> list[int]:
        return [p if isinstance(p, int) else self.rows.get(path[: n + 1], len(self.rows)) for n, p in enumerate(path)]

    def graph(self) -> str:
        sketch = self.trace.graph
        _, weight = measure(sketch)
        if not can_draw() or weight > MAX_WEIGHT:
            why = "This graph is too large to draw." if can_draw() else HINT
            return f"<div><pre>{as_html(outline(sketch, self.trace))}</pre><p>{as_html(why)}</p></div>"
        links: dict[Address, str] = {address(path): f"#n{row}" for path, row in reversed(self.rows.items())}
        svg: str = draw(sketch, self.trace, links).pipe(format="svg", encoding="utf-8", quiet=True)
        return svg[svg.index("<svg") :].replace("<svg", '<svg class="large"', weight > LARGE)

    def row(self, path: Path) -> Iterator[str]:
        own = self.trace.at(path, events.Event)
        end = next((event for event in own if isinstance(event, events.NodeFinished)), None)
        unended = "running" if own else self.progress[address(path)].status
        status = ("reused" if end.reused else end.status) if end else unended
        facts = dotted(duration(end.seconds), tokens(end.usage)) if end and len(own) > 1 else ""
        group = self.nodes.get(address(path[:-1]))
        unit = {"loop": "round", "map": "item"}.get(group.kind if group else "", "call")
        which = f" <small>{unit} {path[-2]}</small>" if len(path) > 1 and isinstance(path[-2], int) else ""
        yield (
            f'<details class="node {status}"{" open" * (path == self.culprit)}><summary title="{as_html(label(path))}">'
            f'<b style="padding-left:{len(address(path)) - 1}em">{as_html(str(path[-1]))}{which}</b>'
            f'<span class="lane">{"".join(self.bars(own))}</span><small>{facts}</small>{_badge(status)}</summary>'
            f'<div id="n{self.rows[path]}">'
        )
        yield from _transcript(own)
        yield "</div></details>"

    def bars(self, own: list[events.Event]) -> Iterator[str]:
        """The node's own bar, then its calls, then its waits, each drawn over the last."""
        last = own[-1].time if own and isinstance(own[-1], events.NodeFinished) else self.began + self.seconds
        tool_ends = {event.call_id: event.time for event in own if isinstance(event, events.ToolFinished)}
        for n, event in enumerate(own):
            later = (e.time for e in own[n + 1 :] if isinstance(e, events.ModelFinished | events.ToolFinished))
            match event:
                case events.NodeStarted():
                    kind, words, until = "whole", "in all", last
                case events.ModelStarted():
                    kind, words, until = "model", event.model, next(later, last)
                case events.ToolStarted():
                    kind, words, until = "tool", event.name, tool_ends.get(event.call_id, last)
                case events.Asked():
                    kind, words, until = "person", BARS["person"], next(later, last)
                case events.Waiting() | events.Retrying():
                    kind, words, until = "wait", trouble(event), min(event.time + event.seconds, next(later, last))
                case _:
                    continue
            left, width = (event.time - self.began) / self.seconds, (until - event.time) / self.seconds
            title = as_html(dotted(words, duration(until - event.time)))
            yield f'<i class="{kind}" style="left:{left:.2%};width:{width:.2%}" title="{title}"></i>'


def _transcript(own: list[events.Event]) -> Iterator[str]:
    """One node's events in order."""
    call = sent = ModelRequest((), ())
    number, reply = 0, Reply(Message("assistant"))
    for n, event in enumerate(own):
        match event:
            case events.ModelStarted():
                number += 1
                call = ModelRequest(event.path, call.messages + event.messages, event.tools, event.schema)
                before = replace(sent, messages=(*sent.messages, reply.message))
                reply = next((later.reply for later in own[n:] if isinstance(later, events.ModelFinished)), reply)
                as_sent = local.as_sent if reply.model.split(":")[0] == LOCAL.name else as_text_protocol
                sent = as_sent(call) if reply.by_text else call
                yield from _request(number, dotted(event.model, "text protocol" * (sent != call)), sent, before)
            case events.ModelFinished():
                if reply.message.reasoning:
                    yield _block("reasoning", reply.message.reasoning)
                yield _block(
                    dotted("reply", "reused" * event.reused, tokens(reply.usage)), _said(reply.message), "model"
                )
                if reply.problem:
                    yield _block("unusable reply", reply.problem, "wait")
            case events.ToolStarted():
                yield _block(f"call: {event.name}", _json(event.arguments), "tool")
            case events.ToolFinished():
                title = dotted(f"result: {event.name}", "reused" * event.reused)
                yield _block(title, event.result, "failed" if event.failed else "tool")
            case events.Asked():
                yield _block("question", event.question.text, "person")
            case events.RoundFinished():
                yield _block(f"round {event.round}", f"The condition was {'met' if event.satisfied else 'not met'}.")
            case events.NodeFinished() if not (isinstance(event.output, str) and event.output == reply.message.content):
                yield from _ending(event)
            case _ if text := event.text if isinstance(event, events.Notice) else trouble(event):
                yield _block(event.kind.replace("_", " "), text, "wait")


def _request(number: int, facts: str, call: ModelRequest, before: ModelRequest) -> Iterator[str]:
    """What a request adds to the conversation so far, so that the page grows only linearly with it."""
    new, old = ([(message.role, _said(message)) for message in one.messages] for one in (call, before))
    known = next((n for n, message in enumerate(new) if old[n : n + 1] != [message]), len(new))
    facts = dotted(facts, f"begins with the first {count(known, 'message')} above" * bool(known))
    yield f"<h3>Request {number} <small>{as_html(facts)}</small></h3>"
    if call.tools and call.tools != before.tools:
        yield _folded(
            f"Tools offered: {', '.join(tool.name for tool in call.tools)}", _block("schemas", _json(call.tools))
        )
    blocks = [_block(*message) for message in new[known:]]
    if len(blocks) > MAX_MESSAGES:
        blocks[:-1] = [_folded(f"{len(blocks) - 1} earlier messages", "".join(blocks[:-1]))]
    yield from blocks


def _folded(title: str, inside: str) -> str:
    return f"<details><summary>{as_html(title)}</summary>{inside}</details>"


def _ending(end: events.NodeFinished | events.RunFinished) -> Iterator[str]:
    if end.error:
        yield _block("error" if end.status == "failed" else end.status, end.error, end.status)
    if end.output is not None:
        yield _block("output", _json(end.output), "done")


def _said(message: Message) -> str:
    calls = (f"{call.name}({as_text(call.arguments)})" for call in message.tool_calls)
    return "\n".join(filter(None, [message.content, *calls]))


def _json(value: Any) -> str:
    plain = jsonable(value)
    return plain if isinstance(plain, str) else json.dumps(plain, indent=2, ensure_ascii=False)


def _block(title: str, text: str, kind: str = "") -> str:
    # A parser drops a newline straight after <pre>, so the text's own first one needs another before it.
    return f'<div class="block {kind or "plain"}"><small>{as_html(title)}</small><pre>\n{as_html(text)}</pre></div>'


def _badge(status: str) -> str:
    return f'<span class="badge {status}">{"unfinished" if status == "running" else status}</span>'
