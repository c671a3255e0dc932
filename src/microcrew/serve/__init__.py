"""A crew over HTTP: an ASGI app to mount, or a server of its own. docs/guide/service.md is the manual."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from microcrew.crew import Crew
from microcrew.errors import ConfigError, require

if TYPE_CHECKING:
    from fastapi import FastAPI

    from microcrew.serve.service import Hook

__all__ = ["create_app", "serve"]


def create_app(
    crew: Crew,
    *,
    token: str | None = None,
    identify: Hook | None = None,
    deps: Hook | None = None,
    inputs: Collection[str] | None = None,
) -> FastAPI:
    """The ASGI app. With no `token`, `MICROCREW_TOKEN` or `identify`, it answers only programs on this machine.

    Args:
        identify: A function of the request, sync or async, that returns the caller's id, or `None` to refuse them.
            Runs and sessions then belong to that caller, whose id is each run's input `user`.
        deps: A function of the request, sync or async, that returns the run's `deps`.
        inputs: With `identify`, a request can't set a name that only tools' `Input`s use, unless it is listed here.
    """
    require("fastapi", "serve")
    require("fastapi_offline", "serve")
    require("sse_starlette", "serve")
    if not (identify is None or callable(identify)):
        raise ConfigError("identify= takes a function of the request that returns the caller's id, or None.")
    if not (deps is None or callable(deps)):
        raise ConfigError("deps= takes a function of the request that returns a dict. Give fixed deps to the crew.")
    from microcrew.serve.app import make_app

    names = [inputs] if isinstance(inputs, str) else list(inputs or ())
    return make_app(crew, (token or os.environ.get("MICROCREW_TOKEN", "")).strip(), identify, deps, names)


def serve(
    crew: Crew,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    token: str | None = None,
    identify: Hook | None = None,
    deps: Hook | None = None,
    inputs: Collection[str] | None = None,
) -> None:
    """Serve a crew until SIGTERM or Ctrl-C. Any address but loopback needs a token or `identify`. Port 0 is any."""
    require("uvicorn", "serve")
    app = create_app(crew, token=token, identify=identify, deps=deps, inputs=inputs)
    from microcrew.serve.app import run_server

    run_server(app, host, port)
