"""LangGraph: `Send` for a fan, `create_agent` for a tool, and for the rest its functional API, wired by hand."""

import operator
from contextlib import nullcontext
from typing import Annotated, TypedDict

from contestants import sdk
from langchain_openai import ChatOpenAI
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from workloads import KEY, MODEL, SYSTEM, by_hand, prompt


class State(TypedDict):
    plan: str
    parts: Annotated[list[str], operator.add]
    output: str


def map_reduce(graph, ask):
    async def first(state):
        return {"plan": await ask(graph[0], graph[0].task)}

    async def worker(job):
        return {"parts": [await ask(job["node"], prompt(job["node"], [job["plan"]]))]}

    async def last(state):
        return {"output": await ask(graph[-1], prompt(graph[-1], state["parts"]))}

    def spread(state):
        return [Send("worker", {"node": node, "plan": state["plan"]}) for node in graph[1:-1]]

    builder = StateGraph(State).add_node(first).add_node(worker).add_node(last)
    compiled = (
        builder.add_edge(START, "first").add_conditional_edges("first", spread).add_edge("worker", "last").compile()
    )

    async def run():
        return (await compiled.ainvoke({"parts": []}))["output"]

    return run


def functional(graph, ask):
    """A `StateGraph` moves in lockstep, which costs the uneven graph 0.6 s."""
    wired = by_hand(graph, task(ask))

    @entrypoint()
    async def workflow(_):
        return await wired()

    return lambda: workflow.ainvoke("go")


def with_tools(graph, model, tools):
    from langchain.agents import create_agent  # here, so that no other workload pays for it

    agent = create_agent(model, tools, system_prompt=SYSTEM)

    async def ask(node, text):
        return (await agent.ainvoke({"messages": [("user", text)]}))["messages"][-1].content

    return by_hand(graph, ask)


async def connect(url, workload):
    async def ask(node, text):
        return (await model.ainvoke([("system", SYSTEM), ("user", text)])).content

    def build(graph, tools):
        if tools:
            return with_tools(graph, model, tools)
        return (map_reduce if graph[0].name == "first" else functional)(graph, ask)

    async with sdk.http_client(workload) or nullcontext() as http:
        model = ChatOpenAI(
            model=MODEL, base_url=f"{url}/v1", api_key=KEY, http_async_client=http, streaming=workload == "rounds"
        )
        yield build
