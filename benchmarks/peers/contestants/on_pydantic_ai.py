"""Pydantic AI: `Agent.run` on its chat-completions model, wired by hand."""

from contestants import sdk
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from workloads import MODEL, SYSTEM, by_hand


async def connect(url, workload):
    def build(graph, tools):
        # With no name, an agent searches its caller's variables for one.
        agents = {node.name: Agent(model, name=node.name, instructions=SYSTEM, tools=tools) for node in graph}

        async def ask(node, prompt):
            return (await agents[node.name].run(prompt)).output

        async def watch(context, events):
            async for _ in events:
                pass

        async def stream(node, prompt):
            return (await agents[node.name].run(prompt, event_stream_handler=watch)).output

        return by_hand(graph, stream if workload == "rounds" else ask)

    async with sdk.client(url, workload) as client:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
        yield build
