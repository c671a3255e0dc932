"""Putting a question to the person at the terminal or the notebook."""

from __future__ import annotations

import asyncio
import json
import select
import shlex
import sys
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from microcrew import _sync
from microcrew._messages import Question, approves, permission_for
from microcrew._sync import in_notebook
from microcrew.views.words import spelled_out

open_question = threading.Lock()  # One is asked at a time, and no progress bar is drawn over it.


def ask(question: Question) -> Any:
    """The person's answer, or None if nobody is there."""
    text = spelled_out(f"{question.node} asks: {question.text}" if question.node else question.text)
    read = _notebook_input if in_notebook() else _terminal_input
    with open_question:
        try:
            if question.approval:
                return _approval(question, text, read)
            return read(f"{text}\nYour answer: ").strip()
        except (EOFError, NotImplementedError):  # The second comes from a kernel that allows no input.
            return None


def _approval(question: Question, text: str, read: Callable[[str], str]) -> Any:
    """An edit is shown, and needs a yes of its own."""
    may_edit = ", edit name=value to change it" if question.tool and question.arguments else ""
    changes: dict[str, Any] = {}
    while True:
        answer = read(f"{text}\nType y to allow it{may_edit}, or a reason to refuse: ").strip()
        if not (may_edit and answer.startswith("edit ")):
            return question.edit(**changes) if changes and approves(answer) else answer or "no"
        try:
            changes |= _read_changes(answer.removeprefix("edit "), question.arguments)
        except ValueError as error:
            text = f"That is no edit: {error}."
        else:
            text = spelled_out(permission_for(str(question.tool), question.arguments | changes))


def _read_changes(typed: str, arguments: dict[str, Any]) -> dict[str, Any]:
    changes = {}
    for pair in shlex.split(typed):
        name, equals, value = pair.partition("=")
        if not equals or name not in arguments:
            raise ValueError(f"write name=value, with one of {', '.join(arguments)}, and quotes around spaces")
        changes[name] = value if isinstance(arguments[name], str) else json.loads(value)
    return changes


async def aask(question: Question) -> Any:
    """`ask`, without blocking the event loop. Cancelling it withdraws the question."""
    readers: list[threading.Thread] = []

    def start(job: _sync.Job) -> None:
        readers.append(threading.Thread(target=job, name="microcrew-question", daemon=True))
        readers[0].start()

    answer = _sync.start(lambda: ask(question), start)
    try:
        while not answer.done():
            await asyncio.sleep(0.05)  # A kernel notices an interrupt only when its event loop wakes.
    except asyncio.CancelledError:
        _stop(readers[0])
        raise
    return answer.result()


def _stop(reader: threading.Thread) -> None:
    """A kernel's `input()` can't be cancelled, and if left waiting it would take the next answer that is typed."""
    import ctypes

    if reader.ident and reader.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(reader.ident), ctypes.py_object(SystemExit))


def _notebook_input(prompt: str) -> str:
    """`input()`, but deaf to older boxes, which Jupyter leaves open after an interrupt.

    The kernel takes any reply for the answer to its latest request, so a yes in an old box would approve a new call.
    """
    session = getattr(sys.modules["IPython"].get_ipython().kernel, "session", None)
    if session is None:
        return input(prompt)
    receive, asked_at = session.recv, datetime.now(UTC)

    def receive_unless_stale(*args: Any, **options: Any) -> Any:
        sender, reply = receive(*args, **options)
        request = reply["parent_header"] if reply else {}
        is_stale = request.get("msg_type") == "input_request" and request["date"] < asked_at
        return (None, None) if is_stale else (sender, reply)

    session.recv = receive_unless_stale
    try:
        return input(prompt)
    finally:
        session.recv = receive


def _terminal_input(prompt: str) -> str:
    """Not `input()`: that prompts on stdout, which may be piped, and its wait can't be stopped."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise EOFError
    print(f"\n{prompt}", end="", file=sys.stderr, flush=True)
    while not _has_typed():
        time.sleep(0.02)
    line: str = sys.stdin.readline()
    if not line:
        raise EOFError
    return line


def _has_typed() -> bool:
    if sys.platform == "win32":
        import msvcrt

        return bool(msvcrt.kbhit())
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)
