"""Reading a YAML file safely, and remembering the line of each value."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from microcrew._values import valid_unicode
from microcrew.spec.shape import Place, SpecError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES, MAX_CHARACTERS = 100_000, 10_000_000  # with every alias written out
_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE | re.ASCII)


class Document:
    """`data` holds only dicts, lists, text and None.

    YAML's own guesses at types are left out, since they turn `no` into False and `1.10` into 1.1. The spec knows
    which type each value should have. The exception is a model's `extra`, whose bare values are read as in JSON.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lines = path, dict[Place, int]()
        self._values = self._characters = 0
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SpecError(f"Can't read {path}: {error.strerror}.") from None
        if len(content) > MAX_BYTES:
            raise SpecError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Pass long texts as inputs.")
        try:
            root = yaml.compose(content, yaml.BaseLoader)
        except (ValueError, OverflowError):
            raise SpecError(f"{path} has a \\U escape that is no character. Put that text in single quotes.") from None
        except RecursionError:
            raise SpecError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
        except yaml.reader.ReaderError as error:
            raise SpecError(f"{path}: {error.reason} at position {error.position}. Save it as UTF-8 text.") from None
        except yaml.MarkedYAMLError as error:
            marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
            context = f" ({error.context}, from line {marks[0]})" if error.context else ""
            raise SpecError(
                f"{path}:{marks[-1]}: This is not valid YAML: {error.problem}{context}. "
                "Use plain spaces, not tabs or no-break ones, and quote text that starts with { or holds `: `."
            ) from None
        if root is None:
            raise SpecError(f"{path} is empty. A crew needs a list of `agents`.")
        self.data = self._plain(root, ())

    def line(self, place: Place) -> int:
        """The line of a value or, if it is not in the file, of the nearest one around it."""
        found: Place = ()
        for part in place:
            if (*found, part) in self._lines:
                found = (*found, part)
        return self._lines.get(found, 1)

    def _plain(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        self._values += 1
        self._characters += len(node.value)
        if depth > MAX_DEPTH:
            raise self._error(node, f"This is nested deeper than the limit of {MAX_DEPTH} levels, or holds itself.")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters"
            raise self._error(node, f"With its aliases written out, the file is over the limit of {limits}.")
        if not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
            raise self._error(node, f"The tag {node.tag} is not allowed. Remove it, or quote text that starts with !.")
        if isinstance(node, yaml.ScalarNode):
            if node.style is None and "llm" in place and "extra" in place and _JSON_LITERAL.fullmatch(node.value):
                return json.loads(node.value.lower())
            is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
            return None if is_null else valid_unicode(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        return self._mapping(node, place, depth + 1)

    def _mapping(self, node: yaml.Node, place: Place, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "A key must be text. Quote text that starts with { or [.")
            if key.value in own:
                first = self._lines[*place, key.value]
                raise self._error(key, f"{key.value!r} is given twice, first on line {first}. Is a `- ` missing?")
            self._lines[*place, key.value] = key.start_mark.line + 1
            own[key.value] = self._plain(value, (*place, key.value), depth)
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._error(node, "`<<` takes the alias of a mapping, such as *defaults.")
            own = defaults | own
        return own

    def _error(self, node: yaml.Node, message: str) -> SpecError:
        return SpecError(f"{self._path}:{node.start_mark.line + 1}: {message}")
