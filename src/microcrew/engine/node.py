"""`Node`, which everything in a crew is, and `Group`, a node that holds others."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from microcrew.engine.scheduler import run_members
from microcrew.engine.wiring import Neighbours, Wireable, Wires, join, open_groups, rewire, wire
from microcrew.records.errors import GraphError, ToolError

if TYPE_CHECKING:
    from microcrew.engine.scope import Scope, Upstream
    from microcrew.tools.tool import Tool


class Node(Wireable):
    """A description of some work. It holds no state of a run, so it can serve many at once."""

    kind: ClassVar[str]
    llm: Any = None  # inherited by the nodes inside this one, and by those that it uses as tools
    _uses_model = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._wires = Wires()  # its edges outside any group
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
        from microcrew.engine.toolset import Delegate

        return Delegate(self, name, description or self._purpose())

    # What each kind of node fills in.

    async def _execute(self, scope: Scope, upstream: Upstream) -> Any:
        """Do the work, reaching the world only through `scope.perform`, and return the output."""
        raise NotImplementedError

    def _check(self, inputs: Collection[str], incoming: int) -> None:
        """Raise a `GraphError` if the node can't run with these inputs and this many upstream outputs."""

    def _mentions(self) -> list[str]:
        """The inputs that its texts ask for."""
        return []

    def _answer(self, message: str) -> Any:
        """What its tool does when called by hand, outside any run."""
        raise ToolError(f"The {self.kind} {self.name!r} works as a tool only within a run. Give it to an agent.")

    def _toolset(self) -> dict[str, Tool]:
        return {}

    def _purpose(self) -> str:
        """What a model is told about this node as a tool."""
        return f"Ask {self.name}."

    def _note(self) -> str:
        """What a picture says about this node beside its name."""
        return ""


class Group(Node):
    """A node that runs the nodes made inside its `with` block."""

    def __init__(self, name: str | None) -> None:
        self._members: dict[Node, Wires] = {}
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

    async def _execute(self, scope: Scope, upstream: Upstream) -> Any:
        return (await run_members(scope, upstream)).final

    def _check(self, inputs: Collection[str], incoming: int) -> None:
        if not self._members:
            raise GraphError(f"The {self.kind} {self.name!r} is empty. Make its nodes inside its `with` block.")

    def _inside(self, inputs: Collection[str], incoming: int) -> tuple[Collection[str], int]:
        """The inputs that its members get, and how many upstream outputs its first members get."""
        return inputs, incoming
