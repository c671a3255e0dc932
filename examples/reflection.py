"""Draft and critique until the critic accepts, for three rounds at most.

python examples/reflection.py "a two-sentence notice that the library closes early on Friday"
"""

import argparse

from pydantic import BaseModel, Field

from microcrew import Agent, Crew, Loop


class Critique(BaseModel):
    comment: str = Field(max_length=300)
    accepted: bool


def accepted(critique: Critique) -> bool:
    return critique.accepted


with Crew("reflection") as crew, Loop(until=accepted, max_rounds=3, name="Revise"):
    drafter = Agent(
        "Drafter",
        "You write clearly and briefly.",
        "Write {message}. If there is a critic's comment above, follow it.",
        "Just the text.",
    )
    critic = Agent(
        "Critic",
        "You are a fair editor.",
        "The brief was: {message}. Comment on the Drafter's text in one sentence. Accept it if it meets the brief.",
        output=Critique,
    )
    drafter >> critic

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("brief", nargs="?", default="a two-sentence notice that the library closes at noon on Friday")
    parser.add_argument("--llm", help='such as "local" or "groq:openai/gpt-oss-120b"')
    arguments = parser.parse_args()
    crew.llm = arguments.llm
    result = crew.run(arguments.brief)
    loop = result["Revise"]
    print(
        f"\n{'Accepted' if loop.satisfied else 'Not accepted'} after round {loop.rounds}:\n{result['Drafter'].output}"
    )
