"""Ways to see a run. Each reads the same events, and is imported when first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from microcrew._sync import in_notebook
from microcrew.events import Event
from microcrew.views.asking import aask, ask

__all__ = ["aask", "ask", "in_notebook", "shorten_traceback", "watcher"]


def watcher() -> Callable[[Event], None]:
    """What `verbose=True` shows of one run."""
    if in_notebook():
        from microcrew.views.notebook import Live

        return Live()
    from microcrew.views.console import Console

    return Console()


def shorten_traceback(error: BaseException, result: Any) -> None:
    """Have a notebook show only the user's own frames, the cause, and the line that resumes `result`."""
    if in_notebook():
        from microcrew.views.notebook import short_traceback

        vars(error)["_render_traceback_"] = short_traceback(error, result).copy  # IPython calls this for the lines
