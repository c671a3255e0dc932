"""What a request asks of the service, who asks, and how one that is sent again is known."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from microcrew.records.messages import Message
from microcrew.records.values import jsonable
from microcrew.serve.job import CUT_SHORT, Job


class Delivery:
    """Lets a task wait until a request's reply has gone out, and keeps that request open until the task ends."""

    def __init__(self) -> None:
        self.sent = asyncio.Event()
        self._waiting: list[Any] = []

    async def wait(self) -> None:
        self._waiting.append(asyncio.current_task())
        await self.sent.wait()

    async def confirm(self) -> None:
        self.sent.set()
        if self._waiting:
            await asyncio.wait(self._waiting)


@dataclass(frozen=True)
class Caller:
    """`user` is what `identify` returned, or `None` if the service has no `identify`."""

    user: str | None = None
    key: str | None = None  # the request's Idempotency-Key
    hops: int = 0  # how many calls between services led to the request
    delivery: Delivery = field(default_factory=Delivery, compare=False)

    def owns(self, job: Job) -> bool:
        return not job.is_foreign and (self.user is None or job.inputs.get("user") == self.user)

    def stored_session(self, session_id: str) -> str:
        """Two users who choose the same id have two sessions."""
        return session_id if self.user is None else json.dumps([self.user, session_id], ensure_ascii=False)

    def session_id(self, job: Job) -> str | None:
        """The run's session, as this caller named it."""
        if self.user is None or not (job.session or "").startswith('["'):
            return job.session
        return str(json.loads(job.session or "")[-1])


@dataclass(frozen=True)
class Order:
    """What to run. With `earlier`, that run is continued."""

    inputs: Mapping[str, Any] | None = None
    earlier: Job | None = None
    answers: Mapping[str, Any] = field(default_factory=dict)
    turns: tuple[Message, ...] | None = None  # a history that the caller keeps, in place of the session's
    run_id: str | None = None  # the name for a new run


@dataclass(frozen=True)
class Wish:
    """A request before its turn has come. What it means is decided only then, since it may answer a question."""

    decide: Callable[[], Awaitable[Order]]
    content: Any = None  # all that the request says
    session: str | None = None  # as it is stored
    waits: bool = True  # the client stays for the run's end
    deltas: bool = False
    is_message: bool = False  # then the same content, from one who has had no reply, is the same request
    run_id: str | None = None  # a name that the caller chose
    is_takeover: bool = False  # the service's own wish, for a run whose replica has died


@dataclass(frozen=True)
class Receipt:
    """What became of a request, kept in case it is sent again."""

    content: str  # a digest
    run_id: str
    answers: dict[str, Any]
    begun: float
    replied: float | None = None

    def still_answers(self, job: Job) -> bool:
        return any(question.id in self.answers for question in job.questions)

    def has_work_left(self, job: Job) -> bool:
        return self.replied is None and (job.status in CUT_SHORT or self.still_answers(job))


def as_answer(message: Any) -> str:
    if not isinstance(message, str):
        raise HTTPException(422, "The crew waits for an answer, which is text. Send it without pictures or files.")
    return message


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(jsonable(parts), sort_keys=True).encode(), digest_size=16).hexdigest()
