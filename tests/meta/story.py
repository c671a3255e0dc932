"""Replies for a scripted planner, tool maker and judge."""

from microcrew.meta import MetaAgent
from microcrew.testing import ScriptedLLM

MET = {"answer": "All done.", "met": True}
UNCHECKED = "All done.\n\nUnchecked: no tool confirmed the answer."


def part(name, *tools, after=(), task=""):
    task = task or f"Do part {name}."
    return {"name": name, "role": "helper", "task": task, "tools": list(tools), "depends_on": list(after)}


def plan(*parts):
    return {"agents": list(parts)}


def code(name, body, head=""):
    return (
        f'Here:\n```python\n{head}def {name}(n: int) -> int:\n    """Compute."""\n    {body}\n\nassert {name}(3)\n```'
    )


def meta_with(script, tools=(), **settings):
    return MetaAgent(list(tools), ScriptedLLM({"Judge": MET, **script}), verbose=False, **settings)


def asked(meta, agent):
    return [request for request in meta.llm.requests if request.agent == agent]
