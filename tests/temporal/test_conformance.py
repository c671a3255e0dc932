"""One suite for both runtimes: every test here runs locally, and on a real Temporal server."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import date
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from microcrew import Agent, Budget, BudgetError, Crew, Loop, Map, RunError, Store, Usage, When, events, step, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user
from tests.model_server import error
from tests.temporal.cluster import wait_until

pytestmark = pytest.mark.usefixtures("small_chunks")


class Mood(Enum):
    GLAD = "glad"


class Section(BaseModel):
    title: str
    due: date


class Outline(BaseModel):
    sections: list[Section]


@dataclass(frozen=True)
class Draft:
    title: str
    mood: Mood


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def after_tool(first):
    """A script that makes a call, and then answers with its result."""
    return lambda request: request.messages[-1].content if request.messages[-1].role == "tool" else first(request)


def failure_of(crew, *inputs, **options):
    with pytest.raises(RunError) as raised:
        crew.run(*inputs, **options)
    return raised.value


def test_a_chain_with_tools_gives_its_result_events_report_and_hand_overs(engine_for, tmp_path):
    llm = ScriptedLLM({"Adder": [(call("add", a=1, b=2), call("add", a=3, b=4)), "3 and 7"], "Teller": "Told é"})
    seen = []
    with Crew(llm=llm, on_event=seen.append) as crew:
        teller = Agent("Adder", "You add.", "Add for {who}.", tools=add) >> Agent("Teller", "", "Tell it.")
    result = crew.run({"who": "Ann"}, engine=engine_for(crew))

    assert (result.status, result.output, result.usage.requests) == ("done", "Told é", 3)
    assert [record.result for record in result["Adder"].tool_calls] == ["3", "7"]
    assert [m.role for m in result["Adder"].messages] == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert result["Adder"].usage + result["Teller"].usage == result.usage
    assert [event.kind for event in seen if event.node != "Adder"] == [
        *("run_started", "node_started", "model_started", "model_finished", "node_finished", "run_finished")
    ]
    assert {event.run_id for event in seen} == {result.run_id}
    assert "3 and 7" in teller.context
    assert "3 and 7" in result.report(tmp_path / "run.html").read_text(encoding="utf-8")


def test_conditions_and_loops_choose_what_runs(engine_for):
    llm = ScriptedLLM({"Judge": "Yes.", "Writer": ["rough", "good", "never"]})
    with Crew(llm=llm) as crew:
        judge = Agent("Judge", "", "Write it?", output=Literal["yes", "no"])
        with Loop(until=lambda text: text == "good", max_rounds=5, name="polish") as loop:
            Agent("Writer", "", "Write.")
        judge >> When("yes") >> loop
        judge >> When("no") >> Agent("Refuser", "", "Decline.")
    result = crew.run(engine=engine_for(crew))

    assert (result.output, result["polish"].rounds, result["Refuser"].status) == ("good", 2, "skipped")


@pytest.mark.parametrize("count", [2, 7])
def test_typed_values_keep_their_types_through_inputs_steps_and_maps(engine_for, count):
    sections = [Section(title=f"s{n}", due=date(2030, 1, n + 1)) for n in range(count)]
    with Crew(llm=ScriptedLLM([Outline(sections=sections)])) as crew:
        planner = Agent("Planner", "", "Plan.", output=Outline)
        with Map(over=lambda outline: outline.sections) as each:

            @step
            def draft(section, *, moods) -> Draft:
                return Draft(f"{section.title} {section.due.day}", moods[1, 2])

        @step
        def collect(drafts) -> tuple[Draft, set[int]]:
            return drafts[-1], {len(drafts)}

        planner >> each >> collect
    result = crew.run({"moods": {(1, 2): Mood.GLAD}}, engine=engine_for(crew))

    assert result.output == (Draft(f"s{count - 1} {count}", Mood.GLAD), {count})
    assert result["Planner"].output == Outline(sections=sections)
    assert result["draft"].output == [Draft(f"s{n} {n + 1}", Mood.GLAD) for n in range(count)]


def test_nested_maps_and_agents_as_tools_count_for_the_run(engine_for):
    script = {"Boss": after_tool(lambda request: call("Clerk", message="go")), "Clerk": lambda r: str(r.path[1:4:2])}
    clerk = Agent("Clerk", "", "Help.")
    with Crew(llm=ScriptedLLM(script), max_concurrency=2) as crew, Map(over="rows", name="rows"), Map(name="cells"):
        Agent("Boss", "", "Delegate {item}.", tools=clerk)
    result = crew.run({"rows": [[0], [], [0, 1, 2, 3], [0]]}, engine=engine_for(crew))

    assert result.output == [["(0, 0)"], [], ["(2, 0)", "(2, 1)", "(2, 2)", "(2, 3)"], ["(3, 0)"]]
    assert result.usage.requests == result["rows"].usage.requests == 18


def test_max_concurrency_holds_over_a_map_and_the_branch_beside_it(engine_for):
    running, peaks = set(), []

    async def reply(request):
        running.add(request.path)
        peaks.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(request.path)
        return "ok"

    with Crew(llm=ScriptedLLM(reply), max_concurrency=3) as crew:
        with Map(over="items"):
            Agent("Each", "", "Do {item}.")
        Agent("A", "", "Go.") >> Agent("B", "", "Go.") >> Agent("C", "", "Go.")
    crew.run({"items": list(range(12))}, engine=engine_for(crew))

    assert len(peaks) == 15
    assert 2 <= max(peaks) <= 3


def test_a_failure_skips_its_descendants_and_resuming_pays_only_for_the_rest(engine_for):
    llm, broken = ScriptedLLM(lambda request: "ok"), [True]
    with Crew(llm=llm) as crew:
        with Map(over="items", name="each") as each:

            @step
            def check(text, *, item):
                if item == 3 and broken:
                    raise KeyError("three")
                return item

            Agent("Each", "", "Do {item}.") >> check
        each >> Agent("After", "", "Sum up.")
        Agent("Beside", "", "Go.")
    engine = engine_for(crew)
    failure = failure_of(crew, {"items": list(range(5))}, engine=engine)

    assert str(failure) == "each[3] / check failed: KeyError: 'three'"
    assert isinstance(failure.__cause__, KeyError)
    assert failure.result["each"].output == [0, 1, 2, None, 4]
    assert (failure.result["After"].status, failure.result["Beside"].status) == ("skipped", "done")

    broken.clear()
    result = crew.run(resume=failure.result, engine=engine)
    assert (result.usage.requests, len(llm.requests)) == (1, 7)
    assert (result["Each"].reused, result["After"].reused) == (True, False)


def test_resume_repeats_only_what_changed_or_is_named(engine_for):
    llm = ScriptedLLM(lambda request: "ok")
    with Crew(llm=llm) as crew:
        last = Agent("A", "", "One.") >> Agent("B", "", "Two.") >> Agent("C", "", "Three.")
    engine = engine_for(crew)
    first = crew.run(engine=engine)
    again = crew.run(resume=first, engine=engine)
    assert (again.usage, again["C"].reused) == (Usage(), True)

    last.task_description = "Four."
    crew.run(resume=again, rerun=["A"], engine=engine_for(crew))
    assert [request.agent for request in llm.requests] == ["A", "B", "C", "A", "C"]


def test_replies_that_led_nowhere_are_asked_for_again(engine_for):
    with Crew(llm=ScriptedLLM(["no"] * 4 + ["4"])) as crew:
        Agent("Counter", "", "Count.", output=int)
    engine = engine_for(crew)

    assert crew.run(resume=failure_of(crew, engine=engine).result, engine=engine).output == 4


@pytest.mark.parametrize(("budget", "requests"), [(Budget(requests=5), [5]), (Budget(tokens=20), range(3, 7))])
def test_a_budget_holds_over_a_whole_map(engine_for, budget, requests):
    llm = ScriptedLLM(lambda request: "one two three four five")
    with Crew(llm=llm, budget=budget, max_concurrency=2) as crew:
        with Map(over="items"):
            Agent("Each", "", "Do {item}.")
        Agent("Beside", "", "Go on.")
    failure = failure_of(crew, {"items": list(range(12))}, engine=engine_for(crew))

    assert isinstance(failure.__cause__, BudgetError)
    assert str(failure).count("reached its budget") == 1
    assert "more" not in str(failure)
    assert failure.result.usage.requests == len(llm.requests) in requests


@pytest.mark.parametrize(("limits", "message"), [((1, None), "budget of 1 seconds"), ((None, 1), "timeout of 1 s")])
def test_time_limits_end_a_call_that_hangs(engine_for, limits, message):
    with Crew(llm=ScriptedLLM(lambda request: asyncio.sleep(5)), budget=Budget(seconds=limits[0])) as crew:
        Agent("Slow", "", "Think.", timeout=limits[1])

    assert message in str(failure_of(crew, engine=engine_for(crew)))


def test_only_the_models_layer_retries(engine_for, model_server):
    model_server.reply = [error(503, "busy"), "fine", error(400, "bad request")]
    seen = []
    with Crew(llm=model_server.llm(), on_event=seen.append) as crew:
        Agent("A", "", "One.") >> Agent("B", "", "Two.")
    failure = failure_of(crew, engine=engine_for(crew))

    assert "bad request" in str(failure)
    assert len(model_server.requests) == 3
    assert [event.node for event in seen if isinstance(event, events.Retrying)] == ["A"]


def test_questions_pause_the_run_and_answers_resume_it(engine_for):
    sent = []

    @tool(approve=True)
    def send(number: int):
        sent.append(number)

    script = {"Sender": after_tool(lambda r: call("send", number=r.path[1])), "Beside": "ok"}
    script["Asker"] = after_tool(lambda request: call("ask_user", question="Which colour?"))
    with Crew(llm=ScriptedLLM(script), on_question=lambda question: None) as crew:
        with Map(over="items"):
            Agent("Sender", "", "Send {item}.", tools=send)
        Agent("Asker", "", "Ask.", tools=ask_user)
        Agent("Beside", "", "Go.")
    engine = engine_for(crew)
    paused = crew.run({"items": list(range(4))}, engine=engine)
    assert (paused.status, paused["Beside"].status, len(paused.questions), sent) == ("paused", "done", 5, [])

    *approvals, colour = sorted(paused.questions, key=lambda question: question.text)
    answers = {colour.id: "red", approvals[0].id: True, approvals[1].id: False}
    paused = crew.run(resume=paused, answers=answers, engine=engine)
    assert sorted(paused.questions, key=lambda question: question.text) == approvals[2:]

    result = crew.run(resume=paused, answers={question.id: True for question in approvals[2:]}, engine=engine)
    assert (result["Asker"].output, sorted(sent), result.usage.requests) == ("red", [0, 2, 3], 2)
    assert "refused" in result["Sender"].output[1]


def test_on_question_answers_on_the_calling_thread_while_the_run_goes_on(engine_for):
    llm = ScriptedLLM(after_tool(lambda request: call("ask_user", question=f"Item {request.path[1]}?")))
    with (
        Crew(llm=llm, on_question=lambda q: f"{q.text} {threading.current_thread().name}") as crew,
        Map(over="items"),
    ):
        Agent("Asker", "", "Ask about {item}.", tools=ask_user)
    result = crew.run({"items": list(range(4))}, engine=engine_for(crew))

    assert result.output == [f"Item {n}? {threading.current_thread().name}" for n in range(4)]


def test_leaving_a_stream_cancels_the_calls_in_flight_and_keeps_the_rest(engine_for):
    hanging, cancelled = [], []

    async def reply(request):
        if request.agent == "Each" and not cancelled:
            hanging.append(request)
            try:
                await asyncio.sleep(30)
            finally:
                cancelled.append(request)
        return "ok"

    with Crew(llm=ScriptedLLM(reply)) as crew:
        first = Agent("First", "", "Go.")
        with Map(over="items") as each:
            Agent("Each", "", "Do {item}.")
        first >> each
    engine = engine_for(crew)
    stream = crew.stream({"items": list(range(4))}, engine=engine)
    assert next(event for event in stream if isinstance(event, events.TextDelta)).text == "ok"
    next(event for event in stream if event.node == "Each")
    wait_until(lambda: len(hanging) == 4)
    stream.close()
    wait_until(lambda: len(cancelled) == 4, seconds=20)

    assert (crew.last_result.status, crew.last_result.usage.requests) == ("cancelled", 1)
    result = crew.run(resume=crew.last_result, engine=engine)
    assert (result.output, result["First"].reused) == (["ok"] * 4, True)


def test_a_session_and_a_store_keep_what_was_said(engine_for, tmp_path):
    llm = ScriptedLLM(["Hello, Ann.", "Ann."])
    with Crew(llm=llm, store=tmp_path / "runs.db") as crew:
        Agent("Host", "", "Answer.")
    engine = engine_for(crew)
    crew.run("I am Ann.", session="s", engine=engine)
    result = asyncio.run(crew.arun("Who am I?", session="s", engine=engine))

    assert "Hello, Ann." in llm.requests[1].prompt
    with Store(tmp_path / "runs.db") as store:
        assert [run.status for run in store.runs("s")] == ["done", "done"]
        assert store.events(result.run_id)[-1].output == "Ann."


def test_a_long_session_is_summarised_and_an_early_result_can_be_recalled(engine_for, tmp_path):
    def order(number: int) -> str:
        """Look an order up."""
        return f"Parcel {number} has the code ZX-{number}441. " + "It is on its way. " * 100

    def reply(request):
        last = request.messages[-1]
        if last.content.endswith("Write the summary alone."):
            return "Orders were looked up."
        if last.role == "tool":
            return last.content if last.name == "recall" else "It is on its way, and should be there soon. " * 8
        return call("order", number=int(last.content)) if last.content.isdigit() else call("recall", query="Parcel 1")

    llm = ScriptedLLM(reply)
    with Crew(llm=llm, store=tmp_path / "runs.db") as crew:
        Agent("Host", "", "{message}", tools=order, context_tokens=1500)
    engine = engine_for(crew)
    for number in range(1, 9):
        crew.run(str(number), session="s", engine=engine)
    result = crew.run("What was the first code?", session="s", engine=engine)

    assert "ZX-1441" in result.output
    assert "Orders were looked up." in llm.requests[-2].prompt and "ZX-1441" not in llm.requests[-2].prompt
