"""The run's concurrency limit. Only nodes at work hold a slot, never a group, so nesting can't deadlock."""

from __future__ import annotations

import asyncio
import heapq
from dataclasses import dataclass, field


@dataclass(slots=True)
class Slots:
    """A semaphore that serves the highest priority first, and equals in their order of arrival."""

    free: int
    queue: list[tuple[int, int, asyncio.Future[None], Slot]] = field(default_factory=list)
    arrivals: int = 0

    def release(self) -> None:
        self.free += 1
        while self.free and self.queue:
            *_, turn, slot = heapq.heappop(self.queue)
            if not turn.cancelled():
                self.free -= 1
                slot.held = True
                turn.set_result(None)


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
        if slots.free:
            slots.free -= 1
            self.held = True
            return
        turn = asyncio.get_running_loop().create_future()
        slots.arrivals += 1
        heapq.heappush(slots.queue, (-self.priority, slots.arrivals, turn, self))
        await turn

    def give(self) -> None:
        if not self.held:
            return
        self.held = False
        if self.slots.free:
            self.slots.release()
        else:  # not at once: the nodes that have just become ready get to join the queue first
            asyncio.get_running_loop().call_soon(self.slots.release)
