"""A session's turns: what is kept of a run, and what each agent is shown of them at the next one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from microcrew import events
from microcrew._attachments import Attachment
from microcrew._core.prompts import MAX_RESULT
from microcrew._core.window import moved_aside, shortened
from microcrew._messages import Message, NodePath, ToolCall, name_in_session, size
from microcrew._values import as_text, clip, digest, show
from microcrew.errors import ConfigError

UNFINISHED_TURN = "[This turn stopped before it was finished.]"
UNFINISHED_CALL = "No result was recorded. The call may have taken effect."
UNANSWERED_CALL = "This call waited for the user, and did not run."
LARGEST_TURN = 400_000  # The bytes of an agent's calls in one turn, past which their large parts are moved aside.


@dataclass(frozen=True)
class Turn:
    """One run of a session.

    Attributes:
        run_id: That run's.
        said: The message, or else the inputs that the tasks mention.
        answer: The run's output as text. It is empty unless `status` is `done`.
        status: How the run ended.
        attachments: Those of the message.
        calls: By agent, the messages that hold its tool calls and their results.
    """

    run_id: str
    said: str
    answer: str
    status: str = "done"
    attachments: tuple[Attachment, ...] = ()
    calls: dict[str, list[Message]] = field(default_factory=dict)
    # By agent, what stands for all the turns before this one, if it had to make room during this one.
    compacted: dict[str, tuple[Message, ...]] = field(default_factory=dict, repr=False)


def turn_of(run_id: str, said: Any, past: Iterable[events.Event], agents: Mapping[str, bool]) -> Turn:
    """The turn that a run's events add up to. `agents` says of each whether it keeps its calls."""
    attachments: list[Attachment] = []
    turn = Turn(run_id, show(said, attachments), "", "interrupted", tuple(attachments))
    rounds: dict[NodePath, _Round] = {}
    every_round: list[tuple[str, _Round]] = []
    for event in past:
        name, latest = name_in_session(event.path), rounds.get(event.path)
        if isinstance(event, events.RunFinished):
            turn = replace(turn, status=event.status, answer=as_text(event.output) if event.status == "done" else "")
        elif isinstance(event, events.Compacted) and name in agents:
            turn.compacted[name] = event.history
        elif isinstance(event, events.ModelFinished) and agents.get(name):
            rounds[event.path] = _Round(event.reply.message, f"{run_id} {len(every_round)}")
            every_round.append((name, rounds[event.path]))
        elif latest:
            latest.add(event)
    for name, one in every_round:
        if one.calls:
            turn.calls.setdefault(name, []).extend(one.messages())
    return turn


class _Round:
    """One reply's tool calls, each with its result, so that the two are never parted."""

    def __init__(self, reply: Message, place: str) -> None:
        self.reply, self.place = reply, place
        self.calls: dict[str, ToolCall] = {}
        self.results: dict[str, events.ToolFinished] = {}
        self.waiting: list[tuple[str | None, dict[str, Any]]] = []  # The approvals that nobody has given.

    def add(self, event: events.Event) -> None:
        if isinstance(event, events.ToolStarted) and not event.call_id.startswith("inner_"):
            unique_id = f"call_{digest([self.place, event.call_id])[:16]}"
            self.calls[event.call_id] = ToolCall(event.name, event.arguments, unique_id)
        elif isinstance(event, events.ToolFinished):
            self.results[event.call_id] = event
        elif isinstance(event, events.Asked) and not event.question.in_doubt:
            self.waiting.append((event.question.tool, event.question.arguments))
        elif isinstance(event, events.Answered) and not event.question.in_doubt:
            self.waiting.remove((event.question.tool, event.question.arguments))

    def messages(self) -> Iterator[Message]:
        """A service's reasoning and signatures are left out, since they are bound to the prompt that they followed."""
        yield Message("assistant", self.reply.content, tuple(self.calls.values()))
        for call_id, call in self.calls.items():
            result = self.results.get(call_id)
            text = result.result if result else UNANSWERED_CALL if self._waits(call) else UNFINISHED_CALL
            attachments = result.attachments if result else ()
            yield Message("tool", text, tool_call_id=call.id, name=call.name, attachments=attachments)

    def _waits(self, call: ToolCall) -> bool:
        return any(tool == call.name and shown | call.arguments == shown for tool, shown in self.waiting)


def histories(
    newest_first: Iterable[Turn], agents: Iterable[str]
) -> tuple[tuple[Message, ...], dict[str, tuple[Message, ...]]]:
    """The conversation's messages and answers, and the history of each agent that has more or less than those.

    It reads only as far back as some agent has not summarised, so a late turn costs no more than an early one.
    """
    turns: list[Turn] = []
    lacking = set(agents)
    for turn in newest_first:
        turns.append(turn)
        lacking -= turn.compacted.keys()
        if not lacking:
            break
    turns.reverse()
    own = {name for turn in turns for name in (*turn.calls, *turn.compacted)} & set(agents)
    return _history(turns, ""), {name: _history(turns, name) for name in sorted(own)}


def _history(turns: list[Turn], agent: str) -> tuple[Message, ...]:
    """No message in it is blank, since some services refuse those."""
    messages: list[Message] = []
    for turn in turns:
        if agent in turn.compacted:
            messages = list(turn.compacted[agent])
        calls = [shortened(message, MAX_RESULT) for message in turn.calls.get(agent, ())]
        if size(calls, ()) > LARGEST_TURN:
            calls = [moved_aside(message) for message in turn.calls[agent]]
        answer = turn.answer if turn.status == "done" else UNFINISHED_TURN
        messages.append(Message("user", _never_blank(turn.said), attachments=turn.attachments))
        messages += [*calls, Message("assistant", _never_blank(answer))]
    return tuple(messages)


def _never_blank(text: str) -> str:
    return text if text.strip() else "[empty]"


def all_messages(turns: Iterable[Turn], agent: str) -> Iterator[Message]:
    """All that an agent has seen of these turns, whole, for `recall`."""
    for turn in turns:
        yield Message("user", turn.said, attachments=turn.attachments)
        yield from turn.calls.get(agent, ())
        yield Message("assistant", turn.answer)


def from_chat(history: Sequence[Mapping[str, Any]]) -> tuple[Message, ...]:
    """The messages of `history=`, which a caller keeps."""
    messages = []
    for number, message in enumerate(history, 1):
        if not (isinstance(message, Mapping) and message.get("role") in ("user", "assistant")):
            raise ConfigError(
                f"Message {number} of history= is {clip(repr(message), 80)}. "
                'Give dicts such as {"role": "user", "content": "Hi"}, with the role "user" or "assistant".'
            )
        attachments: list[Attachment] = []
        text = show(message.get("content") or "", attachments)
        if text.strip():
            kept = tuple(attachments) if message["role"] == "user" else ()
            messages.append(Message(message["role"], text, attachments=kept))
    return tuple(messages)
