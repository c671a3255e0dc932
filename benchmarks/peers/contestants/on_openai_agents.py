"""The OpenAI Agents SDK: `Runner.run` on its chat-completions model, wired by hand."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from contestants import sdk
from workloads import MODEL, NO_LIMIT, SYSTEM, by_hand


async def connect(url, workload):
    def build(graph, tools):
        tools = [function_tool(tool) for tool in tools]
        agents = {node.name: Agent(node.name, instructions=SYSTEM, model=model, tools=tools) for node in graph}

        async def ask(node, prompt):
            return (await Runner.run(agents[node.name], prompt)).final_output

        async def stream(node, prompt):
            result = Runner.run_streamed(agents[node.name], prompt, max_turns=NO_LIMIT)
            async for _ in result.stream_events():
                pass
            return result.final_output

        return by_hand(graph, stream if workload == "rounds" else ask)

    async with sdk.client(url, workload) as client:
        model = OpenAIChatCompletionsModel(MODEL, client)
        yield build
