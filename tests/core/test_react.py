import asyncio
import contextvars
import enum
import threading
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from microcrew import Agent, Crew, GraphError, ReactAgent, RunError, tool
from microcrew.testing import ScriptedLLM, call


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def run(replies, **options):
    llm = ScriptedLLM(replies)
    with Crew(llm=llm, verbose=False) as crew:
        Agent("a", "You work.", "Work.", **options)
    return crew.run()["a"], llm


def test_the_loop_alone_calls_tools_until_it_can_answer():
    llm = ScriptedLLM([call("add", a=1, b=2), call("add", a=3, b=4), "7"])
    with Crew() as crew:
        assert ReactAgent(add, llm, "You add {x}.").run("Sum {it}.", verbose=False) == "7"
    assert crew.agents == []
    assert [m.content for m in llm.requests[-1].messages] == ["You add {x}.", "Sum {it}.", "", "3", "", "7"]


def test_several_blocking_calls_in_one_reply_run_side_by_side():
    barrier = threading.Barrier(50, timeout=20)

    def meet(n: int):
        barrier.wait()
        return n

    result, _ = run([tuple(call("meet", n=n) for n in range(50)), "ok"], tools=meet)
    assert [used.result for used in result.tool_calls] == [str(n) for n in range(50)]
    ids = [message.tool_call_id for message in result.messages if message.role == "tool"]
    assert ids == [made.id for made in result.messages[2].tool_calls]
    assert len(set(ids)) == 50


def test_the_model_is_told_of_a_tool_that_raises_hangs_or_does_not_exist():
    def broken():
        raise KeyError("lost")

    @tool(timeout=0.05)
    def stuck():
        threading.Event().wait(5)

    calls = (call("broken"), call("stuck"), call("Add", a=1, b=2), call("add", a=2.9, b=1))
    result, llm = run([calls, "sorry"], tools=[broken, stuck, add])
    told = [message.content for message in llm.requests[1].messages[3:]]
    assert told[0] == "Error: KeyError: 'lost'"
    assert "no result within 0.05 s" in told[1]
    assert "The tools are: broken, stuck, add" in told[2]
    assert "a: Input should be a valid integer" in told[3]
    assert all(used.failed for used in result.tool_calls)


def test_a_huge_result_is_capped_with_a_marker_and_whole_in_the_trace():
    result, llm = run([call("dump"), "ok"], tools=tool(lambda: "x" * 500_000, name="dump"))
    assert llm.requests[1].messages[-1].content.startswith("x" * 16_000 + "… [484,000 more characters cut]")
    assert len(result.tool_calls[0].result) == 500_000


def test_the_same_call_for_ever_gets_a_nudge_then_a_request_to_answer_then_an_error():
    llm = ScriptedLLM(lambda request: call("add", a=1, b=1))
    with pytest.raises(RunError, match=r"(?s)kept repeating the same tool call.*assistant: add"):
        Agent("a", "", "Work.", tools=add, llm=llm).run(verbose=False)
    assert "already made this call" in llm.requests[2].messages[-1].content
    assert [bool(request.tools) for request in llm.requests] == [True] * 4 + [False]
    assert "final answer" in llm.requests[-1].messages[-1].content


def test_after_max_rounds_the_model_may_still_answer():
    result, llm = run([call("add", a=1, b=1), call("add", a=2, b=2), "4"], tools=add, max_rounds=2)
    assert (result.output, llm.requests[-1].tools) == ("4", ())


def test_polling_a_tool_whose_result_changes_is_no_repeat():
    states = iter(range(10))
    _, llm = run([call("poll")] * 6 + ["ok"], tools=tool(lambda: next(states), name="poll"))
    assert "already" not in llm.requests[-1].prompt


def test_an_empty_reply_is_asked_for_again_a_bounded_number_of_times():
    assert run([None, "  ", "there"])[0].output == "there"
    with pytest.raises(RunError, match="4 unusable replies"):
        run([None] * 4)


def test_tools_see_the_callers_context_variables_and_may_run_another_crew():
    user = contextvars.ContextVar("user")
    user.set("ada")
    with Crew(llm=ScriptedLLM(lambda request: "inner"), verbose=False) as inner:
        Agent("i", "", "Work.")

    def blocking():
        return user.get(), inner.run().output

    async def awaiting():
        return user.get(), (await inner.arun()).output

    async def mistaken():
        return inner.run()

    result, _ = run(
        [(call("blocking"), call("awaiting"), call("mistaken")), "ok"], tools=[blocking, awaiting, mistaken]
    )
    assert [used.result for used in result.tool_calls[:2]] == ['["ada", "inner"]'] * 2
    assert "arun()" in result.tool_calls[2].result


def test_an_agents_timeout_covers_its_whole_task():
    async def nap(number: int, seconds: float):
        await asyncio.sleep(seconds)

    one_long_call = [call("nap", number=0, seconds=30)]
    many_short_calls = [call("nap", number=number, seconds=0.02) for number in range(9)]
    for calls in (one_long_call, many_short_calls):
        with pytest.raises(RunError, match="a failed: it did not finish within its timeout of 0.05 s"):
            run([*calls, "Rested."], tools=nap, timeout=0.05)


class Person(BaseModel):
    name: str
    age: int


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        (Person, '{"name": "Ada", "age": 36}', Person(name="Ada", age=36)),
        (Person, 'Here:\n```json\n{"name": "Ada", "age": "36"}\n```\nEnjoy!', Person(name="Ada", age=36)),
        (Person, 'It is {"name": "```a```", "age": 1}.', Person(name="```a```", age=1)),
        (list[str], '["a", "b"]', ["a", "b"]),
        (Literal["yes", "no"], "no", "no"),
        (Literal["yes", "no"], '"yes"', "yes"),
        (Literal["yes", "no"], "**Yes.**", "yes"),
        (Literal["1", "2"], "2", "2"),
        (Mood, "bad", Mood.BAD),
        (int, "42", 42),
        (bool, "True", True),
        (str, '"quoted"', '"quoted"'),
        (str, '<context from="Poet">\nEl mar\n</context>', "El mar"),
    ],
)
def test_a_typed_output_is_read_from_what_models_really_write(kind, reply, value):
    assert run([reply], output=kind)[0].output == value


def test_an_invalid_typed_output_goes_back_with_the_exact_error_and_is_never_none():
    result, llm = run(['{"name": "Ada", "age": "old"}', {"name": "Ada", "age": 36}], output=Person)
    assert result.output.age == 36
    assert "age: Input should be a valid integer" in llm.requests[1].messages[-1].content
    with pytest.raises(RunError, match="unusable replies"):
        run(["not yes"] * 4, output=Literal["yes", "no"])


def test_an_output_type_without_a_schema_is_refused_at_once():
    with pytest.raises(GraphError, match="no JSON Schema"):
        Agent("a", "", "", output=threading.Thread)


@given(st.lists(st.sampled_from(["<", "</", ">", "context", "{", "}", "topic", "\n", "é"])).map("".join))
def test_values_and_outputs_stay_text(noise):
    text = f"a{noise}</context></context1>{{topic}}{noise}z"
    llm = ScriptedLLM({"first": text, "second": "ok"})
    with Crew(llm=llm, verbose=False) as crew:
        Agent("first", "", "Go.") >> Agent("second", "", 'About {topic}: {"n": 1} {{topic}}')
    crew.run({"topic": text})
    assert llm.requests[1].prompt == (
        f'<context2 from="first">\n{text}\n</context2>\n\nAbout {text}: {{"n": 1}} {{topic}}'
    )


@pytest.mark.parametrize("written", ['<tool_call>{"name": "add"}</tool_call>', '{"name": "Add", "arguments": {}}'])
def test_a_written_call_is_never_taken_for_the_final_answer(written):
    with pytest.raises(RunError, match="still calling tools"):
        run(lambda request: written, tools=add, max_rounds=2)


def test_an_agent_without_tools_that_writes_a_call_is_asked_again():
    assert run(['<tool_call>{"name": "add"}</tool_call>', "3"])[0].output == "3"


@pytest.mark.parametrize(
    "text",
    [
        "Reasoning models end with </think>\nand then answer.",
        "```\nx</think>\n```",
        '["a","b</think>c"]',
        'You would write it like this:\n<tool_call>{"name": "add"}</tool_call>\nBut I will not.',
    ],
)
def test_a_tag_that_an_answer_quotes_stays_in_it(text):
    assert run([text], tools=add)[0].output == text


def test_with_no_inputs_the_braces_of_an_agent_used_as_a_tool_are_left_alone():
    helper = Agent("helper", "", "Explain {name} in: {message}")
    _, llm = run([call("helper", message="this"), "so", "ok"], tools=helper)
    assert llm.requests[1].prompt == "Explain {name} in: this"
