"""The ASGI app: the guard, the routes, and the form of an error."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from microcrew.crew import Crew
from microcrew.records.errors import GraphError, MicrocrewError, StoreError
from microcrew.records.values import problems
from microcrew.serve.a2a import a2a_routes
from microcrew.serve.chat import chat_routes
from microcrew.serve.guard import Guard, Identify, refusal
from microcrew.serve.page import page_routes
from microcrew.serve.replicas import Watch
from microcrew.serve.routes import conversation_routes, run_routes
from microcrew.serve.service import Service, log


def make_app(crew: Crew, token: str, identify: Identify | None) -> FastAPI:
    service = Service(crew)
    watch = Watch(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await service.stop()
        await asyncio.to_thread(service.close)

    summary = "A crew served by microcrew."
    app = FastAPIOffline(title=crew.name, summary=summary, redoc_url=None, static_url="/docs/files", lifespan=lifespan)
    app.state.service, app.state.is_guarded = service, bool(token or identify)
    app.add_middleware(Guard, token, identify, watch.start)
    if token:  # a browser never adds a bearer token by itself, so a page that has it may come from anywhere
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    for kind in (HTTPException, RequestValidationError, MicrocrewError):
        app.add_exception_handler(kind, _explain)
    authorize_button = [Depends(HTTPBearer(auto_error=False))] if app.state.is_guarded else []
    for routes in (conversation_routes, run_routes, chat_routes, a2a_routes, page_routes):
        app.include_router(routes(service), dependencies=authorize_button)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.stopping:
            raise HTTPException(503, "The service is stopping.")
        return {"status": "ok"}

    return app


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = HTTPException(422, f"The request is not valid: {problems(error)}. /docs has its form.")  # type: ignore[arg-type]
    elif isinstance(error, StoreError):
        log.error("%s", error)
        error = HTTPException(503, "The store can't be used; the service's log says why. Try again shortly.")
    elif not isinstance(error, HTTPException):
        error = HTTPException(422 if isinstance(error, GraphError) else 500, str(error))
    return refusal(error)
