"""The shape of a crew as plain data, from which it can be drawn without its code."""

from __future__ import annotations

from microcrew.records.record import Record, record


@record
class Sketch(Record):
    """One node, with everything inside it."""

    name: str
    kind: str  # agent, step, remote, loop, map, crew
    after: tuple[tuple[str, str | None], ...] = ()  # each dependency, with its condition's label if it has one
    tools: tuple[str, ...] = ()
    note: str = ""  # such as a loop's limit
    members: tuple[Sketch, ...] = ()  # each after its dependencies
