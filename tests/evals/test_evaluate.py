import asyncio
import enum
import json
import os
import signal
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from microcrew import (
    Agent,
    Budget,
    ConfigError,
    Crew,
    GraphError,
    Human,
    Input,
    Loop,
    Map,
    ModelError,
    Store,
    step,
    tool,
)
from microcrew.errors import ModelUnavailable
from microcrew.evals import aevaluate, evaluate, rubric
from microcrew.testing import ScriptedLLM, call

CASES = [{"word": word, "expected": word.upper()} for word in ("ant", "bee", "cat", "dog")]


def shout(request):
    return request.prompt.split()[-1].upper()


def shouting(reply=shout, **settings):
    llm = ScriptedLLM(reply)
    with Crew("shouting", llm=llm, **settings) as crew:
        Agent("Shouter", "", "Shout {word}")
    return crew, llm


def two_agents(llm, last_task):
    with Crew("two", llm=llm) as crew:
        Agent("First", "", "Think of {word}") >> Agent("Last", "", last_task)
    return crew


def test_each_case_is_scored_and_has_a_result_of_its_own(capsys):
    crew, _ = shouting(lambda request: "?" if "cat" in request.prompt else shout(request))
    scored = evaluate(crew, CASES, verbose=False)
    assert (scored.score, scored.scores, scored.usage.requests) == (0.75, {"score": 0.75}, 4)
    assert [(case.inputs, case.score) for case in scored.cases[1:3]] == [({"word": "bee"}, 1), ({"word": "cat"}, 0)]
    result = scored.cases[1].result
    assert (result.output, result["Shouter"].output, result.usage.requests) == ("BEE", "BEE", 1)
    assert list(result) == ["Shouter"]
    assert capsys.readouterr().out == ""


def test_a_case_sends_what_a_run_of_its_own_would_and_never_the_expected():
    llm = ScriptedLLM(lambda _: "fine")
    with Crew(llm=llm) as crew:
        with Map(over="parts") as parts:
            Agent("Part", "", "Look.")
        with Loop(max_rounds=2) as loop:
            Agent("Whole", "", "Sum up {topic}.")
        seen = step(lambda **inputs: sorted(inputs), name="seen")
        parts >> loop >> seen
    inputs = {"parts": ["a", "b"], "topic": "ants", "message": "Hello"}
    crew.verbose = False
    alone = crew.run(inputs)
    sent, llm.requests = llm.requests, []
    scored = evaluate(crew, [inputs | {"expected": ["message", "parts", "topic"]}], verbose=False)
    assert [request.messages for request in llm.requests] == [request.messages for request in sent]
    assert scored.score == 1
    assert scored.cases[0].result["Part"].output == ["fine", "fine"]
    assert crew.last_result is alone
    with pytest.raises(GraphError, match="mentions {expected}"):
        evaluate(Agent("Cheat", "", "Say {expected}", llm=llm), CASES)


def test_an_agent_is_evaluated_alone_with_its_crews_model_and_no_crew_is_changed():
    crew = two_agents(ScriptedLLM(shout), "Go on.")
    with Crew() as open_one:
        assert evaluate(crew.agents[0], CASES, {"same": lambda *_: 1, "judged": rubric("?")}, verbose=False).score == 1
    assert (open_one.agents, crew.name, crew.last_result) == ([], "two", None)
    assert crew.agents[0].dependents == [crew.agents[1]]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(BaseModel):
    x: int


@pytest.mark.parametrize(
    ("kind", "reply", "right", "wrong"),
    [
        (None, "4", 4, "four"),
        (int, "3", "3", "4"),
        (float, "0.5", ".50", 1),
        (bool, "true", "TRUE", "no"),
        (Colour, "red", "red", "blue"),
        (date, '"2026-01-02"', "2026-01-02", "2026-01-03"),
        (Point, '{"x": 1}', '{"x":1}', {"x": 2}),
        (list[Point], '[{"x": 1}]', '[{"x": 1}]', "[]"),
        (int | None, "null", "", "0"),
    ],
)
def test_expected_is_read_as_the_outputs_type(kind, reply, right, wrong):
    agent = Agent("A", "", "Go.", llm=ScriptedLLM(lambda _: reply), output=kind)
    scored = evaluate(agent, [{"expected": right}, {"expected": wrong}], verbose=False)
    assert [(case.score, case.error) for case in scored.cases] == [(1, ""), (0, "")]


def test_an_expected_that_is_not_of_a_steps_type_is_pointed_out():
    with Crew() as crew:
        step(lambda: 1.5)
    assert "'1,5' can't be read as" in evaluate(crew, [{"expected": "1,5"}], verbose=False).cases[0].error


@pytest.mark.parametrize(
    ("kind", "labels", "named"),
    [
        (
            Literal["accounts", "depot"],
            ["depot", "Depot", "shipping"],
            r"'Depot' \(case 2\), 'shipping'.*accounts, dep",
        ),
        (float, ["1,5"], "'1,5'"),
        (Point, [{"z": 1}], "'z'"),
        (Colour, ["red", float("nan")], r"an empty cell \(case 2\)"),
        (None, ["a", ""], "an empty cell"),
    ],
)
def test_an_expected_that_no_output_could_equal_is_named_before_any_call(kind, labels, named):
    llm = ScriptedLLM([])
    with Crew(llm=llm) as crew:
        Agent("First", "", "Go.") >> Agent("Last", "", "Go.", output=kind)
    with pytest.raises(ConfigError, match=named):
        evaluate(crew, [{"expected": label} for label in labels])
    assert not llm.requests


class Order(BaseModel):
    team: str
    due: date
    note: str = ""


@dataclass
class PlainOrder:
    team: str
    due: date
    note: str


class OrderDict(TypedDict):
    team: str
    due: date
    note: str


@pytest.mark.parametrize("kind", [Order, PlainOrder, OrderDict])
def test_an_expected_that_names_some_fields_is_scored_on_those(kind):
    llm = ScriptedLLM(lambda _: {"team": "depot", "due": "2026-01-02", "note": "late"})
    expected = [{"team": "depot"}, '{"due": "2026-01-02", "team": "depot"}', {"team": "depot", "note": "soon"}]
    scored = evaluate(Agent("A", "", "Go.", llm=llm, output=kind), [{"expected": one} for one in expected])
    assert [(case.score, case.error) for case in scored.cases] == [(1, ""), (1, ""), (0, "")]


def test_a_plain_dict_must_be_equal_as_a_whole():
    agent = Agent("A", "", "Go.", llm=ScriptedLLM([{"a": 1, "b": 2}]), output=dict[str, int])
    assert evaluate(agent, [{"expected": {"a": 1}}], verbose=False).score == 0


@pytest.mark.parametrize("as_records", [False, True])
def test_a_frames_empty_cells_are_empty(as_records):
    import pandas as pd

    def cases(**columns):
        return pd.DataFrame(columns).to_dict("records") if as_records else pd.DataFrame(columns)

    llm = ScriptedLLM(lambda _: "ok")
    agent = Agent("A", "", "Say {word}{end}", llm=llm)
    scored = evaluate(agent, cases(word=["a", "b"], end=["!", None], expected=["ok", "ok"]), verbose=False)
    assert ([request.prompt for request in llm.requests], scored.cases[1].inputs["end"]) == (["Say a!", "Say b"], None)
    with pytest.raises(ConfigError, match="Case 2 has only empty inputs"):
        evaluate(agent, cases(word=["a", None], end=["!", None], expected=["ok", "ok"]))
    with pytest.raises(ConfigError, match="an empty cell"):
        evaluate(agent, cases(word=["a", "b"], end=["!", "?"], expected=["ok", None]))


def test_another_model_can_be_tried_and_the_crew_keeps_its_own():
    crew, llm = shouting()
    assert evaluate(crew, CASES, llm=ScriptedLLM(lambda _: "ANT"), verbose=False).score == 0.25
    assert (crew.llm, llm.requests) == (llm, [])


def test_a_case_that_fails_or_lacks_an_input_scores_nothing_and_says_why():
    crew, _ = shouting(lambda request: ModelError("no bees") if "bee" in request.prompt else shout(request))
    scored = evaluate(crew, [{"wrod": "x", "expected": "X"}, *CASES], verbose=False)
    assert [case.score for case in scored.cases] == [0, 1, 0, 1, 1]
    assert scored.cases[0].error.startswith("'Shouter' mentions {word}")
    assert (scored.cases[2].error, scored.cases[2].result.status) == ("Shouter failed: no bees", "failed")
    assert ([case.ran for case in scored.cases], scored.error) == ([1, 1, 0, 1, 1], "Shouter failed: no bees")


def test_approvals_are_refused_and_a_question_pauses_its_case():
    sent = []

    @tool(approve=True)
    def send() -> str:
        """Send it."""
        sent.append(1)
        return "sent"

    with Crew(llm=ScriptedLLM([call("send"), "not sent"]), on_question=lambda _: True) as crew:
        Agent("Sender", "", "Send.", tools=[send])
    assert evaluate(crew, [{"expected": "not sent"}], verbose=False).score == 1
    assert not sent

    with Crew() as crew:
        Human("Editor", "Is {word} fine?")
    case = evaluate(crew, CASES, verbose=False).cases[1]
    assert (case.score, case.result.status) == (0, "paused")
    assert "Is bee fine?" in case.error


@pytest.mark.parametrize("kept_in", ["resume", "store"])
def test_only_the_calls_that_changed_are_paid_for_however_the_cases_are_ordered(kept_in, tmp_path):
    llm = ScriptedLLM(shout)
    store = tmp_path / "runs.db" if kept_in == "store" else None
    before = evaluate(two_agents(llm, "Whisper it"), CASES, store=store, verbose=False)
    cases = [{"word": "eel", "expected": "EEL"}, *CASES[:0:-1], {"word": "ant", "expected": "edited"}]
    llm.requests.clear()
    resume = None if store else before
    after = evaluate(two_agents(llm, "Shout {word}"), cases, resume=resume, store=store, verbose=False)
    assert sorted(request.agent for request in llm.requests) == ["First"] + ["Last"] * 5
    assert (after.usage.requests, after.saved.requests) == (6, 4)
    change = after.compare(before)
    assert ([case.inputs["word"] for case in change.fixed], change.broken) == (["dog", "cat", "bee"], [])
    assert (change.change, change.significant) == (0.75, False)


def test_a_store_keeps_the_latest_scores_to_compare_with_until_its_run_is_deleted(place):
    def table(task):
        return str(evaluate(two_agents(ScriptedLLM(shout), task), CASES, store=place, verbose=False))

    assert "earlier" not in table("Whisper it")
    assert "4 fixed" in table("Shout {word}")
    assert "0 requests" in table("Shout {word}")
    with Store(place) as store:
        store.delete("eval-two")
    assert "earlier" not in table("Shout {word}")


def test_a_tools_hidden_input_and_an_agents_check_work_in_each_case():
    def look_up(word: Input[str]) -> str:
        """Look it up."""
        return word

    def reply(request):
        if len(request.messages) == 1:
            return call("look_up", word="wasp")
        found = request.messages[2].content
        return found.upper() if "Louder." in request.prompt else found

    def loud(answer):
        return answer.isupper() or "Louder."

    agent = Agent("A", "", "Go.", tools=look_up, llm=ScriptedLLM(reply), check=loud)
    assert evaluate(agent, CASES, verbose=False).score == 1


def test_repeats_are_separate_samples_of_one_case():
    crew, _ = shouting(["ANT", "no", "ANT", "ANT"])
    three = evaluate(crew, CASES[:1], repeats=3, verbose=False)
    assert (len(three.cases), three.score, three.cases[0].result.output) == (1, pytest.approx(2 / 3), "no")
    four = evaluate(crew, CASES[:1], repeats=4, resume=three, verbose=False)
    assert (four.score, four.usage.requests) == (0.75, 1)


@pytest.mark.parametrize("wrong", [lambda: 1 / 0, lambda: 7, lambda: None, lambda: "yes", lambda: float("nan")])
def test_a_score_that_fails_is_reported_for_its_case_and_loses_no_call(wrong):
    async def half(result, case):
        return 0.5

    crew, _ = shouting()
    scores = {"picky": lambda result, case: wrong() if case["expected"] == "BEE" else True, "half": half}
    scored = evaluate(crew, CASES, scores, verbose=False)
    assert (scored.score, scored.scores["half"]) == (0.75, 0.5)
    assert scored.cases[1].error.startswith("The score 'picky' failed")
    assert evaluate(crew, CASES, resume=scored, verbose=False).usage.requests == 0


def test_a_rubrics_judge_sees_the_case_and_is_counted_and_replayed():
    judge = ScriptedLLM(lambda request: {"reason": "It is loud.", "met": "bee" not in request.prompt})
    crew, llm = shouting()
    scored = evaluate(crew, CASES, rubric("It shouts {word}.", judge), verbose=False)
    assert (scored.score, scored.usage.requests, scored.cases[0].result.usage.requests) == (0.75, 8, 1)
    assert all(text in judge.requests[0].prompt for text in ("It shouts ant.", 'expected">\nANT', 'answer">\nANT'))
    assert not any("ANT" in request.prompt for request in llm.requests)
    assert evaluate(crew, CASES, rubric("It shouts {word}.", judge), resume=scored, verbose=False).usage.requests == 0

    inside = evaluate(crew, CASES, lambda *args: rubric("Loud.", judge)(*args) / 2, resume=scored, verbose=False)
    assert inside.score == 0.375
    failing = evaluate(crew, CASES, rubric("Loud.", ScriptedLLM([])), resume=scored, verbose=False).cases[0]
    assert (failing.score, failing.result.output, "no reply left" in failing.error) == (0, "ANT", True)


def test_a_spent_budget_or_a_refused_key_stops_it_says_so_and_can_be_resumed():
    crew, _ = shouting(max_concurrency=1)
    short = evaluate(crew, CASES, budget=Budget(requests=2), verbose=False)
    assert (short.score, "stopped early" in str(short)) == (0.5, True)
    assert all("budget" in text for text in (short.error, short.cases[2].error, short.cases[3].error))
    whole = evaluate(crew, CASES, resume=short, verbose=False)
    assert (whole.score, whole.usage.requests, whole.compare(short).fixed) == (1, 2, [])

    crew, llm = shouting(lambda _: ModelUnavailable("the key is refused"), max_concurrency=1)
    assert "the key is refused" in evaluate(crew, CASES * 10, verbose=False).cases[-1].error
    assert len(llm.requests) < 4


def test_an_interrupted_evaluation_resumes():
    async def reply(request):
        if "cat" in request.prompt:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(10)
        return shout(request)

    with pytest.raises(KeyboardInterrupt) as stop:
        evaluate(shouting(reply, max_concurrency=1)[0], CASES, verbose=False)
    scored = evaluate(shouting()[0], CASES, resume=stop.value.result, verbose=False)
    assert (scored.score, scored.usage.requests) == (1, 2)


def test_cases_come_from_a_spreadsheets_file_or_json_lines_also_in_async_code(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("Our cases;\n;\nword;Expected\nant;ANT\n;\nbee;BEE\n", encoding="utf-8-sig")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, CASES[:2])) + "\n\n")
    for name in ("a.csv", "a.jsonl"):
        scored = asyncio.run(aevaluate(shouting()[0], tmp_path / name, verbose=False))
        assert [(case.inputs, case.score) for case in scored.cases] == [({"word": "ant"}, 1), ({"word": "bee"}, 1)]
    assert "Our cases" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cases": []}, "no cases"),
        ({"cases": ["ant"]}, "Case 1 is a str"),
        ({"cases": [*CASES, {"word": "x", "Expected": "X"}]}, "Case 5 has no 'expected', only: word, Expected"),
        ({"cases": "absent.csv"}, "Can't read absent.csv"),
        ({"score": "It is loud."}, "rubric"),
        ({"repeats": 0}, "repeats=0"),
        ({"resume": "run"}, "earlier Evaluation"),
        ({"crew": "crew.yaml"}, "Give a Crew or an Agent"),
    ],
)
def test_a_mistake_is_refused_before_any_call(arguments, cause):
    crew, llm = shouting()
    with pytest.raises(ConfigError, match=cause):
        evaluate(**{"crew": crew, "cases": CASES} | arguments)
    assert not llm.requests
