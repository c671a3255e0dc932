"""Calling async code from sync code, and the other way round."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from microcrew.records.errors import MicrocrewError

T = TypeVar("T")
Post = Callable[[Any], None]

GRACE = 0.8  # seconds that a cancelled run gets to wind up before the caller goes on

inside_run = contextvars.ContextVar("inside_run", default=False)
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork has no copy of the thread
_starting = threading.Lock()


def _background() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="microcrew", daemon=True).start()
        return _loops[os.getpid()]


@atexit.register
def _close_connections() -> None:
    if loop := _loops.get(os.getpid()):
        concurrent.futures.wait([asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop)], GRACE)


def relay(work: Callable[[Post], Coroutine[Any, Any, T]], leftover: Post = lambda _: None) -> Generator[Any, None, T]:
    """Run `work(post)` on the background loop, and yield on this thread whatever it posts.

    Ctrl-C, or closing the generator, cancels the work; what it posts from then on goes to `leftover`.
    """
    if inside_run.get() and asyncio._get_running_loop():
        raise MicrocrewError("run() would block the event loop that this async code runs on. Use `await ….arun()`.")
    loop = _background()
    mail: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ended = threading.Event()
    tasks: list[asyncio.Task[T]] = []

    def end(_: object) -> None:
        ended.set()
        mail.put(ended)

    def start() -> None:
        tasks.append(loop.create_task(work(mail.put)))
        tasks[0].add_done_callback(end)

    try:
        loop.call_soon_threadsafe(start)
        while True:
            with suppress(queue.Empty):
                # A wait without end is deaf to Ctrl-C on Windows, and to a notebook's interrupt.
                if (item := mail.get(timeout=0.1)) is ended:
                    return tasks[0].result()
                yield item
    finally:
        if not ended.is_set():
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            ended.wait(GRACE)
        while not mail.empty() and (item := mail.get()) is not ended:
            leftover(item)


def wait(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work()` on the background loop and return its value."""
    try:
        next(relay(lambda _: work()))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("nothing is posted")


def spawn(work: Coroutine[Any, Any, Any]) -> None:
    """Start a coroutine without waiting for it: on this thread's loop, or else on the background one."""
    asyncio.run_coroutine_threadsafe(work, asyncio._get_running_loop() or _background())


async def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await a function of either kind. A blocking one gets a thread, which can't hold up others or the exit."""
    if inspect.iscoroutinefunction(fn):
        with _contained():
            return await fn(*args, **kwargs)
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    thread = threading.Thread(target=contextvars.copy_context().run, args=(settle, future, lambda: fn(*args, **kwargs)))
    thread.daemon = True
    thread.start()
    value = await asyncio.wrap_future(future)
    return await value if inspect.isawaitable(value) else value


def settle(future: concurrent.futures.Future[T], fn: Callable[[], T]) -> None:
    """Give a future the value or the error of `fn()`, unless it was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            with _contained():
                future.set_result(fn())
        except Exception as error:
            future.set_exception(error)


class _contained:
    """Makes an ordinary error of one that would stop the event loop, or pass for a cancelled run."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, Exception) and not isinstance(error, StopIteration)):
            return
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        cancelled = isinstance(error, GeneratorExit) or (task and task.cancelling())
        interrupted = isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()
        if not (cancelled or interrupted):
            raise RuntimeError(f"the function raised {error!r}") from error
