"""A crew as a Graphviz picture or as text, plain or coloured by how a run went."""

from __future__ import annotations

import base64
import html
import importlib.util
import os
import re
import subprocess
import textwrap
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import graphviz

from microcrew._core.trace import Trace
from microcrew._messages import Outline
from microcrew.errors import ConfigError
from microcrew.views.progress import COLOURS, Address, Progress, critical_path, walk
from microcrew.views.words import batch_progress, dotted, harmless, one_line, totals

INK, MUTED, LINE = "#0f172a", "#526077", "#94a3b8"
KINDS = {  # line and fill colours
    "agent": ("#6366f1", "#eef2ff"),
    "step": ("#64748b", "#f1f5f9"),
    "remote": ("#0891b2", "#ecfeff"),
    "human": ("#db2777", "#fdf2f8"),
    "meta": ("#a855f7", "#faf5ff"),
    "loop": ("#d97706", "#fffcf2"),
    "map": ("#0d9488", "#f4fdfb"),
    "crew": (LINE, "#f8fafc"),
}
OTHER_KIND = ("#78716c", "#fafaf9")
UNNAMED_KINDS = ("agent", "step", "meta", "loop", "map", "crew")  # A node of any other kind says what it is.
LINE_LENGTH, MAX_LINES = 28, 3  # These are for a name or a note.
ACROSS = 6  # A longer chain of nodes runs down the page.
MAX_TOOLS = 12  # So many are listed on one node.
LARGE = 300  # From this weight up, layout is quick rather than pretty.


def draw(graph: Outline, trace: Trace | None = None, path: str | os.PathLike[str] | None = None) -> Picture:
    """The graph, coloured by how a run went if there is a `trace`, and saved if there is a `path`."""
    picture = picture_of(graph, Progress(trace.events) if trace else None)
    if path is not None:
        file = Path(path)
        if (kind := file.suffix[1:].lower()) not in ("svg", "png", "pdf", "dot"):
            raise ConfigError(f"Can't draw {file}. End its name in .svg, .png, .pdf or .dot.")
        file.write_bytes(picture.source.encode() if kind == "dot" else picture.pipe(format=kind))
    return picture


def picture_of(graph: Outline, progress: Progress | None, links: Mapping[Address, str] | None = None) -> Picture:
    length, weight = measure(graph)
    font = {"fontname": "Arial", "fontcolor": INK, "fontsize": "12"}
    picture = Picture(
        graph.name if _is_safe(graph.name) else "crew",
        graph_attr=font | {"rankdir": "LR" if length <= ACROSS else "TB", "compound": "true", "pad": "0.2"},
        node_attr=font | {"shape": "box", "margin": "0.2,0.1", "penwidth": "1.2"},
        edge_attr=font | {"color": LINE, "arrowsize": "0.7", "penwidth": "1.2"},
    )
    if weight > LARGE:
        picture.graph_attr.update(splines="line", nslimit="2", mclimit="0.1", outputorder="edgesfirst")
        # Straight edges between centres would run through the nodes of a wide fan.
        picture.edge_attr.update(zip(("tailport", "headport"), "ew" if length <= ACROSS else "sn", strict=True))
    drawing = _Drawing(graph, progress, links or {})
    drawing.add_members(picture, graph, ())
    if progress and (caption := _caption(progress)):
        picture.graph_attr["label"] = f"< <br/>{_font(_text(caption))}>"
    picture.outline = graph_as_text(graph, progress)
    return picture


def _caption(progress: Progress) -> str:
    if end := progress.end:
        return f"{dotted(end.status, progress.cut_short, totals(end))}\ncritical path in bold"
    return "\n".join(map(batch_progress, list(progress.batches.values())[-3:]))


def graph_as_text(graph: Outline, progress: Progress | None) -> str:
    """A line for each node, with what it waits for."""
    lines = [graph.name]
    for place, node in walk(graph):
        after = ", ".join(name if when is None else f"{name} (when {when})" for name, when in node.after)
        facts = dotted(
            "" if node.kind == "agent" else node.kind,
            node.note,
            f"after {after}" if after else "",
            f"tools: {', '.join(node.tools)}" if node.tools else "",
            progress[place].caption if progress else "",
        )
        lines.append(f"{'  ' * len(place)}{node.name}  {facts}".rstrip())
    return "\n".join(harmless(line).replace("\n", "\\n") for line in lines)


def measure(group: Outline) -> tuple[int, int]:
    """The longest chain of nodes, and a weight that layout time grows with: nodes, plus the ranks that edges span."""
    ends: dict[str, int] = {}
    weight = 0
    for member in group.members:
        length, inner = measure(member) if member.members else (1, 1)
        start = max((ends[name] for name, _ in member.after), default=0)
        ends[member.name] = start + length
        weight += inner + sum(start - ends[name] + 1 for name, _ in member.after)
    return max(ends.values(), default=0), weight


class _Drawing:
    def __init__(self, graph: Outline, progress: Progress | None, links: Mapping[Address, str]) -> None:
        self.progress, self.links, self.nodes = progress, links, dict(walk(graph))
        self.critical = critical_path(graph, progress) if progress and progress.end else {}
        self.ids: dict[Address, str] = {}
        taken: set[str] = set()
        for number, (place, node) in enumerate(self.nodes.items()):
            name = node.name if _is_safe(node.name) and node.name not in taken else f"#{number}"
            self.ids[place] = f"cluster_{name}" if node.members else name
            taken.add(name)

    def add_members(self, graph: graphviz.Digraph, group: Outline, within: Address) -> None:
        members = group.members
        for member in members:
            place = (*within, member.name)
            if member.members:
                with graph.subgraph(name=self.ids[place]) as box:
                    box.attr(**self.look(place), labeljust="l", margin="14")
                    self.add_members(box, member, place)
            else:
                graph.node(self.ids[place], **self.look(place))
        for member in members:
            for name, when in member.after:
                self.add_edge(graph, (*within, name), (*within, member.name), when)
        if group.kind == "loop":
            first, last = self.end(within, 0), self.end(within, -1)
            # Drawn forwards with the arrow reversed, so that it leaves the members in their order.
            back = {"dir": "back", "style": "dashed", "color": KINDS["loop"][0], "weight": "0"}
            graph.edge(self.ids[first], self.ids[last], **back)

    def look(self, place: Address) -> dict[str, str]:
        node = self.nodes[place]
        line, fill = KINDS.get(node.kind, OTHER_KIND)
        rows = _description(node)
        style = "filled" if node.kind == "step" else "rounded,filled"
        if self.progress:
            own = self.progress[place]
            line, fill = COLOURS[own.status]
            if node.members and own.status != "cut short":
                fill = "#fcfdfe"
            if own.status == "skipped":
                style += ",dashed"
            rows += [_font(_text(part), line) for part in textwrap.wrap(own.caption, 44)]
        cell = '<td align="left">' if node.members else "<td>"
        cells = "".join(f"<tr>{cell}{row}</td></tr>" for row in rows)
        label = f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'
        look = {"label": label, "color": line, "fillcolor": fill, "style": style}
        if node.members:
            look["penwidth"] = "1"
        elif place in self.critical:
            look |= {"penwidth": "2.2", "class": "critical"}
        if place in self.links:
            look |= {"href": self.links[place], "tooltip": " "}
        return look

    def add_edge(self, graph: graphviz.Digraph, source: Address, target: Address, when: str | None) -> None:
        look = {}
        if self.nodes[source].members:
            look["ltail"] = self.ids[source]
        if self.nodes[target].members:
            look["lhead"] = self.ids[target]
        if len(look) == 2:
            look["minlen"] = "2"  # or the two borders would leave room only for the arrowhead
        if when is not None:
            look |= {"label": f"<{_font(f' {_wrapped(when)} ')}>", "style": "dashed"}
        if self.critical.get(target) == source[-1]:
            look |= {"color": "#334155", "penwidth": "2", "class": "critical"}
        graph.edge(self.ids[self.end(source, -1)], self.ids[self.end(target, 0)], **look)

    def end(self, place: Address, which: int) -> Address:
        """The first or last node inside a box. Graphviz joins only nodes, and cuts the edge at the border."""
        while members := self.nodes[place].members:
            place = (*place, members[which].name)
        return place


def _description(node: Outline) -> list[str]:
    """The rows of a node's label: its name, what it is, and its tools."""
    rows = [f"<b>{_wrapped(node.name)}</b>"]
    note = node.note if node.kind in UNNAMED_KINDS else dotted(node.kind, node.note)
    if note:
        rows.append(_font(_wrapped(note, 40)))
    tools = node.tools
    if len(tools) > MAX_TOOLS:
        tools = (*tools[:10], f"and {len(tools) - 10} more")
    return rows + [_font(_text(one_line(tool, LINE_LENGTH)), face="Courier") for tool in tools]


def _is_safe(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w .-]{0,199}", name))


def _text(text: str) -> str:
    """Text inside a Graphviz label, where a backslash starts an escape even between HTML tags."""
    return html.escape(harmless(text), quote=False).replace("\\", "\\\\").replace("\n", "<br/>")


def _wrapped(text: str, width: int = LINE_LENGTH) -> str:
    lines = textwrap.wrap(one_line(text), width, max_lines=MAX_LINES, placeholder="…") or [" "]
    return _text("\n".join(lines))


def _font(markup: str, colour: str = MUTED, face: str = "Arial") -> str:
    return f'<font face="{face}" point-size="10" color="{colour}">{markup}</font>'


HINT = 'For a picture, install Graphviz or run: pip install "microcrew[plot]"'
_one_layout_at_a_time = threading.Lock()  # the Graphviz library keeps global state


class Picture(graphviz.Digraph):  # type: ignore[misc]
    """It is drawn by `dot`, or by pygraphviz where that is missing or fails. `outline` is the same graph as text."""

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
