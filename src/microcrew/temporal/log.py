"""A workflow's events on their way to the caller, by queries, which add nothing to the history.

A worker that rebuilds a workflow to answer a query may run ahead of what Temporal has committed, and show the latest
entries in an order that does not last. So a reader's place includes a checksum, and if that fails it starts again.
"""

from __future__ import annotations

import functools
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from microcrew.records.events import Event
from microcrew.temporal.payloads import PAGE
from microcrew.temporal.values import Values


class Log:
    """An entry is an event, `("child", id)`, `("join", id)` once that child is done, or the last, `("end", ...)`."""

    def __init__(self, values: Values) -> None:
        self._entries: list[Any] = []
        self._sums = [0]
        self._line = functools.lru_cache(1)(lambda index: values.lenient.dumps(self._entries[index]) + "\n")

    def add(self, entry: Any) -> None:
        self._entries.append(entry)
        self._sums.append(zlib.crc32(_name(entry), self._sums[-1]))

    def page(self, index: int, checksum: int, offset: int) -> tuple[str | None, bool]:
        """Lines of JSON, or None for a place that does not fit, and whether more follow. Only a huge line is cut."""
        if index < len(self._sums) and self._sums[index] != checksum:
            return None, True
        page = ""
        for line in map(self._line, range(index, len(self._entries))):
            if len(page) + len(line) - offset > PAGE:
                return page or line[offset : offset + PAGE], True
            page, offset = page + line[offset:], 0
        return page, False


class Reader:
    """Gives each entry of a log once."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._given: Counter[bytes] = Counter()
        self._rewind()

    def _rewind(self) -> None:
        self._index, self._checksum, self._unfinished = 0, 0, ""
        self._read: Counter[bytes] = Counter()

    @property
    def place(self) -> tuple[int, int, int]:
        return self._index, self._checksum, len(self._unfinished)

    def entries(self, page: str | None) -> Iterator[Any]:
        if page is None:
            self._rewind()
        *lines, self._unfinished = (self._unfinished + (page or "")).split("\n")
        for entry in map(self._values.loads, lines):
            name = _name(entry)
            self._index, self._checksum = self._index + 1, zlib.crc32(name, self._checksum)
            self._read[name] += 1
            if self._read[name] > self._given[name]:
                self._given[name] += 1
                yield entry


def _name(entry: Any) -> bytes:
    """What an entry is about, apart from its time and its place in the log."""
    if isinstance(entry, Event):
        return ascii((entry.kind, entry.path, getattr(entry, "call_id", ""))).encode()
    return ascii("end" if entry[0] == "end" else entry).encode()
