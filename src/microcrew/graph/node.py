"""`Node`, which everything in a crew is, and `Group`, a node that holds others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from microcrew.graph.edges import Edges, Neighbours, Wireable, join, open_groups, rewire, wire
from microcrew.records.errors import GraphError, ToolError
from microcrew.tools.tool import Tool, tool_name

LATER: Any = object()  # stands for an input whose value only the run will know, such as a map's item


class Node(Wireable):
    """A description of some work. It holds no state of a run, so it can serve many at once.

    A kind of node sets `kind` and writes `execute`. The methods after that one are optional.
    """

    kind: ClassVar[str] = "node"
    uses_model: ClassVar[bool] = False  # if so, its model's key and price are checked before the run starts
    llm: Any = None  # inherited by the nodes inside this one, and by those that it uses as tools
    deps: Mapping[str, Any] | None = None  # Likewise.

    def __init__(self, name: str) -> None:
        self.name = name
        self._edges = Edges()  # its edges outside any group
        self._group: Group | None = None  # where it was last wired, which is what `dependencies` shows
        self._made_in: Group | None = None
        if groups := open_groups.get():
            self._made_in = groups[-1]
            join(self, self._made_in)

    def __repr__(self) -> str:
        return str(self.name)

    @property
    def dependencies(self) -> list[Node]:
        return Neighbours(self, incoming=True)

    @dependencies.setter
    def dependencies(self, nodes: Iterable[Node]) -> None:
        rewire(self, nodes, incoming=True)

    @property
    def dependents(self) -> list[Node]:
        return Neighbours(self, incoming=False)

    @dependents.setter
    def dependents(self, nodes: Iterable[Node]) -> None:
        rewire(self, nodes, incoming=False)

    def add_dependency(self, other: Node | Iterable[Node]) -> None:
        wire(other, self)

    def add_dependent(self, other: Node | Iterable[Node]) -> None:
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

    async def execute(self, scope: Any, upstream: Any) -> Any:
        """Do the work and return the output. `Scope` and `Upstream` are in `engine/scope.py`.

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

    def function(self) -> Any:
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


class Group(Node):
    """A node that runs the nodes made inside its `with` block."""

    def __init__(self, name: str | None) -> None:
        self._members: dict[Node, Edges] = {}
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
