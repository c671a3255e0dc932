"""An agent's `examples=`: choosing those that are most like the present input, and showing them as earlier turns."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from microcrew._messages import Message
from microcrew._values import as_text

MOST_SHOWN = 8
LONGEST_READ = 4_000  # Two texts are compared by this many of their first characters.

Example = tuple[Any, Any]  # An input, and the output that it should give.


def example_turns(examples: Sequence[Example], present: str) -> list[Message]:
    """The nearest example comes last, where it weighs most with a model."""
    texts = [(as_text(given), as_text(output)) for given, output in examples]
    if len(texts) > MOST_SHOWN:
        likeness = _likeness([given for given, _ in texts], present)
        texts = [texts[place] for place in sorted(range(len(texts)), key=likeness.__getitem__)[-MOST_SHOWN:]]
    return [message for given, output in texts for message in (Message("user", given), Message("assistant", output))]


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
