"""An answer is read as it was meant, and reading it holds up nobody."""

import threading
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, field_validator

from microcrew import Agent, Crew, GraphError, RunError
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user


class Report(BaseModel):
    title: str = ""
    score: int = 0


@dataclass
class Plain:
    title: str = ""
    score: int = 0


Q3 = {"title": "Q3", "score": 8}


def answer(replies, task="Go.", **settings):
    return Agent("A", "", task, llm=ScriptedLLM(replies), **settings).run(verbose=False)


@pytest.mark.parametrize("kind", [Report, Plain])
@pytest.mark.parametrize(
    "replies",
    [
        [{"Report": Q3}],
        [{"data": {"result": Q3}, "ok": True}],
        [{"title": "Report", "type": "object", "properties": Q3}],
        [{"heading": "Q3", "points": 8}, Q3],
        [{"reports": [Q3]}, Q3],
        [{**Q3, "author": {"title": "Dr"}}],
    ],
)
def test_an_answer_under_the_wrong_keys_never_passes_as_an_empty_one(kind, replies):
    assert answer(replies, output=kind) == kind(**Q3)


def test_the_objects_in_a_list_are_unwrapped_too_and_an_empty_one_stays_valid():
    assert answer([[{"Report": Q3}, {}]], output=list[Report]) == [Report(**Q3), Report()]


def test_a_typed_agent_may_write_a_sentence_between_two_calls():
    replies = [call("look", n=1), "Now the other one.", call("look", n=2), Q3]

    def look(n: int):
        return n

    assert answer(replies, output=Report, tools=look) == Report(**Q3)


@pytest.mark.parametrize(
    ("task", "text"),
    [("Go.", "<context>\nx\n</context>"), ('Write <context from="me">.', '<context from="me">\nx\n</context>')],
)
def test_an_answer_that_really_is_a_context_tag_keeps_it(task, text):
    assert answer([text], task) == text


def test_an_async_validator_is_refused_with_the_way_to_await():
    class Checked(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        async def exists(cls, name):
            return name

    with pytest.raises(GraphError, match="exists.*check="):
        Agent("A", "", "Go.", output=list[Checked])


def test_a_slow_validator_holds_up_no_other_agent():
    both = threading.Barrier(2, timeout=10)

    def meet(number):
        both.wait()
        return number

    with Crew(llm=ScriptedLLM(lambda _: 1), verbose=False) as crew:
        for name in "AB":
            Agent(name, "", "Go.", output=Annotated[int, AfterValidator(meet)])
    assert crew.run().output == {"A": 1, "B": 1}


def test_changing_a_kept_list_of_dependents_loses_no_later_edge():
    with Crew():
        a, b, c = (Agent(name, "", "Go.") for name in "abc")
        kept = a.dependents
        a >> b
        kept.append(c)
    assert a.dependents == kept == [b, c]


def test_two_tools_of_one_reply_that_lend_the_only_slot_both_get_it_back():
    llm = ScriptedLLM([(call("ask_user", question="One?"), call("ask_user", question="Two?")), "ok"])
    with Crew(llm=llm, max_concurrency=1, on_question=lambda _: None, verbose=False) as crew:
        Agent("A", "", "Go.", tools=ask_user)
    paused = crew.run()
    assert crew.run(resume=paused, answers={question.id: "yes" for question in paused.questions}).output == "ok"


@pytest.mark.parametrize("verdict", [["too long"], [], {"ok": False}, (False, "why")])
def test_a_check_whose_verdict_could_mean_yes_or_no_fails_its_agent(verdict):
    agent = Agent("A", "", "Write.", llm=ScriptedLLM(["text"]), check=lambda output: verdict)
    with pytest.raises(RunError, match="could mean yes or no"):
        agent.run(verbose=False)
