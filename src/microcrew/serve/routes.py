"""The routes for conversations and for runs, and the chat page."""

import asyncio
import secrets
import uuid
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup
from starlette.exceptions import HTTPException

from microcrew._values import strict_json
from microcrew.events import Event, ItemFinished, ModelFinished, NodeFinished, RunFinished, RunStarted, dump_event
from microcrew.serve.chat import as_history
from microcrew.serve.dispatch import Caller, RunRequest, Submission, digest
from microcrew.serve.guard import KnownCaller
from microcrew.serve.jobs import Job, event_stream, frame
from microcrew.serve.schemas import Answers, Invocation, NewRun, Query, Reply, RunState, Usage, decode_attachments
from microcrew.serve.service import Service
from microcrew.views import pages, words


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

    async def carry_out(caller: Caller, wish: Submission, response: Response) -> RunState:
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

        async def decide() -> RunRequest:
            earlier = await find_earlier()
            _check_may_continue(earlier, session)
            _check_answers(earlier, body.answers)
            return RunRequest(inputs, earlier, body.answers, as_history(body.history) or None, body.run_id)

        earlier = await find_earlier()
        if not caller.key:  # or it may be the first sending that is running
            _check_may_continue(earlier, session)
        line = earlier.session if earlier else session
        wish = Submission(decide, body.model_dump(), line, wait, deltas=not wait, run_id=body.run_id)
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

        async def decide() -> RunRequest:
            job = await service.known(caller, run_id)
            asked = [question.id for question in job.questions]
            if not asked:
                raise HTTPException(409, f"The run {run_id} is {job.status}, and waits for no answer.")
            if not body.answers or set(body.answers) - set(asked):
                raise HTTPException(422, f"Give answers by the ids of the run's questions: {', '.join(asked)}.")
            _check_answers(job, body.answers)
            return RunRequest(earlier=job, answers=body.answers)

        job = await service.known(caller, run_id)
        if not caller.key:
            await decide()  # to refuse it now, and not when the session's turn has come
        return await carry_out(
            caller, Submission(decide, [run_id, body.answers], job.session, wait, not wait), response
        )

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


# The page at `/`. Its script talks to the routes for runs, as any client would, and to two of its own.

# No other site may frame the page, where it could trick a person into pressing Approve.
HEADERS = {"Content-Security-Policy": "frame-ancestors 'self'", "Referrer-Policy": "no-referrer"}


def page_routes(service: Service) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    script = Markup(files("microcrew.serve").joinpath("templates/chat.js").read_text(encoding="utf-8"))

    @routes.get("/")
    async def page() -> HTMLResponse:
        nonce = secrets.token_hex(16)
        html = pages.render("chat.html", "microcrew.serve", crew=service.crew.name, script=script, nonce=nonce)
        return HTMLResponse(html, headers=HEADERS)

    @routes.get("/page/owner")
    async def owner(caller: KnownCaller) -> str:
        """Tells the page that it is let in, and whether the conversation that it has kept is this caller's."""
        return digest(service.crew.name, caller.user)

    @routes.get("/page/replies/{run_id}")
    async def reply(run_id: str, caller: KnownCaller) -> dict[str, Any]:
        job = await service.known(caller, run_id)
        question = next(({"id": asked.id, "approval": asked.approval} for asked in job.questions), None)
        return {"status": job.status, "html": _reply(job), "question": question}

    return routes


def _reply(job: Job) -> str:
    output = job.end.output if job.end else None
    text, attachments = words.readable(output, indent=2)
    return pages.render(
        "reply.html",
        "microcrew.serve",
        job=job,
        text=text,
        is_prose=isinstance(output, str),
        attachments=attachments,
        spelled_out=words.spelled_out,
    )
