"""Reading a table from a file: its delimiter, its header, its numbers, and the lines around it that are no rows."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from statistics import median_high
from typing import Any

from microcrew.errors import ConfigError, ToolError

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


# Finding the table in a CSV file: its delimiter, its header, and the lines around it that are not data.

PLAIN = str.maketrans("−’", "-'", "\u200b\ufeff\x1a")
TOTAL = re.compile(
    r"(grand |sub-?)?total[set]?|sum|summe|gesamt(summe|ergebnis)?|totaal|razem|celkem|toplam|yhteensä|összesen"
    r"|итого?|всего|σύνολο|المجموع|合計|合计|総計|總計|总计|小計|小计|합계",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Table:
    """The cells as they were written, by the line on which their row starts. `notes` names each line left out."""

    header: list[str]
    rows: dict[int, list[str]]
    notes: list[str]
    delimiter: str


def read_rows(path: str | Path, encoding: str = "utf-8-sig") -> tuple[list[dict[str, str]], list[str]]:
    """A CSV file's rows by column name, and notes for the user on the lines left out: titles, totals, footnotes."""
    try:
        table = read_table(Path(path).expanduser().read_text(encoding))
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f'{path} is not text in the encoding {encoding}. Save it as "CSV UTF-8".') from None
    except ToolError as error:
        raise ConfigError(f"{path}: {error}") from None
    columns: dict[str, int] = {}
    for index, name in enumerate(table.header):
        if name in columns:
            raise ConfigError(f"{path} has two columns called {name!r}. Rename one.")
        if name or any(row[index] for row in table.rows.values()):
            columns[name or f"column_{index + 1}"] = index
    rows = [{name: row[index] for name, index in columns.items()} for row in table.rows.values()]
    return rows, table.notes


def read_table(text: str) -> Table:
    """The table in the text of a CSV file. A text that holds none is a `ToolError`."""
    if "\0" in text:
        raise ToolError('The file is not CSV in UTF-8. Save it as "CSV UTF-8".')
    declared = re.match(r'"?sep=(.).*', text)
    if declared:
        text, delimiter = text[declared.end() :], declared[1]
    else:
        delimiter = max("\t;,|", key=lambda each: _fit(text, each))
    written, after_gap = _rows(text, delimiter)
    rows = {line: [tidy(cell) for cell in row] for line, row in written.items()}
    top, last = _extent(rows)
    header = rows[top]
    if any(is_amount(cell) and not re.fullmatch(r"\d{1,4}", cell) for cell in header):  # a year is a name
        raise ToolError(f"Line {top} has numbers where the columns' names belong. Add a row of names above it.")

    body: dict[int, list[str]] = {}
    notes, in_footer = [], False
    for line, row in rows.items():
        if line > last and (len(row) == 1 or line in after_gap):
            in_footer = True
        words = [cell for cell in row if cell and not is_amount(cell)]
        labelled = len(words) == 1 and any(map(is_amount, row)) and TOTAL.fullmatch(words[0].rstrip(":："))
        unlabelled = line == last and not words and not row[0] and body and all(above[0] for above in body.values())
        if line < top or in_footer:
            notes.append(f"Left out line {line}, a note: {show(row)}")
        elif any(row[len(header) :]):
            raise ToolError(f"Line {line} has more cells than the header on line {top}. Quote any with {delimiter!r}.")
        elif row == header:
            continue
        elif labelled or unlabelled:
            notes.append(f"Left out line {line}, a total: {show(row)}")
            in_footer = line >= last
        else:
            body[line] = (written[line] + [""] * len(header))[: len(header)]
    return Table(header, body, notes, delimiter)


def tidy(cell: str) -> str:
    """A cell on one line, without the invisible and typographic characters that a spreadsheet adds."""
    return " ".join(unicodedata.normalize("NFC", cell).translate(PLAIN).split())


def show(row: list[str]) -> str:
    return " ".join(filter(None, row))[:80]


def _extent(rows: dict[int, list[str]]) -> tuple[int, int]:
    """The lines of the header, and of the last row that has more than a first cell."""
    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual = median_high([count for count in filled.values() if count > 1] or [1])
    # A title fills few cells. A header has at most its corner empty, or fills most.
    top = next(line for line, row in rows.items() if filled[line] > usual / 2 or (not row[0] and all(row[1:])))
    last = max(line for line, row in rows.items() if any(row[1:]) or usual == 1)
    return top, last


def _rows(text: str, delimiter: str) -> tuple[dict[int, list[str]], set[int]]:
    """The rows that are not blank, by line, and the lines of those that follow a blank one."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, after_gap, line = {}, set(), 1
    try:
        for row in reader:
            if any(map(tidy, row)):
                rows[line] = [cell.strip() for cell in row]
            else:
                after_gap.add(reader.line_num + 1)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ToolError(f"The row at line {line} is not CSV ({error}). Check its quotation marks.") from None
    if not rows:
        raise ToolError("The file is empty.")
    return rows, after_gap


def _fit(text: str, delimiter: str) -> int:
    """How many of the first rows the delimiter cuts into the same number of cells."""
    widths: list[int] = []
    with suppress(csv.Error):
        for row in islice(filter(any, csv.reader(io.StringIO(text), delimiter=delimiter)), 200):
            widths.append(1 if is_amount(delimiter.join(row)) else len(row))  # 1,5 may be one number
    fit = max(Counter(width for width in widths if width > 1).values(), default=0)
    only_punctuation = fit and widths[0] == 1 and (fit == 1 or fit < len(widths) / 4)  # as in one column of sentences
    return 0 if only_punctuation else fit


# Numbers as spreadsheets write them: with groups of digits, either decimal mark, a currency or brackets.

UNIT = r"[$€£¥₹%]|(?:USD|EUR|GBP|CHF|JPY|CAD|AUD)"
AMOUNT = re.compile(rf"([-+(]?) ?({UNIT})? ?([-(]?) ?([\d.,' ]*\d\.?(?:[eE][-+]?\d{{1,3}})?) ?({UNIT})?([-)]?)")
_DIGITS = {  # by decimal mark; groups of two are India's
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(([{group} ']\d{{3}})+|(,\d\d)+,\d{{3}}))([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}


def is_amount(cell: str) -> bool:
    return bool(AMOUNT.fullmatch(cell))


def read_amount(cell: str, mark: str) -> Decimal | None:
    """A cell's number, if it is one where `mark` is the decimal mark."""
    found = AMOUNT.fullmatch(cell)
    if not found or not _DIGITS[mark].fullmatch(found[4]):
        return None
    sign = _SIGNS.get(found[1] + found[3] + found[6])
    if sign is None:
        return None
    digits = re.sub(rf"[^\deE+{mark}-]", "", found[4])
    return Decimal(sign + digits.replace(",", "."))
