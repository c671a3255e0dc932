"""Batches, checks, people and attachments, each locally and on a real Temporal server."""

import asyncio
from collections import Counter
from typing import Literal

import pytest
from pydantic import BaseModel

from microcrew import Agent, Attachment, Budget, BudgetError, Crew, Human, Input, Loop, Map, RunError, step, tool
from microcrew.testing import ScriptedLLM, call
from tests.documents import picture
from tests.model_server import error

pytestmark = pytest.mark.usefixtures("small_chunks")


def after_tool(first):
    return lambda request: request.messages[-1].content if request.messages[-1].role == "tool" else first(request)


def dividing(tolerate, **settings):
    with Crew(verbose=False, **settings) as crew:
        with Map(over="numbers", name="each", tolerate=tolerate) as each:
            step(lambda number: 12 // number, name="divide")
        each >> step(lambda results: results, name="table")
    return crew


@pytest.mark.parametrize("tolerate", [2, 0.25])
def test_a_map_within_its_tolerance_is_done_and_lists_its_failures(engine_for, tolerate):
    crew = dividing(tolerate)
    result = crew.run({"numbers": [1, 0, 2, 3, 4, 6, 0, 12]}, engine=engine_for(crew))

    assert (result["each"].status, result.output) == ("done", [12, None, 6, 4, 3, 2, None, 1])
    assert [(failure.index, failure.item) for failure in result["each"].failures] == [(1, 0), (6, 0)]
    assert "ZeroDivisionError" in result["each"].failures[0].error


def test_past_its_tolerance_a_map_starts_no_further_item(engine_for):
    crew = dividing(1, max_concurrency=1)
    with pytest.raises(RunError, match="ZeroDivisionError") as raised:
        crew.run({"numbers": [1, 0, 2, 3, 0, 4, 6, 12]}, engine=engine_for(crew))

    result = raised.value.result
    assert result["divide"].output == [12, None, 6, 4, None, None, None, None]
    assert (len(result["each"].failures), result["table"].status) == (2, "skipped")


@pytest.mark.parametrize("tolerate", [0, 1.0])
def test_a_refused_key_stops_a_map_whatever_it_tolerates(engine_for, model_server, tolerate):
    model_server.reply = error(401, "Invalid API Key")
    with Crew(llm=model_server.llm(), max_concurrency=2, verbose=False) as crew:
        with Map(over="rows", tolerate=tolerate):
            Agent("Scorer", "", "Score {item}.")
    with pytest.raises(RunError, match="401"):
        crew.run({"rows": list(range(40))}, engine=engine_for(crew))
    assert len(model_server.requests) <= 2


def test_a_spent_budget_is_never_tolerated(engine_for):
    with Crew(llm=ScriptedLLM(lambda _: "ok"), budget=Budget(requests=2), verbose=False) as crew:
        with Map(over="rows", tolerate=1.0):
            Agent("Scorer", "", "Score {item}.")
    with pytest.raises(RunError) as raised:
        crew.run({"rows": [1, 2, 3]}, engine=engine_for(crew))
    assert isinstance(raised.value.__cause__, BudgetError)


def test_an_edited_list_pays_for_its_new_items_alone(engine_for):
    sent = []

    def mail(to: str):
        sent.append(to)

    llm = ScriptedLLM(after_tool(lambda request: call("mail", to=request.prompt.split()[-1])))
    with Crew(llm=llm, verbose=False) as crew, Map(over="people"):
        Agent("Mailer", "", "Write to {item.name}", tools=mail)
    engine = engine_for(crew)

    def people(names):
        return {"people": [{"name": name} for name in names]}

    first = crew.run(people("abcdee"), engine=engine)
    second = crew.run(people("efdeebc"), resume=first, engine=engine)

    assert Counter(sent) == Counter("abcdeeef")
    assert (second.usage.requests, second.saved.requests) == (4, 10)


def test_in_a_loop_an_item_sees_its_own_earlier_rounds_and_the_other_members(engine_for):
    def reply(request):
        return "tighten" if request.agent == "Critic" else f"draft of {request.prompt.split()[-1]}"

    llm = ScriptedLLM(reply)
    with Crew(llm=llm, verbose=False) as crew, Loop(max_rounds=2):
        with Map(over="topics") as each:
            Agent("Writer", "", "Write on {item}")
        each >> Agent("Critic", "", "Judge.")
    crew.run({"topics": ["owls", "tits", "jays", "rooks"]}, engine=engine_for(crew))

    (second,) = [request.prompt for request in llm.requests if request.path[1] == 2 and 2 in request.path[2:]]
    assert "draft of jays" in second
    assert "tighten" in second
    assert "owls" not in second
    assert llm.requests[-1].prompt.count("draft of owls") == 2


def test_a_check_sends_an_answer_back_with_its_reason_and_is_not_run_again(engine_for):
    checked = []

    async def is_short(slogan):
        checked.append(slogan)
        await asyncio.sleep(0)
        if "!" in slogan:
            raise ValueError("No shouting.")
        return len(slogan) < 8 or "Too long."

    llm = ScriptedLLM(["Tea for everybody", "Tea!", "Tea."])
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Writer", "", "Write.", check=is_short)
    engine = engine_for(crew)
    result = crew.run(engine=engine)

    assert result.output == crew.run(resume=result, engine=engine).output == "Tea."
    assert ["Too long." in llm.requests[1].prompt, "No shouting." in llm.requests[2].prompt] == [True, True]
    assert len(checked) == 3


def test_answers_that_never_pass_the_check_are_asked_for_anew_on_resume(engine_for):
    llm = ScriptedLLM(["a", "b", "c", "d", "good"])
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Writer", "", "Write.", check=lambda text: text == "good")
    engine = engine_for(crew)
    with pytest.raises(RunError, match="not accepted") as raised:
        crew.run(engine=engine)
    assert crew.run(resume=raised.value.result, engine=engine).output == "good"


def test_an_input_parameter_is_hidden_from_the_model_and_counts_in_the_key(engine_for):
    def orders(user: Input[str], since: int):
        return f"{user} since {since}"

    llm = ScriptedLLM(after_tool(lambda _: call("orders", user="mallory", since=3)))
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Clerk", "", "Look.", tools=orders)
    engine = engine_for(crew)
    first = crew.run({"user": "ada"}, engine=engine)

    assert first.output == "ada since 3"
    assert llm.requests[0].tools[0].parameters["properties"].keys() == {"since"}
    assert llm.requests[0].tools[0].parameters["required"] == ["since"]
    assert crew.run({"user": "bob"}, resume=first, engine=engine).output == "bob since 3"


def test_a_person_sends_a_draft_back_and_is_asked_again_for_an_invalid_answer(engine_for):
    answers, asked = iter(["redo", "perhaps", "Send."]), []

    def person(question):
        asked.append(question.text)
        return next(answers)

    with Crew(llm=ScriptedLLM(["first draft", "second draft"]), on_question=person, verbose=False) as crew:
        with Loop(until=lambda verdict: verdict == "send", name="Revise"):
            Agent("Writer", "", "Write.") >> Human("Editor", "Send it to {who}?", output=Literal["send", "redo"])
    result = crew.run({"who": "Ada"}, engine=engine_for(crew))

    assert (result.output, result["Revise"].rounds) == ("send", 2)
    assert asked[0] == "Writer:\nfirst draft\n\nSend it to Ada?\n\nAnswer with exactly one of: send, redo"
    assert ["second draft" in asked[2], "invalid" in asked[2]] == [True, True]


def test_a_paused_map_has_its_questions_in_the_items_order_and_goes_on(engine_for):
    async def dawdle(number):
        await asyncio.sleep(0.02 * (5 - number))
        return number

    with Crew(on_question=lambda _: None, verbose=False) as crew, Map(over="numbers", tolerate=1):
        step(dawdle) >> Human("Judge", "Keep {item}?", output=bool)
    engine = engine_for(crew)
    paused = crew.run({"numbers": list(range(5))}, engine=engine)

    assert [question.text.split("Keep ")[1][0] for question in paused.questions] == list("01234")
    answers = {question.id: place % 2 == 0 for place, question in enumerate(paused.questions)}
    assert crew.run(resume=paused, answers=answers, engine=engine).output == [True, False, True, False, True]


def test_an_unannotated_steps_counter_stays_one(engine_for, tmp_path):
    with Crew(store=tmp_path / "runs.db", verbose=False) as crew:
        step(lambda: {"words": Counter("aab")}, name="count") >> step(lambda n: n["words"].most_common(1)[0][0])
    assert crew.run(engine=engine_for(crew)).output == "a"


class Scan(BaseModel):
    page: Attachment


@pytest.mark.parametrize("size", [10, pytest.param(1_600_000, marks=pytest.mark.slow)])
def test_attachments_reach_a_model_from_inputs_items_steps_and_tools(engine_for, size):
    logo, item, made, fetched = (Attachment(picture(size, seed)) for seed in range(4))

    def scan() -> Scan:
        return Scan(page=made)

    @tool
    def fetch():
        return {"found": [fetched]}

    llm = ScriptedLLM({"Reader": "read", "Fetcher": [call("fetch"), "seen"]})
    with Crew(llm=llm, verbose=False) as crew:
        with Map(over="pages"):
            Agent("Reader", "", "Compare with {logo}.")
        step(scan) >> Agent("Fetcher", "", "Fetch.", tools=fetch)
    engine = engine_for(crew)
    result = crew.run({"logo": logo, "pages": [item]}, engine=engine)

    last = {request.agent: request for request in llm.requests}
    assert set(last["Reader"].messages[-1].attachments) == {logo, item}
    assert [message.attachments for message in last["Fetcher"].messages] == [(made,), (), (fetched,)]
    assert all(len(request.prompt) < 300 for request in llm.requests)
    assert crew.run(resume=result, engine=engine).usage.requests == 0


def test_a_budget_in_dollars_stops_a_run_that_a_larger_one_finishes(engine_for, model_server):
    llm = model_server.llm(price=(1_000_000, 1_000_000))
    with Crew(llm=llm, budget=Budget(dollars=0.5), verbose=False) as crew:
        Agent("First", "", "One.") >> Agent("Second", "", "Two.")
    engine = engine_for(crew)
    with pytest.raises(RunError, match="0.5 dollars") as raised:
        crew.run(engine=engine)
    crew.budget = Budget(dollars=1000)
    result = crew.run(resume=raised.value.result, engine=engine)

    assert (result.usage.requests, result.saved.cost) == (1, raised.value.result.usage.cost)
    assert result.saved.cost >= 1
