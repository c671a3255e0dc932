"""A `graphviz.Digraph` that draws through pygraphviz where there is no `dot`, and as text where there is neither."""

from __future__ import annotations

import importlib.util
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import graphviz

from microcrew.records.errors import require

HINT = 'For a picture, install Graphviz or run: pip install "microcrew[plot]"'
_one_layout_at_a_time = threading.Lock()  # the Graphviz library keeps global state


def can_draw() -> bool:
    return bool(shutil.which("dot") or importlib.util.find_spec("pygraphviz"))


class Picture(graphviz.Digraph):  # type: ignore[misc]
    """`outline` is the same graph as text."""

    outline = ""

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> Any:
        if not can_draw():
            return {"text/plain": f"{self.outline}\n\n{HINT}"}
        return {"text/plain": self.outline} | super()._repr_mimebundle_(*args, **options)

    # graphviz runs `dot` through these three, for `pipe`, `render` and `view`.

    @property
    def _pipe_lines(self) -> Callable[..., Any]:
        return super()._pipe_lines if shutil.which("dot") else _embedded

    def _pipe_lines_string(self, *args: Any, encoding: str, **options: Any) -> Any:
        return self._pipe_lines(*args, input_encoding=encoding, **options).decode(encoding)

    @property
    def _render(self) -> Callable[..., Any]:
        return super()._render if shutil.which("dot") else self._render_embedded

    def _render_embedded(self, engine: str, format: str, source: str, outfile: Any = None, **_: Any) -> str:
        target = Path(outfile or f"{source}.{format}")
        target.write_bytes(_embedded(engine, format, self))
        return os.fspath(target)


def _embedded(engine: str, format: str, lines: Iterable[str], **_: Any) -> bytes:
    pygraphviz = require("pygraphviz", "plot")
    with _one_layout_at_a_time:
        return bytes(pygraphviz.AGraph(string="".join(lines)).draw(format=format, prog=engine))
