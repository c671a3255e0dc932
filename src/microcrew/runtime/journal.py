"""The journal: the outcome of every finished call, by key, so that no call is paid for twice."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from microcrew.engine.calls import MISSING, Call
from microcrew.records.calls import Path
from microcrew.runtime.content import Objects
from microcrew.runtime.keys import Key, NodeKeys, RunKeys

T = TypeVar("T")


class Keeper(Protocol):
    """Where a run's outcomes outlast its process, as JSON."""

    outcomes: dict[str, str]

    def record(self, key: str, outcome: str | None) -> None:
        """None erases it."""

    async def flush(self) -> None:
        """Return once all that was recorded is safe, and the keeper is not far behind the run."""


class Unfinished(NamedTuple):
    """A call whose thread went on after it was cancelled. A thread can't be stopped, so its work must not be redone."""

    call: Call[Any]
    thread: Future[Any]

    def outcome(self) -> Any:
        """`MISSING` if it failed, or has only given async work that never ran."""
        if self.thread.exception() or inspect.isawaitable(self.thread.result()):
            return MISSING
        return self.thread.result()


@dataclass
class Recorded:
    """What one run leaves for a later one to resume from in memory."""

    outcomes: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # of steps' values when recorded, to notice a mutation
    objects: Objects = field(default_factory=Objects)
    unfinished: dict[str, Unfinished] = field(default_factory=dict)

    def copy(self) -> Recorded:
        return Recorded(dict(self.outcomes), dict(self.contents), Objects(self.objects), dict(self.unfinished))


class _Unread(NamedTuple):
    """An outcome as the keeper gave it. Were it held as objects too, a resume would take more memory than its run."""

    text: str


@dataclass(slots=True)
class _Calls:
    """The calls of one node that is at work."""

    keys: NodeKeys
    latest: list[Key] = field(default_factory=list)  # its last call, or last attempts at an answer
    attempting: bool = False


class Journal:
    """One run's view of what is recorded, in memory and with a keeper."""

    def __init__(
        self,
        recorded: Recorded,
        keeper: Keeper | None,
        rerun: Collection[str],
        model_identity: Callable[[Any], str],
        key_format: int,
    ) -> None:
        self.recorded, self.keeper, self.rerun = recorded, keeper, rerun
        self._keys = RunKeys(model_identity, recorded.objects, key_format)
        self.old_keys_only = False  # for a journal that goes on in format 1
        self._nodes: dict[Path, _Calls] = {}

    def key(self, call: Call[Any], key_path: Path) -> Key:
        node = self._nodes.get(call.path)
        if node is None:
            node = self._nodes[call.path] = _Calls(NodeKeys(self._keys, call.path, key_path))
        key = node.keys.key(call)
        if self.old_keys_only:
            key = Key(key.old_name or key.name)
        if not (node.attempting and call.is_attempt_at_answer()):
            node.latest.clear()
        node.attempting = call.is_attempt_at_answer()
        node.latest.append(key)
        return key

    def replay(self, key: Key, call: Call[Any]) -> Any:
        """The recorded outcome, or `MISSING`."""
        if self.rerun and any(part in self.rerun for part in call.path):
            self._forget(key)  # or it would be replayed if this run stopped before making the call again
            return MISSING
        if (text := self._kept_text(key)) is not None:
            with suppress(ValueError):
                outcome = call.load(text)
                self._remember(key, call, outcome if call.mutable_outcome else _Unread(text))
                return outcome
        outcome = self.recorded.outcomes.get(key.name, MISSING)
        if outcome is MISSING:
            return MISSING
        if isinstance(outcome, _Unread):
            outcome = call.load(outcome.text)
        if call.mutable_outcome and self.recorded.contents[key.name] != self.recorded.objects.digest(outcome):
            return MISSING
        return self.record(key, call, outcome) if self.keeper else outcome

    def record(self, key: Key, call: Call[T], outcome: T) -> T:
        """Returns the outcome as a replay will give it, so that a resumed run and an unbroken one agree."""
        if self.keeper:
            text = call.dump(outcome)
            outcome = call.load(text) if call.mutable_outcome else outcome
            self.keeper.record(key.name, text)
        self._remember(key, call, outcome)
        return outcome

    def retract(self, path: Path) -> None:
        for key in self._nodes[path].latest if path in self._nodes else ():
            self._forget(key)

    def close_node(self, path: Path) -> None:
        self._nodes.pop(path, None)

    def _kept_text(self, key: Key) -> str | None:
        if not self.keeper:
            return None
        kept = self.keeper.outcomes
        if key.name not in kept and key.old_name in kept:
            kept[key.name] = kept.pop(key.old_name)
            self.keeper.record(key.name, kept[key.name])
            self.keeper.record(key.old_name, None)
        return kept.pop(key.name, None)

    def _forget(self, key: Key) -> None:
        self.recorded.outcomes.pop(key.name, None)
        self.recorded.unfinished.pop(key.name, None)
        if self.keeper:
            self.keeper.record(key.name, None)
            if key.old_name in self.keeper.outcomes:
                self.keeper.record(key.old_name, None)

    def _remember(self, key: Key, call: Call[Any], outcome: Any) -> None:
        self.recorded.outcomes[key.name] = outcome
        self.recorded.unfinished.pop(key.name, None)
        if call.mutable_outcome:
            self.recorded.objects.note_made(outcome)
            self.recorded.contents[key.name] = self.recorded.objects.digest(outcome)
