"""A crew as a Graphviz picture or as text, plain or coloured by how a run went."""

from __future__ import annotations

import html
import re
import textwrap
from collections.abc import Mapping

import graphviz

from microcrew.records.sketch import Sketch
from microcrew.runtime.trace import Trace
from microcrew.views.picture import Picture
from microcrew.views.progress import COLOURS, Address, Progress, critical_path, walk
from microcrew.views.words import dotted, harmless, one_line, totals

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
UNNAMED_KINDS = ("agent", "step", "meta", "loop", "map", "crew")  # any other says what it is
LINE_LENGTH, MAX_LINES = 28, 3  # of a name or a note
ACROSS = 6  # a longer chain of nodes runs down the page
MAX_TOOLS = 12  # listed on one node
LARGE = 300  # the weight from which layout is quick rather than pretty


def draw(sketch: Sketch, trace: Trace | None = None) -> Picture:
    """With a trace, each node shows its status, time and cost, and the critical path is bold."""
    return picture_of(sketch, Progress(trace.events) if trace else None, {})


def picture_of(sketch: Sketch, progress: Progress | None, links: Mapping[Address, str]) -> Picture:
    length, weight = measure(sketch)
    font = {"fontname": "Arial", "fontcolor": INK, "fontsize": "12"}
    picture = Picture(
        sketch.name if _is_safe(sketch.name) else "crew",
        graph_attr=font | {"rankdir": "LR" if length <= ACROSS else "TB", "compound": "true", "pad": "0.2"},
        node_attr=font | {"shape": "box", "margin": "0.2,0.1", "penwidth": "1.2"},
        edge_attr=font | {"color": LINE, "arrowsize": "0.7", "penwidth": "1.2"},
    )
    if weight > LARGE:
        picture.graph_attr.update(splines="line", nslimit="2", mclimit="0.1", outputorder="edgesfirst")
        # Straight edges between centres would run through the nodes of a wide fan.
        picture.edge_attr.update(zip(("tailport", "headport"), "ew" if length <= ACROSS else "sn", strict=True))
    drawing = _Drawing(sketch, progress, links)
    drawing.add_members(picture, sketch, ())
    if progress and progress.end and drawing.critical:
        caption = _font(_text(f"{dotted(progress.end.status, totals(progress.end))}\ncritical path in bold"))
        picture.graph_attr["label"] = f"< <br/>{caption}>"
    picture.outline = outline(sketch, progress)
    return picture


def outline(sketch: Sketch, progress: Progress | None) -> str:
    """The graph as text: a line for each node, with what it waits for."""
    lines = [sketch.name]
    for place, node in walk(sketch):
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


def measure(group: Sketch) -> tuple[int, int]:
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
    def __init__(self, sketch: Sketch, progress: Progress | None, links: Mapping[Address, str]) -> None:
        self.progress, self.links, self.nodes = progress, links, dict(walk(sketch))
        self.critical = critical_path(sketch, progress) if progress and progress.end else {}
        self.ids: dict[Address, str] = {}
        taken: set[str] = set()
        for number, (place, node) in enumerate(self.nodes.items()):
            name = node.name if _is_safe(node.name) and node.name not in taken else f"#{number}"
            self.ids[place] = f"cluster_{name}" if node.members else name
            taken.add(name)

    def add_members(self, graph: graphviz.Digraph, group: Sketch, within: Address) -> None:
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
            first, last = self.end((*within, members[0].name), 0), self.end((*within, members[-1].name), -1)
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
            if node.members:
                fill = "#fcfdfe"
            if own.status == "skipped":
                style += ",dashed"
            rows.append(_font(_text(own.caption), line))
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


def _description(node: Sketch) -> list[str]:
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
