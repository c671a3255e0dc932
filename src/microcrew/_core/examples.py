"""An agent's `examples=`: choosing those that are most like the present input, and showing them as earlier turns."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from microcrew._messages import Message
from microcrew._values import as_text

MOST_SHOWN = 8

Example = tuple[Any, Any]  # An input, and the output that it should give.


def example_turns(examples: Sequence[Example], present: str) -> list[Message]:
    """The nearest example comes last, where it weighs most with a model."""
    texts = [(as_text(given), as_text(output)) for given, output in examples]
    if len(texts) > MOST_SHOWN:
        likeness = _likeness([given for given, _ in texts], present)
        texts = [texts[place] for place in sorted(range(len(texts)), key=likeness.__getitem__)[-MOST_SHOWN:]]
    return [message for given, output in texts for message in (Message("user", given), Message("assistant", output))]


def _likeness(texts: list[str], present: str) -> list[float]:
    """By the words that each shares with the present input. A rare word counts for more."""
    words = [set(re.findall(r"\w+", text.lower())) for text in texts]
    wanted = set(re.findall(r"\w+", present.lower()))
    counts = Counter(word for own in words for word in own)
    shared = [math.fsum(math.log(1 + len(texts) / counts[word]) for word in own & wanted) for own in words]
    return [weight / math.sqrt(len(own) or 1) for weight, own in zip(shared, words, strict=True)]
