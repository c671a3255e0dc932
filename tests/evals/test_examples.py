from datetime import date

import pytest

from microcrew import Agent, Crew, GraphError
from microcrew.testing import ScriptedLLM


def shown(examples, text):
    llm = ScriptedLLM(["ok"])
    Agent("A", "You sort.", "Sort {text}", llm=llm, examples=examples).run({"text": text}, verbose=False)
    return [(message.role, message.content) for message in llm.requests[0].messages]


def test_a_few_examples_are_earlier_turns_and_stay_text():
    assert shown([("{text}", {"due": date(2026, 1, 2)})], "this") == [
        ("system", "You sort."),
        ("user", "Sort {text}"),
        ("assistant", '{"due": "2026-01-02"}'),
        ("user", "Sort this"),
    ]


@pytest.mark.parametrize(("alike", "text"), [("I want a refund", "Not refunded yet"), ("我想要退款", "我想要退款吗")])
def test_of_many_the_eight_nearest_are_shown_and_the_nearest_last(alike, text):
    turns = shown([(alike, "accounts"), *((f"Parcel {number} is late", "depot") for number in range(20))], text)
    assert (len(turns), turns[-3:-1]) == (18, [("user", f"Sort {alike}"), ("assistant", "accounts")])


def test_they_are_chosen_by_what_the_agent_is_handed():
    llm = ScriptedLLM(["parcel 117", "ok"])
    with Crew(llm=llm, verbose=False) as crew:
        Agent("A", "", "Read.") >> Agent("B", "", "Sort.", examples=[(f"parcel {n}", n) for n in range(100, 130)])
    crew.run()
    assert llm.requests[1].messages[-2].content == "117"


@pytest.mark.parametrize(("task", "form"), [("Sort it.", "{}"), ("Sort {message}.", "Sort {}.")])
def test_with_one_input_the_present_turn_looks_like_the_examples(task, form):
    llm = ScriptedLLM(["ok"])
    Agent("A", "You sort.", task, "A word.", llm=llm, examples=[("cod", "fish")]).run("eel", verbose=False)
    system, *turns = [message.content for message in llm.requests[0].messages]
    assert turns == [form.format("cod"), "fish", form.format("eel")]
    assert (system.endswith("A word."), "Sort it." in system) == (True, task == "Sort it.")


def test_with_several_inputs_the_task_is_as_it_would_be_without_examples():
    llm = ScriptedLLM(["ok", "ok"])
    for examples in (None, [("cod", "fish")]):
        Agent("A", "", "Sort {word}", llm=llm, examples=examples).run({"word": "a", "message": "b"}, verbose=False)
    assert llm.requests[0].messages[-1] == llm.requests[1].messages[-1]


def test_examples_that_are_no_pairs_are_refused():
    with pytest.raises(GraphError, match="must be pairs"):
        shown(["ab"], "this")
