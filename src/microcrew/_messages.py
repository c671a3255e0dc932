"""Plain data: what is said to a model and to a person, what comes back, and what it costs."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

from microcrew._attachments import Attachment
from microcrew._values import as_text, jsonable
from microcrew.errors import ConfigError


class Charge(NamedTuple):
    """Requests that cost the same a token. Either `dollars` is known, or `seller` and `model` say where to look."""

    seller: str = ""  # a provider's id in genai-prices, or a server's address
    model: str = ""
    band: int = 0  # A long prompt can cost more a token. Prompts in one band of sizes have one rate.
    requests: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    cache_reads: int = 0
    cache_writes: int = 0
    dollars: float = 0.0
    time: int = 0  # Rates change with the date and the hour. It is 0, for now, in what earlier releases stored.

    @property
    def cost(self) -> float | None:
        return _listed_cost(self) if self.model else self.dollars


def merged(charges: Iterable[Charge]) -> tuple[Charge, ...]:
    """One charge for each rate, so that a sum stays small however many requests it holds."""
    by_rate: dict[tuple[str, str, int, int], Charge] = {}
    for charge in charges:
        rate = (*charge[:3], charge.time)
        if rate in by_rate:
            charge = Charge._make((*rate[:3], *map(operator.add, by_rate[rate][3:-1], charge[3:-1]), charge.time))
        by_rate[rate] = charge
    return tuple(by_rate.values())


@lru_cache(maxsize=1024)
def _listed_cost(charge: Charge) -> float | None:
    from datetime import UTC, datetime
    from decimal import Decimal

    try:
        import genai_prices  # here, since it is slow to import
    except ModuleNotFoundError:
        return None
    # The rate depends on the size of one request, so the mean request is priced.
    uncached = max(0, charge.input_tokens - charge.cache_reads - charge.cache_writes)
    totals = (uncached, charge.cache_reads, charge.cache_writes, charge.output_tokens)
    plain, reads, writes, output = (round(Decimal(total) / charge.requests, 12) for total in totals)
    mean = genai_prices.Usage(
        input_tokens=plain + reads + writes, cache_read_tokens=reads, cache_write_tokens=writes, output_tokens=output
    )
    seller: dict[str, Any] = {"provider_api_url" if "://" in charge.seller else "provider_id": charge.seller}
    moment = datetime.fromtimestamp(charge.time, UTC) if charge.time else None
    try:
        price = genai_prices.calc_price(mean, charge.model, genai_request_timestamp=moment, **seller)
    except LookupError:
        return None
    return float(price.total_price * charge.requests)


# What model calls cost, in tokens and in dollars.


@dataclass(frozen=True)
class Usage:
    """What was spent. A figure that nobody reported is `None`. A sum keeps what is known of it, and is `partial`.

    Two usages are equal if their input tokens, output tokens and requests are.
    """

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    requests: int = 0
    cached_tokens: int | None = field(default=0, compare=False)  # part of the input, read from a provider's cache
    reasoning_tokens: int | None = field(default=0, compare=False)  # part of the output
    uncounted: int = field(default=0, compare=False, repr=False)  # requests in a sum whose tokens it lacks
    charges: tuple[Charge, ...] = field(default=(), compare=False, repr=False)

    @property
    def total_tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float | None:
        """Dollars, for the requests whose price is known. `None` if there are only others."""
        known = [charge.cost for charge in self.charges if charge.cost is not None]
        if self.requests and not known:
            return None
        return round(sum(known, 0.0), 12)

    @property
    def partial(self) -> bool:
        """Whether the tokens or the cost leave out some request, so that the truth is higher."""
        if self.uncounted and self.total_tokens is not None:
            return True
        all_charged = sum(charge.requests for charge in self.charges) >= self.requests
        if all_charged and len({(charge.seller, charge.model) for charge in self.charges}) < 2:
            return False  # all have a price or none has, and there is no need to look it up
        priced = [charge.cost is not None for charge in self.charges]
        return any(priced) and not (all(priced) and all_charged)

    def as_dict(self) -> dict[str, Any]:
        """The figures as plain JSON values, for other programs."""
        names = ("input_tokens", "output_tokens", "requests", "cached_tokens", "reasoning_tokens", "cost", "partial")
        return {name: getattr(self, name) for name in names}

    def __add__(self, other: Usage) -> Usage:
        if not (self.requests or self.input_tokens or self.output_tokens):
            return other
        if not (other.requests or other.input_tokens or other.output_tokens):
            return self
        return Usage(
            _known_sum(self.input_tokens, other.input_tokens),
            _known_sum(self.output_tokens, other.output_tokens),
            self.requests + other.requests,
            _known_sum(self.cached_tokens, other.cached_tokens),
            _known_sum(self.reasoning_tokens, other.reasoning_tokens),
            self._uncounted() + other._uncounted(),
            merged(self.charges + other.charges),
        )

    def _uncounted(self) -> int:
        return self.requests if self.total_tokens is None else self.uncounted


ZERO_USAGE = Usage()
UNREPORTED = Usage(None, None, 1, None, None)  # one request of which the service said nothing


def _known_sum(a: int | None, b: int | None) -> int | None:
    if a is None:
        return b
    return a if b is None else a + b


# Where a call is made, what it gives back, what it may cost, and what it asks of a person.

# Where a node runs: names from the top down. A number after a name is that node's
# loop round (from 1), map item (from 0), or how often an agent has called the node after it.
NodePath = tuple[str | int, ...]


@dataclass(frozen=True)
class ToolResult:
    """A tool's result as text, whole."""

    text: str
    failed: bool = False
    attachments: tuple[Attachment, ...] = ()  # the text names each
    raised: bool = False  # The function broke. A `ToolError` is no such case, since it is meant for the model.
    timed_out: bool = False  # The call may have taken effect all the same.
    edited: dict[str, Any] | None = field(default=None, compare=False)  # Its arguments, if a person changed them.


@dataclass(frozen=True)
class Question:
    """Something that only a person can settle. An approval takes `True`, `False` or an `edit`; any other takes text.

    Attributes:
        id: Names it in `answers=`.
        text: All that the person needs to see.
        node: The name of the node that asks.
        approval: Whether it asks for a yes or a no.
        tool: The name of the tool that an approval is for.
        arguments: What that tool will be called with, as plain JSON. Its `Input`s are among them, but no deps.
        item: The row of the map that it is about, or `None`.
        in_doubt: Whether this call was started before, so that it may have happened already.
    """

    id: str
    text: str
    node: str = ""
    approval: bool = False
    tool: str | None = field(default=None, compare=False)
    arguments: dict[str, Any] = field(default_factory=dict, compare=False)
    item: Any = field(default=None, compare=False)
    in_doubt: bool = field(default=False, compare=False)

    def edit(self, /, **arguments: Any) -> dict[str, Any]:
        """The answer that approves the call with these arguments in place of the model's."""
        if not self.tool:
            raise ConfigError("Only the approval of a tool call can be edited. Answer this question with text.")
        return {"question": self.id, "arguments": jsonable(arguments)}


@dataclass(frozen=True)
class Budget:
    """The most that one run may spend. Replayed calls are free."""

    tokens: int | None = None
    requests: int | None = None
    seconds: float | None = None
    dollars: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
                raise ConfigError(f"Budget({name}={limit!r}) is no limit. Give a number from 0 up, or None.")


def approves(answer: Any) -> bool:
    """Only a clear yes does. Any other text is a refusal with a reason."""
    return answer is True or (isinstance(answer, str) and answer.strip(" .!\n").lower() in ("y", "yes", "true", "ok"))


def changes_in(answer: Any) -> dict[str, Any] | None:
    """The arguments of an answer that `Question.edit` made, or None for any other answer."""
    is_edit = isinstance(answer, dict) and answer.keys() == {"question", "arguments"}
    return dict(answer["arguments"]) if is_edit and isinstance(answer["arguments"], dict) else None


def refusal(answer: Any, in_doubt: bool = False) -> ToolResult:
    said = f" They said: {answer}" if isinstance(answer, str) and answer != "false" else ""
    if in_doubt:
        text = "This call was started before and may have taken effect. The user chose not to have it made again."
        return ToolResult(text + said, failed=True, timed_out=True)
    return ToolResult(f"The user refused this call, and it did not run.{said}", failed=True)


def unusable_edit(error: Exception) -> ToolResult:
    return ToolResult(f"The user changed this call's arguments, and it did not run. {error}", failed=True)


def after_edit(result: ToolResult, arguments: dict[str, Any]) -> ToolResult:
    """The result of a call that a person has changed, which tells the model so. It has no `Input` among `arguments`."""
    told = f"The user changed this call before it ran. Its arguments were {as_text(arguments)}."
    return replace(result, text=f"{told}\n{result.text}", edited=arguments)


def permission_for(tool: str, arguments: dict[str, Any]) -> str:
    return f"Allow {tool} with {json.dumps(arguments, ensure_ascii=False, default=str)}?"


def address(path: NodePath) -> tuple[str, ...]:
    """The node that a path leads to, whichever round or item it is in."""
    return tuple(part for part in path if isinstance(part, str))


def name_in_session(path: NodePath) -> str:
    """What an agent is known by in a session, whichever round or item it is in."""
    return "/".join(address(path))


def label(path: NodePath) -> str:
    """A path for people to read, such as `review[2] / Critic`."""
    return "".join(f" / {part}" if isinstance(part, str) else f"[{part}]" for part in path).removeprefix(" / ")


# A conversation with a model, in terms that belong to no provider.


class FromTheRun:
    """Marks a tool's parameter as an `Input`."""


@dataclass(frozen=True)
class ToolSpec:
    """What a model is told about a tool."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """A model's wish to use a tool."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    problem: str = ""  # why the arguments could not be read; they are then empty
    opaque: Any = None  # what the service wants back with this call
    written: str = ""  # the arguments as they came, if they could not be read


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # on a tool's result: the call that it answers
    name: str = ""  # on a tool's result: the tool
    reasoning: str = ""  # for the trace; never part of an output
    opaque: Any = None  # what the service wants back with this message
    issuer: str = ""  # the only model that may be sent the opaque fields
    attachments: tuple[Attachment, ...] = ()  # on a user's message or a tool's result; `content` names each


@dataclass(frozen=True)
class Task:
    """The parts of the message that sets an agent's task, for a model that needs them laid out in its own way."""

    position: int  # of that message in the conversation
    context: tuple[tuple[str, str], ...]  # each sender's name, or "", and its text
    text: str  # all that follows the context
    lesson: tuple[Message, ...] = ()  # example turns to go before it, for a small model. The call's key leaves them out


@dataclass(eq=False)
class ModelRequest:
    """What a model is asked."""

    path: NodePath
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    schema: dict[str, Any] | None = None  # for the answer; never set together with tools
    known: int = 0  # how many of the messages the node's earlier requests held
    task: Task | None = None
    answer_schema: dict[str, Any] | None = (
        None  # on every turn, even one with tools. It is never sent, and is no part of the call's key
    )
    can_shrink: bool = False  # If so, a request that is too large gets a reply with `room`, and no error.

    @property
    def has_attachments(self) -> bool:
        return any(message.attachments for message in self.messages)


@dataclass(frozen=True)
class Reply:
    """What came back from one model call."""

    # Format 1 of the store calls `problem` a slip.
    __pydantic_config__: ClassVar = {
        "alias_generator": lambda name: "slip" if name == "problem" else name,
        "validate_by_name": True,
    }

    message: Message
    usage: Usage = UNREPORTED
    problem: str = ""  # why the reply can't be used, worded for the model
    model: str = ""
    by_text: bool = False  # tools went by the text protocol
    finish_reason: str = ""  # stop, length, content_filter, tool_call or error; "" in a reply stored without one
    room: int = 0  # If the request was too large, about how many bytes the model takes.
    guided: bool = False  # The request was laid out for a small model.


# The shape of a crew as plain data, from which it can be drawn without its code.


@dataclass(frozen=True)
class Outline:
    """One node, with everything inside it."""

    name: str
    kind: str  # agent, step, remote, loop, map, crew
    after: tuple[tuple[str, str | None], ...] = ()  # each dependency, with its condition's label if it has one
    tools: tuple[str, ...] = ()
    note: str = ""  # such as a loop's limit
    members: tuple[Outline, ...] = ()  # each after its dependencies


# How large a prompt is.

PICTURE_TOKENS = 1600  # About the most that services charge for one, since they shrink what is larger.
BYTES_A_TOKEN = 4


def size(messages: Iterable[Message], tools: Iterable[ToolSpec]) -> int:
    """About how many bytes a prompt is. A picture counts as the text that costs as much."""
    return sum(map(size_of, messages)) + len(repr(tools))


def size_of(message: Message) -> int:
    text = message.content if message.content.isascii() else message.content.encode(errors="replace")
    total = len(text)
    for call in message.tool_calls:
        total += len(repr(call.arguments))
    return total + size_of_pictures(message) if message.attachments else total


def size_of_pictures(message: Message) -> int:
    return pictures_in(message.attachments) * PICTURE_TOKENS * BYTES_A_TOKEN


def pictures_in(attachments: Iterable[Attachment]) -> int:
    """How many pictures a service sees in these. To one that reads PDFs, each page is a picture."""
    return sum(_pages(attachment) if attachment.is_pdf else 1 for attachment in attachments)


@lru_cache(maxsize=4)
def _pages(document: Attachment) -> int:
    """A guess that needs no extra. A file that compresses its list of pages is judged by its size."""
    return len(re.findall(rb"/Type\s*/Page\b", document.data)) or 1 + len(document.data) // 100_000
