"""The run's concurrency limit. Only nodes at work hold a slot, never a group, so nesting can't deadlock."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

# Nodes that start in one turn of the event loop. In a wide fan, the first requests are then on their way, and
# their connections free again, while the rest are still being prepared.
BURST = 8


@dataclass(eq=False, slots=True)
class Slots:
    """A semaphore that serves the highest priority first, and equals in their order of arrival."""

    free: int
    queue: list[tuple[int, int, asyncio.Future[None], Slot]] = field(default_factory=list)
    arrivals: int = 0
    burst: int = 0  # slots taken since one was last given back, or since the queue was last served
    serving: bool = False

    def serve_soon(self) -> None:
        """Not at once: the nodes that have just become ready get to join the queue first."""
        if self.free and not self.serving:
            self.serving = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        self.serving, self.burst = False, 0
        while self.free and self.queue and self.burst < BURST:
            *_, turn, slot = heapq.heappop(self.queue)
            if turn.cancelled():
                continue
            if not slot.held and not slot.borrowers:
                self.grant(slot)
            turn.set_result(None)
        if self.queue:
            self.serve_soon()

    def grant(self, slot: Slot) -> None:
        self.free, self.burst, slot.held = self.free - 1, self.burst + 1, True


@dataclass(eq=False, slots=True)
class Slot:
    """One node's claim on the limit, which it holds within `async with slot`. A group's is not `needed`."""

    slots: Slots
    priority: int
    needed: bool = True
    held: bool = False
    borrowers: int = 0
    turn: asyncio.Future[None] | None = None  # its place in the queue

    async def __aenter__(self) -> None:
        slots = self.slots
        if self.held or not self.needed:
            return
        queued = self.turn is not None and not self.turn.done()
        if slots.free and not slots.serving and slots.burst < BURST and not queued:
            slots.grant(self)
            return
        if not (queued and self.turn):  # tools of one node that take it back together share one turn
            self.turn = asyncio.get_running_loop().create_future()
            slots.arrivals += 1
            heapq.heappush(slots.queue, (-self.priority, slots.arrivals, self.turn, self))
            slots.serve_soon()
        try:
            await self.turn
        except asyncio.CancelledError:
            self._give_back()  # it may have been granted in the same moment
            raise

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is not GeneratorExit:  # which says that the event loop is gone
            self._give_back()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """Let others work while this node only waits: for a person, or for another node."""
        self.borrowers += 1
        self._give_back()
        try:
            yield
        except Exception:
            await self._take_back()
            raise
        await self._take_back()

    async def _take_back(self) -> None:
        self.borrowers -= 1
        if not self.borrowers:
            await self.__aenter__()

    def _give_back(self) -> None:
        if self.held:
            self.held, self.slots.burst = False, 0
            self.slots.free += 1
            if self.slots.free == 1:  # slots are short, so who gets this one matters
                self.slots.serve_soon()
