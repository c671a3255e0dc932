"""The `microcrew` command."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from dotenv import load_dotenv

from microcrew.cli.commands import cancel, import_, plot, report, runs, serve, split_target, worker
from microcrew.cli.output import DONE, INTERRUPTED, MISTAKE, give, stdout_to_ourselves, tell
from microcrew.cli.run import meta, run
from microcrew.errors import ConfigError, MicrocrewError


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    with stdout_to_ourselves() as args.out:
        try:
            beside_target = split_target(getattr(args, "target", ""))[0].parent
            for folder in dict.fromkeys((Path(), beside_target)):
                _load_env_file(folder / ".env")
            return args.command(args) or DONE
        except KeyboardInterrupt:
            tell("Interrupted.")
            return INTERRUPTED
        except (MicrocrewError, OSError, UnicodeError) as error:
            tell(f"error: {error}")
            if getattr(args, "json", False):
                give(args, json.dumps({"status": "error", "error": str(error)}))
            return MISTAKE


def _load_env_file(path: Path) -> None:
    try:
        load_dotenv(path, interpolate=False, encoding="utf-8-sig")
    except ValueError:
        raise ConfigError(f"Can't read {path}. Save it as UTF-8 text.") from None


# The commands' flags and help.

ATTACHABLE = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
UNITS = {"dollars": float, "tokens": int, "requests": int, "seconds": float}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes what it did not expect, which may be a store's address."""
        super().error(re.sub(r"(?<=://)\S*(?=@)|(?<=password=)\S+", "***", message))


def parse(argv: list[str]) -> argparse.Namespace:
    epilog = "Exit codes: 0 done, 1 failed, 2 a mistake in the command or the crew, 3 paused, 130 interrupted."
    parser = _Parser("microcrew", description="Run, draw and serve crews of agents.", epilog=epilog)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    pairs: dict[str, Any] = {"action": "append", "default": [], "type": _pair}
    several: dict[str, Any] = {"action": "append", "default": []}
    switch: dict[str, Any] = {"action": "store_true"}

    def command(fn: Callable[[argparse.Namespace], int | None], about: str, *shared: str) -> Callable[..., Any]:
        own = commands.add_parser(fn.__name__.rstrip("_"), help=about, description=about)
        own.set_defaults(command=fn)
        for name in shared:
            own.add_argument(name, **common[name])
        return own.add_argument

    common: dict[str, dict[str, Any]] = {
        "target": {"help": "crew.yaml, or file.py:name"},
        "--llm": {"metavar": "MODEL", "help": "the crew's model, such as local or ollama:llama3.2"},
        "--store": {"metavar": "FILE", "help": "keep runs and conversations in this SQLite file, or at postgresql://…"},
        "--run-id": {"metavar": "ID", "help": "name the run; if the store holds it, go on with it"},
        "--answer": {**pairs, "metavar": "ID=TEXT", "help": "answer a paused run's question; yes approves"},
        "--budget": {
            **several,
            "type": _limit,
            "metavar": "DOLLARS",
            "help": "the most to spend; also tokens=N, requests=N or seconds=N",
        },
        "--json": {**switch, "help": "give the result as JSON"},
        "--quiet": {**switch, "help": "show no progress"},
    }
    batch_help = "send requests through the service's batch API, at half price"
    add = command(run, "Run a crew.", *common)
    add("--batch", **switch, help=batch_help)
    add("message", nargs="?", help="the input `message`; - reads it from stdin")
    about = "fill in {NAME}; NAME:=JSON gives a list or a number, and NAME=@FILE a picture or a PDF"
    add("--input", **several, type=_input, metavar="NAME=TEXT", help=about)
    add("--each", type=_path, metavar="FILE", help="run once for each row of this CSV, JSON Lines or Excel file")
    add("--out", type=_path, dest="table", metavar="FILE", help="write the rows and their outputs here, not to stdout")
    add("--tolerate", metavar="N", help="how many rows may fail: a count, or a share such as 0.05")
    add("--key", **several, metavar="COLUMN", help="the column that identifies a row")
    add("--limit", type=int, metavar="N", help="run only the first N rows, and estimate the others' cost")
    add("--chat", **switch, help="run once for each line of stdin, as one conversation")
    add("--session", metavar="ID", help="carry on this conversation")
    add("--rerun", **several, metavar="NODE", help="make this node's calls again")
    add("--engine", metavar="URL", help="run on workers, at temporal://host:port")

    add = command(eval_, "Score a crew on cases.", "target", "--store", "--budget", "--json", "--quiet")
    add("--llm", action="append", metavar="MODEL", help="the crew's model; give several to set them side by side")
    add("--batch", **switch, help=batch_help)
    add("--agent", metavar="NAME", help="score this one of the crew's agents, alone")
    add("--repeats", type=int, default=1, metavar="N", help="how many samples to take of each case")
    add("--at-least", type=_share, default=0, metavar="SCORE", help="exit with 1 under this score, such as 0.9")
    add("--engine", metavar="URL", help="run on workers, at temporal://host:port")
    add_to_eval = add

    about = "Find examples and texts that raise a crew's score."
    add = command(improve, about, "target", "--llm", "--store", "--budget", "--json", "--quiet")
    add("--teacher", metavar="MODEL", help="the model that rewrites the texts; default: the crew's")
    add("--agent", **several, metavar="NAME", help="change only this agent")
    add("--seed", type=int, default=0, metavar="N", help="decides which cases are kept aside")
    add("--save", type=_path, metavar="FILE", help="write the improved crew to a .yaml file, or the changes to a .json")
    for add_to in (add_to_eval, add):
        add_to("cases", help="a CSV, JSON Lines or Excel file: the inputs, and `expected`")
        about = "a function of (result, case); default: equals `expected`"
        add_to("--score", **several, metavar="MODULE:NAME", help=about)
        add_to("-o", "--output", type=_path, metavar="FILE", help="also write it as an HTML page")

    add = command(plot, "Show a crew's graph.", "target")
    add("-o", "--output", type=Path, metavar="FILE", help="draw it in a .svg, .png, .pdf or .dot file")

    add = command(serve, "Serve a crew over HTTP.", "target", "--llm", "--store")
    add("--host", default="127.0.0.1", help="any address but loopback needs MICROCREW_TOKEN or --identify")
    add("--port", help="default: $PORT, or 8080")
    add("--identify", metavar="MODULE:FUNCTION", help="takes a request, and returns its user's id or None")

    add = command(worker, "Do a crew's work for Temporal.", "target", "--llm")
    add("--engine", required=True, metavar="URL", help="temporal://host:port")
    add("--slots", type=int, metavar="N", help="the most calls to make at once")

    add = command(runs, "List or delete stored runs.", "--json")
    add("--store", default="runs.db", metavar="FILE", help="default: runs.db")
    add("--session", metavar="ID", help="list only this conversation's")
    add("--delete", **several, metavar="ID", help="delete this run")
    add("--delete-older-than", type=_age, metavar="AGE", help="delete runs untouched for so long: 30d, 12h, 90m")
    add("--paused", **switch, help="with --delete-older-than, delete those that wait for a person too")

    add = command(cancel, "Cancel a run's batches, and keep what they have finished.")
    add("run_id")
    add("--store", default="runs.db", metavar="FILE", help="default: runs.db")
    add("--crew", dest="target", default="", metavar="TARGET", help="the crew, if it has its own key or address")

    add = command(report, "Write a stored run as one HTML page.")
    add("run_id")
    add("--store", default="runs.db", metavar="FILE", help="default: runs.db")
    add("-o", "--output", default="run.html", metavar="FILE", help="default: run.html")

    add = command(meta, "Plan a crew for a goal, and run it.", *list(common)[1:])
    add("query", help="the goal")
    add("--web", action=argparse.BooleanOptionalAction, help="search and read the web; default: if installed")
    add("--files", default=".", metavar="FOLDER", help="the folder that it may read and write; default: this one")
    add("--no-files", action="store_false", dest="files", help="give it no files")
    add("--no-approval", **switch, help="let it read and write files without asking")
    add("--tool", **several, metavar="MODULE:NAME", help="grant this tool too")
    add("--toolbox", metavar="FOLDER", help="keep the tools that it writes here")
    add("--no-toolbox", action="store_false", dest="toolbox", default=None, help="let it write no tools")
    add("--packages", **switch, help="let written tools install packages and run outside the sandbox, with approval")
    add("--no-ask", **switch, help="let it ask no questions but for approvals")
    add("--save", metavar="FILE", help="save the plan as YAML, if it met the goal")

    add = command(import_, "Write a CrewAI project as a crew's YAML file.")
    add("source", help="a folder with agents.yaml and tasks.yaml, or module:name of a crewai.Crew")
    add("--assign", **pairs, metavar="TASK=AGENT", help="give a task its agent, where the files don't")
    add("-o", "--output", type=Path, metavar="FILE", help="default: stdout")

    if argv and argv[0] in commands.choices:  # alone, a command's parser takes a message after its flags too
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv or ["--help"])


def eval_(args: argparse.Namespace) -> int:
    from microcrew.cli.evaluate import evaluate

    return evaluate(args)


def improve(args: argparse.Namespace) -> int:
    from microcrew.cli import evaluate

    return evaluate.improve(args)


def _pair(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write {text!r} as name=value")
    try:
        return (name[:-1], json.loads(value)) if name.endswith(":") else (name, value)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"the value after {name}= is not JSON: {error}") from None


def _input(text: str) -> tuple[str, Any]:
    """A `Path` stands for a file to attach. Other text that starts with @, such as a handle, stays text."""
    name, value = _pair(text)
    if not text.startswith(f"{name}=@"):
        return name, value
    path = os.path.expanduser(value[1:])
    if path.lower().endswith(ATTACHABLE) or os.path.isfile(path):
        return name, Path(path)
    tell(f"warning: There is no file {value[1:]!r}, so {{{name}}} is the text {value!r}.")
    return name, value


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _limit(text: str) -> tuple[str, float]:
    unit, _, amount = text.rpartition("=")
    unit = unit or "dollars"
    with suppress(KeyError, ValueError):
        limit: float = UNITS[unit](amount.removeprefix("$"))
        if 0 <= limit < math.inf:
            return unit, limit
    raise argparse.ArgumentTypeError(
        f"{text!r} is no limit. Give dollars, as in 0.50, or tokens=, requests=, seconds=."
    )


def _share(text: str) -> float:
    with suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 <= share <= 1:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is no score. Give one from 0 to 1, such as 0.9 or 90%.")


def _age(text: str) -> timedelta:
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no age. Give a number and s, m, h, d or w, as in 30d.")
    return timedelta(**{units[match[2]]: float(match[1])})
