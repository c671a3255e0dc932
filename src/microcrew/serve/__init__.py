"""A crew over HTTP: an ASGI app to mount, or a server of its own. docs/guide/service.md is the manual."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from microcrew.crew import Crew
from microcrew.errors import ConfigError, require

if TYPE_CHECKING:
    from fastapi import FastAPI

    from microcrew.serve.guard import Identify

__all__ = ["create_app", "serve"]


def create_app(crew: Crew, *, token: str | None = None, identify: Identify | None = None) -> FastAPI:
    """The ASGI app. With no `token`, `MICROCREW_TOKEN` or `identify`, it answers only programs on this machine.

    `identify(request)`, sync or async, returns the caller's id, or `None` to refuse them. Runs and sessions then
    belong to that caller, whose id is each run's input `user`.
    """
    require("fastapi", "serve")
    require("fastapi_offline", "serve")
    require("sse_starlette", "serve")
    if not (identify is None or callable(identify)):
        raise ConfigError("identify= takes a function of the request that returns the caller's id, or None.")
    from microcrew.serve.app import make_app

    return make_app(crew, (token or os.environ.get("MICROCREW_TOKEN", "")).strip(), identify)


def serve(
    crew: Crew, *, host: str = "127.0.0.1", port: int = 8080, token: str | None = None, identify: Identify | None = None
) -> None:
    """Serve a crew until SIGTERM or Ctrl-C. Any address but loopback needs a token or `identify`. Port 0 is any."""
    require("uvicorn", "serve")
    app = create_app(crew, token=token, identify=identify)
    from microcrew.serve.app import run_server

    run_server(app, host, port)
