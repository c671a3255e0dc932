"""`Table`: every row of a run over a table, with its output or its error."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from microcrew._core.trace import ItemFailure
from microcrew._files import write_whole
from microcrew._messages import Charge, Question, Usage
from microcrew._tables.reading import Source
from microcrew._tables.writing import check_writable, table_bytes
from microcrew._values import as_text, strict_json
from microcrew.errors import require
from microcrew.events import Status
from microcrew.result import Result
from microcrew.views.words import any_of, count, dotted, one_line, spent

MAX_SHOWN = 10  # rows, causes of failure, and rows of one cause


class RowEnd(NamedTuple):
    """A row that the run did not take to its end is `pending`."""

    status: Status
    output: Any = None
    error: str = ""


class Table:
    """What `each` gives. It shows itself in a notebook, and `resume=` takes it.

    Attributes:
        rows: Dicts, in the input's order: the row's cells, then the output's columns, then `error`.
        status: `done`, `failed`, `paused` or `cancelled`. A table that has reached its `limit` is `done`.
        failures: The rows that failed, each with its `index`, its cells as `item`, and its `error`.
        questions: Those that wait for `answers=`.
        usage: What this run spent.
        saved: What the calls that were not made again had cost.
        estimate: What the rows that were not run would add, going by those that were. `None` if none was.
        result: The whole run, for its `report()` and its `error`.
    """

    def __init__(self, result: Result, source: Source, frame: Any, ends: Sequence[RowEnd]) -> None:
        self.result, self._source, self._frame = result, source, frame
        self.status: Status = result.status
        self.questions: list[Question] = result.questions
        self.usage: Usage = result.usage
        self.saved: Usage = result.saved
        self.rows: list[dict[str, Any]] = _joined(source.rows, ends)
        failed = [index for index, end in enumerate(ends) if end.status == "failed"]
        self.failures = [ItemFailure(index, source.rows[index], ends[index].error) for index in failed]
        self._done = sum(end.status == "done" for end in ends)
        ended = self._done + len(failed)
        self._left = len(ends) - ended
        self.estimate: Usage | None = _scaled(self.usage + self.saved, self._left / ended) if ended else None

    def to_frame(self) -> Any:
        """The frame that came in, with its index and types, and the new columns. For any other input, a pandas one."""
        is_polars = hasattr(self._frame, "with_columns")
        library = require("polars" if is_polars else "pandas", "tables")
        frame = library.DataFrame(index=range(len(self.rows))) if self._frame is None else self._frame
        columns = {name: [row[name] for row in self.rows] for name in list(self.rows[0])[len(frame.columns) :]}
        if is_polars:
            return frame.with_columns(library.Series(name, cells, strict=False) for name, cells in columns.items())
        frame = frame.copy()
        for name, cells in columns.items():
            # Beside an empty cell, pandas would make floats of whole numbers, and round the long ones.
            has_gaps = set(map(type, cells)) in ({int, type(None)}, {bool, type(None)})
            frame[name] = library.Series(library.array(cells) if has_gaps else cells, index=frame.index)
        return frame

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it as `.csv`, `.tsv`, `.xlsx` or `.jsonl`, and return the path."""
        path = Path(path).expanduser()
        check_writable(path, self._source)
        write_whole(path, table_bytes(self.rows, path.suffix, self._source))
        return path

    def __repr__(self) -> str:
        return "\n".join([f"Table {self.status}: {self._counts()}", *self._remarks()])

    def _repr_html_(self) -> str:
        from microcrew.views.pages import render

        failed = [failure.index for failure in self.failures[: MAX_SHOWN // 2]]
        shown = sorted({*range(min(len(self.rows), MAX_SHOWN)), *failed})
        rows = {n: ["" if cell is None else as_text(cell) for cell in self.rows[n].values()] for n in shown}
        words = {"counts": dotted(self._counts(), spent(self.usage)), "remarks": self._remarks()}
        return render("table.html", "microcrew._tables", table=self, rows=rows, failed=failed, **words)

    def _counts(self) -> str:
        counts = {"done": self._done, "failed": len(self.failures), "to go": self._left}
        return dotted(count(len(self.rows), "row"), *(any_of(number, word) for word, number in counts.items()))

    def _remarks(self) -> list[str]:
        """The failed rows by cause, the commonest first, and what the rest would cost. Rows count from 1 here."""
        by_cause = defaultdict(list)
        for failure in self.failures:
            by_cause[cause_of(failure.error)].append(failure)
        lines = []
        for alike in sorted(by_cause.values(), key=len, reverse=True)[:MAX_SHOWN]:
            numbers = ", ".join(str(failure.index + 1) for failure in alike[:MAX_SHOWN])
            more = f" and {len(alike) - MAX_SHOWN:,} more" if alike[MAX_SHOWN:] else ""
            lines.append(f"{'Rows' if alike[1:] else 'Row'} {numbers}{more}: {one_line(alike[0].error, 300)}")
        if len(by_cause) > MAX_SHOWN:
            lines.append(f"The column of errors has {count(len(by_cause) - MAX_SHOWN, 'more cause')}.")
        if self.estimate and self.estimate.requests:
            cost = dotted(count(self.estimate.requests, "request"), spent(self.estimate))
            lines.append(f"The other {count(self._left, 'row')} would take about {cost}.")
        return lines


def cause_of(error: str) -> str:
    """An error without the numbers and quoted values that differ from row to row."""
    return re.sub(r"""(?<!\w)'[^']*'|"[^"]*"|\S*[\d@]\S*""", "", error)


def _joined(rows: Sequence[dict[str, Any]], ends: Sequence[RowEnd]) -> list[dict[str, Any]]:
    """Each row's own columns, then one for each field of the outputs, then the error."""
    outputs = (_fields(end.output) if end.status == "done" else {} for end in ends)
    own = column_names(rows)
    error = _free_name("error", own)
    new: dict[str, str] = {}  # Each field's column.
    joined = []
    for row, output in zip(rows, outputs, strict=True):
        for name in [name for name in output if name not in new]:
            new[name] = _free_name(name, [*own, error, *new.values()])
        joined.append(row | {new[name]: value for name, value in output.items()})
    empty = dict.fromkeys([*own, *new.values()])
    for index, end in enumerate(ends):
        joined[index] = {**empty, **joined[index], error: end.error or None}
    return joined


def _fields(output: Any) -> dict[str, Any]:
    plain = output if type(output) is str else strict_json(output)
    return plain if isinstance(plain, dict) else {"output": plain}


def column_names(rows: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _free_name(name: str, taken: list[str]) -> str:
    """A new column never takes the place of another."""
    while name in taken:
        name = f"output_{name}"
    return name


def _scaled(usage: Usage, factor: float) -> Usage:
    def scaled(figures: Iterable[Any]) -> list[Any]:
        return [figure and round(figure * factor) for figure in figures]

    charges = [Charge._make([*one[:3], *scaled(one[3:-1]), one.dollars * factor]) for one in usage.charges]
    *figures, _ = vars(usage).values()
    return Usage(*scaled(figures), charges=tuple(charge for charge in charges if charge.requests))  # type: ignore[misc]
