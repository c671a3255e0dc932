import asyncio
import threading

import pytest

from microcrew import Agent, ConfigError, Crew, Map, RunError, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user


def payer(paid, amount=5, **settings):
    @tool(approve=True)
    def pay(amount: int):
        paid.append(amount)
        return "paid"

    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("pay", amount=amount)

    with Crew(llm=ScriptedLLM({"payer": reply, "after": "A", "other": "O"}), verbose=False, **settings) as crew:
        Agent("payer", "", f"Pay {amount}.", tools=pay) >> Agent("after", "", "Go.")
        Agent("other", "", "Go.")
    return crew


def test_with_nobody_there_the_other_branches_finish_and_answers_continue_the_run():
    paid = []
    crew = payer(paid)
    paused = crew.run()
    (question,) = paused.questions
    assert (paused.status, paid, question.text) == ("paused", [], 'Allow pay with {"amount": 5}?')
    assert [paused[name].status for name in ("payer", "after", "other")] == ["paused", "pending", "done"]
    with pytest.raises(RunError, match=question.id):
        paused.output
    done = crew.run(resume=paused, answers={question.id: True})
    assert (done.status, paid, done.usage.requests) == ("done", [5], 2)


def test_a_stored_run_is_answered_by_another_crew_object(tmp_path):
    paid = []
    paused = payer(paid, store=tmp_path / "runs.db").run("hello")
    done = payer(paid, store=tmp_path / "runs.db").run(run_id=paused.run_id, answers={paused.questions[0].id: True})
    assert (done.status, paid, done["other"].reused) == ("done", [5], True)


def test_a_rerun_that_pauses_makes_the_call_again_once_approved():
    paid = []
    first = payer(paid, on_question=lambda question: True).run()
    paused = payer(paid).run(resume=first, rerun="payer")
    payer(paid).run(resume=paused, answers={paused.questions[0].id: True})
    assert paid == [5, 5]


def test_an_approval_covers_exactly_the_arguments_shown():
    paid = []
    paused = payer(paid, 5).run()
    changed = payer(paid, 500).run(resume=paused, answers={paused.questions[0].id: True})
    assert (changed.status, paid) == ("paused", [])
    assert "500" in changed.questions[0].text


@pytest.mark.parametrize("answer", [False, "no", "yes, but only 1", "", 1])
def test_anything_but_a_clear_yes_is_a_refusal_that_goes_to_the_model(answer):
    paid = []
    result = payer(paid, on_question=lambda question: answer).run()
    assert paid == []
    assert "refused" in result["payer"].output


def test_on_question_is_called_on_the_calling_thread_and_may_be_async():
    threads, paid = [], []

    async def agree(question):
        return True

    payer(paid, on_question=lambda question: threads.append(threading.current_thread()) or True).run()
    payer(paid, on_question=agree).run()
    asyncio.run(payer(paid, on_question=agree).arun())
    assert (threads, paid) == ([threading.current_thread()], [5, 5, 5])


def test_nobody_is_asked_about_a_call_that_could_not_run():
    result = payer([], "lots").run()
    assert "valid integer" in result["payer"].output


def test_each_item_of_a_map_has_its_own_question_even_from_an_agent_used_as_a_tool():
    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content
        return call("clerk", message="ask") if request.agent == "boss" else call("ask_user", question="Which?")

    with Crew(llm=ScriptedLLM(reply), max_concurrency=1, verbose=False) as crew, Map(over="items"):
        Agent("boss", "", "Go.", tools=Agent("clerk", "", "Go.", tools=ask_user))
    result = crew.run({"items": [1, 1]})
    first, second = result.questions
    result = crew.run(resume=result, answers={first.id: "red"})
    assert result.questions == [second]
    assert crew.run(resume=result, answers={second.id: "blue"}).output == ["red", "blue"]


@pytest.mark.parametrize(("answer", "requests"), [(True, 3), (False, 2)])
def test_an_agent_used_as_a_tool_can_need_approval(answer, requests):
    llm = ScriptedLLM({"boss": [call("helper", message="go"), "ok"], "helper": "done"})
    with Crew(llm=llm, verbose=False, on_question=lambda question: answer) as crew:
        helper = Agent("helper", "", "Go.").as_tool()
        helper.approve = True
        Agent("boss", "", "Go.", tools=helper)
    assert crew.run().usage.requests == requests


def test_answers_without_a_run_to_continue_are_refused():
    with pytest.raises(ConfigError, match="resume=result"):
        payer([]).run(answers={"abc": True})


def chat(**settings):
    with Crew(llm=ScriptedLLM(lambda request: f"heard {len(request.messages)}"), verbose=False, **settings) as crew:
        Agent("chat", "", "{message}")
    return crew


def test_sessions_carry_their_own_turns_and_never_mix():
    crew = chat()
    crew.run("one", session="a")
    crew.run("other", session="b")
    crew.run("two", session="a")
    assert [message.content for message in crew.llm.requests[-1].messages] == ["one", "heard 1", "two"]
    assert crew.run("three").output == "heard 1"


def test_an_agent_has_sessions_too():
    (agent,) = chat().agents
    assert [agent.run("hi", session="s", verbose=False) for _ in range(2)] == ["heard 1", "heard 3"]


def test_a_session_lasts_in_the_store_and_a_resumed_turn_counts_once(tmp_path):
    store = tmp_path / "runs.db"
    first = chat(store=store).run("one", session="s")
    chat(store=store).run("two", session="s")
    assert chat(store=store).run(run_id=first.run_id, session="s").usage.requests == 0
    assert chat(store=store).run("three", session="s").output == "heard 5"
