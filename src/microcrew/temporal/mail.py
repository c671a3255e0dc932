"""A text with attachments that is too long for one payload goes to its workflow in pages, as signals."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from microcrew.records.errors import NodeError
from microcrew.temporal.connection import Handle
from microcrew.temporal.payloads import MAX_PAYLOAD, PAGE, TextRef, size, within_limit

MAX_MAILED = 30_000_000  # bytes; a history holds 50 MB
_ATTACHMENT = ";base64,"


def reference_to(text: str, what: str) -> TextRef:
    """The text itself if it fits a payload, or else the name under which it is to be `sent`."""
    if size(text) <= MAX_PAYLOAD or _ATTACHMENT not in text:
        return TextRef(within_limit(text, what))
    if size(text) > MAX_MAILED:
        raise NodeError(
            f"{what} takes {size(text):,} bytes as JSON, and Temporal carries at most {MAX_MAILED:,} with "
            "attachments. Pass paths that the workers can read, and make each Attachment in a step."
        )
    return TextRef(mailed=os.urandom(8).hex(), pages=math.ceil(len(text) / PAGE))


async def send(handle: Handle, ref: TextRef, text: str) -> None:
    for number, name in enumerate(ref.page_names()):
        await handle.signal("mail", args=[name, text[number * PAGE : (number + 1) * PAGE]])


async def in_event(client: Client, event: HistoryEvent) -> dict[str, Any]:
    """What an event of a history brought by mail, by name."""
    signal = event.workflow_execution_signaled_event_attributes
    if signal.signal_name != "mail":
        return {}
    name, content = await client.data_converter.decode(signal.input.payloads)
    return {name: content}


def joined(ref: TextRef, mail: Mapping[str, str]) -> str | None:
    """None if some page has not come."""
    names = ref.page_names()
    return "".join(mail[name] for name in names) if all(name in mail for name in names) else None
