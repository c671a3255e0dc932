"""The HTTP client for the peers that are built on the `openai` SDK."""

import openai
from workloads import KEY, NO_LIMIT


def http_client(workload):
    """The SDK's aiohttp client, with no connection limit."""
    if workload in ("cold", "limit"):  # the default client starts sooner; and the limit is met with defaults
        return None
    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=NO_LIMIT, max_keepalive_connections=NO_LIMIT)
    return openai.DefaultAioHttpClient(limits=limits)


def client(url, workload):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http_client(workload))
