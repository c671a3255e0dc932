"""What went wrong with a request, judged by what the service said."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal

from microcrew.records.codec import clip

Kind = Literal["transient", "timeout", "fatal"]


class Failure(Exception):
    """One failed request. Its kind decides what the client does next."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def body_of(status: int, headers: Mapping[str, str], text: str) -> Any:
    """The JSON of a good reply, or a `Failure`."""
    if status != 200:
        raise Failure(
            "transient" if status >= 500 or status == 429 else "fatal", f"answered {status}: {clip(text, 300)}"
        )
    return json.loads(text)
