"""Bringing a run's events and questions to the caller's own thread or event loop."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import closing
from typing import Any

from microcrew import bridge, views
from microcrew.records.calls import Question
from microcrew.records.events import Event, RunFinished
from microcrew.runtime.engine import Person

Listener = Callable[[Event], Any]
OnQuestion = Callable[[Question], Any] | None
# Runs a run with a listener, a person, and whether to stream replies. It tells the last event too, and returns it.
Drive = Callable[[Listener | None, Person, bool], Coroutine[Any, Any, RunFinished]]


def listener_for(verbose: bool, on_event: Listener | None) -> Listener | None:
    listeners = [views.watcher()] if verbose else []
    if on_event:
        listeners.append(on_event)

    def tell(event: Event) -> None:
        for listener in listeners:
            try:
                if inspect.iscoroutine(told := listener(event)):
                    bridge.spawn(told)
            except Exception:
                logging.getLogger("microcrew").exception("A listener failed on %s; the run goes on.", event.kind)

    return tell if listeners else None


def person_on_this_loop(on_question: OnQuestion) -> Person:
    async def ask(question: Question) -> Any:
        return await bridge.awaited((on_question or views.aask)(question))

    return ask


def stream(drive: Drive, tell: Listener | None, on_question: OnQuestion, deltas: bool) -> Generator[Event, None, None]:
    """Drive a run on the background loop. With `deltas` off, nothing is yielded but the last event."""

    async def work(post: Callable[[Any], None]) -> None:
        async def ask(question: Question) -> Any:
            asking = bridge.start(lambda: (on_question or views.ask)(question), send=post)
            try:
                return await bridge.awaited(await bridge.result_of(asking))
            finally:
                asking.cancel()  # if the run ends before its turn has come, it is not asked

        if tell or deltas:
            await drive(post, ask, deltas)
        else:
            post(await drive(None, ask, deltas))

    def handle(item: Any) -> None:
        if not isinstance(item, Event):
            item()
        elif tell:
            tell(item)

    with closing(bridge.relay(work, leftover=handle)) as posted:
        for item in posted:
            handle(item)
            if isinstance(item, Event if deltas else RunFinished):
                yield item


async def astream(drive: Drive, tell: Listener | None, on_question: OnQuestion) -> AsyncGenerator[Event, None]:
    mail: asyncio.Queue[Event | None] = asyncio.Queue()

    def post(event: Event) -> None:
        if tell:
            tell(event)
        mail.put_nowait(event)

    work = asyncio.create_task(drive(post, person_on_this_loop(on_question), True))
    work.add_done_callback(lambda _: mail.put_nowait(None))
    try:
        while event := await mail.get():
            yield event
        await work
    finally:
        if work.cancel():
            await asyncio.wait([work])
