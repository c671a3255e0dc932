"""The runs of a served crew: admitting, starting, finding and stopping them."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException

from microcrew._stores import AlreadyRunning, Store
from microcrew._values import jsonable
from microcrew.crew import Crew
from microcrew.errors import MicrocrewError, RunError, StoreError
from microcrew.events import Event, RunStarted
from microcrew.serve.dispatch import Caller, Dispatch, RunRequest, Submission, as_answer
from microcrew.serve.jobs import CUT_SHORT, POLL, Job, MemoryLedger, StoreLedger, cancel_once

MAX_RUNS = 256  # in flight, counting those that wait for their turn in a conversation
MAX_KEPT = 500  # with no store: the paused runs kept in memory, and as many that have ended
GRACE = 3.0  # seconds that runs get to finish when the service stops

log = logging.getLogger("microcrew")


class Service:
    """Every method that takes a `Caller` shows that caller their own runs and sessions alone."""

    def __init__(self, crew: Crew) -> None:
        self._name = crew.prepare_run().crew_name  # wrong wiring is an error now, not at the first request
        self.crew, self.stopping = crew, False
        self.store = crew.store if isinstance(crew.store, Store | None) else Store(crew.store)
        self.ledger = StoreLedger(self.store, self._name) if self.store else MemoryLedger(MAX_KEPT)
        self._tasks: set[asyncio.Task[Any]] = set()
        # Takeovers and each depth of hops have a room, so that callers can't crowd out what they wait for.
        self._rooms: defaultdict[tuple[int, bool], set[Dispatch]] = defaultdict(set)

    async def converse(
        self, caller: Caller, session_id: str, message: Any, *, waits: bool = True, deltas: bool = False
    ) -> Job:
        """Start on a conversation's next message, which is an answer if its latest run waits for one."""
        arrived, inputs = time.time(), {"message": message}
        # Another service's call is no message of the user's: it waits for no turn, answers nothing and leaves no turn.
        session = None if caller.hops else caller.stored_session(session_id)

        async def decide() -> RunRequest:
            last = await self.ledger.latest(session) if session else None
            if not (last and caller.owns(last)):
                return RunRequest(inputs)
            # A "yes" that was sent before an approval was asked for was not meant for it.
            if last.end and last.questions and (last.end.time <= arrived or not last.questions[0].approval):
                return RunRequest(earlier=last, answers={last.questions[0].id: as_answer(message)})
            if last.status in CUT_SHORT and jsonable(last.inputs.get("message")) == jsonable(message):
                return RunRequest(earlier=last)
            return RunRequest(inputs)

        return await self.start(
            caller, Submission(decide, [session_id, message], session, waits, deltas, is_message=waits)
        )

    async def start(self, caller: Caller, wish: Submission) -> Job:
        """Returns once the run has started, or has ended if the request is a repeat. A refusal is raised.

        A client that waits takes the run along when it leaves, unless its Idempotency-Key says that it will be back.
        A `Remote` always takes it along, and its key continues that run.
        """
        room = self._rooms[caller.hops, wish.is_takeover]
        if sum(other.is_in_flight for other in room) >= MAX_RUNS:
            raise HTTPException(429, f"{MAX_RUNS} runs are in flight. Try again shortly.", {"Retry-After": "1"})
        dispatch = Dispatch(self.ledger, self._drive, self._name, caller, wish)
        room.add(dispatch)
        task = asyncio.create_task(dispatch.attend())
        self._tasks.add(task)
        task.add_done_callback(self._dismiss)
        task.add_done_callback(lambda _: room.discard(dispatch))
        if wish.waits and (caller.hops or not caller.key) and (request := asyncio.current_task()):
            request.add_done_callback(lambda _: cancel_once(task))
        try:
            await asyncio.wait([dispatch.begun, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if not dispatch.begun.done():
                cancel_once(task)
            raise
        if dispatch.begun.done():
            return dispatch.begun.result()
        if task.cancelled():
            raise HTTPException(503, "The run was cancelled.")
        return task.result()

    def _dismiss(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its request has raised it, or has gone

    async def _drive(self, job: Job, order: RunRequest, deltas: bool, on_begin: Callable[[], None]) -> None:
        if self.stopping:
            raise HTTPException(503, "The service is stopping. Try again shortly.", {"Retry-After": "1"})
        if job.run_id in self.ledger.live:
            raise AlreadyRunning

        task = asyncio.current_task()
        assert task

        def hear(event: Event) -> Any:
            if isinstance(event, RunStarted) and not job.events:
                job.inputs, job.task = event.inputs, task
                task.add_done_callback(lambda _: job.land())
                on_begin()
            job.add(event)
            return self.crew.on_event and self.crew.on_event(event)

        run = self.crew.prepare_run(order.inputs, run_id=job.run_id, answers=order.answers, session=job.session)
        run.resume = order.earlier.result if order.earlier and not self.store else None
        run.store, run.history, run.verbose, run.on_event = self.store, order.history, False, hear
        run.on_question = lambda _: None  # nobody is at this terminal, so the run pauses
        run.on_result = None  # the crew's `last_result` is not a served run's
        self.ledger.live[job.run_id] = job
        try:
            await run.arun(deltas)
        except RunError as error:
            log.error("The run %s failed. %s", job.run_id, error)
        finally:
            del self.ledger.live[job.run_id]
            job.result = run.result
            self.ledger.keep(job)

    async def find(self, caller: Caller, run_id: str) -> Job | None:
        """`None` if the id is free. Someone else's run is refused in the words of `known`."""
        job = await self.ledger.find(run_id)
        if job and not caller.owns(job):
            raise _no_such_run(run_id)
        return job

    async def known(self, caller: Caller, run_id: str) -> Job:
        job = await self.find(caller, run_id)
        if not job:
            raise _no_such_run(run_id)
        return job

    async def latest(self, caller: Caller, session_id: str) -> Job | None:
        """A conversation's run that is in flight, or else its last."""
        session = caller.stored_session(session_id)
        in_flight = (job for job in self.ledger.live.values() if job.session == session and job.events)
        job = next(in_flight, None) or await self.ledger.latest(session)
        return job if job and caller.owns(job) else None

    def follow(self, job: Job) -> AsyncIterator[Event]:
        """A run's events from its first to its last, wherever it runs."""
        return job.follow() if job.events else self.ledger.follow(job)

    async def cancel(self, caller: Caller, run_id: str) -> Job:
        """Stop a run, wherever it runs, or withdraw a paused one's questions. Either can be continued by its id."""
        job = await self.known(caller, run_id)
        if job.task:
            cancel_once(job.task)
            await job.finished()
        await self.ledger.cancel(job)
        return await self.known(caller, run_id)

    async def stop(self) -> None:
        """Start nothing new, and cancel what does not finish soon."""
        self.stopping = True
        for _ in range(2):
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=GRACE)
            for task in self._tasks:
                cancel_once(task)

    def close(self) -> None:
        if self.store and self.store is not self.crew.store:
            self.store.close()


def _no_such_run(run_id: str) -> HTTPException:
    return HTTPException(404, f"There is no run {run_id}. With no store, a restart or many later runs forget one.")


# Heeding the other replicas: stopping a run when one of them asks, and taking over the runs of one that has died.

SWEEP = 3.0  # seconds between looks for runs whose replica has died
MAX_TAKEOVERS = 3  # of one run, which may itself be what kills its replicas


class Watch:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._orphans: set[str] = set()  # at the last look
        self._taking: dict[str, asyncio.Task[None]] = {}

    def start(self) -> None:
        """A mounted app is never told that it has started, so each request calls this too."""
        ledger = self._service.ledger
        if isinstance(ledger, StoreLedger) and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._watch(ledger), context=contextvars.Context())

    async def _watch(self, ledger: StoreLedger) -> None:
        next_sweep = 0.0
        while not self._service.stopping:
            with suppress(StoreError):
                if ledger.live:
                    await self._stop_runs(ledger)
                if time.monotonic() > next_sweep:
                    next_sweep = time.monotonic() + SWEEP
                    await self._sweep(ledger)
            await asyncio.sleep(POLL)

    async def _stop_runs(self, ledger: StoreLedger) -> None:
        for run_id in await ledger.asked_to_stop():
            job = ledger.live.get(run_id)
            if job and job.task:
                cancel_once(job.task)

    async def _sweep(self, ledger: StoreLedger) -> None:
        """A run is taken only at the second sight of it, so that its own client can be the first to go on with it."""
        orphans = set(await ledger.orphans())
        self._taking = {run_id: task for run_id, task in self._taking.items() if not task.done()}
        for run_id in (orphans & self._orphans) - self._taking.keys():
            self._taking[run_id] = asyncio.create_task(self._take_over(ledger, run_id))
        self._orphans = orphans

    async def _take_over(self, ledger: StoreLedger, run_id: str) -> None:
        service, nobody = self._service, Caller()

        async def decide() -> RunRequest:
            job = await service.known(nobody, run_id)
            if job.status != "interrupted":
                raise HTTPException(409, "Another replica came first.")
            latest = await ledger.latest(job.session) if job.session else None
            takeovers = await ledger.note(f"takeovers {run_id}") or 0
            if takeovers >= MAX_TAKEOVERS or (latest and latest.run_id != run_id):
                await ledger.cancel(job)
                raise HTTPException(409, "It keeps dying, or its conversation has moved on.")
            await ledger.keep_note(f"takeovers {run_id}", run_id, takeovers + 1)
            return RunRequest(earlier=job)

        try:
            job = await service.known(nobody, run_id)
            await service.start(
                nobody, Submission(decide, session=job.session, waits=False, deltas=True, is_takeover=True)
            )
        except HTTPException as refusal:
            log.info("The run %s was not taken over. %s", run_id, refusal.detail)
        except MicrocrewError as error:
            log.error("The run %s could not be taken over. %s", run_id, error)
