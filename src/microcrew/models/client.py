"""Getting a usable reply: the choice of protocol, retries, and fallbacks."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from microcrew.models.failures import Failure
from microcrew.models.llm import LLM, LLMLike, choose, listed
from microcrew.models.providers import LOCAL, OLLAMA
from microcrew.models.reading import Deltas, tidy
from microcrew.models.route import Route
from microcrew.models.text_protocol import converse
from microcrew.models.trimming import Cuts, largest_part
from microcrew.records.calls import Path
from microcrew.records.errors import ConfigError, ModelError, ModelTimeout
from microcrew.records.events import FellBack, Notice, Retrying, TextDelta, Waiting
from microcrew.records.messages import Message, ModelRequest, Reply

Notify = Callable[..., None]  # takes an event's class, then its own fields

BACKOFF = 0.25  # seconds before the first retry. It doubles each time, so six retries take about 15 s
RETRIES = {"transient": 6, "limited": 10}
RETRIES_BEFORE_FALLBACK = 3
# Seconds for which a run passes over a model that failed in this way, if another is listed after it.
REST = {"transient": 30, "timeout": 30, "limited": 30, "spent": math.inf, "missing": math.inf, "denied": math.inf}
_jitter = random.Random()  # not the shared generator, which the user may have seeded


class Models:
    """The models of one run. With `deltas`, replies are streamed."""

    def __init__(self, deltas: bool = False) -> None:
        self.deltas = deltas
        self._chains: dict[Any, list[Route]] = {}
        self._unusable: dict[Route, ConfigError] = {}
        self._resting: dict[int, tuple[float, str, str]] = {}  # by account: until when, the failure's kind, the error
        self._cuts: defaultdict[Route, Cuts] = defaultdict(Cuts)
        self._switches: set[tuple[Path, Route, str]] = set()
        self._announced = False

    def chain(self, llm: LLMLike) -> list[Route]:
        """The routes that a setting means, in the order in which they are tried."""
        key = llm if isinstance(llm, str | LLM | None) else tuple(listed(llm))
        if key not in self._chains:
            self._chains[key] = routes = [one._route() for one in choose(llm)]
            for route in routes:
                try:
                    route.check()
                except ConfigError as error:
                    self._unusable[route] = error
        return self._chains[key]

    def check(self, llms: Iterable[LLMLike], priced: bool = False) -> None:
        """Raise a `ConfigError` before a run starts, if one of its settings could never work."""
        for llm in {id(llm): llm for llm in llms}.values():
            if all(route in self._unusable for route in self.chain(llm)):
                raise ConfigError("\n".join(str(self._unusable[route]) for route in self.chain(llm)))

    async def complete(self, llm: LLMLike, call: ModelRequest, notify: Notify) -> Reply:
        """The reply of the first model in the chain that gives one."""
        routes = self.chain(llm)
        if llm is None and routes[0].provider is LOCAL and not self._announced:
            self._announced = True
            notify(Notice, "No model is set, so the embedded one runs on this machine. Set llm= to choose another.")
        errors: list[ModelError | ConfigError] = []
        for place, route in enumerate(routes, 1):
            spare = next((later for later in routes[place:] if later not in self._unusable), None)
            try:
                return await self._attempt(route, call, notify, spare is not None)
            except (ModelError, ConfigError) as error:
                errors.append(error)
            if spare and (switch := (call.path, route, str(errors[-1]))) not in self._switches:
                self._switches.add(switch)  # a model that is only passed over again is no news
                notify(FellBack, route.name, spare.name, str(errors[-1]))
        if len(errors) == 1:
            raise errors[0]
        kind = ModelTimeout if all(isinstance(error, ModelTimeout) for error in errors) else ModelError
        raise kind("\n  ".join(["No model in the list gave a reply.", *map(str, errors)]))

    async def _attempt(self, route: Route, call: ModelRequest, notify: Notify, has_spare: bool) -> Reply:
        """One model's reply, after as many requests as are worth sending."""
        if route in self._unusable:
            raise ConfigError(str(self._unusable[route]))
        until, kind, message = self._resting.get(id(route.account), (0, "", ""))
        if time.monotonic() < until and (has_spare or kind == "spent"):
            raise ModelError(message)
        failed: Counter[str] = Counter()
        while True:
            try:
                return await self._ask(route, self._cuts[route].apply(call), notify, retry=bool(failed))
            except Failure as error:
                failure = error  # what is raised outside this block has no chain, in which a key could hide
            if failure.kind == "slip":
                return replace(_salvaged(failure, call), model=route.name, by_text=route.by_text)
            failed[failure.kind] += 1
            count, reason = failed[failure.kind], f"{failure}".rstrip(".")
            if change := self._change(route, call, failure, count):
                notify(Retrying, route.name, f"{reason}. {change}")
            elif count > min(RETRIES.get(failure.kind, 0), RETRIES_BEFORE_FALLBACK if has_spare else math.inf):
                break
            elif failure.kind == "limited":
                notify(Retrying, route.name, reason, failure.delay)  # the limiter does the waiting, for everyone
            else:
                delay = max(BACKOFF * 2 ** (count - 1) * _jitter.uniform(0.8, 1.1), min(failure.delay or 0, 60))
                notify(Retrying, route.name, reason, delay)
                await asyncio.sleep(delay)
        tries = f" ({count} tries)" if failure.kind in RETRIES else ""
        advice = _advice(failure, route, self._cuts[route].apply(call), has_spare)
        message = f"{route.name} {reason}{tries}. {advice}".rstrip() + route.hint
        if rest := REST.get(failure.kind):
            rest = max(failure.delay, 60) if failure.kind == "spent" and failure.delay else rest
            self._resting[id(route.account)] = (time.monotonic() + rest, failure.kind, message)
        raise (ModelTimeout if failure.kind == "timeout" else ModelError)(message)

    async def _ask(self, route: Route, call: ModelRequest, notify: Notify, retry: bool) -> Reply:
        deltas, by_text = None, route.by_text

        async def send(sent: ModelRequest, extra: dict[str, Any], after: str = "") -> Reply:
            nonlocal deltas
            deltas = Deltas(partial(notify, TextDelta), bool(call.tools), after) if self.deltas else None
            on_wait = partial(notify, Waiting, route.name)
            return await route.request(sent, extra, deltas.feed if deltas else None, on_wait, retry)

        if by_text and route.provider is LOCAL:
            from microcrew.models import local

            reply = await local.converse(call, send, None, route.llm.max_tokens)
        else:
            reply = await (converse(call, send) if by_text else send(call, {}))
        # When it is asked for its final answer, a model is offered no tools, but may write a call all the same.
        names = [tool.name for tool in call.tools] or [m.name for m in call.messages if m.role == "tool"]
        message = tidy(reply.message, names)
        if deltas and not reply.problem:
            deltas.finish(message.content)
        return Reply(message, reply.usage, reply.problem, route.name, by_text)

    def _change(self, route: Route, call: ModelRequest, failure: Failure, count: int) -> str:
        """Change what will be sent next, if that can mend a failure, and say how."""
        if failure.kind == "setting":
            route.account.refused.add(failure.setting)
            return f"Going on without {failure.setting}."
        if failure.kind == "no_tools" and route.llm.tool_protocol == "auto" and count == 1:
            route.account.has_tools = False
            return "Going on with the tools described in the prompt."
        cut = failure.kind == "overflow" and self._cuts[route].cut(call, failure.words, route.llm.max_tokens, count)
        return f"Trimmed {cut:,} characters from tool results, oldest first." if cut else ""


def _salvaged(failure: Failure, call: ModelRequest) -> Reply:
    """The reply in a generation that the service rejected. The engine validates it as it would any other."""
    names = [tool.name for tool in call.tools]
    said = tidy(Message("assistant", failure.written), names)
    if said.tool_calls and all(one.name in names and not one.problem for one in said.tool_calls):
        return Reply(said)
    if call.schema and said.content and "tool" not in failure.words.lower():
        return Reply(said)
    advice = f"The tools are: {', '.join(names)}." if names else "There are no tools to call: answer in plain text."
    return Reply(Message("assistant"), problem=f"Your reply could not be used: {failure.words.rstrip('.')}. {advice}")


def _advice(failure: Failure, route: Route, call: ModelRequest, has_spare: bool) -> str:
    provider = route.provider
    later = "" if has_spare else "Resume the run later, or list a fallback: llm=[first, second]."
    match failure.kind:
        case "spent" if failure.delay:
            moment = time.strftime("%H:%M %Z", time.localtime(time.time() + min(failure.delay, 1e8)))
            return f"The limit resets in {math.ceil(failure.delay / 60):,} min, at {moment}. {later}"
        case "spent":
            return f"The account's quota or credit is used up. {later}"
        case "overflow":
            return f"{largest_part(call, route.llm.max_tokens)} Shrink that, or use a model with a higher limit."
        case "missing" if provider is OLLAMA:
            return f"Fetch it with `ollama pull {route.model}`, or choose another with llm= or MICROCREW_LLM."
        case "missing":
            default = provider.default_model and f'The current default is "{provider.name}:{provider.default_model}".'
            return f"Choose another model with llm= or MICROCREW_LLM. {default or 'Check base_url too.'}"
        case "denied":
            variable = provider.key_variables and not (route.llm.base_url or route.llm._api_key)
            return f"Check {provider.key_variables[0] if variable else 'LLM(..., api_key=...)'}, and what it may use."
        case "no_tools":
            return 'Leave tool_protocol at "auto", or set it to "text", to describe the tools in the prompt.'
        case "timeout":
            return f"Allow more with LLM(..., timeout=...). {later}"
        case "transient" if provider is OLLAMA:
            return f"Check that `ollama serve` is running, and OLLAMA_HOST. {later}"
    return later if failure.kind in RETRIES else "Check the model's name, address and settings."
