"""A very long run's events are compressed in memory, and nobody can tell."""

import threading

import pytest

from microcrew import Agent, Crew, Map, step
from microcrew._core import trace
from microcrew.testing import ScriptedLLM, call


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(trace, "MAX_PLAIN", 10)
    monkeypatch.setattr(trace, "BLOCK", 7)


def test_a_long_runs_result_and_report_are_whole(tmp_path):
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    def reply(request):
        last = request.messages[-1]
        return f"{last.content} \N{SNOWMAN}" if last.role == "tool" else call("double", number=int(last.content))

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Map(over="rows"):
        Agent("Doubler", "", "{item}", tools=double)
    result = crew.run({"rows": list(range(30))})

    assert result["Doubler"].output == [f"{2 * number} \N{SNOWMAN}" for number in range(30)]
    assert [one.arguments for one in result["Doubler"].tool_calls] == [{"number": number} for number in range(30)]
    assert (result["Doubler"].usage, result["Doubler"].usage.cost) == (result.usage, 0)
    assert "58 \N{SNOWMAN}" in result.report(tmp_path / "report.html").read_text(encoding="utf-8")


def test_an_output_is_the_very_object_that_its_step_gave():
    locks = [threading.Lock() for _ in range(30)]  # which can be neither copied nor pickled
    with Crew(verbose=False) as crew, Map(over="rows"):
        step(lambda number: (locks[number], number), name="pick")
    outputs = crew.run({"rows": list(range(30))})["pick"].output
    assert outputs == [(lock, number) for number, lock in enumerate(locks)]
