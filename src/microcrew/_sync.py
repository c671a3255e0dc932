"""Calling async code from sync code, and the other way round."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextvars
import inspect
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from microcrew._messages import Usage
from microcrew.errors import MicrocrewError

if TYPE_CHECKING:
    from microcrew._core.budget import Spending

T = TypeVar("T")
Post = Callable[[Any], None]
Job = Callable[[], None]

GRACE = 0.8  # seconds that a cancelled run gets to wind up before the caller goes on
SPARE_THREADS = 32

inside_run = contextvars.ContextVar("inside_run", default=False)
current_call: contextvars.ContextVar[CurrentCall] = contextvars.ContextVar("current_call")
_loops: list[asyncio.AbstractEventLoop] = []  # the background loop, once it has started
_starting = threading.Lock()
_spare: list[queue.SimpleQueue[Job]] = []  # the inboxes of idle threads
if hasattr(os, "register_at_fork"):  # a fork has no copy of any thread
    os.register_at_fork(after_in_child=_loops.clear)
    os.register_at_fork(after_in_child=_spare.clear)


@dataclass(eq=False)
class CurrentCall:
    """The tool or step that is at work in this context. A run that it starts is part of its own run."""

    id: str
    spending: Spending
    usages: list[Usage] = field(default_factory=list)  # Those of the runs that it has started.
    runs: Iterator[int] = field(default_factory=itertools.count)


def call_id() -> str:
    """Inside a tool or a step: a text for a service that can tell a repeat, such as an `Idempotency-Key`.

    It is the same whenever this same call is made again, by a retry, a resume or another machine. It differs for any
    other call, in any run, and after `rerun=`. Outside a run it is new each time.
    """
    call = current_call.get(None)
    return call.id if call else os.urandom(16).hex()


def notebook_shell() -> Any:
    """IPython's shell, if it is loaded."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(notebook_shell(), "kernel")


def _background() -> asyncio.AbstractEventLoop:
    with _starting:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="microcrew", daemon=True).start()
        return _loops[0]


@atexit.register
def _close_connections() -> None:
    for loop in _loops:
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

    def begin() -> None:
        tasks.append(loop.create_task(work(mail.put)))
        tasks[0].add_done_callback(end)

    try:
        loop.call_soon_threadsafe(begin)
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
        with contained():
            return await fn(*args, **kwargs)
    return await awaited(await result_of(start(lambda: fn(*args, **kwargs))))


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def start(fn: Callable[[], T], send: Callable[[Job], None] | None = None) -> Future[T]:
    """Run `fn()` in this context, on a thread of its own or on whichever `send` gives the job to."""
    future: Future[T] = Future()
    context = contextvars.copy_context()

    def job() -> None:
        if not future.set_running_or_notify_cancel():
            return
        with suppress(InvalidStateError):  # `settle_after` came first
            try:
                with contained():
                    value = context.run(fn)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(value)

    (send or _on_spare_thread)(job)
    return future


async def wait_for(future: Future[Any]) -> None:
    """Wait for a thread's work. Being cancelled ends the waiting, and leaves the work alone."""
    done = asyncio.get_running_loop().create_future()
    future.add_done_callback(lambda _: wake(done))
    await done


def wake(waiter: asyncio.Future[None]) -> None:
    """Let whoever awaits a future go on. Any thread may call this."""

    def finish() -> None:
        if not waiter.done():
            waiter.set_result(None)

    if waiter.get_loop() is asyncio._get_running_loop():
        finish()
    else:
        with suppress(RuntimeError):  # The loop has closed since.
            waiter.get_loop().call_soon_threadsafe(finish)


async def result_of(future: Future[T]) -> T:
    await wait_for(future)
    return future.result()


async def despite_cancel(future: Future[T]) -> T:
    """The same, for work that must be seen out. The caller passes on any cancel afterwards."""
    while not future.done():
        with suppress(asyncio.CancelledError):
            await wait_for(future)
    return future.result()


def settle_after(future: Future[T], seconds: float | None, value: T) -> None:
    """Give a future this value, unless its thread gives it one in time."""

    def settle() -> None:
        if not concurrent.futures.wait([future], seconds).done:
            with suppress(InvalidStateError):
                future.set_result(value)

    _on_spare_thread(settle)


def _on_spare_thread(job: Job) -> None:
    """Not a `ThreadPoolExecutor`: that makes a job wait for others, and the exit wait for a hung one."""
    try:
        inbox = _spare.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="microcrew-call", daemon=True).start()
    inbox.put(job)


def _work(inbox: queue.SimpleQueue[Job]) -> None:
    inbox.get()()
    while len(_spare) < SPARE_THREADS:
        _spare.append(inbox)
        inbox.get()()


class contained:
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
