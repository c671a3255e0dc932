"""`microcrew eval` and `microcrew improve`."""

from __future__ import annotations

import argparse
import io
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from microcrew import Agent, Crew
from microcrew._core.graph import make_plan
from microcrew._files import write_whole
from microcrew._models.client import ModelClient
from microcrew._values import strict_json
from microcrew.cli.commands import batched, load_target
from microcrew.cli.output import DONE, FAILED, INTERRUPTED, give, tell
from microcrew.errors import ConfigError, require
from microcrew.evals import Case, Evaluation, search
from microcrew.evals.improvement import Changes
from microcrew.evals.running import Job
from microcrew.spec.names import find_code
from microcrew.spec.shape import unknown
from microcrew.views.words import columns, duration, one_line, spent


def evaluate(args: argparse.Namespace) -> int:
    models, args.llm = list(dict.fromkeys(args.llm or [None])), None
    crew = _load(args)
    if args.output and len(models) > 1:
        raise ConfigError("-o writes the page of one model. Give one --llm, or leave -o out.")
    tested = _agent_of(crew, args.agent) if args.agent else crew
    settings = (tested, args.cases, _scores(args.score), args.repeats, None, crew.store, crew.budget)
    ModelClient().check(() if args.engine else filter(None, models))
    jobs = []
    for model in models:
        llm = batched(model) if model and args.batch else model
        jobs.append(Job(*settings, llm, args.engine, not args.quiet, f"-{model}" if models[1:] else ""))
    try:
        evaluations = [job.evaluate() for job in jobs]
    except KeyboardInterrupt:
        tell("To go on, run the same command." if crew.store else "With --store FILE, what is done would be kept.")
        raise

    first, lowest = evaluations[0], min(evaluation.score for evaluation in evaluations)
    too_low = round(lowest, 9) < round(args.at_least, 9)
    passed = not (too_low or any(evaluation.error for evaluation in evaluations))
    if len(models) > 1:
        for evaluation in evaluations:
            evaluation.earlier = {} if evaluation is first else first.scores_by_case()
        by_model = dict(zip(models, evaluations, strict=True))
        facts, text = {"models": {model: _facts(one) for model, one in by_model.items()}}, _side_by_side(by_model)
    else:
        facts, text = _facts(first), str(first)
    give(args, json.dumps(strict_json({"status": "done" if passed else "failed", **facts})) if args.json else text)
    if too_low:
        tell(f"The score, {lowest:.1%}, is under --at-least {args.at_least:.1%}.")
    if args.output:
        first.report(args.output)
    return DONE if passed else FAILED


def _side_by_side(by_model: dict[str, Evaluation]) -> str:
    """The cost is that of all of a model's calls, replayed or not. The time of a replay says nothing."""
    rows = [("MODEL", "SCORE", "95% INTERVAL", "COST", "TIME", "AGAINST THE FIRST")]
    notes = []
    for model, one in by_model.items():
        time = "replayed" if one.saved.requests else duration(one.seconds)
        figures = (f"{one.score:.1%}", "{:.0%} to {:.0%}".format(*one.interval), spent(one.usage + one.saved), time)
        rows.append((model, *figures, str(one.against(one.earlier) or "")))
        if one.error:
            notes.append(f"{model}: {one._shortfall()}: {one_line(one.error, 400)}")
    return "\n".join([*columns(rows), *notes])


def improve(args: argparse.Namespace) -> int:
    crew = _load(args)
    writes_yaml = args.save and args.save.suffix.lower() != ".json"
    if writes_yaml and not (args.save.suffix.lower() in (".yaml", ".yml") and ".py" not in Path(args.target).suffix):
        raise ConfigError("--save takes a .json file, or a .yaml file if the crew is written in YAML.")
    if not crew.budget:
        raise ConfigError("Say how much it may spend, as in --budget 2 for dollars, or --budget requests=500.")
    ruamel = require("ruamel.yaml", "improve")
    settings = (crew.budget, args.teacher, args.agent, crew.store, args.seed, not args.quiet)
    job = search.Search(crew, args.cases, _scores(args.score), *settings)
    found = job.run()

    facts = {name: getattr(found, name) for name in ("changes", "error")}
    facts |= {"before": _facts(job.before), "after": _facts(job.after)}
    facts |= {"usage": found.usage.as_dict(), "saved": found.saved.as_dict()}
    give(args, json.dumps(strict_json(facts)) if args.json else str(found))
    if writes_yaml:
        write_whole(args.save, _changed_yaml(ruamel, Path(args.target).read_text("utf-8-sig"), found.changes))
    elif args.save:
        found.save(args.save)
    if args.output:
        found.report(args.output)
    if found.error == search.INTERRUPTED:
        return INTERRUPTED
    return FAILED if found.error and not found.changes else DONE


def _changed_yaml(ruamel: ModuleType, text: str, changes: Changes) -> str:
    """With its comments, its quotes and the indentation of its lists."""
    yaml = ruamel.YAML()
    yaml.preserve_quotes, yaml.width = True, sys.maxsize
    offset = next(map(len, re.findall(r"(?m)^( *)- ", text)), 0)
    yaml.indent(mapping=2, sequence=offset + 2, offset=offset)
    document = yaml.load(text)

    def scalar(value: Any) -> Any:
        is_block = isinstance(value, str) and "\n" in value and value.replace("\n", "").isprintable()
        return ruamel.scalarstring.LiteralScalarString(value) if is_block else value

    nodes = list(document["agents"])
    for node in nodes:
        nodes += node.get("loop") or node.get("map") or []
        # An agent that merges another's keys with `<<` must not inherit that one's changes.
        for lender in (lender for lender in nodes if node.merge and lender.anchor.value):
            node.update({attribute: node.get(attribute) for attribute in changes.get(str(lender["name"]), ())})
    for node in nodes:
        for attribute, value in changes.get(str(node.get("name")).rstrip("\n"), {}).items():
            if attribute == "examples":
                value = [{"input": scalar(given), "output": scalar(answer)} for given, answer in value]
            node[attribute] = scalar(value)
    written = io.StringIO()
    yaml.dump(document, written)
    return written.getvalue() if changes else text


def _load(args: argparse.Namespace) -> Crew:
    if args.output and args.output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"-o writes a page, so it can't be {args.output}. End its name in .html.")
    return load_target(args)


def _agent_of(crew: Crew, name: str) -> Agent[Any]:
    agents = {plan.name: plan.node for plan in make_plan(crew).with_tools() if isinstance(plan.node, Agent)}
    if name not in agents:
        raise unknown("agent", name, agents)
    return agents[name]


def _scores(names: list[str]) -> dict[str, Any] | None:
    """Each name is that of a function, a rubric, or a dict of them."""
    scores: dict[str, Any] = {}
    for name in names:
        found = find_code(name, Path.cwd())
        scores |= found if isinstance(found, Mapping) else {name.rpartition(":")[2]: found}
    return scores if names else None


def _facts(evaluation: Evaluation) -> dict[str, Any]:
    facts = {name: getattr(evaluation, name) for name in ("score", "scores", "interval", "error", "seconds")}
    facts |= {"usage": evaluation.usage.as_dict(), "saved": evaluation.saved.as_dict(), "comparison": None}
    if comparison := evaluation.against(evaluation.earlier):
        index = {case: index for index, case in enumerate(evaluation.cases)}
        facts["comparison"] = {
            "change": comparison.change,
            "significant": comparison.significant,
            "p_value": comparison.p_value,
            "fixed": [index[case] for case in comparison.fixed],
            "broken": [index[case] for case in comparison.broken],
        }
    return facts | {"cases": [_case_facts(case) for case in evaluation.cases]}


def _case_facts(case: Case) -> dict[str, Any]:
    facts = {name: getattr(case, name) for name in ("inputs", "expected", "score", "scores", "error", "ran")}
    return facts | {"output": case.result.output if case.result.status == "done" else None}
