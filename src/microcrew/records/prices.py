"""What requests are charged for, and how that becomes dollars."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

# A long prompt can cost more a token. Lists change their rate at multiples of this many tokens.
BAND = 8000


class Charge(NamedTuple):
    """Requests that cost the same a token. Either `dollars` is known, or `seller` and `model` say where to look."""

    seller: str = ""  # a provider's id in genai-prices, or a server's address
    model: str = ""
    band: int = 0
    requests: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    cache_reads: int = 0
    cache_writes: int = 0
    dollars: float = 0.0

    @property
    def cost(self) -> float | None:
        return _listed_cost(self) if self.model else self.dollars


def merged(charges: Iterable[Charge]) -> tuple[Charge, ...]:
    """One charge for each rate, so that a sum stays small however many requests it holds."""
    by_rate: dict[tuple[str, str, int], Charge] = {}
    for charge in charges:
        rate = charge[:3]
        if rate in by_rate:
            charge = Charge(*rate, *map(operator.add, by_rate[rate][3:], charge[3:]))
        by_rate[rate] = charge
    return tuple(by_rate.values())


@lru_cache(maxsize=1024)
def _listed_cost(charge: Charge) -> float | None:
    from decimal import Decimal

    try:
        import genai_prices  # here, since it is slow to import
    except ModuleNotFoundError:
        return None
    # The rate depends on the size of one request, so the mean request is priced.
    uncached = max(0, charge.input_tokens - charge.cache_reads - charge.cache_writes)
    totals = (uncached, charge.cache_reads, charge.cache_writes, charge.output_tokens)
    plain, reads, writes, output = (round(Decimal(total) / charge.requests, 12) for total in totals)
    mean = genai_prices.Usage(
        input_tokens=plain + reads + writes, cache_read_tokens=reads, cache_write_tokens=writes, output_tokens=output
    )
    try:
        if "://" in charge.seller:
            price = genai_prices.calc_price(mean, charge.model, provider_api_url=charge.seller)
        else:
            price = genai_prices.calc_price(mean, charge.model, provider_id=charge.seller)
    except LookupError:
        return None
    return float(price.total_price * charge.requests)
