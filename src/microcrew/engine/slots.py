"""The run's concurrency limit. Only nodes at work hold a slot, never a group, so nesting can't deadlock."""

from __future__ import annotations

import asyncio
import heapq
from dataclasses import dataclass, field

# Nodes that start in one turn of the event loop. In a wide fan, the first requests are then on their way, and
# their connections free again, while the rest are still being prepared.
BURST = 8


@dataclass(slots=True)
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
            if not turn.cancelled():
                self.grant(slot)
                turn.set_result(None)
        if self.queue:
            self.serve_soon()

    def grant(self, slot: Slot) -> None:
        self.free, self.burst, slot.held = self.free - 1, self.burst + 1, True


@dataclass(slots=True)
class Slot:
    """One node's claim on the limit. Taking it twice, or giving it twice, does nothing more."""

    slots: Slots
    priority: int
    held: bool = False

    async def take(self) -> None:
        slots = self.slots
        if self.held:
            return
        if slots.free and not slots.serving and slots.burst < BURST:
            slots.grant(self)
            return
        turn = asyncio.get_running_loop().create_future()
        slots.arrivals += 1
        heapq.heappush(slots.queue, (-self.priority, slots.arrivals, turn, self))
        slots.serve_soon()
        await turn

    def give(self) -> None:
        if self.held:
            self.held, self.slots.burst = False, 0
            self.slots.free += 1
            if self.slots.free == 1:  # slots are short, so who gets this one matters
                self.slots.serve_soon()
