"""Ways to see a run. Each reads the same events, and is imported when first used."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from microcrew.records.calls import Question
from microcrew.records.events import Event
from microcrew.views.words import spelled_out

_one_question_at_a_time = threading.Lock()


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def watcher() -> Callable[[Event], None]:
    """What `verbose=True` shows of one run."""
    if in_notebook():
        from microcrew.views.notebook import Live

        return Live()
    from microcrew.views.console import Console

    return Console()


def ask(question: Question) -> str | None:
    """Put a question to the person at the terminal or notebook. None if nobody is there."""
    text = spelled_out(f"{question.node} asks: {question.text}" if question.node else question.text)
    prompt = "Type y to allow it, or a reason to refuse: " if question.approval else "Your answer: "
    with _one_question_at_a_time:
        try:
            if in_notebook():
                answer = input(f"{text}\n{prompt}")
            elif sys.stdin and sys.stdin.isatty():
                print(f"\n{text}\n{prompt}", end="", file=sys.stderr, flush=True)
                if not (answer := sys.stdin.readline()):  # input() would prompt on stdout, which may be piped
                    return None
            else:
                return None
        except (EOFError, NotImplementedError):  # the second comes from a kernel that allows no input
            return None
    return answer.strip() or ("no" if question.approval else "")
