"""Heeding the other replicas: stopping a run when one of them asks, and taking over the runs of one that has died."""

from __future__ import annotations

import asyncio
import contextvars
import time
from contextlib import suppress

from starlette.exceptions import HTTPException

from microcrew.records.errors import MicrocrewError, StoreError
from microcrew.serve.job import cancel_once
from microcrew.serve.ledger import POLL, StoreLedger
from microcrew.serve.orders import Caller, Order, Wish
from microcrew.serve.service import Service, log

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

        async def decide() -> Order:
            job = await service.known(nobody, run_id)
            if job.status != "interrupted":
                raise HTTPException(409, "Another replica came first.")
            latest = await ledger.latest(job.session) if job.session else None
            takeovers = await ledger.note(f"takeovers {run_id}") or 0
            if takeovers >= MAX_TAKEOVERS or (latest and latest.run_id != run_id):
                await ledger.cancel(job)
                raise HTTPException(409, "It keeps dying, or its conversation has moved on.")
            await ledger.keep_note(f"takeovers {run_id}", run_id, takeovers + 1)
            return Order(earlier=job)

        try:
            job = await service.known(nobody, run_id)
            await service.start(nobody, Wish(decide, session=job.session, waits=False, deltas=True, is_takeover=True))
        except HTTPException as refusal:
            log.info("The run %s was not taken over. %s", run_id, refusal.detail)
        except MicrocrewError as error:
            log.error("The run %s could not be taken over. %s", run_id, error)
