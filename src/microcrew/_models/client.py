"""`ModelClient.request`: getting a model's reply. The request is paced, posted and read here."""

from __future__ import annotations

import asyncio
import functools
import json
import math
import time
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from microcrew import _sync
from microcrew._messages import Charge, Message, ModelRequest, NodePath, Reply, Usage, pictures_in, size
from microcrew._models import transport
from microcrew._models.conversation import attached, by_text_protocol
from microcrew._models.failures import Failure, classify
from microcrew._models.formats import Decoded, to_json
from microcrew._models.llm import LLM, Endpoint, InProcessLLM, LLMLike, ServiceState, choose, listed, named_model
from microcrew._models.pacing import Ticket
from microcrew._models.replies import Deltas, normalised
from microcrew._models.retry import CUT_OFF, LARGE_MAX_TOKENS, GaveUp, Retry, too_large
from microcrew.errors import ConfigError, ModelError, ModelTimeout, ModelUnavailable, describe
from microcrew.events import Emit, FellBack, Notice, TextDelta, Waiting

if TYPE_CHECKING:
    from microcrew._core.waves import BatchedCall

BATCH_PRICE = 0.5  # Of the live one.
# The services' words for why a reply is not whole, in OpenTelemetry's terms.
_ENDINGS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal"), "content_filter"),
    **dict.fromkeys(("schema_enforcement_failed", "error", "incomplete", "abort"), "error"),
}


def uses_batches(llms: Iterable[LLMLike]) -> bool:
    return any(isinstance(one, LLM) and one.batch for llm in llms if llm is not None for one in listed(llm))


def refuse_batches(llms: Iterable[LLMLike], where: str) -> None:
    if uses_batches(llms):
        raise ConfigError(f"A batch can take a day, so batch=True can't be used {where}. Leave it out there.")


class ModelClient:
    """The models of one run. With `deltas`, replies are streamed."""

    def __init__(self, deltas: bool = False) -> None:
        self.deltas = deltas
        self._endpoints: dict[object, list[Endpoint]] = {}
        self._cooldowns: dict[ServiceState, GaveUp] = {}  # The models that are passed over for now.
        self._switches: set[tuple[NodePath, Endpoint, str]] = set()
        self._announced = False

    def endpoints(self, llm: LLMLike) -> list[Endpoint]:
        """Those that a setting means, in the order in which they are tried."""
        key = llm if isinstance(llm, str | LLM | None) else tuple(listed(llm))
        if key not in self._endpoints:
            self._endpoints[key] = [Endpoint(one) for one in choose(llm)]
        return self._endpoints[key]

    def check(self, llms: Iterable[LLMLike], priced: bool = False) -> None:
        """Raise a `ConfigError` if a setting could never work, or if prices are needed and one is unknown."""
        for llm in {id(llm): llm for llm in llms}.values():
            usable = [endpoint for endpoint in self.endpoints(llm) if not endpoint.problem]
            if not usable:
                raise ConfigError("\n".join(endpoint.problem for endpoint in self.endpoints(llm)))
            for endpoint in usable if priced else ():
                endpoint.prices.check()

    def max_cost(self, llm: LLMLike, request: ModelRequest, priced: bool) -> tuple[int, float]:
        """The most tokens and dollars that a request is likely to cost."""
        read = math.ceil(size(request.messages, request.tools) / 2000) * 1000  # A token is rarely under two bytes.
        endpoints = [endpoint for endpoint in self.endpoints(llm) if not endpoint.problem]
        written = max(endpoint.llm.max_tokens or LARGE_MAX_TOKENS for endpoint in endpoints)
        usages = [Usage(read, written, 1), Usage(read + written, 0, 1)] if priced else []
        shares = {endpoint: BATCH_PRICE if endpoint.llm.batch else 1 for endpoint in endpoints}
        costs = [(one.prices.charged(usage).cost or 0.0) * shares[one] for one in endpoints for usage in usages]
        return read + written, max(costs, default=0.0)

    async def request(
        self, llm: LLMLike, request: ModelRequest, emit: Emit, batched: BatchedCall | None = None
    ) -> Reply:
        """The reply of the first model in the list that gives one."""
        endpoints = self.endpoints(llm)
        if llm is None and endpoints[0].provider.embedded and not (self._announced or named_model()):
            self._announced = True
            emit(Notice, "No model is set, so the embedded one runs on this machine. Set llm= to choose another.")
        errors: list[ModelError | ConfigError] = []
        for place, endpoint in enumerate(endpoints, 1):
            fallback = next((later for later in endpoints[place:] if not later.problem), None)
            try:
                return await self._request_from(endpoint, request, emit, fallback is not None, batched)
            except (ModelError, ConfigError) as error:
                errors.append(error)
            switch = (request.path, endpoint, str(errors[-1]))
            if fallback and switch not in self._switches:  # A model that is only passed over again is no news.
                self._switches.add(switch)
                emit(FellBack, endpoint.name, fallback.name, str(errors[-1]))
        raise _as_one(errors)

    async def _request_from(
        self, endpoint: Endpoint, request: ModelRequest, emit: Emit, has_fallback: bool, batched: BatchedCall | None
    ) -> Reply:
        """One model's reply. This is the only loop that sends a request again, and `Retry` says when and how."""
        if endpoint.problem:
            raise ConfigError(endpoint.problem)
        cooldown = self._cooldowns.get(endpoint.state)
        if cooldown and time.monotonic() < cooldown.until and (has_fallback or cooldown.kind == "quota_exhausted"):
            raise cooldown.error()
        if request.can_shrink and 0 < endpoint.provider.room < size(request.messages, request.tools):
            return too_large(endpoint, endpoint.provider.room)
        if endpoint.provider.capabilities_path and endpoint.state.parameters is None:
            await _look_up_model(endpoint)
        retry = Retry(endpoint, emit, has_fallback)
        while True:
            readable = request
            if request.has_attachments and not isinstance(endpoint.llm, InProcessLLM):
                readable = await endpoint.documents.readable(request, has_fallback or endpoint.sees)
            sending = _Request(endpoint, readable, retry, emit, self.deltas, batched)
            outcome: Reply | Failure
            try:
                refused_size, refusal = endpoint.too_large.pop(request.path, (0, None))
                if refusal and refused_size == size(readable.messages, ()):  # The agent found nothing to leave out.
                    raise refusal
                outcome = await sending.reply()
            except Failure as failure:
                outcome = failure  # It is raised outside this block, so that no chain of errors leaks the API key.
            decision = await retry.after(readable, outcome)
            if isinstance(decision, GaveUp):
                self._cooldowns[endpoint.state] = decision
                raise decision.error()
            if decision:
                return decision if decision.room else sending.finished(decision)


def _as_one(errors: list[ModelError | ConfigError]) -> Exception:
    if len(errors) == 1:
        return errors[0]
    message = "\n  ".join(["No model in the list gave a reply.", *map(str, errors)])
    if all(isinstance(error, ModelTimeout) for error in errors):
        return ModelTimeout(message)
    if all(isinstance(error, ModelUnavailable | ConfigError) for error in errors):
        return ModelUnavailable(message)
    return ModelError(message)


class _Request:
    """One try at a reply. What the service does wrong is raised as a `Failure`."""

    def __init__(
        self,
        endpoint: Endpoint,
        request: ModelRequest,
        retry: Retry,
        emit: Emit,
        streamed: bool,
        batched: BatchedCall | None,
    ) -> None:
        self.endpoint, self.request, self.retry, self.emit, self.streamed = endpoint, request, retry, emit, streamed
        self.protocol, self.batched = endpoint.tool_protocol, batched
        self.deltas: Deltas | None = None

    def reply(self) -> Awaitable[Reply]:
        """Tools go as the service's own, or as text in the prompt, or with guidance for a small model."""
        if self.protocol == "native":
            return self._send(self.retry.with_cached_tools(self.request), {})
        if self.protocol == "text":
            return by_text_protocol(self.request, self._send)
        from microcrew._models.guidance import guided_reply

        return guided_reply(self.request, self._send, self.endpoint)

    def finished(self, reply: Reply) -> Reply:
        """The reply, with its reasoning, its calls and its answer each in their own field."""
        endpoint = self.endpoint
        message = normalised(reply.message, self.request, endpoint.provider.think_tag)
        if not message.tool_calls:
            endpoint.encoded.pop(self.request.path, None)
        if self.deltas and not reply.problem:
            self.deltas.finish(message.content)
        reason = reply.finish_reason or ("tool_call" if message.tool_calls else "stop")
        by_text, guided = self.protocol != "native", self.protocol == "guided"
        return Reply(message, reply.usage, reply.problem, endpoint.name, by_text, reason, guided=guided)

    async def _send(self, request: ModelRequest, extra: dict[str, Any], /, tokens: list[Any] | None = None) -> Reply:
        """Post a request once, when the rate limit allows."""
        endpoint = self.endpoint
        if request.has_attachments and not endpoint.may_see:
            raise Failure("no_vision", "was given a picture, or a PDF with a scanned page")
        streamed = self.streamed and tokens is None
        if self.streamed:
            show = functools.partial(self.emit, TextDelta)
            self.deltas = Deltas(show, bool(self.request.tools), endpoint.provider.think_tag)
        if self.batched and self.batched.goes_by_batch(endpoint):
            return await self._by_batch(self.batched.send(endpoint, self.retry.body_for(request, extra, False)))
        if endpoint.llm.batch:
            refuse_batches([endpoint.llm], "for this request")
        if isinstance(endpoint.llm, InProcessLLM):
            return self._from_this_process(await endpoint.llm.reply(request))
        if endpoint.provider.embedded and not endpoint.address.url:
            from microcrew._models import local

            endpoint.aim(*await _sync.call(local.start, endpoint.model))

        body = self.retry.body_for(request, extra, streamed)
        http = await transport.client_for(endpoint.provider, endpoint.address, endpoint.network)
        limiter, ticket = endpoint.state.limiter, self._ticket(request, body)
        await limiter.admit(ticket, lambda wait: self.emit(Waiting, endpoint.name, wait), self.retry.is_retry)
        headers: Mapping[str, str] = {}
        usage = None
        try:
            async with asyncio.timeout(endpoint.timeout):
                own_headers = await endpoint.credentials.headers()
                async with http.post(endpoint.address.full_url, own_headers, body) as response:
                    headers = response.headers
                    said = await self._receive(response)
            if tokens is not None:
                tokens += said.logprobs
            reply = self._as_reply(said)
            usage = reply.usage
            return reply
        except TimeoutError:
            failure = Failure("timeout", f"did not finish its reply within {endpoint.timeout:g} s")
        except transport.Unreachable as error:
            failure = error.as_failure(endpoint.address.url, endpoint.credentials.scrub)
        except Failure as error:
            failure = error
        finally:
            limiter.settle(ticket, headers, usage)
        if failure.kind == "limited":
            failure.delay = limiter.refuse(ticket, failure.delay)
        raise failure

    async def _by_batch(self, result: Awaitable[tuple[int, Any]]) -> Reply:
        self.endpoint.encoded.pop(self.request.path, None)  # With thousands waiting, memory counts more than time.
        status, body = await result
        reply = self._as_reply(await self._receive(transport.Response.of(status, to_json(body))))
        cost = reply.usage.cost
        charges = () if cost is None else (Charge(dollars=cost * BATCH_PRICE),)
        return replace(reply, usage=replace(reply.usage, charges=charges))

    def _from_this_process(self, reply: Reply) -> Reply:
        if self.deltas:
            self.deltas.feed(reply.message.content)
        return reply if reply.usage.charges else replace(reply, usage=self.endpoint.prices.charged(reply.usage))

    def _ticket(self, request: ModelRequest, body: bytes) -> Ticket:
        """The rate limiter weighs a request by its text, without the JSON around it, and by its pictures."""
        text_size, pictures = len(body) - 30 * (len(request.messages) + 1), 0
        if request.has_attachments:
            text_size -= sum(len(attachment.data) for attachment in attached(request)) * 4 // 3
            pictures = pictures_in(attached(request))
        return Ticket(max(16, text_size), self.retry.limit.tokens, pictures)

    async def _receive(self, response: transport.Response) -> Decoded:
        scrub = self.endpoint.credentials.scrub

        def checked(body: Any) -> Any:
            if response.status != 200 or _is_error(body):
                raise classify(response.status, response.headers, body, scrub, self.request)
            return body

        try:
            if not response.is_stream:
                return self.endpoint.format.decode(checked(_parsed(await response.text())))
            stream = self.endpoint.format.Stream()
            async for piece in response.pieces():
                text = stream.feed(checked(piece))
                if text and self.deltas:
                    self.deltas.feed(text)
            if not stream.ended:
                raise Failure("transient", "broke off its reply")
            return self.endpoint.format.decode(checked(stream.body()))
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            cause = scrub(describe(error))
        raise Failure("transient", f"sent a reply that can't be read ({cause})")

    def _as_reply(self, said: Decoded) -> Reply:
        calls, opaque = tuple(said.calls), said.opaque or None
        issuer = self.endpoint.issuer if opaque or any(call.opaque for call in calls) else ""
        message = Message("assistant", said.text, calls, reasoning=said.reasoning, opaque=opaque, issuer=issuer)
        ending = str(said.ending).lower().partition(":")[0]
        reason, problem = _ENDINGS.get(ending, ""), ""
        if reason:
            problem = CUT_OFF if reason == "length" else f"The service stopped your reply ({ending})."
        usage = self.endpoint.prices.charged(said.usage, said.cache_writes or 0)
        return Reply(message, usage, problem, finish_reason=reason)


def _is_error(body: Any) -> bool:
    """Whether a body, or a piece of a stream, reports an error although its status was 200."""
    if not isinstance(body, dict) or body.get("error"):
        return True
    return not body.get("choices") and bool(body.get("detail") or isinstance(body.get("message"), str))


def _parsed(text: str) -> Any:
    try:
        return transport.from_json(text)
    except ValueError:
        if text.lstrip().startswith("{") and '"choices"' in text:  # half a reply, whose words are no error's
            raise
        return text


async def _look_up_model(endpoint: Endpoint) -> None:
    """Ask Ollama for the model's size, and whether it can see. It would drop a picture, and answer all the same."""
    client = await transport.client_for(endpoint.provider, endpoint.address, endpoint.network)
    url, body = endpoint.address.url + endpoint.provider.capabilities_path, to_json({"model": endpoint.model})
    # If anything is wrong, the request itself will say what.
    with suppress(transport.Unreachable, Failure, TimeoutError, ValueError, LookupError, TypeError):
        async with asyncio.timeout(transport.CONNECT):
            async with client.post(url, await endpoint.credentials.headers(), body) as response:
                facts = json.loads(await response.text())
        endpoint.state.sees = "vision" in facts["capabilities"]
        endpoint.state.parameters = (facts.get("model_info") or {}).get("general.parameter_count") or 0
