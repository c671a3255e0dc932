"""The result of an MCP server's tool, as text and attachments."""

from __future__ import annotations

import base64
import json
from typing import Any

from microcrew.records.attachment import PDF, Attachment
from microcrew.records.values import as_text


def read_result(result: Any) -> tuple[str, list[Attachment]]:
    """Its pictures and PDFs become attachments. Anything else that is not text, such as sound, is only named."""
    lines, attachments = [], []
    structured = as_text(result.structured_content) if result.structured_content else ""
    for block in result.content:
        content = getattr(block, "resource", block)
        if hasattr(content, "text"):
            lines.append(content.text)
            continue
        label = f"{block.type}: {getattr(content, 'uri', None) or content.mime_type}"
        encoded = getattr(content, "data", None) or getattr(content, "blob", None)
        if encoded:
            structured = structured.replace(json.dumps(encoded), json.dumps(f"[{label}]"))  # some servers repeat it
        if not (encoded and (content.mime_type or PDF).startswith(("image/", PDF, "application/octet-stream"))):
            lines.append(f"[{label}]")
            continue
        try:
            attachments.append(Attachment(base64.b64decode(encoded)))
        except ValueError as error:
            lines.append(f"[{label}, left out. {error}]")
    if structured and not _already_said(result.structured_content, lines):
        lines.append(structured)
    return "\n".join(lines), attachments


def _already_said(structured: Any, texts: list[str]) -> bool:
    """Whether the texts spell out the structured content, as the protocol advises a server to do."""
    values = [_json_or_text(text) for text in texts]
    if structured in values:
        return True
    if isinstance(structured, dict) and len(structured) == 1:
        ((key, value),) = structured.items()
        # SDKs put what is no object under "result", and give a list a text for each item.
        return value in texts or (key == "result" and bool(texts) and value in [*values, values, texts])
    return False


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
