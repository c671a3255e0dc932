"""`Models`: getting a reply from a list of models, with retries and fallbacks."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from microcrew.models.account import Account
from microcrew.models.advice import advice
from microcrew.models.attachments import attached
from microcrew.models.caps import ROOMY
from microcrew.models.exchange import Notify as Notify
from microcrew.models.failures import Failure
from microcrew.models.llm import LLM, LLMLike, StandIn, choose, listed, named_model
from microcrew.models.route import Route
from microcrew.models.trimming import size
from microcrew.models.turn import Turn
from microcrew.records.calls import Path
from microcrew.records.errors import ConfigError, ModelError, ModelTimeout, ModelUnavailable
from microcrew.records.events import FellBack, Notice, Retrying
from microcrew.records.messages import ModelRequest, Reply
from microcrew.records.usage import Usage

BACKOFF = 0.25  # seconds before the first retry. It doubles each time, so six retries take about 15 s
RETRIES = {"transient": 6, "limited": 10}
RETRIES_BEFORE_FALLBACK = 3
# Seconds for which a run passes over a model that failed in this way, if another is listed after it.
REST = {"transient": 30, "timeout": 30, "limited": 30, "spent": math.inf, "missing": math.inf, "denied": math.inf}
_ERRORS = {"timeout": ModelTimeout, "spent": ModelUnavailable, "missing": ModelUnavailable, "denied": ModelUnavailable}
_jitter = random.Random()  # not the shared generator, which the user may have seeded


class Models:
    """The models of one run. With `deltas`, replies are streamed."""

    def __init__(self, deltas: bool = False) -> None:
        self.deltas = deltas
        self._chains: dict[Any, list[Route]] = {}
        self._resting: dict[Account, tuple[float, str, str]] = {}  # until when, the failure's kind, and the error
        self._switches: set[tuple[Path, Route, str]] = set()
        self._announced = False

    def chain(self, llm: LLMLike) -> list[Route]:
        """The routes that a setting means, in the order in which they are tried."""
        key = llm if isinstance(llm, str | LLM | None) else tuple(listed(llm))
        if key not in self._chains:
            self._chains[key] = [Route(one) for one in choose(llm)]
        return self._chains[key]

    def check(self, llms: Iterable[LLMLike], priced: bool = False) -> None:
        """Raise a `ConfigError` if a setting could never work, or if prices are needed and one is unknown."""
        for llm in {id(llm): llm for llm in llms}.values():
            usable = [route for route in self.chain(llm) if not route.problem]
            if not usable:
                raise ConfigError("\n".join(route.problem for route in self.chain(llm)))
            for route in usable if priced else ():
                route.prices.check()

    def most_cost(self, llm: LLMLike, request: ModelRequest, priced: bool) -> tuple[int, float]:
        """The most tokens and dollars that a request is likely to cost, on any model in the chain."""
        read = math.ceil(size(request.messages, request.tools) / 2000) * 1000  # A token is rarely under two bytes.
        routes = [route for route in self.chain(llm) if not route.problem]
        written = max(route.llm.max_tokens or ROOMY for route in routes)
        usages = [Usage(read, written, 1), Usage(read + written, 0, 1)] if priced else []
        costs = [route.prices.charged(usage).cost or 0.0 for route in routes for usage in usages]
        return read + written, max(costs, default=0.0)

    async def complete(self, llm: LLMLike, request: ModelRequest, notify: Notify) -> Reply:
        """The reply of the first model in the chain that gives one."""
        routes = self.chain(llm)
        if llm is None and routes[0].provider.embedded and not (self._announced or named_model()):
            self._announced = True
            notify(Notice, "No model is set, so the embedded one runs on this machine. Set llm= to choose another.")
        errors: list[ModelError | ConfigError] = []
        for place, route in enumerate(routes, 1):
            spare = next((later for later in routes[place:] if not later.problem), None)
            try:
                return await self._ask(route, request, notify, spare is not None)
            except (ModelError, ConfigError) as error:
                errors.append(error)
            switch = (request.path, route, str(errors[-1]))
            if spare and switch not in self._switches:  # a model that is only passed over again is no news
                self._switches.add(switch)
                notify(FellBack, route.name, spare.name, str(errors[-1]))
        raise _as_one(errors)

    async def _ask(self, route: Route, request: ModelRequest, notify: Notify, has_spare: bool) -> Reply:
        """One model's reply, after as many tries as are worth making."""
        if route.problem:
            raise ConfigError(route.problem)
        until, kind, message = self._resting.get(route.account, (0, "", ""))
        if time.monotonic() < until and (has_spare or kind == "spent"):
            raise _ERRORS.get(kind, ModelError)(message)
        failed: Counter[str] = Counter()
        while True:
            readable = request
            if attached(request) and not isinstance(route.llm, StandIn):
                readable = await route.documents.readable(request)
            try:
                return await Turn(route, route.cuts.apply(readable), notify, self.deltas, bool(failed)).reply()
            except Failure as error:
                failure = error  # what is raised outside this block has no chain, in which a key could hide
            failed[failure.kind] += 1
            count, reason = failed[failure.kind], str(failure).rstrip(".")
            if another_way := _another_way(route, readable, failure, count, has_spare):
                notify(Retrying, route.name, f"{reason}. {another_way}")
            elif count > min(RETRIES.get(failure.kind, 0), RETRIES_BEFORE_FALLBACK if has_spare else math.inf):
                break
            elif failure.kind == "limited":
                notify(Retrying, route.name, reason, failure.delay)  # the limiter does the waiting, for everyone
            else:
                delay = max(BACKOFF * 2 ** (count - 1) * _jitter.uniform(0.8, 1.1), min(failure.delay or 0, 60))
                notify(Retrying, route.name, reason, delay)
                await asyncio.sleep(delay)
        tries = f" ({count} tries)" if failure.kind in RETRIES else ""
        next_step = advice(failure, route, route.cuts.apply(readable), has_spare)
        message = f"{route.name} {reason}{tries}. {next_step}".rstrip() + route.hint
        if failure.kind in REST:
            rest = max(failure.delay, 60) if failure.kind == "spent" and failure.delay else REST[failure.kind]
            self._resting[route.account] = (time.monotonic() + rest, failure.kind, message)
        raise _ERRORS.get(failure.kind, ModelError)(message)


def _another_way(route: Route, request: ModelRequest, failure: Failure, count: int, has_spare: bool) -> str:
    """Change how the next turn is taken, if that can mend a failure, and say how."""
    if failure.kind == "no_tools" and route.llm.tool_protocol == "auto" and count == 1:
        route.account.has_tools = False
        return "Going on with the tools described in the prompt."
    if failure.kind in ("attachment", "blind", "overflow") and route.documents.refuse(request):
        return "Going on with the text of each PDF."
    if failure.kind == "blind" and not has_spare and route.documents.leave_out_of_results(request):
        return "Going on without the pictures that tools returned, since it can't see."
    if failure.kind == "overflow" and (cut := route.cuts.cut(request, failure.sizes, route.llm.max_tokens, count)):
        return f"Trimmed {cut} from tool results, oldest first."
    return ""


def _as_one(errors: list[ModelError | ConfigError]) -> Exception:
    if len(errors) == 1:
        return errors[0]
    message = "\n  ".join(["No model in the list gave a reply.", *map(str, errors)])
    if all(isinstance(error, ModelTimeout) for error in errors):
        return ModelTimeout(message)
    if all(isinstance(error, ModelUnavailable | ConfigError) for error in errors):
        return ModelUnavailable(message)
    return ModelError(message)
