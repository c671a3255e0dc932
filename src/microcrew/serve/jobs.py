"""A served run, and what the service remembers between requests: in this process, or in a store that replicas share."""

from __future__ import annotations

import asyncio
import json
import time
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.exceptions import HTTPException

from microcrew._messages import Question
from microcrew._stores import AlreadyRunning, RunState, Store
from microcrew._values import as_text
from microcrew.errors import StoreError
from microcrew.events import Event, RunFinished, TextDelta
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


# What the service remembers between requests: in this process alone, or in a store that replicas share.

T = TypeVar("T")

POLL = 0.2  # seconds between looks at what another replica does
MAX_NOTES = 10_000  # with no store
TAKEOVER_WITHIN = 3600.0  # seconds after it began, past which nobody is thought to wait for a run


class MemoryLedger:
    """Keeps the latest `limit` paused runs, and as many that have ended."""

    def __init__(self, limit: int) -> None:
        self.live: dict[str, Job] = {}
        self._limit = limit
        self._paused: dict[str, Job] = {}  # apart, so that a rush of other runs drops no question
        self._ended: dict[str, Job] = {}
        self._latest: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
        self._lines: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._notes: dict[str, Any] = {}

    @asynccontextmanager
    async def turn(self, line: str) -> AsyncIterator[None]:
        async with self._lines.setdefault(line, asyncio.Lock()):
            yield

    async def find(self, run_id: str) -> Job | None:
        return _in_flight(self.live, run_id) or self._paused.get(run_id) or self._ended.get(run_id)

    async def latest(self, session: str) -> Job | None:
        return self._latest.get(session)

    async def note(self, key: str) -> Any:
        return self._notes.get(key)

    async def keep_note(self, key: str, run_id: str, note: Any) -> None:
        _put_last(self._notes, key, note, MAX_NOTES)

    def keep(self, job: Job) -> None:
        if not job.end:
            return
        events = [event for event in job.events if not isinstance(event, TextDelta)]
        job = replace(job, status=job.end.status, events=[*events, job.end], task=None)
        self._paused.pop(job.run_id, None)
        self._ended.pop(job.run_id, None)
        _put_last(self._paused if job.questions else self._ended, job.run_id, job, self._limit)
        if job.session:
            self._latest[job.session] = job

    def follow(self, job: Job) -> AsyncIterator[Event]:
        return job.follow()

    async def cancel(self, job: Job) -> None:
        if job.questions:
            self.keep(replace(job, end=_cancelled(job.run_id, job.end)))


class StoreLedger:
    """The store is asked on threads of the ledger's own, so one that is slow holds up nothing else."""

    def __init__(self, store: Store, crew: str) -> None:
        self.live: dict[str, Job] = {}
        self._store, self._crew = store, crew
        self._threads = ThreadPoolExecutor(8, "microcrew-ledger")
        self._doors: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._lines: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def _ask(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    @asynccontextmanager
    async def turn(self, line: str) -> AsyncIterator[None]:
        """Wait behind all who came before, on any replica. Of those who wait here, only the first keeps asking."""
        claims, name = self._store.claims, f"turn {self._crew} {line}"
        lining_up = None
        async with AsyncExitStack() as first_here:
            try:
                async with self._doors.setdefault(line, asyncio.Lock()):  # so that places go in order of arrival
                    lining_up = self._threads.submit(claims.line_up, name)
                    ticket, is_first = await asyncio.wrap_future(lining_up)
                await first_here.enter_async_context(self._lines.setdefault(line, asyncio.Lock()))
                while not (is_first or await self._ask(claims.head_of, name) == ticket):
                    await asyncio.sleep(POLL)
                yield
            finally:
                if lining_up and not lining_up.cancelled():
                    with suppress(StoreError):  # it got no place
                        await asyncio.shield(self._ask(lambda: claims.give_up(lining_up.result()[0])))

    async def find(self, run_id: str) -> Job | None:
        return _in_flight(self.live, run_id) or self._as_job(await self._ask(self._store.state, run_id))

    async def latest(self, session: str) -> Job | None:
        return self._as_job(await self._ask(self._store.latest, self._crew, session))

    def _as_job(self, state: RunState | None) -> Job | None:
        if not state:
            return None
        run = state.info
        return Job(
            run.run_id, run.session, state.opening["inputs"], run.status, state.end, is_foreign=run.crew != self._crew
        )

    async def note(self, key: str) -> Any:
        return await self._ask(self._store.note, key)

    async def keep_note(self, key: str, run_id: str, note: Any) -> None:
        await self._ask(self._store.keep_note, key, run_id, note)

    def keep(self, job: Job) -> None:
        """The run has written itself."""

    async def follow(self, job: Job) -> AsyncIterator[Event]:
        """The stored events as they come. If the run is taken over, those of its new attempt follow."""
        attempt = seen = 0
        while state := await self._ask(self._store.state, job.run_id):
            if state.attempt != attempt:
                attempt, seen = state.attempt, 0
            has_ended = False
            for event in await self._ask(self._store.events, job.run_id, seen):
                seen += 1
                yield event
                has_ended = has_ended or isinstance(event, RunFinished)
            if has_ended:
                return
            if state.info.status == "interrupted" and await self._ask(self._is_abandoned, state):
                status: Any = "interrupted"
                yield RunFinished(job.run_id, None, time.time(), (), status, error="Its process died.")
                return
            await asyncio.sleep(POLL)

    def _is_abandoned(self, state: RunState) -> bool:
        run_id = state.info.run_id
        return run_id not in self._orphans() and self._store.state(run_id) == state

    async def cancel(self, job: Job) -> None:
        """Have the run's driver stop it, and end it here if it then waits for an answer or a takeover."""
        while not await self._ask(self._try_to_cancel, job.run_id):
            await asyncio.sleep(POLL)

    def _try_to_cancel(self, run_id: str) -> bool:
        def status() -> str | None:
            state = self._store.state(run_id)
            return state.info.status if state else None

        if status() not in ("running", "paused", "interrupted"):
            return True
        try:
            with closing(self._store.claim(run_id)) as run:
                state = self._store.state(run_id)
                if state and state.info.status in ("running", "paused"):
                    run.end(_cancelled(run_id, state.end))
        except AlreadyRunning:
            self._store.claims.ask_to_stop(run_id)
            return False
        return True

    async def asked_to_stop(self) -> list[str]:
        return await self._ask(self._store.claims.asked_to_stop)

    async def orphans(self) -> list[str]:
        return await self._ask(self._orphans)

    def _orphans(self) -> list[str]:
        return self._store.orphans(self._crew, time.time() - TAKEOVER_WITHIN)


def _in_flight(live: dict[str, Job], run_id: str) -> Job | None:
    job = live.get(run_id)
    return job if job and job.events else None


def _cancelled(run_id: str, end: RunFinished | None) -> RunFinished:
    end = end or RunFinished(run_id, None, 0.0, (), "cancelled")
    return replace(end, status="cancelled", questions=(), time=time.time())


def _put_last(kept: dict[str, T], key: str, value: T, limit: int) -> None:
    kept.pop(key, None)
    kept[key] = value
    if len(kept) > limit:
        del kept[next(iter(kept))]
