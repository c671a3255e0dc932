"""What a command gives back: its result on stdout, all else on stderr, and an exit code."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from microcrew import Result
from microcrew.views.words import harmless, spelled_out

DONE, FAILED, MISTAKE, PAUSED, INTERRUPTED = 0, 1, 2, 3, 130
EXITS = {"done": DONE, "failed": FAILED, "paused": PAUSED, "cancelled": INTERRUPTED}


@contextmanager
def stdout_to_ourselves() -> Iterator[TextIO]:
    """Send to stderr whatever a crew's file, its tools or their child processes print."""
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with suppress(BrokenPipeError), open(os.dup(real), "w", encoding="utf-8") as out, redirect_stdout(sys.stderr):
            yield out
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)


def give(args: argparse.Namespace, text: str) -> None:
    with suppress(BrokenPipeError):  # as in `microcrew runs | head`
        print(harmless(text) if args.out.isatty() else text, file=args.out, flush=True)


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def facts_of(result: Result) -> dict[str, Any]:
    """What `--json` says of any run."""
    facts = {name: getattr(result, name) for name in ("status", "run_id", "error", "questions", "seconds")}
    return facts | {"usage": result.usage.as_dict(), "saved": result.saved.as_dict()}


def explain(args: argparse.Namespace, result: Result, kept: bool) -> None:
    """Say how to go on with a run that is not done."""
    if args.quiet:  # or else the progress has said it
        asked = [f"{question.id}: {spelled_out(question.text)}" for question in result.questions]
        tell("\n".join([f"Run {result.status}. {result.error}".strip(), *asked]))
    answers = "".join(f" --answer {q.id}={'yes' if q.approval else '...'}" for q in result.questions)
    if kept:
        without = " and without --rerun" if getattr(args, "rerun", None) and not answers else ""
        tell(f"To go on, run the same command with --run-id {result.run_id}{answers}{without}")
    elif answers:
        tell("To answer, run it in a terminal, or with --store FILE, which keeps a paused run.")
