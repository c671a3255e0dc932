"""One request to a model: paced, posted and read, and said in another way if the service refuses it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from microcrew.models import changes, transport
from microcrew.models.attachments import attached, pictures_in
from microcrew.models.body import body_of
from microcrew.models.caps import Cap
from microcrew.models.changes import Change
from microcrew.models.conversation import signature
from microcrew.models.deltas import Deltas
from microcrew.models.failures import Failure, classify, is_error
from microcrew.models.formats import Decoded
from microcrew.models.pacing import Ticket
from microcrew.models.route import Route
from microcrew.records.errors import describe
from microcrew.records.events import Retrying, Waiting
from microcrew.records.messages import Message, ModelRequest, Reply
from microcrew.records.usage import UNREPORTED, Usage

Notify = Callable[..., None]  # takes an event's class, then its own fields

CUT_OFF = "Your reply was cut off at the length limit. Keep it shorter."
# The services' words for why a reply is not whole, in OpenTelemetry's terms.
_ENDINGS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal"), "content_filter"),
    **dict.fromkeys(("schema_enforcement_failed", "error", "incomplete", "abort"), "error"),
}


class Exchange:
    """Gets the reply to a request with `extra` in its body. What no change of it can mend is raised as a `Failure`."""

    def __init__(
        self, route: Route, request: ModelRequest, extra: dict[str, Any], notify: Notify, deltas: Deltas | None
    ) -> None:
        self.route, self.request, self.extra, self.notify, self.deltas = route, request, extra, notify, deltas
        self.attachments = attached(request)
        self.cap = Cap(route)
        self.is_retry = False
        self.discarded = Usage()  # what was paid for replies that were asked for again
        learnt = (change for change, value in route.account.needs if value == self._value_for(change))
        self.needed = frozenset((*route.provider.habits, *learnt))

    async def reply(self, is_retry: bool) -> Reply:
        self.is_retry = is_retry
        reply = await self._accepted()
        if reply.finish_reason == "length" and self.cap.rise(reply.usage.input_tokens, reply.usage.output_tokens):
            self._going_on("cut its reply off", f"with {self.cap}")
            try:
                cut_off, reply = reply, await self._accepted()
                self.discarded += cut_off.usage
            except Failure as failure:
                if failure.kind not in ("overflow", "output_limit", "fatal"):
                    raise
        return with_discarded(reply, self.discarded)

    async def _accepted(self) -> Reply:
        """Send the request, changed after each refusal, until the service takes it or no change is left."""
        change, last_words = None, ""
        while True:
            body = self._body(self.needed)
            try:
                reply = await self._send(body)
            except Failure as error:
                failure = error  # what is raised outside this block has no chain, in which a key could hide
            else:
                self._remember(change)
                self.cap.worked()
                return reply
            if failure.words != last_words:
                self._remember(change)
            if failure.kind == "cut_off":
                return Reply(Message("assistant"), problem=CUT_OFF, finish_reason="length")
            change, last_words = self._change_for(failure, body), failure.words
            if change:
                self.needed |= {change}
                self._going_on(str(failure), change.words)
            elif self.cap.fall(failure):
                self._going_on(str(failure), f"with {self.cap}")
            else:
                raise failure
            if failure.kind == "rejected":
                self.discarded += UNREPORTED

    def _body(self, needed: frozenset[Change]) -> bytes:
        return body_of(self.route, self.request, self.extra, needed, self.cap.tokens, self.deltas is not None)

    def _change_for(self, failure: Failure, refused: bytes) -> Change | None:
        if failure.kind not in ("fatal", "transient", "missing", "attachment", "blind", "rejected"):
            return None
        for change in changes.suggested_by(failure.said):
            concerns_it = failure.kind != "rejected" or change is changes.CALLS_AS_TEXT
            if concerns_it and self._body(self.needed | {change}) != refused:
                return change
        return None

    def _remember(self, change: Change | None) -> None:
        if change and change.scope == "messages":
            self.route.stale |= {signature(message) for message in self.request.messages if message.issuer}
        elif change:
            self.route.account.needs |= {(change, self._value_for(change))}

    def _value_for(self, change: Change) -> str:
        llm = self.route.llm
        values = {"schema": self.request.schema, "reasoning": llm.reasoning, "temperature": llm.temperature}
        return repr(values.get(change.scope))

    def _going_on(self, cause: str, how: str) -> None:
        self.is_retry = True
        self.notify(Retrying, self.route.name, f"{cause.rstrip('.')}. Going on {how}.")
        if self.deltas:
            self.deltas.restart()

    async def _send(self, body: bytes) -> Reply:
        """Post it once, when the rate limit allows."""
        route, limiter = self.route, self.route.account.limiter
        client = await transport.client_for(route.provider, route.address, route.network)
        base64_size = sum(len(attachment.data) for attachment in self.attachments) * 4 // 3
        json_size = 30 * (len(self.request.messages) + 1)
        ticket = Ticket(max(16, len(body) - base64_size - json_size), self.cap.tokens, pictures_in(self.attachments))
        await limiter.admit(ticket, lambda wait: self.notify(Waiting, route.name, wait), self.is_retry)
        headers: Mapping[str, str] = {}
        usage, seconds = None, route.llm.timeout or route.provider.timeout
        try:
            async with asyncio.timeout(seconds):
                own_headers = await route.credentials.headers()
                async with client.post(route.address.endpoint, own_headers, body) as response:
                    headers = response.headers
                    reply = self._as_reply(await self._receive(response))
            usage = reply.usage
            return reply
        except TimeoutError:
            failure = Failure("timeout", f"did not finish its reply within {seconds:g} s")
        except transport.Unreachable as error:
            failure = error.as_failure(route.address.url, route.credentials.scrub)
        except Failure as error:
            failure = error
        finally:
            limiter.settle(ticket, headers, usage)
        if failure.kind == "limited":
            failure.delay = limiter.refuse(ticket, failure.delay)
        raise failure

    async def _receive(self, response: transport.Response) -> Decoded:
        scrub = self.route.credentials.scrub

        def checked(body: Any) -> Any:
            if response.status != 200 or is_error(body):
                raise classify(response.status, response.headers, body, scrub, self.request)
            return body

        try:
            if not response.is_stream:
                return self.route.format.decode(checked(_parsed(await response.text())))
            stream = self.route.format.Stream()
            async for piece in response.pieces():
                text = stream.feed(checked(piece))
                if text and self.deltas:
                    self.deltas.feed(text)
            if not stream.ended:
                raise Failure("transient", "broke off its reply")
            return self.route.format.decode(checked(stream.body()))
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            cause = scrub(describe(error))
        raise Failure("transient", f"sent a reply that can't be read ({cause})")

    def _as_reply(self, said: Decoded) -> Reply:
        calls, opaque = tuple(said.calls), said.opaque or None
        issuer = self.route.issuer if opaque or any(call.opaque for call in calls) else ""
        message = Message("assistant", said.text, calls, reasoning=said.reasoning, opaque=opaque, issuer=issuer)
        ending = str(said.ending).lower().partition(":")[0]
        reason, problem = _ENDINGS.get(ending, ""), ""
        if reason:
            problem = CUT_OFF if reason == "length" else f"The service stopped your reply ({ending})."
        return Reply(message, self.route.prices.charged(said.usage, said.cache_writes or 0), problem, "", False, reason)


def with_discarded(reply: Reply, discarded: Usage) -> Reply:
    """A call that was sent again counts once, with all the tokens that were paid for."""
    if not discarded.requests:
        return reply
    return replace(reply, usage=replace(discarded + reply.usage, requests=1))


def _parsed(text: str) -> Any:
    try:
        return transport.from_json(text)
    except ValueError:
        if text.lstrip().startswith("{") and '"choices"' in text:  # half a reply, whose words are no error's
            raise
        return text
