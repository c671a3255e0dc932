"""What to do after a failed request. This is the only place that decides to try again."""

from __future__ import annotations

import asyncio
import math
import random
import re
import time
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from microcrew._messages import UNREPORTED, Message, ModelRequest, Reply, ToolSpec, Usage, size
from microcrew._models import providers
from microcrew._models.conversation import largest_part
from microcrew._models.failures import Failure
from microcrew._models.formats import body_of, signature
from microcrew._models.llm import Endpoint
from microcrew._models.providers import Workaround
from microcrew._models.replies import normalised
from microcrew.errors import ModelError, ModelTimeout, ModelUnavailable
from microcrew.events import Emit, Retrying

BACKOFF = 0.25  # Seconds before the first retry. It doubles each time, so six retries take about 15 s.
RETRIES = {"transient": 6, "limited": 10}
RETRIES_BEFORE_FALLBACK = 3
# Seconds for which a run passes over a model that failed in this way, if another is listed after it.
COOLDOWNS = {
    "transient": 30,
    "timeout": 30,
    "limited": 30,
    "quota_exhausted": math.inf,
    "missing": math.inf,
    "denied": math.inf,
}
SURELY_FITS = 10_000  # Bytes of a request that any model's window holds.
MUCH_LONGER = 2_000  # Bytes by which a request must exceed all that were answered, for its length to be suspected.
CUT_OFF = "Your reply was cut off at the length limit. Keep it shorter."
_ERRORS = {
    "timeout": ModelTimeout,
    "quota_exhausted": ModelUnavailable,
    "missing": ModelUnavailable,
    "denied": ModelUnavailable,
}
_jitter = random.Random()  # It is not the shared generator, which the user may have seeded.


class GaveUp(NamedTuple):
    """A model has failed for good. `until` is when it is worth asking again."""

    kind: str
    message: str
    until: float

    def error(self) -> ModelError:
        return _ERRORS.get(self.kind, ModelError)(self.message)


class Retry:
    """All that one request has learnt over its tries at one model."""

    def __init__(self, endpoint: Endpoint, emit: Emit, has_fallback: bool) -> None:
        self.endpoint, self.emit, self.has_fallback = endpoint, emit, has_fallback
        self.is_retry = False
        self._length = 0  # The bytes of the latest try.
        self._failed: Counter[str] = Counter()
        self._discarded = Usage()  # What was paid for the replies that were asked for again.
        self._cached_tools: tuple[ToolSpec, ...] | None = None
        self._start_over()

    def _start_over(self) -> None:
        """Forget the workarounds that were tried and did not help."""
        self._limit: OutputLimit | None = None
        self._tried: frozenset[Workaround] = frozenset()
        self._latest: Workaround | None = None
        self._last_words = ""
        self._cut_off: Reply | None = None
        self._sent: tuple[ModelRequest, dict[str, Any], bool] | None = None

    @property
    def limit(self) -> OutputLimit:
        self._limit = self._limit or OutputLimit(self.endpoint)
        return self._limit

    def body_for(self, request: ModelRequest, extra: dict[str, Any], stream: bool, *more: Workaround) -> bytes:
        """The body of the next try, with each workaround that this model is known to need, and those being tried."""
        self._sent, endpoint = (request, extra, stream), self.endpoint
        learnt = (one for one, value in endpoint.state.needs if value == self._value_for(one, request))
        needed = frozenset((*endpoint.provider.workarounds, *learnt, *self._tried, *more))
        body = body_of(endpoint, request, extra, needed, self.limit.tokens, stream)
        self._length = len(body)
        return body

    def with_cached_tools(self, request: ModelRequest) -> ModelRequest:
        """A cached prompt opens with the tools, so a final turn leaves them there unless the model then calls one."""
        if self._cached_tools is None:
            earlier = self.endpoint.cached_tools.pop(request.path, ())
            is_final = not (request.tools or request.schema) and any(one.tool_calls for one in request.messages)
            self._cached_tools = earlier if is_final else ()
        return replace(request, tools=self._cached_tools) if self._cached_tools else request

    async def after(self, request: ModelRequest, outcome: Reply | Failure) -> Reply | GaveUp | None:
        """The reply to take, or why there will be none, or None to try again."""
        if isinstance(outcome, Reply):
            self._remember_latest()
            self.endpoint.state.longest = max(self.endpoint.state.longest, self._length)
            if self._sent:
                self.limit.worked()
            return self._after_reply(request, outcome)
        if outcome.words != self._last_words:  # The last workaround has helped, and this is another complaint.
            self._remember_latest()
        if outcome.kind == "cut_off":
            return self._after_reply(request, Reply(Message("assistant"), problem=CUT_OFF, finish_reason="length"))
        if self._reworded(outcome):
            return None
        if self._cut_off and outcome.kind in ("overflow", "output_limit", "fatal"):  # No higher limit is to be had.
            return with_discarded(self._cut_off, self._discarded)
        self.endpoint.encoded.pop(request.path, None)
        if outcome.kind == "rejected":
            return with_discarded(_salvaged(outcome, request), self._discarded)
        return await self._after_failure(request, outcome)

    def _after_reply(self, request: ModelRequest, reply: Reply) -> Reply | None:
        endpoint, usage = self.endpoint, reply.usage
        if self._sent and reply.finish_reason == "length" and self.limit.rise(usage.input_tokens, usage.output_tokens):
            self._cut_off = reply
            self._going_on("cut its reply off", f"with {self.limit}")
            return None
        if self._cut_off:
            self._discarded += self._cut_off.usage
        if self._cached_tools and reply.message.tool_calls:
            self._cached_tools = ()
            self._discarded += usage
            self._start_over()
            self._going_on("called a tool in its final turn", "without the tools")
            return None
        if endpoint.provider.marks_cache and usage.cached_tokens and reply.message.tool_calls:
            endpoint.cached_tools[request.path] = request.tools
        return with_discarded(reply, self._discarded)

    def _reworded(self, failure: Failure) -> bool:
        """Say the same request in another way, if the refusal suggests one."""
        if not self._sent:
            return False
        self._latest, self._last_words = self._workaround_for(failure), failure.words
        if not self._latest and self.limit.fall(failure):
            self._going_on(str(failure), f"with {self.limit}")
            return True
        if not self._latest and failure.is_unexplained and not self._cut_off and self._changes(providers.NO_SCHEMA):
            self._latest = providers.NO_SCHEMA  # Each service has its own words for a schema that is too rich.
        if not self._latest:
            return False
        self._tried |= {self._latest}
        self._going_on(str(failure), self._latest.words)
        if failure.kind == "rejected":
            self._discarded += UNREPORTED
        return True

    async def _after_failure(self, request: ModelRequest, failure: Failure) -> Reply | GaveUp | None:
        endpoint, reason = self.endpoint, str(failure).rstrip(".")
        if failure.kind == "denied" and re.match("403(?!.*key)", failure.said) and await _key_works(endpoint):
            failure.kind = "policy"  # A firewall has refused this one request, and others may well pass.
        self._failed[failure.kind] += 1
        count = self._failed[failure.kind]
        self.is_retry = True
        if self._cut_off:
            self._discarded += self._cut_off.usage
        self._start_over()
        if another_way := _another_way(endpoint, request, failure, count, self.has_fallback):
            self.emit(Retrying, endpoint.name, f"{reason}. {another_way}")
        elif request.can_shrink and (room := self._room_for(request, failure)):
            endpoint.too_large[request.path] = (size(request.messages, ()), failure)
            return too_large(endpoint, room)
        elif count > min(RETRIES.get(failure.kind, 0), RETRIES_BEFORE_FALLBACK if self.has_fallback else math.inf):
            tries = f" ({count} tries)" if failure.kind in RETRIES else ""
            next_step = advice(failure, endpoint, request, self.has_fallback)
            message = f"{endpoint.name} {reason}{tries}. {next_step}".rstrip() + endpoint.hint
            rest = COOLDOWNS.get(failure.kind, 0)
            if failure.kind == "quota_exhausted" and failure.delay:
                rest = max(failure.delay, 60)
            return GaveUp(failure.kind, message, time.monotonic() + rest)
        elif failure.kind == "limited" or endpoint.llm.batch:  # The rate limiter does the waiting, or the next batch.
            self.emit(Retrying, endpoint.name, reason, failure.delay or 0.0)
        else:
            delay = max(BACKOFF * 2 ** (count - 1) * _jitter.uniform(0.8, 1.1), min(failure.delay or 0, 60))
            self.emit(Retrying, endpoint.name, reason, delay)
            await asyncio.sleep(delay)
        return None

    def _room_for(self, request: ModelRequest, failure: Failure) -> int:
        """How many bytes of prompt the model seems to take, with some left for its reply. 0 if less would not help."""
        sent = size(request.messages, request.tools)
        if failure.kind == "too_many_pictures":  # The old pictures are the first to be moved aside.
            return int(sent * 0.95)
        if failure.is_unexplained and self._length > max(self.endpoint.state.longest + MUCH_LONGER, SURELY_FITS):
            return sent // 2
        if failure.kind != "overflow" or (failure.sizes and (self.endpoint.llm.max_tokens or 0) >= failure.sizes[0]):
            return 0
        limit, requested = failure.sizes or (3, 4)
        return int(sent * min(limit / requested, 1) * 0.8)

    def _workaround_for(self, failure: Failure) -> Workaround | None:
        """The first that the refusal's words suggest, and that would change the request."""
        if failure.kind not in ("fatal", "transient", "missing", "attachment", "no_vision", "rejected"):
            return None
        for workaround in providers.suggested_by(failure.said):
            concerns_it = failure.kind != "rejected" or workaround is providers.CALLS_AS_TEXT
            if concerns_it and self._changes(workaround):
                return workaround
        return None

    def _changes(self, workaround: Workaround) -> bool:
        assert self._sent
        return self.body_for(*self._sent, workaround) != self.body_for(*self._sent)

    def _remember_latest(self) -> None:
        if not (self._latest and self._sent):
            return
        request = self._sent[0]
        if self._latest.scope == "messages":
            self.endpoint.stale |= {signature(message) for message in request.messages if message.issuer}
        else:
            self.endpoint.state.needs |= {(self._latest, self._value_for(self._latest, request))}

    def _value_for(self, workaround: Workaround, request: ModelRequest) -> str:
        llm = self.endpoint.llm
        values = {"schema": request.schema, "reasoning": llm.reasoning, "temperature": llm.temperature}
        return repr(values.get(workaround.scope))

    def _going_on(self, cause: str, how: str) -> None:
        self.is_retry = True
        self.emit(Retrying, self.endpoint.name, f"{cause.rstrip('.')}. Going on {how}.")


def too_large(endpoint: Endpoint, room: int) -> Reply:
    """It is recorded as any reply is, so that a resumed run makes room at the same point."""
    problem = "The conversation is too large for the model's window."
    return Reply(Message("assistant"), Usage(), problem, endpoint.name, finish_reason="error", room=room)


async def _key_works(endpoint: Endpoint) -> bool:
    """A refusal comes sooner than a reply does, so the requests that are in flight are waited for."""
    while endpoint.state.limiter.in_flight and not endpoint.state.longest:
        await asyncio.sleep(0.05)
    return bool(endpoint.state.longest)


def with_discarded(reply: Reply, discarded: Usage) -> Reply:
    """A call that was sent again counts once, with all the tokens that were paid for."""
    if not discarded.requests:
        return reply
    return replace(reply, usage=replace(discarded + reply.usage, requests=1))


def _another_way(endpoint: Endpoint, request: ModelRequest, failure: Failure, count: int, has_fallback: bool) -> str:
    """Change how the next turn is taken, if that can mend a failure, and say how."""
    if failure.kind == "no_tools" and endpoint.llm.tool_protocol == "auto" and count == 1:
        endpoint.state.has_tools = False
        return "Going on with the tools described in the prompt."
    if failure.kind in ("attachment", "no_vision", "overflow") and endpoint.documents.refuse(request):
        return "Going on with the text of each PDF."
    if failure.kind == "no_vision" and not has_fallback and (count == 1 or endpoint.sees):
        endpoint.sees = False
        return "Going on with the text of the pictures, and without those that tools returned."
    return ""


def _salvaged(failure: Failure, request: ModelRequest) -> Reply:
    """The reply in a generation that the service rejected. The engine validates it as it would any other."""
    names = [tool.name for tool in request.tools]
    said = normalised(Message("assistant", failure.written), request)
    if said.tool_calls and all(call.name in names and not call.problem for call in said.tool_calls):
        return Reply(said)
    was_a_call = said.content != failure.written.strip()
    if request.answer_schema and said.content and not said.tool_calls and (was_a_call or "tool" not in failure.said):
        return Reply(said)
    advice = f"The tools are: {', '.join(names)}." if names else "There are no tools to call: answer in plain text."
    problem = f"Your reply could not be used: {failure.words.rstrip('.')}. {advice}"
    return Reply(Message("assistant"), problem=problem, finish_reason="error")


# The cap on a reply's length: raising one that a service hides, and lowering one that it refuses.
#
# Services count a cap in full against the minute's limit before they generate. So a large one is sent only after a
# reply was cut off, and is kept for later requests only where the limit is far above it.

LARGE_MAX_TOKENS = 16_384  # tokens
SLACK = 100  # tokens left under a limit
_NAMES = {"max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "num_ctx"}


class OutputLimit:
    """The cap of one request, as it is tried again. `tokens` is what to send."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._state, self._usual = endpoint.state, endpoint.provider.max_tokens
        options = endpoint.llm.extra.get("options")
        settings = {*endpoint.llm.extra, *(options if isinstance(options, dict) else ())}
        self._set_by_user = bool(endpoint.llm.max_tokens or settings & _NAMES)
        self._may_rise = not (self._set_by_user or endpoint.provider.embedded)  # That one's window can't grow.
        self._too_few = 0  # tokens that were not enough
        self._fits_others = True
        self.tokens = endpoint.llm.max_tokens if self._set_by_user else self._state.roomy_cap or self._usual
        if self._state.output_limit:
            self.tokens = min(self.tokens or LARGE_MAX_TOKENS, self._state.output_limit)

    def rise(self, read: int | None, written: int | None) -> bool:
        """After a reply that was cut off at `written` tokens. False if no higher cap can be had."""
        if not self._may_rise:
            return False
        self._may_rise = False
        self._too_few = self.tokens or written or 0
        room = self._state.limiter.token_limit - (read or 0) - SLACK
        higher = int(min(LARGE_MAX_TOKENS, room, self._state.output_limit or LARGE_MAX_TOKENS))
        if higher < self._too_few * 1.1 + SLACK:
            return False
        self.tokens = higher
        return True

    def fall(self, failure: Failure) -> bool:
        """After a refusal. False if the cap is not its cause, or no lower one is worth trying."""
        lower = self._lower(failure)
        if lower is None:
            return False
        if lower > max(self._too_few, SLACK):
            self.tokens = lower
            return True
        if self._too_few or failure.kind != "overflow" or self.tokens == self._usual:
            return False
        self.tokens = self._usual  # A remembered cap leaves no room for this prompt.
        return True

    def _lower(self, failure: Failure) -> int | None:
        if failure.kind == "output_limit":
            allowed = int(failure.sizes[0] * 0.9) if failure.sizes else 1000
            refused = self.tokens or LARGE_MAX_TOKENS
            self._state.output_limit = allowed if allowed < refused else refused // 2
            return self._state.output_limit
        if afforded := re.search(r"can only afford (\d+)", failure.said):
            # OpenRouter wants credit for the whole cap. It may say 0 and still take a modest one.
            allowed = int(int(afforded[1]) * 0.9) or LARGE_MAX_TOKENS // 4
            return allowed if SLACK < allowed < (self.tokens or math.inf) else None
        if self._set_by_user or not self.tokens:
            return None
        if failure.kind == "overflow" and self.tokens != self._usual:
            self._fits_others = False
            limit, requested = failure.sizes or (0, self.tokens // 2)
            return self.tokens - (requested - limit) - SLACK
        if failure.kind == "fatal" and re.search(r"max.?\w*.?tokens|(output|completion) tokens", failure.said):
            named = [int(number) for number in re.findall(r"\b\d{4,}\b", failure.words.replace(",", ""))]
            return max((number for number in named if number < self.tokens), default=self.tokens // 2)
        return None

    def worked(self) -> None:
        cheap = (self.tokens or 0) * 4 < self._state.limiter.token_limit
        if cheap and self._fits_others and not self._set_by_user:
            self._state.roomy_cap = self.tokens

    def __str__(self) -> str:
        return f"a cap of {self.tokens:,} tokens" if self.tokens else "no cap on the reply"


# The next step for a user, when a model has failed for good.


def advice(failure: Failure, endpoint: Endpoint, request: ModelRequest, has_fallback: bool) -> str:
    provider = endpoint.provider
    later = "" if has_fallback else "Resume the run later, or list a fallback: llm=[first, second]."
    match failure.kind:
        case "quota_exhausted" if failure.delay:
            moment = time.strftime("%H:%M %Z", time.localtime(time.time() + min(failure.delay, 1e8)))
            return f"The limit resets in {math.ceil(failure.delay / 60):,} min, at {moment}. {later}"
        case "quota_exhausted":
            return f"The account's quota or credit is used up. {later}"
        case "overflow":
            return f"{largest_part(request, endpoint.llm.max_tokens)} Shrink that, or use a model with a higher limit."
        case "output_limit":
            return "No cap on the reply was low enough. Lower max_tokens, or use a model with a higher limit."
        case "missing" if provider.when_missing:
            return provider.when_missing.format(model=endpoint.model)
        case "missing" if provider.default_model:
            default = f"{provider.name}:{provider.default_model}"
            return f'Choose another model with llm= or MICROCREW_LLM. The current default is "{default}".'
        case "missing":
            return "Choose another model with llm= or MICROCREW_LLM. Check the address too."
        case "denied":
            return f"Check {endpoint.credentials.variable or 'LLM(..., api_key=...)'}, and what it may use."
        case "no_tools":
            return 'Leave tool_protocol at "auto", or set it to "text", to describe the tools in the prompt.'
        case "no_vision":
            return "This model can't see pictures. Use a vision model, with llm=, or microcrew[ocr] for their text."
        case "too_many_pictures":
            return "Send fewer pictures at once, or use a model that takes more. A PDF's scanned page counts as one."
        case "attachment":
            return "Check that the attached file opens, and is within this service's limits on size and number."
        case "policy":
            return "The service refuses this content. Change the task or its input, or use another model."
        case "timeout":
            return f"Allow more with LLM(..., timeout=...). {later}"
        case "transient" | "limited":
            return f"{provider.when_down if failure.kind == 'transient' else ''} {later}".strip()
    return "Check the model's name, address and settings."
