"""What the planner, its workers, the tool maker and the judge are told. Short, since a small model must follow it."""

from __future__ import annotations

from collections.abc import Mapping

from microcrew.records.values import clip
from microcrew.tools.tool import Tool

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


def toolmaker(others: Mapping[str, Tool], packages: bool) -> str:
    rules = [
        "You write one Python function, with type hints and a docstring, that returns its result. "
        "After it, call it on two example inputs. Reply with one code block, like this:",
        '```python\ndef double(number: int) -> int:\n    """Double a number."""\n    return number * 2\n\n'
        "double(4)\ndouble(-1)\n```",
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
