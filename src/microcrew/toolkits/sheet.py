"""`Sheet`: a table's columns as numbers, with every doubt about them told."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

from microcrew.records.errors import ToolError
from microcrew.tables.amounts import UNIT, is_amount, read_amount
from microcrew.tables.reading import TOTAL, read_table, show, tidy

MISSING = {"-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
LIKE_A_TOTAL = re.compile(rf"{TOTAL.pattern}|(grand |sub-?)?totals?\b.*|.+ total", re.IGNORECASE)


class Sheet:
    """The cells of a CSV file by line number. `notes` names each line that is left out, or counted in doubt."""

    def __init__(self, text: str, decimal: str | None) -> None:
        table = read_table(text)
        self.header, self.delimiter, self.decimal = table.header, table.delimiter, decimal
        self.notes = table.notes
        self.rows: dict[int, list[str]] = {}
        for line, written in table.rows.items():
            row = [tidy(cell) for cell in written]
            words = [cell for cell in row if cell and not is_amount(cell)]
            like_a_total = words and LIKE_A_TOTAL.fullmatch(words[0].rstrip(":"))
            if like_a_total and len(words) == 1:
                self.notes.append(f"Left out line {line}, a total: {show(row)}")
                continue
            if like_a_total:  # a firm may be called Total
                self.notes.append(f"Counted line {line}, though it may be a total: {show(row)}")
            self.rows[line] = row
        if len(self.notes) > 20:
            self.notes[20:] = ["There are more such lines."]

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
