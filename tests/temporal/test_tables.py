"""`each` on a real Temporal server, whose workers know only the crew."""

import pytest

from microcrew import Agent, Crew, Input, Map, RunError, step, tool
from microcrew._tables.each import prepare_rows, split_rows
from microcrew.testing import ScriptedLLM, call

pytestmark = pytest.mark.usefixtures("small_chunks")
ROWS = [{"name": name} for name in "abcdefg"]


def mailing(sent, down=()):
    @tool
    def mail(name: Input[str], sender: Input[str]) -> str:
        """Send the letter."""
        if name in down:
            raise OSError("the line is down")
        sent.append(name)
        return f"{sender} to {name}"

    def reply(request):
        return request.messages[-1].content if request.messages[-1].role == "tool" else call("mail")

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew:
        Agent("Clerk", "", "Write to {name}.", tools=mail)
    return crew


@pytest.mark.slow
def test_a_trial_then_the_rest_then_the_failed_row_with_no_effect_repeated(on_temporal):
    sent, down = [], {"f"}
    crew = mailing(sent, down)
    options = {"inputs": {"sender": "Zoë"}, "key": "name", "tolerate": 1, "engine": on_temporal(crew)}
    trial = crew.each(ROWS, limit=2, **options)
    assert (sorted(sent), trial.estimate.requests) == (["a", "b"], 10)
    table = crew.each(ROWS, resume=trial, **options)
    assert (table.status, [failure.index for failure in table.failures]) == ("done", [5])
    down.clear()
    table = crew.each(ROWS, run_id=table.result.run_id, **options)
    assert [row["output"] for row in table.rows] == [f"Zoë to {row['name']}" for row in ROWS]
    assert sorted(sent) == list("abcdefg")


def test_an_agent_runs_a_table_that_is_larger_than_a_payload(on_temporal):
    agent = Agent("Counter", "", "Greet {name}.", llm=ScriptedLLM(lambda request: request.prompt))
    crew = Crew("Counter")  # as `microcrew worker` wraps it
    crew.add_agent(agent)
    rows = [row | {"text": "x" * 310_000} for row in ROWS]
    table = agent.each(rows, engine=on_temporal(crew), verbose=False)
    assert [row["output"] for row in table.rows] == [f"Greet {row['name']}." for row in ROWS]


def test_the_rows_of_an_evaluation_run_there_too(on_temporal):
    sent = []
    crew = mailing(sent)
    run = prepare_rows(crew, ROWS[:1] * 4, "cases", tolerate=1.0, shared={"sender": "Li"}, salts="wxyz")
    run.engine = on_temporal(crew)
    assert [row.result().output for row in split_rows(run.run())] == ["Li to a"] * 4


@pytest.mark.slow
def test_large_results_that_land_together_end_with_advice_that_helps(on_temporal, monkeypatch):
    monkeypatch.setattr("microcrew.temporal.workflow.CHUNK", 100)
    with Crew(verbose=False) as crew, Map(over="numbers"):
        step(lambda number: "x" * 1_800_000, name="large")
    with pytest.raises(RunError, match="pass paths or ids"):
        crew.run({"numbers": list(range(32))}, engine=on_temporal(crew))
