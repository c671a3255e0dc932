"""`microcrew run` and `microcrew meta`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from microcrew import Attachment, Crew, Question, Result
from microcrew.cli.commands import budget_of, load_target
from microcrew.cli.output import DONE, EXITS, FAILED, INTERRUPTED, explain, facts_of, give, tell
from microcrew.graph.plan import make_plan
from microcrew.records.errors import ConfigError, RunError
from microcrew.records.values import as_text, strict_json
from microcrew.views.console import Console
from microcrew.views.words import spelled_out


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
        from microcrew.cli.batches import run_each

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
