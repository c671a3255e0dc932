"""A workflow's dealings with Temporal: activities, children, signals and queries, within the limits of a history."""

from __future__ import annotations

import asyncio
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ChildWorkflowError

from microcrew._core.context import WorkerLost
from microcrew._messages import NodePath, Question, label
from microcrew.errors import NodeError
from microcrew.events import Event
from microcrew.temporal.payloads import INLINE, PAGE, WORKFLOW, Outcome, Start, TextRef, Values, size

T = TypeVar("T")

# Both bound how long a dead worker holds up a run: by a call, or by a turn of the workflow.
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
TASK_TIMEOUT = timedelta(seconds=15)
ATTEMPTS = 5  # a call that has lost this many workers probably kills them
# The server's limits are 51,200 events, 50 MB and 2,000 activities. The calls in flight need room to land.
MAX_EVENTS, MAX_BYTES, MAX_PENDING = 40_000, 40_000_000, 500
SMALLER_HISTORY = "Split the work over several runs or a large Map, and pass paths or ids in place of large values."


class Mailbox:
    """The `log` is for the caller, and the `shelf` for activities. Queries read both, which adds no history."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.log = Log(values)
        self.shelf: dict[int, str] = {}
        self.children: list[workflow.ChildWorkflowHandle[Any, Any]] = []
        self.released = asyncio.Event()  # nobody needs to read this workflow any more
        self._numbers = itertools.count(1)
        self._pending = asyncio.Semaphore(MAX_PENDING)
        self._waiting: dict[str, Question] = {}
        self._mail: dict[str, asyncio.Future[Any]] = {}
        workflow.set_query_handler("log", self._read_log)
        workflow.set_query_handler("shelf", self._read_shelf)
        workflow.set_signal_handler("mail", self._deliver)
        workflow.set_signal_handler("release", self.released.set)

    def shelve(self, text: str) -> TextRef:
        number = next(self._numbers)  # for a short text too, so that every worker counts alike
        if size(text) <= INLINE:
            return TextRef(text)
        self.shelf[number] = text
        return TextRef("", workflow.info().workflow_id, workflow.info().run_id, number)

    async def receive(self, ref: TextRef) -> str:
        if ref.mailed:
            text = "".join([await self._expect(name) for name in ref.page_names()])
            for name in ref.page_names():
                del self._mail[name]
            return text
        return await ref.open(lambda ref, offset: self.activity("read", str, (), ref, offset))

    async def text_of(self, outcome: Outcome) -> str | None:
        return await self.receive(outcome.mailed) if outcome.mailed else outcome.text

    async def activity(self, name: str, result_type: type[T], path: NodePath, *args: Any, once: bool = False) -> T:
        """If its worker is lost, it is made again on another. With `once`, that raises `WorkerLost` instead."""
        async with self._pending:
            _check_history()
            try:
                result: T = await workflow.execute_activity(
                    name,
                    args=args,
                    result_type=result_type,
                    start_to_close_timeout=timedelta(days=365),  # models, tools and agents have their own
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                    retry_policy=RetryPolicy(backoff_coefficient=1, maximum_attempts=1 if once else ATTEMPTS),
                    summary=label(path)[-100:],
                )
            except ActivityError as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None
                if once:
                    raise WorkerLost from error
                raise NodeError(
                    f"{ATTEMPTS} workers in a row were lost during this call ({error.cause}). See their logs."
                ) from error
        return result

    async def ask(self, question: Question) -> str:
        """The caller's answer. If the caller has died, the question waits for the next one."""
        self._waiting[question.id] = question
        try:
            answer: str = await self._expect(question.id)
            return answer
        finally:
            del self._waiting[question.id]

    async def child(self, start: Start, count: Callable[[str], None]) -> str:
        """Run a child workflow, `count` what it spent even if it is cancelled, and return its report.

        It reports by a signal and stays open, so that its history is kept for as long as the run is paused.
        """
        _check_history()
        name = f"{start.run_id}/{workflow.info().run_id[-8:]}/{workflow.uuid4().hex[:8]}"
        mail = self._expect(name)
        try:
            child = await workflow.start_child_workflow(WORKFLOW, start, id=name, task_timeout=TASK_TIMEOUT)
            self.log.add(("child", name))
            self.children.append(child)
            child.add_done_callback(lambda _: self._deliver(name, child.cancelled() or child.exception()))
            try:
                await asyncio.shield(mail)
            except asyncio.CancelledError:
                child.cancel()
                await mail
                raise
            finally:
                self.log.add(("join", name))
                if mail.done() and isinstance(mail.result(), list):
                    count(mail.result()[0])
            if isinstance(mail.result(), list):
                return await self.receive(TextRef(**mail.result()[1]))
            await child
            raise NodeError("a child workflow ended with no report.")
        except ChildWorkflowError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            raise NodeError(f"the child workflow {name} ended early: {error.cause}") from error
        finally:
            self.shelf.pop(start.job.number, None)

    def _expect(self, name: str) -> asyncio.Future[Any]:
        return self._mail.setdefault(name, asyncio.get_running_loop().create_future())

    def _deliver(self, name: str, content: Any) -> None:
        if not (mail := self._expect(name)).done():  # it may come before it is awaited
            mail.set_result(content)

    def _read_shelf(self, *places: tuple[int, int]) -> list[str]:
        """The page at each number and offset, for as many of them as fit in one answer."""
        pages = [self.shelf.get(number, "")[offset : offset + PAGE] for number, offset in places]
        totals = itertools.accumulate(map(len, pages))
        return [page for page, total in zip(pages, totals, strict=True) if total <= PAGE]

    def _read_log(self, *place: int) -> tuple[str | None, str | None]:
        """A page of the log, and with the last so far, the questions that wait."""
        page, more = self.log.page(*place)
        return page, None if more else self.values.dumps(list(self._waiting.values()))


def _check_history() -> None:
    events, used = workflow.info().get_current_history_length(), workflow.info().get_current_history_size()
    if events > MAX_EVENTS or used > MAX_BYTES:
        raise NodeError(
            f"the workflow's history holds {events:,} events and {used:,} bytes, near Temporal's limit. "
            f"{SMALLER_HISTORY}"
        )


# A workflow's events on their way to the caller, by queries, which add nothing to the history.
#
# A worker that rebuilds a workflow to answer a query may run ahead of what Temporal has committed, and show the latest
# entries in an order that does not last. So a reader's place includes a checksum, and if that fails it starts again.


class Log:
    """An entry is an event, `("child", id)`, `("join", id)` once that child is done, or the last, `("end", ...)`."""

    def __init__(self, values: Values) -> None:
        self._entries: list[Any] = []
        self._sums = [0]
        self._line = functools.lru_cache(1)(lambda index: values.lenient.dumps(self._entries[index]) + "\n")

    def add(self, entry: Any) -> None:
        self._entries.append(entry)
        self._sums.append(zlib.crc32(_name(entry), self._sums[-1]))

    def page(self, index: int, checksum: int, offset: int) -> tuple[str | None, bool]:
        """Lines of JSON, or None for a place that does not fit, and whether more follow. Only a huge line is cut."""
        if index < len(self._sums) and self._sums[index] != checksum:
            return None, True
        page = ""
        for line in map(self._line, range(index, len(self._entries))):
            if len(page) + len(line) - offset > PAGE:
                return page or line[offset : offset + PAGE], True
            page, offset = page + line[offset:], 0
        return page, False


class Reader:
    """Gives each entry of a log once."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._given: Counter[bytes] = Counter()
        self._rewind()

    def _rewind(self) -> None:
        self._index, self._checksum, self._unfinished = 0, 0, ""
        self._read: Counter[bytes] = Counter()

    @property
    def place(self) -> tuple[int, int, int]:
        return self._index, self._checksum, len(self._unfinished)

    def entries(self, page: str | None) -> Iterator[Any]:
        if page is None:
            self._rewind()
        *lines, self._unfinished = (self._unfinished + (page or "")).split("\n")
        for entry in map(self._values.loads, lines):
            name = _name(entry)
            self._index, self._checksum = self._index + 1, zlib.crc32(name, self._checksum)
            self._read[name] += 1
            if self._read[name] > self._given[name]:
                self._given[name] += 1
                yield entry


def _name(entry: Any) -> bytes:
    """What an entry is about, apart from its time and its place in the log."""
    if isinstance(entry, Event):
        return ascii((entry.kind, entry.path, getattr(entry, "call_id", ""))).encode()
    return ascii("end" if entry[0] == "end" else entry).encode()
