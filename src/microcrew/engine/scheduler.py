"""The scheduler: each member of a group starts the moment that its own dependencies have ended."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Iterable
from typing import Any, NamedTuple

from microcrew.engine.scope import Output, Scope, Stopped, Upstream
from microcrew.graph.plan import Plan
from microcrew.records.calls import Path
from microcrew.records.errors import describe
from microcrew.records.events import Status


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
    world, plan, path = scope.world, scope.plan, scope.path
    if world.halted:
        raise Stopped([((), world.halted)])
    world.start(path)
    try:
        value = await plan.node.execute(scope, upstream)
    except Stopped as stop:
        world.finish(path, stop.status, stop.partial, str(stop))
        raise
    except Exception as error:
        world.finish(path, "failed", error=describe(error))
        raise Stopped([(path, error)]) from error
    except asyncio.CancelledError:
        world.finish(path, "cancelled")
        raise
    output = value if isinstance(value, Output) else Output(value, ((plan.name, value),))
    world.finish(path, "done", output.value)
    return output


async def side_by_side(works: Iterable[Awaitable[Any]]) -> list[Any]:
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
        self.failures: list[tuple[Path, Exception]] = []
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
        world, path = self.scope.world, (*self.scope.path, plan.name)
        sources = [self.ended[source] for source, _ in plan.after]
        if "failed" in sources:
            if not world.halted:
                world.finish(path, "skipped", error="a node before it failed")
            return "failed"
        if "paused" in sources:
            return "paused"
        try:
            if self.is_selected(plan):
                return None
        except Exception as error:
            self.failures.append((path, error))
            world.finish(path, "failed", error=f"the condition before it raised {describe(error)}")
            return "failed"
        world.finish(path, "skipped")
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
