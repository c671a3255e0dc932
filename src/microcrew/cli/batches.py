"""`microcrew run --each`: from a table to a table."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from microcrew import Crew, Result
from microcrew.cli.output import EXITS, FAILED, explain, facts_of, give, tell
from microcrew.each import RowRun, prepare_rows, split_rows
from microcrew.graph.plan import Plan, make_plan
from microcrew.records.errors import ConfigError, RunError
from microcrew.records.values import strict_json
from microcrew.spec.shape import count_or_share
from microcrew.tables.files import read_file
from microcrew.tables.writing import check_writable, table_text, write_whole
from microcrew.views.words import count


def run_each(args: argparse.Namespace, crew: Crew, shared: dict[str, Any]) -> int:
    if args.chat or args.session or args.engine:
        raise ConfigError("--each runs its rows here, in no conversation. Leave out --chat, --session and --engine.")
    tolerate = count_or_share(args.tolerate or 0)
    rows, notes = read_file(args.each)
    if args.table:
        if args.table.exists() and args.table.samefile(args.each):
            raise ConfigError(f"--out {args.table} would replace the input. Give another name.")
        check_writable(args.table)
    for note in notes:
        tell(f"warning: {note}")
    if "message" not in rows[0] and all(map(_takes_no_input, make_plan(crew).with_tools())):
        tell("warning: The crew names no column, so no model is shown the rows. Write {column} in a task.")

    run = prepare_rows(crew, rows, "rows", tolerate=tolerate, shared=shared)
    run.run_id = args.run_id or (f"each-{run.crew_name}" if run.store else None)
    run.rerun, run.answers, run.verbose = args.rerun, dict(args.answer), not args.quiet
    with suppress(RunError, KeyboardInterrupt):
        run.run()
    if not run.result:
        raise KeyboardInterrupt  # it came before the run began
    return _deliver(args, run.result, kept=bool(run.store))


def _takes_no_input(plan: Plan) -> bool:
    return plan.node.kind in ("crew", "loop", "agent") and not (plan.node.placeholders() or plan.node.toolset())


def _deliver(args: argparse.Namespace, result: Result, kept: bool) -> int:
    rows = split_rows(result)
    ends = [row.end_of() for row in rows]
    failures = [{"index": index, "error": end.error} for index, end in enumerate(ends) if end.status == "failed"]
    table, code = None, EXITS[result.status]
    if result.status != "done":
        explain(args, result, kept)
        tell(_why_no_table(args, len(failures), len(rows), kept))
    elif not args.table:
        table = joined(rows)
    else:
        try:
            write_whole(args.table, table_text(joined(rows), args.table.suffix))
        except OSError as error:
            tell(f"error: Can't write {args.table}: {error.strerror}. The table goes to stdout instead.")
            table, code = joined(rows), FAILED
        else:
            if failures or not args.quiet:
                failed = f" {len(failures):,} failed, and the last column says why." if failures else ""
                tell(f"Wrote {count(len(rows), 'row')} to {args.table}.{failed}")

    if args.json:
        give(args, json.dumps(strict_json({**facts_of(result), "output": table, "failures": failures})))
    elif table:
        give(args, table_text(table, (args.table or args.each).suffix).removesuffix("\n"))
    return code


def _why_no_table(args: argparse.Namespace, failed: int, rows: int, kept: bool) -> str:
    words = ["No table was written."]
    if failed:
        words.append(f"{failed:,} of {count(rows, 'row')} failed, and --tolerate is {args.tolerate or 0}.")
    if not kept:
        words.append("With --store FILE, the rows that are done are not paid for again.")
    return " ".join(words)


def joined(rows: list[RowRun]) -> list[dict[str, Any]]:
    """Each row's own columns, then one for each field of the outputs, then the error."""
    ends = [row.end_of() for row in rows]
    outputs = [_fields(end.output) if end.status == "done" else {} for end in ends]
    own = _names(row.inputs for row in rows)
    taken = set(own)
    error = _claim("error", taken)
    fields = {name: _claim(name, taken) for name in _names(outputs)}
    table = []
    for row, output, end in zip(rows, outputs, ends, strict=True):
        line = {name: row.inputs.get(name) for name in own}
        line |= {column: output.get(name) for name, column in fields.items()}
        line[error] = end.error or None
        table.append(strict_json(line))
    return table


def _fields(output: Any) -> dict[str, Any]:
    plain = strict_json(output)
    return plain if isinstance(plain, dict) else {"output": plain}


def _names(rows: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _claim(name: str, taken: set[str]) -> str:
    """A new column never takes the place of another."""
    while name in taken:
        name = f"output_{name}"
    taken.add(name)
    return name
