"""Reaching a Temporal server, with its usual settings."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio.api.workflowservice.v1 import QueryWorkflowRequest
from temporalio.client import Client, WorkflowHandle
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from microcrew.records.errors import ConfigError

Handle = WorkflowHandle[Any, Any]
Trouble = Callable[[Exception], None] | None
PATIENCE = timedelta(seconds=8)  # for a worker's answer to one query

_REFUSALS = (RPCStatusCode.NOT_FOUND, RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNAUTHENTICATED)


async def connect(engine: str) -> Client:
    """Namespace, TLS and API key come from the TEMPORAL_* variables or temporal.toml, as does a missing address."""
    found = re.fullmatch(r"temporal://(?:([\w.-]+|\[[\w:]+\])(:\d+)?)?/?", str(engine).strip())
    if not found:
        raise ConfigError(
            'engine= takes "temporal://host:port" and no more. Set the rest in TEMPORAL_NAMESPACE, '
            "TEMPORAL_TASK_QUEUE and TEMPORAL_API_KEY."
        )
    address = found[1] and found[1] + (found[2] or ":7233")
    try:
        settings = ClientConfig.load_client_connect_config()
        address = settings["target_host"] = address or settings.get("target_host", "localhost:7233")
        return await Client.connect(**settings)
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(
            f"Can't connect to Temporal at {address or 'its address'}: {error}. Check the address and the TEMPORAL_* "
            "settings, or start a server with `temporal server start-dev`."
        ) from error


def task_queue(crew: str) -> str:
    return os.environ.get("TEMPORAL_TASK_QUEUE", "").strip() or f"microcrew-{crew}"


async def persist(request: Callable[[], Awaitable[Any]], on_trouble: Trouble = None) -> Any:
    """Repeat a request until it is answered: a run outlives its workers, and the server's restarts."""
    pause = 0.0
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status in _REFUSALS:
                raise
            if on_trouble:
                on_trouble(error)
            await asyncio.sleep(pause := min(pause + 0.02, 1))


async def query(client: Client, workflow: tuple[str, str], name: str, *args: Any, on_trouble: Trouble = None) -> Any:
    """Ask a workflow, by id and execution. A busy one refuses a second query, on which the SDK would wait seconds."""
    request = QueryWorkflowRequest(namespace=client.namespace)
    request.execution.workflow_id, request.execution.run_id = workflow
    request.query.query_type = name
    request.query.query_args.payloads.extend(await client.data_converter.encode(args))
    began = time.monotonic()

    def send() -> Awaitable[Any]:
        waited = timedelta(seconds=min(time.monotonic() - began, 60))  # a long history takes long to replay
        return client.workflow_service.query_workflow(request, retry=False, timeout=PATIENCE + waited)

    return (await client.data_converter.decode((await persist(send, on_trouble)).query_result.payloads))[0]
