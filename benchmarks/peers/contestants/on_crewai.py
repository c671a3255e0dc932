"""CrewAI: `Agent.akickoff` wired by hand for the graphs, where that is quicker than a crew; else `Crew.akickoff`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool
from workloads import KEY, MODEL, NO_LIMIT, SYSTEM, by_hand


def as_crew(graph, agents):
    tasks = {}
    for node in graph:
        tasks[node.name] = Task(
            description=node.task,
            expected_output="A report.",
            agent=agents[node.name],
            context=[tasks[name] for name in node.needs],
            async_execution=node.needs == ("first",),
        )
    crew = Crew(agents=list(agents.values()), tasks=list(tasks.values()), cache=False)  # or the tool may run only once

    async def run():
        return (await crew.akickoff()).raw

    return run


def as_agents(graph, agents):
    async def ask(node, prompt):
        return (await agents[node.name].akickoff(prompt)).raw

    return by_hand(graph, ask)


async def connect(url, workload):
    def build(graph, tools):
        settings = {"goal": "Report.", "backstory": SYSTEM, "llm": llm, "tools": [tool(function) for function in tools]}
        settings |= {"max_iter": NO_LIMIT, "respect_context_window": False}  # or it summarises a long conversation
        agents = {node.name: Agent(role=node.name, cache=False, **settings) for node in graph}
        return (as_crew if workload in ("tool", "rounds", "limit") else as_agents)(graph, agents)

    if workload != "limit":
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NO_LIMIT))
    llm = LLM(model=f"openai/{MODEL}", base_url=f"{url}/v1", api_key=KEY, stream=workload == "rounds")
    yield build
