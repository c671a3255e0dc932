"""The example turns that open every prompt with tools. Each settles a choice that small models get wrong.

Each thought names what the task wants, then what the tool takes, then what there is. A model that decides before it
has compared these invents an argument, or goes on to a tool that nobody asked for.

The turns are the same for every agent, so a process reads them once. That is most of its first wait: keep them short.
"""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from microcrew._messages import Message, ModelRequest, Task, ToolSpec
from microcrew._models.conversation import as_text_protocol
from microcrew._models.formats import alternating

REMINDER = "\n\nThe task was: "  # after each result, or a small model goes on to try its other tools

_RULES = (
    "Do each task, with its tools or without. Do only what the task asks. "
    "Never invent an argument. Get it from another tool, or else write null and ask the user."
)
_EXCHANGES = (
    (
        "Tools:\n- track_flight(code: string): Get the arrival time of a flight.\n"
        "- find_flight(passenger: string): Find the flight that a passenger is on.\n\nTask: When does Li Wei land?",
        "Need: the landing time. track_flight takes code. I have no code, but find_flight gives it.\n"
        'Tool: find_flight {"passenger": "Li Wei"}',
    ),
    (
        f"find_flight gave: KL605{REMINDER}When does Li Wei land?",
        'Need: the landing time. I have only the code.\nTool: track_flight {"code": "KL605"}',
    ),
    (
        f"track_flight gave: 14:20{REMINDER}When does Li Wei land?",
        "Need: the landing time. I have it.\nTool: none\nLi Wei lands at 14:20.",
    ),
    (
        "Task: Which metal is liquid?",
        "Need: general knowledge, which I have.\nTool: none\nMercury is liquid.",
    ),
    (
        "Task: Which flight is Ana on?",
        'Need: the flight. find_flight takes passenger. I have Ana.\nTool: find_flight {"passenger": "Ana"}',
    ),
    (
        f"find_flight gave: AF12{REMINDER}Which flight is Ana on?",
        "Need: the flight. I have it.\nTool: none\nAna is on AF12.",
    ),
    (
        "Tools:\n- print_card(words: string, copies: integer, size?: integer): Print a card.\n"
        "- ask_user(question: string): Ask the user for a detail.\n\n"
        "Task: Shorten 'We wish to thank you.'",
        "Need: writing, which I can do myself.\nTool: none\nThank you.",
    ),
    (
        "Task: Print some cards that say Welcome.",
        "Need: printed cards. print_card takes words and copies. I have Welcome, but no number of copies.\n"
        'Tool: print_card {"words": "Welcome", "copies": null, "size": null}\nAsk: How many cards?',
    ),
    (
        'Text from "Chef": "Crème brûlée,\\nor a café noir."\n\nTask: Print the menu on 2 cards, in size 14.',
        "Need: printed cards. print_card takes words and copies. I have the Chef's text and 2.\n"
        'Tool: print_card {"words": "Crème brûlée,\\nor a café noir.", "copies": 2, "size": 14}',
    ),
    (
        f"print_card gave: Printed.{REMINDER}Print the menu on 2 cards, in size 14.",
        "Need: printed cards. That is done.\nTool: none\nThe cards are printed.",
    ),
    (
        "Task: What is cardboard made of?",
        "Need: general knowledge, which I have.\nTool: none\nPaper pulp.",
    ),
    (
        "Task: Print a card.",
        "Need: a printed card. print_card takes words and copies. I have 1 copy, but no words.\n"
        'Tool: ask_user {"question": "What should it say?"}',
    ),
    (
        f"ask_user gave: Be kind{REMINDER}Print a card.",
        "Need: a printed card. I have only the words.\n"
        'Tool: print_card {"words": "Be kind", "copies": 1, "size": null}',
    ),
    (
        f"print_card gave: Printed.{REMINDER}Print a card.",
        "Need: a printed card. That is done.\nTool: none\nI printed a card that says: Be kind.",
    ),
)

LESSON = (
    Message("system", _RULES),
    *(turn for asked, said in _EXCHANGES for turn in (Message("user", asked), Message("assistant", said))),
)


# A conversation, laid out in the way that a small model follows best.

_THINK_FIRST = (
    'Before that, write "Thought:" and one or two short sentences on the facts that decide it. '
    'Then write "Answer:" and the answer.'
)


def as_sent(call: ModelRequest, thought: bool = True) -> ModelRequest:
    """The same request as plain messages. With `thought`, a typed answer is asked to follow a line of thought."""
    if about_tools(call):
        turns = [*LESSON, *_with_tools(call)]
    else:
        laid_out = _with_lesson(_under_headings(call))
        turns = list(as_text_protocol(_with_thoughts(laid_out) if call.schema and thought else laid_out).messages)
    is_shown_how = call.task and call.task.lesson  # told as well, it would think in another way than it is shown
    if call.schema and thought and not is_shown_how:
        turns.append(Message("user", _THINK_FIRST))
    return replace(call, messages=alternating(turns), tools=(), schema=None)


def about_tools(call: ModelRequest) -> bool:
    """Also when its tools have been taken away, since without the grammar a small model goes on calling them."""
    has_used_tools = any(message.role == "tool" for message in call.messages)
    return bool(call.tools) or (has_used_tools and not call.schema)


def _with_lesson(call: ModelRequest) -> ModelRequest:
    if not call.task:
        return call
    before, rest = call.messages[: call.task.position], call.messages[call.task.position :]
    return replace(call, messages=(*before, *call.task.lesson, *rest))


def _with_thoughts(call: ModelRequest) -> ModelRequest:
    """Earlier answers follow their thought, as the next one is to."""
    messages = (
        replace(message, content=f"Thought: {message.reasoning}\nAnswer: {message.content}")
        if message.reasoning and not message.tool_calls
        else message
        for message in call.messages
    )
    return replace(call, messages=tuple(messages))


def _under_headings(call: ModelRequest) -> ModelRequest:
    """Context under plain headings. Shown tags, a small model answers in tags."""
    task = call.task
    if not (task and task.context):
        return call
    pieces = [f"From {sender}:\n{text}" if sender else text for sender, text in task.context]
    messages = list(call.messages)
    messages[task.position] = replace(messages[task.position], content="\n\n".join([*pieces, f"Task: {task.text}"]))
    return replace(call, messages=tuple(messages))


def _with_tools(call: ModelRequest) -> Iterator[Message]:
    """The conversation, in the manner of the lesson."""
    for message in call.messages:
        if message.role == "system":
            yield Message("user", message.content)
    yield Message("user", "\n".join(["Tools:", *map(_signature, call.tools)]))
    task, own = Task(0, (), ""), call.task
    for position, message in enumerate(call.messages):
        if message.role == "user":
            task = own if own and own.position == position else Task(position, (), message.content)
            yield Message("user", _quoted(task))
        elif message.role == "tool":
            yield Message("user", f"{message.name} gave: {message.content}{REMINDER}{textwrap.shorten(task.text, 300)}")
        elif message.role == "assistant":
            yield Message("assistant", as_written(message, call.tools))


def _quoted(task: Task) -> str:
    """Context as JSON strings, which the model can copy into an argument token for token; then the task."""
    pieces = []
    for sender, text in task.context:
        heading = f"Text from {_json(sender)}" if sender else "Text"
        pieces.append(f"{heading}: {_json(text)}")
    return "\n\n".join([*pieces, f"Task: {task.text}"])


def as_written(said: Message, tools: tuple[ToolSpec, ...]) -> str:
    """A turn of the model's, letter for letter as the grammar had it written, so that it is not read again."""
    nulls = {tool.name: dict.fromkeys(tool.parameters.get("properties", ())) for tool in tools}
    calls = [f"Tool: {one.name} {_json(nulls.get(one.name, {}) | one.arguments)}" for one in said.tool_calls]
    need = said.reasoning.partition("\n")[0]
    if calls:
        return "\n".join([f"Need: {need or 'a tool.'}", *calls])
    return f"Need: {need or 'nothing more.'}\nTool: none\n{said.content}"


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


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
