"""Keeping an agent's conversation within its model's window, with nothing lost.

First the old, large parts give way to a line that names them, and `recall` reads them again. Then the oldest part is
summarised. Each time much room is made at once, so that the prompt's beginning stays cached for many rounds.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from microcrew._core import prompts
from microcrew._core.calls import AskModel
from microcrew._core.prompts import MAX_RESULT
from microcrew._messages import Message, Reply, Task, ToolResult, ToolSpec, size, size_of
from microcrew._values import as_text, clip, digest
from microcrew.errors import NodeError, ToolError
from microcrew.events import Compacted, Notice
from microcrew.tools import CompositeTool, Tool

if TYPE_CHECKING:
    from microcrew._core.scheduler import Scope

LARGE = 400  # A text with more characters than this is worth moving aside.
BYTES_A_TOKEN = 3.5  # This is cautious for prose. A model's own count takes its place if that is more cautious.
PASSAGE = 600  # The characters of one passage that a search finds.
PASSAGES = 5

MOVED = "[Moved aside"
APPROVED = "These calls that need approval were made earlier, with these results:"
SUMMARY = "A summary of the earlier conversation and work. The whole text was moved aside, and can be searched."
SUMMARISE = (
    "Above is the earlier part of a conversation between a user and you, with your tool calls. Summarise it for "
    "yourself in at most {words} words. Keep what the user said of themselves and what they want, the names, numbers "
    "and codes that may be needed again, what is done, and what is left to do. Write the summary alone."
)
_OURS = ("summary", "approved")  # The `name`s of the messages that a summary is made of.
_ROUND = re.compile(r", round \d+$")


def handle_of(text: str) -> str:
    """The id by which a text that was moved aside is read again."""
    return digest(text)[:8]


def shortened(message: Message, limit: int) -> Message:
    """A tool's result, cut to so many characters, with the way to read on."""
    text = message.content
    if message.role != "tool" or len(text) <= limit:
        return message
    return replace(message, content=f"{clip(text, limit)}\n{MOVED}: read on with id={handle_of(text)}, start={limit}.]")


def moved_aside(message: Message) -> Message:
    """The message with a line in place of each large result, large argument and attachment."""

    def line(text: str) -> str:
        return f"{text[:80]}… {MOVED}: {len(text):,} characters, id={handle_of(text)}.]"

    def argument(value: Any) -> Any:
        return line(as_text(value)) if len(as_text(value)) > LARGE else value

    content = message.content
    if message.role == "tool" and len(content) > LARGE:
        content = line(content)
    for attachment in message.attachments:
        content += f"\n{MOVED}: {attachment}, id={handle_of(str(attachment))}.]"
    calls = tuple(
        replace(call, arguments={name: argument(value) for name, value in call.arguments.items()})
        for call in message.tool_calls
    )
    return replace(message, content=content, tool_calls=calls, attachments=())


class Window:
    """Changes one agent's `messages` in place. They are a fixed opening, the history, the task, and the work on it."""

    def __init__(self, scope: Scope, messages: list[Message], task: Task, history: int, tokens: int | None) -> None:
        self.scope, self.messages, self.task = scope, messages, task
        self.is_exhausted = False  # Nothing more can be moved aside or summarised.
        self.tools: dict[str, Tool] = {}  # It holds `recall`, once there is something to recall.
        self._history = history  # Where that begins.
        self._tokens, self._bytes_a_token, self._learnt = tokens, BYTES_A_TOKEN, math.inf
        self._sections = task.context
        self._old_rounds: Sequence[prompts.Shown] = ()  # Those of the sections that were moved aside.
        self._kept: dict[str, Message] = {}  # All that was moved aside, by its id.
        self._has_read_session = False
        if any(MOVED in message.content or message.name == "summary" for message in messages[history:]):
            self._offer_recall()

    @property
    def limit(self) -> float:
        """The most bytes that one request may hold."""
        return min(self._learnt, (self._tokens or math.inf) * self._bytes_a_token)

    def learn(self, reply: Reply, sent: int) -> None:
        """From the reply to a request of `sent` bytes: how dense its text is, or how much less the model takes."""
        if reply.room:
            self._learnt = min(self._learnt, reply.room)
        elif reply.usage.input_tokens and sent > self.limit / 4:  # A short prompt is mostly the service's template.
            self._bytes_a_token = min(BYTES_A_TOKEN, 0.9 * sent / reply.usage.input_tokens)

    def cut(self, result: Message) -> Message:
        """A result that is too long to show whole."""
        self._keep(result)
        return shortened(result, MAX_RESULT)

    async def make_room(self, offered: Callable[[], Sequence[ToolSpec]]) -> bool:
        """Bring the conversation well under the limit, if it has passed that. Returns whether anything has changed."""
        if self.limit == math.inf:
            return False
        tools = offered()
        before = size(self.messages, tools)
        if before <= self.limit:
            self.is_exhausted = False
            return False
        earlier = list(self.messages)
        had_history = self.task.position > self._history
        self._move_rounds_aside(tools)
        self._move_old_parts_aside()
        tools = offered()  # By now `recall` may be among them.
        is_summarised = self._movable() > self._room(tools) / 3 and await self._summarise(tools)
        if size(self.messages, tools) > self.limit:
            self._cut_latest_results(tools)

        after = size(self.messages, tools)
        self.is_exhausted = self.messages == earlier
        if self._tokens and after > self._tokens * self._bytes_a_token:
            raise NodeError(
                f"its task, with its context and tools, takes about {after / self._bytes_a_token:,.0f} tokens, "
                f"and context_tokens is {self._tokens:,}. Raise that, or give it less."
            )
        if self.is_exhausted:
            return False
        how = "summarised, and can be searched" if is_summarised else "moved aside, and can be read again"
        sizes = f"from about {before / self._bytes_a_token:,.0f} tokens to {after / self._bytes_a_token:,.0f}"
        self.scope.emit(Notice, f"Made room, {sizes}. The old part of the conversation is {how}.")
        if had_history:
            summaries = [message for message in self.messages[self.task.position :] if message.name in _OURS]
            self.scope.emit(Compacted, (*self.messages[self._history : self.task.position], *summaries))
        return True

    def _movable(self) -> int:
        return size(self.messages[self._history :], ()) - size_of(self.messages[self.task.position])

    def _room(self, tools: Sequence[ToolSpec]) -> float:
        """The bytes that are left for the history and the work."""
        return self.limit - size([*self.messages[: self._history], self.messages[self.task.position]], tools)

    # Moving aside.

    def _move_rounds_aside(self, tools: Sequence[ToolSpec]) -> None:
        """A loop's earlier rounds are part of the task's message. The latest round always stays."""
        sections = self._sections
        places = [place for place, (sender, _) in enumerate(sections) if _ROUND.search(sender)]
        latest = sections[places[-1]][0].rpartition(",")[2] if places else ""
        old = [place for place in places if sections[place][0].rpartition(",")[2] != latest]
        sizes = [len(sections[place][1]) + len(sections[place][0]) + 30 for place in old]
        step = max(self.limit - size(self.messages[: self._history], tools) - len(self.task.text), 1) / 4
        to_move = math.ceil((sum(sizes) - 2 * step) / step) * step  # In whole steps, so that later rounds cut alike.
        moved = set()
        for place, length in zip(old, sizes, strict=True):
            if to_move > 0:
                moved.add(place)
                to_move -= length
        if not moved:
            return
        self._old_rounds = [sections[place] for place in sorted(moved)]
        self._offer_recall()
        line = ("", f"{MOVED}: {len(moved):,} texts of earlier rounds. Search for them.]")
        shown = [section for place, section in enumerate(sections) if place not in moved]
        shown.insert(old[0], line)
        self.task = replace(self.task, context=tuple(shown))
        self.messages[self.task.position] = prompts.task_message(
            self.task, self.messages[self.task.position].attachments
        )

    def _move_old_parts_aside(self) -> None:
        for place in range(self._history, self._latest_round()):
            message = self.messages[place]
            if place != self.task.position and (smaller := moved_aside(message)) != message:
                self._keep(message)
                self.messages[place] = smaller

    def _cut_latest_results(self, tools: Sequence[ToolSpec]) -> None:
        """The latest round alone is too large, so the model is shown the beginning of each result."""
        places = range(max(self._latest_round(), self.task.position + 1), len(self.messages))
        share = max(int(self._room(tools) / 2 / max(len(places), 1)), LARGE)
        for place in places:
            message = self.messages[place]
            if size_of(message) > share + LARGE:
                self._keep(message)
                is_text = message.role == "tool" and not message.attachments
                characters = share * len(message.content) // size_of(message)
                self.messages[place] = shortened(message, characters) if is_text else moved_aside(message)

    def _latest_round(self) -> int:
        """Where the last tool calls of the work begin, whose results the model has not seen yet."""
        work = range(len(self.messages) - 1, self.task.position, -1)
        return next((place for place in work if self.messages[place].tool_calls), self.task.position)

    def _keep(self, message: Message) -> None:
        for text in (
            message.content,
            *(as_text(value) for call in message.tool_calls for value in call.arguments.values()),
        ):
            if text:
                self._kept.setdefault(handle_of(text), Message(message.role, text, name=message.name))
        for attachment in message.attachments:
            self._kept[handle_of(str(attachment))] = Message(message.role, str(attachment), attachments=(attachment,))
        self._offer_recall()

    # Summarising.

    async def _summarise(self, tools: Sequence[ToolSpec]) -> bool:
        """Put a summary in place of the oldest part, and keep the newest fifth of the room as it is."""
        room, position = self._room(tools), self.task.position
        end, kept = self._latest_round(), 0
        for place in range(len(self.messages) - 1, self._history - 1, -1):
            kept += size_of(self.messages[place]) if place != position else 0
            if kept > room / 5:
                break
            message = self.messages[place]
            if place < end and (message.role == "user" if place <= position else message.role == "assistant"):
                end = place  # A turn or a round begins here, so no call is parted from its result.
        old = [self.messages[place] for place in range(self._history, end) if place != position]
        if room < 2 * LARGE or all(message.name in _OURS for message in old):
            return False

        for message in old:
            self._keep(message)
        summary = await self._summary_of([message for message in old if message.name != "approved"], room)
        ours = [Message("user", f"{SUMMARY}\n{summary}", name="summary"), *self._approved_calls(old, room)]
        if end <= position:
            self.messages[self._history : end] = ours
            self.task = replace(self.task, position=position - end + self._history + len(ours))
        else:
            self.messages[self._history : end] = [self.messages[position], *ours]
            self.task = replace(self.task, position=self._history)
        return True

    async def _summary_of(self, old: list[Message], room: float) -> str:
        """A text that is too long for one request is read in pieces, each with the summary so far."""
        scope = self.scope.numbered(0, self.scope.group)  # These calls are no part of the agent's conversation.
        left, summary = "\n".join(_transcript(old)).encode(), ""
        longest = int(min(room / 6, 8_000))
        while left:
            length = int(self.limit * 0.9) - len(summary.encode()) - len(SUMMARISE) - 200
            piece = left[: max(length, LARGE)].decode(errors="ignore")
            shown = prompts.context([("summary so far", summary), ("", piece)] if summary else [("", piece)])
            asked = Message("user", prompts.paragraphs(shown, SUMMARISE.format(words=max(longest // 10, 30))))
            reply = await scope.perform(AskModel(scope.path, (asked,), can_shrink=length > LARGE, llm=scope.plan.llm))
            if reply.room:
                self._learnt = min(self._learnt, reply.room)
                continue
            summary = reply.message.content.encode()[:longest].decode(errors="ignore") or summary
            left = left[len(piece.encode()) :]
        scope.context.journal.close_node(scope.path)
        return summary

    def _approved_calls(self, old: list[Message], room: float) -> list[Message]:
        """A summary may forget, so these are listed word for word."""
        needs_approval = {name for name, tool in self.scope.plan.node.toolset().items() if tool.approve}
        results = {message.tool_call_id: message.content for message in old if message.role == "tool"}
        lines = [line for message in old if message.name == "approved" for line in message.content.split("\n")[1:]]
        for call in (call for message in old for call in message.tool_calls if call.name in needs_approval):
            result = json.dumps(clip(results.get(call.id, ""), 120), ensure_ascii=False)
            lines.append(f"{call.name}({clip(as_text(call.arguments), 300)}) gave {result}")
        if len("\n".join(lines)) > room / 6:
            older = "\n".join(lines[: len(lines) // 2 + 1])
            self._keep(Message("user", older))
            lines = [f"{MOVED}: earlier ones, id={handle_of(older)}.]", *lines[len(lines) // 2 + 1 :]]
        return [Message("user", "\n".join([APPROVED, *lines]), name="approved")] if lines else []

    # Reading again.

    def _offer_recall(self) -> None:
        if not self.tools:
            name = "recall_earlier" if "recall" in self.scope.plan.node.toolset() else "recall"  # `Memory` has one.
            self.tools = {name: _Recall(name, self._recall)}

    async def _recall(self, query: str = "", id: str = "", start: int = 0) -> ToolResult:
        if not self._has_read_session:
            self._has_read_session = True
            for message in await self.scope.context.earlier_messages(self.scope):
                self._keep(message)
        for sender, text in self._old_rounds:
            self._keep(Message("user", text, name=sender))
        longest = int(min(MAX_RESULT - 200, max(self.limit / 8, PASSAGE)))
        if id in self._kept:
            found = self._kept[id]
            more = start + longest < len(found.content)
            note = f"\n[Read on with id={id}, start={start + longest}.]" if more else ""
            return ToolResult(found.content[start : start + longest] + note, attachments=found.attachments)
        if not query:
            raise ToolError(f"Nothing has the id {id!r}. Give an id that you were shown, or words as query.")
        passages = _search(self._kept, query)[: max(1, min(PASSAGES, longest // PASSAGE))]
        return ToolResult("\n\n".join(passages) or "Nothing that was moved aside has those words.")


class _Recall(CompositeTool):
    def __init__(self, name: str, recall: Callable[..., Any]) -> None:
        description = "Search or read the earlier messages and tool results that were moved aside or summarised."
        properties = {
            "query": {"type": "string", "description": "Words to search for."},
            "id": {"type": "string", "description": "Or the id of one text, to read it."},
            "start": {"type": "integer", "description": "The character of that text to begin at."},
        }
        parameters = {"type": "object", "properties": properties, "required": [], "additionalProperties": False}
        super().__init__(name, description, parameters, recall)

    async def run_within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        return await self.fn(**arguments)


def _transcript(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        if message.content:
            yield f"{message.name or message.role}: {message.content}"
        for call in message.tool_calls:
            yield f"assistant called {call.name} with {as_text(call.arguments)}"


def _passages_around(first: int, last: int) -> Iterator[int]:
    """Where the passages begin that hold these characters. They overlap by half, so that no fact is cut in two."""
    step = PASSAGE // 2
    latest = first // step * step
    return (start for start in (latest - step, latest) if start >= 0 and last <= start + PASSAGE)


def _search(kept: dict[str, Message], query: str) -> list[str]:
    """The passages that have the query's words, the best first. A rare word counts for more."""
    words = sorted(set(re.findall(r"\w+", query.lower())))
    # A number or a short word must stand alone. A longer one may be part of a word, as all are in Chinese.
    whole = [word for word in words if word.isdigit() or (word.isascii() and len(word) < 4)]
    patterns = [re.compile(rf"(?<![^\W_]){word}(?![^\W_])" if word in whole else word) for word in words]
    matches: dict[tuple[str, int], list[int]] = {}
    counts = [0] * len(words)
    for handle, message in kept.items():
        text = message.content.lower()
        for number, pattern in enumerate(patterns):
            spans = [match.span() for match in pattern.finditer(text)]
            starts = {start for first, last in spans for start in _passages_around(first, last)}
            counts[number] += len(starts)
            for start in sorted(starts):
                matches.setdefault((handle, start), []).append(number)
    best = sorted(matches, key=lambda place: -sum(1 / counts[number] for number in matches[place]))
    passages = []
    for handle, start in best[:PASSAGES]:
        found = kept[handle]
        passages.append(f"[{found.name or found.role}, id={handle}, start={start}]\n{found.content[start:][:PASSAGE]}")
    return passages
