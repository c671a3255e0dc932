"""What a request must pass before it reaches a route, and the end of one whose client has left."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import re
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from microcrew.records.codec import valid_unicode
from microcrew.remote import HOPS_HEADER, hops

MAX_BODY = 2**20  # bytes
MAX_HOPS = 5
OPEN = ("/health", "/docs", "/openapi.json")


def refusal(error: HTTPException) -> JSONResponse:
    """Every error has the form that chat clients can show."""
    return JSONResponse({"error": {"message": valid_unicode(error.detail)}}, error.status_code, error.headers)


def is_loopback(host: str, a_name: bool = False) -> bool:
    """`a_name` is the verdict on what is neither `localhost` nor an IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return a_name


class Guard:
    """Runs each request as a task of its own, which is cancelled if the client leaves."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].removeprefix(scope.get("root_path", "")) in OPEN:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            _check_token(request, self._token) if self._token else _check_is_local(request)
            hops.set(_hops(request))
            body = await _body(request)
        except HTTPException as error:
            return await refusal(error)(scope, receive, send)
        except ClientDisconnect:
            return None
        return await self._until_left(scope, body, receive, send)

    async def _until_left(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self.app(scope, inbox.get, send))
        left = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
        with suppress(asyncio.CancelledError):
            await work


def _check_token(request: Request, token: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (hmac.compare_digest(given.strip().encode("latin-1"), token.encode()) and scheme.lower() == "bearer"):
        advice = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _check_is_local(request: Request) -> None:
    """With no token, keep out other machines, and web pages that a browser on this one has open."""
    host = request.headers.get("host", "").lower()
    name = re.sub(r":\d+$", "", host).strip("[]")
    own = (request.scope.get("server") or [""])[0]  # an IP address; a name comes only from a client in this process
    # A page can point its own domain at 127.0.0.1, and then has our origin in all but the Host header.
    if not (is_loopback(own, a_name=True) and (is_loopback(name) or name == own)):
        raise HTTPException(403, "With no token, this service answers only as localhost. Set MICROCREW_TOKEN.")
    if request.headers.get("origin", f"://{host}").partition("://")[2] != host:
        raise HTTPException(403, "With no token, a page on another origin is refused. Set MICROCREW_TOKEN.")


def _hops(request: Request) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", count := request.headers.get(HOPS_HEADER, "0")):
        raise HTTPException(400, f"The header {HOPS_HEADER} must be a whole number.")
    if int(count) > MAX_HOPS:
        raise HTTPException(
            508, f"Services may call each other at most {MAX_HOPS} hops deep. Answer with what you have."
        )
    return int(count)


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY:,} bytes. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise too_large
    if body and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as JSON, with the header `Content-Type: application/json`.")
    return bytes(body)
