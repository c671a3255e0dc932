"""The cap on a reply's length: raising one that a service hides, and lowering one that it refuses.

Services count a cap in full against the minute's limit before they generate. So a large one is sent only after a
reply was cut off, and is kept for later requests only where the limit is far above it.
"""

from __future__ import annotations

import re

from microcrew.models.failures import Failure
from microcrew.models.route import Route

ROOMY = 16_384  # tokens
SLACK = 100  # tokens left under a limit
_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Cap:
    """The cap of one request, as it is tried again. `tokens` is what to send."""

    def __init__(self, route: Route) -> None:
        self._account, self._usual = route.account, route.provider.max_tokens
        self._set_by_user = bool(route.llm.max_tokens) or any(name in route.llm.extra for name in _NAMES)
        self._may_rise = not (self._set_by_user or route.provider.self_hosted)  # there, the window is the cap
        self._too_few = 0  # tokens that were not enough
        self._fits_others = True
        self.tokens = route.llm.max_tokens
        if not self._set_by_user:
            self.tokens = self._account.roomy_cap or self._usual
        if self._account.output_limit:
            self.tokens = min(self.tokens or ROOMY, self._account.output_limit)

    def rise(self, read: int | None, written: int | None) -> bool:
        """After a reply that was cut off at `written` tokens. False if no higher cap can be had."""
        if not self._may_rise:
            return False
        self._may_rise = False
        self._too_few = self.tokens or written or 0
        room = self._account.limiter.token_limit - (read or 0) - SLACK
        higher = int(min(ROOMY, room, self._account.output_limit or ROOMY))
        if higher < self._too_few * 1.1 + SLACK:
            return False
        self.tokens = higher
        return True

    def fall(self, failure: Failure) -> bool:
        """After a refusal. False if the cap is not its cause, or no lower one is worth trying."""
        lower = self._lower(failure)
        if lower is None:
            return False
        if lower > max(self._too_few, SLACK):
            self.tokens = lower
            return True
        if self._too_few or failure.kind == "output_limit" or self.tokens == self._usual:
            return False
        self.tokens = self._usual  # a remembered cap leaves no room for this prompt
        return True

    def _lower(self, failure: Failure) -> int | None:
        if failure.kind == "output_limit":
            allowed = int(failure.sizes[0] * 0.9) if failure.sizes else 1000
            self._account.output_limit = allowed if allowed < (self.tokens or ROOMY) else (self.tokens or ROOMY) // 2
            return self._account.output_limit
        if self._set_by_user or not self.tokens:
            return None
        if failure.kind == "overflow" and self.tokens != self._usual:
            self._fits_others = False
            limit, requested = failure.sizes or (0, self.tokens // 2)
            return self.tokens - (requested - limit) - SLACK
        if failure.kind == "fatal" and re.search(r"max.?\w*.?tokens|(output|completion) tokens", failure.said):
            named = [int(number) for number in re.findall(r"\b\d{4,}\b", failure.words.replace(",", ""))]
            return max((number for number in named if number < self.tokens), default=self.tokens // 2)
        return None

    def worked(self) -> None:
        cheap = (self.tokens or 0) * 4 < self._account.limiter.token_limit
        if cheap and self._fits_others and not self._set_by_user:
            self._account.roomy_cap = self.tokens

    def __str__(self) -> str:
        return f"a cap of {self.tokens:,} tokens" if self.tokens else "no cap on the reply"
