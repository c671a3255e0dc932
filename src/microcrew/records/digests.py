"""Short names for values, by which calls and a map's items are known again."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from microcrew.records.attachment import Attachment

encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True, default=repr).encode


def digest(value: Any) -> str:
    return _hash(encode(value)).hexdigest()


def _hash(text: str) -> hashlib.blake2b:
    return hashlib.blake2b(text.encode(), digest_size=16)


class GrowingDigest:
    """Digests of texts that begin alike, such as the rounds of a conversation. What they share is read once."""

    def __init__(self, opening: str) -> None:
        self._opening = opening
        self._read: list[str] = []
        self._state = _hash(opening)

    def of(self, pieces: list[str], closing: str) -> str:
        """The digest of the opening, the pieces and the closing. Only the last piece is expected to change."""
        *lasting, last = pieces
        if not lasting:
            return _hash(self._opening + last + closing).hexdigest()
        if lasting[: len(self._read)] != self._read:
            self._read, self._state = [], _hash(self._opening)
        self._state.update("".join(lasting[len(self._read) :]).encode())
        self._read = lasting
        whole = self._state.copy()
        whole.update((last + closing).encode())
        return whole.hexdigest()


def digest_of_content(value: Any) -> str:
    """The same for a value and for what a store gives back of it. An object with no JSON form counts by its type."""
    try:
        return digest(_json_form(value))
    except (RecursionError, ValueError):  # it holds itself
        return digest(_stand_in(value))


def _json_form(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list | tuple):
        return [_json_form(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_json_form, value), key=encode)
    if isinstance(value, dict):
        return {str(_json_form(key)): _json_form(item) for key, item in value.items()}
    if isinstance(value, Iterator):
        return _stand_in(value)
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, bytes_mode="hex", fallback=_stand_in, context={Attachment: _stand_in})


def _stand_in(value: Any) -> str:
    return value.digest if isinstance(value, Attachment) else type(value).__name__
