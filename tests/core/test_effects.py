"""An approval covers the one call that was shown, and a call that may have happened is not made again unasked."""

import asyncio
import subprocess
import sys
import threading
from decimal import Decimal

import pytest

import microcrew
from microcrew import Agent, Crew, Input, Map, RunError, ToolError, tool
from microcrew.testing import ScriptedLLM, call


def in_turn(*replies):
    """Each conversation gets these replies, and then an answer."""
    return ScriptedLLM(lambda request: [*replies, "Done."][sum(m.role == "assistant" for m in request.messages)])


def desk(tools, *replies, **settings):
    settings.setdefault("on_question", lambda question: None)
    with Crew(llm=in_turn(*replies), verbose=False, **settings) as crew:
        Agent("Clerk", "", "Work.", tools=tools)
    return crew


def yes_to(result):
    return {question.id: True for question in result.questions}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(approve=True)
    def refund(euros: int, order: Input[str], token: Input[str] = "", currency: str = "EUR"):
        paid.append((euros, order))
        return "Paid."

    return refund


def test_a_question_shows_every_argument_and_the_row(refund):
    with Crew(llm=in_turn(call("refund", euros="40")), verbose=False, on_question=lambda _: None) as crew:
        with Map(over="rows"):
            Agent("Clerk", "", "Work.", tools=refund)
    ada, bob = crew.run({"order": "A-1", "rows": [{"n": "Ada"}, {"n": "Bob"}]}, deps={"token": "tok-123"}).questions

    assert (ada.tool, ada.item, bob.item, ada.in_doubt) == ("refund", {"n": "Ada"}, {"n": "Bob"}, False)
    assert ada.arguments == {"euros": 40, "order": "A-1", "currency": "EUR"}
    assert ada.text == 'For {"n": "Ada"}: Allow refund with {"euros": 40, "order": "A-1", "currency": "EUR"}?'


def test_a_yes_for_an_agent_as_a_tool_covers_the_inputs_that_it_was_shown_with(paid):
    def pay(order: Input[str]):
        paid.append(order)

    payer = Agent("Payer", "", "Pay.", tools=pay, llm=in_turn(call("pay")))
    crew = desk(tool(payer.as_tool(), approve=True), call("Payer", message="Go."))
    for_a = crew.run({"order": "A", "unused": 1})
    for_b = crew.run({"order": "B"}, resume=for_a, answers=yes_to(for_a))
    assert (for_a.questions[0].arguments, for_b.status, paid) == ({"message": "Go.", "order": "A"}, "paused", [])

    crew.run(resume=for_b, answers=yes_to(for_b))
    assert paid == ["B"]


@pytest.mark.parametrize(("euros", "asked"), [(5, False), (500, True), (0, True)])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_decides_whether_a_person_is_asked(euros, asked, is_async, refund, paid):
    def is_large(euros, currency):
        return 100 / euros < 1 and currency == "EUR"

    async def is_large_async(euros, currency):
        return is_large(euros, currency)

    crew = desk(tool(refund, approve=is_large_async if is_async else is_large), call("refund", euros=str(euros)))
    result = crew.run({"order": "A"})
    assert (bool(result.questions), bool(paid)) == (asked, not asked)


def test_a_no_holds_when_the_rule_has_changed_since(refund, paid):
    paused = desk(refund, call("refund", euros=5)).run({"order": "A"})
    lenient = desk(tool(refund, approve=lambda: False), call("refund", euros=5))
    lenient.run(resume=paused, answers={paused.questions[0].id: False})
    assert paid == []


def test_an_approve_function_must_name_the_tools_parameters(refund):
    with pytest.raises(ToolError, match="takes 'amount'.*euros"):
        tool(refund, approve=lambda amount: amount > 1)


@pytest.mark.parametrize("stored", [False, True])
def test_an_edit_approves_the_call_with_other_arguments_and_the_model_is_told(stored, refund, paid, tmp_path):
    crew = desk(refund, call("refund", euros=40), store=tmp_path / "runs.db" if stored else None)
    paused = crew.run({"order": "A-1"})
    (question,) = paused.questions
    how = {"run_id": paused.run_id} if stored else {"resume": paused}
    done = crew.run(**how, answers={question.id: question.edit(euros=Decimal(20), order="B-2")})

    assert paid == [(20, "B-2")]
    told = crew.llm.requests[-1].messages[-1].content
    assert "changed this call" in told and "20" in told and "B-2" not in told
    assert done["Clerk"].tool_calls[0].arguments == {"euros": "20"}
    assert crew.run(resume=done).usage.requests == 0 and len(paid) == 1


@pytest.mark.parametrize("changes", [{"euros": "many"}, {"cents": 1}, {"token": "mine"}])
def test_an_edit_is_checked_as_any_arguments_are(changes, refund, paid):
    crew = desk(refund, call("refund", euros=40), on_question=lambda question: question.edit(**changes))
    (made,) = crew.run({"order": "A"}, deps={"token": "t"})["Clerk"].tool_calls
    assert paid == [] and made.failed and next(iter(changes)) in made.result


def test_an_edit_can_not_answer_another_question(refund, paid):
    crew = desk(refund, (call("refund", euros=1), call("refund", euros=9000)))
    paused = crew.run({"order": "A"})
    small, large = paused.questions
    with pytest.raises(RunError, match="made of another question"):
        crew.run(resume=paused, answers={large.id: small.edit(order="B")})
    assert paid == []


def test_an_edit_can_be_typed_and_needs_a_yes_of_its_own(refund, paid, monkeypatch):
    typed, shown = iter(["edit cents=1", "edit euros=20", "y"]), []
    monkeypatch.setattr("microcrew.views.asking._terminal_input", lambda prompt: shown.append(prompt) or next(typed))
    desk(refund, call("refund", euros=40), on_question=None).run({"order": "A"})

    assert paid == [(20, "A")]
    assert "That is no edit" in shown[1] and 'Allow refund with {"euros": 20, "order": "A"' in shown[2]


KILLED = """
import os
from microcrew import Agent, Crew, call_id, tool
from microcrew.testing import ScriptedLLM, call

def pay(euros: int):
    with open("paid", "a") as paid:
        print(call_id(), file=paid)
    if os.environ.get("KILL"):
        os.kill(os.getpid(), 9)

def once(one):
    return ScriptedLLM(lambda request: "Done." if request.messages[-1].role == "tool" else one)

with Crew(llm=once(call("pay", euros=40))) as direct:
    Agent("Clerk", "", "Pay.", tools=tool(pay, approve=True))
with Crew(llm=once(call("Payer", message="Pay."))) as through_an_agent:
    payer = Agent("Payer", "", "Pay.", tools=pay, llm=once(call("pay", euros=40)))
    Agent("Boss", "", "Decide.", tools=tool(payer.as_tool(), approve=True))
"""


@pytest.mark.parametrize("crew", ["direct", "through_an_agent"])
def test_after_a_kill_one_yes_does_not_pay_twice(crew, tmp_path, monkeypatch):
    (tmp_path / "desk.py").write_text(KILLED)

    def run(*flags):
        command = [sys.executable, "-m", "microcrew", "run", f"desk.py:{crew}", "--store", "r.db", "--run-id", "r"]
        return subprocess.run(
            [*command, *flags], cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    first = run().stderr.split()[-1]
    with monkeypatch.context() as patch:
        patch.setenv("KILL", "1")
        assert run("--answer", first).returncode == -9
    again = run("--answer", first)
    second = again.stderr.split()[-1]
    assert again.returncode == 3 and "may have happened already" in again.stderr and second != first
    assert len((tmp_path / "paid").read_text().split()) == 1

    assert run("--answer", second).returncode == 0
    one, two = (tmp_path / "paid").read_text().split()
    assert one == two


def slow_payment(paid, is_async, **settings):
    """It ends only once the model has been told of the time-out."""
    told = threading.Event()

    def pay():
        paid.append(1)
        told.wait(5)
        return "Receipt 7."

    async def pay_async():
        return await asyncio.to_thread(pay)

    def on_event(event):
        if event.kind == "tool_finished":
            told.set()

    return tool(pay_async if is_async else pay, name="pay", timeout=0.2, **settings), on_event


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_timed_out_is_not_made_again_and_its_repeat_gets_its_result(is_async, paid):
    pay, on_event = slow_payment(paid, is_async)
    first, second = desk(pay, call("pay"), call("pay"), on_event=on_event).run()["Clerk"].tool_calls
    assert first.failed and "may have taken effect" in first.result
    assert (second.result, paid) == ("Receipt 7.", [1])


@pytest.mark.parametrize(("answer", "payments"), [(False, 1), (True, 2)])
def test_an_approved_call_that_timed_out_is_in_doubt(answer, payments, paid):
    pay, on_event = slow_payment(paid, False, approve=True)
    asked = []

    def on_question(question):
        asked.append(question.in_doubt)
        return answer if question.in_doubt else True

    desk(pay, call("pay"), call("pay"), on_event=on_event, on_question=on_question).run()
    assert (asked, len(paid)) == ([False, True], payments)


def test_wrapping_a_tool_keeps_what_is_not_given_again():
    rule = lambda: True  # noqa: E731
    first = tool(lambda: None, name="a", timeout=5, approve=rule)
    assert (tool(first, name="b").timeout, tool(first, name="b").approve) == (5, rule)
    assert tool(first, timeout=300).timeout == 300


def test_a_call_has_one_id_for_good_and_no_other_call_has_it():
    ids = []

    async def pay():
        ids.append(microcrew.call_id())
        if len(ids) == 1:
            await asyncio.Event().wait()

    crew = desk(pay, call("pay"), call("pay"))

    async def cancelled_in_the_call():
        task = asyncio.create_task(crew.arun(run_id="same"))
        while not ids:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancelled_in_the_call())
    resumed = crew.run(resume=crew.last_result)
    crew.run(resume=resumed, rerun="Clerk")
    crew.run(run_id="same")
    assert ids[0] == ids[1] and len(set(ids)) == len(ids) - 1 == 6


def test_a_rerun_that_pauses_is_one_rerun(refund, tmp_path):
    mails = []
    mail = tool(lambda: mails.append(1), name="mail")
    crew = desk([mail, refund], call("mail"), call("refund", euros=1), store=tmp_path / "runs.db")
    first = crew.run({"order": "A"}, run_id="r")
    crew.run(run_id="r", answers=yes_to(first))

    again = crew.run(run_id="r", rerun="Clerk")
    assert again.questions[0].id != first.questions[0].id
    assert crew.run(run_id="r", rerun="Clerk", answers=yes_to(again)).status == "done"
    assert mails == [1, 1]
