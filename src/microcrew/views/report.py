"""A whole run as one HTML page. It has no script and loads nothing, and its policy forbids both."""

from __future__ import annotations

import os
import pathlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, NamedTuple

from markupsafe import Markup

from microcrew import events
from microcrew._attachments import Attachment
from microcrew._core.trace import Trace
from microcrew._messages import ZERO_USAGE, Message, ModelRequest, NodePath, Reply, Task, Usage, address, label
from microcrew._models.conversation import as_text_protocol
from microcrew._models.guidance import laid_out
from microcrew._values import as_text, clip
from microcrew.errors import ConfigError
from microcrew.views import pages
from microcrew.views.pages import Seen
from microcrew.views.plot import LARGE, graph_as_text, measure, picture_of
from microcrew.views.progress import Address, Progress, is_for_summary, walk
from microcrew.views.timeline import Row, Span, in_trouble, rows_of
from microcrew.views.words import count, dotted, readable, spent, trouble

MAX_WEIGHT = 8000  # The layout of a heavier graph can take minutes.
MAX_ROWS = 1000  # Of rounds, items and calls.
MAX_TROUBLED = 300  # So many rows are kept for a failure or a question.
MAX_FINDINGS, MAX_PLACES = 5, 3  # So many errors stand at the top, each with so many links.


def write_report(trace: Trace, path: str | os.PathLike[str], in_all: Usage = ZERO_USAGE) -> pathlib.Path:
    """The trace is of one attempt, and may break off where that was killed. `in_all` is what all attempts spent."""
    progress = Progress(trace.events)
    rows = rows_of(trace.events, progress)
    stopped_by, findings = findings_of(rows, progress.end.error if progress.end else "")
    shares = shares_of(rows, {place for place, node in walk(progress.graph) if node.members})
    linked = [row for finding in findings[:MAX_FINDINGS] for row in finding.rows[:MAX_PLACES]]
    kept = _rows_to_keep(rows, linked + [share.slowest for share in shares])
    start = next((event for event in trace.events if isinstance(event, events.RunStarted)), None)
    began = start.time if start else 0.0
    page = pages.render(
        "report.html",
        progress=progress,
        start=start,
        in_all=in_all,
        usage=progress.end.usage if progress.end else sum((share.usage for share in shares), Usage()),
        when=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(began)),
        seconds=max((event.time - began for event in trace.events), default=0.0) or 1e-3,
        stopped_by=stopped_by,
        findings=findings[:MAX_FINDINGS],
        other_errors=len(findings[MAX_FINDINGS:]),
        max_places=MAX_PLACES,
        causes=[finding.rows[0] for finding in findings[:MAX_FINDINGS] if finding.rows[0].status == "failed"],
        asked={event.question.id: row for row in kept for event in row.own if isinstance(event, events.Asked)},
        by_time=sorted(shares, key=lambda share: -share.seconds),
        by_money=by_money(shares),
        graph=_graph(progress, kept),
        graph_as_text=graph_as_text(progress.graph, progress),
        rows=[row for row in rows if not row.parent],
        kept=kept,
        seen=Seen(),
        in_trouble=in_trouble,
        label=label,
        transcript=transcript,
        value_block=value_block,
    )
    return pages.write(page, path)


def _rows_to_keep(rows: list[Row], linked: list[Row]) -> set[Row]:
    """Parts are kept whole: those linked to, those in trouble, the last, and then the first."""
    parts: dict[NodePath, list[Row]] = defaultdict(list)
    for row in rows:
        parts[_part_of(row)].append(row)
    kept = set(parts[()])
    limit = len(kept) + MAX_ROWS

    def keep(row: Row) -> None:
        for outer in row.lineage:
            if outer not in kept:
                part = parts[_part_of(outer)]
                kept.update([outer], part[: MAX_ROWS // 2], part[-MAX_ROWS // 2 :])

    for row in linked:
        keep(row)
    for row in (*in_trouble(rows)[:MAX_TROUBLED], *rows[-10:], *sorted(rows, key=lambda row: _part_of(row)[-1:])):
        if len(kept) >= limit:
            break
        keep(row)
    return kept


def _part_of(row: Row) -> NodePath:
    """The innermost item that a row is in, with all of its rounds and calls. Outside a map, its round or call."""
    numbered = [outer for outer in row.lineage if outer.unit]
    items = [outer for outer in numbered if outer.unit == "item"]
    return next((outer.path[:-1] for outer in (*reversed(items), *numbered)), ())


def _graph(progress: Progress, rows: set[Row]) -> str:
    """The picture as markup, or as plain text why there is none."""
    _, weight = measure(progress.graph)
    if weight > MAX_WEIGHT:
        return "This graph is too large to draw."
    best_last = sorted(rows, key=lambda row: (row.troubled, -row.number))
    links = {address(row.path): f"#n{row.number}" for row in best_last}
    try:
        svg = picture_of(progress.graph, progress, links).pipe(format="svg", encoding="utf-8")
    except ConfigError as error:
        return str(error)
    _, found, rest = svg.partition("<svg")
    if not found:
        return "Graphviz's dot gave no picture."
    return Markup('<svg class="large"' if weight > LARGE else "<svg") + Markup(rest)


# What a report says first: what went wrong and where, and which nodes took the time and the money.

FATAL, NODE, ANSWER, TOOL = range(4)  # What went wrong: the run, or only a node, an answer or a tool call.


@dataclass
class Finding:
    """One error, and each row in which it came."""

    title: str
    text: str
    level: int
    rows: list[Row] = field(default_factory=list)

    @property
    def fatal(self) -> bool:
        return self.level == FATAL


@dataclass
class Share:
    """One node's sums over all its rounds and items. Its time leaves out that of the nodes inside it."""

    name: str
    slowest: Row
    runs: int = 0
    working: float = 0.0
    limited: float = 0.0  # waiting for a rate limit or a retry
    asking: float = 0.0  # waiting for a person
    usage: Usage = field(default_factory=Usage)

    @property
    def seconds(self) -> float:
        return self.working + self.limited + self.asking


def findings_of(rows: list[Row], error: str) -> tuple[str, list[Finding]]:
    """The run's own error, such as a budget's, and the nodes' errors: the gravest first, and of those the commonest."""
    found: dict[tuple[str, str, int], Finding] = {}

    def note(row: Row, title: str, text: str, level: int) -> None:
        found.setdefault((title, text, level), Finding(title, text, level)).rows.append(row)

    for row in rows:
        name = row.path[-1]
        if row.end and row.status == "failed" and _is_to_blame(row, row.end.error):
            # A group's error names the members that made it fail, so one that names none has outlived this failure.
            fatal = all(outer.end and " failed: " in outer.end.error for outer in row.lineage[:-1])
            note(row, f"{name} failed", row.end.error, FATAL if fatal else NODE)
        if row.status == "cut short":
            why = "Its condition was not met in any round." if row.kind == "loop" else "It was made to answer early."
            note(row, f"{name} was cut short", why, ANSWER)
        for call in row.failed_tools:
            note(row, f"{name}'s call of {call.name} failed", call.result, TOOL)
    findings = sorted(found.values(), key=lambda finding: (finding.level, -len(finding.rows)))
    first_line = error.partition("\n")[0]
    if any(finding.fatal and finding.text.partition("\n")[0][:80] in first_line for finding in findings):
        return "", findings
    return first_line if findings and findings[0].fatal else error, findings


def by_money(shares: list[Share]) -> list[Share]:
    """The dearest first. Those with no price go by their tokens."""
    paying = [share for share in shares if share.usage.requests]
    return sorted(paying, key=lambda share: (share.usage.cost or 0, share.usage.total_tokens or 0), reverse=True)


def shares_of(rows: list[Row], groups: set[Address]) -> list[Share]:
    by_node: dict[Address, list[Row]] = defaultdict(list)
    for row in rows:
        if row.spans and address(row.path) not in groups:
            by_node[address(row.path)].append(row)
    return [_share(" / ".join(place), own) for place, own in by_node.items()]


def _is_to_blame(row: Row, error: str) -> bool:
    """Not if the whole group was stopped, as by a budget. Nor if it is a group, which fails when a member does."""
    if any(outer.end and outer.end.error.startswith(error) for outer in row.lineage[:-1]):
        return False
    return not any(child.status == "failed" and child.unit != "call" for child in row.children)


def _share(name: str, rows: list[Row]) -> Share:
    share = Share(name, max(rows, key=lambda row: _covered(row.spans[:1])), len(rows))
    for row in rows:
        inside = [child.spans[0] for child in row.children if child.spans]
        waits = [span for span in row.spans if span.kind in ("wait", "person")]
        asking = _covered(span for span in waits if span.kind == "person")
        share.asking += asking
        share.limited += _covered(waits) - asking
        share.working += max(0.0, _covered(row.spans[:1]) - _covered(waits + inside))
        share.usage += row.usage
    return share


def _covered(spans: Iterable[Span]) -> float:
    """The time in which any of them lasted."""
    seconds, reached = 0.0, -inf
    for span in sorted(spans, key=lambda span: span.start):
        seconds += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return seconds


# What one node was sent, said and did, as blocks of text in order.

MAX_MESSAGES = 6  # of one request that show without a click
MAX_DATA = 20_000  # characters of a value that is not text, such as a map's list


class Block(NamedTuple):
    """`kind` is its colour, or `request` for a heading. One with others `inside` is folded."""

    title: str
    text: str = ""
    kind: str = "plain"
    attachments: Sequence[Attachment] = ()
    inside: Sequence[Block] = ()


def value_block(title: str, value: Any, kind: str = "plain") -> Block:
    text, attachments = readable(value, indent=2)
    return Block(title, text if isinstance(value, str) else clip(text, MAX_DATA), kind, attachments)


def transcript(row: Row) -> Iterator[Block]:
    is_agent = row.kind == "agent"
    replies = [event.reply for event in row.own if isinstance(event, events.ModelFinished) and event.path == row.path]
    call = sent = ModelRequest((), ())
    requests, reply = 0, Reply(Message("assistant"))
    call_ids: set[str] = set()
    shortened = ""
    for event in row.own:
        match event:
            case events.ModelStarted() if is_for_summary(event):
                yield Block("Request for a summary", event.model, "request")
                yield from map(_message_block, event.messages)
            case events.ModelStarted():
                before = replace(sent, messages=(*sent.messages, reply.message))
                if not is_agent and event.messages and event.messages[0].role != "assistant":
                    call = before = ModelRequest((), ())  # it does not go on from the last reply
                messages = call.messages + event.messages
                task = call.task or Task(len(messages) - 1, (), messages[-1].content if messages else "")
                call = ModelRequest(event.path, messages, event.tools, event.schema, task=task)
                reply = replies[requests] if requests < len(replies) else reply
                sent = _as_sent(call, reply)
                requests += 1
                facts = dotted(event.model, "" if sent == call else "text protocol")
                yield from _request(requests, facts, sent, before, shortened)
            case events.ModelFinished() if event.reply.room:
                yield Block("refused", "The request was too large for the model's window.", "wait")
            case events.ModelFinished():
                if event.reply.message.reasoning:
                    yield Block("reasoning", event.reply.message.reasoning)
                title = dotted(
                    _marked("summary" if is_for_summary(event) else "reply", event.reused), spent(event.reply.usage)
                )
                yield Block(title, _said(event.reply.message), "model")
                if event.reply.problem:
                    yield Block("unusable reply", event.reply.problem, "wait")
            case events.ToolStarted():
                title = "edited call" if event.call_id in call_ids else "call"
                call_ids.add(event.call_id)
                yield value_block(f"{title}: {event.name}", event.arguments, "tool")
            case events.ToolFinished():
                outcome, kind = ("failed", "failed") if event.failed else ("result", "tool")
                title = _marked(f"{outcome}: {event.name}", event.reused)
                yield Block(title, event.result, kind, event.attachments)
            case events.StepFinished() if is_agent:
                yield Block(_marked("check", event.reused), "The answer was checked.", "tool")
            case events.Asked():
                yield Block("call in doubt" if event.question.in_doubt else "question", event.question.text, "person")
            case events.RoundFinished():
                yield Block(f"round {event.round}", f"The condition was {'met' if event.satisfied else 'not met'}.")
            case events.NodeFinished():
                if event.error:
                    yield Block("error" if event.status == "failed" else event.status, event.error, event.status)
                is_the_reply = isinstance(event.output, str) and event.output == reply.message.content
                if event.output is not None and not is_the_reply:
                    yield value_block("output", event.output, "done")
            case events.Notice():
                yield Block("notice", event.text, "wait")
                if event.text.startswith("Made room"):
                    shortened = ", as shortened to make room"
            case events.Compacted():
                yield Block("The session's earlier turns, from now on", inside=list(map(_message_block, event.history)))
            case _ if trouble(event):
                yield Block(event.kind.replace("_", " "), trouble(event), "wait")


def _as_sent(call: ModelRequest, reply: Reply) -> ModelRequest:
    if not reply.by_text:
        return call
    return laid_out(call) if reply.guided else as_text_protocol(call)


def _request(number: int, facts: str, call: ModelRequest, before: ModelRequest, shortened: str) -> Iterator[Block]:
    """What a request adds to the conversation so far, so that the page grows only linearly with it."""
    known = 0
    for new, old in zip(call.messages, before.messages, strict=False):
        if new is not old and (new.role, _said(new)) != (old.role, _said(old)):
            break
        known += 1
    begins = f"begins with the first {count(known, 'message')} above{shortened}" if known else ""
    yield Block(f"Request {number}", dotted(facts, begins), "request")
    if call.tools and call.tools != before.tools:
        names = ", ".join(tool.name for tool in call.tools)
        yield Block(f"Tools offered: {names}", inside=[value_block("schemas", call.tools)])
    blocks = list(map(_message_block, call.messages[known:]))
    if len(blocks) > MAX_MESSAGES:
        blocks[:-1] = [Block(f"{len(blocks) - 1} earlier messages", inside=blocks[:-1])]
    yield from blocks


def _message_block(message: Message) -> Block:
    return Block(message.role, _said(message), attachments=message.attachments)


def _said(message: Message) -> str:
    calls = (f"{call.name}({as_text(call.arguments)})" for call in message.tool_calls)
    return "\n".join(filter(None, [message.content, *calls]))


def _marked(title: str, reused: bool) -> str:
    return dotted(title, "reused") if reused else title
