"""A researcher and an editor go round until the research is enough; then a writer writes the post.

pip install ".[web,local]"
python examples/blog_crew.py "tidal power" --llm cerebras:gpt-oss-120b
"""

import argparse

from pydantic import BaseModel, Field

from microcrew import Agent, Crew, Loop, MicrocrewError
from microcrew.toolkits import Web


class Verdict(BaseModel):
    sufficient: bool
    new_query: str = Field(max_length=100, description="What to search for next; empty if sufficient.")


def sufficient(verdict: Verdict) -> bool:
    return verdict.sufficient


def build(llm=None, verbose=True) -> Crew:
    with Crew("blog", llm=llm, verbose=verbose) as crew:
        with Loop(until=sufficient, max_rounds=3, name="Research") as research:
            researcher = Agent(
                "Researcher",
                "You research topics on the web.",
                "Search the web for facts about {topic}, with a short, sharp query. "
                "If the Editor gave a new query, search for that.",
                "The facts that you found, in a few sentences.",
                tools=Web(max_results=3).web_search,
                max_rounds=2,
            )
            editor = Agent(
                "Editor",
                "You are the editor of a blog.",
                "Is the research above sufficient for a short post about {topic}? If not, give a new search query.",
                output=Verdict,
            )
            researcher >> editor
        writer = Agent(
            "Writer",
            "You write for a popular blog.",
            "Write a blog post about {topic}, using the research above.",
            "A title and two short paragraphs, in Markdown.",
        )
        research >> writer
    return crew


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("topic")
    parser.add_argument("--llm", help='such as "local", "groq:openai/gpt-oss-120b" or "cerebras:gpt-oss-120b"')
    arguments = parser.parse_args()
    try:
        print(f"\n{build(arguments.llm).run({'topic': arguments.topic})}")
    except MicrocrewError as error:
        raise SystemExit(str(error)) from None
