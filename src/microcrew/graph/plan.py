"""Checking a graph, and fixing its order for one run. Linear in nodes and edges; only nesting recurses."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from microcrew.graph.edges import When
from microcrew.graph.node import LATER, Group, Node, NodeTool
from microcrew.records.calls import Path, address
from microcrew.records.errors import ConfigError, GraphError
from microcrew.records.sketch import Sketch


@dataclass(eq=False, slots=True)
class Plan:
    """A node in its place."""

    node: Node
    name: str
    llm: Any  # its own, or the nearest one around it
    deps: Mapping[str, Any] = field(repr=False)
    members: dict[str, Plan] = field(default_factory=dict)  # each after its dependencies
    after: list[tuple[Plan, tuple[When, ...]]] = field(default_factory=list)
    targets: list[Plan] = field(default_factory=list)
    ahead: int = 0  # the longest path that follows it in its group
    length: int = 1  # the longest path through it

    def of(self, node: Node) -> Plan:
        """The plan of a node that this one runs without being wired to it, such as a tool."""
        return make_plan(node, self.llm if node.llm is None else node.llm, self.deps)

    def walk(self) -> Iterator[Plan]:
        yield self
        for member in self.members.values():
            yield from member.walk()

    def with_tools(self) -> list[Plan]:
        """The plans of all that may run: this node, those inside it, and those that serve any of them as tools."""
        plans = list(self.walk())
        seen: set[Node] = set()
        for plan in plans:
            for helper in _helpers(plan.node):
                if helper not in seen:
                    seen.add(helper)
                    plans += plan.of(helper).walk()
        return plans

    def find(self, path: Path) -> Plan:
        """The plan of the node that makes the calls at a path, be it a member or a tool."""
        plan = self
        for name in address(path):
            if name in plan.members:
                plan = plan.members[name]
            else:
                helpers = {helper.name: helper for helper in _helpers(plan.node)}
                plan = plan.of(helpers[name])
        return plan

    def sketch(self) -> Sketch:
        after = tuple((source.name, _label(whens)) for source, whens in self.after)
        members = tuple(member.sketch() for member in self.members.values())
        return Sketch(self.name, self.node.kind, after, tuple(self.node.toolset()), self.node.picture_note(), members)


def _label(whens: tuple[When, ...]) -> str | None:
    return " or ".join(when.label for when in whens) if whens else None


def make_plan(root: Node, llm: Any = None, deps: Mapping[str, Any] | None = None) -> Plan:
    """The plan of a node and all inside it, or a `GraphError` if the wiring is wrong.

    `llm` takes the place of the node's own, and `deps` add to its own.
    """
    return _plan(root, root.llm if llm is None else llm, _checked(deps), _serving_as_tools(root), (), {})


def plan_alone(node: Node, llm: Any = None, deps: Mapping[str, Any] | None = None) -> Plan:
    """The plan of a run that holds one node, whatever that is wired to."""
    plan = make_plan(node, llm, deps)
    return Plan(node, node.name, plan.llm, plan.deps, {node.name: plan})


def _checked(deps: Any) -> Mapping[str, Any]:
    if not isinstance(deps, Mapping | None):
        raise ConfigError(f'deps= takes a dict, such as {{"db": connection}}, not a {type(deps).__name__}.')
    return deps or {}


def check_inputs(root: Plan, inputs: Mapping[str, Any]) -> list[Plan]:
    """Check every node against the run's inputs, tools included. Returns the plans of all that may run."""
    checked: list[Plan] = []
    helpers: set[Node] = set()
    todo = [(member, inputs, len(member.after)) for member in reversed(root.members.values())]
    while todo:
        plan, given, incoming = todo.pop()
        checked.append(plan)
        plan.node.validate_inputs(given, incoming, plan.deps)
        if isinstance(plan.node, Group):
            inside, first = plan.node.inputs_inside(given, incoming)
            todo += [(member, inside, len(member.after) or first) for member in reversed(plan.members.values())]
        for helper in _helpers(plan.node):
            if helper not in helpers:
                helpers.add(helper)
                todo.append((plan.of(helper), {**given, "message": LATER}, 1))
    return checked


def _helpers(node: Node) -> list[Node]:
    """The nodes that a node has as tools."""
    return [tool.node for tool in node.toolset().values() if isinstance(tool, NodeTool)]


def _serving_as_tools(root: Node) -> set[Node]:
    tools: set[Node] = set()
    seen, todo = {root}, [root]
    while todo:
        node = todo.pop()
        helpers = _helpers(node)
        tools.update(helper for helper in helpers if helper is not node)
        members = node.agents if isinstance(node, Group) else []
        for other in helpers + members:
            if other not in seen:
                seen.add(other)
                todo.append(other)
    return tools


def _plan(
    node: Node,
    llm: Any,
    deps: Mapping[str, Any],
    tools: Collection[Node],
    around: tuple[Group, ...],
    names: dict[str, Node],
) -> Plan:
    plan = Plan(node, node.name, llm, deps if node.deps is None else {**_checked(node.deps), **deps})
    if not (isinstance(plan.name, str) and plan.name):
        raise GraphError(f"A node's name must be some text, not {plan.name!r}.")
    if around:
        plan.name = _claim(node, names)
    if not isinstance(node, Group):
        return plan
    if node in around:
        raise GraphError(f"The {node.kind} {plan.name!r} is inside itself. To repeat work, use a Loop.")
    names = {} if node.kind == "crew" else names
    plans = {
        member: _plan(member, llm if member.llm is None else member.llm, plan.deps, tools, (*around, node), names)
        for member in _in_order(node, tools)
    }
    for member, own in plans.items():
        own.after = [(plans[source], whens) for source, whens in node._members[member].sources.items()]
        own.targets = [plans[target] for target in node._members[member].targets]
    for own in reversed(plans.values()):
        own.ahead = max([target.length + target.ahead for target in own.targets], default=0)
    plan.members = {own.name: own for own in plans.values()}
    plan.length = max([own.length + own.ahead for own in plans.values()], default=1)
    return plan


def _claim(node: Node, names: dict[str, Node]) -> str:
    """A name is unique within a crew, its loops and maps included, so that `result[name]` is one node."""
    name, number = node.name, 1
    if names.get(name) is node:
        raise GraphError(f"{name!r} is wired both inside and outside a loop or map. Wire the loop or map itself.")
    while name in names and isinstance(node, Group) and not node._name:
        number += 1
        name = f"{node.name} {number}"
    if names.setdefault(name, node) is not node:
        raise GraphError(f"Two nodes are named {name!r}. Give each its own name.")
    return name


def _in_order(group: Group, tools: Collection[Node]) -> list[Node]:
    """The members that get scheduled, each after its dependencies, and otherwise as they were declared."""
    waiting: dict[Node, int] = {}
    for node, edges in group._members.items():
        if edges.loose_ends:
            raise GraphError(f"{edges.loose_ends[0]!r} is wired to {node.name!r} alone. Give it a source and a target.")
        if edges.sources or edges.targets or node not in tools:
            waiting[node] = len(edges.sources)
    # Agents that only call each other are all tools; the first of them starts.
    waiting = waiting or dict.fromkeys(group.agents[:1], 0)
    places = {node: place for place, node in enumerate(waiting)}
    ready = [(place, node) for node, place in places.items() if not waiting[node]]
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for target in group._members[order[-1]].targets:
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, (places[target], target))
    if len(order) < len(waiting):
        cycle = " >> ".join(node.name for node in _cycle(group, waiting))
        raise GraphError(f"The graph has a cycle: {cycle}. Remove one of these edges; to repeat work, use a Loop.")
    return order


def _cycle(group: Group, waiting: dict[Node, int]) -> list[Node]:
    """Every node that still waits has a source that does too, so walking back must come round."""
    node = next(node for node, count in waiting.items() if count)
    trail: dict[Node, None] = {}
    while node not in trail:
        trail[node] = None
        node = next(source for source in group._members[node].sources if waiting[source])
    nodes = list(trail)
    return [node, *reversed(nodes[nodes.index(node) :])]
