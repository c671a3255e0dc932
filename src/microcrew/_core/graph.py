"""What a crew is: nodes, the edges between them, and the checked plan of a run. Nothing here runs."""

from __future__ import annotations

import functools
import heapq
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from microcrew import _sync
from microcrew._messages import NodePath, Outline, address
from microcrew.errors import ConfigError, GraphError, ToolError
from microcrew.tools import Tool, tool_name

if TYPE_CHECKING:
    from microcrew._core.calls import Function
    from microcrew._core.scheduler import Scope, Upstream
    from microcrew._models.llm import LLMLike
    from microcrew._schemas import OutputType

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# The `with` blocks that are open in this thread or task, outermost first.
open_groups: ContextVar[tuple[Group, ...]] = ContextVar("open_groups", default=())


@dataclass
class Edges:
    """One node's edges within one group. Dicts keep the order in which they were declared."""

    sources: dict[Node, tuple[When, ...]] = field(default_factory=dict)  # no conditions: the edge always holds
    targets: dict[Node, None] = field(default_factory=dict)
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
        self._first: list[Node] = []  # the end that the current chain has given it so far

    def __repr__(self) -> str:
        return f"When({self.label!r})"

    def holds(self, output: Any) -> bool:
        return bool(self.test(output) if callable(self.test) else output == self.test)

    def _begin(self, nodes: list[Node]) -> None:
        self._first = nodes
        for node in nodes:
            group = node._made_in or _innermost() or node._group
            join(node, group)
            edges_of(node, group).loose_ends += (self,)

    def _end(self, missing: str) -> list[Node]:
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


def _nodes(side: Any) -> list[Node]:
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


def connect(source: Node, target: Node, when: When | None = None) -> None:
    group = _home(source, target)
    join(source, group)
    join(target, group)
    sources = edges_of(target, group).sources
    if when is None or sources.get(source) == ():
        sources[source] = ()
    elif when not in sources.get(source, ()):
        sources[source] = (*sources.get(source, ()), when)
    edges_of(source, group).targets[target] = None


def _innermost() -> Group | None:
    groups = open_groups.get()
    return groups[-1] if groups else None


def _home(source: Node, target: Node) -> Group | None:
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


def edges_of(node: Node, group: Group | None) -> Edges:
    return group._members[node] if group else node._edges


def join(node: Node, group: Group | None) -> None:
    """Make a node a member of a group, with whatever it was wired to outside any group."""
    if group is None:
        return
    arriving, arrived = [node], []
    while arriving:
        node = arriving.pop()
        if node is group:
            raise GraphError(f"The {group.kind} {group.name!r} can't be wired inside itself. Wire it after its block.")
        node._group = group
        if node not in group._members:
            own = node._edges
            group._members[node] = Edges(dict(own.sources), dict(own.targets), own.loose_ends)
            arriving += reversed([*own.sources, *own.targets])
            arrived.append(node)
    for node in arrived:
        if node._cell is not None and not isinstance(node, Group):
            _keep_the_newer(node, group)


def _keep_the_newer(node: Node, group: Group) -> None:
    """In a notebook, a node whose cell is run again takes the place and the edges of the one that it made before."""
    other = group._by_name.setdefault(node.name, node)
    if other._cell == node._cell or other.name != node.name or other not in group._members:
        return
    old, new = sorted((node, other), key=lambda one: one._cell or 0)
    group._by_name[node.name] = new
    was, now = group._members[old], group._members[new]
    now.sources, now.targets = was.sources | now.sources, was.targets | now.targets
    group._members = {new if member is old else member: edges for member, edges in group._members.items()} | {new: now}
    for edges in group._members.values():
        edges.sources = {new if source is old else source: whens for source, whens in edges.sources.items()}
        edges.targets = {new if target is old else target: None for target in edges.targets}
    old._group = old._made_in = None


def _neighbours(node: Node, incoming: bool) -> list[Node]:
    own = edges_of(node, node._group)
    return list(own.sources if incoming else own.targets)


def rewire(node: Node, nodes: Iterable[Node], incoming: bool) -> None:
    """Make `nodes` a node's dependencies, or its dependents. The edges that stay keep their conditions."""
    wanted = list(nodes)
    before = _neighbours(node, incoming)

    def edge(other: Node) -> tuple[Node, Node]:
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


class Neighbours(list["Node"]):
    """A node's dependencies or dependents. Changing the list rewires the node, so the two never disagree."""

    def __init__(self, node: Node, incoming: bool) -> None:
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


# `Node`, which everything in a crew is, and `Group`, a node that holds others.

LATER: Any = object()  # stands for an input whose value only the run will know, such as a map's item


def explains_mistakes(right_line: str) -> Callable[[F], F]:
    """Has a call with the wrong arguments show how to write it. Those who come from other libraries make these."""

    def decorate(fn: Any) -> Any:
        @functools.wraps(fn)
        def explained(*args: Any, **kwargs: Any) -> Any:
            try:
                return fn(*args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # It came from inside the function.
                    raise
                raise TypeError(f"{error}. Write it like this:\n    {right_line}") from None

        return explained

    return decorate


class Node(Wireable):
    """A description of some work. It holds no state of a run, so it can serve many at once.

    A kind of node sets `kind` and writes `execute`. The methods after that one are optional.
    """

    kind: ClassVar[str] = "node"
    uses_model: ClassVar[bool] = False  # if so, its model's key and price are checked before the run starts
    llm: LLMLike = None  # inherited by the nodes inside this one, and by those that it uses as tools
    deps: Mapping[str, Any] | None = None  # Likewise.

    def __init__(self, name: str) -> None:
        self.name = name
        self._edges = Edges()  # its edges outside any group
        self._group: Group | None = None  # where it was last wired, which is what `dependencies` shows
        self._made_in: Group | None = None
        self._cell = _sync.notebook_shell().execution_count if _sync.in_notebook() else None
        if groups := open_groups.get():
            self._made_in = groups[-1]
            join(self, self._made_in)

    def __repr__(self) -> str:
        return str(self.name)

    @property
    def dependencies(self) -> list[Node]:
        """The nodes that it waits for. Changing the list rewires it."""
        return Neighbours(self, incoming=True)

    @dependencies.setter
    def dependencies(self, nodes: Iterable[Node]) -> None:
        rewire(self, nodes, incoming=True)

    @property
    def dependents(self) -> list[Node]:
        """The nodes that wait for it."""
        return Neighbours(self, incoming=False)

    @dependents.setter
    def dependents(self, nodes: Iterable[Node]) -> None:
        rewire(self, nodes, incoming=False)

    def add_dependency(self, other: Node | Iterable[Node]) -> None:
        """The same as `other >> self`."""
        wire(other, self)

    def add_dependent(self, other: Node | Iterable[Node]) -> None:
        """The same as `self >> other`."""
        wire(self, other)

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """A tool that runs this node, within the caller's run, with the call's `message` as that input."""
        return NodeTool(self, name, description or self.tool_description())

    def _groups_around(self) -> list[Group]:
        """Innermost first."""
        groups: list[Group] = []
        group = self._group
        while group and group not in groups:
            groups.append(group)
            group = group._group
        return groups

    # What each kind of node fills in.

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        """Do the work and return the output.

        This runs again whenever the run is resumed, so whatever has an effect or a cost goes through `scope.perform`.
        """
        raise NotImplementedError

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        """Raise a `GraphError` if the node can't run with these inputs and deps, and this many upstream outputs."""

    def parameters(self) -> list[str]:
        """The names of the inputs or deps that its code takes."""
        return [name for tool in self.toolset().values() for name in tool.run_inputs]

    def placeholders(self) -> list[str]:
        """The `{names}` in its texts."""
        return []

    def toolset(self) -> dict[str, Tool]:
        """The tools that it may call now."""
        return {}

    def function(self) -> Function | None:
        """The `Function` that it calls, which a worker on another machine has to find."""
        return None

    def definition(self) -> dict[str, Any]:
        """Its settings, on which a caller and its workers on other machines must agree."""
        return {}

    def tool_description(self) -> str:
        """What a model is told about this node as a tool."""
        return f"Ask {self.name}."

    def picture_note(self) -> str:
        """What a picture says about this node beside its name."""
        return ""

    def _answer(self, message: str) -> Any:
        """What its tool does when called by hand, outside any run."""
        raise ToolError(f"The {self.kind} {self.name!r} works as a tool only within a run. Give it to an agent.")


class NodeWithOutput(Node):
    """An agent or a person, whose answer is text, or is read as the type `output`."""

    _typed: OutputType | None = None

    @property
    def output(self) -> Any:
        return self._typed and self._typed.kind

    @output.setter
    def output(self, kind: Any) -> None:
        if kind is None or kind is str:
            self._typed = None
        else:
            from microcrew._schemas import OutputType  # It imports pydantic, which a plain crew does without.

            self._typed = OutputType(kind)


class Group(Node):
    """A node that runs the nodes made inside its `with` block."""

    def __init__(self, name: str | None) -> None:
        self._members: dict[Node, Edges] = {}
        self._by_name: dict[str, Node] = {}  # Those of them that a notebook has made.
        super().__init__(name or "")

    @property
    def name(self) -> str:
        """An unnamed group is called after its first member, so that adding other groups does not rename it."""
        if self._name or (self.kind == "crew" and not self._group):
            return self._name or self.kind
        first = next((member for member in self._members if not isinstance(member, Group)), None)
        return f"{first.name} {self.kind}" if first else self.kind

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> Self:
        open_groups.set((*open_groups.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        open_groups.set(open_groups.get()[:-1])

    @property
    def agents(self) -> list[Node]:
        """The nodes directly inside, in the order in which they were added."""
        return list(self._members)

    def add_agent(self, agent: Node) -> None:
        """Add a node that was made outside any `with` block."""
        if not isinstance(agent, Node):
            raise GraphError(f"{agent!r} is not a node. Add an agent, a step, a loop, a map or a crew.")
        if agent._made_in not in (None, self):
            raise GraphError(f"{agent.name!r} belongs to {agent._made_in!r}. Make it outside any `with` to share it.")
        join(agent, self)

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        if not self._members:
            raise GraphError(f"The {self.kind} {self.name!r} is empty. Make its nodes inside its `with` block.")

    def inputs_inside(self, inputs: Mapping[str, Any], incoming: int) -> tuple[Mapping[str, Any], int]:
        """The inputs that its members get, and how many upstream outputs its first members get."""
        return inputs, incoming


class NodeTool(Tool):
    """A node as a tool. It shares the caller's run: limit, budget, journal and events."""

    def __init__(self, node: Node, name: str | None, description: str) -> None:
        parameters = {"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]}
        super().__init__(name or tool_name(node.name), description, parameters, node._answer)
        self.node = node
        self.named_after = "" if name else node.name


# Checking a graph, and fixing its order for one run. Linear in nodes and edges; only nesting recurses.


@dataclass(eq=False, slots=True)
class Plan:
    """A node in its place."""

    node: Node
    name: str
    llm: LLMLike  # its own, or the nearest one around it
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

    def find(self, path: NodePath) -> Plan:
        """The plan of the node that makes the calls at a path, be it a member or a tool."""
        plan = self
        for name in address(path):
            if name in plan.members:
                plan = plan.members[name]
            else:
                helpers = {helper.name: helper for helper in _helpers(plan.node)}
                plan = plan.of(helpers[name])
        return plan

    def outline(self) -> Outline:
        after = tuple((source.name, _label(whens)) for source, whens in self.after)
        members = tuple(member.outline() for member in self.members.values())
        return Outline(self.name, self.node.kind, after, tuple(self.node.toolset()), self.node.picture_note(), members)


def _label(whens: tuple[When, ...]) -> str | None:
    return " or ".join(when.label for when in whens) if whens else None


def make_plan(root: Node, llm: LLMLike = None, deps: Mapping[str, Any] | None = None) -> Plan:
    """The plan of a node and all inside it, or a `GraphError` if the wiring is wrong.

    `llm` takes the place of the node's own, and `deps` add to its own.
    """
    return _plan(root, root.llm if llm is None else llm, _checked(deps), _serving_as_tools(root), (), {})


def plan_alone(node: Node, llm: LLMLike = None, deps: Mapping[str, Any] | None = None) -> Plan:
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
    llm: LLMLike,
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
