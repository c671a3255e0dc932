"""What is out of the ordinary in a run shows wherever the run does."""

import io
import time

import pytest

from microcrew import Agent, Crew, Loop, Map, events, step, tool
from microcrew._core.trace import Trace
from microcrew.testing import ScriptedLLM, call
from microcrew.views.console import Console
from microcrew.views.plot import draw
from microcrew.views.progress import COLOURS
from microcrew.views.report import write_report


@pytest.fixture
def views(capsys, tmp_path):
    def of(result):
        report = result.report(tmp_path / "run.html").read_text("utf-8")
        return {
            "console": capsys.readouterr().out,
            "picture": result.plot().source,
            "notebook": result._repr_html_(),
            "report": report.partition("</style>")[2],
        }

    return of


def lacking(words, shown):
    return [name for name, text in shown.items() if words not in text]


def pay(euros: int) -> str:
    return f"paid {euros}" + ", with thanks" * 10


def test_a_loop_whose_condition_was_never_met_is_not_green(views):
    with Crew() as crew, Loop(until=lambda said: said == "yes", name="revise"):
        step(lambda: "no", name="judge")
    shown = views(crew.run())
    assert lacking("condition not met", shown) == []
    assert "! revise  cut short" in shown["console"]
    assert COLOURS["cut short"][0] in shown["picture"]


@pytest.mark.parametrize("until", [None, lambda said: said == "no"])
def test_a_loop_that_was_satisfied_or_has_no_condition_is_done(views, until):
    with Crew() as crew, Loop(until=until, max_rounds=1):
        step(lambda: "no", name="judge")
    assert len(lacking("cut short", views(crew.run()))) == 4


@pytest.mark.parametrize("items", [1, 12])
def test_an_answer_that_was_cut_short_says_so_also_when_it_is_reused(views, items):
    llm = ScriptedLLM(lambda request: call("pay", euros=1) if request.tools else "So far, so good.")
    with Crew(llm=llm) as crew, Map(over="items"):
        Agent("A", "", "Pay {item}.", tools=pay, max_rounds=1)
    first = crew.run({"items": list(range(items))})
    assert lacking(f"{items} cut short", views(first)) == []
    assert lacking(f"{items} cut short", views(crew.run(resume=first))) == []


def test_an_edited_call_is_one_call(views):
    with Crew(llm=ScriptedLLM([call("pay", euros=200), "ok"]), on_question=lambda asked: asked.edit(euros=20)) as crew:
        Agent("A", "", "Pay.", tools=tool(pay, approve=True))
    shown = views(crew.run())
    assert lacking("edited", shown) == []
    assert "A  edited to pay(euros=20)" in shown["console"]
    assert shown["report"].count('<i class="tool" title="pay') == 1


def test_a_call_in_doubt(views):
    @tool(approve=True, timeout=0.01)
    def send() -> None:
        time.sleep(0.2)

    llm = ScriptedLLM([call("send"), call("send")])
    with Crew(llm=llm, on_question=lambda asked: None if asked.in_doubt else True) as crew:
        Agent("A", "", "Send.", tools=send)
    assert lacking("call in doubt", views(crew.run())) == []


def test_a_summary_shows_with_its_prompt_and_counts_in_its_agents_cost(views):
    def reply(request):
        if "Summarise it for yourself" in request.prompt:
            return "Many were paid."
        number = next(numbers)
        return call("pay", euros=number) if number < 60 else "ok"

    numbers = iter(range(100))
    with Crew(llm=ScriptedLLM(reply)) as crew:
        Agent("A", "", "Pay.", tools=pay, max_rounds=100, context_tokens=1000)
    result = crew.run()
    shown = views(result)
    assert lacking("summarise", shown) == []
    assert "A  summarises: Many were paid." in shown["console"]
    assert "Summarise it for yourself" in shown["report"]
    assert "as shortened to make room" in shown["report"]
    assert f"<small>{result.usage.requests} requests" in shown["report"]


def test_a_day_long_wait_for_a_batch_is_a_screenful(tmp_path):
    with Crew(llm=ScriptedLLM(["ok"]), verbose=False) as crew:
        Agent("A", "", "Go.")
    past = list(crew.stream())[:3]
    for seconds in range(0, 86_401, 60):
        news = ("groq:m", 2, 2000, seconds // 60, 3, seconds, "in_progress")
        past.append(events.BatchWaiting(past[0].run_id, None, past[0].time + seconds, (), *news))
    console, trace = Console(log := io.StringIO()), Trace(past)
    for event in past:
        console(event)
    assert log.getvalue().count("Ctrl-C is safe") == 1
    assert "Wave 2 · groq:m · in progress · 4 of 2,000 requests done · 3 failed · 4 min 0 s old" in log.getvalue()
    assert log.getvalue().count("\n") < 60
    for shown in (draw(trace.graph, trace).source, write_report(trace, tmp_path / "run.html").read_text("utf-8")):
        assert "1,440 of 2,000 requests done" in shown
