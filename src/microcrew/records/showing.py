"""A value as a model is shown it: text, in which each attachment stands by its label."""

from __future__ import annotations

import json
from collections.abc import Iterator
from enum import Enum
from typing import Any

from microcrew.records.attachment import Attachment
from microcrew.records.errors import GraphError

# Tables and arrays print with their middle left out. Each of these methods gives all of one.
_WHOLE = ("to_csv", "write_csv", "to_pylist", "tolist")


def valid_unicode(text: str) -> str:
    """Join split surrogate pairs and replace lone halves, which no encoder accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def show(value: Any, attachments: list[Attachment]) -> str:
    """A string as it is, anything else as JSON, or failing that as it prints. Its attachments join the list."""
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, str):
        try:
            plain = _plain(value, attachments)
        except RecursionError:  # it holds itself
            plain = str(value)
        value = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return valid_unicode(value)


def _plain(value: Any, attachments: list[Attachment]) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, attachments) for item in value]
    if isinstance(value, dict):
        return {show(key, attachments): _plain(item, attachments) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return _decoded(value)
    if isinstance(value, Iterator):
        return str(value)  # showing it must not use it up
    from pydantic_core import to_jsonable_python

    def without_json(part: Any) -> Any:
        if isinstance(part, Attachment):
            if part not in attachments:
                attachments.append(part)
            return str(part)
        whole = next((getattr(part, name) for name in _WHOLE if hasattr(type(part), name)), None)
        return whole() if whole else str(part)

    try:
        return to_jsonable_python(value, fallback=without_json, context={Attachment: without_json})
    except ValueError:  # it holds itself, or bytes that are no text
        return str(value)


def _decoded(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise GraphError(
            f"A model can't be shown {len(data):,} bytes that are no UTF-8 text. "
            "Wrap a picture or a PDF in Attachment(...), and decode anything else."
        ) from None
