"""One served run, as its events tell it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from microcrew.records.calls import Question
from microcrew.records.codec import as_text
from microcrew.records.events import Event, RunFinished
from microcrew.result import Result

QUIET = 15.0  # seconds after which a stream says something, so that proxies keep it open


@dataclass(eq=False)
class Job:
    """A run in flight, one kept in memory, or one read back from the store."""

    run_id: str
    session: str | None
    events: list[Event] = field(default_factory=list)
    unfinished: str = "running"  # its status until it has a last event
    task: asyncio.Task[Any] | None = None  # while it is in flight here
    result: Result | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def end(self) -> RunFinished | None:
        return self.events[-1] if self.events and isinstance(self.events[-1], RunFinished) else None

    @property
    def status(self) -> str:
        return self.end.status if self.end else self.unfinished

    @property
    def questions(self) -> tuple[Question, ...]:
        return self.end.questions if self.end and self.status == "paused" else ()

    def wake(self) -> None:
        self.changed.set()
        self.changed.clear()

    async def follow(self) -> AsyncIterator[Event | None]:
        """Every event from the first, as it comes; and None for each quiet spell."""
        seen = 0
        while seen < len(self.events) or self.task:
            if seen == len(self.events):
                with suppress(TimeoutError):
                    async with asyncio.timeout(QUIET):
                        await self.changed.wait()
                    continue
                yield None
            else:
                seen += 1
                yield self.events[seen - 1]

    async def finished(self) -> None:
        if self.task:
            await asyncio.wait([self.task])

    def cancel(self) -> None:
        if self.task and not self.task.cancelling():  # a second time would break off its winding up
            self.task.cancel()

    def tie_to_request(self) -> None:
        """A client that waits for the run takes it along when it leaves."""
        request = asyncio.current_task()
        assert request
        request.add_done_callback(lambda _: self.cancel())

    def response(self) -> str:
        """What the user is told: the output, or the first question."""
        for question in self.questions:
            return f"{question.text} (yes/no)" if question.approval else question.text
        if self.end and self.status == "done":
            return as_text(self.end.output)
        if self.end and self.status == "failed":
            # The header keeps a client from running the crew, and its tools, twice more unasked.
            raise HTTPException(500, f"The run {self.run_id} failed. {self.end.error}", {"X-Should-Retry": "false"})
        raise HTTPException(
            503, f"The run {self.run_id} was {self.status}. Try again, or give its run_id to POST /runs."
        )
