"""How well a model uses tools: python benchmarks/small_models.py benchmarks/data/held_out.jsonl

Each line of the file is a task with `id`, `kind`, `task`, `tools` (name, description and parameters) and one of:

- `expected`: the right first call, as `name` and `arguments`. The run ends after that call.
- `calls`: every call that the task takes, in order, each with the `result` that it gives; and `answer`: texts of which
  the final answer must hold one (any answer will do if there are none). One call more or fewer is a miss.
- `met`: the right answer to a question of yes or no.
- none of these: a detail is missing, so it must ask for that before it calls anything else.

Each argument lists its accepted values, where "" means that it may be left out. Texts compare without case, spaces or
punctuation.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from microcrew import Agent, Budget, Crew, Tool, step
from microcrew.evals import evaluate

BACKSTORY = "You are a careful assistant at a small firm. You get things done and report briefly."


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


def attempt(*, task, llm):
    """The calls that an agent makes for a task, and its answer."""
    tools = [stand_in(spec, task.get("calls", [])) for spec in task.get("tools", [])]
    requests = len(task.get("calls", [])) + 1
    with Crew(llm=llm, budget=Budget(requests=requests), verbose=False) as crew:
        Agent("Assistant", BACKSTORY, task["task"], tools=tools, output=bool if "met" in task else None)
    replies = [event.reply.message for event in crew.stream() if event.kind == "model_finished"]
    calls = [[call.name, call.arguments] for reply in replies for call in reply.tool_calls]
    return {"calls": calls, "answer": replies[-1].content}


def score(result, case):
    task, calls, answer = case["task"], result.output["calls"], result.output["answer"]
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
    parser.add_argument("file", type=Path)
    parser.add_argument("--llm", default="local")
    parser.add_argument("--kind", action="append", help="only the tasks of this kind")
    parser.add_argument("--store", help="a file in which to keep finished tasks, to go on after an interrupt")
    options = parser.parse_args()
    kinds = defaultdict(list)
    for line in filter(bytes.strip, options.file.read_bytes().splitlines()):
        task = json.loads(line)
        kinds[task.get("kind", "first call")].append({"task": task, "llm": options.llm})

    for kind in options.kind or kinds:
        # Each task brings its own tools, so its agent is made inside a step.
        with Crew(kind, max_concurrency=1) as crew:
            step(attempt)
        evaluation = evaluate(crew, kinds[kind], score, store=options.store, verbose=False)
        for case in evaluation.cases:
            if not case.score:
                print(f"  missed {case.inputs['task']['id']}: {case.error or case.result.output}")
        low, high = evaluation.interval
        right = sum(case.score for case in evaluation.cases)
        print(f"{kind}: {right:.0f} of {len(evaluation.cases)} (95% interval {low:.0%} to {high:.0%})", flush=True)


if __name__ == "__main__":
    main()
