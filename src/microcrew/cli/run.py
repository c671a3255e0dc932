"""`microcrew run` and `microcrew meta`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from microcrew import Attachment, Crew, Question, Result
from microcrew._core.graph import Plan, make_plan
from microcrew._files import write_whole
from microcrew._tables.each import RowRun, prepare_rows, split_rows
from microcrew._tables.reading import read_file
from microcrew._tables.writing import check_writable, table_text
from microcrew._values import as_text, strict_json
from microcrew.cli.commands import budget_of, load_target
from microcrew.cli.output import DONE, EXITS, FAILED, INTERRUPTED, explain, facts_of, give, tell
from microcrew.errors import ConfigError, RunError
from microcrew.spec.shape import count_or_share
from microcrew.views.console import Console
from microcrew.views.words import count, spelled_out


def run(args: argparse.Namespace) -> int:
    crew = load_target(args)
    inputs = {name: Attachment(value) if isinstance(value, Path) else value for name, value in args.input}
    if args.message is not None:
        inputs["message"] = sys.stdin.read() if args.message == "-" else args.message
    if not args.each and (args.table or args.tolerate):
        raise ConfigError("--out and --tolerate are for a table. Name it with --each FILE.")
    if args.chat and not args.each:
        return _chat(args, crew, inputs)
    if not (crew.store or args.engine) and (args.session or args.rerun or args.answer):
        raise ConfigError("--session, --rerun and --answer build on earlier runs. Add --store FILE, which keeps those.")
    if args.each:
        return run_each(args, crew, inputs)
    wanted = [name for plan in make_plan(crew).walk() for name in plan.node.placeholders() if "." not in name]
    if not (inputs or args.run_id) and (missing := [name for name in wanted if name != "item"]):
        tell(f"warning: {{{missing[0]}}} goes to the model as it is. To fill it in, add --input {missing[0]}=...")
    options = {"session": args.session, "rerun": args.rerun, "engine": args.engine}
    return _conduct(args, crew, inputs or None, **options)


def _chat(args: argparse.Namespace, crew: Crew, inputs: dict[str, Any]) -> int:
    """A run for each line. A turn that fails does not end the conversation."""
    if args.run_id or args.answer or args.rerun:
        raise ConfigError("--chat starts a run for each message. Leave out --run-id, --answer and --rerun.")

    def hear() -> str | None:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        return line.strip() if line else None

    def ask(question: Question) -> str | None:
        tell(spelled_out(question.text) + " (y to allow it)" * question.approval)
        return hear()

    crew.on_question = ask
    session, worst = args.session or os.urandom(6).hex(), DONE
    message = inputs.pop("message", None) or hear()
    while message is not None:
        if message:
            code = _conduct(args, crew, {**inputs, "message": message}, session=session, engine=args.engine)
            if code == INTERRUPTED:
                return code
            worst = max(worst, code)
        message = hear()
    return worst


def meta(args: argparse.Namespace) -> int:
    from microcrew import toolkits
    from microcrew.meta import MetaAgent, Toolbox
    from microcrew.spec.names import Names

    tools: list[Any] = [toolkits.Web()] if args.web else []
    if args.web is None:
        with suppress(ConfigError):  # the extra is missing
            tools.append(toolkits.Web())
    if args.files:
        tools.append(toolkits.Files(args.files, approve=not args.no_approval))
    tools += [tool for name in args.tool for tool in Names({}, Path.cwd()).tools(name)]
    if args.packages and not args.toolbox:
        raise ConfigError("--packages installs into a toolbox. Add --toolbox FOLDER.")
    toolbox = Toolbox(args.toolbox, packages=args.packages) if args.toolbox else args.toolbox
    agent = MetaAgent(tools, args.llm, toolbox=toolbox, ask=not args.no_ask, store=args.store)
    agent.budget = budget_of(args, None)
    if (code := _conduct(args, agent, args.query)) != DONE:
        return code
    if not (agent.last_result and agent.last_result["Judge"].output.met):
        return FAILED
    if args.save:
        agent.save(args.save)
    return DONE


def _conduct(args: argparse.Namespace, crew: Any, inputs: Any, **options: Any) -> int:
    """Run a crew or a meta agent, give its result, and return the exit code."""
    if args.answer and not args.run_id:
        raise ConfigError("--answer continues a paused run. Name it with --run-id.")
    ours, theirs = None if args.quiet else Console(sys.stderr), crew.on_event
    crew.verbose, crew.last_result = False, None
    crew.on_event = (lambda event: (ours(event), theirs(event))[1]) if ours and theirs else ours or theirs
    try:
        result: Result = crew.run(inputs, run_id=args.run_id, answers=dict(args.answer), **options)
    except (RunError, KeyboardInterrupt):
        if not (result := crew.last_result):
            raise
    finally:
        crew.on_event = theirs

    output = result.output if result.status == "done" else None
    if args.json:
        nodes = {name: {"status": node.status, "output": node.output} for name, node in _nodes(result)}
        give(args, json.dumps(strict_json({**facts_of(result), "output": output, "nodes": nodes})))
    elif result.status == "done":
        give(args, as_text(output))
    if result.status != "done":
        explain(args, result, kept=bool(crew.store or options.get("engine")))
    return EXITS[result.status]


def _nodes(result: Result) -> Iterator[tuple[str, Any]]:
    for name in result:
        with suppress(KeyError):  # a name that several nested crews share
            yield name, result[name]


# `microcrew run --each`: from a table to a table.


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
    run.run_id = args.run_id or (f"each-{run.crew_name}" if run.store else "")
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
