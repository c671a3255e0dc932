"""`Remote`: a served crew or an A2A agent, as a node or a tool."""

from __future__ import annotations

import contextvars
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from microcrew._attachments import Attachment
from microcrew._core import prompts
from microcrew._core.calls import AskPerson, RunTool
from microcrew._core.graph import Node
from microcrew._core.scheduler import Scope, Upstream
from microcrew._messages import Question, approves, changes_in, name_in_session
from microcrew._models import transport
from microcrew._sync import call_id
from microcrew._values import as_text, clip, digest, is_secret, jsonable, with_attachments
from microcrew.errors import ConfigError, NodeError, describe, require
from microcrew.events import ToolStarted
from microcrew.tools import Tool

HOPS_HEADER = "Microcrew-Hops"
hops = contextvars.ContextVar("hops", default=0)  # how many calls between services led to this run
_BODY = {"type": "object", "properties": {"body": {"type": "object"}}, "required": ["body"]}


class Remote(Node):
    """The crew that is served at `url`. It gets what an agent in its place would see, and its questions are ours.

    With `protocol="a2a"`, it is anyone's A2A agent, whose card is under `url`.
    `description` tells a model what it is for, as a tool. The attribute `timeout` limits each call, in seconds.
    """

    kind = "remote"
    timeout: float | None = 900.0

    def __init__(
        self,
        name: str,
        url: str,
        *,
        description: str = "",
        token: str | None = None,
        protocol: Literal["microcrew", "a2a"] = "microcrew",
    ) -> None:
        if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", str(url)):
            raise ConfigError(f"Give {name!r} a url such as http://127.0.0.1:8080, and any secret as token=.")
        if protocol not in ("microcrew", "a2a"):
            raise ConfigError(f'{name!r} has protocol={protocol!r}. Give "a2a", or leave it out for a served crew.')
        if protocol == "a2a":
            require("a2a.client", "a2a")
        self.protocol = protocol
        self.url, self.description, self._token = url.rstrip("/"), description, (token or "").strip()
        super().__init__(name)

    def tool_description(self) -> str:
        return self.description or super().tool_description()

    def toolset(self) -> dict[str, Tool]:
        send = self._send_by_a2a if self.protocol == "a2a" else self._post
        return {"http": Tool("http", self.tool_description(), _BODY, send, timeout=self.timeout)}

    def definition(self) -> dict[str, Any]:
        return {"timeout": self.timeout}

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        turns = scope.group.histories.get(name_in_session(scope.path), scope.group.turns)
        history = [{"role": turn.role, "content": turn.content} for turn in turns]
        marks = _marks(scope, history)
        run = await self._call(scope, 1, {"inputs": jsonable(_inputs(scope, upstream)), "history": history, **marks})
        calls = 1
        while run["status"] == "paused":
            question, calls = run["questions"][0], calls + 1
            ask = _AskRemote(scope.path, question["text"], question["approval"], scope.group.row, remote=question)
            async with scope.slot.lent():
                answer: Any = await scope.perform(ask)
            with suppress(ValueError):
                if question.get("tool") and (changes := changes_in(json.loads(answer))) is not None:
                    answer = {"question": question["id"], "arguments": changes}
            body = {"run_id": run["run_id"], "answers": {question["id"]: answer}, **marks}
            run = await self._call(scope, calls, body)
        return with_attachments(run["output"])

    async def _call(self, scope: Scope, number: int, body: dict[str, Any]) -> Any:
        use = RunTool(scope.path, "http", {"body": body}, f"call_{number}", tool=self.toolset()["http"])
        scope.emit(ToolStarted, use.id, use.name, use.arguments)
        result = await scope.perform(use)
        if result.failed:
            scope.context.journal.retract(scope.path)  # so that a resumed run calls again
            raise NodeError(result.text.removeprefix("Error: "))
        return json.loads(result.text)

    async def _post(self, body: dict[str, Any]) -> Any:
        import aiohttp

        tls = transport.trusted() if self.url.startswith("https") else True
        headers = self._headers() | {"Idempotency-Key": call_id()}  # A resumed call goes on with the remote run.
        body = dict(body)
        headers["Microcrew-Marks"] = body.pop("marks", "")
        try:
            # A connection for each call: a kept one that the other side has closed would fail it for nothing.
            async with (
                aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(sock_connect=20)) as session,
                session.post(f"{self.url}/runs?wait=1", json=body, ssl=tls, allow_redirects=False) as response,
            ):
                return self._read(response.status, await response.text(errors="replace"))
        except aiohttp.ClientError as error:
            cause = self._safe(describe(error))
            raise NodeError(
                f"{self.url} could not be reached ({cause}). Check that the crew is served there."
            ) from None

    async def _send_by_a2a(self, body: dict[str, Any]) -> Any:
        from microcrew._a2a import send

        answers = body.get("answers", {}).items()  # Only a served crew gives its questions ids.
        said = [f"yes {name}" if name and approves(answer) else answer for name, answer in answers]
        said = said or _as_one_message(body)
        try:
            return await send(self.url, self._headers(), said, body.get("run_id", {}))
        except NodeError as error:
            raise NodeError(f"the A2A agent at {self.url} failed: {self._safe(str(error))}") from None

    def _headers(self) -> dict[str, str]:
        headers = {HOPS_HEADER: str(hops.get() + 1)}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        return headers

    def _read(self, status: int, text: str) -> Any:
        try:
            reply = json.loads(text)
        except ValueError:
            reply = None
        match reply:
            case {"status": "done" | "paused", "run_id": _, "output": _, "questions": _}:
                return reply
            case {"status": ending, "error": error}:
                raise NodeError(f"the run at {self.url} ended as {ending}. {self._safe(error)}".strip())
            case {"error": {"message": message}}:
                raise NodeError(f"{self.url} answered {status}. {self._safe(message)}")
        raise NodeError(f"{self.url} answered {status}, not as a served crew does ({self._safe(text)}). Check the url.")

    def _safe(self, said: Any) -> str:
        return clip(as_text(said).replace(self._token, "***") if self._token else as_text(said), 1000)


@dataclass(eq=False)
class _AskRemote(AskPerson):
    """The remote run's question, under an id of this run's."""

    remote: dict[str, Any] = field(default_factory=dict)

    def question(self, question_id: str) -> Question:
        fields = {
            name: self.remote[name] for name in ("tool", "arguments", "in_doubt", "item") if self.remote.get(name)
        }
        return replace(super().question(question_id), **fields)


def _marks(scope: Scope, history: list[dict[str, str]]) -> dict[str, str]:
    """Names for the conversation before and after this turn, by which the remote crew finds its own earlier calls."""
    options, start = scope.context.options, scope.context.options.start
    runs_once = not scope.group.depth and all(isinstance(part, str) for part in scope.path)
    if not (start.session and start.salt and runs_once):  # A run from before 0.3 has no salt, and must keep its keys.
        return {}
    before = digest([start.session, scope.path, start.last_turn, history[:-2]])
    return {"marks": f"{before}/{digest([start.session, scope.path, options.run_id, history])}"}


def _inputs(scope: Scope, upstream: Upstream) -> dict[str, Any]:
    """The run's inputs, with all that an agent would be shown as the `message`: labelled, if it is several things."""
    outputs = list(upstream)
    for place, (_, whens) in enumerate(scope.plan.after):
        if whens and not any(callable(when.test) for when in whens):
            outputs[place] = None  # an output that only chose this node, by equalling a value, says nothing to it
    sections = prompts.unmentioned(scope) + prompts.handed_on(outputs) + scope.group.earlier
    attachments: list[Attachment] = []
    shown = prompts.as_shown(sections, attachments)
    inputs = {name: value for name, value in scope.group.inputs.items() if not is_secret(value)}
    if shown:
        inputs["message"] = prompts.context(shown) if len(shown) > 1 else shown[0][1]
    if attachments:
        inputs["message"] = [inputs["message"], *attachments]
    return inputs


def _as_one_message(body: dict[str, Any]) -> list[Any]:
    """The earlier turns and the `message`. The run's other inputs are not for a stranger's agent."""
    if "message" not in body["inputs"]:
        raise NodeError("there is nothing to send. Run the crew with a message, or put a node before this one.")
    turns = [(turn["role"], turn["content"]) for turn in body["history"]]
    earlier = [f"The conversation so far:\n{prompts.context(turns)}\n"] if turns else []
    return [*earlier, body["inputs"]["message"]]
