"""Guiding a small model: it says what it needs, and can then only call a real tool with valid arguments, or answer."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from microcrew.models.local.grammar import grammar, one_of
from microcrew.models.reading import tool_call
from microcrew.models.text_protocol import Send, alternating, as_text_protocol
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall, ToolSpec

_LEFT = "\n\nWhat is left of the task: "  # after each result, or a small model goes on to try its other tools
# A small model leans towards any tool. On the tuning tasks, its needless first calls won by under 2 in log-odds.
_DOUBT = [[" none", 2]]
_CHOICE = 'The best answer is "'  # made to open with a bare word, it picks by the word's look

# Each turn here settles a choice that small models get wrong. It opens every guided prompt, so it is read only once.
_LESSON = (
    "Do each task, with its tools or without. Use a tool only if it does what the task asks. "
    "Never guess an argument that another tool can give you.",
    "Tools:\n- hotel_prices(town: string): Get hotel prices in a town.\n\nTask: Which river runs through Vienna?",
    "Need: geography knowledge, which I have myself.\nTool: none\nThe Danube runs through Vienna.",
    "Task: Say 'thank you' in German.",
    "Need: translation, which I can do myself.\nTool: none\nDanke.",
    "Tools:\n- track_flight(code: string): Get the arrival time of a flight.\n"
    "- find_flight(passenger: string): Find the flight that a passenger is on.\n\nTask: When does Li Wei land?",
    'Need: the flight code, which is not given, then its arrival time.\nTool: find_flight {"passenger": "Li Wei"}',
    f"find_flight gave: KL605{_LEFT}When does Li Wei land?",
    'Need: the arrival time of KL605.\nTool: track_flight {"code": "KL605"}',
    f"track_flight gave: 14:20{_LEFT}When does Li Wei land?",
    "Need: nothing more.\nTool: none\nLi Wei lands at 14:20.",
    "Tools:\n- tile_count(area: number, pattern?: string, spare?: integer): Calculate how many tiles cover an area.\n"
    "- room_area(room: string): Get the area of a room.\n\n"
    "Task: How many tiles cover 12 square metres, with six to spare?",
    'Need: the number of tiles for the given area.\nTool: tile_count {"area": 12, "pattern": null, "spare": 6}',
    f"tile_count gave: 140{_LEFT}How many tiles cover 12 square metres, with six to spare?",
    "Need: nothing more.\nTool: none\nIt takes 140 tiles.",
    "Tools:\n- play_song(song_id: integer, volume?: integer): Play a song.\n"
    "- search_song(title: string): Get the id of a song.\n\n"
    "Task: Suggest a name for a jazz band.",
    "Need: creative writing, which I can do myself.\nTool: none\nThe Blue Hours.",
    "Task: Play Clair de Lune.",
    'Need: the song id, which is not given, then playing it.\nTool: search_song {"title": "Clair de Lune"}',
    f"search_song gave: 88{_LEFT}Play Clair de Lune.",
    'Need: playing song 88.\nTool: play_song {"song_id": 88, "volume": null}',
    f"play_song gave: Done.{_LEFT}Play Clair de Lune.",
    "Need: nothing more.\nTool: none\nClair de Lune is playing.",
    "Tools:\n- print_card(words: string, copies: integer): Print a card.\n\n"
    'Text from "Chef": "Crème brûlée,\\nor a café noir.\\nBon appétit!"\n\nTask: Print the menu on 2 cards.',
    'Need: printing the given text.\nTool: print_card {"words": "Crème brûlée,\\nor a café noir.\\nBon appétit!", '
    '"copies": 2}',
    f"print_card gave: Printed.{_LEFT}Print the menu on 2 cards.",
    "Need: nothing more.\nTool: none\nThe cards are printed.",
)
ANSWER = "\nTool: none\n"  # where the answer begins, in a guided reply
_CONTEXT = re.compile(r'<(context\d*)( from=".*")?>\n((?s:.*?))\n</\1>\n+')


async def converse(call: ModelRequest, send: Send) -> Reply:
    """One turn of a conversation with tools."""
    plain = as_sent(call)
    if words := _choices(call):
        reply = await send(plain, {"grammar": one_of(_CHOICE, words)}, ANSWER)
        return replace(reply, message=replace(reply.message, content=reply.message.content.removeprefix(_CHOICE)))
    if not _about_tools(call):
        return await send(plain, {"stop": ["<tool_response>"]})
    doubt = {"logit_bias": _DOUBT} if call.messages[-1].role == "user" else {}
    reply = _read(await send(plain, {"grammar": grammar(call.tools)} | doubt, ANSWER))
    calls = tuple(_without_inventions(new, call) for new in reply.message.tool_calls)
    reply = replace(reply, message=replace(reply.message, tool_calls=calls))
    if any((new.name, new.arguments) in _succeeded(call.messages) for new in calls):
        # A small model repeats itself when it has nothing left to do, and a repeat might send an email twice.
        answer = _read(await send(plain, {"grammar": grammar(())}, ANSWER))
        return replace(answer, usage=reply.usage + answer.usage)
    return reply


def as_sent(call: ModelRequest) -> ModelRequest:
    """The same request, with tools, calls and results written into plain messages."""
    guided = _about_tools(call)
    turns = _guided(call) if guided else as_text_protocol(call).messages
    if not guided:
        turns = (replace(turn, content=_untagged(turn.content)) if turn.role == "user" else turn for turn in turns)
    if _choices(call):  # it heeds a description of the choices more when the user gives it
        turns = (replace(turn, role="user") if turn.role == "system" else turn for turn in turns)
        call = replace(call, schema=None)
    return replace(call, messages=alternating(turns), tools=())


def _about_tools(call: ModelRequest) -> bool:
    """Also when its tools have been taken away, since without the grammar a small model goes on calling them."""
    return bool(call.tools) or (not call.schema and any(message.role == "tool" for message in call.messages))


def _choices(call: ModelRequest) -> list[str]:
    """The words of which the answer must be one, if it must."""
    words = (call.schema or {}).get("enum", [])
    return words if all(isinstance(word, str) for word in words) else []


def _guided(call: ModelRequest) -> Iterable[Message]:
    for index, text in enumerate(_LESSON):
        yield Message("user" if index % 2 else "assistant" if index else "system", text)
    yield from (Message("user", message.content) for message in call.messages if message.role == "system")
    yield Message("user", "\n".join(["Tools:", *map(_signature, call.tools)]))
    task, nulls = "", {tool.name: dict.fromkeys(tool.parameters.get("properties", ())) for tool in call.tools}
    for message in call.messages:
        if message.role == "user":
            task = textwrap.shorten(_split(message.content)[1], 300)
            yield Message("user", _task(message.content))
        elif message.role == "tool":
            yield Message("user", f"{message.name} gave: {message.content}{_LEFT}{task}")
        elif message.role == "assistant":
            calls = [f"Tool: {c.name} {_json(nulls.get(c.name, {}) | c.arguments)}" for c in message.tool_calls]
            need = message.reasoning.partition("\n")[0] or ("a tool." if calls else "nothing more.")
            yield Message("assistant", "\n".join([f"Need: {need}", *(calls or ["Tool: none", message.content])]))


def _split(text: str) -> tuple[list[tuple[str, str]], str]:
    """A prompt's pieces of context, each with its sender's name in quotes, and its task."""
    pieces, position = [], 0
    while block := _CONTEXT.match(text, position):
        pieces.append(((block[2] or "").partition("=")[2], block[3]))
        position = block.end()
    return pieces, text[position:]


def _task(text: str) -> str:
    """Context as JSON strings, which the model can copy into an argument token for token; then the task."""
    pieces, task = _split(text)
    return "\n\n".join(
        [*(f"Text{name and f' from {name}'}: {_json(piece)}" for name, piece in pieces), f"Task: {task}"]
    )


def _untagged(text: str) -> str:
    """Context under plain headings. Shown tags, a small model answers in tags."""
    pieces, task = _split(text)
    headed = [f"From {name[1:-1]}:\n{piece}" if name else piece for name, piece in pieces]
    return "\n\n".join([*headed, f"Task: {task}"]) if pieces else text


def _signature(tool: ToolSpec) -> str:
    """A tool in about half the tokens of its JSON Schema, since reading the prompt is what takes the time."""
    arguments, notes = [], []
    for name, rule in tool.parameters.get("properties", {}).items():
        rule = dict(rule) if isinstance(rule, dict) else {}
        mark = "" if name in tool.parameters.get("required", ()) else "?"
        arguments.append(f"{name}{mark}: {rule.pop('type', 'any')}")
        if note := " ".join(filter(None, (rule.pop("description", ""), _json(rule) if rule else ""))):
            notes.append(f"  {name}: {note}")
    return "\n".join([f"- {tool.name}({', '.join(arguments)}): {tool.description}", *notes])


def _read(reply: Reply) -> Reply:
    found = re.fullmatch(r"Need: ([^\n]*)\nTool: ([\w-]+)\s(.*)", reply.message.content, re.DOTALL)
    if reply.problem or not found:
        return reply
    need, name, rest = found.groups()
    content, calls = (rest, ()) if name == "none" else ("", (tool_call(name, rest),))
    return replace(reply, message=Message("assistant", content, calls, reasoning=need))


def _without_inventions(new: ToolCall, call: ModelRequest) -> ToolCall:
    """A small model fills in options that nobody asked for, such as a unit. The default is the better guess."""
    required = [name for tool in call.tools if tool.name == new.name for name in tool.parameters.get("required", ())]
    said = " ".join(message.content for message in call.messages)

    def invented(value: Any) -> bool:
        if not (isinstance(value, str) and value.isascii() and value.isalpha()):
            return value is None
        # Loosely, so that "km" counts as said in "kilometres", and "monthly" in "month".
        return not re.search(r"(?<![a-z])" + "[a-z]{0,8}".join(value[:4]), said, re.IGNORECASE)

    return replace(new, arguments={k: v for k, v in new.arguments.items() if k in required or not invented(v)})


def _succeeded(messages: Iterable[Message]) -> list[tuple[str, dict[str, Any]]]:
    """The calls that have worked since the user last spoke."""
    made: dict[str, ToolCall] = {}
    for message in messages:
        if message.role == "user":
            made.clear()
        elif message.role == "tool" and message.content.startswith("Error:"):
            made.pop(message.tool_call_id, None)
        made |= {call.id: call for call in message.tool_calls}
    return [(call.name, call.arguments) for call in made.values()]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
