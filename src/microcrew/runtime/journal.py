"""The journal: the outcome of every finished call, by key, so that no call is paid for twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from microcrew.records.calls import Call, Path, StepCall
from microcrew.records.messages import ModelRequest
from microcrew.runtime.keys import code_of, content_of, digest, request_of, unique
from microcrew.runtime.outcomes import dump_outcome, load_outcome

MISSING: Any = object()


class Keeper(Protocol):
    """Where a run's outcomes outlast its process, as JSON."""

    outcomes: dict[str, str]

    def record(self, key: str, outcome: str) -> None: ...

    def erase(self, key: str) -> None: ...


@dataclass
class Recorded:
    """What one run leaves for a later one to resume from in memory."""

    outcomes: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # of steps' values when recorded, to notice a mutation
    made: dict[int, tuple[Any, str]] = field(default_factory=dict)  # by id: steps' objects, and their stand-ins

    def copy(self) -> Recorded:
        return Recorded(dict(self.outcomes), dict(self.contents), dict(self.made))


class Journal:
    """One run's view of what is recorded, in memory and in a store."""

    def __init__(self, recorded: Recorded, stored: Keeper | None = None, rerun: Collection[str] = ()) -> None:
        self.recorded, self.stored, self.rerun = recorded, stored, rerun
        self._asked: Counter[str] = Counter()
        self._latest: dict[Path, tuple[bool, list[str]]] = {}  # each node's last call, or last model calls in a row
        self._code: dict[Any, str] = {}

    def key(self, call: Call, by: Any, model: str) -> str:
        """A hash of the node's path and the request, and how often the node has made that request before."""
        if isinstance(call, StepCall):
            if by not in self._code:
                self._code[by] = digest(code_of(by.fn))
            request = ["step", self._code[by], self._content([call.args, sorted(call.kwargs.items())])]
        else:
            request = request_of(call, model)
        base = digest([call.path, request])
        self._asked[base] += 1
        key = f"{base}-{self._asked[base]}"
        to_model, (after_model, keys) = isinstance(call, ModelRequest), self._latest.get(call.path, (False, []))
        self._latest[call.path] = (to_model, [*keys, key] if to_model and after_model else [key])
        return key

    def replay(self, key: str, call: Call, by: Any) -> Any:
        """The recorded outcome, or `MISSING`."""
        if self.rerun and any(part in self.rerun for part in call.path):
            self._forget(key)  # or it would be replayed if this run stopped before making the call again
            return MISSING
        if self.stored and key in self.stored.outcomes:
            with suppress(ValueError):
                return self.keep(key, call, load_outcome(call, by, self.stored.outcomes[key]))
        outcome = self.recorded.outcomes.get(key, MISSING)
        if outcome is MISSING or (isinstance(call, StepCall) and self.recorded.contents[key] != self._content(outcome)):
            return MISSING
        return self.record(key, call, by, outcome) if self.stored else outcome

    def record(self, key: str, call: Call, by: Any, outcome: Any) -> Any:
        """Returns the outcome as a replay will give it, so that a resumed run and an unbroken one agree."""
        if not self.stored:
            return self.keep(key, call, outcome)
        text = dump_outcome(call, by, outcome)
        outcome = self.keep(key, call, load_outcome(call, by, text) if isinstance(call, StepCall) else outcome)
        self.stored.record(key, text)  # after keep: if the disk is full, `resume=result` still has it
        return outcome

    def retract(self, path: Path) -> None:
        for key in self._latest.pop(path, (False, []))[1]:
            self._forget(key)

    def _forget(self, key: str) -> None:
        self.recorded.outcomes.pop(key, None)
        if self.stored:
            self.stored.erase(key)

    def keep(self, key: str, call: Call, outcome: Any) -> Any:
        self.recorded.outcomes[key] = outcome
        if isinstance(call, StepCall):
            content_of(outcome, self._note_made)
            self.recorded.contents[key] = self._content(outcome)
        return outcome

    def _note_made(self, value: Any) -> str:
        self.recorded.made[id(value)] = (value, unique())
        return ""

    def _content(self, value: Any) -> str:
        """An object stands in by the call that made it. Nothing is known of any other, so it matches nothing."""
        made = self.recorded.made
        return digest(content_of(value, lambda part: made[id(part)][1] if id(part) in made else unique()))
