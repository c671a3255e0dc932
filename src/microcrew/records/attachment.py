"""`Attachment`: a picture or a PDF, as a value that a crew can pass on and a model can see."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from pathlib import Path
from typing import Any

from microcrew.records.errors import GraphError

MAX_BYTES = 20 * 2**20
PDF = "application/pdf"
JSON_KEY = "$attachment"
UNNAMED = "The attachment"

# How each kind of file begins.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb".{0,1024}?%PDF-",
}


class Attachment:
    """A PNG, JPEG, GIF or WebP picture, or a PDF, from a path or from bytes.

    The file is read at once. From then on the attachment is known by its content, and `name` is only for people.
    """

    def __init__(self, source: str | os.PathLike[str] | bytes, media_type: str | None = None) -> None:
        from microcrew.records.damage import check_readable

        if isinstance(source, bytes | bytearray | memoryview):
            self._hold(bytes(source), "")
        elif isinstance(source, str | os.PathLike):
            self._hold(_read(source), Path(source).name)
        else:
            raise GraphError(f"Attachment takes a file's path or its bytes, not {type(source).__name__}.")
        called = self.name or UNNAMED
        if media_type and media_type.lower().replace("/jpg", "/jpeg") != self.media_type:
            raise GraphError(f"{called} holds {self.media_type}, not {media_type}. Leave media_type out.")
        check_readable(self.data, self.media_type, called)

    def _hold(self, data: bytes, name: str) -> None:
        called = name or UNNAMED
        if len(data) > MAX_BYTES:
            raise GraphError(f"{called} is larger than {MAX_BYTES // 2**20} MiB, the limit. Shrink it or split it.")
        self.name, self.data = name, data
        self.media_type = _media_type(data, called)
        self.digest = hashlib.blake2b(data, digest_size=16).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attachment) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, _: object) -> Attachment:
        return self

    def __repr__(self) -> str:
        return f"Attachment({self.name or self.media_type!r}, {len(self.data):,} bytes)"

    def __str__(self) -> str:
        """What stands in its place in a prompt. It has no file name, so a renamed file is the same call."""
        return f"[{'PDF' if self.is_pdf else 'picture'} {self.digest[:8]}]"

    @property
    def is_pdf(self) -> bool:
        return self.media_type == PDF

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"

    @classmethod
    def from_data_url(cls, url: str, name: str = "") -> Attachment:
        attachment = cls(_decode(url))
        attachment.name = name
        return attachment

    def as_json(self) -> dict[str, str]:
        """Its form in a store and in an event."""
        return {JSON_KEY: self.data_url, "name": self.name}

    @classmethod
    def from_json(cls, value: Any) -> Attachment:
        """It was checked for damage when it was made, and what is stored must open whatever is installed now."""
        if isinstance(value, Attachment):
            return value
        if not (isinstance(value, dict) and isinstance(value.get(JSON_KEY), str)):
            raise ValueError("it is not an Attachment")
        attachment = cls.__new__(cls)
        attachment._hold(_decode(value[JSON_KEY]), str(value.get("name", "")))
        return attachment

    @classmethod
    def if_any(cls, data: dict[str, Any]) -> Any:
        """The attachment that a JSON object stands for, or else that object."""
        if str(data.get(JSON_KEY)).startswith("data:") and data.keys() <= {JSON_KEY, "name"}:
            return cls.from_json(data)
        return data

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        from pydantic_core import core_schema

        def dump(attachment: Attachment, info: Any) -> Any:
            """A caller that wants another form than `as_json` gives its own function in the context."""
            other_form = info.context.get(cls) if isinstance(info.context, dict) else None
            return (other_form or cls.as_json)(attachment)

        as_json = core_schema.plain_serializer_function_ser_schema(dump, info_arg=True, when_used="json")
        return core_schema.no_info_plain_validator_function(cls.from_json, serialization=as_json)


def _read(source: str | os.PathLike[str]) -> bytes:
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise GraphError("Attachment takes a file's path or its bytes, not a URL. Get the bytes, and pass those.")
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise GraphError(f"Can't attach {str(source)[:300]}: {cause}. Check the path.") from None


def _decode(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise GraphError("An attachment's data URL begins like `data:image/png;base64,`. Encode the file so.")
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise GraphError(f"An attachment's data URL is not valid base64 ({error}). Encode it again.") from None


def _media_type(data: bytes, called: str) -> str:
    if not data:
        raise GraphError(f"{called} is empty. Save or download it again.")
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return media_type
    raise GraphError(
        f"{called} is no PNG, JPEG, GIF or WebP picture, and no PDF. Convert it to one, or pass its text as a string."
    )
