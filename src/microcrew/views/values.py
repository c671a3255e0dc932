"""A run's inputs, items and outputs as people read them."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from microcrew.records.attachment import JSON_KEY, Attachment
from microcrew.records.values import jsonable
from microcrew.views.words import one_line


def readable(value: Any, indent: int | None = None) -> tuple[str, list[Attachment]]:
    """A value as text, and the attachments in it, which the text only names."""
    found: list[Attachment] = []
    plain = _plain(value, found)
    text = plain if isinstance(plain, str) else json.dumps(plain, indent=indent, ensure_ascii=False)
    return text, found


def item_name(item: Any) -> str:
    """A few words of an item's content. Those of a row are its values, since every row has the same keys."""
    plain = _plain(item, [])
    parts = list(plain.values()) if isinstance(plain, dict) else [plain]
    return one_line(", ".join(readable(part)[0] for part in parts if part not in (None, "")), 60)


def _plain(value: Any, found: list[Attachment]) -> Any:
    def visit(part: Any) -> Any:
        if not isinstance(part, Attachment | dict | list | tuple):
            part = jsonable(part)
        if isinstance(part, dict) and JSON_KEY in part:
            with suppress(ValueError):  # it only looks like a stored attachment
                part = Attachment.from_json(part)
        if isinstance(part, Attachment):
            found.append(part)
            return part.name or str(part)
        if isinstance(part, dict):
            return {str(key): visit(inner) for key, inner in part.items()}
        if isinstance(part, list | tuple):
            return [visit(inner) for inner in part]
        return part

    try:
        return visit(value)
    except RecursionError:  # it holds itself
        return str(value)
