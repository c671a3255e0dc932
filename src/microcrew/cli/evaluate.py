"""`microcrew eval`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from microcrew import Agent, Crew
from microcrew._core.graph import make_plan
from microcrew._values import strict_json
from microcrew.cli.commands import load_target
from microcrew.cli.output import DONE, FAILED, give, tell
from microcrew.errors import ConfigError
from microcrew.evals import Case, Evaluation
from microcrew.evals.running import Job
from microcrew.spec.names import find_code
from microcrew.spec.shape import unknown


def evaluate(args: argparse.Namespace) -> int:
    if args.output and args.output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"-o writes a page, so it can't be {args.output}. End its name in .html.")
    crew = load_target(args)
    tested = _agent_of(crew, args.agent) if args.agent else crew
    job = Job(tested, args.cases, _scores(args.score), args.repeats, None, crew.store, crew.budget, not args.quiet)
    try:
        evaluation = job.evaluate()
    except KeyboardInterrupt:
        tell("To go on, run the same command." if crew.store else "With --store FILE, what is done would be kept.")
        raise

    too_low = round(evaluation.score, 9) < round(args.at_least, 9)
    passed = not (too_low or evaluation.error)
    if args.json:
        give(args, json.dumps(strict_json({"status": "done" if passed else "failed", **_facts(evaluation)})))
    else:
        give(args, str(evaluation))
    if too_low:
        tell(f"The score, {evaluation.score:.1%}, is under --at-least {args.at_least:.1%}.")
    if args.output:
        evaluation.report(args.output)
    return DONE if passed else FAILED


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
    facts = {name: getattr(case, name) for name in ("inputs", "expected", "score", "scores", "error")}
    return facts | {"output": case.result.output if case.result.status == "done" else None}
