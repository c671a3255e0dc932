"""An agent's `examples=`: choosing those that are most like the present input, and showing them as earlier turns."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from microcrew._core import prompts
from microcrew._core.prompts import Shown
from microcrew._messages import Message
from microcrew._values import as_text, valid_unicode

if TYPE_CHECKING:
    from microcrew.agent import Agent

MOST_SHOWN = 8
LONGEST_READ = 4_000  # Two texts are compared by this many of their first characters.


def with_examples(
    agent: Agent[Any], inputs: Mapping[str, Any], backstory: str, shown: tuple[Shown, ...], task: str
) -> tuple[list[Message], tuple[Shown, ...], str]:
    """The messages that open the conversation, and the context and task that follow them.

    A small model follows examples only if the present turn looks like theirs. So where there is just one input, the
    instructions move to the system prompt, and the input is put as the examples' inputs are.
    """
    names = [name for name in dict.fromkeys(agent.placeholders()) if prompts.input_of(name) in inputs]
    present = [*(as_text(prompts.value_at(name, inputs)) for name in names), *(said for _, said in shown)]
    examples = _nearest(agent.examples or (), "\n".join(present))
    if len(present) == 1 and present[0] and not agent.tools:
        template = agent.task_description
        if shown:
            backstory, shown, task = prompts.paragraphs(backstory, task), (), valid_unicode(present[0])
        elif "." not in names[0] and prompts.placeholders_in(template) == agent.placeholders():
            filled = valid_unicode(prompts.fill_placeholders(template, inputs, []))
            backstory, task = prompts.paragraphs(backstory, task.removeprefix(filled).strip()), filled
            examples = [(prompts.fill_placeholders(template, {names[0]: given}, []), said) for given, said in examples]
    messages = [prompts.system_message(backstory)] if backstory else []
    for given, said in examples:
        messages += [Message("user", valid_unicode(given)), Message("assistant", valid_unicode(said))]
    return messages, shown, task


def _nearest(examples: Sequence[tuple[Any, Any]], present: str) -> list[tuple[str, str]]:
    """The nearest comes last, where it weighs most with a model."""
    texts = [(as_text(given), as_text(output)) for given, output in examples]
    if len(texts) <= MOST_SHOWN:
        return texts
    likeness = _likeness([given for given, _ in texts], present)
    return [texts[place] for place in sorted(range(len(texts)), key=likeness.__getitem__)[-MOST_SHOWN:]]


def _likeness(texts: list[str], present: str) -> list[float]:
    """By the trigrams that each shares with the present input. A rare one counts for more."""
    trigrams, wanted = [_trigrams(text) for text in texts], _trigrams(present)
    counts = Counter(trigram for own in trigrams for trigram in own & wanted)
    weights = {trigram: math.log(1 + len(texts) / count) for trigram, count in counts.items()}
    return [math.fsum(map(weights.__getitem__, own & wanted)) / math.sqrt(len(own) or 1) for own in trigrams]


@functools.lru_cache(maxsize=1024)
def _trigrams(text: str) -> set[str]:
    """Unlike whole words, these also match a word's other forms, and languages that are written without spaces."""
    spaced = " ".join(["", *re.findall(r"\w+", text[:LONGEST_READ].lower()), ""])
    return {spaced[start : start + 3] for start in range(len(spaced) - 2)}
