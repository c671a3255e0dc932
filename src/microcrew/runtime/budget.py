"""Keeping a run within its budget."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from microcrew.records.calls import Budget
from microcrew.records.errors import BudgetError
from microcrew.records.usage import Usage

MAX_UNPRICED = 4


@dataclass
class Spent:
    """What counts against the budget: requests when they are sent, tokens and dollars when the reply has come."""

    requests: int = 0
    tokens: int = 0
    dollars: float = 0.0
    dearest: float | None = None  # of the replies whose cost is known
    unpriced: int = 0  # replies so far, if there is no such one

    def exhausted(self, budget: Budget) -> BudgetError | None:
        for unit in ("requests", "tokens", "dollars"):
            limit = getattr(budget, unit)
            if limit is not None and getattr(self, unit) >= limit:
                return reached(budget, unit)
        if self.dearest is None and self.unpriced >= MAX_UNPRICED:
            return BudgetError(
                "The service reports no usage, so the budget in dollars can't be kept. "
                "What is done is kept: resume the run with a budget in requests or tokens."
            )
        return None

    def count(self, budget: Budget, usage: Usage, request: Any, reply: Any) -> None:
        """A budget must hold even for a reply whose usage was not reported, so that is estimated."""
        if budget.tokens is not None:
            self.tokens += _estimate(request, reply) if usage.total_tokens is None else usage.total_tokens
        if budget.dollars is None:  # looking at a cost loads the table of prices
            return
        if usage.cost is None:
            self.unpriced += 1
            self.dollars += self.dearest or 0
        else:
            self.dollars += usage.cost
            self.dearest = max(self.dearest or 0, usage.cost)


def reached(budget: Budget, unit: str) -> BudgetError:
    return BudgetError(
        f"The run reached its budget of {getattr(budget, unit):g} {unit}. "
        "What is done is kept: resume the run to go on, with a larger Budget if need be."
    )


def _estimate(request: Any, reply: Any) -> int:
    said = [(message.content, message.tool_calls) for message in (*request.messages, reply.message)]
    return len(repr([request.tools, *said])) // 4
