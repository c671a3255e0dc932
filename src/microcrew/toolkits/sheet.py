"""The reading of a CSV file as spreadsheets save it: its table, and its numbers."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from statistics import median_high

from microcrew.records.errors import ToolError

PLAIN = str.maketrans("−’", "-'", "\u200b\ufeff\x1a")
MISSING = {"-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
TOTAL = re.compile(r"(grand |sub-?)?totals?\b.*|.+ total|totale|sum|summe|gesamt(summe|ergebnis)?|totaal", re.I)
UNIT = r"[$€£¥₹%]|(?:USD|EUR|GBP|CHF|JPY|CAD|AUD)"
AMOUNT = re.compile(rf"([-+(]?) ?({UNIT})? ?([-(]?) ?([\d.,' ]*\d\.?(?:[eE][-+]?\d{{1,3}})?) ?({UNIT})?([-)]?)")
DIGITS = {  # by decimal mark; groups of two are India's
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(([{group} ']\d{{3}})+|(,\d\d)+,\d{{3}}))([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    """A table's cells by line number, and notes on every line that was left out of it."""

    header: list[str]
    rows: dict[int, list[str]]
    notes: list[str]
    delimiter: str
    decimal: str | None

    def find(self, name: str) -> int:
        found = [i for i, title in enumerate(self.header) if title == _tidy(name)]
        found = found or [i for i, title in enumerate(self.header) if loosely(title) == loosely(name)]
        if len(found) != 1:
            raise ToolError(f"{len(found)} columns are called {name!r}. The columns are: {', '.join(self.header)}.")
        return found[0]

    def cells(self, column: int) -> dict[int, str]:
        """The cells of a column that hold a value, by line."""
        cells = {line: row[column] for line, row in self.rows.items() if row[column]}
        numeric = any(map(AMOUNT.fullmatch, cells.values()))  # among words, NA may be North America
        return {line: cell for line, cell in cells.items() if not (numeric and cell.casefold() in MISSING)}

    def numbers(self, cells: dict[int, str]) -> tuple[dict[int, Decimal], str]:
        """A column's numbers by line, and their unit. It is an error if any of them could be read in two ways."""
        readings = [{line: _number(cell, mark) for line, cell in cells.items()} for mark in self.decimal or ".,"]
        best = min(readings, key=lambda reading: [*reading.values()].count(None))
        for line, number in best.items():
            if number is None:
                raise ToolError(f"Line {line} has {cells[line]!r}, which is not a number like the others. Mend it.")
        if all(readings[-1].values()) and (unsure := [line for line in best if best[line] != readings[-1][line]]):
            best = readings[".,".index(self._mark(unsure[0], cells[unsure[0]]))]
        if len(units := sorted({unit for cell in cells.values() for unit in re.findall(UNIT, cell)})) > 1 or (
            units == ["%"] and not all("%" in cell for cell in cells.values())
        ):
            raise ToolError(f"The column mixes units ({', '.join(units)}). Give each unit a column of its own.")
        return {line: Decimal(str(number)) for line, number in best.items()}, "".join(units)

    def _mark(self, line: int, cell: str) -> str:
        """The decimal mark for a number such as 1,234, if the other columns show it."""
        read = ({mark for mark in ".," if _number(other, mark)} for row in self.rows.values() for other in row)
        marks = {mark for found in read if len(found) == 1 for mark in found}
        if len(marks) == 1 and self.delimiter != ",":
            return marks.pop()
        if self.delimiter == "," and "," not in marks and (marks or "," not in cell):
            return "."
        raise ToolError(
            f"Line {line} has {cell!r}, and the file does not show whether that mark is for thousands or for decimals. "
            'Set Data(decimal=".") or Data(decimal=",").'
        )


def read_sheet(text: str, decimal: str | None) -> Sheet:
    if declared := re.match(r'"?sep=(.).*', text):
        text = text[declared.end() :]
    delimiter = declared[1] if declared else max("\t;,|", key=lambda each: _fit(text, each))
    rows = _rows(text, delimiter)
    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual = median_high([count for count in filled.values() if count > 1] or [1])
    # A title fills few cells. A header has at most its corner empty, or fills most.
    top = next(line for line, row in rows.items() if filled[line] > usual / 2 or (not row[0] and all(row[1:])))
    header, body, notes = rows[top], dict[int, list[str]](), []
    if any(AMOUNT.fullmatch(cell) and not re.fullmatch(r"\d{1,4}", cell) for cell in header):  # a year is a name
        raise ToolError(f"Line {top} has numbers where the columns' names belong. Add a row of names above it.")
    last = max(line for line, row in rows.items() if any(row[1:]) or usual == 1)
    for line, row in rows.items():
        words = [cell for cell in row if cell and not AMOUNT.fullmatch(cell)]
        total = line > top and words and TOTAL.fullmatch(words[0].rstrip(":"))
        unlabelled = line == last and not words and not row[0] and body and all(above[0] for above in body.values())
        if line < top or (line > last and (len(row) == 1 or line - 1 not in body)):
            notes.append(f"Left out line {line}, a note: {_show(row)}")
        elif any(row[len(header) :]):
            raise ToolError(f"Line {line} has more cells than the header on line {top}. Quote any with {delimiter!r}.")
        elif unlabelled or (total and len(words) == 1):
            notes.append(f"Left out line {line}, a total: {_show(row)}")
        elif row != header:
            body[line] = (row + [""] * len(header))[: len(header)]
            if total:  # a firm may be called Total
                notes.append(f"Counted line {line}, though it may be a total: {_show(row)}")
    return Sheet(header, body, notes[:20] + ["There are more such lines."] * (len(notes) > 20), delimiter, decimal)


def _show(row: list[str]) -> str:
    return " ".join(filter(None, row))[:80]


def _rows(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if any(cells := [_tidy(cell) for cell in row]):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ToolError(f"The row at line {line} is not CSV ({error}). Check its quotation marks.") from None
    if not rows:
        raise ToolError("The file is empty.")
    return rows


def _fit(text: str, delimiter: str) -> int:
    """How many of the first rows the delimiter cuts into the same number of cells."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        for row in islice(csv.reader(io.StringIO(text), delimiter=delimiter), 200):
            if row[1:] and not AMOUNT.fullmatch(delimiter.join(row)):  # 1,5 may be one number
                widths[len(row)] += 1
    return max(widths.values(), default=0)


def _number(cell: str, mark: str) -> str | None:
    """A cell as Python writes the number, if it is one where `mark` is the decimal mark."""
    found = AMOUNT.fullmatch(cell)
    if not found or not DIGITS[mark].fullmatch(found[4]):
        return None
    sign = {"": "", "+": "", "-": "-", "()": "-"}.get(found[1] + found[3] + found[6])
    return None if sign is None else sign + re.sub(rf"[^\deE+{mark}-]", "", found[4]).replace(",", ".")


def _tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).translate(PLAIN).split())


def loosely(name: str) -> str:
    """What two spellings of one name have in common."""
    return unicodedata.normalize("NFKC", _tidy(name)).casefold().replace("_", " ").rstrip(".")
