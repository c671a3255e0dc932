"""One turn of a conversation with one model: by native tool calls, by the text protocol, or guided."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from microcrew import bridge
from microcrew.models import text_protocol
from microcrew.models.attachments import attached
from microcrew.models.deltas import Deltas
from microcrew.models.exchange import Exchange, Notify, with_discarded
from microcrew.models.failures import Failure
from microcrew.models.llm import StandIn
from microcrew.models.route import Route
from microcrew.models.sight import sees
from microcrew.models.written_calls import tidy
from microcrew.records.events import Retrying, TextDelta
from microcrew.records.messages import Message, ModelRequest, Reply


class Turn:
    """One try at a reply. What the service does wrong is raised as a `Failure`."""

    def __init__(self, route: Route, request: ModelRequest, notify: Notify, streamed: bool, is_retry: bool) -> None:
        self.route, self.request, self.notify = route, request, notify
        self.streamed, self.is_retry = streamed, is_retry
        self.deltas: Deltas | None = None

    async def reply(self) -> Reply:
        route, by_text = self.route, self.route.by_text
        if attached(self.request) and not await sees(route):
            raise Failure("blind", "was given a picture, or a PDF with a scanned page")
        try:
            reply = await (self._by_text() if by_text else self._natively())
        except Failure as failure:
            route.encoded.pop(self.request.path, None)
            if failure.kind != "rejected":
                raise
            reply = _salvaged(failure, self.request)
        message = tidy(reply.message, self.request, route.provider.think_tag)
        if not message.tool_calls:
            route.encoded.pop(self.request.path, None)
        if self.deltas and not reply.problem:
            self.deltas.finish(message.content)
        reason = reply.finish_reason or ("tool_call" if message.tool_calls else "stop")
        return Reply(message, reply.usage, reply.problem, route.name, by_text, reason)

    async def _by_text(self) -> Reply:
        if not self.route.provider.embedded:
            return await text_protocol.converse(self.request, self._send)
        from microcrew.models import local

        llm = self.route.llm
        return await local.converse(self.request, self._send, self.route.model, llm.reasoning, llm.max_tokens)

    async def _natively(self) -> Reply:
        """A cached prompt opens with the tools, so a final turn leaves them there unless the model then calls one."""
        route, request = self.route, self.request
        earlier = route.cached_tools.pop(request.path, ())
        if earlier and not (request.tools or request.schema) and any(m.tool_calls for m in request.messages):
            first = await self._send(replace(request, tools=earlier), {})
            if not first.message.tool_calls:
                return first
            self.notify(Retrying, route.name, "called a tool in its final turn. Going on without the tools.")
            return with_discarded(await self._send(request, {}), first.usage)
        reply = await self._send(request, {})
        if route.provider.keeps_tools and reply.usage.cached_tokens and reply.message.tool_calls:
            route.cached_tools[request.path] = request.tools
        return reply

    async def _send(self, request: ModelRequest, extra: dict[str, Any], /, after: str = "") -> Reply:
        route = self.route
        if self.streamed:
            show = partial(self.notify, TextDelta)
            self.deltas = Deltas(show, bool(self.request.tools), after, route.provider.think_tag)
        if isinstance(route.llm, StandIn):
            reply = await route.llm.reply(request)
            if self.deltas:
                self.deltas.feed(reply.message.content)
            return reply if reply.usage.charges else replace(reply, usage=route.prices.charged(reply.usage))
        if route.provider.embedded and not route.address.url:
            from microcrew.models import local

            route.aim(*await bridge.call(local.start, route.model))
        return await Exchange(route, request, extra, self.notify, self.deltas).reply(self.is_retry)


def _salvaged(failure: Failure, request: ModelRequest) -> Reply:
    """The reply in a generation that the service rejected. The engine validates it as it would any other."""
    names = [tool.name for tool in request.tools]
    said = tidy(Message("assistant", failure.written), request)
    if said.tool_calls and all(call.name in names and not call.problem for call in said.tool_calls):
        return Reply(said)
    was_a_call = said.content != failure.written.strip()
    if request.answer_schema and said.content and not said.tool_calls and (was_a_call or "tool" not in failure.said):
        return Reply(said)
    advice = f"The tools are: {', '.join(names)}." if names else "There are no tools to call: answer in plain text."
    problem = f"Your reply could not be used: {failure.words.rstrip('.')}. {advice}"
    return Reply(Message("assistant"), problem=problem, finish_reason="error")
