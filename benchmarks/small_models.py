"""How well a model uses tools: python benchmarks/small_models.py benchmarks/data/held_out.jsonl

Each line of the file is a task with `id`, `task`, `tools` (name, description and parameters) and either of:

- `expected`: the right first call, as `name` and `arguments`. The run ends after that call.
- `calls`: every call that the task takes, in order, each with the `result` that it gives; and `answer`: texts of which
  the final answer must hold one (any answer will do if there are none). One call more or fewer is a miss.

Each argument lists its accepted values, where "" means that it may be left out. Texts compare without case, spaces or
punctuation.
"""

import argparse
import json
import re
import time
from collections import defaultdict
from pathlib import Path

from microcrew import Agent, Budget, Crew, Tool

BACKSTORY = "You are a careful assistant at a small firm. You get things done and report briefly."
KINDS = ("no tool fits", "stops when done", "two steps")  # by the number of calls


def bare(text):
    return re.sub(r"[\W_]", "", text.casefold())


def same(value, accepted):
    if isinstance(accepted, dict):
        return isinstance(value, dict) and fits(value, accepted)
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(same, value, accepted))
    if isinstance(accepted, str):
        return isinstance(value, str) and bare(value) == bare(accepted)
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def fits(arguments, accepted):
    return arguments.keys() <= accepted.keys() and all(
        any(same(arguments[name], value) for value in values) if name in arguments else "" in values
        for name, values in accepted.items()
    )


def matches(name, arguments, expected):
    return name == expected["name"] and fits(arguments, expected["arguments"])


def stand_in(spec, calls):
    """A tool that gives the task's result to the right arguments alone."""

    def run(**arguments):
        return next((call["result"] for call in calls if matches(spec["name"], arguments, call)), "Nothing found.")

    return Tool(**spec, fn=run)


def attempt(task, llm, backstory):
    """The calls that an agent makes for a task, and its answer."""
    tools = [stand_in(spec, task.get("calls", [])) for spec in task.get("tools", [])]
    requests = len(task.get("calls", [])) + 1
    with Crew(llm=llm, budget=Budget(requests=requests), verbose=False) as crew:
        Agent("Assistant", backstory, task["task"], tools=tools, output=bool if "met" in task else None)
    replies = [event.reply.message for event in crew.stream() if event.kind == "model_finished"]
    calls = [(call.name, call.arguments) for reply in replies for call in reply.tool_calls]
    return calls, replies[-1].content


def passes(task, calls, answer):
    if "met" in task:
        return answer == json.dumps(task["met"])
    if "expected" in task:
        return bool(calls) and matches(*calls[0], task["expected"])
    if "calls" not in task:
        return calls[0][0] == "ask_user" if calls else answer.endswith("?")
    return (
        len(calls) == len(task["calls"])
        and all(matches(*call, expected) for call, expected in zip(calls, task["calls"], strict=True))
        and bool(answer)
        and any(bare(text) in bare(answer) for text in task["answer"] or [""])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llm", default="local")
    parser.add_argument("--backstory", default=BACKSTORY)
    options = parser.parse_args()
    lines = [line for file in options.files for line in file.read_bytes().splitlines() if line.strip()]
    scores = defaultdict(list)
    for task in map(json.loads, lines):
        began = time.perf_counter()
        calls, answer = attempt(task, options.llm, options.backstory)
        right = passes(task, calls, answer)
        scores[task.get("kind", "first call")].append(right)
        print(
            "ok  " if right else "MISS",
            task["id"],
            f"{time.perf_counter() - began:.0f} s",
            calls,
            repr(answer),
            flush=True,
        )
    for kind, results in scores.items():
        print(f"{kind}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    main()
