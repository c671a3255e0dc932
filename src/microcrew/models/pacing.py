"""Keeping under a rate limit."""


class Limiter:
    """One account's limits for one model."""
