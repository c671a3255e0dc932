"""The routes for conversations and for runs, and the chat page."""

import asyncio
import re
import secrets
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup
from starlette.exceptions import HTTPException

from microcrew._messages import changes_in
from microcrew._values import as_text, jsonable, strict_json, with_attachments
from microcrew.events import Event, ItemFinished, ModelFinished, NodeFinished, RunFinished, RunStarted, dump_event
from microcrew.serve.chat import as_history
from microcrew.serve.dispatch import Caller, RunRequest, Submission, digest
from microcrew.serve.guard import KnownCaller
from microcrew.serve.registry import ServedRun, event_stream, frame
from microcrew.serve.schemas import Answers, Invocation, NewRun, Query, Reply, RunState, Usage, decode_attachments
from microcrew.serve.service import Service
from microcrew.views import pages, words

# A `Remote` marks its conversation as it is before and after the run. `Service.after_history` says what for.
Marks = Annotated[str, Header(include_in_schema=False)]
MAX_LISTED = 50  # of a user's conversations


def conversation_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["conversations"])

    @routes.post("/agent")
    async def agent(body: Query, caller: KnownCaller) -> Reply:
        """Send a conversation's next message. If the last response was a question, this is its answer."""
        message = await asyncio.to_thread(decode_attachments, body.query)
        run = await service.converse(caller, body.session_id, message)
        await run.finished()
        return Reply(response=run.response(), **vars(state_of(run, caller)))

    @routes.post("/invoke")
    async def invoke(body: Invocation, caller: KnownCaller) -> Reply:
        """The same as `/agent`, in another form."""
        return await agent(Query(session_id=body.input.session_id, query=body.input.message), caller)

    return routes


def run_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/runs", tags=["runs"])

    async def submit(caller: Caller, submission: Submission, response: Response, mark: str = "") -> RunState:
        run = await service.start(caller, submission)
        if submission.waits:
            await run.finished()
            response.status_code = 200
        if mark:
            await service.set_mark(caller, mark, run)
        return state_of(run, caller)

    @routes.post("", status_code=202)
    async def start(
        body: NewRun, caller: KnownCaller, response: Response, wait: bool = False, microcrew_marks: Marks = ""
    ) -> RunState:
        """Start or continue a run. With `wait`, answer when it ends, and cancel it if the client leaves."""
        if body.answers and not body.run_id:
            raise HTTPException(422, "Answers continue a paused run. Give its run_id.")
        given = {"message": body.inputs} if isinstance(body.inputs, str) else body.inputs
        inputs = await asyncio.to_thread(decode_attachments, given)
        if not isinstance(inputs, dict | None):
            raise HTTPException(422, "An attachment is the value of an input. Give that input a name.")
        session = caller.stored_session(body.session_id) if body.session_id and not caller.hops else None

        async def find_earlier() -> ServedRun | None:
            find = service.known if body.answers else service.find
            return await find(caller, body.run_id) if body.run_id else None

        async def decide() -> RunRequest:
            earlier = await find_earlier()
            _check_may_continue(earlier, session)
            _check_answers(earlier, body.answers)
            history = await asyncio.to_thread(as_history, body.history) if body.history else None
            request = RunRequest(inputs, earlier, body.answers, history or None, run_id=body.run_id)
            return await service.after_history(caller, before, request) if after and not earlier else request

        before, _, after = microcrew_marks.partition("/")
        earlier = await find_earlier()
        if not caller.key:  # or it may be the first sending that is running
            _check_may_continue(earlier, session)
        line = earlier.session if earlier else session
        is_message = wait and not body.run_id
        submission = Submission(decide, body.model_dump(), line, wait, not wait, is_message, run_id=body.run_id)
        state = await submit(caller, submission, response, after)
        if caller.user is not None and session:
            await _list_conversation(service, caller, session, state.run_id)
        return state

    @routes.get("/{run_id}")
    async def status(run_id: str, caller: KnownCaller) -> RunState:
        return state_of(await service.looked_up(caller, run_id), caller)

    @routes.get("/{run_id}/events")
    async def events(run_id: str, caller: KnownCaller) -> Response:
        """The run's events from its start, as server-sent events. Leaving does not stop the run."""
        run = await service.looked_up(caller, run_id)
        return event_stream(
            frame(event_as_json(event, caller.session_id(run)), event.kind) async for event in service.follow(run)
        )

    @routes.post("/{run_id}/answers", status_code=202)
    async def answer(
        run_id: str, body: Answers, caller: KnownCaller, response: Response, wait: bool = False
    ) -> RunState:
        """Answer some or all of a paused run's questions, and continue it."""

        async def decide() -> RunRequest:
            run = await service.known(caller, run_id)
            asked = [question.id for question in run.questions]
            if not asked:
                raise HTTPException(409, f"The run {run_id} is {run.status}, and waits for no answer.")
            if not body.answers or set(body.answers) - set(asked):
                raise HTTPException(422, f"Give answers by the ids of the run's questions: {', '.join(asked)}.")
            _check_answers(run, body.answers)
            return RunRequest(earlier=run, answers=body.answers)

        run = await service.known(caller, run_id)
        if not caller.key:
            await decide()  # to refuse it now, and not when the session's turn has come
        return await submit(caller, Submission(decide, [run_id, body.answers], run.session, wait, not wait), response)

    @routes.post("/{run_id}/cancel")
    async def cancel(run_id: str, caller: KnownCaller) -> RunState:
        """Stop a running or paused run. What it has done is kept."""
        return state_of(await service.cancel(caller, run_id), caller)

    return routes


def _check_may_continue(earlier: ServedRun | None, session: str | None) -> None:
    if earlier and session not in (None, earlier.session):
        raise HTTPException(409, f"The run {earlier.run_id} belongs to another session. Give another run_id.")
    if earlier and earlier.status == "running":
        raise HTTPException(409, f"The run {earlier.run_id} is still running. Wait for it, or cancel it.")


def _check_answers(run: ServedRun | None, answers: dict[str, Any]) -> None:
    for question in run.questions if run else ():
        answer = answers.get(question.id, "")
        is_edit = question.tool and changes_in(answer) is not None and answer["question"] == question.id
        if question.approval and not (isinstance(answer, bool | str) or is_edit):
            edit = f'{{"question": "{question.id}", "arguments": {{…}}}}'
            raise HTTPException(422, f"The question {question.id} is an approval. Give true or false, or {edit}.")
        if answer is None:
            raise HTTPException(422, f"null is no answer. To leave the question {question.id} open, leave its id out.")


def state_of(run: ServedRun, caller: Caller) -> RunState:
    end = run.end if run.status != "running" else None
    return RunState(
        run_id=run.run_id,
        session_id=caller.session_id(run),
        status=run.status,
        output=strict_json(end.output) if end else None,
        error=strict_json(end.error) if end else None,
        questions=strict_json(run.questions),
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


# The page at `/`. Its script talks to the routes for runs, as any client would, and to a few of its own.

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

    @routes.get("/page/start")
    async def start(caller: KnownCaller) -> dict[str, Any]:
        """Who the page is shown to, the inputs that it asks them for, and their earlier conversations."""
        given = {"message", "item", "previous", *(service.crew.deps or ()), *await service.deps_of(caller)}
        fields = {name: kind for name, kind in service.inputs()[0].items() if name not in given}
        sessions = await service.registry.note(_list_key(service, caller)) or []
        runs = [run for session in sessions if (run := await service.registry.latest(session)) and caller.owns(run)]
        listed = [{"session": caller.session_id(run), "said": _said(run, caller)[:60]} for run in runs]
        return {"user": digest(caller.user), "fields": fields, "conversations": listed}

    @routes.get("/page/turns")
    async def turns(session: str, caller: KnownCaller) -> list[dict[str, str]]:
        runs = await service.registry.runs_in(caller.stored_session(session))
        return [{"run": run.run_id, "said": _said(run, caller)} for run in runs if caller.owns(run)]

    @routes.get("/page/replies/{run_id}")
    async def reply(run_id: str, caller: KnownCaller) -> dict[str, Any]:
        run = await service.known(caller, run_id)
        question = next(({"id": asked.id, "approval": asked.approval} for asked in run.questions), None)
        return {"status": run.status, "html": _reply(service, run), "question": question}

    @routes.post("/page/markdown")
    def markdown(text: Annotated[str, Body(embed=True)]) -> str:
        return pages.markdown(text)

    return routes


def _list_key(service: Service, caller: Caller) -> str:
    return digest("conversations", service.crew.name, caller.user)


async def _list_conversation(service: Service, caller: Caller, session: str, run_id: str) -> None:
    key = _list_key(service, caller)
    async with service.registry.lock(key):
        sessions = dict.fromkeys([session, *(await service.registry.note(key) or [])])
        await service.registry.keep_note(key, run_id, list(sessions)[:MAX_LISTED])


def _said(run: ServedRun, caller: Caller) -> str:
    inputs = {name: value for name, value in run.inputs.items() if name != "user" or caller.user is None}
    message = with_attachments(jsonable(inputs.pop("message", "")))
    lines = [f"{name}: {as_text(value)}" for name, value in inputs.items()]
    return "\n".join([*lines, *map(as_text, message if isinstance(message, list) else [message])]).strip()


def _reply(service: Service, run: ServedRun) -> str:
    output = run.end.output if run.end else None
    final = {name for name, plan in service.crew.prepare_run().plan.members.items() if not plan.targets}
    is_by_node = isinstance(output, dict) and len(output) > 1 and final.issuperset(output)
    parts = [
        (name, isinstance(value, str), *words.readable(value, indent=2))
        for name, value in (output.items() if output and is_by_node else [("", output)])
    ]
    cause = re.split(r"(?<=\.)\s", run.end.error)[0] if run.end else ""  # The rest is advice for a programmer.
    return pages.render(
        "reply.html", "microcrew.serve", run=run, parts=parts, cause=cause, spelled_out=words.spelled_out
    )
