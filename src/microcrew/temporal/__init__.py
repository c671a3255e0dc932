"""The same crew on many machines: a run is a Temporal workflow, and each journalled call is an activity."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from microcrew.errors import require

if TYPE_CHECKING:
    from microcrew._core.graph import Plan
    from microcrew.crew import Crew
    from microcrew.temporal.engine import TemporalEngine

__all__ = ["work"]


def work(crew: Crew, engine: str, *, slots: int | None = None) -> None:
    """Serve a crew's runs until Ctrl-C or SIGTERM. `slots` is how many calls this worker makes at once."""
    require("temporalio", "temporal")
    from microcrew.temporal.worker import until_stopped

    asyncio.run(until_stopped(crew, engine, slots))


async def open_engine(address: str, plan: Plan, run_id: str) -> TemporalEngine:
    """What `engine="temporal://…"` stands for."""
    require("temporalio", "temporal")
    from microcrew.temporal.engine import TemporalEngine

    return await TemporalEngine.open(address, plan, run_id)
