"""What a crew's description may hold, and the errors that say where it is wrong."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from microcrew._values import clip
from microcrew.errors import ConfigError, GraphError

VERSION = 1
KINDS = ("loop", "map", "step", "remote", "human")  # the key that makes a node something other than an agent
SECRETS = ("api_key", "password", "token")

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value


class SpecError(ConfigError, GraphError):
    """A mistake in a crew's description, at `place`."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


def unknown(what: str, name: object, valid: Iterable[str], *place: str | int) -> SpecError:
    """The error for a name that is not among the valid ones."""
    names = {each.lower(): each for each in valid}
    if name in SECRETS and f"{name}_env" in names:
        return SpecError(f"Keep secrets out of the file: set {name}_env to a variable's name instead.", *place)
    nearest = "".join(
        f" Did you mean {names[n]!r}?" for n in difflib.get_close_matches(str(name).lower(), names, 1, 0.5)
    )
    listed = clip(", ".join(names.values()), 300) or "none"
    return SpecError(f"There is no {what} {clip(str(name), 80)!r}.{nearest} Valid here: {listed}.", *place)


_SEVERAL = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
# A block scalar, such as `name: >`, ends with a line break.
_ONE_LINE = AfterValidator(lambda text: text.rstrip("\n") or text)
Word = Annotated[str, _ONE_LINE]
Name = Annotated[str, Field(min_length=1), _ONE_LINE]
Names = Annotated[list[Word], _SEVERAL]


class _Spec(BaseModel, coerce_numbers_to_str=True, allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise unknown("key", key, [*cls.model_fields, *(KINDS if cls is AgentSpec else ())], key)
        return {key: value for key, value in data.items() if value is not None}


class LLMSpec(_Spec):
    """`LLM`'s arguments, with the key's variable in place of the key."""

    model: Name
    base_url: Word | None = None
    api_key_env: Word | None = None
    temperature: float | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    timeout: float | None = Field(None, gt=0)
    tool_protocol: Literal["auto", "native", "text", "guided"] = "auto"
    reasoning: Literal["none", "low", "medium", "high"] | None = None
    extra: dict[str, Any] | None = None
    headers: Any = None  # `LLM` checks them, since its errors show no value
    headers_env: dict[str, Word] = {}  # by a header's name, the variable that holds its value
    price: list[float] | None = None
    batch: bool = False


def _text_or(kind: Any) -> Any:
    """Text, or a mapping of this kind. Unlike a plain union, it reports only the errors of the one that was meant."""
    which = Discriminator(lambda value: "<mapping>" if isinstance(value, dict | BaseModel) else "<text>")
    return Annotated[Annotated[Name, Tag("<text>")] | Annotated[kind, Tag("<mapping>")], which]


Model = _text_or(LLMSpec)
ToolEntry = _text_or(dict[str, Any])


class NodeSpec(_Spec):
    name: Name
    enabled: bool = True
    after: Names = []
    when: Names = []


class ExampleSpec(_Spec):
    input: Any
    output: Any


class AgentSpec(NodeSpec):
    """`Agent`'s arguments. `choices` makes it a router, and may map each choice to what it is for."""

    backstory: str = ""
    task_description: str
    task_expected_output: str = ""
    tools: Annotated[list[ToolEntry], _SEVERAL] = []  # type: ignore[valid-type]
    llm: Annotated[list[Model], _SEVERAL] = []  # type: ignore[valid-type]
    output: Word | None = None
    choices: list[Name] | dict[Name, str | None] = []
    max_rounds: int = Field(10, ge=1)
    timeout: float | None = Field(None, gt=0)
    check: Word | None = None
    sees: Names | None = None
    examples: list[ExampleSpec] = []
    context_tokens: int | None = Field(None, ge=1)


class LoopSpec(NodeSpec):
    until: Word | None = None
    max_rounds: int = Field(3, ge=1)
    loop: Nodes


def count_or_share(value: Any) -> int | float:
    """`15` is a count, and `0.05` or `5%` a share."""
    text = str(value).strip()
    if text.isdecimal():
        return int(text)
    with suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 <= share <= 1:
            return share
    raise SpecError(f"tolerate is {text!r}. Give a count such as 15, or a share such as 0.05 or 5%.")


class MapSpec(NodeSpec):
    over: Word | None = None
    tolerate: Annotated[int | float, BeforeValidator(count_or_share)] = 0
    key: Names = []
    map: Nodes


class HumanSpec(NodeSpec):
    human: str
    output: Word | None = None
    choices: list[Name] = []


class StepSpec(NodeSpec):
    step: Word


class RemoteSpec(NodeSpec):
    remote: Word
    description: str = ""
    token_env: Word | None = None
    protocol: Literal["microcrew", "a2a"] = "microcrew"


def _kind(node: Any) -> str:
    keys = node if isinstance(node, dict) else getattr(node, "__dict__", ())
    return next((f"<{kind}>" for kind in KINDS if kind in keys), "<agent>")


AnyNode = Annotated[
    Annotated[AgentSpec, Tag("<agent>")]
    | Annotated[LoopSpec, Tag("<loop>")]
    | Annotated[MapSpec, Tag("<map>")]
    | Annotated[StepSpec, Tag("<step>")]
    | Annotated[HumanSpec, Tag("<human>")]
    | Annotated[RemoteSpec, Tag("<remote>")],
    Discriminator(_kind),
]
Nodes = Annotated[list[AnyNode], Field(min_length=1)]


class BudgetSpec(_Spec):
    tokens: int | None = Field(None, ge=0)
    requests: int | None = Field(None, ge=0)
    seconds: float | None = Field(None, ge=0)
    dollars: float | None = Field(None, ge=0)


class CrewSpec(_Spec):
    version: int = Field(VERSION, ge=1)
    name: Name = "crew"
    llm: Annotated[list[Model], _SEVERAL] = []  # type: ignore[valid-type]
    max_concurrency: int = Field(32, ge=1)
    budget: BudgetSpec | None = None
    agents: Nodes


def parse_spec(data: Any) -> CrewSpec:
    """The spec in plain data, or a `SpecError` for its first mistake."""
    version = str(data.get("version")) if isinstance(data, dict) else ""
    if version.isdecimal() and float(version) > VERSION:  # first, since a newer format has keys that we don't know
        raise SpecError(
            f"This is version {version} of the format, and we read {VERSION}. Upgrade microcrew.", "version"
        )
    try:
        return CrewSpec.model_validate(data)
    except ValidationError as error:
        raise mistake(error) from None


def mistake(error: ValidationError, *around: str | int) -> SpecError:
    """Pydantic's first complaint, in the words of YAML."""
    first = error.errors()[0]
    place = (*around, *(part for part in first["loc"] if not str(part).startswith("<") and "[" not in str(part)))
    key = next((part for part in reversed(place) if isinstance(part, str)), "The crew")
    if isinstance(ours := first.get("ctx", {}).get("error"), SpecError):
        return SpecError(str(ours), *place, *ours.place)
    problem = {
        "missing": "is missing. Add it.",
        "model_type": "needs `key: value` lines here.",
        "list_type": "needs a list. Start each entry with `- `.",
        "too_short": "needs at least one entry.",
        "string_type": "needs text. Put it in quotes if it starts with { or [, or holds a colon and a space.",
    }.get(first["type"], f"is wrong. {first['msg']}.")
    return SpecError(f"{key} {problem}", *place)
