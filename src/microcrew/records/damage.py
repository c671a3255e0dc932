"""Finding out that a picture or a PDF is damaged, locked or too large, before a model is paid to say so."""

from __future__ import annotations

import io
from contextlib import suppress

from microcrew.records import pdf
from microcrew.records.errors import ConfigError, GraphError, require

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
            pdf.page_count(data, name)
        else:
            _check_picture(data, kind, name)


def _check_picture(data: bytes, kind: str, name: str) -> None:
    pillow = require("PIL.Image", "documents")
    try:
        with pillow.open(io.BytesIO(data), formats=[kind.upper()]) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            if kind == "png":
                picture.verify()  # by its checksums, which is quicker than decoding it
            else:
                picture.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
                picture.load()
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise GraphError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Shrink it.") from None
    except Exception:  # a damaged file can fail anywhere in the library
        raise GraphError(f"{name} is damaged, and can't be read as a picture. Save or download it again.") from None
