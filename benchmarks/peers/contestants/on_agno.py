"""Agno: `Agent.arun`, wired by hand."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from contestants import sdk
from workloads import MODEL, SYSTEM, by_hand


async def connect(url, workload):
    def build(graph, tools):
        agents = {node.name: Agent(model=model, system_message=SYSTEM, tools=tools, telemetry=False) for node in graph}

        async def ask(node, prompt):
            return (await agents[node.name].arun(prompt)).content

        async def stream(node, prompt):
            events = [event async for event in agents[node.name].arun(prompt, stream=True)]
            return "".join(event.content or "" for event in events).rpartition(".")[2]  # after the last remark

        return by_hand(graph, stream if workload == "rounds" else ask)

    async with sdk.client(url, workload) as client:
        model = OpenAIChat(id=MODEL, async_client=client)
        yield build
