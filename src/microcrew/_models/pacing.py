"""Keeping under a rate limit, by waiting before a request is sent rather than after it is refused."""

from __future__ import annotations

import asyncio
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from email.utils import parsedate_to_datetime

from microcrew._messages import PICTURE_TOKENS, Usage

MARGIN = 1.1  # on an estimate. What is held back stays in the service's bucket, so caution costs little
MEMORY = 120.0  # seconds. A limit that takes longer to refill is a daily one, and an older refusal is forgotten
_HEADERS = ("x-ratelimit-{part}-{unit}", "x-ratelimit-{part}-{unit}-minute", "anthropic-ratelimit-{unit}-{part}")
_NAMES = {
    unit: [[form.format(part=part, unit=unit) for part in ("limit", "remaining", "reset")] for form in _HEADERS]
    for unit in ("tokens", "requests")
}
_UNITS = {"ms": 0.001, "mil": 0.001, "m": 60, "min": 60, "h": 3600, "hou": 3600, "d": 86400, "day": 86400}


def seconds(text: str | None) -> float | None:
    """The time that `7`, `2m59.56s`, `172ms`, `20 seconds` or a date stands for."""
    if text and ":" in text:
        with suppress(ValueError):
            moment = datetime.fromisoformat(text) if text[0].isdigit() else parsedate_to_datetime(text)
            return max(0.0, moment.timestamp() - time.time())
        return None
    parts = re.findall(r"(\d+(?:\.\d+)?) ?([a-z]*)", text or "")
    return sum(float(number) * _UNITS.get(unit[:3], 1) for number, unit in parts) if parts else None


@dataclass(eq=False)
class Ticket:
    """One request's place in the queue, and then its share of the limit."""

    size: int  # bytes of its text
    cap: int | None  # on its output; services count all of it before they generate
    pictures: int = 0
    cost: float = 0.0
    sent: float = 0.0
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class _Bucket:
    """A copy of the service's own bucket of tokens or requests, as of its last report."""

    def __init__(self, unit: str) -> None:
        self.names = _NAMES[unit]
        self.limit = self.level = math.inf
        self.rate = self.at = self.held = 0.0  # `held` is for the requests in flight

    def level_at(self, now: float) -> float:
        return min(self.limit, self.level + (now - self.at) * self.rate)

    def delay(self, cost: float, ahead: int, now: float) -> float:
        short = min(cost, self.limit) + cost * ahead + self.held - self.level_at(now)
        return short / self.rate if short > 0 else 0.0

    def learn(self, headers: Mapping[str, str], sent: float, now: float, unreported: int) -> None:
        for names in self.names:
            if names[0] in headers:
                limit, remaining, reset = (seconds(headers.get(name)) for name in names)
                if not limit or remaining is None or (reset or 0) > MEMORY:
                    self.limit = self.level = math.inf
                    return
                # Replies overtake each other, so of the reports on overlapping requests the lowest is the true one.
                self.level = min(remaining - unreported, self.level_at(now) if self.at > sent else math.inf)
                self.rate = max((limit - remaining) / reset if reset else 0, limit / 60)
                self.limit, self.at = limit, now


class Limiter:
    """One account's limits for one model. Requests of all threads and event loops pass in the order they came."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Ticket] = deque()
        self._tokens, self._requests = _Bucket("tokens"), _Bucket("requests")
        self._sample = (1, 0.25)  # the bytes and tokens of the last prompt that had no picture
        self._picture = float(PICTURE_TOKENS)  # tokens, as of the last prompt that had one
        self._output = 200.0  # tokens of a usual reply, generously
        self._opens = self._gap = 0.0  # when the next request may go, and the time between two
        self._refused, self._streak = -math.inf, 0

    @property
    def token_limit(self) -> float:
        """Tokens a minute, as the service last reported them; infinite if it reports none."""
        return self._tokens.limit

    @property
    def in_flight(self) -> int:
        return int(self._requests.held)

    async def admit(self, ticket: Ticket, on_wait: Callable[[float], None], retry: bool) -> None:
        """Return when the request may be sent. A retry has had its wait, and goes to the front."""
        with self._lock:
            wait = self._delay(ticket, 0 if retry else len(self._queue))
            if wait <= 0 and not self._queue:
                return self._take(ticket)
            self._queue.insert(0 if retry else len(self._queue), ticket)
        try:
            if wait >= 0.01:
                on_wait(wait)
            while True:
                with self._lock:
                    ticket.woken.clear()
                    delay = self._delay(ticket) if self._queue[0] is ticket else None
                    if delay is not None and delay <= 0:
                        return self._take(ticket)
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await ticket.woken.wait()
        finally:
            with self._lock, suppress(ValueError):
                self._queue.remove(ticket)
                self._wake()

    def settle(self, ticket: Ticket, headers: Mapping[str, str], usage: Usage | None) -> None:
        """Learn from an admitted request, however it ended. It has a `usage` if it succeeded."""
        with self._lock:
            now = time.monotonic()
            output = (usage.output_tokens or 0) if usage else 0
            self._tokens.held -= ticket.cost
            self._requests.held -= 1
            self._tokens.learn(headers, ticket.sent, now, output)  # headers may have been written before the output
            self._requests.learn(headers, ticket.sent, now, 0)
            if usage and usage.input_tokens:
                self._learn_cost(ticket, usage.input_tokens)
                self._output = max(output, 0.8 * self._output + 0.2 * output)
            if usage and ticket.sent > self._refused:
                self._streak = 0
                self._gap = self._gap * 0.9 if self._gap > 0.005 else 0
            self._wake()

    def refuse(self, ticket: Ticket, told: float | None) -> float:
        """Hold everyone back after a 429, and say for how long."""
        with self._lock:
            now = time.monotonic()
            news = ticket.sent > self._refused  # a burst is refused together, and counts once
            if news:
                self._refused, self._streak = now, self._streak + 1
            delay = min(0.25 * 2 ** min(self._streak, 7), 30) if told is None else told
            if news and not (self._tokens.delay(ticket.cost, 0, now) or self._requests.delay(1, 0, now)):
                # No header names this limit, so it is felt for: a refusal doubles the gap, and a success narrows it.
                self._gap = min(max(2 * self._gap, min(delay, 2) / 8, 0.01), 15)
            self._opens = max(self._opens, now + delay)
            return self._opens - now

    def _learn_cost(self, ticket: Ticket, tokens: int) -> None:
        if ticket.pictures:
            self._picture = max(0, tokens - self._text_cost(ticket)) / ticket.pictures
        else:
            self._sample = ticket.size, tokens

    def _text_cost(self, ticket: Ticket) -> float:
        # Part of a prompt's tokens is the service's own template, so a longer one does not cost more in proportion.
        size, tokens = self._sample
        return min(tokens * ticket.size / size, tokens + max(0, ticket.size - size) / 4)

    def _delay(self, ticket: Ticket, ahead: int = 0) -> float:
        now = time.monotonic()
        prompt = self._text_cost(ticket) + ticket.pictures * self._picture
        ticket.cost = math.ceil((prompt + (ticket.cap or self._output)) * MARGIN)
        by_refusal = max(0, self._opens - now) + self._gap * ahead
        return max(by_refusal, self._tokens.delay(ticket.cost, ahead, now), self._requests.delay(1, ahead, now))

    def _take(self, ticket: Ticket) -> None:
        ticket.sent = time.monotonic()
        self._tokens.held += ticket.cost
        self._requests.held += 1
        if ticket.sent - self._refused > MEMORY + self._gap and self._opens < ticket.sent - 1:
            self._streak, self._gap = 0, 0
        self._opens = ticket.sent + self._gap

    def _wake(self) -> None:
        while self._queue and self._queue[0].loop.is_closed():
            self._queue.popleft()
        if self._queue:
            self._queue[0].loop.call_soon_threadsafe(self._queue[0].woken.set)
