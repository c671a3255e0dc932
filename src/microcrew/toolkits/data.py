"""`Data`: exact figures from a CSV file, and summaries of text too long for one prompt."""

from __future__ import annotations

import contextvars
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from microcrew._tables.reading import TOTAL, UNIT, is_amount, read_amount, read_table, show, tidy
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import ConfigError, ToolError
from microcrew.nodes import Map, step
from microcrew.toolkits.files import Folder
from microcrew.tools import tool

MAX_PIECES = 40  # whose summaries must fit in one prompt
OPERATIONS: dict[str, Callable[[list[Decimal]], Any]] = {
    "sum": sum,
    "mean": statistics.mean,
    "median": statistics.median,
    "min": min,
    "max": max,
}


class Data:
    """The CSV and text files under `root`. `decimal` is "." or ",", for files that don't show which they use."""

    def __init__(
        self, root: str | Path, *, encoding: str = "utf-8-sig", decimal: str | None = None, piece_size: int = 6000
    ) -> None:
        if decimal not in (None, ".", ","):
            raise ConfigError(f'`decimal` is "." or ",", not {decimal!r}.')
        if not (isinstance(piece_size, int) and piece_size >= 100):
            raise ConfigError(f"`piece_size` is a number of characters from 100 up, not {piece_size!r}.")
        self._folder, self.decimal = Folder(root, encoding), decimal
        # In an empty context, so that it joins no crew of the user's.
        crew = contextvars.Context().run(_summariser, self._folder, piece_size)
        self.summarise_file = crew.as_tool("summarise_file", "Summarise a text file. The message is its path alone.")
        self.tools = [self.describe_csv, self.aggregate_csv, self.summarise_file]

    @tool
    def describe_csv(self, path: str) -> str:
        """Show the number of rows and the columns of a CSV file."""
        sheet = Sheet(self._folder.read(path), self.decimal)
        columns = (f"{name or '(no name)'}: {_describe(sheet, index)}" for index, name in enumerate(sheet.header))
        return "\n".join([f"{len(sheet.rows)} rows", *sheet.notes, *_doubts_in_any_column(sheet), *columns])

    @tool
    def aggregate_csv(
        self,
        path: str,
        operation: Literal["sum", "mean", "median", "min", "max", "count"],
        column: str,
        group_by: str = "",
    ) -> str:
        """Calculate a figure from a column of a CSV file.

        Args:
            group_by: Another column, for a figure for each of its values. Leave out for one figure.
        """
        sheet = Sheet(self._folder.read(path), self.decimal)
        cells = sheet.cells(sheet.find(column))
        if operation == "count":
            values, unit = dict.fromkeys(cells, Decimal(1)), ""
            notes = [*sheet.notes, *_doubts_in_any_column(sheet)]
        else:
            values, unit = sheet.numbers(cells)
            notes = [*sheet.notes, *_doubts(sheet, column, values, unit, operation)]
        if len(cells) < len(sheet.rows):
            notes.append(f"Rows left out for having no {column}: {len(sheet.rows) - len(cells)}")
        key = sheet.find(group_by) if group_by else None
        groups: dict[str, dict[int, str]] = {}
        for line, row in sheet.rows.items():
            name = "" if key is None else row[key] or "(empty)"
            groups.setdefault(loosely(name), {})[line] = name
        figures = []
        for names in groups.values():
            label = "" if key is None else f" for {' / '.join(dict.fromkeys(names.values()))}"
            found = [values[line] for line in names if line in values]
            figures.append(f"{operation} of {column}{label}: {_figure(operation, found, unit)}")
        return "\n".join([*notes, *figures]) or "The file has no rows."


def _summariser(folder: Folder, size: int) -> Crew:
    """A crew, not a function, so that it has the caller's model, budget and journal."""

    # Format 1 of the keys knew a step by its bytecode, so an edit to this one makes such runs read their file again.
    def split(*, message: str) -> list[str]:
        if not (text := folder.read(message.strip()).strip()):
            raise ToolError(f"{message!r} is empty.")
        most = f".{{{size // 2},{size - 1}}}"  # a piece ends at a line's end if it can, and else between words
        pieces = re.findall(rf"(?s).{{1,{size}}}\Z|{most}\n|{most}\s|.{{{size}}}", text)
        if len(pieces) > MAX_PIECES:
            raise ToolError(
                f"{message!r} makes {len(pieces):,} pieces, over the limit of {MAX_PIECES}. Raise `piece_size`."
            )
        return pieces

    role = "You write short, faithful summaries."
    with Crew("Summary", verbose=False) as crew:
        pieces = step(split)
        with Map(name="Pieces") as each:
            Agent("Piece summariser", role, "Summarise this piece of {message} in three sentences at most.")
        pieces >> each >> Agent("Summary joiner", role, "Join these summaries of {message} into one. Cover them all.")
    return crew


def _doubts(sheet: Sheet, column: str, values: dict[int, Decimal], unit: str, operation: str) -> list[str]:
    """Notes on rows that look like totals by their numbers alone. They still count, since 10, 20, 30 may be data."""
    totals = likely_totals(values)
    if not totals:
        return []
    notes = [
        f"Counted line {line}, though it may be a total, as it is the sum of other rows: {show(sheet.rows[line])}"
        for line in totals[-10:]
    ]
    others = [values[line] for line in values.keys() - totals]
    return [*notes, f"Without such lines, the {operation} of {column} is {_figure(operation, others, unit)}."]


def _doubts_in_any_column(sheet: Sheet) -> list[str]:
    for index, name in enumerate(sheet.header):
        with suppress(ToolError):  # a column of text
            values, unit = sheet.numbers(sheet.cells(index))
            numbers_the_rows = list(values.values()) == [1, 2, 3]
            if likely_totals(values) and not numbers_the_rows:
                return _doubts(sheet, name, values, unit, "sum")
    return []


def _figure(operation: str, numbers: list[Decimal], unit: str) -> str:
    if operation == "count":
        return str(len(numbers))
    if not numbers:
        return "no values"
    value = OPERATIONS[operation](numbers)
    if operation == "mean":
        value = Decimal(f"{value:.12g}")
    return f"{value.normalize():f} {unit}".strip()


def _describe(sheet: Sheet, index: int) -> str:
    cells = sheet.cells(index)
    gaps = len(sheet.rows) - len(cells)
    empty = f"; {gaps} empty" if gaps else ""
    counts = Counter(cells.values())
    common = ", ".join(f"{value[:40]!r} ({count})" for value, count in counts.most_common(5))
    text = f"text; {len(counts)} different, such as {common}{empty}" if cells else "empty"
    if sum(map(is_amount, cells.values())) <= len(cells) / 2:
        return text
    try:
        values, unit = sheet.numbers(cells)
    except ToolError as error:
        return f"{text}. {error}"
    return f"numbers; {', '.join(f'{name} {_figure(name, [*values.values()], unit)}' for name in OPERATIONS)}{empty}"


# `Sheet`: a table's columns as numbers, with every doubt about them told.

MISSING = {"-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
LIKE_A_TOTAL = re.compile(rf"{TOTAL.pattern}|(grand |sub-?)?totals?\b.*|.+ total", re.IGNORECASE)


class Sheet:
    """The cells of a CSV file by line number. `notes` names each line that is left out, or counted in doubt."""

    def __init__(self, text: str, decimal: str | None) -> None:
        table = read_table(text)
        self.header, self.delimiter, self.decimal = table.header, table.delimiter, decimal
        self.notes = table.notes
        self.rows: dict[int, list[str]] = {}
        last = max((line for line in table.rows if line not in table.doubts), default=0)
        for line, written in table.rows.items():
            row = [tidy(cell) for cell in written]
            words = [cell for cell in row if cell and not is_amount(cell)]
            like_a_total = words and LIKE_A_TOTAL.fullmatch(words[0].rstrip(":"))
            doubt = table.doubts.get(line, "a total" if like_a_total and len(words) == 1 else "")
            if doubt and (doubt == "a note" or line >= last or self._adds_up(row)):
                self.notes.append(f"Left out line {line}, {doubt}: {show(row)}")
                continue
            if like_a_total:  # A firm may be called Total.
                self.notes.append(f"Counted line {line}, though it may be a total: {show(row)}")
            self.rows[line] = row
        if len(self.notes) > 20:
            self.notes[20:] = ["There are more such lines."]

    def _adds_up(self, row: list[str]) -> bool:
        """Whether one of a row's numbers is the sum of some rows just above it, as a subtotal's is."""
        for (index, cell), mark in itertools.product(enumerate(row), ".,"):
            if (total := read_amount(cell, mark)) is not None:
                above = (read_amount(other[index], mark) or Decimal(0) for other in reversed(self.rows.values()))
                if any(_near(total, added) for added in itertools.accumulate(above)):
                    return True
        return False

    def find(self, name: str) -> int:
        found = [i for i, title in enumerate(self.header) if title == tidy(name)]
        found = found or [i for i, title in enumerate(self.header) if loosely(title) == loosely(name)]
        if len(found) != 1:
            raise ToolError(f"{len(found)} columns are called {name!r}. The columns are: {', '.join(self.header)}.")
        return found[0]

    def cells(self, column: int) -> dict[int, str]:
        """The cells of a column that hold a value, by line."""
        cells = {line: row[column] for line, row in self.rows.items() if row[column]}
        numeric = any(map(is_amount, cells.values()))  # among words, NA may be North America
        return {line: cell for line, cell in cells.items() if not (numeric and cell.casefold() in MISSING)}

    def numbers(self, cells: dict[int, str]) -> tuple[dict[int, Decimal], str]:
        """A column's numbers by line, and their unit. It is an error if any of them could be read in two ways."""
        readings = {mark: _read(cells, mark) for mark in self.decimal or ".,"}
        best = max(readings.values(), key=len)
        for line, cell in cells.items():
            if line not in best:
                raise ToolError(f"Line {line} has {cell!r}, which is not a number like the others. Mend it.")
        for other in readings.values():
            if len(other) == len(best) and other != best:
                unsure = next(line for line in best if best[line] != other[line])
                return readings[self._mark(unsure, cells[unsure])], _unit(cells)
        return best, _unit(cells)

    def _mark(self, line: int, cell: str) -> str:
        """The decimal mark for a number such as 1,234, if the other columns show it."""
        marks = set()
        for row in self.rows.values():
            for other in row:
                possible = [mark for mark in ".," if read_amount(other, mark) is not None]
                if len(possible) == 1:
                    marks.add(possible[0])
        if len(marks) == 1 and self.delimiter != ",":
            return marks.pop()
        if self.delimiter == "," and "," not in marks and (marks or "," not in cell):
            return "."
        raise ToolError(
            f"Line {line} has {cell!r}, and the file does not show whether that mark is for thousands or for decimals. "
            'Set Data(decimal=".") or Data(decimal=",").'
        )


def likely_totals(numbers: dict[int, Decimal]) -> list[int]:
    """The lines that add up other lines, whatever their label: a last one with its subtotals, or else a first one."""
    if len(numbers) < 3:
        return []
    found: list[int] = []
    counted = group = Decimal(0)  # the sums of all the other lines so far, and of those since the last subtotal
    in_group = 0
    for line, number in numbers.items():
        if (in_group > 1 and _near(number, group)) or (found and _near(number, counted)):
            found.append(line)
            group, in_group = Decimal(0), 0
        else:
            counted, group, in_group = counted + number, group + number, in_group + 1
    first, *_, last = numbers
    if last in found:
        return found
    whole = sum(numbers.values())  # any subtotals were chance
    return [line for line in (last, first) if _near(numbers[line], whole - numbers[line])][:1]


def loosely(name: str) -> str:
    """What two spellings of one name have in common."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold().replace("_", " ").rstrip(".")


def _near(total: Decimal, added: Decimal) -> bool:
    """Whether a number is a sum, but for the rounding of the cells that were added."""
    last_place = Decimal(1).scaleb(int(total.as_tuple().exponent))
    return total != 0 and abs(total - added) <= min(5 * last_place, abs(total) / 1000)


def _read(cells: dict[int, str], mark: str) -> dict[int, Decimal]:
    numbers = {line: read_amount(cell, mark) for line, cell in cells.items()}
    return {line: number for line, number in numbers.items() if number is not None}


def _unit(cells: dict[int, str]) -> str:
    units = sorted({unit for cell in cells.values() for unit in re.findall(UNIT, cell)})
    some_in_percent = units == ["%"] and not all("%" in cell for cell in cells.values())
    if len(units) > 1 or some_in_percent:
        raise ToolError(f"The column mixes units ({', '.join(units)}). Give each unit a column of its own.")
    return "".join(units)
