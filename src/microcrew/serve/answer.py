"""A crew's answer word by word, out of its run's events."""

from __future__ import annotations

from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.records.calls import Path
from microcrew.records.events import Event, FellBack, ModelStarted, Retrying, TextDelta


def speakers_of(crew: Crew) -> list[Path]:
    """The paths of the agents whose words are the crew's answer: the last one, or the last of a router's branches."""
    last = [plan for plan in crew.prepare_run().plan.members.values() if not plan.targets]
    are_branches = all(any(whens for _, whens in plan.after) for plan in last)
    if len(last) > 1 and not are_branches:
        return []
    return [(plan.name,) for plan in last if isinstance(plan.node, Agent) and _speaks_plainly(plan.node)]


def _speaks_plainly(agent: Agent[object]) -> bool:
    return not (agent.tools or agent.output or agent.check)


class Answer:
    """What was sent can't be taken back, so a reply that starts again must catch up first."""

    def __init__(self, speakers: list[Path]) -> None:
        self._speakers = speakers
        self._sent = self._reply = ""

    def add(self, event: Event) -> str:
        """What there is to send now, if anything."""
        if event.path not in self._speakers:
            return ""
        if isinstance(event, ModelStarted | Retrying | FellBack):
            self._reply = ""
        elif isinstance(event, TextDelta):
            self._speakers = [event.path]
            self._reply += event.text
        text = self._reply.strip()
        if text.startswith("<") or not text.startswith(self._sent):  # a tag may open the model's reasoning
            return ""
        piece, self._sent = text.removeprefix(self._sent), text
        return piece

    def rest(self, whole: str) -> str:
        """What is left to send, now that the whole answer is known."""
        return whole.removeprefix(self._sent) if whole.startswith(self._sent) else f"\n\n{whole}"
