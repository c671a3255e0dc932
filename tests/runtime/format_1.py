"""The crew whose runs format_1.sql holds. That file is what users have on disk: never write it again."""

from microcrew import Agent, Crew, tool
from microcrew.testing import ScriptedLLM


def look(word: str):
    """Look a word up."""
    return f"{word}: a greeting"


@tool(approve=True)
def send(text: str):
    """Send a text."""


def build(store, replies):
    with Crew("post", llm=ScriptedLLM(replies), store=store, verbose=False) as crew:
        Agent("Drafter", "You draft.", "Draft.", tools=look) >> Agent("Sender", "You send.", "Send.", tools=send)
    return crew
