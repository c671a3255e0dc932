"""What model calls cost, in tokens and in dollars."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from microcrew.records.prices import Charge, merged
from microcrew.records.record import Record, record


@record
class Usage(Record):
    """What was spent. A figure that nobody reported is `None`. A sum keeps what is known of it, and is `partial`.

    Two usages are equal if their input tokens, output tokens and requests are.
    """

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    requests: int = 0
    cached_tokens: int | None = field(default=0, compare=False)  # part of the input, read from a provider's cache
    reasoning_tokens: int | None = field(default=0, compare=False)  # part of the output
    uncounted: int = field(default=0, compare=False, repr=False)  # requests in a sum whose tokens it lacks
    charges: tuple[Charge, ...] = field(default=(), compare=False, repr=False)

    @property
    def total_tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float | None:
        """Dollars, for the requests whose price is known. `None` if there are only others."""
        known = [charge.cost for charge in self.charges if charge.cost is not None]
        if self.requests and not known:
            return None
        return round(sum(known, 0.0), 12)

    @property
    def partial(self) -> bool:
        """Whether the tokens or the cost leave out some request, so that the truth is higher."""
        if self.uncounted and self.total_tokens is not None:
            return True
        all_charged = sum(charge.requests for charge in self.charges) >= self.requests
        if all_charged and len({(charge.seller, charge.model) for charge in self.charges}) < 2:
            return False  # all have a price or none has, and there is no need to look it up
        priced = [charge.cost is not None for charge in self.charges]
        return any(priced) and not (all(priced) and all_charged)

    def as_dict(self) -> dict[str, Any]:
        """The figures as plain JSON values, for other programs."""
        names = ("input_tokens", "output_tokens", "requests", "cached_tokens", "reasoning_tokens", "cost", "partial")
        return {name: getattr(self, name) for name in names}

    def __add__(self, other: Usage) -> Usage:
        if not (self.requests or self.input_tokens or self.output_tokens):
            return other
        if not (other.requests or other.input_tokens or other.output_tokens):
            return self
        return Usage(
            _known_sum(self.input_tokens, other.input_tokens),
            _known_sum(self.output_tokens, other.output_tokens),
            self.requests + other.requests,
            _known_sum(self.cached_tokens, other.cached_tokens),
            _known_sum(self.reasoning_tokens, other.reasoning_tokens),
            self._uncounted() + other._uncounted(),
            merged(self.charges + other.charges),
        )

    def _uncounted(self) -> int:
        return self.requests if self.total_tokens is None else self.uncounted


NOTHING = Usage()
UNREPORTED = Usage(None, None, 1, None, None)  # one request of which the service said nothing


def _known_sum(a: int | None, b: int | None) -> int | None:
    if a is None:
        return b
    return a if b is None else a + b
