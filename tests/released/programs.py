"""Programs as a user would write them, whose runs the releases have stored.

Their texts and their code are hashed into what is stored. Add programs, but never edit or reformat one.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, Field

from microcrew import LLM, Agent, Crew, Loop, Map, ModelError, Remote, When, step, tool
from microcrew.meta import MetaAgent, Toolbox
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Data, Email, Files, Memory, Tasks, Web, ask_user

done = []  # each model request, tool call and step that these programs have really made
trouble = {}  # under "wren", how the model treats that item: "fails" or "hangs"


@dataclass
class Program:
    build: Callable[[], Any]
    inputs: Any = None
    has_steps: bool = False


PROGRAMS = {}


def program(inputs=None, has_steps=False):
    def register(build):
        PROGRAMS[build.__name__] = Program(build, inputs, has_steps)
        return build

    return register


def model(**replies):
    """Each agent gives its replies in turn, within each conversation. A function is given the request."""

    async def reply(request):
        done.append("/".join(map(str, request.path)))
        if "wren" in request.prompt and trouble.get("wren") == "fails":
            raise ModelError("The service is down.")
        if "wren" in request.prompt and trouble.get("wren") == "hangs":
            await asyncio.Event().wait()
        own = replies.get(request.agent, [summary])
        turn = sum(message.role == "assistant" for message in request.messages)
        chosen = own[min(turn, len(own) - 1)]
        return chosen(request) if callable(chosen) else chosen

    return ScriptedLLM(reply)


def summary(request):
    """A reply that shows where it was made, and changes with the prompt."""
    return f"{'/'.join(map(str, request.path))} read {len(request.prompt)} characters"


class Mood(Enum):
    CALM = "calm"
    WILD = "wild"


class Review(BaseModel):
    """What a critic thinks."""

    stars: int = Field(ge=1, le=5, description="Five is best.")
    mood: Mood
    seen: date
    tags: list[str] = []


@dataclass
class Tally:
    words: int
    day: date


def look(word: str, depth: int = 1, tongue: Literal["en", "fr"] = "en", since: date | None = None) -> dict:
    """Look a word up.

    Args:
        word: In its plain form.
    """
    done.append(f"look {word}")
    return {"word": word, "means": "café ☕"}


def file_review(review: Review) -> str:
    """File a review."""
    done.append("file_review")
    raise ValueError("The cabinet is locked.")


@tool(approve=True)
def send(text: str) -> str:
    """Send a text."""
    done.append(f"send {text}")
    return "Sent."


def tally(text, *, limit) -> Tally:
    done.append("tally")
    return Tally(min(words_in(text), limit), date(2026, 1, 2))


def words_in(text):
    return len(text.split())


def times(factor):
    def multiply(counted: Tally) -> int:
        done.append("multiply")
        return counted.words * factor

    return multiply


def shout(item):
    done.append(f"shout {item}")
    return item.upper()


async def grow(item, *, previous=None) -> str:
    done.append(f"grow {item}")
    return (previous or item) + "!"


def is_loud(text):
    return text.endswith("!!")


def is_good(verdict):
    return verdict == "good"


def good_in_round_two(request):
    return "good" if "weak" in request.messages[-1].content.partition("exactly one of")[0] else "weak"


def send_the_item(request):
    return call("send", text=request.messages[-1].content.split()[-1])


REVIEW = {"stars": 4, "mood": "wild", "seen": "2026-01-02", "tags": ["silent"]}
BIRDS = {"birds": ["owl", "tit", "owl", "wren"]}


@program({"film": "Metropolis"})
def typed_output():
    with Crew("typed_output", llm=model(Critic=["Rather good.", REVIEW], Router=["print"])) as crew:
        critic = Agent("Critic", "You review films.", "Review {film}.", "A fair review.", output=Review)
        router = Agent("Router", "You sort.", "Where does it go?", output=Literal["print", "bin"])
        critic >> router
        router >> When("print") >> Agent("Printer", "You print.", "Print it.")
        router >> When("bin") >> Agent("Cleaner", "You clean.", "Bin it.")
        critic >> Agent("Archivist", "You keep things.", "Keep it.")
    return crew


@program("Hello")
def tools():
    twice = (call("look", word="tide"), call("look", word="tide"), call("look", word="ebb", since="2020-01-01"))
    slips = (call("file_review", review=REVIEW), call("look", depth="deep"), call("lok", word="tide"))
    with Crew("tools", llm=model(Reader=[twice, slips, summary], Stubborn=[call("look", word="no"), "Stop."])) as crew:
        Agent("Reader", "You read.", "Explain the words.", tools=[look, file_review])
        Agent("Stubborn", "", "Go on.", tools=look, max_rounds=1).receive_context("A note of yours.")
    return crew


@program()
def toolkits():
    """Each agent is offered one toolkit, whose schemas are in its keys. None of the servers is called."""
    server = os.environ["STAND_IN"]
    host = server.removeprefix("http://")
    kits = {
        "Files": Files("office"),
        "Data": Data("office"),
        "Tasks": Tasks("office.db"),
        "Memory": Memory("office.db"),
        "Web": Web(search_url=server),
        "Email": Email("me@example.com", imap=host, smtp=host, password="none"),
        "Remote": Remote("Library", server, description="Answers from the handbook."),
        "ask_user": ask_user,
    }
    files = [call("write_file", path="a.csv", text="n\n1\n2\n"), call("read_file", path="a.csv"), summary]
    with Crew("toolkits", llm=model(Files=files, Tasks=[call("add_task", title="Buy tea"), summary])) as crew:
        for name, kit in kits.items():
            Agent(name, "", "Work.", tools=kit)
    return crew


@program(has_steps=True)
def file_summary():
    """The toolkit's tool is a crew, with steps of the library's own."""
    Files("office").write_file("tides.txt", "The tide comes in twice a day.\n" * 12)
    with Crew("file_summary", llm=model(Clerk=[call("summarise_file", message="tides.txt"), summary])) as crew:
        Agent("Clerk", "", "Sum it up.", tools=Data("office", piece_size=200))
    return crew


@program()
def agent_as_tool():
    asks = [(call("Checker", message="Tides?"), call("Checker", message="Tides?")), call("desk", message="Moon?")]
    with Crew("desk") as desk:
        Agent("First", "", "Start on {message}") >> Agent("Second", "", "Finish.")
    llm = model(Writer=[*asks, summary], Checker=[call("look", word="tide"), summary])
    with Crew("agent_as_tool", llm=llm) as crew:
        checker = Agent("Checker", "You check facts.", "Is this true? {message}", tools=look)
        Agent("Writer", "You write.", "Write.", tools=[checker, desk.as_tool(description="Asks the desk.")])
    return crew


@program()
def loop():
    with Crew("loop", llm=model(Critic=[good_in_round_two])) as crew:
        with Loop(until=is_good, max_rounds=3) as revise:
            Agent("Draft", "", "Write a slogan.") >> Agent("Critic", "", "Judge.", output=Literal["good", "weak"])
        revise >> Agent("Publisher", "", "Print the best.")
    return crew


@program({"limit": 3}, has_steps=True)
def steps():
    with Crew("steps", llm=model()) as crew:
        Agent("Poet", "", "Write a line.") >> step(tally) >> step(times(7)) >> Agent("Teller", "", "Tell the number.")
    return crew


@program(BIRDS)
def equal_items():
    with Crew("equal_items", llm=model(Describer=[call("look", word="bird"), summary])) as crew:
        with Map(over="birds") as each:
            Agent("Describer", "", "Describe the {item}.", tools=look) >> Agent("Editor", "", "Shorten it.")
        each >> Agent("Binder", "", "Bind them.")
    return crew


@program(has_steps=True)
def map_with_steps():
    with Crew("map_with_steps", llm=model(Lister=[["owl", "tit", "owl"]])) as crew:
        with Map() as each:
            step(shout) >> Agent("Echo", "", "Repeat it.")
        Agent("Lister", "", "Name birds.", output=list[str]) >> each
    return crew


@program({"birds": ["owl", "owl"]})
def map_in_loop():
    with Crew("map_in_loop", llm=model()) as crew, Loop(max_rounds=2), Map(over="birds"):
        Agent("Describer", "", "Describe the {item}.")
    return crew


@program({"birds": ["owl", "tit", "owl"]}, has_steps=True)
def loop_in_map():
    with Crew("loop_in_map", llm=model()) as crew, Map(over="birds"), Loop(until=is_loud):
        Agent("Namer", "", "Name the {item}.") >> step(grow)
    return crew


@program({"flocks": [["owl", "tit"], ["tit", "owl"], ["owl", "tit"]]})
def map_in_map():
    with Crew("map_in_map", llm=model()) as crew, Map(over="flocks", name="Flocks"), Map(name="Birds"):
        Agent("Describer", "", "Describe the {item}.")
    return crew


@program(BIRDS)
def half_a_map():
    with Crew("half_a_map", llm=model()) as crew:
        with Map(over="birds") as each:
            Agent("Describer", "", "Describe the {item}.")
        each >> Agent("Binder", "", "Bind them.")
    return crew


@program({"birds": [f"bird {n}" for n in range(101)]})
def large_map():
    """On Temporal it is split over child workflows."""
    with Crew("large_map", llm=model()) as crew, Map(over="birds"):
        Agent("Describer", "", "Describe {item}.")
    return crew


@program("Write to Ann.")
def approval():
    llm = model(Drafter=[call("look", word="hello"), summary], Sender=[call("send", text="Hello"), summary])
    with Crew("approval", llm=llm) as crew:
        Agent("Drafter", "", "Draft.", tools=look) >> Agent("Sender", "", "Send.", tools=send)
    return crew


@program()
def question():
    with Crew("question", llm=model(Agent=[call("ask_user", question="Where to?"), summary])) as crew:
        Agent("Greeter", "", "Greet.") >> Agent("Agent", "", "Book a trip.", tools=ask_user)
    return crew


@program(BIRDS)
def questions_in_map():
    llm = model(Sender=[send_the_item, summary], Asker=[call("ask_user", question="Where?"), summary])
    with Crew("questions_in_map", llm=llm) as crew, Map(over="birds"):
        Agent("Sender", "", "Send {item}", tools=send)
        Agent("Asker", "", "Find the {item}.", tools=ask_user)
    return crew


@program({"birds": ["owl", "tit", "owl"]})
def answered():
    """Its questions were answered, one of them with a refusal."""

    def answer(question):
        done.append("asked")
        if not question.approval:
            return "Oslo"
        return "Not that one." if "tit" in question.text else True

    crew = questions_in_map()
    crew.on_question = answer
    return crew


@program("My name is Ada.")
def chat():
    with Crew("chat", llm=model()) as crew:
        Agent("Chat", "You are helpful.", "{message}")
    return crew


@program()
def providers():
    """A model's name and settings are in its keys. The environment sends each provider to the stand-in."""
    names = ["groq", "cerebras", "gemini", "openai", "anthropic", "ollama:llama3.2", "llama-3.3-70b-versatile"]
    models = {name: name for name in names}
    models["default"] = None
    models["fallbacks"] = ["cerebras:small", "groq"]
    models["settings"] = LLM("groq:big", temperature=0.5, max_tokens=99, timeout=20, tool_protocol="text")
    with Crew("providers") as crew:
        for name, llm in models.items():
            Agent(name, "You count.", "Count.", tools=look, llm=llm)
    return crew


@program()
def embedded():
    """The real embedded model made this run's calls."""
    with Crew("embedded", llm="local") as crew:
        Agent("Reader", "You explain words.", "Look up the word tide.", tools=look, max_rounds=1)
    return crew


@program("Is it in stock?")
def remote():
    """The stand-in plays the other service, which asks a question before it answers."""
    with Crew("remote", llm=model(), on_question=lambda question: done.append("asked") or "Oslo") as crew:
        Agent("Clerk", "", "Pass it on.") >> Remote("Library", os.environ["STAND_IN"])
    return crew


SQUARE = 'def square(n: int) -> int:\n    """Square a number."""\n    return n * n\n'


def planned(folder, tools):
    parts = [
        {"name": "Thinker", "role": "thinker", "task": "Choose a number.", "tools": [], "depends_on": []},
        {"name": "Worker", "role": "worker", "task": "Square it.", "tools": ["send"], "depends_on": ["Thinker"]},
    ]
    llm = model(
        Planner=[{"agents": parts}],
        Worker=[call("make_tool", name="square", purpose="Square."), call("square", n=4), *tools, summary],
        Toolmaker=[f"```python\n{SQUARE}\nsquare(3)\n```"],
        Judge=[{"answer": "It is 16.", "met": True}],
    )
    return MetaAgent([send, look], llm, toolbox=Toolbox(f"written/{folder}"))


@program("Square a number.", has_steps=True)
def meta():
    return planned("meta", [])


@program("Square a number, and send it.", has_steps=True)
def paused_meta():
    return planned("paused_meta", [call("send", text="16")])


CREW_YAML = """\
version: 1
name: from_yaml
max_concurrency: 4
budget: {requests: 50, tokens: 100000, seconds: 60}
llm: [{model: "groq:big", temperature: 0}, cerebras]
agents:
  - name: Router
    task_description: Which kind of message is this?
    choices: {question: they want to know something, complaint: they are unhappy}
  - name: Expert
    after: Router
    when: question
    backstory: You know our products.
    task_description: List what to look up.
    task_expected_output: A short list.
    output: list
    max_rounds: 4
    timeout: 30
    tools:
      - ask_user
      - Tasks: office.db
      - Files: {root: office, read_only: true, only: [read_file]}
      - tests.released.programs:look
  - {name: Diplomat, after: Router, when: complaint, task_description: Apologise.}
  - {name: Absent, after: Expert, enabled: false, task_description: Do nothing.}
  - name: Each
    after: Absent
    map:
      - name: Revise
        until: good
        max_rounds: 2
        loop:
          - {name: Writer, task_description: "Write on {item}."}
          - {name: Critic, after: Writer, task_description: Judge it., choices: [good, weak]}
"""


@program("Does it switch itself off?")
def from_yaml():
    crew = Crew.from_yaml("crew.yaml")
    crew.llm = model(Router=["question"], Expert=[["kettle", "switch"]], Critic=["good"])
    return crew


def build(name, store=None):
    """A program's crew, which is quiet and pauses at a question."""
    crew = PROGRAMS[name].build()
    crew.store, crew.verbose = store, False
    crew.on_question = crew.on_question or (lambda question: None)
    return crew
