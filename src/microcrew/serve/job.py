"""One served run: how it stands, and its events while it is in flight here."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.exceptions import HTTPException

from microcrew.records.calls import Question
from microcrew.records.events import Event, RunFinished
from microcrew.records.values import as_text
from microcrew.result import Result

QUIET = 15.0  # seconds after which a stream says something, so that proxies keep it open
CUT_SHORT = ("failed", "cancelled", "interrupted")


@dataclass(eq=False)
class Job:
    """A run in flight here, one kept in memory, or one read from the store, which has no `events`."""

    run_id: str
    session: str | None  # as it is stored, with its owner
    inputs: dict[str, Any] = field(default_factory=dict)
    status: str = "running"
    end: RunFinished | None = None
    is_foreign: bool = False  # another crew's, in the same store
    events: list[Event] = field(default_factory=list)
    task: asyncio.Task[Any] | None = None  # while it is in flight here
    result: Result | None = None  # to resume from, with no store
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def questions(self) -> tuple[Question, ...]:
        return self.end.questions if self.end and self.status == "paused" else ()

    def add(self, event: Event) -> None:
        """The last event is held back until `land`, so that whoever sees it can at once go on with the run."""
        if isinstance(event, RunFinished):
            self.end = event
        else:
            self.events.append(event)
            self._wake()

    def land(self) -> None:
        if not self.task:
            return
        self.task = None
        self.status = self.end.status if self.end else "interrupted"
        if self.end:
            self.events.append(self.end)
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def follow(self) -> AsyncIterator[Event]:
        """Every event from the first, as it comes."""
        seen = 0
        while seen < len(self.events) or self.task:
            if seen == len(self.events):
                await self._changed.wait()
            else:
                seen += 1
                yield self.events[seen - 1]

    async def finished(self) -> None:
        while self.task:
            await self._changed.wait()

    def response(self) -> str:
        """What the user is told: the output, or the first question."""
        for question in self.questions:
            return f"{question.text} (yes/no)" if question.approval else question.text
        if self.end and self.status == "done":
            return as_text(self.end.output)
        if self.end and self.status == "failed":
            # The header keeps a client from trying twice more unasked.
            raise HTTPException(500, f"The run {self.run_id} failed. {self.end.error}", {"X-Should-Retry": "false"})
        raise HTTPException(
            503, f"The run {self.run_id} was {self.status}. Try again, or give its run_id to POST /runs."
        )


def cancel_once(task: asyncio.Task[Any]) -> None:
    """A second time would break off its winding up."""
    if not task.cancelling():
        task.cancel()


def frame(data: Any, kind: str | None = None) -> ServerSentEvent:
    return ServerSentEvent(data if isinstance(data, str) else json.dumps(data), event=kind, sep="\n")


def event_stream(frames: AsyncIterator[ServerSentEvent]) -> EventSourceResponse:
    """When the server stops, a stream outlasts the time that its run gets, so that it can say how that ended."""
    return EventSourceResponse(
        frames,
        ping=QUIET,
        ping_message_factory=lambda: ServerSentEvent(comment="working", sep="\n"),
        shutdown_grace_period=4,
    )
