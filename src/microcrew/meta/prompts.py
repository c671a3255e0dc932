"""What the planner, its workers, the tool maker and the judge are told. Short, since a small model must follow it."""

from __future__ import annotations

from collections.abc import Mapping

from microcrew._messages import Message
from microcrew._values import as_text, clip
from microcrew.tools import Tool

PLANNER = (
    "You plan as few agents as can meet a goal. Each lists the earlier agents whose results it needs, "
    "and the tools that it needs, if any. Answer in JSON."
)
PLAN = "Tools:\n{tools}\n\nGoal: {goal}"
PLAN_AGAIN = f"The plans above did not meet the goal. Write a better plan for all of it.\n\n{PLAN}"

MAKE_TOOL = "Only for a calculation that no other tool does: have a Python function written. Then call it."

WORKER = "Your role: {role}. Use your tools. If you can't do the task, say so."
REASONER = "Your role: {role}. Think step by step, then give your answer."
CHECKER = "Your role: {role}. Check the draft answer, and correct it if it is wrong. Reply with the final answer alone."
TASK = "The team's goal: {goal}\n\nYour task: {task}"

JUDGE = "You judge whether agents met a goal. An action counts only if a tool call did it."
VERDICT = "Goal: {goal}\n\nGive the answer for the user, or say what is missing. Then say whether the goal is met."
NOT_MET = "The goal was not met, after {plans}. {answer}"
UNCHECKED = "Unchecked: {}."


def toolmaker(others: Mapping[str, Tool], packages: bool, asserts: bool) -> str:
    trial = "assert what it gives for two small inputs" if asserts else "call it on two example inputs"
    examples = "assert double(4) == 8\nassert double(1) == 2" if asserts else "double(4)\ndouble(-1)"
    rules = [
        "You write one Python function, with type hints and a docstring, that returns its result. "
        f"After it, {trial}. Reply with one code block, like this:",
        '```python\ndef double(number: int) -> int:\n    """Double a number."""\n    return number * 2\n\n'
        f"{examples}\n```",
        "You may import packages. If pip's name differs, say so: import bs4  # pip: beautifulsoup4"
        if packages
        else "There are no files, network, packages or yield. You may import math, re, json, datetime, collections.",
    ]
    if calls := [f"{name}({', '.join(one.parameters.get('properties', ()))})" for name, one in others.items()]:
        rules.append(f"Code that imports no package may call these, which return text: {', '.join(calls)}")
    return "\n".join(rules)


def write(name: str, purpose: str, code: str, problem: str) -> str:
    repair = f"\n\n```python\n{clip(code.strip(), 20_000)}\n```\nThis fails: {problem}\nWrite it again, corrected."
    return f"Write the function {name}: {purpose}{repair if code else ''}"


# Example turns for the Planner and the Judge. Each answer has the thought that led to it.
#
# They are turns, since a small model copies examples that stand in its instructions. Every model is shown `PLANS`,
# whose texts are hashed into call keys. The rest, and all thoughts, are for guided models alone.

Exchange = tuple[Message, Message]

_MAKE_TOOL = f"make_tool: {MAKE_TOOL}"
_PHONE = (
    "get_weather: Get the weather in a city.\nfind_song: Find a song.\nplay_song: Play a song.\n"
    f"send_text: Send a text message.\n{_MAKE_TOOL}"
)
_OFFICE = (
    "look_up: Search for facts.\nopen_sheet: Read a sheet.\nstore_sheet: Save a sheet.\n"
    f"calculate: Work out any sum exactly.\n{_MAKE_TOOL}"
)


def _plan(tools: str, goal: str, thought: str, *parts: tuple[object, ...]) -> Exchange:
    agents = [dict(zip(("name", "depends_on", "role", "task", "tools"), part, strict=True)) for part in parts]
    asked = PLAN.format(tools=tools, goal=goal)
    return Message("user", asked), Message("assistant", as_text({"agents": agents}), reasoning=thought)


def _verdict(goal: str, report: str, thought: str, answer: str, met: bool) -> Exchange:
    asked = f"From Worker:\n{report}\n\nTask: {VERDICT.format(goal=goal)}"
    return Message("user", asked), Message("assistant", as_text({"answer": answer, "met": met}), reasoning=thought)


# Each leaves most tools out, or a small model gives every tool to every agent.
PLANS = (
    *_plan(
        _PHONE,
        "Look up the weather in Oslo and text it to me.",
        "To fetch: the weather, with get_weather. To work out: nothing. To do: text it, with send_text.",
        ("Finder", [], "researcher", "Look up the weather in Oslo.", ["get_weather"]),
        ("Sender", ["Finder"], "assistant", "Text the weather.", ["send_text"]),
    ),
    *_plan(
        _PHONE,
        "Who wrote Hamlet?",
        "To fetch: nothing, as it is well known. To work out: nothing. To do: nothing.",
        ("Thinker", [], "expert", "Who wrote Hamlet?", []),
    ),
    *_plan(
        _PHONE,
        "Count the vowels in Mississippi.",
        "To fetch: nothing. To work out: a count that is too hard by head, with make_tool. To do: nothing.",
        ("Coder", [], "programmer", "Count the vowels in Mississippi.", ["make_tool"]),
    ),
    *_plan(
        _PHONE,
        "Text Sam that I am late.",
        "To fetch: nothing. To work out: nothing. To do: text Sam, with send_text.",
        ("Worker", [], "assistant", "Text Sam that I am late.", ["send_text"]),
    ),
)

MORE_PLANS = (
    *_plan(
        _OFFICE,
        "Make a tool that reverses a word, and try it on garden.",
        "To fetch: nothing. To work out: the reversed word, with make_tool. To do: nothing.",
        ("Coder", [], "programmer", "Make a tool that reverses a word, and try it on garden.", ["make_tool"]),
    ),
    *_plan(
        _OFFICE,
        "I had 20 eggs and used 2 a day for 3 days. How many have I now?",
        "To fetch: nothing. To work out: a sum, with calculate. To do: nothing.",
        ("Solver", [], "expert", "I had 20 eggs and used 2 a day for 3 days. How many have I now?", ["calculate"]),
    ),
    *_plan(
        _OFFICE,
        "Open rota.xls and tell me who works today.",
        "To fetch: what rota.xls holds, with open_sheet. To work out: who works, by head. To do: nothing.",
        ("Reader", [], "assistant", "Open rota.xls and say who works today.", ["open_sheet"]),
    ),
    *_plan(
        _OFFICE,
        "Put the lowest mark of term.xls into low.xls.",
        "To fetch: what term.xls holds, with open_sheet. To work out: the lowest mark, by head. "
        "To do: save it, with store_sheet.",
        ("Reader", [], "analyst", "Read term.xls, and say the lowest mark.", ["open_sheet"]),
        ("Saver", ["Reader"], "assistant", "Save that mark in low.xls.", ["store_sheet"]),
    ),
)

VERDICTS = (
    *_verdict(
        "Look up the weather in Oslo and text it to me.",
        'Called get_weather({"city": "Oslo"}): Snow\nSaid: It snows in Oslo.',
        "To fetch: the weather, and get_weather gave it. To do: text it, but no call did.",
        "It snows in Oslo, but no text was sent.",
        met=False,
    ),
    *_verdict(
        "Who wrote Hamlet?",
        "Said: Shakespeare.",
        "To fetch: nothing. To do: nothing. The answer is Shakespeare.",
        "Shakespeare wrote Hamlet.",
        met=True,
    ),
    *_verdict(
        "Text me the lines of rota.xls.",
        'Called send_text({"text": "lines of rota.xls"}): Sent.\nSaid: I sent them.',
        "To fetch: what rota.xls holds, but no call read it. To do: text it, but send_text got a made-up text.",
        "A text was sent, but without the lines of rota.xls.",
        met=False,
    ),
    *_verdict(
        "Find the top song and play it.",
        'Called find_song({"rank": 1}): Blue Sky\nCalled play_song({"title": "Blue Sky"}): Playing.\nSaid: Done.',
        "To fetch: the top song, and find_song gave it. To do: play it, and play_song did.",
        "The top song is Blue Sky, and it is playing.",
        met=True,
    ),
)
