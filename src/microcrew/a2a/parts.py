"""Values as the parts of an A2A message or artifact, and back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from a2a.helpers import new_data_part
from a2a.types import Part
from google.protobuf.json_format import MessageToDict

from microcrew.records.attachment import Attachment
from microcrew.records.values import strict_json, valid_unicode, with_attachments

APPROVAL = "approval"  # the key in a question's metadata that says so
YES_OR_NO = " (yes/no)"


def as_parts(value: Any) -> list[Part]:
    """Text, a file, a list of texts and files, or else data."""
    value = with_attachments(strict_json(value))
    items = value if _is_text_and_files(value) else [value]
    return [_as_part(item) for item in items]


def _is_text_and_files(value: Any) -> bool:
    if not (isinstance(value, list) and any(isinstance(item, Attachment) for item in value)):
        return False
    return all(isinstance(item, str | Attachment) for item in value)


def _as_part(value: Any) -> Part:
    if isinstance(value, str):
        return Part(text=valid_unicode(value))
    if isinstance(value, Attachment):
        return Part(raw=value.data, media_type=value.media_type, filename=value.name)
    return new_data_part(strict_json(value), "application/json")


def values_of(parts: Iterable[Part], between: str) -> list[Any]:
    """A value for each part, but for texts in a row, which `between` joins. An address is never fetched."""
    values: list[Any] = []
    for value in map(_value_of, parts):
        if values and isinstance(value, str) and isinstance(values[-1], str):
            values[-1] += between + value
        else:
            values.append(value)
    return values


def _value_of(part: Part) -> Any:
    if part.HasField("data"):
        return _with_integers(MessageToDict(part.data))
    if part.HasField("url"):
        return f"<{part.url}>"
    if part.HasField("raw") and part.media_type.startswith("text/"):
        return part.raw.decode(errors="replace")
    if part.HasField("raw"):
        attachment = Attachment(part.raw)
        attachment.name = part.filename
        return attachment
    return part.text


def _with_integers(value: Any) -> Any:
    """The protocol has only floats, and an order 1042 must not become 1042.0."""
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in sorted(value.items())}  # it keeps no order either
    return int(value) if isinstance(value, float) and value.is_integer() else value
