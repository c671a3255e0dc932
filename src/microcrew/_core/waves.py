"""A run whose requests go in batches. They are gathered until nothing else can go on, and then sent as one wave."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar, cast

from microcrew._core.budget import Spending
from microcrew._core.calls import AskModel, Call
from microcrew._core.context import Ending, RunContext, RunOptions
from microcrew._core.journal import Journal, Key
from microcrew._core.scheduler import Scope, Slot, Slots
from microcrew._models import batch as batch_api
from microcrew._models.batch import Batch, Batches, Result, Service, service_for
from microcrew._models.client import ModelClient
from microcrew._models.llm import Endpoint
from microcrew._values import digest
from microcrew.errors import ConfigError, MicrocrewError, ModelError
from microcrew.events import Notice

T = TypeVar("T")

MAX_WAITING = 10_000  # While so many requests wait, a map starts no more items. This bounds a run's memory.
LONG_RUN = 20_000  # Past so many recorded calls, which take memory too, only half as many may wait.
QUIET = 0.02  # A wave goes once the run has been found idle three times in a row, so many seconds apart.


@dataclass(eq=False)
class Pending:
    """A batch whose results have not come. Its `draft` holds the requests on disk until they are sent."""

    batch: Batch
    service: Service | None = None  # None for an earlier attempt's, until a request has asked for it.
    draft: IO[bytes] | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None  # For any line that has no result.


class BatchContext(RunContext):
    """It also serves a live run that has batches from an earlier attempt, so that those are not paid for twice."""

    def __init__(self, options: RunOptions, journal: Journal, client: ModelClient, outer: Spending | None) -> None:
        super().__init__(options, journal, client, outer)
        assert journal.store
        self.store, self.batches = journal.store, Batches(journal.store, self.emitter(()))
        self._earlier = [Pending(batch) for batch in self.batches.open]
        self.pending = {line: one for one in self._earlier for line in one.batch.lines}
        for batch in self.batches.open:
            for line in () if batch.is_stored else batch.lines:
                self.store.outcomes.pop(line, None)  # It is the result of an earlier try.
        self.lending = self.waiting = 0  # The calls that have lent their slot, and those of them that wait for a batch.
        self.has_room = asyncio.Event()
        self.has_room.set()
        self.spare_slots = asyncio.Semaphore(options.max_concurrency)
        self._wave = max((batch.wave for batch in self.batches.open), default=0)
        self._drafts: list[Pending] = []
        self._calls: dict[int, BatchedCall] = {}
        self._performed = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> Ending:
        try:
            return await super().run()
        finally:
            await asyncio.gather(*(task for task in self._tasks if task.cancel()), return_exceptions=True)
            for pending in self._drafts:
                cast(IO[bytes], pending.draft).close()

    async def perform(self, call: Call[T], scope: Scope) -> T:
        self._performed += 1
        if not isinstance(call, AskModel):
            return await super().perform(call, scope)
        batched = self._calls[id(call)] = BatchedCall(self, scope.slot)
        try:
            reply = await super().perform(call, scope)
        except BaseException as error:
            await batched.end(is_cancelled=not isinstance(error, Exception))
            raise
        finally:
            del self._calls[id(call)]
        await batched.end()
        return cast(T, reply)

    def dispatch(self, call: Call[T], key: Key) -> Awaitable[T]:
        if not isinstance(call, AskModel):
            return super().dispatch(call, key)
        batched = self._calls[id(call)]
        batched.call_id = self._call_id(key)
        return cast(Awaitable[T], self.client.request(call.llm, call, self.emitter(call.path), batched))

    def count_lending(self, change: int) -> None:
        self.lending += change
        if self.lending < (MAX_WAITING if len(self.journal.outcomes) < LONG_RUN else MAX_WAITING // 2):
            self.has_room.set()
        else:
            self.has_room.clear()

    def add(self, endpoint: Endpoint, line_id: str, body: bytes, slots: Slots) -> None:
        """Put a request in the next wave."""
        if not self._drafts:
            self._spawn(self._send_when_idle(slots))
        draft = next((one for one in reversed(self._drafts) if _takes(one, endpoint, len(body))), None)
        if draft is None:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            draft = Pending(Batch(endpoint.name, endpoint.address.url), service_for(endpoint), file)
            self._drafts.append(draft)
        assert draft.draft
        assert draft.service
        draft.draft.write(draft.service.line(line_id, body))
        draft.batch.lines.append(line_id)
        self.pending[line_id] = draft

    async def _send_when_idle(self, slots: Slots) -> None:
        """A node that waits for room in the budget is idle too, since only this wave's replies can make any."""
        quiet = 0
        while quiet < 3:
            before = self._performed, self.waiting
            await asyncio.sleep(QUIET)
            at_work = self.options.max_concurrency - slots.free - self.spending.waiting
            is_idle = at_work <= 0 and self.lending == self.waiting
            quiet = quiet + 1 if is_idle and before == (self._performed, self.waiting) else 0
        if unwanted := sum(len(one.batch.lines) for one in self._earlier if not one.service):
            self.tell_of_earlier(f"{unwanted:,} requests of an earlier batch are not asked for now.")
        self._wave, self._earlier = self._wave + 1, []
        drafts, self._drafts = self._drafts, []
        for pending in drafts:
            pending.batch.wave = self._wave
            self.follow(pending)

    def follow(self, pending: Pending) -> None:
        async def until_ended() -> None:
            assert pending.service
            try:
                pending.error = await self.batches.follow(pending.batch, pending.service, pending.draft)
            except Exception as error:  # The batch is still out there, so nothing may be sent in its place.
                is_for_fallback = isinstance(error, ModelError | ConfigError)
                self.halted = self.halted or (MicrocrewError(str(error)) if is_for_fallback else error)
                pending.error = self.halted
            else:
                for line in pending.batch.lines:
                    del self.pending[line]
            pending.ended.set()

        self._spawn(until_ended())

    def tell_of_earlier(self, text: str) -> None:
        self.emit(Notice, (), f"{text} To end it, stop this run and use: microcrew cancel {self.options.run_id}")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks = [*(task for task in self._tasks if not task.done()), asyncio.create_task(work)]


def _takes(pending: Pending, endpoint: Endpoint, size: int) -> bool:
    """Whether a request may join a draft. Endpoints share a `state` if they have one model, address and account."""
    assert pending.draft
    assert pending.service
    has_room = pending.draft.tell() + size + 200 <= batch_api.MAX_BYTES[endpoint.provider.name]
    is_same = pending.service.endpoint.state is endpoint.state
    return is_same and has_room and len(pending.batch.lines) < batch_api.MAX_LINES


@dataclass(eq=False, slots=True)
class BatchedCall:
    """One model call, over all its tries.

    Its node lends its slot from the first wait until the call has ended, and not just while it waits. Otherwise the
    slots could all be held by nodes that wait for the part of the budget which this call has set aside. Between two
    waits it holds a spare slot, so that a wave's replies and fallbacks keep to the run's limit too.
    """

    context: BatchContext
    slot: Slot
    call_id: str = ""
    lines: tuple[str, ...] = ()
    has_lent: bool = False
    has_spare_slot: bool = False

    def _line_id(self, endpoint: Endpoint) -> str:
        """The body is no part of it, since that also depends on what the process has learnt about the service."""
        return f"batch-{digest([self.call_id, endpoint.identity])[:32]}"

    def goes_by_batch(self, endpoint: Endpoint) -> bool:
        line = self._line_id(endpoint)
        return endpoint.llm.batch or line in self.context.pending or line in self.context.store.outcomes

    def send(self, endpoint: Endpoint, body: bytes) -> Awaitable[Result]:
        """It is no coroutine, so that the body is not held in memory during the wait."""
        context, line = self.context, self._line_id(endpoint)
        self.lines += (line,)
        if line not in context.pending and line not in context.store.outcomes:
            context.add(endpoint, line, body, self.slot.slots)
        pending = context.pending.get(line)
        if pending and not pending.service:
            pending.service = service_for(endpoint)
            context.follow(pending)
            if not endpoint.llm.batch:
                context.tell_of_earlier("An earlier batch is paid for, so it is waited for.")
        return self._result(line, pending)

    async def _result(self, line: str, pending: Pending | None) -> Result:
        context = self.context
        if pending:
            self._lend()
            context.waiting += 1
            try:
                await pending.ended.wait()
            finally:
                context.waiting -= 1
            self.has_spare_slot = await context.spare_slots.acquire()
            if pending.error and line not in context.store.outcomes:
                raise pending.error.with_traceback(None)
        status, body = json.loads(context.store.outcomes.pop(line))
        return status, body

    def _lend(self) -> None:
        self._leave_spare_slot()
        if self.has_lent:
            return
        self.has_lent = True
        self.slot.lend()
        self.slot.slots.has_room = self.context.has_room
        self.context.count_lending(1)

    def _leave_spare_slot(self) -> None:
        if self.has_spare_slot:
            self.has_spare_slot = False
            self.context.spare_slots.release()

    async def end(self, is_cancelled: bool = False) -> None:
        """Once the call is recorded, or has failed for good, its results are needed no more."""
        for line in () if is_cancelled else self.lines:
            if line not in self.context.pending:
                self.context.store.record(line, None)
        self._leave_spare_slot()
        if self.has_lent:
            self.context.count_lending(-1)
            if not is_cancelled:
                await self.slot.take_back()
