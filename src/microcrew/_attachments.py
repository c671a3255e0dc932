"""`Attachment`: a picture or a PDF, as a value that a crew can pass on and a model can see."""

from __future__ import annotations

import base64
import copy
import hashlib
import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from microcrew.errors import ConfigError, GraphError, require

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


# Finding out that a picture or a PDF is damaged, locked or too large, before a model is paid to say so.

MAX_PIXELS = 64_000_000  # 8,000 by 8,000; a few kilobytes can hold a picture that fills a machine's memory

# What a whole file has near its end. Other data may follow it, as the film does in a phone's moving photo.
_END_MARKS = {"png": b"IEND", "jpeg": b"\xff\xd9", "pdf": b"%%EOF"}


def check_readable(data: bytes, media_type: str, name: str) -> None:
    """Raises a `GraphError` that names the cause. Without the extra `documents`, it sees only a missing end."""
    kind = media_type.partition("/")[2]
    if _END_MARKS.get(kind, b"") not in data:
        raise GraphError(f"{name} is damaged: its end is missing. Save or download it again.")
    with suppress(ConfigError):
        if kind == "pdf":
            with opened_pdf(data, name):
                return
        check_picture(data, name)


def check_picture(data: bytes, name: str) -> None:
    pillow = require("PIL.Image", "documents")
    try:
        with pillow.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"]) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            if picture.format == "PNG":
                picture.verify()  # by its checksums, which is quicker than decoding it
            else:
                picture.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
                picture.load()
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise GraphError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Shrink it.") from None
    except Exception:  # a damaged file can fail anywhere in the library
        raise GraphError(f"{name} is damaged, and can't be read as a picture. Save or download it again.") from None


# PDFium is not thread-safe, even on different files. So all that it opens is also closed under this lock.
_pdfium_lock = threading.Lock()


@contextmanager
def opened_pdf(data: bytes, name: str) -> Iterator[Any]:
    """A damaged or locked PDF is a `GraphError` that gives its `name`."""
    pdfium = require("pypdfium2", "documents")
    with _pdfium_lock:
        try:
            with closing(pdfium.PdfDocument(data)) as document:
                document.init_forms()
                yield document
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise GraphError(f"{name} is locked with a password. Save a copy without one.") from None
            raise GraphError(f"{name} is damaged, and can't be read as a PDF. Save or download it again.") from None


# Services take a picture of this size, even as base64 and among many others.
MAX_SENT_BYTES, MAX_SENT_SIDE = 3_000_000, 2000
EXIF_ORIENTATION = 0x0112


def fit_to_send(picture: Attachment) -> Attachment:
    """A picture upright and small enough for any service. It keeps its digest, by which prompts and calls know it."""
    try:
        check_picture(picture.data, picture.name or UNNAMED)  # one that came as JSON has not been checked
        image = require("PIL.Image", "documents").open(io.BytesIO(picture.data))
    except ConfigError:
        return picture
    side, kind, fitted = MAX_SENT_SIDE, "JPEG" if picture.media_type == "image/jpeg" else "PNG", copy.copy(picture)
    must_change = image.getexif().get(EXIF_ORIENTATION, 1) != 1 or max(image.size) > side
    while must_change or len(fitted.data) > MAX_SENT_BYTES:
        image = require("PIL.ImageOps", "documents").exif_transpose(image)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail((side, side))
        image.save(saved := io.BytesIO(), kind, quality=90)
        fitted.data, fitted.media_type = saved.getvalue(), f"image/{kind.lower()}"
        side, must_change = max(image.size) * 3 // 4, False
    return fitted
