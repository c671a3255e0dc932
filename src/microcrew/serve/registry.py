"""A served run, and what the service remembers between requests: in this process, or in a store that replicas share."""

from __future__ import annotations

import asyncio
import json
import time
import weakref
from collections import OrderedDict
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
from microcrew.events import Event, RunFinished, TextDelta, ToolFinished, ToolStarted
from microcrew.result import Result

QUIET = 5.0  # seconds after which a stream says something, so that proxies and the page know it is alive
CUT_SHORT = ("failed", "cancelled", "interrupted")
NO_RETRY = {"X-Should-Retry": "false"}  # Without it, OpenAI's client tries twice more unasked.


@dataclass(eq=False)
class ServedRun:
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
    is_withdrawn: bool = False  # someone has asked to cancel it
    is_asking_again: bool = False  # the last message was not taken as the answer to its question
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def questions(self) -> tuple[Question, ...]:
        return self.end.questions if self.end and self.status == "paused" else ()

    @property
    def is_in_a_tool(self) -> bool:
        calls = {(one.path, one.call_id): one for one in self.events if isinstance(one, ToolStarted | ToolFinished)}
        return any(isinstance(latest, ToolStarted) for latest in calls.values())

    def withdraw(self) -> None:
        self.is_withdrawn = True
        if self.task:
            cancel_once(self.task)

    def add(self, event: Event) -> None:
        """The last event is held back until `finish`, so that whoever sees it can at once go on with the run."""
        if isinstance(event, RunFinished):
            self.end = event
        else:
            self.events.append(event)
            self._wake()

    def finish(self) -> None:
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
            if not question.approval:
                return question.text
            hint = f' So that no earlier yes counts, allow it with "yes {question.id}".' if self.is_asking_again else ""
            return f"{question.text}{hint} (yes/no)"
        if self.end and self.status == "done":
            return as_text(self.end.output)
        if self.end and self.status == "failed":
            raise HTTPException(500, f"The run {self.run_id} failed. {self.end.error}", NO_RETRY)
        if self.status == "cancelled":
            advice = "To go on with it, give its run_id to POST /runs."
            raise HTTPException(410, f"The run {self.run_id} was cancelled. {advice}", NO_RETRY)
        raise HTTPException(503, f"The run {self.run_id} was {self.status}. Send the request again.")


def cancel_once(task: asyncio.Task[Any]) -> None:
    """A second cancel would interrupt the clean-up after the first."""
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
KEYS_KEPT = 86_400.0  # seconds for which a used Idempotency-Key is known, with no store
TAKEOVER_WITHIN = 3600.0  # seconds after it began, past which nobody is thought to wait for a run


class MemoryRegistry:
    """Keeps the latest `limit` paused runs, and as many that have ended."""

    def __init__(self, limit: int) -> None:
        self.live: dict[str, ServedRun] = {}
        self._limit = limit
        self._paused: dict[str, ServedRun] = {}  # apart, so that a rush of other runs drops no question
        self._ended: dict[str, ServedRun] = {}
        self._latest: weakref.WeakValueDictionary[str, ServedRun] = weakref.WeakValueDictionary()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._notes: dict[str, Any] = {}
        self._used_keys: OrderedDict[str, float] = OrderedDict()  # They outlast their runs.

    @asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(name, asyncio.Lock()):
            yield

    async def held_locks(self, prefix: str) -> set[str]:
        return {name for name, lock in self._locks.items() if name.startswith(prefix) and lock.locked()}

    def add_used_key(self, key: str) -> None:
        self._used_keys.setdefault(key, time.time())
        while next(iter(self._used_keys.values())) < time.time() - KEYS_KEPT and len(self._used_keys) > 1:
            self._used_keys.popitem(last=False)

    def is_used_key(self, key: str) -> bool:
        return key in self._used_keys

    async def runs_in(self, session: str) -> list[ServedRun]:
        kept = sorted((self._paused | self._ended).values(), key=lambda run: run.events[-1].time)
        return list({run.run_id: run for run in (*kept, *self.live.values()) if run.session == session}.values())

    async def find(self, run_id: str) -> ServedRun | None:
        return _in_flight(self.live, run_id) or self._paused.get(run_id) or self._ended.get(run_id)

    async def latest(self, session: str) -> ServedRun | None:
        return self._latest.get(session)

    async def note(self, key: str) -> Any:
        return self._notes.get(key)

    async def keep_note(self, key: str, run_id: str, note: Any) -> None:
        _put_last(self._notes, key, note, MAX_NOTES)

    def keep(self, run: ServedRun) -> None:
        if not run.end:
            return
        events = [event for event in run.events if not isinstance(event, TextDelta)]
        run = replace(run, status=run.end.status, events=[*events, run.end], task=None)
        self._paused.pop(run.run_id, None)
        self._ended.pop(run.run_id, None)
        _put_last(self._paused if run.questions else self._ended, run.run_id, run, self._limit)
        if run.session:
            self._latest[run.session] = run

    def follow(self, run: ServedRun) -> AsyncIterator[Event]:
        return run.follow()

    async def cancel(self, run: ServedRun) -> None:
        if run.questions:
            self.keep(replace(run, end=_cancelled(run.run_id, run.end)))


class StoreRegistry:
    """The store is asked on threads of the registry's own, so one that is slow holds up nothing else."""

    def __init__(self, store: Store, crew: str, takes_over: bool) -> None:
        self.live: dict[str, ServedRun] = {}
        self._store, self._crew, self._takes_over = store, crew, takes_over
        self._threads = ThreadPoolExecutor(8, "microcrew-registry")
        self._arrivals: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def _ask(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    @asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        """Wait behind all who came before, on any replica. Of those who wait here, only the first keeps asking."""
        claims, line = self._store.claims, f"turn {self._crew} {name}"
        lining_up = None
        async with AsyncExitStack() as first_here:
            try:
                async with self._arrivals.setdefault(name, asyncio.Lock()):  # so that places go in order of arrival
                    lining_up = self._threads.submit(claims.line_up, line)
                    ticket, is_first = await asyncio.wrap_future(lining_up)
                await first_here.enter_async_context(self._locks.setdefault(name, asyncio.Lock()))
                while not (is_first or await self._ask(claims.head_of, line) == ticket):
                    await asyncio.sleep(POLL)
                yield
            finally:
                if lining_up and not lining_up.cancelled():
                    with suppress(StoreError):  # it got no place
                        await asyncio.shield(self._ask(lambda: claims.give_up(lining_up.result()[0])))

    async def held_locks(self, prefix: str) -> set[str]:
        ours = f"turn {self._crew} "
        return {name.removeprefix(ours) for name in await self._ask(self._store.claimed, ours + prefix)}

    async def runs_in(self, session: str) -> list[ServedRun]:
        found = [await self.find(info.run_id) for info in await self._ask(self._store.runs, session)]
        return [run for run in reversed(found) if run]

    async def find(self, run_id: str) -> ServedRun | None:
        return _in_flight(self.live, run_id) or self._as_run(await self._ask(self._store.state, run_id))

    async def latest(self, session: str) -> ServedRun | None:
        return self._as_run(await self._ask(self._store.latest, self._crew, session))

    def _as_run(self, state: RunState | None) -> ServedRun | None:
        if not state:
            return None
        info = state.info
        return ServedRun(
            info.run_id,
            info.session,
            state.opening["inputs"],
            info.status,
            state.end,
            is_foreign=info.crew != self._crew,
        )

    async def note(self, key: str) -> Any:
        return await self._ask(self._store.note, key)

    async def keep_note(self, key: str, run_id: str, note: Any) -> None:
        await self._ask(self._store.keep_note, key, run_id, note)

    def keep(self, run: ServedRun) -> None:
        """The run has written itself."""

    async def follow(self, run: ServedRun) -> AsyncIterator[Event]:
        """The stored events as they come. If the run is taken over, those of its new attempt follow."""
        attempt = seen = 0
        while state := await self._ask(self._store.state, run.run_id):
            if state.attempt != attempt:
                attempt, seen = state.attempt, 0
            has_ended = False
            for event in await self._ask(self._store.events, run.run_id, seen):
                seen += 1
                yield event
                has_ended = has_ended or isinstance(event, RunFinished)
            if has_ended:
                return
            if state.info.status == "interrupted" and await self._ask(self._is_abandoned, state):
                status: Any = "interrupted"
                yield RunFinished(run.run_id, None, time.time(), (), status, error="Its process died.")
                return
            await asyncio.sleep(POLL)

    def _is_abandoned(self, state: RunState) -> bool:
        run_id = state.info.run_id
        return not (self._takes_over and run_id in self._orphans()) and self._store.state(run_id) == state

    async def cancel(self, run: ServedRun) -> None:
        """Have the run's driver stop it, and end it here if it then waits for an answer or a takeover."""
        while not await self._ask(self._try_to_cancel, run.run_id):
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


def _in_flight(live: dict[str, ServedRun], run_id: str) -> ServedRun | None:
    run = live.get(run_id)
    return run if run and run.events else None


def _cancelled(run_id: str, end: RunFinished | None) -> RunFinished:
    end = end or RunFinished(run_id, None, 0.0, (), "cancelled")
    return replace(end, status="cancelled", questions=(), time=time.time())


def _put_last(kept: dict[str, T], key: str, value: T, limit: int) -> None:
    kept.pop(key, None)
    kept[key] = value
    if len(kept) > limit:
        del kept[next(iter(kept))]
