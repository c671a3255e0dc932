"""Where a call is made, what it gives back, what it may cost, and what it asks of a person."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from microcrew.records.attachment import Attachment
from microcrew.records.errors import ConfigError
from microcrew.records.record import Record, record
from microcrew.records.values import as_text, jsonable

# Where a node runs: names from the top down. A number after a name is that node's
# loop round (from 1), map item (from 0), or how often an agent has called the node after it.
Path = tuple[str | int, ...]


@record
class ToolResult(Record):
    """A tool's result as text, whole."""

    text: str
    failed: bool = False
    attachments: tuple[Attachment, ...] = ()  # the text names each
    timed_out: bool = False  # The call may have taken effect all the same.
    edited: dict[str, Any] | None = field(default=None, compare=False)  # Its arguments, if a person changed them.


@record
class Question(Record):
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


def address(path: Path) -> tuple[str, ...]:
    """The node that a path leads to, whichever round or item it is in."""
    return tuple(part for part in path if isinstance(part, str))


def label(path: Path) -> str:
    """A path for people to read, such as `review[2] / Critic`."""
    return "".join(f" / {part}" if isinstance(part, str) else f"[{part}]" for part in path).removeprefix(" / ")
