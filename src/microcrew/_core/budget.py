"""Keeping a run within its budget, however many requests are in flight.

Before a request is sent, the most that it may cost is set aside. While the money that is spent or set aside reaches
the limit, further requests wait for the replies. So only the last request that is let through can pass the limit.
"""

from __future__ import annotations

import asyncio
import threading
from dataclasses import dataclass
from typing import NamedTuple

from microcrew import _sync
from microcrew._messages import Budget, ModelRequest, Reply
from microcrew.errors import BudgetError

MAX_UNPRICED = 4  # After this many replies with no usage, a budget in dollars is given up on.


class Cost(NamedTuple):
    tokens: int = 0
    dollars: float = 0.0


@dataclass
class Spent:
    """A request counts when it is sent, and its tokens and dollars when its reply has come."""

    requests: int = 0
    tokens: int = 0
    dollars: float = 0.0
    seconds: float = 0.0  # Those of the attempts before a pause.


class Spending:
    """What one run spends of its budget. A run that was started inside a tool or a step spends of `outer` too.

    Such a run may be on another thread, which is why there is a lock.
    """

    def __init__(self, budget: Budget, outer: Spending | None = None) -> None:
        self.budget, self.outer, self.spent = budget, outer, Spent()
        self.counts_dollars: bool = budget.dollars is not None or bool(outer and outer.counts_dollars)
        self.reserves: bool = self.counts_dollars or budget.tokens is not None or bool(outer and outer.reserves)
        self.refusal: BudgetError | None = None  # Set once a request has been turned away.
        self._in_flight: list[Cost] = []
        self._dearest: Cost | None = None  # Of the replies so far.
        self._unpriced = 0
        self._waiting: list[asyncio.Future[None]] = []
        self._lock = threading.Lock()

    async def admit(self, most: Cost) -> None:
        """Return when a request that costs at `most` so much may be sent, or raise a `BudgetError`."""
        while room := self._try_to_reserve(most):
            await room
        try:
            if self.outer:
                await self.outer.admit(most)
        except BaseException:
            self._release(most)
            raise

    def settle(self, most: Cost, request: ModelRequest, reply: Reply | None) -> None:
        """Count what an admitted request has cost. It has no `reply` if it failed."""
        if reply and reply.room:  # It was too large, and was not paid for.
            with self._lock:
                self.spent.requests -= 1
        elif reply and self.reserves:
            with self._lock:
                self._count(request, reply)
        self._release(most)
        if self.outer:
            self.outer.settle(most, request, reply)

    def add(self, requests: int, tokens: int, dollars: float) -> None:
        """Count what was spent on another machine."""
        self.spent.requests += requests
        self.spent.tokens += tokens
        self.spent.dollars += dollars

    def left(self) -> Budget:
        """What may still be spent, for a call that is made on another machine."""
        limits = {unit: getattr(self.budget, unit) for unit in ("requests", "tokens", "dollars")}
        given = {unit: limit for unit, limit in limits.items() if limit is not None}
        return Budget(**{unit: max(limit - getattr(self.spent, unit), 0) for unit, limit in given.items()})

    def _try_to_reserve(self, most: Cost) -> asyncio.Future[None] | None:
        """None if there was room, or else a future that is done when a reply has made some."""
        with self._lock:
            self.refusal = self.refusal or self._exhausted()
            if self.refusal:
                raise self.refusal
            if self._in_flight and self._is_all_set_aside():
                self._waiting.append(asyncio.get_running_loop().create_future())
                return self._waiting[-1]
            self.spent.requests += 1
            if most != Cost():
                self._in_flight.append(most)
            return None

    def _is_all_set_aside(self) -> bool:
        dearest = self._dearest or Cost()
        for unit in Cost._fields:
            limit = getattr(self.budget, unit)
            set_aside = sum(max(getattr(most, unit), getattr(dearest, unit)) for most in self._in_flight)
            if limit is not None and getattr(self.spent, unit) + set_aside >= limit:
                return True
        return False

    def _release(self, most: Cost) -> None:
        if most == Cost():
            return
        with self._lock:
            self._in_flight.remove(most)
            waiting, self._waiting = self._waiting, []
        for room in waiting:
            _sync.wake(room)

    def _exhausted(self) -> BudgetError | None:
        for unit in ("requests", "tokens", "dollars"):
            limit = getattr(self.budget, unit)
            if limit is not None and round(getattr(self.spent, unit), 9) >= limit:
                return reached(self.budget, unit)
        if self._unpriced >= MAX_UNPRICED and not (self._dearest and self._dearest.dollars):
            return BudgetError(
                "The service reports no usage, so the budget in dollars can't be kept. "
                "What is done is kept: resume the run with a budget in requests or tokens."
            )
        return None

    def _count(self, request: ModelRequest, reply: Reply) -> None:
        """A budget must hold even for a reply whose usage was not reported, so that is estimated."""
        dearest, tokens = self._dearest or Cost(), reply.usage.total_tokens
        if tokens is None:
            said = [(message.content, message.tool_calls) for message in (*request.messages, reply.message)]
            tokens = len(repr([request.tools, *said])) // 4
        dollars = reply.usage.cost if self.budget.dollars is not None else 0.0  # Looking loads the list of prices.
        if dollars is None:
            self._unpriced += 1
            dollars = dearest.dollars
        self.spent.tokens += tokens
        self.spent.dollars += dollars
        self._dearest = Cost(max(dearest.tokens, tokens), max(dearest.dollars, dollars))


def reached(budget: Budget, unit: str) -> BudgetError:
    return BudgetError(
        f"The run reached its budget of {getattr(budget, unit):g} {unit}. "
        "What is done is kept: resume the run to go on, with a larger Budget if need be."
    )
