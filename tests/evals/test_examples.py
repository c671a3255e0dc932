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
        ("user", "{text}"),
        ("assistant", '{"due": "2026-01-02"}'),
        ("user", "Sort this"),
    ]


@pytest.mark.parametrize(("alike", "text"), [("I want a refund", "Not refunded yet"), ("我想要退款", "我想要退款吗")])
def test_of_many_the_eight_nearest_are_shown_and_the_nearest_last(alike, text):
    turns = shown([(alike, "accounts"), *((f"Parcel {number} is late", "depot") for number in range(20))], text)
    assert (len(turns), turns[-3:-1]) == (18, [("user", alike), ("assistant", "accounts")])


def test_they_are_chosen_by_what_the_agent_is_handed():
    llm = ScriptedLLM(["parcel 117", "ok"])
    with Crew(llm=llm, verbose=False) as crew:
        Agent("A", "", "Read.") >> Agent("B", "", "Sort.", examples=[(f"parcel {n}", n) for n in range(100, 130)])
    crew.run()
    assert llm.requests[1].messages[-2].content == "117"


def test_examples_that_are_no_pairs_are_refused():
    with pytest.raises(GraphError, match="must be pairs"):
        shown(["ab"], "this")
