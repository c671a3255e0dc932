import asyncio

import pytest

from microcrew import Agent, Crew, GraphError, Map
from microcrew.testing import ScriptedLLM, call


def test_running_by_hand_hands_the_output_over_and_running_again_replaces_it():
    llm = ScriptedLLM({"poet": ["first", "second"], "critic": "harsh", "editor": "ok"})
    poet, critic, editor = (Agent(name, "", "Work.", llm=llm) for name in ("poet", "critic", "editor"))
    [poet, critic] >> editor
    editor.receive_context("house style")
    critic.run(verbose=False)
    assert poet.run(verbose=False) == "first"
    assert asyncio.run(poet.arun(verbose=False)) == "second"
    assert editor.context == (
        "<context>\nhouse style\n</context>\n"
        '<context from="poet">\nsecond\n</context>\n'
        '<context from="critic">\nharsh\n</context>'
    )
    editor.run(verbose=False)
    assert llm.requests[-1].prompt == editor.create_prompt() == f"{editor.context}\n\nWork."


def test_a_crew_run_ignores_hand_overs_and_leaves_its_own():
    llm = ScriptedLLM({"a": ["by hand", "by crew"], "b": "ok"})
    with Crew(llm=llm, verbose=False) as crew:
        a, b = Agent("a", "", "Work."), Agent("b", "", "Work.")
        a >> b
    b.receive_context("always")
    a.run(verbose=False)
    crew.run()
    for text in (llm.requests[-1].prompt, b.context):
        assert "always" in text
        assert "by crew" in text
        assert "by hand" not in text


def test_a_mapped_run_leaves_no_hand_overs():
    with Crew(llm=ScriptedLLM(lambda request: "ok"), verbose=False) as crew, Map(over="items"):
        last = Agent("a", "", "Work.") >> Agent("b", "", "Work.")
    crew.run({"items": [1]})
    assert last.context == ""


def test_attributes_can_be_changed_between_runs():
    llm = ScriptedLLM(lambda request: "ok")
    agent = Agent("old", "Old story.", "Old task.", llm=llm)
    agent.run(verbose=False)
    agent.name, agent.backstory, agent.task_description = "new", "New story.", "New task."
    agent.task_expected_output, agent.context = "A word.", "A note."
    agent.run(verbose=False)
    assert (repr(agent), agent.react_agent.system_prompt, llm.requests[1].agent) == ("new", "New story.", "new")
    assert (
        llm.requests[1].prompt == "New story.\n<context>\nA note.\n</context>\n\nNew task.\n\nExpected output: A word."
    )

    def double(number: int):
        return 2 * number

    other = ScriptedLLM([call("double", number=2), "4"])
    agent.llm, agent.tools, agent.output, agent.max_rounds = other, [double], int, 1
    assert agent.run(verbose=False) == 4
    assert [len(request.tools) for request in other.requests] == [1, 0]


def test_an_agent_without_tools_adds_under_200_bytes():
    llm = ScriptedLLM(lambda request: "x")
    with Crew(llm=llm, verbose=False) as crew:
        Agent("a", "b", "t", "e") >> Agent("c", "b", "t", "e")
    crew.run("m")
    assert len(llm.requests[1].prompt.encode()) < 200


@pytest.mark.parametrize(
    ("inputs", "task", "prompt"),
    [
        ({"a": "{b}", "b": [1]}, "{a} {b} {{a}} { a } {1}", "{b} [1] {a} { a } {1}"),
        (None, "{a} {{a}}", "{a} {{a}}"),
        ("hello", "Answer {message}", "Answer hello"),
        ("hello", "Answer.", '<context from="user">\nhello\n</context>\n\nAnswer.'),
    ],
)
def test_inputs_fill_only_identifiers_in_one_pass(inputs, task, prompt):
    llm = ScriptedLLM(["ok"])
    Agent("a", "", task, llm=llm).run(inputs, verbose=False)
    assert llm.requests[0].prompt == prompt


def test_a_placeholder_with_no_input_is_refused_before_any_call():
    llm = ScriptedLLM([])
    with Crew(llm=llm, verbose=False) as crew:
        Agent("first", "", "Go.") >> Agent("second", "You love {topik}.", "Go.")
    with pytest.raises(GraphError, match=r"'second' mentions \{topik\}.*\(topic\)"):
        crew.run({"topic": "x"})
    assert llm.requests == []


def test_an_agent_as_a_tool_can_be_called_by_hand():
    made = Agent("Fact checker", "You check.", "Check {message}", llm=ScriptedLLM(lambda r: r.prompt)).as_tool()
    assert (made.name, made.run(message="this")) == ("Fact_checker", "You check.\nCheck this")
