"""smolagents: `ToolCallingAgent.run`, which blocks, so each gets a thread. Wired by hand."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool
from smolagents.agents import EMPTY_PROMPT_TEMPLATES
from workloads import KEY, MODEL, NO_LIMIT, SYSTEM, by_hand


async def connect(url, workload):
    def build(graph, tools):
        tools = [tool(function) for function in tools]
        agents = {node.name: ToolCallingAgent(tools, model, **settings) for node in graph}

        async def ask(node, prompt):
            return await asyncio.to_thread(agents[node.name].run, prompt)

        return by_hand(graph, ask)

    # Its own templates are parsed from YAML for each agent, and are far longer than the others' prompts.
    templates = EMPTY_PROMPT_TEMPLATES | {"system_prompt": SYSTEM}
    settings = {"prompt_templates": templates, "verbosity_level": LogLevel.OFF}
    if workload == "rounds":
        settings |= {"stream_outputs": True, "max_steps": NO_LIMIT}
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NO_LIMIT))
    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=NO_LIMIT, max_keepalive_connections=100)
    with openai.DefaultHttpxClient(limits=limits) as http:
        model = OpenAIModel(MODEL, api_base=f"{url}/v1", api_key=KEY, client_kwargs={"http_client": http})
        yield build
