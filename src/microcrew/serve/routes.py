"""The routes for conversations and for runs."""

import asyncio
import uuid
from typing import Any

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from microcrew.records.events import (
    Event,
    ItemFinished,
    ModelFinished,
    NodeFinished,
    RunFinished,
    RunStarted,
    dump_event,
)
from microcrew.records.values import strict_json
from microcrew.serve.chat import as_turns
from microcrew.serve.forms import Answers, Invocation, NewRun, Query, Reply, RunState, Usage, decode_attachments
from microcrew.serve.guard import KnownCaller
from microcrew.serve.job import Job, event_stream, frame
from microcrew.serve.orders import Caller, Order, Wish, digest
from microcrew.serve.service import Service


def conversation_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["conversations"])

    @routes.post("/agent")
    async def agent(body: Query, caller: KnownCaller) -> Reply:
        """Send a conversation's next message. If the last response was a question, this is its answer."""
        new_session = digest(caller.key) if caller.key else uuid.uuid4().hex  # the same, if it is sent again
        message = await asyncio.to_thread(decode_attachments, body.query)
        job = await service.converse(caller, body.session_id or new_session, message)
        await job.finished()
        return Reply(response=job.response(), **vars(state_of(job, caller)))

    @routes.post("/invoke")
    async def invoke(body: Invocation, caller: KnownCaller) -> Reply:
        """The same as `/agent`, in another form."""
        return await agent(Query(session_id=body.input.session_id, query=body.input.message), caller)

    return routes


def run_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/runs", tags=["runs"])

    async def carry_out(caller: Caller, wish: Wish, response: Response) -> RunState:
        job = await service.start(caller, wish)
        if wish.waits:
            await job.finished()
            response.status_code = 200
        return state_of(job, caller)

    @routes.post("", status_code=202)
    async def start(body: NewRun, caller: KnownCaller, response: Response, wait: bool = False) -> RunState:
        """Start or continue a run. With `wait`, answer when it ends, and cancel it if the client leaves."""
        if body.answers and not body.run_id:
            raise HTTPException(422, "Answers continue a paused run. Give its run_id.")
        given = {"message": body.inputs} if isinstance(body.inputs, str) else body.inputs
        inputs = await asyncio.to_thread(decode_attachments, given)
        if not isinstance(inputs, dict | None):
            raise HTTPException(422, "An attachment is the value of an input. Give that input a name.")
        session = caller.stored_session(body.session_id) if body.session_id and not caller.hops else None

        async def find_earlier() -> Job | None:
            find = service.known if body.answers else service.find
            return await find(caller, body.run_id) if body.run_id else None

        async def decide() -> Order:
            earlier = await find_earlier()
            _check_may_continue(earlier, session)
            _check_answers(earlier, body.answers)
            return Order(inputs, earlier, body.answers, as_turns(body.history) or None, body.run_id)

        earlier = await find_earlier()
        if not caller.key:  # or it may be the first sending that is running
            _check_may_continue(earlier, session)
        line = earlier.session if earlier else session
        wish = Wish(decide, body.model_dump(), line, wait, deltas=not wait, run_id=body.run_id)
        return await carry_out(caller, wish, response)

    @routes.get("/{run_id}")
    async def status(run_id: str, caller: KnownCaller) -> RunState:
        return state_of(await service.known(caller, run_id), caller)

    @routes.get("/{run_id}/events")
    async def events(run_id: str, caller: KnownCaller) -> Response:
        """The run's events from its start, as server-sent events. Leaving does not stop the run."""
        job = await service.known(caller, run_id)
        return event_stream(
            frame(event_as_json(event, caller.session_id(job)), event.kind) async for event in service.follow(job)
        )

    @routes.post("/{run_id}/answers", status_code=202)
    async def answer(
        run_id: str, body: Answers, caller: KnownCaller, response: Response, wait: bool = False
    ) -> RunState:
        """Answer some or all of a paused run's questions, and continue it."""

        async def decide() -> Order:
            job = await service.known(caller, run_id)
            asked = [question.id for question in job.questions]
            if not asked:
                raise HTTPException(409, f"The run {run_id} is {job.status}, and waits for no answer.")
            if not body.answers or set(body.answers) - set(asked):
                raise HTTPException(422, f"Give answers by the ids of the run's questions: {', '.join(asked)}.")
            _check_answers(job, body.answers)
            return Order(earlier=job, answers=body.answers)

        job = await service.known(caller, run_id)
        if not caller.key:
            await decide()  # to refuse it now, and not when the session's turn has come
        return await carry_out(caller, Wish(decide, [run_id, body.answers], job.session, wait, not wait), response)

    @routes.post("/{run_id}/cancel")
    async def cancel(run_id: str, caller: KnownCaller) -> RunState:
        """Stop a running or paused run. What it has done is kept."""
        return state_of(await service.cancel(caller, run_id), caller)

    return routes


def _check_may_continue(earlier: Job | None, session: str | None) -> None:
    if earlier and session not in (None, earlier.session):
        raise HTTPException(409, f"The run {earlier.run_id} belongs to another session. Give another run_id.")
    if earlier and earlier.status == "running":
        raise HTTPException(409, f"The run {earlier.run_id} is still running. Wait for it, or cancel it.")


def _check_answers(job: Job | None, answers: dict[str, Any]) -> None:
    for question in job.questions if job else ():
        answer = answers.get(question.id, "")
        if question.approval and not isinstance(answer, bool | str):
            raise HTTPException(422, f"The question {question.id} is an approval. Answer it with true or false.")
        if answer is None:
            raise HTTPException(422, f"null is no answer. To leave the question {question.id} open, leave its id out.")


def state_of(job: Job, caller: Caller) -> RunState:
    end = job.end if job.status != "running" else None
    return RunState(
        run_id=job.run_id,
        session_id=caller.session_id(job),
        status=job.status,
        output=strict_json(end.output) if end else None,
        error=strict_json(end.error) if end else None,
        questions=strict_json(job.questions),
        usage=Usage(**end.usage.as_dict()) if end else None,
        saved=Usage(**end.saved.as_dict()) if end else None,
        failures=strict_json([_failure(item) for item in end.failures]) if end else [],
    )


def _failure(item: ItemFinished) -> dict[str, Any]:
    return {"node": item.node, "index": item.path[-1], "item": item.item, "error": item.error}


def event_as_json(event: Event, session_id: str | None) -> object:
    fields = dump_event(event)
    if isinstance(event, RunStarted):
        fields["session"] = session_id
    elif isinstance(event, ModelFinished):
        fields["reply"]["usage"] = event.reply.usage.as_dict()
    elif isinstance(event, NodeFinished):
        fields["usage"] = event.usage.as_dict()
    elif isinstance(event, RunFinished):
        fields |= {"usage": event.usage.as_dict(), "saved": event.saved.as_dict()}
    return strict_json(fields)
