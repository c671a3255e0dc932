"""Models for tests, which need no network and no key."""

from microcrew.testing.recorded import RecordedLLM
from microcrew.testing.scripted import Request, ScriptedLLM, call

__all__ = ["RecordedLLM", "Request", "ScriptedLLM", "call"]
