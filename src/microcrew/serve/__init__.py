"""A crew over HTTP: an ASGI app to mount, or a server of its own. docs/service.md is the manual."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from microcrew.crew import Crew
from microcrew.records.errors import require

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app", "serve"]


def create_app(crew: Crew, *, token: str | None = None) -> FastAPI:
    """The ASGI app. With neither `token` nor `MICROCREW_TOKEN`, it answers only programs on this machine."""
    require("fastapi", "serve")
    from microcrew.serve.app import make_app

    return make_app(crew, (token or os.environ.get("MICROCREW_TOKEN", "")).strip())


def serve(crew: Crew, *, host: str = "127.0.0.1", port: int = 8080, token: str | None = None) -> None:
    """Serve a crew until SIGTERM or Ctrl-C. Any address but loopback needs a token. Port 0 takes a free one."""
    require("uvicorn", "serve")
    app = create_app(crew, token=token)
    from microcrew.serve.server import run_server

    run_server(app, host, port)
