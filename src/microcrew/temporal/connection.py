"""Reaching a Temporal server, with its usual settings."""

from __future__ import annotations

import asyncio
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import QueryWorkflowRequest
from temporalio.client import Client, WorkflowHandle
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from microcrew.errors import ConfigError, NodeError
from microcrew.temporal.payloads import MAX_PAYLOAD, PAGE, TextRef, size, within_limit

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


# A table, or a text with attachments, that is too long for one payload goes to its workflow in pages, as signals.

MAX_MAILED = 30_000_000  # bytes; a history holds 50 MB
_ATTACHMENT = ";base64,"


def reference_to(text: str, what: str, is_table: bool = False) -> TextRef:
    """The text itself if it fits a payload, or else the name under which it is to be `sent`."""
    if size(text) <= MAX_PAYLOAD or not (is_table or _ATTACHMENT in text):
        return TextRef(within_limit(text, what))
    if size(text) > MAX_MAILED:
        raise NodeError(
            f"{what} takes {size(text):,} bytes as JSON, and Temporal carries at most {MAX_MAILED:,} with "
            "attachments or rows. Pass paths that the workers can read and make each Attachment in a step, "
            "or split the table."
        )
    return TextRef(mailed=os.urandom(8).hex(), pages=math.ceil(len(text) / PAGE))


async def send_by_mail(handle: Handle, ref: TextRef, text: str) -> None:
    for number, name in enumerate(ref.page_names()):
        await handle.signal("mail", args=[name, text[number * PAGE : (number + 1) * PAGE]])


async def mail_in_event(client: Client, event: HistoryEvent) -> dict[str, Any]:
    """What an event of a history brought by mail, by name."""
    signal = event.workflow_execution_signaled_event_attributes
    if signal.signal_name != "mail":
        return {}
    name, content = await client.data_converter.decode(signal.input.payloads)
    return {name: content}


def joined_mail(ref: TextRef, mail: Mapping[str, str]) -> str | None:
    """None if some page has not come."""
    names = ref.page_names()
    return "".join(mail[name] for name in names) if all(name in mail for name in names) else None
