"""The knowledge base. It drafts an answer from a folder of documents, and has the coordinator restyle that."""

import os
from pathlib import Path

from microcrew import Agent, Crew, Remote, When, step
from microcrew.toolkits import Documents

TOKEN = os.environ.get("MICROCREW_TOKEN")  # if it is set, both services require it
COORDINATOR_URL = os.environ.get("COORDINATOR_URL", "http://127.0.0.1:8080")

documents = Documents(os.environ.get("DOCUMENTS_FOLDER") or Path(__file__).parents[1] / "kettle_shop")


def answered(draft: str) -> bool:
    return "NOT STATED" not in draft.upper()


with Crew("knowledge base") as crew:

    @step
    def search(*, message: str) -> str:
        return "\n\n".join(map(str, documents.search(message, k=3)))

    @step
    def no_answer() -> str:
        """Fixed words, which no model can turn into a yes or a no."""
        return "Our documents don't hold an answer to that. Please ask our support."

    draft = Agent(
        "Draft",
        "You answer customers' questions from the passages alone.",
        "Question: {message}",
        "One plain sentence. If the passages do not mention what is asked about, just the words NOT STATED.",
    )
    search >> When(bool, label="found") >> draft
    search >> When("") >> no_answer
    draft >> When(answered) >> Remote("Coordinator", COORDINATOR_URL, token=TOKEN)
    draft >> When(lambda text: not answered(text), label="not stated") >> no_answer
