"""The same crew on many machines: a run is a Temporal workflow, and each call at the seam is an activity."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from microcrew.records.errors import require

if TYPE_CHECKING:
    from microcrew.crew import Crew

__all__ = ["work"]


def work(crew: Crew, engine: str, *, slots: int | None = None) -> None:
    """Serve a crew's runs until Ctrl-C or SIGTERM. `slots` is how many calls this worker makes at once."""
    require("temporalio", "temporal")
    from microcrew.temporal.worker import until_stopped

    asyncio.run(until_stopped(crew, engine, slots))
