"""The scheduler: each member of a group starts the moment that its own dependencies have ended."""

from __future__ import annotations

import asyncio
import heapq
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from microcrew._core.calls import Call, Row
from microcrew._core.graph import Node, Plan
from microcrew._core.prompts import ItemOutputs
from microcrew._messages import Message, NodePath, address, label
from microcrew.errors import ConfigError, ModelUnavailable, describe
from microcrew.events import Event, ItemFinished, Status

if TYPE_CHECKING:
    from microcrew._core.context import RunContext

T = TypeVar("T")
Section = tuple[str, Any]  # a label, and a value that an agent is shown under it


class Output(NamedTuple):
    """What a node hands on: steps and conditions get the `value`, agents are shown the `sections`."""

    value: Any
    sections: tuple[Section, ...] = ()


Upstream = Sequence[Output | None]  # in edge order; None for a skipped node


class Stopped(Exception):
    """Work did not finish: for these failures, or with none, because a question waits for its answer."""

    def __init__(self, failures: Sequence[tuple[NodePath, Exception]] = (), partial: Any = None) -> None:
        self.failures, self.partial = failures, partial

    def __str__(self) -> str:
        first_places: dict[int, tuple[NodePath, Exception]] = {}  # a spent budget counts once
        for path, error in self.failures:
            first_places.setdefault(id(error), (path, error))
        causes = list(first_places.values())
        lines = [f"{label(path)} failed: {describe(error)}" if path else describe(error) for path, error in causes[:5]]
        if len(causes) > 5:
            lines.append(f"… and {len(causes) - 5} more")
        return "\n".join(lines)

    @property
    def status(self) -> Status:
        return "failed" if self.failures else "paused"


@dataclass(eq=False, slots=True)
class GroupState:
    """What the members of a group have in common."""

    inputs: Mapping[str, Any]
    turns: tuple[Message, ...] = ()  # of the session
    earlier: tuple[Section, ...] = ()  # shown to every agent: the earlier rounds of the loops around it
    previous: Any = None  # the output of the innermost loop's last round
    mapped: bool = False
    row: Row | None = field(default=None, kw_only=True)  # That of the innermost map.
    approved: bool = field(default=False, kw_only=True)  # Whether all this is one tool call that a person allowed.
    # By agent, its own history in place of `turns`, and on Temporal what it may recall of the session.
    histories: dict[str, tuple[Message, ...]] = field(default_factory=dict, kw_only=True)
    recallable: dict[str, list[Message]] = field(default_factory=dict, kw_only=True)
    depth: int = 0  # how many agents called each other to get here
    received: dict[Node, tuple[Section, ...]] = field(default_factory=dict)  # by each agent, to leave as hand-overs


@dataclass(eq=False, slots=True)
class Scope:
    """One node at work."""

    context: RunContext
    slot: Slot
    plan: Plan
    path: NodePath
    key_path: NodePath  # the same, but with a map's item named by its content in place of its number
    group: GroupState
    delegated: list[str] = field(default_factory=list)  # the nodes that it has called as tools

    @classmethod
    def root(cls, context: RunContext, plan: Plan, group: GroupState, max_concurrency: int) -> Scope:
        return cls(context, Slot(Slots(max_concurrency), 0, needed=False), plan, (), (), group)

    def enter(self, plan: Plan) -> Scope:
        """The scope of a node inside this one. Its priority is the longest path that it has left to go."""
        ahead = self.slot.priority - self.plan.length
        slot = Slot(self.slot.slots, ahead + plan.length + plan.ahead, needed=not plan.members)
        return Scope(self.context, slot, plan, (*self.path, plan.name), (*self.key_path, plan.name), self.group)

    def numbered(self, number: int, group: GroupState, key: str | None = None) -> Scope:
        """This scope in one round, item or tool call."""
        key_path = (*self.key_path, key or number)
        return Scope(self.context, self.slot, self.plan, (*self.path, number), key_path, group)

    def perform(self, call: Call[T]) -> Awaitable[T]:
        """The outcome of a call: from the journal, or else by making the call and recording it."""
        return self.context.perform(call, self.key_path)

    def emit(self, kind: type[Event], *fields: Any) -> None:
        self.context.emit(kind, self.path, *fields)


# Running the members of a group.


class Outputs(NamedTuple):
    """What a group's members gave."""

    final: Any
    each: list[Output]
    last: list[Output]  # those of them that `final` is made of


async def run_members(scope: Scope, upstream: Upstream) -> Outputs:
    """Run a group's members, the first of them on `upstream`. If any can't finish, the rest do, then `Stopped`."""
    return await _Schedule(scope, upstream).run()


async def run_node(scope: Scope, upstream: Upstream) -> Output:
    """Run one node, whose slot the caller holds, and report how it ended."""
    context, plan, path = scope.context, scope.plan, scope.path
    if context.halted:
        raise Stopped([((), context.halted)])
    context.start(path)
    try:
        value = await plan.node.execute(scope, upstream)
    except Stopped as stop:
        context.finish(path, stop.status, stop.partial, str(stop))
        raise
    except Exception as error:
        context.finish(path, "failed", error=describe(error))
        raise Stopped([(path, error)]) from error
    except asyncio.CancelledError:
        context.finish(path, "cancelled")
        raise
    output = value if isinstance(value, Output) else Output(value, ((plan.name, value),))
    context.finish(path, "done", output.value)
    return output


async def gather_all(works: Iterable[Awaitable[Any]]) -> list[Any]:
    """Each value, or the `Stopped` in its place. One that stops never cuts the others short."""

    tasks = [asyncio.ensure_future(work) for work in works]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.exception() if isinstance(task.exception(), Stopped) else task.result() for task in tasks]


def raise_if_stopped(ends: list[Any], partial: Any = None) -> None:
    if stops := [end for end in ends if isinstance(end, Stopped)]:
        raise Stopped([failure for stop in stops for failure in stop.failures], partial)


class _Schedule:
    """One pass over one group. Members move from waiting, to running, to ended."""

    def __init__(self, scope: Scope, upstream: Upstream) -> None:
        self.scope, self.upstream = scope, upstream
        self.waiting = {plan: len(plan.after) for plan in scope.plan.members.values()}
        self.running: dict[Plan, asyncio.Task[None]] = {}
        self.ended: dict[Plan, Status] = {}  # "failed" and "paused" pass down to all descendants
        self.outputs: dict[Plan, Output] = {}
        self.failures: list[tuple[NodePath, Exception]] = []
        self.idle: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> Outputs:
        self.advance([plan for plan, count in self.waiting.items() if not count])
        try:
            await self.idle
        except (Exception, asyncio.CancelledError):
            tasks = list(self.running.values())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise
        if self.failures or "paused" in self.ended.values():
            raise Stopped(self.failures)
        ran = [plan for plan in self.waiting if plan in self.outputs]
        last = [plan for plan in ran if not plan.targets]
        last = last or [plan for plan in ran if not any(target in self.outputs for target in plan.targets)]
        by_name = {plan.name: self.outputs[plan].value for plan in last}
        final = by_name[last[0].name] if len(last) == 1 else by_name
        return Outputs(final, [self.outputs[plan] for plan in ran], [self.outputs[plan] for plan in last])

    def advance(self, ready: list[Plan]) -> None:
        """Start those of the ready members that are to run, longest path first, and end the others."""
        if self.idle.done():  # cancelled, while a member was just ending
            return
        todo, starting = deque(ready), []
        while todo:
            plan = todo.popleft()
            if status := self.reason_not_to_run(plan):
                todo += self.end(plan, status)
            else:
                starting.append(plan)
        for plan in sorted(starting, key=lambda plan: -plan.length - plan.ahead):
            self.running[plan] = asyncio.create_task(self.work(plan))
        if not self.running:
            self.idle.set_result(None)

    def reason_not_to_run(self, plan: Plan) -> Status | None:
        context, path = self.scope.context, (*self.scope.path, plan.name)
        sources = [self.ended[source] for source, _ in plan.after]
        if "failed" in sources:
            if not context.halted:
                context.finish(path, "skipped", error="a node before it failed")
            return "failed"
        if "paused" in sources:
            return "paused"
        try:
            if self.is_selected(plan):
                return None
        except Exception as error:
            self.failures.append((path, error))
            context.finish(path, "failed", error=f"the condition before it raised {describe(error)}")
            return "failed"
        context.finish(path, "skipped")
        return "skipped"

    def is_selected(self, plan: Plan) -> bool:
        ran = [(self.outputs[source].value, whens) for source, whens in plan.after if source in self.outputs]
        if any(whens for _, whens in plan.after):
            return any(when.holds(value) for value, whens in ran for when in whens)
        return bool(ran) or not plan.after

    def end(self, plan: Plan, status: Status) -> list[Plan]:
        """Record how a member ended, and return the members that were waiting only for it."""
        self.ended[plan] = status
        for target in plan.targets:
            self.waiting[target] -= 1
        return [target for target in plan.targets if not self.waiting[target]]

    async def work(self, plan: Plan) -> None:
        scope = self.scope.enter(plan)
        upstream = [self.outputs.get(source) for source, _ in plan.after] or self.upstream
        try:
            async with scope.slot:  # until its dependents have started, so that they can compete for it
                status: Status = "done"
                try:
                    self.outputs[plan] = await run_node(scope, upstream)
                except Stopped as stop:
                    self.failures += stop.failures
                    status = stop.status
                del self.running[plan]
                self.advance(self.end(plan, status))
        except GeneratorExit:  # the event loop is gone
            raise
        except BaseException as error:  # no failure of a node, but the group must not wait for ever
            if not self.idle.done():
                self.idle.set_exception(error)


# The run's concurrency limit. Only nodes at work hold a slot, never a group, so nesting can't deadlock.

# Nodes that start in one turn of the event loop. In a wide fan, the first requests are then on their way, and
# their connections free again, while the rest are still being prepared.
BURST = 8


@dataclass(eq=False, slots=True)
class Slots:
    """A semaphore that serves the highest priority first, and equals in their order of arrival."""

    free: int
    queue: list[tuple[int, int, asyncio.Future[None], Slot]] = field(default_factory=list)
    arrivals: int = 0
    burst: int = 0  # slots taken since one was last given back, or since the queue was last served
    serving: bool = False

    def serve_soon(self) -> None:
        """Not at once: the nodes that have just become ready get to join the queue first."""
        if self.free and not self.serving:
            self.serving = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        self.serving, self.burst = False, 0
        while self.free and self.queue and self.burst < BURST:
            *_, turn, slot = heapq.heappop(self.queue)
            if turn.cancelled():
                continue
            if not slot.held and not slot.borrowers:
                self.grant(slot)
            turn.set_result(None)
        if self.queue:
            self.serve_soon()

    def grant(self, slot: Slot) -> None:
        self.free, self.burst, slot.held = self.free - 1, self.burst + 1, True


@dataclass(eq=False, slots=True)
class Slot:
    """One node's claim on the limit, which it holds within `async with slot`. A group's is not `needed`."""

    slots: Slots
    priority: int
    needed: bool = True
    held: bool = False
    borrowers: int = 0
    turn: asyncio.Future[None] | None = None  # its place in the queue

    async def __aenter__(self) -> None:
        slots = self.slots
        if self.held or not self.needed:
            return
        queued = self.turn is not None and not self.turn.done()
        if slots.free and not slots.serving and slots.burst < BURST and not queued:
            slots.grant(self)
            return
        if not (queued and self.turn):  # tools of one node that take it back together share one turn
            self.turn = asyncio.get_running_loop().create_future()
            slots.arrivals += 1
            heapq.heappush(slots.queue, (-self.priority, slots.arrivals, self.turn, self))
            slots.serve_soon()
        try:
            await self.turn
        except asyncio.CancelledError:
            self._give_back()  # it may have been granted in the same moment
            raise

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is not GeneratorExit:  # which says that the event loop is gone
            self._give_back()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """Let others work while this node only waits: for a person, or for another node."""
        self.borrowers += 1
        self._give_back()
        try:
            yield
        except Exception:
            await self._take_back()
            raise
        await self._take_back()

    async def _take_back(self) -> None:
        self.borrowers -= 1
        if not self.borrowers:
            await self.__aenter__()

    def _give_back(self) -> None:
        if self.held:
            self.held, self.slots.burst = False, 0
            self.slots.free += 1
            if self.slots.free == 1:  # slots are short, so who gets this one matters
                self.slots.serve_soon()


# The items of a map.


@dataclass(frozen=True)
class MapItems:
    """A map's items, or some of them, which are numbered from `first`."""

    items: Sequence[Any]
    keys: Sequence[str]
    first: int = 0
    may_fail: int | None = None  # with None, every item is tried
    contents: Sequence[str] = ()  # Those of rows that have a key. Any other item's key says its content.

    def is_hopeless(self, stops: Sequence[Stopped]) -> bool:
        failed = [stop for stop in stops if stop.failures]
        return self.is_too_many(len(failed)) or any(map(_would_fail_all, failed))

    def is_too_many(self, failed: int) -> bool:
        return self.may_fail is not None and failed > self.may_fail


def numbered(contents: Iterable[str]) -> list[str]:
    """Each item's key: its content, and how many equal ones came before it."""
    seen: Counter[str] = Counter()
    keys = []
    for content in contents:
        seen[content] += 1
        keys.append(f"{content[:20]}-{seen[content]}")
    return keys


def _would_fail_all(stop: Stopped) -> bool:
    return any(isinstance(error, ModelUnavailable | ConfigError) for _, error in stop.failures)


async def run_items(scope: Scope, part: MapItems) -> list[Any]:
    """Each item's output, or the `Stopped` in its place. An item starts when a slot is free for it."""
    not_started = Stopped()
    ends: list[Any] = [not_started] * len(part.items)
    failed = 0
    hopeless = False

    async def work(index: int, started: asyncio.Future[None]) -> None:
        nonlocal failed, hopeless
        started.set_result(None)
        ends[index] = end = await run_item(scope, part, index)
        if isinstance(end, Stopped) and end.failures:
            failed += 1
            hopeless = hopeless or part.is_too_many(failed) or _would_fail_all(end)

    # It ranks below every node of the items that have started, so that those finish first.
    room = Slot(scope.slot.slots, scope.slot.priority - scope.plan.length)
    async with asyncio.TaskGroup() as running:
        for index in range(len(ends)):
            async with room:
                if hopeless or scope.context.halted:
                    break
                started = asyncio.get_running_loop().create_future()
                running.create_task(work(index, started))
                await started
    if scope.context.halted:
        not_started.failures = [((), scope.context.halted)]
    return ends


async def run_item(scope: Scope, part: MapItems, index: int) -> Any:
    """The item's output, or the `Stopped` in its place."""
    outer, item, key = scope.group, part.items[index], part.keys[index]
    earlier = outer.earlier
    if earlier and scope.context.key_format > 1:  # a run that began in format 1 goes on with the prompts it paid for
        earlier = _own_history(earlier, address(scope.path), key)
    content = part.contents[index][:20] if part.contents else key.partition("-")[0]
    row = replace(outer.row, item=item, content=content) if outer.row else Row(item, content)
    group = replace(outer, inputs={**outer.inputs, "item": item}, earlier=earlier, mapped=True, row=row)
    inner = scope.numbered(part.first + index, group, key)
    try:
        outputs = await run_members(inner, [Output(item)])
    except Stopped as stop:
        inside = Stopped([(path[len(inner.path) :], error) for path, error in stop.failures])
        inner.emit(ItemFinished, item, stop.status, str(inside))
        return stop.with_traceback(None)
    inner.emit(ItemFinished, item, "done")
    return outputs.final


def _own_history(earlier: tuple[Section, ...], this_map: tuple[str, ...], key: str) -> tuple[Section, ...]:
    """The earlier rounds of a loop, without what this map gave for its other items."""
    own: list[Section] = []
    for sender, value in earlier:
        if not (isinstance(value, ItemOutputs) and value.map == this_map):
            own.append((sender, value))
        elif key in value.by_item:
            own.append((sender, value.by_item[key]))
    return tuple(own)
