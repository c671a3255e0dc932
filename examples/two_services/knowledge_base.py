"""The knowledge base. It drafts an answer from the handbook, and has the coordinator restyle that."""

import os
import re
from pathlib import Path

from microcrew import Agent, Crew, Remote, step

PASSAGES = Path(__file__).with_name("handbook.txt").read_text(encoding="utf-8").strip().split("\n\n")


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


TOKEN = os.environ.get("MICROCREW_TOKEN")  # if it is set, both services require it

with Crew("knowledge base") as crew:

    @step
    def handbook(*, message: str) -> str:
        """The two passages that share the most words with the question."""
        return "\n".join(sorted(PASSAGES, key=lambda passage: -len(words(passage) & words(message)))[:2])

    draft = Agent(
        "Draft",
        "You answer customers' questions from the handbook alone. If it has no answer, you say so.",
        "Question: {message}",
        "One plain sentence.",
    )
    handbook >> draft >> Remote("Coordinator", os.environ.get("COORDINATOR_URL", "http://127.0.0.1:8080"), token=TOKEN)
