"""The routes of A2A. The SDK is slow to import, so that is left to the first request that needs it."""

import asyncio

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from microcrew.errors import ConfigError, require
from microcrew.serve.service import Service

CARD = "/.well-known/agent-card.json"


def a2a_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["A2A"])

    @routes.get(CARD)
    async def agent_card(request: Request) -> Response:
        """What the crew is and how to call it. It needs the extra `a2a`."""
        await _load()
        from microcrew.serve.a2a.handler import card_of

        # Any proxy is believed when it says https, since a client would otherwise send its token in the clear.
        forwarded = request.headers.get("x-forwarded-proto", "") + request.headers.get("forwarded", "")
        scheme = "https" if "https" in forwarded.lower() else request.url.scheme
        address = str(request.url.replace(scheme=scheme, query="")).removesuffix(CARD) + "/a2a"
        return card_of(service.crew, address, request.app.state.is_guarded)

    @routes.post("/a2a")
    async def json_rpc(request: Request) -> Response:
        """The JSON-RPC binding of A2A 1.0 and 0.3. A task is a run, and a context is a session."""
        await _load()
        from microcrew.serve.a2a.handler import respond

        return await respond(service, request)

    return routes


async def _load() -> None:
    try:
        await asyncio.to_thread(require, "a2a.server.routes", "a2a")
    except ConfigError as error:
        raise HTTPException(404, f"This service does not speak A2A. {error}") from None
