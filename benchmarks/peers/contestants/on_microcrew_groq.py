"""microcrew, by its Groq route."""

from contestants.on_microcrew import builder
from workloads import KEY, MODEL

from microcrew import LLM


async def connect(url, workload):
    yield builder(LLM(f"groq:{MODEL}", base_url=url, api_key=KEY), workload)
