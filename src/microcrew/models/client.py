"""Getting a usable reply: the choice of protocol, retries, and fallbacks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from microcrew.models.failures import Failure
from microcrew.models.llm import LLMLike, choose
from microcrew.models.providers import LOCAL
from microcrew.models.reading import tidy
from microcrew.models.route import Route
from microcrew.models.text_protocol import converse
from microcrew.records.calls import ModelCall
from microcrew.records.errors import ModelError, ModelTimeout
from microcrew.records.events import FellBack, Notice, Retrying, TextDelta
from microcrew.records.messages import Reply

Notify = Callable[..., None]  # takes an event's class, then its own fields


class Models:
    """The models of one run. With `deltas`, replies are streamed."""

    def __init__(self, deltas: bool = False) -> None:
        self.deltas = deltas
        self._chains: dict[Any, list[Route]] = {}
        self._announced = False

    def chain(self, llm: LLMLike) -> list[Route]:
        """The routes that a setting means, in the order in which they are tried."""
        key = tuple(llm) if isinstance(llm, list) else llm
        if key not in self._chains:
            self._chains[key] = [one._route() for one in choose(llm)]
        return self._chains[key]

    def check(self, llms: Iterable[LLMLike]) -> None:
        """Raise a `ConfigError` before a run starts, if one of its settings could never work."""
        for llm in {id(llm): llm for llm in llms}.values():
            self.chain(llm)[-1].check()

    async def complete(self, llm: LLMLike, call: ModelCall, notify: Notify) -> Reply:
        routes = self.chain(llm)
        if llm is None and routes[0].provider is LOCAL and not self._announced:
            self._announced = True
            notify(Notice, "No model is set, so the embedded one runs on this machine. Set llm= to choose another.")
        for route, following in zip(routes, routes[1:], strict=False):
            try:
                return await self._complete(route, call, notify)
            except ModelError as error:
                notify(FellBack, route.name, following.name, str(error))
        return await self._complete(routes[-1], call, notify)

    async def _complete(self, route: Route, call: ModelCall, notify: Notify) -> Reply:
        on_text = (lambda text: notify(TextDelta, text)) if self.deltas else None

        async def send(call: ModelCall, extra: dict[str, Any]) -> Reply:
            for attempt in range(4):
                try:
                    return await route.request(call, extra, on_text, lambda headers: None)
                except Failure as failure:
                    if failure.kind != "transient" or attempt == 3:
                        raise (ModelTimeout if failure.kind == "timeout" else ModelError)(
                            f"{route.name} {failure}"
                        ) from None
                    notify(Retrying, route.name, str(failure), 0.25 * 2**attempt)
                    await asyncio.sleep(0.25 * 2**attempt)
            raise AssertionError

        by_text = route.by_text
        reply = await (converse(call, send, route.provider is LOCAL) if by_text else send(call, {}))
        message = tidy(reply.message, [tool.name for tool in call.tools])
        return replace(reply, message=message, model=route.name, by_text=by_text)
