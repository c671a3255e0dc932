"""A `graphviz.Digraph` that draws by `dot`, by pygraphviz where that is missing or fails, or else as text."""

from __future__ import annotations

import base64
import importlib.util
import os
import re
import subprocess
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import graphviz

from microcrew.records.errors import ConfigError

HINT = 'For a picture, install Graphviz or run: pip install "microcrew[plot]"'
_one_layout_at_a_time = threading.Lock()  # the Graphviz library keeps global state


class Picture(graphviz.Digraph):  # type: ignore[misc]
    """`outline` is the same graph as text."""

    outline = ""

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> Any:
        try:
            shown = super()._repr_mimebundle_(*args, **options)
        except ConfigError as error:
            return {"text/plain": f"{self.outline}\n\n{error}"}
        if svg := shown.get("image/svg+xml"):
            shown["text/html"] = _fitted(svg)
        return {"text/plain": self.outline} | shown

    # graphviz runs `dot` through these three, for `pipe`, `render` and `view`.

    def _pipe_lines(self, engine: str, format: str, lines: Iterable[str], **options: Any) -> bytes:
        source = list(lines)
        try:
            drawn: bytes = graphviz.pipe_lines(engine, format, iter(source), **options | {"quiet": True})
        except graphviz.ExecutableNotFound:
            return _by_pygraphviz(engine, format, source, HINT)
        except (subprocess.CalledProcessError, OSError) as error:
            return _by_pygraphviz(engine, format, source, f"Graphviz's dot failed: {error}. {HINT}")
        return drawn or _by_pygraphviz(engine, format, source, f"Graphviz's dot drew nothing. {HINT}")

    def _pipe_lines_string(self, *args: Any, encoding: str, **options: Any) -> str:
        return self._pipe_lines(*args, input_encoding=encoding, **options).decode(encoding)

    def _render(self, engine: str, format: str, source: str, outfile: Any = None, **options: Any) -> str:
        try:
            return str(graphviz.render(engine, format, source, outfile=outfile, **options))
        except (graphviz.ExecutableNotFound, subprocess.CalledProcessError, OSError):
            target = Path(outfile or f"{source}.{format}")
            target.write_bytes(self.pipe(format=format, engine=engine))
            return os.fspath(target)


def _fitted(svg: str) -> str:
    """Jupyter cuts an SVG off at the cell's edge. This shrinks to fit, but to no less than half its size."""
    width = re.search(r'width="(\d+)pt"', svg)
    least = int(width[1]) // 2 if width else 0
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return (
        f'<div style="overflow:auto"><img alt="The graph" src="{source}" style="max-width:max(100%,{least}pt)"></div>'
    )


def _by_pygraphviz(engine: str, format: str, source: list[str], otherwise: str) -> bytes:
    if not importlib.util.find_spec("pygraphviz"):
        raise ConfigError(otherwise)
    import pygraphviz

    with _one_layout_at_a_time:
        return bytes(pygraphviz.AGraph(string="".join(source)).draw(format=format, prog=engine))
