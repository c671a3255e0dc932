"""The ASGI app, and the server's process around it."""

from __future__ import annotations

import asyncio
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from microcrew import __version__
from microcrew._values import problems
from microcrew.crew import Crew
from microcrew.errors import ConfigError, GraphError, MicrocrewError, StoreError
from microcrew.serve.a2a import a2a_routes
from microcrew.serve.chat import chat_routes
from microcrew.serve.guard import Guard, is_loopback, refusal
from microcrew.serve.routes import conversation_routes, page_routes, run_routes
from microcrew.serve.service import Hook, Service, Supervisor, log


def make_app(crew: Crew, token: str, identify: Hook | None, deps: Hook | None, inputs: list[str]) -> FastAPI:
    service = Service(crew, bool(identify), deps, inputs)
    supervisor = Supervisor(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await service.stop()
        await asyncio.to_thread(service.close)

    summary = "A crew served by microcrew."
    app = FastAPIOffline(title=crew.name, summary=summary, redoc_url=None, static_url="/docs/files", lifespan=lifespan)
    app.version = __version__
    app.state.service, app.state.is_guarded = service, bool(token or identify)
    app.add_middleware(Guard, token, identify, supervisor.start)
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


# The server's process: its socket, and a clean stop.


def run_server(app: FastAPI, host: str, port: int) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            print(f"Serving {app.title} at http://{address} (its API is described at /docs)", file=sys.stderr)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await app.state.service.stop()  # first, since uvicorn waits for the requests that wait for runs
            await super().shutdown(sockets)

    if not (app.state.is_guarded or is_loopback(host)):
        raise ConfigError(f"Other machines can reach {host!r}, so it needs a token. Set MICROCREW_TOKEN to a secret.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Can't listen on {host}:{port} ({error}). Choose another address or port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=2)
    with listener, suppress(KeyboardInterrupt), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Once it has stopped, uvicorn raises the signal again, which would make a clean stop look like a kill.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        Server(config).run([listener])
