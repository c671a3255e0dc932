"""A mail's headers and body as text, whichever program wrote it."""

from __future__ import annotations

import re
from contextlib import suppress
from email import message_from_bytes, policy
from email.message import EmailMessage
from typing import Any

from microcrew.records.values import valid_unicode
from microcrew.toolkits.charsets import codec_for, codec_of_page, decode
from microcrew.toolkits.html_text import html_text

# A header names its charset as in =?gb2312?B?…?=, or as in filename*=gb2312''…
HEADER_CHARSET = re.compile(r"(?<==\?)[\w.:-]+(?=(\*[\w-]+)?\?[BbQq]\?)|(?<=\*=)[\w.:-]+(?=')")


def parse(data: bytes) -> EmailMessage:
    return message_from_bytes(data, policy=policy.default.clone(header_factory=_header))


def headers(mail: EmailMessage, *names: str) -> list[str]:
    """A line for each of these headers that the mail has."""
    lines = []
    for name in names:
        with suppress(ValueError, IndexError, AttributeError):  # one sender's broken header must not hide the inbox
            if mail[name]:
                value = mail[name].encode(errors="surrogateescape").decode(errors="replace")
                lines.append(f"{name}: {' '.join(value.split())}")
    return lines


def mail_text(mail: EmailMessage) -> str:
    """The headers, the names of the attachments, and the plain part, or the HTML part if that one is blank."""
    attached = [f"Attachment: {part.get_filename()}" for part in mail.walk() if part.get_filename()]
    body = _body(mail, "plain") or _body(mail, "html")
    lines = [*headers(mail, "From", "To", "Cc", "Date", "Subject"), *attached, "", *body.splitlines()]
    return valid_unicode("\n".join(lines))


def _header(name: str, value: str) -> Any:
    relabelled = HEADER_CHARSET.sub(lambda label: codec_for(label[0]) or label[0], value)
    return policy.default.header_factory(name, relabelled)


def _body(mail: EmailMessage, kind: str) -> str:
    part: Any = mail.get_body((kind,))
    if part is None:
        return ""
    data, label = part.get_payload(decode=True), part.get_content_charset()
    codec = codec_for(label)
    if kind == "html":
        codec = codec or codec_of_page(data)
        text = html_text(decode(data, codec))
    else:
        text = decode(data, codec)
    if not text.strip(" \t\r\n\xa0\u200b\u200c\ufeff"):
        return ""
    if label and not codec and not data.isascii():
        return f"[The charset {label!r} is unknown, so some letters may be wrong.]\n{text.strip()}"
    return text.strip()
