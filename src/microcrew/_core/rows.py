"""When a row of a table is the same row as before, although columns have been added, renamed or deleted."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from microcrew._values import content_of, filled_cells, hasher

WIDTH = 12  # The characters of one cell's digest.


class KnownRows(NamedTuple):
    """What a run notes of a table. A row is known by the digests of its cells in the first columns, joined."""

    columns: list[str]  # Those that the table had when it was first run.
    gone: list[str]  # Those of them that it has lacked since, and that no longer tell rows apart.
    rows: list[str]

    def updated(self, rows: Sequence[Mapping[Any, Any]], name_object: Callable[[Any], str]) -> KnownRows:
        """Its `rows` begin with these. Each has, in a column that is gone, the cell that it had."""
        present = {str(column) for row in rows for column in row}
        gone = [column for column in self.columns if column in self.gone or column not in present]
        kept = [place * WIDTH for place, column in enumerate(self.columns) if column not in gone]

        def digests(row: Mapping[Any, Any]) -> str:
            cells = filled_cells(row)
            contents = (content_of(cells.get(column), name_object) for column in self.columns)
            return "".join(hasher(content).hexdigest()[:WIDTH] for content in contents)

        def what_is_left(row: str) -> str:
            return "".join(row[start : start + WIDTH] for start in kept)

        now = [digests(row) for row in rows]
        earlier: dict[str, deque[str]] = defaultdict(deque)
        for row in self.rows if gone else ():
            earlier[what_is_left(row)].append(row)
        is_another_table = not kept or (gone and not any(what_is_left(row) in earlier for row in now))
        if is_another_table and present:
            return KnownRows(sorted(present), [], []).updated(rows, name_object)
        if gone:
            now = [same.popleft() if (same := earlier[what_is_left(row)]) else row for row in now]
        seen = set(now)
        return KnownRows(self.columns, gone, [*now, *(row for row in self.rows if row not in seen)])
