"""microcrew, by `LLM(base_url=...)`."""

from workloads import KEY, MODEL, NO_LIMIT, SYSTEM

from microcrew import LLM, Agent, Crew

SETTINGS = {"fan": {"max_concurrency": NO_LIMIT}, "stored": {"store": "runs.db"}}


def builder(llm, workload):
    def build(graph, tools):
        agents = {}
        with Crew(llm=llm, verbose=False, **SETTINGS.get(workload, {})) as crew:
            for node in graph:
                agents[node.name] = Agent(node.name, SYSTEM, node.task, tools=tools, max_rounds=NO_LIMIT)
                for name in node.needs:
                    agents[name] >> agents[node.name]

        async def run():
            return (await crew.arun()).output

        async def stream():
            return [event async for event in crew.astream()][-1].output

        return stream if workload == "rounds" else run

    return build


async def connect(url, workload):
    yield builder(LLM(MODEL, base_url=f"{url}/v1", api_key=KEY), workload)
