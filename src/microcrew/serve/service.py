"""The runs of a served crew: admitting, starting, finding and stopping them."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
import re
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from microcrew import _sync
from microcrew._core.prompts import input_of
from microcrew._messages import approves, changes_in
from microcrew._models.client import refuse_batches
from microcrew._run import conversing
from microcrew._stores import AlreadyRunning, Store
from microcrew._values import jsonable
from microcrew.crew import Crew
from microcrew.errors import MicrocrewError, RunError, StoreError
from microcrew.events import Event, RunStarted
from microcrew.nodes import Map, Step
from microcrew.serve.dispatch import Caller, Dispatch, RunRequest, Submission, as_answer, digest
from microcrew.serve.registry import CUT_SHORT, POLL, MemoryRegistry, ServedRun, StoreRegistry, cancel_once
from microcrew.toolkits.database import current_user

MAX_RUNS = 256  # in flight, counting those that wait for their turn in a conversation
MAX_KEPT = 500  # with no store: the paused runs kept in memory, and as many that have ended
MAX_TAKEOVERS = 3  # of one run, which may itself be what kills its replicas
GRACE = 3.0  # seconds that runs get to finish when the service stops. A tool that is at work gets twice that.

Hook = Callable[[Request], Any]  # `identify` or `deps`

log = logging.getLogger("microcrew")
_NAMED_ANSWER = re.compile(r"\s*(\w+) ([0-9a-f]{12})\W*")  # such as "yes 3f9a1c07b2d4"


async def call_hook(name: str, hook: Hook, request: Request) -> Any:
    try:
        return await _sync.call(hook, request)
    except HTTPException as error:
        raise HTTPException(error.status_code, str(error.detail), error.headers) from None
    except Exception:
        log.exception("%s failed.", name)  # its message may hold a credential, so the caller does not get it
        raise HTTPException(500, f"The service's {name} function failed. Its log says why.") from None


class Service:
    """Every method that takes a `Caller` shows that caller their own runs and sessions alone."""

    def __init__(self, crew: Crew, identifies: bool, deps: Hook | None, inputs: Collection[str]) -> None:
        self._name = crew.prepare_run().crew_name  # wrong wiring is an error now, not at the first request
        self.crew, self.deps, self.stopping = crew, deps, False
        self._identifies, self._listed_inputs = identifies, inputs
        refuse_batches((plan.llm for plan in crew.prepare_run().plan.with_tools()), "in the service")
        self.store = crew.store if isinstance(crew.store, Store | None) else Store(crew.store)
        self.registry = StoreRegistry(self.store, self._name, not deps) if self.store else MemoryRegistry(MAX_KEPT)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._suspended = self.store.suspended if self.store else set()
        # Takeovers and each depth of hops have their own limit, so that callers can't crowd out what they wait for.
        self._in_flight: defaultdict[tuple[int, bool], set[Dispatch]] = defaultdict(set)

    # What a request may set.

    def inputs(self) -> tuple[dict[str, str], set[str]]:
        """The inputs that a request may set, each as `text`, `list` or `optional`; and those that it may not."""
        plan = self.crew.prepare_run().plan
        allowed = dict.fromkeys(self._listed_inputs, "optional")
        of_tools: dict[str, str] = {}
        for node in (member.node for member in plan.with_tools()):
            allowed |= dict.fromkeys(map(input_of, node.placeholders()), "text")
            if isinstance(node, Map) and isinstance(node.over, str):
                allowed[node.over] = "list"
            elif isinstance(node, Step):
                allowed = dict.fromkeys(node._keywords, "optional") | allowed
            for tool in node.toolset().values():
                of_tools |= dict.fromkeys(tool.run_inputs, "optional")
        if not self._identifies:
            return of_tools | allowed, set()
        allowed.pop("user", None)
        return allowed, of_tools.keys() - {*allowed, "message", "item"}

    def _check_is_allowed(self, request: RunRequest) -> None:
        """An edit can change a call's `Input`s, so it is held to the same rule. The input `user` is overwritten."""
        names = set(request.inputs or ()) - {"message", "user"}
        names.update(name for answer in request.answers.values() for name in changes_in(answer) or ())
        if names and (refused := names & self.inputs()[1]):
            advice = "Leave it out. The service can give it with deps=, or allow it with inputs=."
            raise HTTPException(422, f"Tools trust {min(refused)!r}, so a request can't set it. {advice}")

    async def deps_of(self, caller: Caller) -> Mapping[str, Any]:
        deps = await call_hook("deps", self.deps, caller.request) if self.deps and caller.request else None
        if not isinstance(deps, Mapping | None):
            raise HTTPException(500, "deps must return a dict, or None.")
        return deps or {}

    # Conversations.

    async def converse(self, caller: Caller, session_id: str | None, message: Any) -> ServedRun:
        """Start on a conversation's next message, which is an answer if its latest run waits for one."""
        arrived, inputs = time.time(), {"message": message}
        name = session_id or (digest(caller.key) if caller.key else uuid.uuid4().hex)
        # Another service's call is no message of the user's: it waits for no turn, answers nothing and leaves no turn.
        session = None if caller.hops else caller.stored_session(name)

        async def decide() -> RunRequest:
            last = await self.registry.latest(session) if session else None
            if not (last and caller.owns(last)):
                return RunRequest(inputs)
            # A "yes" that was sent before an approval was asked for was not meant for it.
            if last.end and last.questions and (last.end.time <= arrived or not last.questions[0].approval):
                return await self.answer(last, as_answer(message))
            if last.status in CUT_SHORT and jsonable(last.inputs.get("message")) == jsonable(message):
                return RunRequest(earlier=last)
            return RunRequest(inputs)

        content = [name if caller.key else session_id, message]
        submission = Submission(decide, content, session, is_message=True, has_new_session=not session_id)
        return await self.start(caller, submission)

    async def answer(self, run: ServedRun, answer: Any) -> RunRequest:
        """Take a message as the answer to a run's first question, unless it may have been meant for an earlier one.

        Nobody knows whether the client has seen the reply to its last message. So after a yes, the next approval
        takes only a yes that names it.
        """
        question, named, key = run.questions[0], None, f"answer {run.run_id}"
        if changes_in(answer) is not None:
            named = answer["question"]
        elif (found := _NAMED_ANSWER.fullmatch(answer)) and (approves(found[1]) or found[1].lower() == "no"):
            answer, named = found.groups()
        last_question, last_message = await self.registry.note(key) or (None, run.inputs.get("message"))
        is_repeat = last_question != question.id and (
            approves(last_message) if approves(answer) else answer == last_message and not last_question
        )
        if named != question.id and (named or (question.approval and is_repeat)):
            return RunRequest(earlier=replace(run, is_asking_again=True))
        await self.registry.keep_note(key, run.run_id, [question.id, approves(answer) or not isinstance(answer, str)])
        return RunRequest(earlier=run, answers={question.id: answer})

    # A history that a caller keeps holds only words. So its runs share a session, which has the tool calls and the
    # summaries too. A `mark` stands for the conversation as it is after one of its turns, and is good for one use.

    async def after_history(self, caller: Caller, mark: str, request: RunRequest) -> RunRequest:
        """The request in the session that has reached this mark, or else in a new one that starts from its history."""
        key, store = digest(self._name, caller.user, "mark", mark), self._turn_store()

        def has_turn(session: str) -> bool:
            turn = next(store.latest_turns(self._name, session), None)
            if turn and request.history:  # The user may have been told something else than this crew's output.
                store.add_turn(self._name, session, replace(turn, answer=str(request.history[-1]["content"])))
            return bool(turn)

        if request.history:
            async with self.registry.lock(key):
                run_id, session = await self.registry.note(key) or ("", None)
                if session and await asyncio.to_thread(has_turn, session):
                    await self.registry.keep_note(key, run_id, [run_id, ""])
                    return replace(request, history=None, session=session)
        return replace(request, session=f"history {uuid.uuid4().hex}")

    async def set_mark(self, caller: Caller, mark: str, run: ServedRun) -> None:
        """If two conversations reach the same mark, nobody can tell them apart, so neither goes on in its session."""
        if not (run.result and run.session and run.status == "done"):
            return
        key, store, start = digest(self._name, caller.user, "mark", mark), self._turn_store(), run.result._start

        def keep_history(session: str) -> None:
            earlier = {name: start.turns for name, _ in conversing(self.crew.prepare_run().plan)}
            for turn in store.turns(self._name, session)[:1]:
                store.add_turn(self._name, session, replace(turn, compacted=earlier | turn.compacted))

        with suppress(StoreError):  # the reply is worth more than its mark
            if start.turns and not start.last_turn:
                await asyncio.to_thread(keep_history, run.session)
            async with self.registry.lock(key):
                run_id, session = await self.registry.note(key) or (None, "")  # It is "" once the mark is used.
                if run_id != run.run_id:
                    await self.registry.keep_note(key, run.run_id, [run.run_id, run.session if session == "" else None])

    def _turn_store(self) -> Store:
        return self.store or self.crew.prepare_run().sessions.store

    # Runs.

    async def start(self, caller: Caller, submission: Submission) -> ServedRun:
        """Returns once the run has started, or has ended if the request is a repeat. A refusal is raised.

        A client that waits takes the run along when it leaves, unless its Idempotency-Key says that it will be back.
        A `Remote` always takes it along, and its key continues that run.
        """
        in_flight = self._in_flight[caller.hops, submission.is_takeover]
        if sum(other.is_in_flight for other in in_flight) >= MAX_RUNS:
            raise HTTPException(429, f"{MAX_RUNS} runs are in flight. Try again shortly.", {"Retry-After": "1"})
        execute = functools.partial(self._execute, caller, submission.deltas)
        dispatch = Dispatch(self.registry, execute, self._name, caller, submission)
        in_flight.add(dispatch)
        task = asyncio.create_task(dispatch.handle())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        task.add_done_callback(lambda _: in_flight.discard(dispatch))
        if submission.waits and (caller.hops or not caller.key) and (request := asyncio.current_task()):
            request.add_done_callback(lambda _: cancel_once(task))
            request.add_done_callback(lambda _: caller.delivery.sent.set())  # A run that was withdrawn lives on.
        try:
            await asyncio.wait([dispatch.begun, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if not dispatch.begun.done():
                cancel_once(task)
            raise
        if dispatch.begun.done():
            return dispatch.begun.result()
        if task.cancelled():
            raise HTTPException(503, "The service is stopping. Try again shortly.")
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its request has raised it, or has gone

    async def _execute(
        self, caller: Caller, deltas: bool, run: ServedRun, request: RunRequest, on_begin: Callable[[], None]
    ) -> None:
        self._check_is_allowed(request)
        deps, inputs = await self.deps_of(caller), request.inputs
        if caller.user is not None and not (request.earlier and inputs is None):
            inputs = {**(inputs or {}), "user": caller.user}
        if self.stopping:
            raise HTTPException(503, "The service is stopping. Try again shortly.", {"Retry-After": "1"})
        if run.run_id in self.registry.live:
            raise AlreadyRunning

        task = asyncio.current_task()
        assert task

        def on_event(event: Event) -> Any:
            if isinstance(event, RunStarted) and not run.events:
                run.inputs, run.task = event.inputs, task
                task.add_done_callback(lambda _: run.finish())
                on_begin()
            run.add(event)
            return self.crew.on_event and self.crew.on_event(event)

        own = self.crew.prepare_run(inputs, run_id=run.run_id, answers=request.answers, session=run.session, deps=deps)
        own.resume = request.earlier.result if request.earlier and not self.store else None
        own.store, own.history, own.verbose, own.on_event = self.store, request.history, False, on_event
        own.on_question = lambda _: None  # nobody is at this terminal, so the run pauses
        own.on_result = None  # the crew's `last_result` is not a served run's
        current_user.set((inputs or run.inputs).get("user") if self._identifies else None)
        self.registry.live[run.run_id] = run
        try:
            await own.arun(deltas)
        except RunError as error:
            log.error("The run %s failed. %s", run.run_id, error)
            if isinstance(error.__cause__, StoreError):  # Its end was not stored, so it will be taken over.
                run.end = None
        except asyncio.CancelledError:
            if not (run.is_withdrawn and run.end):
                raise
            task.uncancel()  # Only the run was cancelled. Its request still gets a reply.
        finally:
            del self.registry.live[run.run_id]
            if run.run_id in self._suspended and run.end and run.end.status == "cancelled":
                run.end = None
            self._suspended.discard(run.run_id)
            run.result = own.result
            self.registry.keep(run)

    async def find(self, caller: Caller, run_id: str) -> ServedRun | None:
        """`None` if the id is free. Someone else's run is refused in the words of `known`."""
        run = await self.registry.find(run_id)
        if run and not caller.owns(run):
            raise _no_such_run(run_id)
        return run

    async def known(self, caller: Caller, run_id: str) -> ServedRun:
        run = await self.find(caller, run_id)
        if not run:
            raise _no_such_run(run_id)
        return run

    async def looked_up(self, caller: Caller, run_id: str) -> ServedRun:
        """A takeover has no request to get deps from, so such a run goes on when its client asks after it."""
        run, registry = await self.known(caller, run_id), self.registry
        if run.status == "interrupted" and self.deps and isinstance(registry, StoreRegistry):
            if run_id in await registry.orphans():
                await self.take_over(Caller(caller.user, request=caller.request), run_id)
            return await self.known(caller, run_id)
        return run

    async def latest(self, caller: Caller, session_id: str) -> ServedRun | None:
        """A conversation's run that is in flight, or else its last."""
        session = caller.stored_session(session_id)
        in_flight = (run for run in self.registry.live.values() if run.session == session and run.events)
        run = next(in_flight, None) or await self.registry.latest(session)
        return run if run and caller.owns(run) else None

    def follow(self, run: ServedRun) -> AsyncIterator[Event]:
        """A run's events from its first to its last, wherever it runs."""
        return run.follow() if run.events else self.registry.follow(run)

    async def cancel(self, caller: Caller, run_id: str) -> ServedRun:
        """Stop a run, wherever it runs, or withdraw a paused one's questions. Either can be continued by its id."""
        run = await self.known(caller, run_id)
        if run.task:
            run.withdraw()
            await run.finished()
        await self.registry.keep_note(f"cancelled {run_id}", run_id, time.time())
        await self.registry.cancel(run)
        return await self.known(caller, run_id)

    async def take_over(self, caller: Caller, run_id: str) -> None:
        """Go on with a run whose replica has died or stopped."""
        registry = self.registry

        async def decide() -> RunRequest:
            run = await self.known(caller, run_id)
            if run.status != "interrupted":
                raise HTTPException(409, "Another replica came first.")
            latest = await registry.latest(run.session) if run.session else None
            takeovers = await registry.note(f"takeovers {run_id}") or 0
            if takeovers >= MAX_TAKEOVERS or (latest and latest.run_id != run_id):
                await registry.cancel(run)
                raise HTTPException(409, "It keeps dying, or its conversation has moved on.")
            await registry.keep_note(f"takeovers {run_id}", run_id, takeovers + 1)
            return RunRequest(earlier=run)

        try:
            session = (await self.known(caller, run_id)).session
            await self.start(caller, Submission(decide, session=session, waits=False, deltas=True, is_takeover=True))
        except HTTPException as refusal:
            log.info("The run %s was not taken over. %s", run_id, refusal.detail)
        except MicrocrewError as error:
            log.error("The run %s could not be taken over. %s", run_id, error)

    async def stop(self) -> None:
        """Start nothing new. What does not finish soon is left in the store as unfinished, to be taken over."""
        self.stopping, began = True, time.monotonic()
        while self._tasks and (waited := time.monotonic() - began) < 3 * GRACE:
            runs = {run.task: run for run in self.registry.live.values()}
            for task in self._tasks if waited > GRACE else ():
                run = runs.get(task)
                if task.cancelling() or (run and run.is_in_a_tool and waited < 2 * GRACE):
                    continue
                if run:
                    self._suspended.add(run.run_id)
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.05)

    def close(self) -> None:
        if self.store and self.store is not self.crew.store:
            self.store.close()


def _no_such_run(run_id: str) -> HTTPException:
    return HTTPException(404, f"There is no run {run_id}. With no store, a restart or many later runs forget one.")


# The other replicas: a run is stopped when one of them asks, and the runs of one that has died are taken over.

SWEEP = 3.0  # seconds between looks for runs whose replica has died


class Supervisor:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._orphans: set[str] = set()  # at the last look
        self._taking: dict[str, asyncio.Task[None]] = {}

    def start(self) -> None:
        """A mounted app is never told that it has started, so each request calls this too."""
        registry = self._service.registry
        if isinstance(registry, StoreRegistry) and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._watch(registry), context=contextvars.Context())

    async def _watch(self, registry: StoreRegistry) -> None:
        next_sweep = 0.0
        while not self._service.stopping:
            with suppress(StoreError):
                if registry.live:
                    await self._stop_runs(registry)
                if time.monotonic() > next_sweep and not self._service.deps:
                    next_sweep = time.monotonic() + SWEEP
                    await self._sweep(registry)
            await asyncio.sleep(POLL)

    async def _stop_runs(self, registry: StoreRegistry) -> None:
        for run_id in await registry.asked_to_stop():
            run = registry.live.get(run_id)
            if run and run.task:
                run.withdraw()

    async def _sweep(self, registry: StoreRegistry) -> None:
        """A run is taken only at the second sight of it, so that its own client can be the first to go on with it."""
        orphans = set(await registry.orphans())
        self._taking = {run_id: task for run_id, task in self._taking.items() if not task.done()}
        for run_id in (orphans & self._orphans) - self._taking.keys():
            self._taking[run_id] = asyncio.create_task(self._service.take_over(Caller(), run_id))
        self._orphans = orphans
