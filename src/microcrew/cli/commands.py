"""Loading a target, and the commands that don't run one themselves."""

from __future__ import annotations

import argparse
import asyncio
import copy
import json
import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from microcrew import Budget, Crew
from microcrew._core.graph import Node, make_plan
from microcrew._core.trace import Trace
from microcrew._models.client import refuse_batches
from microcrew._models.llm import LLM, Endpoint, LLMLike, choose
from microcrew._stores import Store, is_address
from microcrew.cli.output import give, tell
from microcrew.errors import ConfigError
from microcrew.events import Event, Notice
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
    plans = make_plan(crew).with_tools() if getattr(args, "batch", False) else []
    for node in {plan.node for plan in plans if plan.node.llm is not None}:
        node.llm = batched(node.llm)
    if any(plan.node.uses_model and plan.llm is None for plan in plans):
        crew.llm = batched(None)
    if getattr(args, "chat", False):
        refuse_batches((plan.llm for plan in make_plan(crew).with_tools()), "in a chat")
    return crew


def batched(llm: LLMLike) -> list[LLM]:
    """Fallbacks stay as they are."""
    first, *fallbacks = choose(llm)
    first = copy.copy(first)
    first.batch = True
    return [first, *fallbacks]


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
        stored, waiting = store.runs(args.session), store.runs_with_batches()
    if args.json:
        give(
            args,
            json.dumps([vars(run) | {"usage": run.usage.as_dict(), "batch": run.run_id in waiting} for run in stored]),
        )
    elif not args.delete and args.delete_older_than is None:
        rows = [("RUN", "STATUS", "UPDATED", "CREW", "SESSION", "SPENT")]
        for run in stored:
            updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.updated))
            status = run.status + ", waits for a batch" * (run.run_id in waiting)
            rows.append((run.run_id, status, updated, run.crew, run.session or "", spent(run.usage)))
        give(args, "\n".join(columns(rows)))


def cancel(args: argparse.Namespace) -> None:
    plans = make_plan(load_target(args)).with_tools() if args.target else []
    llms = [llm for plan in plans if plan.node.uses_model for llm in choose(plan.llm)]
    with _existing_store(args) as store:
        if args.run_id not in store.runs_with_batches():
            raise ConfigError(f"No run {args.run_id!r} waits for a batch. `microcrew runs` shows those that do.")
        asyncio.run(_cancel_batches(store, args.run_id, llms))


async def _cancel_batches(store: Store, run_id: str, llms: list[LLM]) -> None:
    from microcrew._models.batch import Batches, service_for
    from microcrew._stores.writer import StoreWriter

    def show(kind: type[Event], *fields: Any) -> None:
        if kind is Notice:
            tell(fields[0])

    writer = StoreWriter(store, run_id)
    try:
        await writer.open()
        batches = Batches(writer, show)
        for batch in list(batches.open):
            endpoints = map(Endpoint, llms or [LLM(batch.model)])
            own = next((one for one in endpoints if (one.name, one.address.url) == (batch.model, batch.url)), None)
            if own is None or own.problem:
                cause = own.problem if own else f"The batch went to {batch.model} at {batch.url}."
                raise ConfigError(f"{cause} If the crew has its own key or address, name it with --crew.")
            tell(f"Cancelling {len(batch.lines):,} requests to {batch.model}. That can take some minutes.")
            await batches.cancel(batch, service_for(own))
            tell(f"Results kept: {sum(line in writer.outcomes for line in batch.lines):,}.")
    finally:
        await writer.close()


def report(args: argparse.Namespace) -> None:
    from microcrew.views.report import write_report

    with _existing_store(args) as store:
        trace = Trace(store.events(args.run_id))
        (run,) = store.runs(run_id=args.run_id)
    give(args, str(write_report(trace, args.output, run.usage)))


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
