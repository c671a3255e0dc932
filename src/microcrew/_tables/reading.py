"""Reading a table from a file: its cells, its header, and the form in which it is to be written again."""

from __future__ import annotations

import codecs
import csv
import io
import json
import os
import re
import unicodedata
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path
from statistics import median_high
from typing import Any

from microcrew.errors import ConfigError, ToolError, require

JSON_LINES = (".jsonl", ".ndjson")
WORKBOOK = re.compile(r"(.*\.(?:xlsx|xlsm|xlsb|xls|ods))(?:#(.+))?", re.IGNORECASE)  # A sheet's name may follow.
EXCEL_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp874", "cp932", "cp949"]
EXCEL_ENCODINGS += ["gb18030", "big5", *(f"cp{page}" for page in range(1250, 1259))]
MAX_UNPACKED = 200 * 2**20  # bytes in a workbook


@dataclass
class Source:
    """A table's rows, notes on it for the user, and how it was written if it is a CSV file."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    path: Path | None = None
    delimiter: str = ""
    encoding: str = "ascii"
    newline: str = "\r\n"
    decimal: str = "."
    names_delimiter: bool = False  # Its first line is as in `sep=;`.


def read_file(path: str | os.PathLike[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, of which there is at least one, and notes for the user on all that was guessed."""
    source = read_source(path)
    return source.rows, source.notes


def read_source(name: str | os.PathLike[str]) -> Source:
    workbook = WORKBOOK.fullmatch(os.fspath(name))
    path = Path(workbook[1] if workbook else name).expanduser()
    suffix, source = path.suffix.lower(), Source(path=path)
    if suffix == ".numbers":
        raise ConfigError(f"{path} is a Numbers file. Export it to Excel.")
    if suffix == ".json":
        raise ConfigError(f"{path} is named as JSON. Write one object on each line, in a file that ends in .jsonl.")
    try:
        data = path.read_bytes()
        if workbook:
            source.rows = _by_column(_read_workbook(data, workbook[2], source), source)
        elif suffix in JSON_LINES:
            source.rows = _read_json_lines(_decode(data, source))
        else:
            source.rows = _by_column(_read_csv(_decode(data, source), source), source)
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except ToolError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not source.rows:
        raise ConfigError(f"{path} has no rows. A table needs a line of column names, and then the rows.")
    return source


def _decode(data: bytes, source: Source) -> str:
    encoding = None  # Without the extra, only UTF-8 is read.
    if find_spec("chardet"):
        import chardet

        encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=EXCEL_ENCODINGS)["encoding"]
    encoding = (encoding or "utf-8").lower()
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise ToolError('It is not UTF-8 text. Save it as that, or pip install "microcrew[tables]".') from None
    if not data.isascii():
        source.encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else encoding
        if not encoding.startswith("utf"):
            source.notes.append(f'Read as {encoding}. If its letters come out wrong, save it as "CSV UTF-8".')
    return text


def _read_json_lines(text: str) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise ToolError(f'Line {number} is no JSON object. Write each row as {{"name": "value"}}.')
        rows.append(row)
    return rows


def _read_csv(text: str, source: Source) -> Grid:
    grid = read_table(io.StringIO(text, newline=None).read())
    source.delimiter, source.newline = grid.delimiter, "\r\n" if "\r\n" in text else "\n"
    source.names_delimiter = text.startswith(("sep=", '"sep='))
    if grid.delimiter == ";" and not re.search(r";-?\d+\.\d\d?[;\r\n]", text):
        source.decimal = ","  # That is why such a file has semicolons.
    return grid


def _by_column(grid: Grid, source: Source) -> list[dict[str, Any]]:
    """Every line under the header is a row, since a firm may be called Total."""
    source.notes += grid.notes
    for line, doubt in grid.doubts.items():
        source.notes.append(f"Line {line} is taken as a row, though it may be {doubt}: {show(grid.rows[line])}")
    columns: dict[str, int] = {}
    for index, name in enumerate(grid.header):
        if name in columns:
            raise ToolError(f"It has two columns called {name!r}. Rename one.")
        if name or any(row[index] not in ("", None) for row in grid.rows.values()):
            columns[name or f"column_{index + 1}"] = index
    return [{name: row[index] for name, index in columns.items()} for row in grid.rows.values()]


# Workbooks, whose cells keep their types.


def _read_workbook(data: bytes, sheet: str | None, source: Source) -> Grid:
    calamine = require("python_calamine", "tables")
    pads_numbers = False
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(io.BytesIO(data)) as packed:
        if sum(part.file_size for part in packed.infolist()) > MAX_UNPACKED:
            raise ToolError(f"It unpacks to over {MAX_UNPACKED // 2**20} MiB, the limit. Save its sheet as CSV.")
        pads_numbers = b'formatCode="00' in packed.read("xl/styles.xml")
    try:
        book = calamine.load_workbook(io.BytesIO(data))
        visible = [one.name for one in book.sheets_metadata if one.visible == calamine.SheetVisibleEnum.Visible]
        filled = (name for name in visible if book.get_sheet_by_name(name).height)
        chosen = sheet or next(filled, book.sheet_names[0])
        if chosen not in book.sheet_names:
            raise ToolError(f"It has no sheet {chosen!r}. Its sheets are: {', '.join(book.sheet_names)}.")
        if other := not sheet and next(filled, None):
            source.notes.append(f"Read the sheet {chosen!r}. To read another, name it: {source.path}#{other}")
        cells = book.get_sheet_by_name(chosen).to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise ToolError(f"It can't be opened as a workbook ({error}). Save it again, with no password.") from None
    rows = {line: list(map(_as_cell, row)) for line, row in enumerate(cells, 1)}
    if pads_numbers:
        _restore_zeros(rows, data, chosen)
    return _find_table(rows, "")


def _as_cell(value: Any) -> Any:
    """A workbook holds every number as a float."""
    if isinstance(value, str):
        return value.strip() or None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _restore_zeros(rows: dict[int, list[Any]], data: bytes, sheet: str) -> None:
    """A postcode is often a number in the format 00000. calamine reads no formats, so the slower openpyxl does."""
    for row in require("openpyxl", "tables").load_workbook(io.BytesIO(data), read_only=True, data_only=True)[sheet]:
        for cell in row:
            if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format):
                rows[cell.row][cell.column - 1] = str(cell.value).zfill(len(cell.number_format))


# Finding the table among a file's lines.

PLAIN = str.maketrans("−’", "-'", "\u200b\ufeff\x1a")
TOTAL = re.compile(
    r"(grand |sub-?)?total[set]?|sum|summe|gesamt(summe|ergebnis)?|totaal|razem|celkem|toplam|yhteensä|összesen"
    r"|итого?|всего|σύνολο|المجموع|合計|合计|総計|總計|总计|小計|小计|합계",
    re.IGNORECASE,
)
QUOTED = re.compile(r'(?<![^\t;,|\n]) *"[^"]*(?:""[^"]*)*"(?![^\t;,|\n ])')


@dataclass(frozen=True)
class Grid:
    """The cells as they were written, by the line on which their row starts."""

    header: list[str]
    rows: dict[int, list[Any]]
    notes: list[str]  # They name each line that was left out.
    doubts: dict[int, str]  # By line, the rows that may be "a total" or "a note".
    delimiter: str


def read_table(text: str) -> Grid:
    """The table in the text of a CSV file. A text that holds none is a `ToolError`."""
    if "\0" in text:
        raise ToolError('The file is not CSV in UTF-8. Save it as "CSV UTF-8".')
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := re.match(r'"?sep=(.).*', text):
        text, delimiter = text[declared.end() :], declared[1]
    else:
        unquoted = QUOTED.sub("cell", text)  # What stands in a quoted cell has no say in the guess.
        delimiter = max("\t;,|", key=lambda each: _fit(unquoted, each))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    try:
        for row in reader:
            rows[line] = [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ToolError(f"The row at line {line} is not CSV ({error}). Check its quotation marks.") from None
    return _find_table(rows, delimiter)


def _fit(text: str, delimiter: str) -> int:
    """How many of the first lines the delimiter cuts into the same number of cells."""
    lines = islice((line.strip("\n") for line in io.StringIO(text) if line.strip(f"\n{delimiter}")), 200)
    widths = [1 if is_amount(line) else line.count(delimiter) + 1 for line in lines]  # 1,5 may be one number.
    fit = max(Counter(width for width in widths if width > 1).values(), default=0)
    only_punctuation = fit and widths[0] == 1 and (fit == 1 or fit < len(widths) / 4)  # as in one column of sentences
    return 0 if only_punctuation else fit


def _find_table(written: dict[int, list[Any]], delimiter: str) -> Grid:
    rows = {line: cells for line, row in written.items() if any(cells := [tidy(cell) for cell in row])}
    if not rows:
        raise ToolError("The file is empty.")
    after_gap = {line for above, line in pairwise(written) if above not in rows}
    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual = median_high([count for count in filled.values() if count > 1] or [1])
    # A title fills few cells. A header has at most its corner empty, or fills most.
    top = next(line for line, row in rows.items() if filled[line] > usual / 2 or (not row[0] and all(row[1:])))
    last = max(line for line in rows if any(rows[line][1:]) or usual == 1)
    header = rows[top]
    if any(is_amount(cell) and not re.fullmatch(r"\d{1,4}", cell) for cell in header):  # A year is a name.
        raise ToolError(f"Line {top} has numbers where the columns' names belong. Add a row of names above it.")

    grid = Grid(header, {}, [], {}, delimiter)
    for line, row in rows.items():
        if line < top:
            grid.notes.append(f"Left out line {line}, a note: {show(row)}")
        elif any(row[len(header) :]):
            raise ToolError(f"Line {line} has more cells than the header on line {top}. Quote any with {delimiter!r}.")
        elif line > top and (row != header or usual == 1):  # A long report repeats its header on each page.
            words = [cell for cell in row if cell and not is_amount(cell)]
            labelled = len(words) == 1 and filled[line] > 1 and TOTAL.fullmatch(words[0].rstrip(":："))
            unlabelled = line == last and not (words or row[0]) and grid.rows and all(rows[n][0] for n in grid.rows)
            if labelled or unlabelled:
                grid.doubts[line] = "a total"
            elif line > last and (line in after_gap or next(reversed(grid.doubts), 0) >= last):
                grid.doubts[line] = "a note"
            grid.rows[line] = (written[line] + [""] * len(header))[: len(header)]
    return grid


def tidy(cell: Any) -> str:
    """A cell on one line, without the invisible and typographic characters that a spreadsheet adds."""
    return "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).translate(PLAIN).split())


def show(row: list[Any]) -> str:
    return " ".join(filter(None, map(tidy, row)))[:80]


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
