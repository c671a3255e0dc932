"""Typed outputs: asking for one, and reading a reply as one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from microcrew.records.codec import problems
from microcrew.records.errors import GraphError
from microcrew.tools.schema import json_schema


class Typed:
    """An agent's `output=`."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = json_schema(self.adapter)
        except PydanticUserError as error:
            raise GraphError(
                f"output={kind!r} has no JSON Schema. Use a pydantic model, a Literal, or a type such as list[str]."
            ) from error
        self.words = [word for word in self.schema.get("enum", [self.schema.get("const")]) if isinstance(word, str)]
        self.form = (
            f"Answer with exactly one of: {', '.join(self.words)}"
            if self.words
            else f"Answer with only JSON that fits this schema: {json.dumps(self.schema, ensure_ascii=False)}"
        )

    def read(self, text: str) -> Any:
        """The value in a reply, or a `ValueError` that tells the model what is wrong."""
        errors = []
        for candidate in self._candidates(text):
            try:
                return self.adapter.validate_json(candidate)
            except ValidationError as error:
                errors.append(error)
        telling = next((error for error in errors if error.errors()[0]["type"] != "json_invalid"), errors[-1])
        raise ValueError(f"Your answer is invalid. {problems(telling)}. {self.form}")

    def _candidates(self, text: str) -> Iterator[str]:
        """The JSON that a reply may have meant, most likely first."""
        yield text
        text = (re.findall(r"(?:^|\s)```(?:\w*\n|json)?\s*(.*?)\s*```(?:\s|$)", text, re.DOTALL) or [text])[-1]
        yield text
        if start := re.search(r"[{\[]", text):
            with suppress(ValueError, RecursionError):
                end = json.JSONDecoder().raw_decode(text, start.start())[1]
                if not re.search(r"[{\[]", text[end:]):  # with two values in it, picking one would be a guess
                    yield text[start.start() : end]
        if self.schema.get("type") not in ("object", "array"):
            bare = text.strip(" .!*`'\"\n").lower()
            yield json.dumps(text)
            yield from (json.dumps(word) for word in self.words if word.lower() == bare)
