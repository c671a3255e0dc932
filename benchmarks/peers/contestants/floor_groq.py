"""The floor of the Groq route: the same loop on the `groq` SDK's `post()`, over its aiohttp client."""

import httpx
from contestants.floor import assembled, builder
from groq import AsyncGroq, DefaultAioHttpClient
from workloads import KEY, NO_LIMIT


async def connect(url, workload):
    async def post(body):
        return (await client.post("/openai/v1/chat/completions", cast_to=httpx.Response, body=body)).json()

    async def stream(body):
        body = body | {"stream": True}
        response = await client.post("/openai/v1/chat/completions", cast_to=httpx.Response, body=body, stream=True)
        return await assembled(response.aiter_lines())

    http = DefaultAioHttpClient(limits=httpx.Limits(max_connections=NO_LIMIT, max_keepalive_connections=NO_LIMIT))
    async with AsyncGroq(base_url=url, api_key=KEY, max_retries=0, http_client=http) as client:
        yield builder(stream if workload == "rounds" else post)
