"""How far a large map has got, kept at a constant cost for each event."""

from __future__ import annotations

from microcrew.records import events
from microcrew.records.usage import Usage
from microcrew.views.words import any_of, dotted, duration, spent


class Bar:
    """Is given the events inside one map."""

    def __init__(self, start: events.MapStarted) -> None:
        self.path, self.items = start.path, start.items
        self.ended = self.failed = self.paused = self.reused = 0
        self.finished = False
        self.logged = 0  # how many had ended when a log last said so
        self._began = self._now = start.time
        self._usage = Usage()
        self._replayed: dict[str | int, bool] = {}  # for each item under way, whether all its calls so far were

    def add(self, event: events.Event) -> None:
        self._now = event.time
        item = event.path[len(self.path)]
        if isinstance(event, events.ModelFinished | events.ToolFinished | events.StepFinished):
            self._replayed[item] = event.reused and self._replayed.get(item, True)
        if isinstance(event, events.ModelFinished) and not event.reused:
            self._usage += event.reply.usage
        if isinstance(event, events.ItemFinished) and len(event.path) == len(self.path) + 1:
            replayed = self._replayed.pop(item, False)
            self.ended += event.status != "cancelled"
            self.failed += event.status == "failed"
            self.paused += event.status == "paused"
            self.reused += replayed and event.status == "done"

    def finish(self, end: events.NodeFinished) -> None:
        self.finished, self._now = True, end.time

    @property
    def caption(self) -> str:
        counts = (any_of(self.failed, "failed"), any_of(self.paused, "paused"), any_of(self.reused, "reused"))
        return dotted(f"{self.ended:,} of {self.items:,} items", *counts, self._time(), spent(self._usage))

    def _time(self) -> str:
        elapsed = self._now - self._began
        if self.finished:
            return duration(elapsed)
        worked = self.ended - self.reused  # replayed items take no time, and say nothing of the pace
        if not worked or self.ended == self.items:
            return ""
        return f"{duration(max(1, elapsed / worked * (self.items - self.ended)))} left"
