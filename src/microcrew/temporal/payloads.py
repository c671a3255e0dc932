"""What callers, workflows and activities send each other, and the limits that Temporal sets on it."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from microcrew.engine.scope import Environment
from microcrew.nodes.map import Batch
from microcrew.records.calls import Budget, Path
from microcrew.records.errors import NodeError
from microcrew.runtime.inputs import KEY_FORMAT, RunInputs

FORMAT = 3
WORKFLOW = "microcrew"
MAX_PAYLOAD = 2_000_000  # bytes; the server's limit is 2 MiB, with the envelope
INLINE = 4_000  # bytes; anything longer stays out of its sender's history, and is read from it by queries
PAGE = 250_000  # characters of one query's answer. Escaping may double them, and the SDK warns above 512 KB


@dataclass(frozen=True)
class TextRef:
    """A text, or where to read it: on a workflow's shelf under a number, or in its mail under a name."""

    text: str = ""
    workflow_id: str = ""
    execution: str = ""
    number: int = 0
    mailed: str = ""
    pages: int = 0

    def page_names(self) -> list[str]:
        return [f"{self.mailed}/{number}" for number in range(self.pages)]

    async def open(self, read: Callable[[TextRef, int], Awaitable[str]]) -> str:
        pages = [await read(self, 0)] if self.number else [self.text]
        while self.number and len(pages[-1]) == PAGE:
            pages.append(await read(self, len(pages) * PAGE))
        return "".join(pages)


@dataclass(frozen=True)
class Start:
    """A workflow's input. `earlier` is the execution of the same run whose calls are replayed."""

    fingerprint: str
    run_id: str
    job: TextRef
    earlier: str = ""
    parts: dict[str, str] = field(default_factory=dict)  # of the definition, to say where a worker's differs
    format: int = FORMAT


@dataclass(frozen=True)
class Assignment:
    """What a workflow is to do: a whole run, or with a `path`, a batch of that map's items."""

    environment: Environment
    session: str | None
    max_concurrency: int
    budget: Budget
    answers: dict[str, Any]
    rerun: Sequence[str] = ()  # Only in formats 1 and 2, which had no `reruns`.
    path: Path = ()
    key_path: Path = ()
    batch: Batch | None = None
    spent: tuple[Any, ...] = (0, 0, 0.0)  # the requests, tokens and dollars that count against the budget so far
    key_format: int = KEY_FORMAT
    salt: str = ""
    reruns: dict[str, str] = field(default_factory=dict)
    rerunning: tuple[str, ...] = ()

    def run_inputs(self) -> RunInputs:
        inputs, turns = dict(self.environment.inputs), self.environment.turns
        return RunInputs(inputs, self.session, turns, self.key_format, self.salt, (), self.reruns, self.rerunning)


@dataclass(frozen=True)
class Outcome:
    """An activity's result. Later executions find `text` in the history by its `key`."""

    key: str
    text: str | None = None
    error: str = ""
    events: str = ""
    mailed: TextRef | None = None  # in place of a `text` that is too long
    spent: str = ""  # What the runs that a tool or a step has started cost, if it started any.


def size(text: str) -> int:
    """The bytes that a text takes in a payload."""
    return len(json.dumps(text))


def within_limit(text: str, what: str) -> str:
    if size(text) > MAX_PAYLOAD:
        raise NodeError(
            f"{what} takes {size(text):,} bytes as JSON, and Temporal carries at most {MAX_PAYLOAD:,} at a time. "
            "Keep the data where the workers can read it, and pass its path or id."
        )
    return text
