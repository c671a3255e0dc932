"""One request: who asks and for what, its place in line, and its run. One that is sent again is not done again."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import json
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from microcrew._stores import AlreadyRunning
from microcrew._values import jsonable
from microcrew.errors import StoreError
from microcrew.serve.registry import CUT_SHORT, NO_RETRY, POLL, MemoryRegistry, ServedRun, StoreRegistry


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
    request: Request | None = field(default=None, compare=False)  # what `deps` is given
    delivery: Delivery = field(default_factory=Delivery, compare=False)

    def owns(self, run: ServedRun) -> bool:
        return not run.is_foreign and (self.user is None or run.inputs.get("user") == self.user)

    def stored_session(self, session_id: str) -> str:
        """Two users who choose the same id have two sessions."""
        return session_id if self.user is None else json.dumps([self.user, session_id], ensure_ascii=False)

    def session_id(self, run: ServedRun) -> str | None:
        """The run's session, as this caller named it."""
        if self.user is None or not (run.session or "").startswith('["'):
            return run.session
        return str(json.loads(run.session or "")[-1])


@dataclass(frozen=True)
class RunRequest:
    """What to run. With `earlier`, that run is continued."""

    inputs: Mapping[str, Any] | None = None
    earlier: ServedRun | None = None
    answers: Mapping[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] | None = None  # one that the caller keeps, in place of the session's
    session: str | None = None  # for a new run, in place of the submission's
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
    has_new_session: bool = False  # the service chose its session, so the session can't tell a repeat
    key: str | None = None  # stands for an Idempotency-Key, where the content itself can only be meant once
    run_id: str | None = None  # a name that the caller chose
    is_takeover: bool = False  # the service itself submits it, for a run whose replica has died


@dataclass(frozen=True)
class Receipt:
    """What became of a request, kept in case it is sent again."""

    content: str  # a digest
    run_id: str
    answers: dict[str, Any]
    begun: float
    replied: float | None = None

    def still_answers(self, run: ServedRun) -> bool:
        return any(question.id in self.answers for question in run.questions)

    def has_work_left(self, run: ServedRun) -> bool:
        return self.replied is None and (run.status in CUT_SHORT or self.still_answers(run))


def as_answer(message: Any) -> str:
    if not isinstance(message, str):
        raise HTTPException(422, "The crew waits for an answer, which is text. Send it without pictures or files.")
    return message


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(jsonable(parts), sort_keys=True).encode(), digest_size=16).hexdigest()


# One request, from its place in line to the end of its run. One that is sent again is not done again.

RESENT_WITHIN = 600.0  # seconds after which a message that has no session to go by is a new one
LEAVING = 1.0  # seconds that the run of a client who has hung up may take to stop

Execute = Callable[[ServedRun, RunRequest, Callable[[], None]], Awaitable[None]]


class Dispatch:
    """`execute` takes a run to its end, and calls its last argument once that has started. `begun` then has the run."""

    def __init__(
        self,
        registry: MemoryRegistry | StoreRegistry,
        execute: Execute,
        crew: str,
        caller: Caller,
        submission: Submission,
    ) -> None:
        self.begun: asyncio.Future[ServedRun] = asyncio.get_running_loop().create_future()
        self._registry, self._execute, self._caller, self._submission = registry, execute, caller, submission
        self.is_in_flight = True  # until only its receipt is left to write
        self._arrived = time.time()
        self._content = digest(submission.content)
        self._session = None if submission.has_new_session else submission.session
        self._has_key = bool(caller.key or submission.key)
        self._key = ""  # that of its receipt
        if self._has_key:
            self._key = digest(crew, caller.user, caller.key or submission.key)
        elif submission.is_message and not caller.hops:
            self._key = digest(crew, caller.user, self._session, self._content)

    async def handle(self) -> ServedRun:
        submission, lock = self._submission, self._registry.lock
        async with AsyncExitStack() as until_ended, AsyncExitStack() as until_begun:
            self.begun.add_done_callback(lambda _: asyncio.ensure_future(until_begun.aclose()))
            if self._has_key:
                await until_begun.enter_async_context(lock(self._key))
                receipt, run = await self._first_sending()
                if receipt and run and not (submission.waits or self._caller.hops or receipt.still_answers(run)):
                    return run
            elif self._key and not self._session:
                await self._take_slot(until_ended)
            if submission.session:
                await until_ended.enter_async_context(lock(f"session {submission.session}"))
            if submission.run_id:  # or two callers could both find it free
                await until_begun.enter_async_context(lock(f"name {submission.run_id}"))
            while True:
                try:
                    return await self._start_or_repeat()
                except AlreadyRunning:  # the first sending is at work, or the run's last driver is still stopping
                    await asyncio.sleep(POLL)

    async def _take_slot(self, until_ended: AsyncExitStack) -> None:
        """Equal messages from clients who all wait for a reply are not repeats of each other.

        So each has a numbered receipt, which is locked while its client waits. One that is not locked and has had no
        reply is that of a client who left, and this request is taken for its repeat.
        """
        registry, prefix = self._registry, f"{self._key} "
        held = await registry.held_locks(prefix)
        while held and time.time() < self._arrived + LEAVING and held <= await registry.held_locks(prefix):
            await asyncio.sleep(LEAVING / 10)
        async with registry.lock(self._key):
            held, free = await registry.held_locks(prefix), []
            for key in (f"{prefix}{number}" for number in itertools.count()):
                if key in held:
                    continue
                free.append(key)
                note = await registry.note(key)
                if not note or self._arrived - (note["replied"] or note["begun"]) > RESENT_WITHIN:
                    break
                if not note["replied"]:
                    free = [key]
                    break
            self._key = free[0]
            await until_ended.enter_async_context(registry.lock(self._key))

    async def _start_or_repeat(self) -> ServedRun:
        receipt, run = await self._first_sending()
        if not (receipt and run):
            run, receipt = await self._start(await self._submission.decide())
        elif run.status == "running":
            if self._submission.waits:
                raise AlreadyRunning
        elif await self._was_withdrawn(run, receipt):
            run = replace(run, is_withdrawn=True)
        elif receipt.has_work_left(run):
            run, receipt = await self._start(RunRequest(earlier=run, answers=receipt.answers))
        has_reply = run.end and run.end.status in ("done", "paused")
        if receipt and receipt.replied is None and (has_reply or (run.is_withdrawn and not self._caller.hops)):
            await self._mark_replied(run, receipt)
        return run

    async def _was_withdrawn(self, run: ServedRun, receipt: Receipt) -> bool:
        """A repeat never undoes a cancel. That of a `Remote` does, since it comes only when its own run is resumed."""
        if run.status != "cancelled" or self._caller.hops:
            return False
        return (await self._registry.note(f"cancelled {run.run_id}") or 0) > receipt.begun

    async def _start(self, request: RunRequest) -> tuple[ServedRun, Receipt | None]:
        earlier = request.earlier
        if earlier and earlier.is_asking_again:
            return earlier, await self._leave_receipt(earlier.run_id, request)
        if earlier:
            run = ServedRun(earlier.run_id, earlier.session, earlier.inputs)
        else:
            run = ServedRun(request.run_id or os.urandom(8).hex(), request.session or self._submission.session)

        def on_begin() -> None:
            self.begun.set_result(run)
            if self._has_key and isinstance(self._registry, MemoryRegistry):
                self._registry.add_used_key(self._key)

        receipt = await self._leave_receipt(run.run_id, request)
        await self._execute(run, request, on_begin)
        return run, receipt

    async def _first_sending(self) -> tuple[Receipt | None, ServedRun | None]:
        """If this request was sent before: its receipt, and its run."""
        note = await self._registry.note(self._key) if self._key else None
        receipt = Receipt(**note) if note else None
        if receipt and (self._has_key or await self._is_resent(receipt)):
            run = await self._registry.find(receipt.run_id)
            if run and self._caller.owns(run):
                if receipt.content != self._content:
                    advice = "This Idempotency-Key came with another request before. Give each its own key."
                    raise HTTPException(422, advice)
                return receipt, run
        if isinstance(self._registry, MemoryRegistry) and self._registry.is_used_key(self._key):
            advice = "This request was done before, and its reply is no longer kept. A service with a store keeps it."
            raise HTTPException(410, advice, NO_RETRY)
        return None, None

    async def _is_resent(self, receipt: Receipt) -> bool:
        """A person may well say the same thing twice, but only once they have had the reply."""
        if not self._session:
            return receipt.replied is None and self._arrived - receipt.begun < RESENT_WITHIN
        if receipt.replied is not None:
            return receipt.replied > self._arrived
        latest = await self._registry.latest(self._session)
        return latest is not None and latest.run_id == receipt.run_id

    async def _leave_receipt(self, run_id: str, request: RunRequest) -> Receipt | None:
        """Any note on a run also tells the other replicas to take it over, should this one die."""
        if not self._key:
            if not self._caller.hops:
                await self._registry.keep_note(f"served {run_id}", run_id, None)
            return None
        receipt = Receipt(self._content, run_id, dict(request.answers), time.time())
        await self._registry.keep_note(self._key, run_id, vars(receipt))
        return receipt

    async def _mark_replied(self, run: ServedRun, receipt: Receipt) -> None:
        """With no key, the reply goes out first. If this process died between the two the other way round, a
        message that is sent again for want of a reply would be taken for a new one."""
        self.is_in_flight = False
        receipt = replace(receipt, replied=time.time())
        if not self._has_key:
            run.finish()
            if not self.begun.done():
                self.begun.set_result(run)
            await self._caller.delivery.wait()
        with suppress(StoreError):  # the reply is worth more than its receipt
            await self._registry.keep_note(self._key, run.run_id, vars(receipt))
