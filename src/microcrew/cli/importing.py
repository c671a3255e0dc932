"""`microcrew import`: a CrewAI project, written as our own YAML."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import Any

from microcrew.cli.output import give, tell
from microcrew.records.errors import ConfigError


def import_(args: argparse.Namespace) -> None:
    from microcrew.interop import Unassigned, crewai_as_yaml

    if args.output and args.output.exists():
        raise ConfigError(f"{args.output} is there already. Delete it, or name another file.")
    try:
        text, left = crewai_as_yaml(_source(args.source), dict(args.assign))
    except Unassigned as error:
        flags = " ".join(f"--assign {shlex.quote(f'{task}={agent}')}" for task, agent in error.assign.items())
        raise ConfigError(f"{error.problem}\n  {flags}") from None
    if args.output:
        args.output.write_text(text, encoding="utf-8")
    give(args, str(args.output or text.rstrip("\n")))
    if left:
        tell("\n- ".join(["Left to do by hand:", *left]))


def _source(source: str) -> Any:
    from microcrew.spec.names import find_code

    if Path(source).exists() and not source.endswith(".py"):
        return source
    if ":" not in source:
        raise ConfigError(f"{source!r} is no folder. Name a project's folder, or a crewai.Crew as file.py:name.")
    found = find_code(source, Path.cwd())
    return found().crew() if isinstance(found, type) and hasattr(found, "crew") else found  # a @CrewBase class
