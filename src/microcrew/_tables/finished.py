"""The finished rows of a large table, which a resume takes from the journal without replaying their calls."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import microcrew
from microcrew._core.context import RunContext
from microcrew._core.graph import Plan
from microcrew._messages import Usage
from microcrew._values import Codec, NotAValue, digest, hasher
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import ConfigError
from microcrew.events import ModelFinished
from microcrew.nodes import Human, Loop, Map, Step

MIN_ROWS = 1_000  # A smaller table is replayed in well under a second, and so keeps every row in its report.


class FinishedRows:
    """Rows are noted in blocks of about 16. A block counts only while its rows and all that they depend on stay."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.outputs: dict[int, Any] = {}  # By the row's index.
        self._open: list[tuple[str, str, range]] = []  # The other blocks, each with its note's name and its state.

    async def read(self, crew: Plan, inputs: Mapping[str, Any], rows: Sequence[Any], keys: Sequence[str]) -> None:
        is_local = type(self.context) is RunContext  # Temporal would need an activity for each note.
        if not (is_local and len(keys) >= MIN_ROWS and (settings := self._settings(crew, inputs))):
            return
        # The keys say where a block begins, so a row that is added or removed changes only its own block.
        starts = [index for index, key in enumerate(keys) if key.startswith("0") or not index]
        for start, stop in itertools.pairwise([*starts, len(keys)]):
            with suppress(NotAValue):
                name = f"rows {keys[start]}"
                state = hasher(settings + "".join(keys[start:stop]) + Codec().dumps(rows[start:stop])).hexdigest()
                if not self._take(await self.context.read_note(name), state, start):
                    self._open.append((name, state, range(start, stop)))

    def _take(self, note: list[str] | None, state: str, start: int) -> bool:
        with suppress(ConfigError, ValueError):  # The class of an output is gone, or has changed.
            if note and note[0] == state:
                outputs, usage = Codec().loads(note[1])
                self.outputs.update(enumerate(outputs, start))
                self.context.saved += usage
                return True
        return False

    def write(self, outputs: Mapping[int, Any], indexes: Sequence[int]) -> None:
        """Note the blocks whose rows all have an output. `indexes` gives the row of each item that the map ran."""
        block_of = {index: name for name, _, block in self._open for index in block}
        costs: dict[str | None, Usage] = defaultdict(Usage)
        for event in self.context.options.trace.events if block_of else ():
            if isinstance(event, ModelFinished):
                costs[block_of.get(indexes[int(event.path[1])])] += event.reply.usage
        for name, state, block in self._open:
            with suppress(KeyError, NotAValue):
                self.context.write_note(name, [state, Codec().dumps([[outputs[n] for n in block], costs[name]])])

    def _settings(self, crew: Plan, inputs: Mapping[str, Any]) -> str | None:
        """A digest of all that decides a row's output apart from its cells, or None if some of it can't be read."""
        context = self.context

        def known(value: Any) -> str:
            return context.journal.functions.key("", value) if callable(value) else context.journal.fingerprint(value)

        settings: list[Any] = [microcrew.__version__, context.options.start.reruns, known(inputs)]
        for plan in crew.with_tools():
            node = plan.node
            typed = getattr(node, "_typed", None)
            if type(node) not in (Agent, Step, Loop, Map, Crew, Human) or (typed and typed.may_block):
                return None
            edges = [[source.name, [known(when.test) for when in whens]] for source, whens in plan.after]
            tools = [[known(tool.spec), tool.run_inputs] for tool in node.toolset().values()]
            model = context.client.endpoints(plan.llm)[0].identity if node.uses_model else None
            returns = repr([getattr(node, "output", None), getattr(node.function(), "returns", None)])
            own = {name: known(value) for name, value in node.definition().items()}
            settings.append([plan.name, list(plan.members), sorted(plan.deps), edges, tools, model, returns, own])
        return digest(settings)
