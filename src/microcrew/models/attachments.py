"""Pictures and PDFs in a request: what they weigh, and a PDF's pages for a service that takes no PDF."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from microcrew import bridge
from microcrew.records.attachment import Attachment
from microcrew.records.errors import GraphError
from microcrew.records.messages import Message, ModelRequest

PICTURE_TOKENS = 1600  # about the most that services charge for one, since they shrink what is larger
MAX_SCANS = 100  # pages with no text in one PDF; no service takes many more pictures in a request


def attached(request: ModelRequest) -> list[Attachment]:
    return [attachment for message in request.messages for attachment in message.attachments]


def pictures_in(attachments: Iterable[Attachment]) -> int:
    """How many pictures a service sees in these. To one that reads PDFs, each page is a picture."""
    return sum(_pages(attachment) if attachment.is_pdf else 1 for attachment in attachments)


@lru_cache(maxsize=4)
def _pages(document: Attachment) -> int:
    """A guess that needs no extra. A file that compresses its list of pages is judged by its size."""
    return len(re.findall(rb"/Type\s*/Page\b", document.data)) or 1 + len(document.data) // 100_000


class Documents:
    """Which PDFs one model gets as text, and whether it gets the pictures that tools return."""

    def __init__(self, reads_pdfs: bool) -> None:
        self._reads_pdfs = reads_pdfs
        self._refused: set[str] = set()
        self._sees = True

    def refuse(self, request: ModelRequest) -> bool:
        """Send this request's PDFs as text from now on. False if that changes nothing."""
        whole = {attachment.digest for attachment in attached(request) if attachment.is_pdf} - self._refused
        self._refused |= whole
        return self._reads_pdfs and bool(whole)

    def leave_out_of_results(self, request: ModelRequest) -> bool:
        """Send results without their pictures from now on. False if the task has one, since it is about that."""
        if {message.role for message in request.messages if message.attachments} != {"tool"}:
            return False
        self._sees = False
        return True

    async def readable(self, request: ModelRequest) -> ModelRequest:
        """The request, with pages in place of each PDF that the service does not take."""
        messages, task = list(request.messages), request.task
        for position, message in enumerate(messages):
            if not message.attachments:
                continue
            text, attachments = await self._unpacked(message)
            if attachments and message.role == "tool" and not self._sees:
                text, attachments = f"{text}\n\n[The pictures are left out, since you can't see them.]", ()
            if not text:
                continue
            messages[position] = replace(message, content=message.content + text, attachments=attachments)
            if task and task.position == position:
                task = replace(task, text=task.text + text)
        return replace(request, messages=tuple(messages), task=task)

    def _as_text(self, attachment: Attachment) -> bool:
        return attachment.is_pdf and (not self._reads_pdfs or attachment.digest in self._refused)

    async def _unpacked(self, message: Message) -> tuple[str, tuple[Attachment, ...]]:
        texts: list[str] = []
        attachments: list[Attachment] = []
        for attachment in message.attachments:
            if self._as_text(attachment):
                text, scans = await bridge.call(_page_by_page, attachment)
                texts.append(text)
                attachments += scans
            else:
                attachments.append(attachment)
        return "".join(texts), tuple(attachments)


@lru_cache(maxsize=8)  # an agent sends the same document in each of its rounds
def _page_by_page(document: Attachment) -> tuple[str, list[Attachment]]:
    """A PDF's text, and a picture of each page that has none."""
    from microcrew.records import pdf

    name = document.name or "The PDF"
    texts = pdf.page_texts(document.data, name)
    if texts.count("") > MAX_SCANS:
        raise GraphError(f"{name} has {texts.count('')} pages with no text, and the limit is {MAX_SCANS}. Split it.")
    pages, scans = [], []
    for number, text in enumerate(texts, 1):
        if not text:
            scans.append(Attachment(pdf.page_image(document.data, number, name)))
        pages.append(f"\n\nPage {number} of {document}:\n{text or scans[-1]}")
    return "".join(pages), scans
