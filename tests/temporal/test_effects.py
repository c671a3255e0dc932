"""Approvals, deps and budgets on Temporal."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from microcrew import Agent, Budget, ConfigError, Crew, Input, Map, RunError, call_id, step, tool
from microcrew.testing import ScriptedLLM, call
from tests.temporal.cluster import histories, wait_until, worker_process


def calls_then_done(one):
    return ScriptedLLM(lambda request: "Done." if request.messages[-1].role == "tool" else one)


def test_deps_edits_and_rows_work_as_they_do_here(on_temporal, run_id):
    paid = []

    @tool(approve=lambda euros: euros > 10)
    def pay(euros: int, item: Input[dict], token: Input[str]):
        paid.append((euros, item["due"], token, call_id()))

    settings = {"deps": {"token": "tok-123"}, "verbose": False, "on_question": lambda _: None}
    with Crew(llm=calls_then_done(call("pay", euros=40)), **settings) as crew, Map(over="rows"):
        Agent("Clerk", "", "Pay {item.due}.", tools=pay)
    engine, row = on_temporal(crew), {"due": date(2027, 1, 2)}
    (question,) = crew.run({"rows": [row]}, engine=engine, run_id=run_id).questions
    assert question.item == {"due": "2027-01-02"}

    done = crew.run(engine=engine, run_id=run_id, answers={question.id: question.edit(euros=20)})
    crew.run({"rows": [row | {"city": "Oslo"}]}, engine=engine, resume=done)
    assert [one[:3] for one in paid] == [(20, date(2027, 1, 2), "tok-123")]
    assert "tok-123" not in str(histories(engine, run_id))
    with pytest.raises(ConfigError, match="the crew that the workers load"):
        crew.run(engine=engine, deps={"token": "other"})


def test_a_run_inside_a_step_counts_and_an_answer_renews_no_budget(on_temporal, run_id):
    other = Agent("Other", "", "Think.", llm=ScriptedLLM(lambda request: "Thought."))
    with Crew(llm=calls_then_done(call("pay")), budget=Budget(requests=3), verbose=False) as crew:
        clerk = Agent("Clerk", "", "Pay.", tools=tool(lambda: None, name="pay", approve=True))
        step(lambda: [other.run(verbose=False) for _ in range(2)], name="think") >> clerk
    crew.on_question, engine = lambda _: None, on_temporal(crew)
    paused = crew.run(engine=engine, run_id=run_id)
    assert paused.usage.requests == 3
    with pytest.raises(RunError, match="budget of 3 requests"):
        crew.run(engine=engine, run_id=run_id, answers={paused.questions[0].id: True})


APP = """
import os
from microcrew import Agent, Crew, tool
from microcrew.testing import ScriptedLLM, call

@tool(approve=True)
def pay():
    with open("paid", "a") as paid:
        paid.write("once ")
    os.kill(os.getpid(), 9)

llm = ScriptedLLM(lambda request: "Done." if request.messages[-1].role == "tool" else call("pay"))
with Crew(llm=llm, verbose=False, on_question=lambda question: None if question.in_doubt else True) as crew:
    Agent("Clerk", "", "Pay.", tools=pay)
"""


@pytest.mark.slow
def test_an_approved_call_whose_worker_died_is_in_doubt(temporal, run_id, tmp_path):
    app = tmp_path / "desk.py"
    app.write_text(APP)
    crew = runpy.run_path(str(app))["crew"]
    with worker_process(app, temporal) as first, ThreadPoolExecutor() as pool:
        running = pool.submit(crew.run, engine=temporal, run_id=run_id)
        wait_until(lambda: first.poll() is not None)
        with worker_process(app, temporal):
            (question,) = running.result().questions
            assert question.in_doubt
            assert crew.run(engine=temporal, run_id=run_id, answers={question.id: False}).status == "done"
    assert (tmp_path / "paid").read_text() == "once "
