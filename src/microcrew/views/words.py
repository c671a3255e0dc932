"""The wording that all views share, values as people read them, and text made safe to show."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from microcrew import events
from microcrew._attachments import JSON_KEY, Attachment
from microcrew._messages import Usage
from microcrew._values import jsonable

# Controls but for tab and newline, marks that reorder a line, and what no encoder or XML parser accepts.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Fillers and variation selectors, which count as printable and leave no mark.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def harmless(text: str) -> str:
    """The text with whatever could steer a terminal written as an escape."""
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def spelled_out(text: str) -> str:
    """The text with every character visible, for a person who must judge exactly what it says."""
    return "".join(c if c == "\n" or (c.isprintable() and not _BLANK.match(c)) else ascii(c)[1:-1] for c in text)


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else f"{line[: limit - 1]}…"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def any_of(number: int, words: str) -> str:
    """Such as `3 failed`, and nothing for none."""
    return f"{number:,} {words}" if number else ""


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def dollars(amount: float) -> str:
    """Cents, or as many places as show two digits."""
    if not amount:
        return "$0"
    places = max(2, 1 - math.floor(math.log10(amount)))
    return f"${amount:,.{places}f}"


def spent(usage: Usage) -> str:
    """Tokens and dollars. Nothing if no request was made, and an unknown figure is never shown as zero."""
    if not usage.requests:
        return ""
    tokens = "tokens unknown" if usage.total_tokens is None else count(usage.total_tokens, "token")
    cost = usage.cost
    figures = tokens if cost is None else dotted(tokens, dollars(cost))
    return f"{figures} (partial)" if usage.partial else figures


def saving(usage: Usage) -> str:
    if not usage.requests:
        return ""
    if usage.total_tokens is None:
        return f"saved {count(usage.requests, 'request')}"
    return f"saved {spent(usage).replace(' · ', ' and ')}"


def dotted(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def totals(end: events.RunFinished) -> str:
    """What a run took, and what resuming saved it."""
    requests = count(end.usage.requests, "request") if end.usage.requests else ""
    return dotted(duration(end.seconds), spent(end.usage), requests, saving(end.saved))


def all_attempts(in_all: Usage, now: Usage) -> str:
    """What a resumed run has spent in all. Nothing if its latest attempt spent all of that."""
    if in_all.requests <= now.requests:
        return ""
    return f"In all attempts: {dotted(spent(in_all), count(in_all.requests, 'request'))}"


def ending(end: events.NodeFinished) -> str:
    """A node's status as the views show it, where an answer that was forced must not pass for a good one."""
    if end.cut_short:
        return "cut short"
    return "reused" if end.reused else end.status


def outcome(end: events.NodeFinished) -> str:
    return end.error or ("" if end.output is None else readable(end.output)[0])


def batch_progress(event: events.BatchWaiting) -> str:
    counts = f"{event.done:,} of {count(event.lines, 'request')} done"
    state, age = event.state.replace("_", " "), f"{duration(event.seconds)} old"
    return dotted(f"Wave {event.wave}", event.model, state, counts, any_of(event.failed, "failed"), age)


def trouble(event: events.Event) -> str:
    """What a wait, a retry or a fallback says. Nothing for any other event."""
    match event:
        case events.Waiting():
            return f"waits {duration(event.seconds)} for the rate limit of {event.model}"
        case events.Retrying():
            when = f" in {duration(event.seconds)}" if event.seconds else ""
            return f"retries {event.model}{when}: {event.reason}"
        case events.FellBack():
            return f"falls back from {event.model} to {event.to}: {event.reason}"
    return ""


def readable(value: Any, indent: int | None = None) -> tuple[str, list[Attachment]]:
    """A value as text, and the attachments in it, which the text only names."""
    found: list[Attachment] = []
    plain = _plain(value, found)
    text = plain if isinstance(plain, str) else json.dumps(plain, indent=indent, ensure_ascii=False)
    return text, found


def item_name(item: Any) -> str:
    """A few words of an item's content. Those of a row are its values, since every row has the same keys."""
    plain = _plain(item, [])
    parts = list(plain.values()) if isinstance(plain, dict) else [plain]
    return one_line(", ".join(readable(part)[0] for part in parts if part not in (None, "")), 60)


def _plain(value: Any, found: list[Attachment]) -> Any:
    def visit(part: Any) -> Any:
        if not isinstance(part, Attachment | dict | list | tuple):
            part = jsonable(part)
        if isinstance(part, dict) and JSON_KEY in part:
            with suppress(ValueError):  # it only looks like a stored attachment
                part = Attachment.from_json(part)
        if isinstance(part, Attachment):
            found.append(part)
            return part.name or str(part)
        if isinstance(part, dict):
            return {str(key): visit(inner) for key, inner in part.items()}
        if isinstance(part, list | tuple):
            return [visit(inner) for inner in part]
        return part

    try:
        return visit(value)
    except RecursionError:  # it holds itself
        return str(value)
