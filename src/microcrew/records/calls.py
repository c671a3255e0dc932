"""Where a call is made, what it gives back, what it may cost, and what it asks of a person."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from microcrew.records.attachment import Attachment
from microcrew.records.errors import ConfigError
from microcrew.records.record import Record, record

# Where a node runs: names from the top down. A number after a name is that node's
# loop round (from 1), map item (from 0), or how often an agent has called the node after it.
Path = tuple[str | int, ...]


@record
class ToolResult(Record):
    """A tool's result as text, whole."""

    text: str
    failed: bool = False
    attachments: tuple[Attachment, ...] = ()  # the text names each


@record
class Question(Record):
    """Something that only a person can settle. An approval takes `True` or `False`; any other takes text."""

    id: str
    text: str
    node: str = ""
    approval: bool = False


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


def refusal(answer: Any) -> ToolResult:
    said = f" They said: {answer}" if isinstance(answer, str) and answer != "false" else ""
    return ToolResult(f"The user refused this call, and it did not run.{said}", failed=True)


def permission_for(tool: str, arguments: dict[str, Any]) -> str:
    return f"Allow {tool} with {json.dumps(arguments, ensure_ascii=False, default=str)}?"


def address(path: Path) -> tuple[str, ...]:
    """The node that a path leads to, whichever round or item it is in."""
    return tuple(part for part in path if isinstance(part, str))


def label(path: Path) -> str:
    """A path for people to read, such as `review[2] / Critic`."""
    return "".join(f" / {part}" if isinstance(part, str) else f"[{part}]" for part in path).removeprefix(" / ")
