"""A run's events in memory. Those of a very long run are compressed, since most are never looked at."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from typing import Any

from microcrew.records.events import Event
from microcrew.records.prices import Charge
from microcrew.records.record import Record

MAX_PLAIN = 20_000  # of the latest events, which are kept as they are
BLOCK = 2_000
_UNCHANGING = {str, int, float, bool, type(None), tuple, Charge}


class EventLog:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self.latest: list[Event] = []

    def append(self, event: Event) -> None:
        self.latest.append(event)
        if len(self.latest) > MAX_PLAIN:
            self._blocks.append(_Block(self.latest[:BLOCK]))
            del self.latest[:BLOCK]

    def __len__(self) -> int:
        return BLOCK * len(self._blocks) + len(self.latest)

    def __iter__(self) -> Iterator[Event]:
        return self.since(0)

    def since(self, position: int) -> Iterator[Event]:
        for number in range(position // BLOCK, len(self._blocks)):
            yield from self._blocks[number].events()[max(position - number * BLOCK, 0) :]
        yield from self.latest[max(position - len(self._blocks) * BLOCK, 0) :]


class _Block:
    """Only our own records are pickled, and only in memory. Any other object, such as an output, is held as it is."""

    def __init__(self, events: list[Event]) -> None:
        import pickle  # here, since few runs are this long

        held: dict[int, Any] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if type(value) in _UNCHANGING or isinstance(value, Record):
                    return None
                held[id(value)] = value
                return id(value)

        file = io.BytesIO()
        Pickler(file).dump(tuple(events))
        self._data, self._held = zlib.compress(file.getvalue(), level=1), held

    def events(self) -> tuple[Event, ...]:
        import pickle

        class Unpickler(pickle.Unpickler):
            persistent_load = self._held.__getitem__

        events: tuple[Event, ...] = Unpickler(io.BytesIO(zlib.decompress(self._data))).load()
        return events
