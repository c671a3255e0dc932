"""The routes for conversations and runs, and the app that holds them."""

import json
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from pydantic import BaseModel, BeforeValidator, Field, JsonValue, StrictBool, Tag
from starlette.exceptions import HTTPException

from microcrew.crew import Crew
from microcrew.records.calls import Question
from microcrew.records.codec import dump_event, problems, strict_json, valid_unicode
from microcrew.records.errors import GraphError, MicrocrewError
from microcrew.records.events import Event
from microcrew.records.usage import Usage
from microcrew.remote import hops
from microcrew.serve.chat import ChatMessage, as_turns, chat_routes, event_stream
from microcrew.serve.guard import Guard, refusal
from microcrew.serve.job import Job
from microcrew.serve.service import Order, Service

SessionId = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]
RunId = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]
Text = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda said: valid_unicode(said) if type(said) is str else said)
]


class Query(BaseModel):
    session_id: SessionId | None = Field(None, description="Left out, a conversation starts under a new id.")
    query: Text


class Input(BaseModel):
    message: Text
    session_id: SessionId | None = None


class Invocation(BaseModel):
    input: Input


class Reply(BaseModel):
    response: str = Field(description="The crew's output, or its question if the status is `paused`.")
    session_id: str | None
    run_id: str
    status: str


class Answers(BaseModel, extra="forbid"):
    answers: dict[str, StrictBool | str] = Field(description="By question id: text, or true or false for an approval.")


class NewRun(Answers):
    inputs: Annotated[dict[str, JsonValue], Tag("object")] | str | None = None
    session_id: SessionId | None = None
    history: list[ChatMessage] = Field([], description="Earlier turns, in place of the session's.")
    run_id: RunId | None = Field(None, description="Names the run. One that the service holds is continued.")
    answers: dict[str, StrictBool | str] = {}


class RunState(BaseModel):
    run_id: str
    session_id: str | None
    status: str = Field(description="running, done, paused, failed, cancelled or interrupted")
    output: Any
    error: str | None
    questions: list[Question]
    usage: Usage | None


def make_app(crew: Crew, token: str) -> FastAPI:
    service = Service(crew)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await service.stop()

    app = FastAPI(title=crew.name, summary="A crew served by microcrew.", redoc_url=None, lifespan=lifespan)
    app.state.service, app.state.has_token = service, bool(token)
    app.add_middleware(Guard, token)
    if token:  # a browser never adds a bearer token by itself, so a page that has it may come from anywhere
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    for kind in (HTTPException, RequestValidationError, MicrocrewError):
        app.add_exception_handler(kind, _explain)
    described = [Depends(HTTPBearer(auto_error=False))] if token else []  # gives the docs page its Authorize button
    for routes in (_conversation_routes, _run_routes, chat_routes):
        app.include_router(routes(service), dependencies=described)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.stopping:
            raise HTTPException(503, "The service is stopping.")
        return {"status": "ok"}

    return app


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = HTTPException(422, f"The request is not valid: {problems(error)}. /docs has its form.")  # type: ignore[arg-type]
    if not isinstance(error, HTTPException):
        error = HTTPException(422 if isinstance(error, GraphError) else 500, str(error))
    return refusal(error)


def _conversation_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["conversations"])

    @routes.post("/agent")
    async def agent(body: Query) -> Reply:
        """Send a conversation's next message. If the last response was a question, this is its answer."""
        job = await service.converse(_session(body.session_id or uuid.uuid4().hex), body.query)
        return Reply(response=job.response(), session_id=job.session, run_id=job.run_id, status=job.status)

    @routes.post("/invoke")
    async def invoke(body: Invocation) -> Reply:
        """The same as `/agent`, in another form."""
        return await agent(Query(session_id=body.input.session_id, query=body.input.message))

    return routes


def _session(session: str | None) -> str | None:
    """Another service's call is no message of the user's: it waits for no turn, answers nothing and leaves no turn."""
    return None if hops.get() else session


def _run_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/runs", tags=["runs"])

    def known(run_id: str) -> Job:
        if job := service.find(run_id):
            return job
        raise HTTPException(404, f"There is no run {run_id}. With no store, a restart or many later runs forget one.")

    @routes.post("", status_code=202)
    async def start(body: NewRun, response: Response, wait: bool = False) -> RunState:
        """Start or continue a run. With `wait`, answer when it ends, and cancel it if the client leaves."""
        if body.answers and not body.run_id:
            raise HTTPException(422, "Answers continue a paused run. Give its run_id.")
        earlier = (known if body.answers else service.find)(body.run_id) if body.run_id else None
        order = Order(body.inputs, body.run_id, body.answers, as_turns(body.history) or None)
        session = earlier.session if earlier else _session(body.session_id)
        job = await service.start(session, lambda: order, deltas=not wait, tied=wait)
        if wait:
            await job.finished()
            response.status_code = 200
        return _state(job)

    @routes.get("/{run_id}")
    async def status(run_id: str) -> RunState:
        return _state(known(run_id))

    @routes.get("/{run_id}/events")
    async def events(run_id: str) -> Response:
        """The run's events from its start, as server-sent events. Leaving does not stop the run."""
        return event_stream(_frame(event) if event else None async for event in known(run_id).follow())

    @routes.post("/{run_id}/answers", status_code=202)
    async def answer(run_id: str, body: Answers, response: Response, wait: bool = False) -> RunState:
        """Answer some or all of a paused run's questions, and continue it."""
        job = known(run_id)
        if not (asked := [question.id for question in job.questions]):
            raise HTTPException(409, f"The run {run_id} is {job.status}, and waits for no answer.")
        if not body.answers or set(body.answers) - set(asked):
            raise HTTPException(422, f"Give answers by the ids of the run's questions: {', '.join(asked)}.")
        return await start(NewRun.model_construct(run_id=run_id, answers=body.answers), response, wait)

    @routes.post("/{run_id}/cancel")
    async def cancel(run_id: str) -> RunState:
        """Stop a running or paused run. What it has done is kept."""
        return _state(await service.cancel(known(run_id)))

    return routes


def _state(job: Job) -> RunState:
    state = {"run_id": job.run_id, "session_id": job.session, "status": job.status, "questions": job.questions}
    return RunState(
        **strict_json(state | {name: getattr(job.end, name, None) for name in ("output", "error", "usage")})
    )


def _frame(event: Event) -> str:
    return f"event: {event.kind}\ndata: {json.dumps(strict_json(dump_event(event)))}"
