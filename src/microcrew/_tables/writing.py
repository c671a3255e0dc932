"""Writing a table: CSV in which no cell is a formula, or JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from microcrew._tables.reading import JSON_LINES, is_amount
from microcrew.errors import ConfigError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
FORMULA_SIGNS = ("=", "+", "-", "@")


def table_text(rows: Sequence[Mapping[str, Any]], suffix: str) -> str:
    """Rows of JSON values, in the format that a file's ending calls for."""
    if suffix.lower() in JSON_LINES:
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=DELIMITERS.get(suffix.lower(), ","))
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if value.lstrip().startswith(FORMULA_SIGNS) and not is_amount(value):
        return f"'{value}"
    return value


def check_writable(path: Path) -> None:
    """Refuse a path before the work that would fill it is paid for."""
    if path.suffix.lower() not in (*DELIMITERS, *JSON_LINES):
        raise ConfigError(f"Can't write a table as {path}. End its name in .csv, .tsv or .jsonl.")
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a plain file. Give another name.")
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"Can't write {path}: its folder is missing or read-only. Make it, or give another path.")
