"""What this process has learnt about one model at one address with one key. All runs share it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from microcrew.models.changes import Change
from microcrew.models.pacing import Limiter


@dataclass(eq=False)
class Account:
    limiter: Limiter = field(default_factory=Limiter)
    has_tools: bool = True
    needs: frozenset[tuple[Change, str]] = frozenset()  # each change that helped, and the value that it helped with
    output_limit: int | None = None  # the largest cap that the account's limit on output a minute allows
    roomy_cap: int | None = None  # a cap that worked, where the service's own was too low or ours too high
    window: int = 0  # the largest that Ollama was asked for


_accounts: dict[Any, Account] = {}


def account_for(*identity: Any) -> Account:
    return _accounts.get(identity) or _accounts.setdefault(identity, Account())
