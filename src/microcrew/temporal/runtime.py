"""The runtime inside a workflow: a call is an activity, a question a signal, and a large map child workflows."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from temporalio import workflow

from microcrew.engine.flow import run_items
from microcrew.engine.scheduler import Outputs, side_by_side
from microcrew.engine.scope import Scope, Stopped
from microcrew.engine.slots import Slot
from microcrew.models.client import Models
from microcrew.records.calls import Call, Question
from microcrew.records.errors import NodeError
from microcrew.records.events import KINDS
from microcrew.runtime.journal import Journal, Recorded
from microcrew.runtime.outcomes import load_outcome
from microcrew.runtime.runtime import Runtime, _Tally
from microcrew.temporal.definition import Definition
from microcrew.temporal.post import Post
from microcrew.temporal.wire import Job, Outcome, Start

CHUNK = 100  # items of a map in one child workflow
MAX_INLINE = 500  # items of smaller maps that one workflow runs itself
MAX_CHILDREN = 1_000


class Notes:
    """The journal's keeper. The history holds what activities gave; this adds answers, refusals and retractions."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}
        self.executed: set[str] = set()

    def record(self, key: str, outcome: str) -> None:
        if key not in self.executed:
            workflow.upsert_memo({"note": {key: outcome}})

    def erase(self, key: str) -> None:
        workflow.upsert_memo({"note": {key: None}})


class WorkflowRuntime(Runtime):
    def __init__(self, post: Post, definition: Definition, models: Models, start: Start, job: Job) -> None:
        self.notes = Notes()
        super().__init__(start.run_id, Journal(Recorded(), self.notes, job.rerun), job.budget, job.answers)
        self.post, self.definition, self.models, self.began, self.job = post, definition, models, start, job
        self.values = definition.values
        self.requests, self.tokens = job.spent
        self.listeners = [post.log.add]
        self._inline = self._chunks = 0
        self._gathering = asyncio.Lock()

    def now(self) -> float:
        return workflow.time()

    def model_of(self, llm: Any) -> tuple[str, str]:
        first = self.models.chain(llm)[0]
        return first.name, first.identity

    async def recall(self, key: str, call: Call, by: Any) -> Any:
        """By an activity, so that a replay does not depend on keys, which differ between versions of Python."""
        if self.began.earlier:
            found = await self.post.activity("recall", Outcome, call.path, self.run_id, self.began.earlier, key)
            if found.text is not None:
                self.notes.outcomes[key] = found.text
        return await super().recall(key, call, by)

    async def execute(self, call: Call, by: Any, key: str) -> Any:
        request = self.post.shelve(self.values.dumps(call))
        try:
            outcome = await self.post.activity("perform", Outcome, call.path, self.began.fingerprint, key, request)
        finally:
            self.post.shelf.pop(request.number, None)
        for kind, fields in self.values.loads(outcome.events):
            self.emit(KINDS[kind], call.path, *fields)
        if outcome.text is None:
            raise self.values.loads(outcome.error)
        self.notes.executed.add(key)
        return load_outcome(call, by, outcome.text)

    async def ask(self, question: Question) -> Any:
        return self.values.loads(await self.post.ask(question))

    # A large map, in the parent.

    async def spread(self, scope: Scope, items: Sequence[Any]) -> list[Any]:
        """Each child workflow holds as many of the run's slots as it may use, so `max_concurrency` holds for all.

        Under a budget it holds every slot. Nothing else can spend meanwhile, and so its own count is the run's.
        """
        if len(items) <= CHUNK and self._inline + len(items) <= MAX_INLINE:
            self._inline += len(items)
            return await run_items(scope, items)
        limit = self.job.max_concurrency
        counted = self.budget.requests is not None or self.budget.tokens is not None
        share = limit if counted else max(min(limit, CHUNK) // 4, 1)
        abreast = limit // share
        waves = -(-len(items) // (abreast * CHUNK))
        length = max(-(-len(items) // (abreast * waves or 1)), min(share, CHUNK))
        firsts = range(0, len(items), length)
        self._chunks += len(firsts)
        if self._chunks > MAX_CHILDREN:
            raise NodeError(
                f"on Temporal a run's maps hold at most about {MAX_CHILDREN * CHUNK:,} items, in {MAX_CHILDREN:,} "
                "child workflows. Split the items over several runs."
            )
        chunks = await side_by_side(self._chunk(scope, items[first : first + length], first, share) for first in firsts)
        return [end for chunk in chunks for end in chunk]

    async def _chunk(self, scope: Scope, items: Sequence[Any], first: int, share: int) -> list[Any]:
        slots = [Slot(scope.slot.slots, scope.slot.priority) for _ in range(share)]
        try:
            async with self._gathering:  # two chunks with half of their slots each would wait for ever
                for slot in slots:
                    await slot.take()
            if self.halted:
                return [Stopped([((), self.halted)])] * len(items)
            job = replace(self.job, setting=replace(scope.setting, received={}), max_concurrency=share)
            job = replace(job, budget=replace(self.budget, seconds=None), spent=(self.requests, self.tokens))
            return await self._in_child(replace(job, path=scope.path, items=tuple(items), first=first))
        except NodeError as error:
            return [Stopped([((*scope.path, first), error)])] * len(items)
        finally:
            for slot in slots:
                slot.give()

    async def _in_child(self, job: Job) -> list[Any]:
        start = replace(self.began, job=self.post.shelve(self.values.dumps(job)), parts={})
        report = await self.post.child(start, lambda spent: self._count(job, *self.values.loads(spent)))
        ends, halted = self.values.loads(report)
        self.halted = self.halted or halted
        for end in ends:
            if halted and isinstance(end, Stopped):  # one error again, as it was, so that it is reported once
                end.failures = [(path, self.halted if str(e) == str(halted) else e) for path, e in end.failures]
        return list(ends)

    def _count(self, job: Job, tally: _Tally, requests: int, tokens: int, questions: list[Question]) -> None:
        if tally.reused is not None:
            self.tally(job.path, tally.usage, tally.reused)
        self.requests += requests - job.spent[0]
        self.tokens += tokens - job.spent[1]
        self.questions += questions

    # The same, in the child.

    async def conduct_items(self) -> tuple[str, str]:
        """What the items cost, for `_count`, and what they gave."""
        job = self.job
        self._tallies[()] = tally = _Tally(self.now())
        scope = Scope.root(self, self.definition.plan.find(job.path), job.setting, job.max_concurrency, job.path)

        async def work() -> Outputs:
            return Outputs(await run_items(scope, job.items, job.first), [])

        status, ends, _ = await self._see_out(asyncio.create_task(work()))
        if status == "cancelled":
            ends = [Stopped([((), NodeError("A child workflow was cancelled."))])] * len(job.items)
        spent = (tally, self.requests, self.tokens, self.questions)
        return self.values.dumps(spent), self.values.dumps((ends, self.halted))
