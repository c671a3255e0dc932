import asyncio
import dataclasses
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import microcrew
from microcrew import Agent, Budget, BudgetError, ConfigError, Crew, GraphError, Human, Map, RunError, events, step
from microcrew.testing import ScriptedLLM, call


def chain(replies, names="abc", **settings):
    with Crew(llm=ScriptedLLM(replies), verbose=False, **settings) as crew:
        last = None
        for name in names:
            agent = Agent(name, "", "Work.")
            last = last >> agent if last else agent
    return crew


async def never(request):
    await asyncio.sleep(60)


def test_a_result_gives_each_nodes_output_and_prints_its_own():
    result = chain(["one", "two", "three"]).run()
    assert (result.status, str(result), result["b"].output, list(result)) == ("done", "three", "two", ["a", "b", "c"])
    assert [message.role for message in result["a"].messages] == ["user", "assistant"]
    assert (result.usage.requests, result.usage.output_tokens, result["a"].reused) == (3, 3, False)
    with pytest.raises(KeyError, match="It has: a, b, c"):
        result["z"]


def test_one_crew_serves_many_runs_at_once_with_the_same_requests():
    crew = chain(lambda request: request.messages[-1].content.split("\n")[1])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(crew.run, [f"m{n % 4}" for n in range(16)]))
    assert [result.output for result in results] == [f"m{n % 4}" for n in range(16)]
    assert {result.usage.requests for result in results} == {3}
    assert len({result.run_id for result in results}) == 16
    assert len({(request.agent, request.prompt) for request in crew.llm.requests}) == 12


def test_run_works_where_an_event_loop_is_already_running():
    async def lookup():
        return "found"

    async def notebook_cell():
        return Agent("a", "", "Go.", tools=lookup, llm=ScriptedLLM([call("lookup"), "ok"])).run(verbose=False)

    assert asyncio.run(notebook_cell()) == "ok"


def test_events_are_frozen_and_reach_the_listener_on_the_calling_thread():
    seen = []
    crew = chain(["x"], "a", on_event=lambda event: seen.append((event, threading.current_thread())))
    result = crew.run()
    assert [event.kind for event, _ in seen] == [
        "run_started", "node_started", "model_started", "model_finished", "node_finished", "run_finished",
    ]  # fmt: skip
    assert {(event.run_id, thread) for event, thread in seen} == {(result.run_id, threading.current_thread())}
    assert seen[-1][0].result is result
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0][0].node = "other"


def test_a_listener_that_raises_does_not_cost_the_run(caplog):
    assert chain(["x"], "a", on_event=lambda event: 1 / 0).run().output == "x"
    assert "ZeroDivisionError" in caplog.text


def test_both_streams_give_text_deltas_and_end_with_the_result():
    async def collect():
        return [event async for event in chain(["x", "y"], "ab").astream()]

    for seen in (list(chain(["x", "y"], "ab").stream()), asyncio.run(collect())):
        assert [(e.node, e.text) for e in seen if isinstance(e, events.TextDelta)] == [("a", "x"), ("b", "y")]
        assert seen[-1].result.output == "y"


def test_a_stream_ends_with_the_failed_result():
    *_, last = chain([RuntimeError("down")]).stream()
    assert (last.result.status, last.error) == ("failed", "a failed: RuntimeError: down")


def test_leaving_a_stream_early_cancels_the_run_and_keeps_what_is_done():
    told = []
    crew = chain({"a": "A", "b": never}, on_event=told.append)
    for event in crew.stream():
        if event.kind == "model_started" and event.node == "b":
            break
    result = crew.last_result
    assert told[-1].result is result
    assert (result.status, *(result[name].status for name in "abc")) == ("cancelled", "done", "cancelled", "pending")


def test_leaving_an_async_stream_early_cancels_the_run():
    crew = chain({"a": "A", "b": never})

    async def leave():
        async for event in crew.astream():
            if event.node == "b":
                break
        while not crew.last_result:
            await asyncio.sleep(0.01)

    asyncio.run(leave())
    assert crew.last_result.status == "cancelled"


def test_cancelling_arun_raises_as_asyncio_expects():
    crew = chain({"a": "A", "b": never})
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(crew.arun(), 0.3))
    assert (crew.last_result.status, crew.last_result["a"].output) == ("cancelled", "A")


def test_after_ctrl_c_nothing_new_starts_and_the_run_can_be_resumed():
    async def interrupt(request):
        os.kill(os.getpid(), signal.SIGINT)
        await never(request)

    llm = ScriptedLLM({"first": ["F"], "each": [interrupt, "1", "2", "3"]})
    with Crew(llm=llm, max_concurrency=1, verbose=False) as crew:
        with Map(over="items") as each:
            Agent("each", "", "{item}")
        Agent("first", "", "Go.") >> each
    with pytest.raises(KeyboardInterrupt):
        crew.run({"items": [1, 2, 3]})
    assert (crew.last_result.status, len(llm.requests)) == ("cancelled", 2)
    assert crew.run(resume=crew.last_result).output == ["1", "2", "3"]


def test_a_budget_of_requests_is_never_overshot_even_in_parallel():
    llm = ScriptedLLM(lambda request: "ok")
    with Crew(llm=llm, budget=Budget(requests=5), verbose=False) as crew, Map(over="items"):
        Agent("a", "", "{item}")
    with pytest.raises(RunError, match="budget of 5 requests") as caught:
        crew.run({"items": list(range(8))})
    assert isinstance(caught.value.__cause__, BudgetError)
    assert str(caught.value).count("budget of") == 1
    assert caught.value.result["a"].output == ["ok"] * 5 + [None] * 3
    assert crew.run(resume=caught.value.result).usage.requests == 3


def test_a_budget_of_tokens_stops_before_the_next_request():
    crew = chain(["a long first reply", "x", "y"], budget=Budget(tokens=3))
    with pytest.raises(RunError, match="budget of 3 tokens"):
        crew.run()
    assert [crew.last_result[name].status for name in "ac"] == ["done", "pending"]
    assert [request.agent for request in crew.llm.requests] == ["a"]


def test_a_budget_of_seconds_stops_work_in_flight():
    stopped = []

    async def until_stopped(request):
        try:
            await never(request)
        finally:
            stopped.append(request.agent)

    crew = chain({"a": "A", "b": until_stopped}, budget=Budget(seconds=0.3))
    with pytest.raises(RunError, match="budget of 0.3 seconds"):
        crew.run()
    assert stopped == ["b"]
    assert [crew.last_result[name].status for name in "ab"] == ["done", "cancelled"]


@pytest.mark.parametrize("settings", [{"max_concurrency": 0}, {"budget": 100}, {"llm": 5}])
def test_a_wrong_setting_is_refused_by_name(settings):
    with Crew(**{"llm": ScriptedLLM([]), **settings}) as crew:
        Agent("a", "", "Go.")
    with pytest.raises(ConfigError, match=next(iter(settings))):
        crew.run()


def test_a_crew_of_steps_needs_no_model(capsys):
    with Crew(verbose=False) as crew:
        step(lambda: 2, name="two") >> step(lambda n: n * n, name="square")
    assert crew.run().output == 4
    assert capsys.readouterr() == ("", "")


def test_importing_and_wiring_load_no_dependency():
    code = (
        "import sys; from microcrew import Agent, Crew\n"
        "with Crew(): Agent('a', '', '') >> Agent('b', '', '')\n"
        "print(*{'aiohttp', 'groq', 'pydantic', 'graphviz', 'yaml', 'sqlite3', 'colorama'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    ("mistake", "right_line"),
    [
        (lambda crew: crew.run(topic="x"), 'crew.run({"topic"'),
        (lambda crew: crew.stream(topic="x"), "{'topic': ...}"),
        (lambda crew: crew.agents[0].run(topic="x"), 'agent.run({"topic"'),
        (lambda crew: Agent(role="Poet", goal="Write."), 'Agent("Poet", "You are'),
        (lambda crew: Crew(agents=crew.agents), "with Crew() as crew:"),
        (lambda crew: Crew(crew.agents), "with Crew() as crew:"),
        (lambda crew: crew.kickoff(), "Write crew.run("),
        (lambda crew: crew.run().raw, "Write result.output"),
    ],
)
def test_a_first_mistake_shows_the_right_line(mistake, right_line):
    with Crew(llm=ScriptedLLM(["ok"]), verbose=False) as crew:
        Agent("A", "", "Go.")
    with pytest.raises((TypeError, AttributeError, GraphError)) as error:
        mistake(crew)
    assert right_line in str(error.value)


def test_a_plot_is_saved_at_a_path(tmp_path):
    with Crew() as crew:
        Agent("Poet", "", "Go.")
    crew.plot(tmp_path / "crew.png")
    assert (tmp_path / "crew.png").read_bytes().startswith(b"\x89PNG")


def test_a_persons_output_can_be_changed():
    with Crew(verbose=False, on_question=lambda question: "7") as crew:
        person = Human("Clerk", "How many?")
    person.output = int
    assert crew.run().output == 7


def test_the_package_knows_its_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", microcrew.__version__)
