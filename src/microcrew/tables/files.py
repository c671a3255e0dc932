"""A table as a file: CSV, or JSON Lines, by the ending of its name."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from microcrew.records.errors import ConfigError
from microcrew.tables.reading import read_rows

JSON_LINES = (".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


def read_file(path: str | os.PathLike[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, of which there is at least one, and notes for the user on the lines left out."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        raise ConfigError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    if suffix == ".json":
        raise ConfigError(f"{path} is named as JSON. Write one object on each line, in a file that ends in .jsonl.")
    rows, notes = (_read_json_lines(path), []) if suffix in JSON_LINES else read_rows(path)
    if not rows:
        raise ConfigError(f"{path} has no rows. A CSV file needs a line of column names, and then the rows.")
    return rows, notes


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as that.") from None
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise ConfigError(f'{path}, line {number}, is no JSON object. Write each row as {{"name": "value"}}.')
        rows.append(row)
    return rows
