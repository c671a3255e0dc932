"""Edges between nodes, and which group each edge belongs to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self, TypeAlias, TypeVar

from microcrew.records.errors import GraphError

T = TypeVar("T")
# `node.py` builds on this file, so its two classes have no types here.
AnyNode: TypeAlias = Any
AnyGroup: TypeAlias = Any

# The `with` blocks that are open in this thread or task, outermost first.
open_groups: ContextVar[tuple[AnyGroup, ...]] = ContextVar("open_groups", default=())


@dataclass
class Edges:
    """One node's edges within one group. Dicts keep the order in which they were declared."""

    sources: dict[AnyNode, tuple[When, ...]] = field(default_factory=dict)  # no conditions: the edge always holds
    targets: dict[AnyNode, None] = field(default_factory=dict)
    loose_ends: tuple[When, ...] = ()  # conditions that were given this node and not yet their other end


class Wireable:
    """`>>` and `<<`, with lists on either side. They return the right-hand side, so that they chain."""

    def __rshift__(self, other: T) -> T:
        wire(self, other)
        return other

    def __lshift__(self, other: T) -> T:
        wire(other, self, backwards=True)
        return other

    def __rrshift__(self, other: object) -> Self:
        wire(other, self)
        return self

    def __rlshift__(self, other: object) -> Self:
        wire(self, other, backwards=True)
        return self


class When(Wireable):
    """A condition on an edge: `a >> When("yes") >> b`. Takes a value to equal, or a pure function of the output."""

    def __init__(self, value_or_predicate: Any, label: str | None = None) -> None:
        self.test = refuse_async(value_or_predicate, "When")
        self.label = label or label_of(value_or_predicate)
        self._first: list[AnyNode] = []  # the end that the current chain has given it so far

    def __repr__(self) -> str:
        return f"When({self.label!r})"

    def holds(self, output: Any) -> bool:
        return bool(self.test(output) if callable(self.test) else output == self.test)

    def _begin(self, nodes: list[AnyNode]) -> None:
        self._first = nodes
        for node in nodes:
            group = node._made_in or _innermost() or node._group
            join(node, group)
            edges_of(node, group).loose_ends += (self,)

    def _end(self, missing: str) -> list[AnyNode]:
        if not self._first:
            raise GraphError(f"{self!r} has no {missing}. Write it between two nodes: a >> {self!r} >> b.")
        for node in self._first:
            own = edges_of(node, node._group)
            own.loose_ends = tuple(when for when in own.loose_ends if when is not self)
        return self._first


def refuse_async(test: T, where: str) -> T:
    """An async function's coroutine would always count as true."""
    if inspect.iscoroutinefunction(getattr(test, "fn", test)):
        raise GraphError(f"{where} takes a plain function, not an async one. Do the waiting in a step before it.")
    return test


def label_of(test: Any) -> str:
    """How a value or a predicate reads in a picture."""
    if callable(test):
        return getattr(test, "__name__", "<lambda>").replace("<lambda>", "condition")
    return str(test.value if isinstance(test, Enum) else test)


def wire(sources: object, targets: object, backwards: bool = False) -> None:
    """One operator's edges. In a chain, a `When` is met twice: first with one end, then with the other."""
    left, right = (targets, sources) if backwards else (sources, targets)
    if isinstance(right, When):
        right._begin(_nodes(left))
        return
    seconds = _nodes(right)
    when = left if isinstance(left, When) else None
    firsts = when._end("target" if backwards else "source") if when else _nodes(left)
    for first in firsts:
        for second in seconds:
            source, target = (second, first) if backwards else (first, second)
            connect(source, target, when)


def _nodes(side: Any) -> list[AnyNode]:
    nodes = list(side) if isinstance(side, list | tuple) else [side]
    if not nodes:
        raise GraphError("An empty list can't be wired: it would cut the chain in two. Put a node in it, or drop it.")
    for node in nodes:
        if isinstance(node, When):
            raise GraphError(f"{node!r} must stand alone between two nodes: a >> {node!r} >> b.")
        if not isinstance(node, Wireable):
            hint = "Make it a node with @step." if callable(node) else "Wire agents, steps, loops, maps and crews."
            raise GraphError(f"{getattr(node, '__name__', node)!r} is not a node. {hint}")
    return nodes


def connect(source: AnyNode, target: AnyNode, when: When | None = None) -> None:
    group = _home(source, target)
    join(source, group)
    join(target, group)
    sources = edges_of(target, group).sources
    if when is None or sources.get(source) == ():
        sources[source] = ()
    elif when not in sources.get(source, ()):
        sources[source] = (*sources.get(source, ()), when)
    edges_of(source, group).targets[target] = None


def _innermost() -> AnyGroup:
    groups = open_groups.get()
    return groups[-1] if groups else None


def _home(source: AnyNode, target: AnyNode) -> AnyGroup:
    """The group that an edge between two nodes belongs to, or None."""
    if source._made_in and source._made_in is target._made_in:
        return source._made_in
    named = _innermost() or source._made_in or target._made_in
    group = named or source._group or target._group
    for node in (source, target):
        other = node._made_in if named else node._group
        if group and other and node not in group._members:
            raise GraphError(
                f"{source.name!r} >> {target.name!r} crosses a border: {node.name!r} is in the {other.kind} "
                f"{other.name!r}, not directly in the {group.kind} {group.name!r}. Edges stay within one group: "
                "wire the loop, map or crew itself, in the block around it."
            )
    return group


def edges_of(node: AnyNode, group: AnyGroup) -> Edges:
    edges: Edges = group._members[node] if group else node._edges
    return edges


def join(node: AnyNode, group: AnyGroup) -> None:
    """Make a node a member of a group, with whatever it was wired to outside any group."""
    if group is None:
        return
    arriving = [node]
    while arriving:
        node = arriving.pop()
        if node is group:
            raise GraphError(f"The {group.kind} {group.name!r} can't be wired inside itself. Wire it after its block.")
        node._group = group
        if node not in group._members:
            own = node._edges
            group._members[node] = Edges(dict(own.sources), dict(own.targets), own.loose_ends)
            arriving += reversed([*own.sources, *own.targets])


def _neighbours(node: AnyNode, incoming: bool) -> list[AnyNode]:
    own = edges_of(node, node._group)
    return list(own.sources if incoming else own.targets)


def rewire(node: AnyNode, nodes: Iterable[AnyNode], incoming: bool) -> None:
    """Make `nodes` a node's dependencies, or its dependents. The edges that stay keep their conditions."""
    wanted = list(nodes)
    before = _neighbours(node, incoming)

    def edge(other: AnyNode) -> tuple[AnyNode, AnyNode]:
        return (other, node) if incoming else (node, other)

    for other in _nodes(wanted) if wanted else ():
        if other not in before:
            connect(*edge(other))
    for other in before:
        if other not in wanted:
            source, target = edge(other)
            del edges_of(target, node._group).sources[source]
            del edges_of(source, node._group).targets[target]
    if incoming:
        own = edges_of(node, node._group)
        own.sources = {other: own.sources[other] for other in wanted}


class Neighbours(list[AnyNode]):
    """A node's dependencies or dependents. Changing the list rewires the node, so the two never disagree."""

    def __init__(self, node: AnyNode, incoming: bool) -> None:
        super().__init__(_neighbours(node, incoming))
        self._node, self._incoming = node, incoming


def _rewiring(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Neighbours, *args: Any, **kwargs: Any) -> Any:
        list.__init__(self, _neighbours(self._node, self._incoming))  # there may be new edges since it was made
        value = change(self, *args, **kwargs)
        rewire(self._node, self, self._incoming)
        return value

    return method


_CHANGES = ("append", "extend", "insert", "remove", "pop", "clear", "reverse", "sort")
for _name in (*_CHANGES, "__iadd__", "__setitem__", "__delitem__"):
    setattr(Neighbours, _name, _rewiring(getattr(list, _name)))
