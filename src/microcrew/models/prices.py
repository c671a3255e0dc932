"""Putting a price on each reply. The arithmetic, and the look-up in genai-prices, are in `records.prices`."""

from __future__ import annotations

import importlib.util
from dataclasses import replace

from microcrew.models.address import Address
from microcrew.models.llm import LLM, StandIn
from microcrew.records.errors import ConfigError
from microcrew.records.prices import BAND, Charge
from microcrew.records.usage import Usage


class Prices:
    """What one model's tokens cost."""

    def __init__(self, llm: LLM, address: Address) -> None:
        provider, self._model = llm.target()
        self._name = llm.name
        self._seller = provider.seller or address.url
        free = provider.embedded or (provider.free and address.on_this_machine) or isinstance(llm, StandIn)
        self._rates = llm.price or ((0, 0, 0) if free else None)

    def check(self) -> None:
        """Raise a `ConfigError` if the price is unknown."""
        if self._rates or Charge(self._seller, self._model).cost is not None:
            return
        advice = "Give it with LLM(..., price=(input, output)), in dollars a million tokens"
        if not importlib.util.find_spec("genai_prices"):
            advice += ', or install the list of prices: pip install "microcrew[prices]"'
        raise ConfigError(f"The price of {self._name} is unknown, so a budget in dollars can't be kept. {advice}.")

    def charged(self, usage: Usage, cache_writes: int = 0) -> Usage:
        """One request's usage, with what it is charged for."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return replace(usage, charges=(Charge(),)) if self._rates == (0, 0, 0) else usage
        read, written = usage.input_tokens, usage.output_tokens
        cached = min(usage.cached_tokens or 0, read)
        if self._rates:
            millionths = (read - cached) * self._rates[0] + written * self._rates[1] + cached * self._rates[2]
            charge = Charge(dollars=millionths / 1e6)
        else:
            band = max(0, read - 1) // BAND
            charge = Charge(self._seller, self._model, band, 1, read, written, cached, cache_writes)
        return Usage(read, written, 1, usage.cached_tokens, usage.reasoning_tokens, charges=(charge,))
