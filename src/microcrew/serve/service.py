"""The runs of a served crew: admitting, ordering, starting, finding and stopping them."""

from __future__ import annotations

import asyncio
import logging
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from starlette.exceptions import HTTPException

from microcrew.crew import Crew
from microcrew.records.events import Event, RunStarted, TextDelta
from microcrew.records.messages import Message
from microcrew.remote import hops
from microcrew.result import Result
from microcrew.runner import Inputs
from microcrew.serve.job import Job
from microcrew.stores import Store

MAX_RUNS = 256  # in flight, counting those that wait for their turn in a conversation
MAX_KEPT = 500  # with no store: the paused runs kept in memory, and as many that have ended
GRACE = 3.0  # seconds that runs get to finish when the service stops


@dataclass(frozen=True)
class Order:
    """What to run. A `run_id` that the service knows is continued."""

    inputs: Inputs = None
    run_id: str | None = None
    answers: Mapping[str, Any] | None = None
    turns: tuple[Message, ...] | None = None


class Service:
    def __init__(self, crew: Crew) -> None:
        crew.topological_sort()  # wrong wiring is an error now, not at the first request
        self.crew, self.stopping = crew, False
        self.store = crew.store if isinstance(crew.store, Store | None) else Store(crew.store)
        self._live: dict[str, Job] = {}
        self._paused: dict[str, Job] = {}  # apart, so that a rush of other runs drops no question
        self._ended: dict[str, Job] = {}
        self._latest: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._admitted: Counter[int] = Counter()  # by hops, so that callers can't use up their callbacks' room

    async def converse(self, session: str | None, message: str) -> Job:
        """Take a conversation's next message, which is an answer if its latest run waits for one."""
        arrived = time.time()

        def order() -> Order:
            last = self._latest_of(session) if session else None
            # A "yes" that was sent before an approval was asked for was not meant for it.
            if last and last.questions and (last.events[-1].time <= arrived or not last.questions[0].approval):
                return Order(run_id=last.run_id, answers={last.questions[0].id: message})
            match last and last.status in ("cancelled", "interrupted") and last.events:
                case [RunStarted(inputs=inputs, run_id=run_id), *_] if inputs == {"message": message}:
                    return Order(run_id=run_id)  # sent again, so what was done is not done twice
            return Order(message)

        job = await self.start(session, order)
        await job.finished()
        return job

    async def start(
        self, session: str | None, order: Callable[[], Order], *, deltas: bool = False, tied: bool = True
    ) -> Job:
        """Wait for the session's turn, then start what `order()` says. What keeps a run from starting is raised."""
        depth = hops.get()
        if self._admitted[depth] >= MAX_RUNS:
            raise HTTPException(429, f"{MAX_RUNS} runs are in flight. Try again shortly.", {"Retry-After": "1"})
        with ExitStack() as held:
            self._admitted[depth] += 1
            held.callback(self._admitted.subtract, [depth])
            if session:
                turn = self._turns.setdefault(session, asyncio.Lock())
                await turn.acquire()
                held.callback(turn.release)
            job, task = self._launch(session, order(), deltas)
            release = held.pop_all().close
            task.add_done_callback(lambda _: release())
        if tied:
            job.tie_to_request()
        await job.changed.wait()
        if not job.events:
            raise HTTPException(503, "The run was cancelled.") if task.cancelled() else task.exception() or RuntimeError
        return job

    def _launch(self, session: str | None, order: Order, deltas: bool) -> tuple[Job, asyncio.Task[Result]]:
        if self.stopping:
            raise HTTPException(503, "The service is stopping. Try again shortly.", {"Retry-After": "1"})
        earlier = self.find(order.run_id) if order.run_id else None
        if earlier and (earlier.task or earlier.status == "running"):
            raise HTTPException(409, f"The run {earlier.run_id} is still running. Wait for it, or cancel it.")
        job = Job(order.run_id or os.urandom(8).hex(), session)

        def hear(event: Event) -> Any:
            job.events.append(event)
            job.wake()
            return self.crew.on_event and self.crew.on_event(event)

        resume = earlier.result if earlier else None
        run = self.crew.prepare_run(
            order.inputs, run_id=job.run_id, resume=resume, answers=order.answers, session=session
        )
        run.store, run.turns, run.verbose, run.on_event = self.store, order.turns, False, hear
        run.on_question = lambda _: None  # nobody is at this terminal, so the run pauses
        run.on_result = lambda result, _: setattr(job, "result", result)
        job.task = task = asyncio.create_task(run.arun(deltas))
        task.add_done_callback(lambda _: self._land(job, task))
        self._live[job.run_id] = job
        return job, task

    def _land(self, job: Job, task: asyncio.Task[Result]) -> None:
        del self._live[job.run_id]
        job.task, job.unfinished = None, "interrupted"
        job.wake()
        if not task.cancelled() and task.exception() and job.events:
            logging.getLogger("microcrew").error("The run %s failed. %s", job.run_id, task.exception())
        if job.result and not self.store:
            self._keep(replace(job, events=[event for event in job.events if not isinstance(event, TextDelta)]))

    def _keep(self, job: Job) -> None:
        for kept in (self._paused, self._ended):
            kept.pop(job.run_id, None)
        kept = self._paused if job.questions else self._ended
        kept[job.run_id] = job
        if len(kept) > MAX_KEPT:
            del kept[next(iter(kept))]
        if job.session:
            self._latest[job.session] = job

    def find(self, run_id: str) -> Job | None:
        if not self.store or run_id in self._live:
            return self._live.get(run_id) or self._paused.get(run_id) or self._ended.get(run_id)
        for run in self.store.runs(run_id=run_id):
            if run.crew != self.crew.name:
                raise HTTPException(404, f"The run {run_id} is another crew's.")
            return Job(run_id, run.session, self.store.events(run_id), run.status)
        return None

    def _latest_of(self, session: str) -> Job | None:
        if not self.store:
            return self._latest.get(session)
        run = next((run for run in self.store.runs(session) if run.crew == self.crew.name), None)
        return self.find(run.run_id) if run and run.status != "done" else None

    async def cancel(self, job: Job) -> Job:
        """Stop a run in flight, or withdraw a paused one's questions. Either can be continued by its id."""
        if job.status == "running" and not job.task:
            raise HTTPException(409, f"Another process drives the run {job.run_id}. Cancel it there.")
        job.cancel()
        await job.finished()
        if job.end and job.questions:
            job.events.append(end := replace(job.end, status="cancelled", questions=(), time=time.time()))
            if self.store:
                with closing(self.store.claim(job.run_id)) as stored:
                    stored.end(end)
            else:
                self._keep(job)
        return job

    async def stop(self) -> None:
        """Start nothing new, and cancel what does not finish soon."""
        self.stopping = True
        for _ in range(2):
            if tasks := [job.task for job in self._live.values() if job.task]:
                await asyncio.wait(tasks, timeout=GRACE)
            for job in self._live.values():
                job.cancel()
