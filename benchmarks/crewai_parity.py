"""Three crews under CrewAI and under `Crew.from_crewai`: what each task sees, and the prompt tokens spent.

    .ci/crewai-env /tmp/crewai && /tmp/crewai/bin/python -m benchmarks.crewai_parity

Both ask the same loopback model. Tokens are GPT-2's, over each request's messages, tools and response format.
"""

import json
import os
import re
import sys

from pydantic import BaseModel

from benchmarks.peers.environments import QUIET, isolate
from microcrew import Crew
from tests.model_server import ModelServer, Raw, render, tool_call

INPUTS = {"topic": "tidal power"}


class Plan(BaseModel):
    title: str
    steps: list[str]


def import_crewai():
    os.environ.update(QUIET)
    import crewai
    import crewai.tools

    return crewai


class Parts:
    """Makes CrewAI's objects for one run. A task's text holds its name, by which the model knows it."""

    def __init__(self, server):
        self.crewai = import_crewai()
        self.llm = self.crewai.LLM(model="openai/test-model", base_url=server.url, api_key=server.key)

    def agent(self, role, **settings):
        goal, backstory = "Do careful work on {topic}.", "You have ten years of practice, and you write plainly."
        return self.crewai.Agent(role=role, goal=goal, backstory=backstory, llm=self.llm, **settings)

    def task(self, name, agent, **settings):
        texts = {"description": f"Do job-{name} for a report on {{topic}}.", "expected_output": "One paragraph."}
        return self.crewai.Task(name=name, agent=agent, **texts, **settings)

    def crew(self, *tasks, **settings):
        agents = list({id(task.agent): task.agent for task in tasks}.values())
        return self.crewai.Crew(agents=agents, tasks=list(tasks), **settings)


def in_turn(make):
    """Four tasks with no `context`."""
    researcher, writer = make.agent("Researcher"), make.agent("Writer")
    doers = {"research": researcher, "outline": writer, "draft": writer, "verify": researcher}
    return make.crew(*(make.task(name, agent) for name, agent in doers.items()))


def side_by_side(make):
    """Async tasks, and a `context` that is chosen, empty or left out."""
    lead = make.agent("Lead")
    brief = make.task("brief", lead)
    market = make.task("market", make.agent("Economist"), async_execution=True)
    law = make.task("law", make.agent("Lawyer"), async_execution=True, context=[brief])
    merge = make.task("merge", lead)
    aside = make.task("aside", lead, context=[])
    return make.crew(brief, market, law, merge, aside, make.task("summary", lead, context=[merge, market]))


def with_tools(make):
    """An agent's tool, a task's own tool, a guardrail that changes the answer, and a typed output."""

    @make.crewai.tools.tool("Look up")
    def look_up(query: str) -> str:
        """Find facts in the archive."""
        return "Tides are regular."

    @make.crewai.tools.tool("Count words")
    def count_words(query: str) -> int:
        """Count the words of a text."""
        return len(query.split())

    analyst = make.agent("Analyst", tools=[look_up])
    facts = make.task("facts", analyst, guardrail=lambda output: (True, f"{output.raw}_guarded"))
    length = make.task("length", analyst, tools=[count_words])
    return make.crew(facts, length, make.task("plan", make.agent("Planner"), output_pydantic=Plan))


CREWS = (in_turn, side_by_side, with_tools)


def task_of(request):
    return re.findall(r"job-(\w+)", request.prompt)[-1]


def answer(request):
    """Calls a task's tool once, and then answers with the task's name."""
    reply = f"done-{task_of(request)}"
    if request.get("tools") and request["messages"][-1]["role"] != "tool":
        reply = tool_call(request["tools"][0]["function"]["name"], query="tides")
    elif task_of(request) == "plan":
        reply = json.dumps({"title": reply, "steps": ["build"]})
    return Raw(body={"id": "1", "object": "chat.completion", "model": "test-model", **render(reply, request).body})


def run_both(define):
    """By library: its output, and its requests."""
    with ModelServer(answer) as server:
        result = define(Parts(server)).kickoff(INPUTS)
        theirs = result.pydantic or result.raw, server.requests
    with ModelServer(answer) as server:
        ours = Crew.from_crewai(define(Parts(server))).run(INPUTS).output, server.requests
    return {"crewai": theirs, "microcrew": ours}


def seen(requests):
    """By task: the outputs in its first request, in order, and the tools on offer."""
    return {
        task_of(request): (
            re.findall(r"done-(\w+)", request.prompt),
            [tool["function"]["name"] for tool in request.get("tools", ())],
        )
        for request in reversed(requests)
    }


def tokens(requests, tokenizer):
    parts = [request.get(key) for request in requests for key in ("tools", "response_format")]
    parts += [message.get("tool_calls") for request in requests for message in request["messages"]]
    texts = [request.prompt for request in requests] + [json.dumps(part) for part in parts if part]
    return sum(len(tokenizer.encode(text).ids) for text in texts)


def main():
    from tokenizers import Tokenizer

    if len(sys.argv) == 1:
        from huggingface_hub import hf_hub_download

        sys.argv.append(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
        isolate([sys.executable, "-m", "benchmarks.crewai_parity", sys.argv[1]])
    tokenizer = Tokenizer.from_file(sys.argv[1])
    differing = []
    for define in CREWS:
        runs = run_both(define)
        for library, (output, requests) in runs.items():
            print(f"{define.__name__}, {library}: {len(requests)} requests, {tokens(requests, tokenizer)} tokens")
            print(f"  gave {output!r}, and saw {dict(reversed(seen(requests).items()))}")
        theirs, ours = ((output, seen(requests)) for output, requests in runs.values())
        if theirs != ours:
            differing.append(define.__name__)
    sys.exit(f"The libraries differ on {', '.join(differing)}." if differing else 0)


if __name__ == "__main__":
    main()
