"""Loading a target, and the commands that don't run one themselves."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from microcrew import Budget, Crew
from microcrew._core.graph import Node
from microcrew._core.trace import Trace
from microcrew._stores import Store, is_address
from microcrew.cli.output import give, tell
from microcrew.errors import ConfigError
from microcrew.views.words import columns, spent


def load_target(args: argparse.Namespace) -> Crew:
    """The target, with the flags in place of its own settings."""
    file, name = split_target(args.target)
    if not file.is_file():
        raise ConfigError(f"There is no file {str(file)!r}. A target is crew.yaml or file.py:name.")
    if file.suffix == ".py":
        from microcrew.spec.names import find_code

        sys.path.insert(0, str(file.resolve().parent))  # as `python file.py` does
        crew = find_code(f"{file.name}:{name}", file.resolve().parent)
    else:
        crew = Crew.from_yaml(file)
    if not isinstance(crew, Node):
        raise ConfigError(f"{args.target} is a {type(crew).__name__}. Name a Crew or an Agent, as in {file}:crew.")
    if not isinstance(crew, Crew):
        node, crew = crew, Crew(crew.name)
        crew.add_agent(node)
    crew.llm, crew.store = getattr(args, "llm", None) or crew.llm, getattr(args, "store", None) or crew.store
    crew.budget, crew.verbose = budget_of(args, crew.budget), False
    return crew


def budget_of(args: argparse.Namespace, own: Budget | None) -> Budget | None:
    """`--budget` replaces the limits that it names, and leaves the others."""
    limits = dict(getattr(args, "budget", ()))
    return replace(own or Budget(), **limits) if limits else own


def split_target(target: str) -> tuple[Path, str]:
    file, marker, name = target.rpartition(".py:")
    return (Path(f"{file}.py"), name) if marker else (Path(target), "crew")


def plot(args: argparse.Namespace) -> None:
    picture = load_target(args).plot(args.output)
    give(args, str(args.output or picture.outline))


def serve(args: argparse.Namespace) -> None:
    from microcrew import serve as service
    from microcrew.spec.names import find_code

    port = args.port or os.environ.get("PORT") or "8080"
    if not (port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise ConfigError(f"{port!r} is no port. Give --port, or $PORT, a number up to 65535.")
    crew = load_target(args)
    identify = find_code(args.identify, Path.cwd()) if args.identify is not None else None
    if args.identify is not None and not callable(identify):
        raise ConfigError(f"{args.identify} is no function. Give --identify one that takes the request.")
    service.serve(crew, host=args.host, port=int(port), identify=identify)


def worker(args: argparse.Namespace) -> None:
    from microcrew.temporal import work

    work(load_target(args), args.engine, slots=args.slots)


def runs(args: argparse.Namespace) -> None:
    with _existing_store(args) as store:
        for run_id in args.delete:
            store.delete(run_id)
            tell(f"Deleted {run_id}.")
        if args.delete_older_than is not None:
            tell(f"Runs deleted: {len(store.delete_older_than(args.delete_older_than, paused=args.paused))}.")
        stored = store.runs(args.session)
    if args.json:
        give(args, json.dumps([vars(run) | {"usage": run.usage.as_dict()} for run in stored]))
    elif not args.delete and args.delete_older_than is None:
        rows = [("RUN", "STATUS", "UPDATED", "CREW", "SESSION", "SPENT")]
        for run in stored:
            updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.updated))
            rows.append((run.run_id, run.status, updated, run.crew, run.session or "", spent(run.usage)))
        give(args, "\n".join(columns(rows)))


def report(args: argparse.Namespace) -> None:
    from microcrew.views.report import write_report

    with _existing_store(args) as store:
        trace = Trace(store.events(args.run_id))
    give(args, str(write_report(trace, args.output)))


def _existing_store(args: argparse.Namespace) -> Store:
    if is_address(args.store):
        return Store(args.store)
    if not (path := Path(args.store).expanduser()).is_file() or not path.stat().st_size:
        raise ConfigError(f"There is no store at {path}. Name one with --store; `microcrew run --store` makes it.")
    return Store(path)


# `microcrew import`: a CrewAI project, written as our own YAML.


def import_(args: argparse.Namespace) -> None:
    from microcrew._crewai import Unassigned, crewai_as_yaml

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
