"""Whether a model can see, where that can be known before a picture is sent."""

from __future__ import annotations

import asyncio
import json

from microcrew.models import transport
from microcrew.models.failures import Failure
from microcrew.models.formats import to_json
from microcrew.models.route import Route


async def sees(route: Route) -> bool:
    """True unless the provider's row, or the service itself, says otherwise."""
    if route.sees is None:
        route.sees = await _listed_with_vision(route) if route.provider.capabilities_path else route.provider.sees
    return route.sees is not False


async def _listed_with_vision(route: Route) -> bool | None:
    """Ollama drops a picture that its model can't see, and answers all the same. None if it does not tell."""
    client = await transport.client_for(route.provider, route.address, route.network)
    endpoint, body = route.address.url + route.provider.capabilities_path, to_json({"model": route.model})
    try:
        async with asyncio.timeout(transport.CONNECT):
            async with client.post(endpoint, await route.credentials.headers(), body) as response:
                return "vision" in json.loads(await response.text())["capabilities"]
    except (transport.Unreachable, Failure, TimeoutError, ValueError, LookupError, TypeError):
        return None  # if anything is wrong, the request itself will say what
