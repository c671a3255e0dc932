"""The workflow: one attempt at a run, or a chunk of a large map."""

from __future__ import annotations

import asyncio
import math
from contextlib import AsyncExitStack, suppress
from dataclasses import astuple, replace
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import FailureError

from microcrew import _sync
from microcrew._core.budget import Cost, Spent
from microcrew._core.calls import MISSING, AskModel, Call, RunTool
from microcrew._core.context import KEY_FORMAT, NodeTotals, RunContext, RunOptions
from microcrew._core.journal import Journal, Key
from microcrew._core.scheduler import MapItems, Scope, Slot, Stopped, gather_all, run_item, run_items
from microcrew._messages import ZERO_USAGE, Question, Usage, address
from microcrew._models.client import ModelClient
from microcrew._schemas import OutputType
from microcrew._stores.migrations import OlderRun
from microcrew.errors import ConfigError, MicrocrewError, NodeError, RunError
from microcrew.events import KINDS
from microcrew.temporal.definition import Definition
from microcrew.temporal.mailbox import Mailbox
from microcrew.temporal.payloads import FORMAT, WORKFLOW, Assignment, Outcome, Start

LINGER = 30  # seconds that a finished run waits for its caller, since reading a closed workflow replays all of it

# By task queue: the worker's name, its crew and its models. Temporal makes the workflow object, with no arguments.
SERVED: dict[str, tuple[str, Definition, ModelClient]] = {}


@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[MicrocrewError])
class CrewWorkflow:
    @workflow.run
    async def run(self, start: Start) -> str:
        worker, definition, client = SERVED[workflow.info().task_queue]
        if start.rows:
            definition = definition.over_rows(start.rows)
        if not _fits(start, definition):
            # A run that is under way is left for a worker that matches: any other error only fails this turn.
            error = RuntimeError if workflow.unsafe.is_replaying() else ConfigError
            raise error(definition.mismatch(f"The worker {worker}", start.parts))
        mailbox = Mailbox(definition.values)
        job = definition.values.loads(await mailbox.receive(start.job))
        if job.budget.dollars is not None and not workflow.unsafe.is_replaying():
            client.check((plan.llm for plan in definition.plans if plan.node.uses_model), priced=True)
        context = WorkflowContext(mailbox, definition, client, start, job)
        if parent := workflow.info().parent:
            spent, report = await context.run_items()
            mailbox.log.add(("end",))
            handle = workflow.get_external_workflow_handle(parent.workflow_id, run_id=parent.run_id)
            await handle.signal("mail", args=[workflow.info().workflow_id, [spent, mailbox.shelve(report)]])
            await mailbox.released.wait()
            await _release_children(mailbox)
            return "done"
        return await _run_whole(context, mailbox)


def _fits(start: Start, definition: Definition) -> bool:
    if start.format == 1:  # a child has no parts, and its parent has compared them
        return not definition.differences(start.parts)
    same = start.format <= FORMAT and start.fingerprint == definition.fingerprint
    return same and not definition.differences(start.parts)


async def _run_whole(context: WorkflowContext, mailbox: Mailbox) -> str:
    end, cause = await context.run()
    by_node, plans = context.job.environment.received, context.definition.plans
    received = {number: by_node[plan.node] for number, plan in enumerate(plans) if plan.node in by_node}
    mailbox.log.add(("end", end, cause, received))
    workflow.upsert_memo({"status": end.status})
    if end.status == "paused":
        await asyncio.Event().wait()  # open, so never deleted, until the attempt that has the answers replaces it
    with suppress(TimeoutError):
        await asyncio.wait_for(mailbox.released.wait(), LINGER)
    await _release_children(mailbox)
    if end.status == "cancelled":
        raise asyncio.CancelledError
    if end.status == "failed":
        raise RunError(end.error)
    return end.status


async def _release_children(mailbox: Mailbox) -> None:
    async def release(child: workflow.ChildWorkflowHandle[object, object]) -> None:
        with suppress(FailureError):  # it has ended already
            await child.signal("release")
            await child

    await asyncio.gather(*map(release, mailbox.children))


# The runtime inside a workflow: a call is an activity, a question a signal, and a large map child workflows.

T = TypeVar("T")

CHUNK = 100  # items of a map in one child workflow
MAX_INLINE = 500  # items of smaller maps that one workflow runs itself
MAX_CHILDREN = 1_000


class Notes:
    """The journal's store. The history holds what activities gave, and this adds answers, refusals and notes."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}
        self.executed: set[str] = set()

    def record(self, key: str, outcome: str | None) -> None:
        if outcome is None or key not in self.executed:
            workflow.upsert_memo({"note": {key: outcome}})

    async def flush(self) -> None:
        """A note is part of the workflow's turn."""


class WorkflowContext(RunContext):
    is_local = False

    def __init__(
        self, mailbox: Mailbox, definition: Definition, client: ModelClient, start: Start, job: Assignment
    ) -> None:
        self.mailbox, self.definition, self.values, self.began, self.job = (
            mailbox,
            definition,
            definition.values,
            start,
            job,
        )
        self.notes = Notes()
        options = RunOptions(
            plan=definition.plan,
            run_id=start.run_id,
            max_concurrency=job.max_concurrency,
            budget=job.budget,
            answers=job.answers,
            start=job.run_inputs(),
            group=job.environment,
            emit=mailbox.log.add,
        )
        older = OlderRun(job.key_format, {}) if job.key_format < KEY_FORMAT else None
        super().__init__(options, Journal(None, self.notes, job.reruns, older), client)
        self.spending.spent = Spent(*job.spent)
        self.journal.functions = definition.functions
        self._notes: dict[str, Any] = {}  # Those of this execution. A history in format 1 or 2 has no place for them.
        self._inline = self._chunks = 0
        self._gathering = asyncio.Lock()

    def now(self) -> float:
        return workflow.time()

    async def recall(self, call: Call[Any], key: Key) -> Any:
        """By an activity, so that a replay does not depend on keys, which may differ between workers."""
        if self.began.earlier:
            names = (key.name, " ".join(key.old_names))
            found = await self.mailbox.activity(
                "recall", Outcome, call.path, self.options.run_id, self.began.earlier, *names
            )
            if (text := await self.mailbox.text_of(found)) is not None:
                self.notes.outcomes[key.name] = text
        if any(name in self.job.rerun for name in address(call.path)):
            self.journal.forget(key)
            return MISSING
        return self.journal.replay(key, call)

    async def read_note(self, name: str) -> Any:
        if name in self._notes or self.began.format < 3:
            return self._notes.get(name)
        return await super().read_note(name)

    def write_note(self, name: str, note: Any) -> None:
        self._notes[name] = note
        if self.began.format >= 3:
            super().write_note(name, note)

    def pin_constants(self) -> None:
        """The worker has read the code, and no call can change what it read."""

    def max_cost(self, call: AskModel) -> Cost:
        return super().max_cost(call) if self.began.format >= 3 else Cost()

    async def dispatch(self, call: Call[T], key: Key) -> T:
        current = None if isinstance(call, AskModel) else _sync.current_call.get()
        depth = 3 if self.began.rows else 0  # The map, the row and the crew come before the path that a worker knows.
        sent = (call.bound_to(None), current and current.id, self.spending.left(), depth)
        request = self.mailbox.shelve(self.values.dumps(sent))
        once = type(call) is RunTool and (call.approve or call.was_approved)
        try:
            fields = (self.definition.fingerprint, key.name, request)
            outcome = await self.mailbox.activity("perform", Outcome, call.path, *fields, once=once)
        finally:
            self.mailbox.shelf.pop(request.number, None)
        for kind, fields in self.values.loads(outcome.events):
            self.emit(KINDS[kind], call.path, *fields)
        if current and outcome.spent:
            current.usages, spent = self.values.loads(outcome.spent)
            self.spending.add(*spent)
        text = await self.mailbox.text_of(outcome)
        if text is None:
            raise self.values.loads(outcome.error)
        self.notes.executed.add(key.name)
        return call.load(text)

    async def read_as(self, output: OutputType, text: str) -> Any:
        return output.read(text)

    async def ask(self, question: Question) -> Any:
        return self.values.loads(await self.mailbox.ask(question))

    # A large map, in the parent.

    async def run_map(self, scope: Scope, batch: MapItems) -> list[Any]:
        """Each child workflow holds as many of the run's slots as it may use, so `max_concurrency` holds for all.

        Under a budget it holds every slot. Nothing else can spend meanwhile, and so its own count is the run's.
        """
        count = len(batch.items)
        if count <= CHUNK and self._inline + count <= MAX_INLINE:
            self._inline += count
            return await self._run_here(scope, batch)
        limit, budget = self.job.max_concurrency, self.job.budget
        counted = (budget.requests, budget.tokens, budget.dollars) != (None, None, None)
        share = limit if counted else max(min(limit, CHUNK) // 4, 1)
        abreast = limit // share
        waves = math.ceil(count / (abreast * CHUNK))
        length = max(math.ceil(count / (abreast * waves or 1)), min(share, CHUNK))
        firsts = range(0, count, length)
        self._chunks += len(firsts)
        if self._chunks > MAX_CHILDREN:
            raise NodeError(
                f"on Temporal a run's maps hold at most about {MAX_CHILDREN * CHUNK:,} items, in {MAX_CHILDREN:,} "
                "child workflows. Split the items over several runs."
            )
        failed: list[Stopped] = []
        parts = [slice(first, first + length) for first in firsts]
        chunks = await gather_all(self._chunk(scope, batch, part, share, failed) for part in parts)
        return [end for chunk in chunks for end in chunk]

    async def _run_here(self, scope: Scope, batch: MapItems) -> list[Any]:
        if self.began.format == 1:  # whose histories have all items start at once
            return await gather_all(run_item(scope, batch, index) for index in range(len(batch.items)))
        return await run_items(scope, batch)

    async def _chunk(self, scope: Scope, whole: MapItems, part: slice, share: int, failed: list[Stopped]) -> list[Any]:
        items = tuple(whole.items[part])
        async with AsyncExitStack() as slots:
            async with self._gathering:  # two chunks with half of their slots each would wait for ever
                for _ in range(share):
                    await slots.enter_async_context(Slot(scope.slot.slots, scope.slot.priority))
            if self.halted:
                return [Stopped([((), self.halted)])] * len(items)
            if self.began.format > 1 and whole.is_hopeless(failed):
                return [Stopped()] * len(items)
            may_fail = None if whole.may_fail is None else whole.may_fail - len(failed)
            try:
                ends = await self._in_child(
                    scope, MapItems(items, whole.keys[part], part.start, may_fail, whole.contents[part]), share
                )
            except NodeError as error:
                ends = [Stopped([((*scope.path, part.start), error)])] * len(items)
            failed += [end for end in ends if isinstance(end, Stopped) and end.failures]
            return ends

    async def _in_child(self, scope: Scope, batch: MapItems, share: int) -> list[Any]:
        job = replace(
            self.job,
            environment=replace(scope.group, received={}),
            max_concurrency=share,
            budget=replace(self.job.budget, seconds=None),
            path=scope.path,
            key_path=scope.key_path,
            batch=batch,
            spent=astuple(self.spending.spent)[:3],
        )
        start = replace(self.began, job=self.mailbox.shelve(self.values.dumps(job)), parts={})
        report = await self.mailbox.child(start, lambda spent: self._count_child(job, *self.values.loads(spent)))
        ends, halted = self.values.loads(report)
        self.halted = self.halted or halted
        for end in ends:
            if halted and isinstance(end, Stopped):  # one error again, as it was, so that it is reported once
                end.failures = [(path, self.halted if str(e) == str(halted) else e) for path, e in end.failures]
        return list(ends)

    def _count_child(
        self,
        job: Assignment,
        totals: NodeTotals,
        requests: int,
        tokens: int,
        questions: Any,
        dollars: float = 0.0,
        saved: Usage = ZERO_USAGE,
    ) -> None:
        if totals.reused is not None:
            self.count(job.path, totals.usage, totals.reused)
        self.spending.add(requests - job.spent[0], tokens - job.spent[1], dollars - job.spent[2])
        self.saved += saved
        self.questions |= dict.fromkeys(questions, job.path) if isinstance(questions, list) else questions  # format 1

    # The same, in the child.

    async def run_items(self) -> tuple[str, str]:
        """What the items cost, for `_count_child`, and what they gave."""
        job = self.job
        assert job.batch
        scope = Scope.root(self, self.definition.plan.find(job.path), job.environment, job.max_concurrency)
        scope.path, scope.key_path = job.path, job.key_path
        status, ends, _ = await self.wait_for_end(self._run_here(scope, job.batch))
        if status == "cancelled":
            ends = [Stopped([((), NodeError("A child workflow was cancelled."))])] * len(job.batch.items)
        spent = self.spending.spent
        cost = (self.totals[()], spent.requests, spent.tokens, self.questions, spent.dollars, self.saved)
        return self.values.dumps(cost), self.values.dumps((ends, self.halted))
