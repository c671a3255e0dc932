"""The journal: the outcome of every finished call, by its key, so that no call is made twice.

A key is a hash of the node's place and the request, and then a count of how often the node has made that request.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from microcrew._core.calls import MISSING, AskPerson, Call, RunFunction, RunTool
from microcrew._core.graph import Plan
from microcrew._messages import Message, ModelRequest, NodePath, address
from microcrew._values import (
    SCALARS,
    canonical,
    content_of,
    copy_of,
    digest,
    filled_cells,
    hasher,
    is_secret,
    objects_in,
)
from microcrew.errors import GraphError

if TYPE_CHECKING:
    from microcrew._stores.migrations import OlderRun

T = TypeVar("T")

LARGE = 10_000  # A value with more characters than this is read once in a run, and not once for each call.


class Key(NamedTuple):
    name: str
    old_names: tuple[str, ...] = ()  # What the earlier releases that have worked on this run called it, newest first.

    @property
    def question_id(self) -> str:
        return digest((self.name, *self.old_names)[-1])[:12]


class JournalStore(Protocol):
    """Where a journal outlasts its process, as JSON: in a store, or in a history on Temporal."""

    outcomes: dict[str, str]

    def record(self, key: str, outcome: str | None) -> None:
        """An outcome of None erases the key."""

    async def flush(self) -> None:
        """Return once all that was recorded is safe, and the store is not far behind the run."""


class Unfinished(NamedTuple):
    """A call whose thread went on after it was cancelled. A thread can't be stopped, so its work must not be redone."""

    call: Call[Any]
    thread: Future[Any]

    def outcome(self) -> Any:
        """`MISSING` if it failed, or has only given async work that never ran."""
        if self.thread.exception() or inspect.isawaitable(self.thread.result()):
            return MISSING
        return self.call.completed(self.thread.result())


class Objects:
    """Names for the objects whose content can't be read. Each is only ever the same as itself.

    If a resumed run has a new one where an earlier one was, nobody can tell whether it stands for the same customer
    or for another. Either guess could repeat an effect or skip one, so the run is refused.
    """

    _numbers = itertools.count()

    def __init__(self, earlier: Objects | None = None) -> None:
        self._named: dict[int, tuple[Any, str]] = dict(earlier._named) if earlier else {}
        # Those that no step made, each with its attributes as they were when the run ended.
        self._given: dict[int, str] = dict(earlier._given) if earlier else {}
        self._refuses_new = False

    def begin(self, inputs: Mapping[str, Any], is_stored: bool, has_rerun: bool) -> None:
        self._refuses_new = is_stored
        if not self._given:
            return
        for key, attributes in list(self._given.items()):
            if attributes != _attributes_of(self._named[key][0]):
                del self._named[key]
        present = {id(part): part for part in objects_in(dict(inputs))}
        if not (has_rerun or self._given.keys() <= present.keys() & self._named.keys()):
            self._refuses_new = True
            for part in present.values():
                self.name(part)
        self._given = {key: attributes for key, attributes in self._given.items() if key in self._named}

    def end(self) -> None:
        self._given = {key: _attributes_of(self._named[key][0]) for key in self._given}

    def name(self, part: Any) -> str:
        if id(part) not in self._named:
            if self._refuses_new:
                raise GraphError(
                    f"The content of a {type(part).__name__} can't be read, so a resumed run can't tell whether it is "
                    "the one that it had before, and might repeat a call or skip one. Pass a connection or a client "
                    "in deps=, and data as a dict, a dataclass or a pydantic model."
                )
            self._given[id(part)] = ""
            self.note_made([part])
        return self._named[id(part)][1]

    def note_made(self, parts: Iterable[Any]) -> None:
        """An object that a step has returned stands for that call of the step."""
        for part in parts:
            self._named[id(part)] = (part, f"object {next(self._numbers)}")


def _attributes_of(part: Any) -> str:
    return content_of(dict(getattr(part, "__dict__", {})), lambda inner: str(id(inner)))


class _Unread(NamedTuple):
    """An outcome as the store gave it. Were it held as objects too, a resume would take more memory than its run."""

    text: str


class Functions:
    """The code of a run's steps and checks, with their constants as they were when the run began."""

    def __init__(self) -> None:
        self._code: dict[int, tuple[Any, str, dict[str, str]]] = {}
        self._cells: dict[tuple[int, str], set[str] | None] = {}
        # The constants that a run was seen to change, each with the fingerprint that stays in the keys.
        self.pinned: dict[str, str] = {}

    @property
    def have_constants(self) -> bool:
        return any(constants for _, _, constants in self._code.values())

    def add_all(self, plans: Iterable[Plan]) -> None:
        for plan in plans:
            if function := plan.node.function():
                self.add(plan.name, function.code)

    def add(self, node: str, fn: Callable[..., Any]) -> None:
        if id(fn) not in self._code:
            self._code[id(fn)] = (fn, *self._read(node, fn))

    def key(self, node: str, fn: Callable[..., Any]) -> str:
        self.add(node, fn)
        _, code, constants = self._code[id(fn)]
        return canonical([code, *(self.pinned.get(f"{code} {name}", now) for name, now in constants.items())])

    def cells_read(self, fn: Callable[..., Any], parameter: str) -> set[str] | None:
        from microcrew._core.code import cells_read_by

        if (id(fn), parameter) not in self._cells:
            self._cells[id(fn), parameter] = cells_read_by(fn, parameter)
        return self._cells[id(fn), parameter]

    def pin_what_has_changed(self) -> bool:
        """A log that a tool fills, or a counter in a helper, is no constant, though a step may read it."""
        before = len(self.pinned)
        for fn, code, constants in self._code.values():
            now = self._read("", fn)[1] if constants else {}
            for name, fingerprint in constants.items():
                if now.get(name) != fingerprint:
                    self.pinned.setdefault(f"{code} {name}", fingerprint)
        return len(self.pinned) > before

    @staticmethod
    def _read(node: str, fn: Callable[..., Any]) -> tuple[str, dict[str, str]]:
        from microcrew._core.code import Code

        code = Code(fn)
        return digest([node, code.digest]), code.constants


class Journal:
    """One attempt's outcomes. It begins with those of the `earlier` attempt in memory, and those in the `store`."""

    def __init__(
        self,
        earlier: Journal | None = None,
        store: JournalStore | None = None,
        reruns: Mapping[str, str] | None = None,
        older: OlderRun | None = None,
    ) -> None:
        self.outcomes: dict[str, Any] = dict(earlier.outcomes) if earlier else {}
        self.unfinished: dict[str, Unfinished] = dict(earlier.unfinished) if earlier else {}
        self.objects: Objects = Objects(earlier.objects if earlier else None)
        self.store, self.reruns, self.older = store, reruns or {}, older
        self.functions = Functions()
        self._nodes: dict[NodePath, NodeKeys] = {}
        self._large: dict[int, tuple[Any, str]] = {}
        self._copies: dict[tuple[tuple[str, ...], int], Any] = {}

    def close(self) -> None:
        """Let go of all that a later attempt does not need, since the result keeps this journal."""
        self.objects.end()
        self.store, self.older, self.functions = None, None, Functions()
        self._large.clear()
        self._copies.clear()

    def key(self, call: Call[Any], key_path: NodePath) -> Key:
        if call.path not in self._nodes:
            self._nodes[call.path] = NodeKeys(self, call.path, key_path)
        return self._nodes[call.path].next_key(call)

    def replay(self, key: Key, call: Call[Any]) -> Any:
        """The recorded outcome, or `MISSING`."""
        if not self.store and key.name not in self.outcomes and not key.old_names:
            return MISSING
        if (text := self._kept_text(key)) is not None:
            with suppress(ValueError):
                outcome = call.load(text)
                self._remember(key, _Unread(text))
                return outcome
        name = next((name for name in (key.name, *key.old_names) if name in self.outcomes), None)
        if name is None:
            return MISSING
        outcome = self.outcomes[name]
        if isinstance(outcome, _Unread):
            try:
                outcome = call.load(outcome.text)
            except ValueError:
                return MISSING
        if self.store:
            return self.record(key, call, outcome)
        return copy_of(outcome) if call.mutable_outcome else outcome

    def record(self, key: Key, call: Call[T], outcome: T) -> T:
        """Returns the outcome as a replay will give it, so that a resumed run and an unbroken one agree."""
        kept: Any = outcome
        if self.store:
            text = call.dump(outcome)
            self.store.record(key.name, text)
            if call.mutable_outcome:
                kept, outcome = _Unread(text), call.load(text)
        elif call.mutable_outcome:
            kept = copy_of(outcome)
        if call.mutable_outcome:
            self.objects.note_made(objects_in(outcome))
        self._remember(key, kept)
        return outcome

    def retract(self, path: NodePath) -> None:
        """Forget a node's last call, or its last tries at an answer, so that a resumed run does not fail alike."""
        for key in self._nodes[path].latest if path in self._nodes else ():
            self.forget(key)

    def forget(self, key: Key) -> None:
        self.outcomes.pop(key.name, None)
        self.unfinished.pop(key.name, None)
        if self.store:
            self.store.record(key.name, None)

    def close_node(self, path: NodePath) -> None:
        self._nodes.pop(path, None)

    def _kept_text(self, key: Key) -> str | None:
        if not self.store:
            return None
        kept = self.store.outcomes
        for old_name in key.old_names:
            if key.name not in kept and old_name in kept:
                kept[key.name] = kept.pop(old_name)
                self.store.record(key.name, kept[key.name])
                self.store.record(old_name, None)
        return kept.pop(key.name, None)

    def _remember(self, key: Key, outcome: Any) -> None:
        self.outcomes[key.name] = outcome
        self.unfinished.pop(key.name, None)

    # Values. The user's code only ever gets copies, so a value stays as it is for the whole run.

    def fingerprint(self, value: Any) -> str:
        if id(value) in self._large:
            return self._large[id(value)][1]
        content = content_of(value, self.objects.name)
        fingerprint = hasher(content).hexdigest()
        if len(content) > LARGE:
            self._large[id(value)] = (value, fingerprint)
        return fingerprint

    def copy_for(self, path: NodePath, value: Any) -> Any:
        """Each call gets a copy of its own. But a large value that a map's items share is copied only twice."""
        if type(value) in SCALARS or id(value) not in self._large:
            return copy_of(value)
        place = (address(path), id(value))
        if place not in self._copies:
            self._copies[place] = None
            return copy_of(value)
        if self._copies[place] is None:
            self._copies[place] = copy_of(value)
        return self._copies[place]

    def rows(self, items: Sequence[Any], columns: list[str] | None) -> list[str]:
        """What each item of a map is known by: its content or, in a table, its cells in these columns."""
        if self.older:
            return [self.older.row(item, columns) for item in items]
        contents = items if columns is None else (filled_cells(item, columns) for item in items)
        return [hasher(content_of(one, self.objects.name)).hexdigest() for one in contents]


class NodeKeys:
    """The keys of the calls that one node makes. `key_path` is its path, with each map's item named by its content."""

    def __init__(self, journal: Journal, path: NodePath, key_path: NodePath) -> None:
        self.journal, self.path, self.key_path = journal, path, key_path
        self.latest: list[Key] = []  # Its last call, or its last tries at an answer.
        self._is_attempting = False
        self._counts: dict[str, int] = {}
        self._reruns = [journal.reruns[name] for name in address(path) if name in journal.reruns]
        self._opening = f"[{canonical([*key_path, *self._reruns])},"
        # Each request holds the whole conversation so far. What was encoded and hashed once is not read again.
        self._messages: list[str] = []
        self._hashed: list[str] = []
        self._state = hasher(self._opening)

    def next_key(self, call: Call[Any]) -> Key:
        base = self.digest(call)
        count = self._counts[base] = self._counts.get(base, 0) + 1
        older = None if self._reruns else self.journal.older
        key = Key(f"{base}-{count}", older.names(call, self, count) if older else ())
        if not (self._is_attempting and call.is_attempt_at_answer()):
            self.latest.clear()
        self._is_attempting = call.is_attempt_at_answer()
        self.latest.append(key)
        return key

    def digest(self, call: Call[Any]) -> str:
        *lasting, last = call.key(self)
        if not isinstance(call, ModelRequest):
            return hasher("".join([self._opening, *lasting, last, "]"])).hexdigest()
        if lasting[: len(self._hashed)] != self._hashed:
            self._hashed, self._state = [], hasher(self._opening)
        self._state.update("".join(lasting[len(self._hashed) :]).encode())
        self._hashed = lasting
        whole = self._state.copy()
        whole.update(f"{last}]".encode())
        return whole.hexdigest()

    def messages(self, request: ModelRequest) -> list[str]:
        del self._messages[request.known :]
        for message in request.messages[len(self._messages) :]:
            comma = "," if self._messages else ""
            self._messages.append(comma + _encoded(message))
        return self._messages

    def inputs(self, call: RunTool | AskPerson) -> list[str]:
        """A secret counts for nothing, so a fresh token repeats no call. The row counts as it does for its map."""
        contents = {
            name: call.row.content if call.row and value is call.row.item else self.journal.fingerprint(value)
            for name, value in call.inputs.items()
            if not is_secret(value)
        }
        return [digest(contents)] if contents else []

    def code(self, call: RunFunction) -> str:
        return self.journal.functions.key(address(self.path)[-1], call.function.code)

    def arguments(self, call: RunFunction) -> str:
        parameters = list(call.function.signature.parameters) if call.function.signature else []
        positional = itertools.chain([name for name in parameters if name not in call.deps], itertools.repeat(""))
        args = [self._argument(call, name, value) for name, value in zip(positional, call.args, strict=False)]
        kwargs = {name: self._argument(call, name, value) for name, value in call.kwargs.items()}
        return canonical([args, kwargs])

    def _argument(self, call: RunFunction, parameter: str, value: Any) -> str:
        """Of its row, only the cells that a step may read count, so a new column does not run it again."""
        if call.row and value is call.row.item and isinstance(value, Mapping):
            value = filled_cells(value, self.journal.functions.cells_read(call.function.code, parameter))
        return self.journal.fingerprint(value)


def _encoded(message: Message) -> str:
    calls = [[call.name, call.arguments] for call in message.tool_calls]
    attachments = [attachment.digest for attachment in message.attachments]
    return canonical([message.role, message.content, calls, *attachments])
