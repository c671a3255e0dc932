"""`microcrew run` and `microcrew meta`."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from microcrew import Attachment, Crew, Question, Result
from microcrew._core.graph import make_plan
from microcrew._tables.each import TableRun
from microcrew._tables.reading import Source
from microcrew._tables.table import Table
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
    if not args.each and (args.table or args.tolerate or args.key or args.limit is not None):
        raise ConfigError("--out, --tolerate, --key and --limit are for a table. Name it with --each FILE.")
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
    verdict = agent.last_result and agent.last_result["Judge"].output
    if not (verdict and (verdict.met or verdict.unchecked)):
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
    if args.chat or args.session:
        raise ConfigError("--each runs its rows in no conversation. Leave out --chat and --session.")
    # With no store of the user's, a spare one keeps what is paid for until the table is whole.
    spare = None if crew.store or args.engine else Path(tempfile.gettempdir(), f"microcrew-{os.urandom(6).hex()}")
    crew.store, crew.verbose = crew.store or (spare and spare / "runs.db"), not args.quiet
    options = {name: getattr(args, name) for name in ("key", "limit", "run_id", "rerun", "engine")}
    tolerate = count_or_share(args.tolerate or 0)
    each = TableRun(crew, args.each, shared, tolerate=tolerate, answers=dict(args.answer), **options)
    each.prepared.store_is_spare = bool(spare)
    if args.table:
        check_writable(args.table, each.source)
    while each.source.notes:
        tell(f"warning: {each.source.notes.pop(0)}")

    is_needed = False
    try:
        table = each.run()
        is_needed = bool(table.status != "done" or table.failures or args.limit)
        if args.quiet and is_needed:
            tell(str(table))
        if table.status != "done":
            explain(args, table.result, kept=True)
        if is_needed and (spare or (table.status == "done" and not crew.store)):
            where = f"--store {crew.store}" if spare else f"--run-id {table.result.run_id}"
            tell(f"What is done is kept. To go on without paying for it again, add {where}")
        return _deliver(args, table, each.source)
    finally:
        if spare and not is_needed:
            shutil.rmtree(spare, ignore_errors=True)


def _deliver(args: argparse.Namespace, table: Table, source: Source) -> int:
    code, is_written = EXITS[table.status], False
    if args.table:
        try:
            is_written = bool(table.save(args.table))
        except (OSError, ConfigError) as error:
            tell(f"error: Can't write {args.table}: {error}. The table goes to stdout instead.")
            code = code or FAILED
    if is_written and (table.failures or not args.quiet):
        tell(f"Wrote {count(len(table.rows), 'row')} to {args.table}.")
    if args.json:
        failures = [{"index": failure.index, "error": failure.error} for failure in table.failures]
        facts = {
            **facts_of(table.result),
            "failures": failures,
            "estimate": table.estimate and table.estimate.as_dict(),
        }
        give(args, json.dumps(strict_json({**facts, "output": None if is_written else table.rows})))
    elif not is_written:
        give(args, table_text(table.rows, (args.table or args.each).suffix, source).removesuffix("\n"))
    return code
