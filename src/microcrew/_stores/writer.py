"""A run's way to its store. Every use of the store is on another thread, so a slow one holds up no other run."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from microcrew import _sync
from microcrew._core.calls import MISSING
from microcrew._core.history import Turn
from microcrew._core.journal import Unfinished
from microcrew._stores import Store, StoredRun
from microcrew.errors import NodeError, StoreError
from microcrew.events import Event, RunFinished, TextDelta

T = TypeVar("T")

EVENT_DELAY = 0.2  # seconds that an event may wait for a call's write to take it along
MAX_UNWRITTEN = 1_000  # events. A replay makes them faster than they can be written, so past this it waits.

# By store and run: those whose run has ended, and that keep its claim until its last threads have finished.
_lingering: dict[tuple[Any, str], StoreWriter] = {}


class StoreWriter:
    """Writes a journal and its events to a store. Calls that finish at the same time share one transaction."""

    store: Store
    run: StoredRun

    def __init__(self, store: Any, run_id: str) -> None:
        self._given, self._run_id = store, run_id
        self.outcomes: dict[str, str] = {}
        self.unfinished: dict[str, Unfinished] = {}
        self._unwritten: deque[Event | tuple[str, str | None]] = deque()
        self._journal = self._written = 0
        self._failure: StoreError | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._next_write = asyncio.Lock()
        self._in_use = threading.RLock()
        self._to_close: list[Store | StoredRun] | None = []  # None once they are closed

    async def use(self, work: Callable[[], T]) -> T:
        """Do something with `store` or `run`."""

        def alone() -> T:
            with self._in_use:
                return work()

        return await _sync.result_of(_sync.start(alone))

    async def open(self) -> None:
        await self.use(self._open)

    def _open(self) -> None:
        if self._to_close is None:  # it was cancelled first
            return
        self.store = self._given if isinstance(self._given, Store) else Store(self._given)
        if self.store is not self._given:
            self._to_close.append(self.store)
        if earlier := _lingering.get((self.store.name, self._run_id)):
            self.unfinished = earlier._release()
        self.run = self.store.claim(self._run_id)
        self._to_close.append(self.run)
        self.outcomes = self.run.outcomes

    def record(self, key: str, outcome: str | None) -> None:
        self._unwritten.append((key, outcome))
        self._journal += 1

    def add_event(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            return
        self._unwritten.append(event)
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(EVENT_DELAY, self._write_soon)

    def _write_soon(self) -> None:
        self._timer = None
        if self._unwritten and not self._next_write.locked():
            _sync.start(self._write)

    async def flush(self) -> None:
        mine = self._journal
        async with self._next_write:
            if self._written < mine or len(self._unwritten) > MAX_UNWRITTEN:
                recorded = self._journal
                await self.use(self._write)
                self._written = recorded
        if self._failure:
            raise self._failure

    def _write(self) -> None:
        with self._in_use:
            if self._to_close is None or self._failure or not self._unwritten:
                return
            entries = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            outcomes = dict(entry for entry in entries if isinstance(entry, tuple))
            try:
                self.run.write(outcomes, [entry for entry in entries if isinstance(entry, Event)])
            except StoreError as error:
                self._failure = error

    async def end(self, event: RunFinished, turn: Turn | None) -> None:
        """Write all that is left, the session's turn and the last event, even if this task is cancelled meanwhile."""

        def write() -> None:
            with self._in_use:
                self._write()
                if self._failure:
                    raise self._failure
                if turn and self.run.crew and self.run.session is not None:
                    self.store.add_turn(self.run.crew, self.run.session, turn)
                self.run.end(event)

        await _sync.despite_cancel(_sync.start(write))

    async def close(self) -> None:
        """Give up the claim: now, or else once the calls that were left running are recorded."""
        if self._timer:
            self._timer.cancel()
        await _sync.despite_cancel(_sync.start(self._close))

    def _close(self) -> None:
        with self._in_use:
            self.unfinished = dict(self.unfinished)  # the result keeps its own
            if not (self.unfinished and hasattr(self, "run")):
                self._release()
                return
            _lingering[self.store.name, self._run_id] = self
            for key, call in list(self.unfinished.items()):
                call.thread.add_done_callback(lambda _, key=key: self._record_late(key))  # type: ignore[misc]

    def _record_late(self, key: str) -> None:
        with self._in_use:
            if self._to_close is None:  # a resumed run has taken it over
                return
            late = self.unfinished.pop(key)
            with suppress(NodeError):  # a step's value that can't be stored
                if (outcome := late.outcome()) is not MISSING:
                    self.record(key, late.call.dump(outcome))
            self._write()
            if not self.unfinished:
                self._release()

    def _release(self) -> dict[str, Unfinished]:
        with self._in_use:
            opened, self._to_close = self._to_close or [], None
            for one in reversed(opened):
                one.close()
            if opened and _lingering.get((self.store.name, self._run_id)) is self:
                del _lingering[self.store.name, self._run_id]
            return dict(self.unfinished)
