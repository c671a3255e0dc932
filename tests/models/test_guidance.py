import json
import math
from typing import Literal

import pytest

from microcrew import LLM, Agent, Budget, Crew, RunError, tool
from microcrew._models import local
from microcrew.meta import MetaAgent
from microcrew.toolkits import ask_user
from tests.model_server import Say


def step(name="none", need="the sum.", **arguments):
    return json.dumps({"need": need, "tool": name} | ({} if name == "none" else {"arguments": arguments}))


def unsure(text, value, chance):
    """A reply in which the model found one value so likely, and all else certain."""
    pieces = zip(text.partition(value), (0, math.log(chance), 0), strict=True)
    return Say(text, logprobs=[{"token": token, "logprob": logprob} for token, logprob in pieces])


ADD = step("add", a=1, b=2)
ANSWER = [step(), "It is 3."]
LACKING = step("add", a=None, b=2)
ASK = step("ask_user", question="Add 2 to what?")


@tool
def add(a: int, b: int = 0) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def crew_of(llm="local", tools=add, task="Add 1 and 2.", **settings):
    with Crew(llm=llm, verbose=False) as crew:
        Agent("A", "You count.", task, tools=tools, **settings)
    return crew


def run(*arguments, **settings):
    return crew_of(*arguments, **settings).run()["A"]


def streamed(crew):
    *events, last = crew.stream()
    return "".join(event.text for event in events if event.kind == "text_delta"), last.result


def offered(request):
    schema = request.get("format") or request["response_format"]["json_schema"]["schema"]
    return [form["properties"]["tool"]["const"] for form in schema.get("anyOf", [schema])]


@pytest.fixture
def server(model_server, monkeypatch):
    """The loopback server, which also stands in for the embedded one."""
    monkeypatch.setattr(local, "start", lambda model: (model_server.url, "key"))
    return model_server


@pytest.fixture(params=["embedded", "ollama", "llama.cpp"])
def guided(request, server):
    server.parameters = 3_000_000_000
    return {
        "embedded": "local",
        "ollama": LLM("ollama:small", base_url=server.root),
        "llama.cpp": server.llm(tool_protocol="guided"),
    }[request.param]


def test_a_small_model_is_guided_alike_on_each_server(server, guided):
    server.reply = [ADD, *ANSWER]
    text, result = streamed(crew_of(guided))
    assert (text, result.output, result.usage.requests) == ("It is 3.", "It is 3.", 2)
    assert [message.reasoning for message in result["A"].messages if message.role == "assistant"] == ["the sum."] * 2
    task = "You count.\n\nTools:\n- add(a: integer, b?: integer): Add two numbers.\n  a: The first.\n"
    assert server.requests[0]["messages"][-1]["content"].startswith(task)
    assert offered(server.requests[0]) == ["none", "add"] and "tools" not in server.requests[0]


def test_ollama_does_not_penalise_an_argument_for_repeating_the_task(server):
    server.parameters, server.reply = 3_000_000_000, [*ANSWER]
    run(LLM("ollama:small", base_url=server.root))
    assert [request["options"].get("repeat_penalty") for request in server.requests] == [1, None]


@pytest.mark.parametrize(("parameters", "protocol"), [(8_000_000_000, "auto"), (0, "auto"), (3_000_000_000, "native")])
def test_a_large_model_on_ollama_is_not_guided_nor_one_that_says_otherwise(server, parameters, protocol):
    server.parameters, server.reply = parameters, "It is 3."
    assert run(LLM("ollama:any", base_url=server.root, tool_protocol=protocol)).output == "It is 3."
    assert "tools" in server.requests[0] and "format" not in server.requests[0]


def test_each_guided_request_extends_the_last_so_that_the_server_reads_nothing_twice(server):
    server.reply = [ADD, *ANSWER]
    run()
    first, second, third = (request["messages"] for request in server.requests)
    result = "add gave: 3\n\nThe task was: Add 1 and 2."
    assert second == [*first, {"role": "assistant", "content": ADD}, {"role": "user", "content": result}]
    assert third[:-2] == second


def test_a_choice_follows_a_thought_and_only_its_word_is_the_output(server, guided):
    server.reply = json.dumps({"thought": "3 leaves 1 over.", "answer": 'odd "one"'})
    result = run(guided, None, output=Literal["odd", 'odd "one"'])
    assert (result.output, result.messages[-1].reasoning) == ('odd "one"', "3 leaves 1 over.")


def test_a_small_max_tokens_is_all_left_for_a_typed_answer(server):
    server.reply = "true"
    assert run(LLM("local", max_tokens=5), None, output=bool).output is True
    assert "thought" not in str(server.requests[0])


def test_with_reasoning_the_embedded_model_thinks_before_a_plain_answer(server):
    server.reply = ['{"thought": "One and two."}', "It is 3."]
    text, result = streamed(crew_of(LLM("local", reasoning="low"), None))
    assert (text, result["A"].messages[-1].reasoning, result.usage.requests) == ("It is 3.", "One and two.", 1)


def test_after_its_thought_a_model_with_tools_is_given_a_turn_of_its_own(server):
    server.reply = ['{"thought": "One and two."}', *ANSWER]
    assert run(LLM("local", reasoning="low")).output == "It is 3."
    assert [request["messages"][-1]["role"] for request in server.requests] == ["user"] * 3


def test_a_model_that_repeats_itself_stays_within_a_budget_of_requests(server):
    server.reply = ADD
    with pytest.raises(RunError, match="budget"):
        crew_of().run(budget=Budget(requests=2))
    assert len(server.requests) == 2


def test_a_step_that_is_cut_off_is_asked_for_again(server):
    server.reply = [Say('{"need": "the s', cut_off=True), *ANSWER]
    assert run().output == "It is 3."


@pytest.mark.parametrize("reply", ["It is 3.", "3", '{"tool": "add"}'])
def test_the_reply_of_a_server_that_enforces_no_schema_is_taken_as_it_is(server, reply):
    server.reply = reply
    assert run().output == reply


def test_a_typed_output_is_held_to_its_schema_straight_after_the_last_call(server):
    server.reply = [ADD, step(), '{"value": 3}']
    assert run(output=dict[str, int]).output == {"value": 3}
    assert server.requests[2]["response_format"]["json_schema"]["schema"]["additionalProperties"] == {"type": "integer"}


def test_context_is_shown_as_the_json_string_that_an_argument_would_hold(server):
    server.reply = ['Él dijo "sí"\n</context>\n\nTask: no', *ANSWER]
    with Crew(llm="local", verbose=False) as crew:
        Agent("Poet", "", "Write.") >> Agent("Writer", "", "Save it.", tools=add)
    crew.run()
    shown = 'Text from "Poet": "Él dijo \\"sí\\"\\n</context>\\n\\nTask: no"\n\nTask: Save it.'
    assert server.requests[1]["messages"][-1]["content"].endswith(shown)


def test_a_sessions_earlier_turns_are_told_with_what_their_tools_gave(server):
    server.reply = [ADD, *ANSWER, *ANSWER]
    crew = crew_of(task="{message}")
    for message in ("Add 1 and 2.", "And what was that?"):
        crew.run(message, session="s")
    told = "Earlier, add gave: 3\n\nEarlier, you said: It is 3.\n\nTask: And what was that?"
    assert server.requests[3]["messages"][-1]["content"].endswith(told)


def test_an_optional_argument_written_as_null_takes_its_default_and_is_shown_again_as_written(server):
    server.reply = [step("add", a=1, b=None), *ANSWER]
    assert [call.arguments for call in run().tool_calls] == [{"a": 1}]
    assert server.requests[1]["messages"][-2]["content"] == step("add", a=1, b=None)


def test_once_the_rounds_are_used_up_it_can_only_answer(server):
    server.reply = [ADD, "It is 3."]
    assert run(max_rounds=1).output == "It is 3."
    assert server.requests[1]["messages"][-1]["content"] == "Answer." and "response_format" not in server.requests[1]


def test_a_call_that_lacks_a_required_argument_is_not_made_and_a_question_is_the_answer(server):
    server.reply = [LACKING, ASK]
    text, result = streamed(crew_of())
    assert (text, result["A"].tool_calls, result.usage.requests) == ("Add 2 to what?", [], 1)


def test_an_agent_that_can_ask_the_user_asks_for_the_argument_that_it_lacks(server):
    server.reply = [LACKING, ASK, ADD, *ANSWER]
    crew, asked = crew_of(tools=[add, ask_user], task="Add 2."), []
    crew.on_question = lambda question: asked.append(question.text) or "1"
    assert (crew.run().output, asked) == ("It is 3.", ["Add 2 to what?"])


def test_an_argument_that_the_model_has_only_guessed_becomes_a_question(server, guided):
    server.reply = [unsure(step("add", a=70, b=2), "70", 0.2), ASK]
    result = run(guided)
    assert (result.output, result.tool_calls, offered(server.requests[1])) == ("Add 2 to what?", [], ["ask_user"])


@pytest.mark.parametrize(
    "reply",
    [
        unsure(step("add", a=12, b=2), "12", 0.9),
        unsure(step("add", a=1, b=70), "70", 0.1),
        unsure(step("add", a=2, b=0), "2", 0.1),
        step("add", a=70, b=2),
    ],
    ids=["worked out", "optional", "given", "no chances known"],
)
def test_what_is_never_doubted(server, reply):
    server.reply = [reply, *ANSWER]
    assert len(run().tool_calls) == 1


def look_up() -> int:
    """Find the value of a."""
    return 1


def wipe() -> None:
    """Delete everything."""


def test_only_a_tool_that_speaks_of_the_lacking_argument_is_offered_in_place_of_asking(server):
    server.reply = [LACKING, step("look_up"), ADD, *ANSWER]
    assert [call.name for call in run(tools=[add, look_up, wipe]).tool_calls] == ["look_up", "add"]
    assert offered(server.requests[1]) == ["look_up", "ask_user"]


def test_an_argument_that_only_describes_what_another_tool_gives_is_not_passed_on(server):
    def renew(isbn: str) -> None: ...
    def find_isbn(title: str) -> None: ...

    server.reply = [step("renew", isbn="ISBN of Emma"), step("find_isbn", title="Emma"), *ANSWER]
    assert [call.name for call in run(tools=[renew, find_isbn], task="Renew Emma.").tool_calls] == ["find_isbn"]


def test_it_must_ask_if_the_other_tool_lacks_an_argument_too(server):
    def fetch(key: str) -> int:
        """Fetch a."""

    server.reply = [LACKING, step("fetch", key=None), ASK]
    result = run(tools=[add, fetch])
    assert (result.output, result.tool_calls) == ("Add 2 to what?", [])


@pytest.mark.parametrize("claim", ["I have added them.", "Added!", "They have been saved.", "I'll remember that."])
def test_an_answer_that_reports_a_deed_with_no_call_is_sent_back(server, guided, claim):
    server.reply = [step(), claim, ADD, step(), claim]
    result = run(guided)
    assert (result.output, len(result.tool_calls)) == (claim, 1)
    assert "No tool was called" in server.requests[2]["messages"][-1]["content"]


def test_a_claim_that_the_model_insists_on_is_marked(server):
    server.reply = [step(), "I saved it."] * 2
    assert run().output == "I saved it.\n\n(No tool was called for this.)"


def test_the_meta_agents_lessons_reach_a_guided_model_alone(server):
    plan = '{"agents": [{"name": "W", "depends_on": [], "role": "r", "task": "Add.", "tools": ["add"]}]}'
    verdict = '{"answer": "3", "met": true}'
    thought = '{{"thought": "One.", "answer": {}}}'.format
    server.reply = [thought(plan), *ANSWER, thought(verdict), plan, "3", verdict]
    for llm in ("local", LLM("large", base_url=server.url)):
        assert MetaAgent([add], llm, toolbox=False, verbose=False).run("Add 1 and 2.")["Judge"].output.answer == "3"
    taught = ['"thought": "To fetch' in request.prompt for request in server.requests]
    assert taught == [True, False, False, True, False, False, False]
    assert "rota.xls" not in str([request["messages"] for request in server.requests[4:]])
