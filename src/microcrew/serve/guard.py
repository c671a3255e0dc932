"""What a request must pass before it reaches a route, and the end of one whose client has left."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from fastapi import Depends
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from microcrew._values import valid_unicode
from microcrew.remote import HOPS_HEADER, hops
from microcrew.serve.dispatch import Caller, digest
from microcrew.serve.schemas import ATTACHED
from microcrew.serve.service import Hook, call_hook

MAX_BODY = 2**20  # bytes
MAX_UPLOAD = 32 * 2**20  # bytes, on the routes that take attachments
MAX_HOPS = 5
MAX_ID = 255  # characters, of a user's id or an Idempotency-Key
OPEN = ("/", "/health", "/docs", "/openapi.json")
UPLOADS = ("/agent", "/invoke", "/runs", "/v1/chat/completions", "/a2a")

# In a data URL, or an A2A part.
_ENCODED_FILE = re.compile(rf'("{ATTACHED.pattern}|"(raw|bytes)": ?")[\w+/=\\]+'.encode())


async def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.microcrew_caller
    return caller


KnownCaller = Annotated[Caller, Depends(caller_of)]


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
    """Finds out who calls, and runs each request as a task of its own, which is cancelled if the client leaves."""

    def __init__(self, app: ASGIApp, token: str, identify: Hook | None, on_request: Callable[[], None]) -> None:
        self.app, self._token, self._identify, self._on_request = app, token, identify, on_request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._on_request()
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path in OPEN or path.startswith("/docs/files/"):
            return await self.app(scope, receive, send)
        request = Request(scope)
        limit = MAX_UPLOAD if path in UPLOADS else MAX_BODY
        try:
            request.state.microcrew_caller = caller = await self._admit(request)
            if int(request.headers.get("content-length", 0)) > limit:  # the middleware's own refusal is no JSON
                raise _too_large()
        except HTTPException as error:
            return await refusal(error)(scope, receive, send)
        hops.set(caller.hops)
        return await RequestBodyLimitMiddleware(self._until_left, limit)(scope, receive, send)

    async def _admit(self, request: Request) -> Caller:
        if self._token:
            _check_token(request, self._token)
        elif not self._identify:
            _check_is_local(request)
        user = await _user(self._identify, request) if self._identify else None
        if request.headers.get("microcrew-user", digest(user)) != digest(user):  # The page says whose chat it shows.
            raise HTTPException(412, "Someone else has signed in since this page was opened. Reload it.")
        key = request.headers.get("idempotency-key", "").strip()
        if len(key) > MAX_ID:
            raise HTTPException(400, f"An Idempotency-Key has at most {MAX_ID} characters. A UUID makes a good one.")
        return Caller(user, key or None, _hops(request), request)

    async def _until_left(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _body(Request(scope, receive))
        except HTTPException as error:
            return await refusal(_too_large() if error.status_code == 413 else error)(scope, receive, send)
        except ClientDisconnect:
            return None
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        delivery = Request(scope).state.microcrew_caller.delivery

        async def deliver(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await delivery.confirm()

        work = asyncio.ensure_future(self.app(scope, inbox.get, deliver))
        left = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            if not delivery.sent.is_set():
                work.cancel()
        with suppress(asyncio.CancelledError):
            await work
        return None


async def _user(identify: Hook, request: Request) -> str:
    user = await call_hook("identify", identify, request)
    if user is None or user is False or user == "":
        advice = "The service does not know who you are. Sign in, or send your credentials."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
    if user is True or not isinstance(user, str | int | uuid.UUID) or len(str(user)) > MAX_ID:
        raise HTTPException(500, f"identify must return an id of at most {MAX_ID} characters, or None.")
    return str(user)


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
    count = request.headers.get(HOPS_HEADER, "0")
    if not re.fullmatch(r"[0-9]{1,9}", count):
        raise HTTPException(400, f"The header {HOPS_HEADER} must be a whole number.")
    if int(count) > MAX_HOPS:
        advice = f"Services may call each other at most {MAX_HOPS} hops deep. Answer with what you have."
        raise HTTPException(508, advice)
    return int(count)


async def _body(request: Request) -> bytes:
    body = await request.body()
    if len(body) > MAX_BODY and len(_ENCODED_FILE.sub(b"", body)) > MAX_BODY:
        raise _too_large()
    if body and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as JSON, with the header `Content-Type: application/json`.")
    return body


def _too_large() -> HTTPException:
    limits = f"{MAX_BODY:,} bytes, or {MAX_UPLOAD:,} with attachments"
    return HTTPException(413, f"The body is over the limit of {limits}. Send less.")
