"""One request: who asks and for what, its place in line, and its run. One that is sent again is not done again."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.exceptions import HTTPException

from microcrew._stores import AlreadyRunning
from microcrew._values import jsonable
from microcrew.errors import StoreError
from microcrew.serve.jobs import CUT_SHORT, POLL, Job, MemoryLedger, StoreLedger


class Delivery:
    """Lets a task wait until a request's reply has gone out, and keeps that request open until the task ends."""

    def __init__(self) -> None:
        self.sent = asyncio.Event()
        self._waiting: list[Any] = []

    async def wait(self) -> None:
        self._waiting.append(asyncio.current_task())
        await self.sent.wait()

    async def confirm(self) -> None:
        self.sent.set()
        if self._waiting:
            await asyncio.wait(self._waiting)


@dataclass(frozen=True)
class Caller:
    """`user` is what `identify` returned, or `None` if the service has no `identify`."""

    user: str | None = None
    key: str | None = None  # the request's Idempotency-Key
    hops: int = 0  # how many calls between services led to the request
    delivery: Delivery = field(default_factory=Delivery, compare=False)

    def owns(self, job: Job) -> bool:
        return not job.is_foreign and (self.user is None or job.inputs.get("user") == self.user)

    def stored_session(self, session_id: str) -> str:
        """Two users who choose the same id have two sessions."""
        return session_id if self.user is None else json.dumps([self.user, session_id], ensure_ascii=False)

    def session_id(self, job: Job) -> str | None:
        """The run's session, as this caller named it."""
        if self.user is None or not (job.session or "").startswith('["'):
            return job.session
        return str(json.loads(job.session or "")[-1])


@dataclass(frozen=True)
class RunRequest:
    """What to run. With `earlier`, that run is continued."""

    inputs: Mapping[str, Any] | None = None
    earlier: Job | None = None
    answers: Mapping[str, Any] = field(default_factory=dict)
    history: list[dict[str, str]] | None = None  # One that the caller keeps, in place of the session's
    run_id: str | None = None  # the name for a new run


@dataclass(frozen=True)
class Submission:
    """A request before its turn has come. What it means is decided only then, since it may answer a question."""

    decide: Callable[[], Awaitable[RunRequest]]
    content: Any = None  # all that the request says
    session: str | None = None  # as it is stored
    waits: bool = True  # the client stays for the run's end
    deltas: bool = False
    is_message: bool = False  # then the same content, from one who has had no reply, is the same request
    run_id: str | None = None  # a name that the caller chose
    is_takeover: bool = False  # the service's own wish, for a run whose replica has died


@dataclass(frozen=True)
class Receipt:
    """What became of a request, kept in case it is sent again."""

    content: str  # a digest
    run_id: str
    answers: dict[str, Any]
    begun: float
    replied: float | None = None

    def still_answers(self, job: Job) -> bool:
        return any(question.id in self.answers for question in job.questions)

    def has_work_left(self, job: Job) -> bool:
        return self.replied is None and (job.status in CUT_SHORT or self.still_answers(job))


def as_answer(message: Any) -> str:
    if not isinstance(message, str):
        raise HTTPException(422, "The crew waits for an answer, which is text. Send it without pictures or files.")
    return message


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(jsonable(parts), sort_keys=True).encode(), digest_size=16).hexdigest()


# One request, from its place in line to the end of its run. One that is sent again is not done again.

RESENT_WITHIN = 600.0  # seconds after which a chat's message, which has no session to go by, is a new one

Drive = Callable[[Job, RunRequest, bool, Callable[[], None]], Awaitable[None]]


class Dispatch:
    """`drive` takes a run to its end, and calls its last argument once that has started. `begun` then has the run."""

    def __init__(
        self, ledger: MemoryLedger | StoreLedger, drive: Drive, crew: str, caller: Caller, wish: Submission
    ) -> None:
        self.begun: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        self._ledger, self._drive, self._caller, self._wish = ledger, drive, caller, wish
        self.is_in_flight = True  # until only its receipt is left to write
        self._arrived = time.time()
        self._content = digest(wish.content)
        self._key = None  # that of its receipt
        if caller.key:
            self._key = digest(crew, caller.user, caller.key)
        elif wish.is_message and not caller.hops:
            self._key = digest(crew, caller.user, wish.session, self._content)

    async def attend(self) -> Job:
        async with AsyncExitStack() as until_ended, AsyncExitStack() as until_begun:
            self.begun.add_done_callback(lambda _: asyncio.ensure_future(until_begun.aclose()))
            if self._key and self._caller.key:
                await until_begun.enter_async_context(self._ledger.turn(self._key))
                receipt, job = await self._first_sending()
                if receipt and job and not (self._wish.waits or receipt.still_answers(job)):
                    return job
            if self._wish.session:
                await until_ended.enter_async_context(self._ledger.turn(f"session {self._wish.session}"))
            elif self._key and not self._caller.key:
                await until_ended.enter_async_context(self._ledger.turn(self._key))
            if self._wish.run_id:  # or two callers could both find it free
                await until_begun.enter_async_context(self._ledger.turn(f"name {self._wish.run_id}"))
            while True:
                try:
                    return await self._take_turn()
                except AlreadyRunning:  # the first sending is at work, or the run's last driver is winding up
                    await asyncio.sleep(POLL)

    async def _take_turn(self) -> Job:
        receipt, job = await self._first_sending()
        if not (receipt and job):
            job, receipt = await self._carry_out(await self._wish.decide())
        elif job.status == "running":
            raise AlreadyRunning
        elif receipt.has_work_left(job):
            job, receipt = await self._carry_out(RunRequest(earlier=job, answers=receipt.answers))
        if receipt and receipt.replied is None and job.end and job.end.status in ("done", "paused"):
            await self._mark_replied(job, receipt)
        return job

    async def _carry_out(self, order: RunRequest) -> tuple[Job, Receipt | None]:
        if order.earlier:
            job = Job(order.earlier.run_id, order.earlier.session)
        else:
            job = Job(order.run_id or os.urandom(8).hex(), self._wish.session)
        keeps_its_inputs = order.earlier and order.inputs is None
        if self._caller.user is not None and not keeps_its_inputs:
            order = replace(order, inputs={**(order.inputs or {}), "user": self._caller.user})
        receipt = await self._leave_receipt(job.run_id, order)
        await self._drive(job, order, self._wish.deltas, lambda: self.begun.set_result(job))
        return job, receipt

    async def _first_sending(self) -> tuple[Receipt | None, Job | None]:
        """If this request was sent before: its receipt, and its run."""
        note = await self._ledger.note(self._key) if self._key else None
        if not note:
            return None, None
        receipt = Receipt(**note)
        if not (self._caller.key or await self._is_resent(receipt)):
            return None, None
        job = await self._ledger.find(receipt.run_id)
        if not (job and self._caller.owns(job)):
            return None, None
        if receipt.content != self._content:
            raise HTTPException(422, "This Idempotency-Key came with another request before. Give each its own key.")
        return receipt, job

    async def _is_resent(self, receipt: Receipt) -> bool:
        """A person may well say the same thing twice, but only once they have had the reply."""
        if receipt.replied is not None:
            return receipt.replied > self._arrived
        if not self._wish.session:
            return self._arrived - receipt.begun < RESENT_WITHIN
        latest = await self._ledger.latest(self._wish.session)
        return latest is not None and latest.run_id == receipt.run_id

    async def _leave_receipt(self, run_id: str, order: RunRequest) -> Receipt | None:
        """Any note on a run also tells the other replicas to take it over, should this one die."""
        if not self._key:
            if not self._caller.hops:
                await self._ledger.keep_note(f"served {run_id}", run_id, None)
            return None
        receipt = Receipt(self._content, run_id, dict(order.answers), time.time())
        await self._keep(receipt)
        return receipt

    async def _mark_replied(self, job: Job, receipt: Receipt) -> None:
        """With no key, the reply goes out first. If this process died between the two the other way round, a
        message that is sent again for want of a reply would be taken for a new one."""
        self.is_in_flight = False
        receipt = replace(receipt, replied=time.time())
        if not self._caller.key:
            job.land()
            if not self.begun.done():
                self.begun.set_result(job)
            await self._caller.delivery.wait()
        with suppress(StoreError):  # the reply is worth more than its receipt
            await self._keep(receipt)

    async def _keep(self, receipt: Receipt) -> None:
        await self._ledger.keep_note(str(self._key), receipt.run_id, vars(receipt))
