"""Writing a table as CSV, JSON Lines or a workbook, in which no text becomes a formula."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from microcrew._tables.reading import JSON_LINES, Source, is_amount
from microcrew._values import as_text, strict_json
from microcrew.errors import ConfigError, require

Rows = Sequence[Mapping[str, Any]]  # All have the same columns.

FORMULA_SIGNS = ("=", "+", "-", "@")
DATE_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


def check_writable(path: Path, source: Source) -> None:
    """Refuse a path before the work that would fill it is paid for."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".xlsx", *JSON_LINES):
        raise ConfigError(f"Can't write a table as {path}. End its name in .csv, .tsv, .xlsx or .jsonl.")
    if path.suffix.lower() == ".xlsx":
        require("xlsxwriter", "tables")
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a plain file. Give another name.")
    if path.exists() and source.path and source.path.exists() and path.samefile(source.path):
        raise ConfigError(f"{path} would replace the input. Give another name.")
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"Can't write {path}: its folder is missing or read-only. Make it, or give another path.")


def table_bytes(rows: Rows, suffix: str, source: Source) -> bytes:
    """The content of a file with this ending."""
    if suffix.lower() == ".xlsx":
        return _workbook(rows)
    text = table_text(rows, suffix, source)
    if suffix.lower() in JSON_LINES:
        return text.encode()
    try:
        return text.encode(_form(suffix, source).encoding)
    except UnicodeError:
        return text.encode("utf-8-sig")  # Excel knows UTF-8 only by this mark.


def table_text(rows: Rows, suffix: str, source: Source) -> str:
    if suffix.lower() in JSON_LINES:
        return "".join(json.dumps(strict_json(row), ensure_ascii=False) + "\n" for row in rows)
    form = _form(suffix, source)
    as_they_came = source.rows[0].keys() if source.delimiter else ()

    def cell(column: str, value: Any) -> str:
        text = "" if value is None else as_text(value)
        if isinstance(value, float):
            return text.replace(".", form.decimal)
        if column not in as_they_came and text.lstrip().startswith(FORMULA_SIGNS) and not is_amount(text):
            return f"'{text}"
        return text

    # `csv` quotes a lone carriage return only if its own lines end in one, so theirs is replaced afterwards.
    lines = [f"sep={form.delimiter}\r\n"] if form.names_delimiter else []
    writer = csv.writer(SimpleNamespace(write=lines.append), delimiter=form.delimiter)
    for row in ({name: name for name in rows[0]}, *rows):
        writer.writerow([cell(column, value) for column, value in row.items()])
    return "".join(line.removesuffix("\r\n") + form.newline for line in lines)


def _form(suffix: str, source: Source) -> Source:
    """A CSV file goes out as it came in, unless its ending changes."""
    if source.delimiter and source.path and source.path.suffix.lower() == suffix.lower():
        return source
    return Source(delimiter="\t" if suffix.lower() in (".tsv", ".txt") else ",")


def _workbook(rows: Rows) -> bytes:
    file = io.BytesIO()
    with require("xlsxwriter", "tables").Workbook(file, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(rows[0]) - 1, 20)  # A date in a narrower column shows as ####.
        formats = {kind: book.add_format({"num_format": form}) for kind, form in DATE_FORMATS.items()}
        for line, row in enumerate([{name: name for name in rows[0]}, *rows]):
            for place, (column, value) in enumerate(row.items()):
                if _fits_a_cell(value):
                    form = next((form for kind, form in formats.items() if isinstance(value, kind)), None)
                    problem = sheet.write(line, place, value, form)
                else:
                    problem = sheet.write_string(line, place, as_text(value))
                if problem:
                    raise ConfigError(f"Excel has no room for {column!r} of row {line}. Save the table as .csv.")
    return file.getvalue()


def _fits_a_cell(value: Any) -> bool:
    """Excel keeps 15 digits of a number, no time zone, and no day before March 1900. All else is written as text."""
    if isinstance(value, int | Decimal):
        return Decimal(value).is_finite() and len(Decimal(value).as_tuple().digits) <= 15
    if isinstance(value, date | time):
        return not getattr(value, "tzinfo", None) and getattr(value, "year", 1901) > 1900
    return value is None or isinstance(value, timedelta) or (isinstance(value, float) and abs(value) < 1e308)
