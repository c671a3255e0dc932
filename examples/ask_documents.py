"""Answer questions from a folder of PDFs, and cite the file and the page.

    python examples/ask_documents.py "What does error E-102 mean?"
    python examples/ask_documents.py --folder ~/contracts "When does the lease end?"

The model only says which passage it used. The file and the page come from the search, so they can't be made up.
The default folder holds the handbook and the manual of an imaginary kettle shop.
"""

import argparse
from pathlib import Path

from pydantic import BaseModel, Field

from microcrew import Agent, Crew, When, step
from microcrew.toolkits import Documents
from microcrew.toolkits.documents import Passage


class Finding(BaseModel):
    answer: str = Field(description="One sentence.")
    passage: int = Field(ge=0, le=3, description="The number of the passage that gives the answer, or 0 if none does.")


def librarian(folder: Path) -> Crew:
    documents = Documents(folder)

    with Crew("librarian", verbose=False) as crew:

        @step
        def search(*, message: str) -> list[Passage]:
            return documents.search(message, k=3)

        @step
        def passages(found: list[Passage]) -> str:
            return "\n\n".join(f"Passage {number}:\n{passage.text}" for number, passage in enumerate(found, 1))

        @step
        def cite(found: list[Passage], finding: Finding | None) -> str:
            if finding is None or not 1 <= finding.passage <= len(found):
                return "The documents hold no answer to that."
            return f"{finding.answer} ({found[finding.passage - 1].source})"

        reader = Agent(
            "Reader",
            "You answer questions from the passages alone. If they do not give the answer, you say so.",
            "Question: {message}",
            output=Finding,
        )
        search >> passages >> When(bool, label="found") >> reader
        [search, reader] >> cite
    return crew


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=["What does error E-102 mean?"])
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("kettle_shop"))
    parser.add_argument("--llm", help='such as "local" or "groq:openai/gpt-oss-120b"')
    arguments = parser.parse_args()
    crew = librarian(arguments.folder)
    crew.llm = arguments.llm
    for question in arguments.questions:
        print(f"> {question}\n{crew.run(question).output}\n", flush=True)
