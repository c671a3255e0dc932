"""The job of bill.py, in each library: bill_jobs.py JOB URL KEY ROWS BACKSTORY

A researcher looks each lead up with a tool, and a scorer reads what it found. 32 rows are at work at once.
"""

import asyncio
import hashlib
import sys
from pathlib import Path

JOB, URL, KEY, ROWS, SCORER = sys.argv[1:]
RESEARCHER, STUDY, SCORE = "You research.", "Study lead {n}.", "Score lead {n}."


def look_up(number: int) -> str:
    """Look a lead up."""
    return f"{number} staff"


def microcrew(batch=False):
    from microcrew import LLM, Agent, Crew

    llm = LLM("groq:test-model", base_url=URL, api_key=KEY, batch=batch)
    with Crew(llm=llm, store="runs.db", verbose=False) as crew:
        Agent("Researcher", RESEARCHER, STUDY, tools=look_up) >> Agent("Scorer", SCORER, SCORE)
    return [row["output"] for row in crew.each([{"n": n} for n in range(int(ROWS))], run_id="leads").rows]


def microcrew_batch():
    return microcrew(batch=True)


def each(research, score):
    async def row(n, room):
        async with room:
            return await score(f"{await research(STUDY.format(n=n))}\n\n{SCORE.format(n=n)}")

    async def run():
        room = asyncio.Semaphore(32)
        return await asyncio.gather(*(row(n, room) for n in range(int(ROWS))))

    return asyncio.run(run())


def agno():
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id="test-model", base_url=f"{URL}/v1", api_key=KEY, cache_response=True, cache_dir="cache")

    def asking(agent):
        async def ask(text):
            return (await agent.arun(text)).content

        return ask

    researcher = Agent(model=model, system_message=RESEARCHER, tools=[look_up], telemetry=False)
    return each(asking(researcher), asking(Agent(model=model, system_message=SCORER, telemetry=False)))


def langgraph():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.cache.sqlite import SqliteCache
    from langgraph.func import entrypoint, task
    from langgraph.types import CachePolicy

    model = ChatOpenAI(model="test-model", base_url=f"{URL}/v1", api_key=KEY)
    researcher = create_agent(model, [look_up], system_prompt=RESEARCHER)

    @task(cache_policy=CachePolicy())
    async def research(text):
        return (await researcher.ainvoke({"messages": [("user", text)]}))["messages"][-1].content

    @task(cache_policy=CachePolicy())
    async def score(backstory, text):
        return (await model.ainvoke([("system", backstory), ("user", text)])).content

    @entrypoint(cache=SqliteCache(path="cache.db"))
    async def workflow(text):
        return await (score(SCORER, text) if "Score" in text else research(text))

    return each(workflow.ainvoke, workflow.ainvoke)


def openai_agents():
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("test-model", AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY))

    def keeping(agent):
        async def ask(text):
            file = Path(hashlib.sha256(f"{agent.instructions} {text}".encode()).hexdigest())
            if not (file.exists() and file.read_text()):
                file.write_text((await Runner.run(agent, text)).final_output)
            return file.read_text()

        return ask

    researcher = Agent("Researcher", instructions=RESEARCHER, model=model, tools=[function_tool(look_up)])
    return each(keeping(researcher), keeping(Agent("Scorer", instructions=SCORER, model=model)))


opening = "Strictly, lead" if "strict" in SCORER else "Lead"
sys.exit(globals()[JOB]() != [f"{opening} {n}." for n in range(int(ROWS))])
