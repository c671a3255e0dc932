"""What a command gives back: its result on stdout, all else on stderr, and an exit code."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from microcrew.views.words import harmless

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
