"""Ways to see a run. Each reads the same events, and is imported when first used."""

from __future__ import annotations

from collections.abc import Callable

from microcrew.records.calls import Question
from microcrew.records.events import Event


def watcher() -> Callable[[Event], None]:
    """What `verbose=True` shows of one run."""
    return lambda event: None


def ask(question: Question) -> str | None:
    """Put a question to the person at the terminal or notebook. None if nobody is there."""
    return None
