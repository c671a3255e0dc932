import threading
import time

import pytest
from pydantic import BaseModel

from microcrew import Agent, Budget, Crew, GraphError, Loop, Map, RunError, Store, step, tool
from microcrew.testing import ScriptedLLM, call


@pytest.fixture(params=["memory", "store"])
def again(request, tmp_path):
    """Runs a crew as the continuation of the last one run: by `resume=`, or by a store alone."""
    last = None

    def run(crew, inputs=None, **options):
        nonlocal last
        crew.verbose = False
        if request.param == "store":
            crew.store, options["run_id"] = tmp_path / "runs.db", "one"
        else:
            options["resume"] = last
        try:
            return crew.run(inputs, **options)
        finally:
            last = crew.last_result or last

    return run


def echoes():
    return ScriptedLLM(lambda request: f"{request.agent} read {len(request.prompt)}")


def chain(llm, names="abcd"):
    with Crew(llm=llm) as crew:
        agents = [Agent(name, "", "Work.") for name in names]
        agents[0] >> agents[1] >> agents[2] >> agents[3]
    return crew


def reused(result):
    return "".join(name for name in result if result[name].reused)


def test_an_edit_pays_only_for_what_it_changes(again):
    crew = chain(echoes())
    again(crew)
    crew.agents[2].task_description = "Work much, much harder, and at far greater length than before, please." * 2
    result = again(crew)
    assert (reused(result), result.usage.requests) == ("ab", 2)
    crew.agents[2].task_description = "Work."
    assert again(crew).usage.requests == 0


def test_the_dependents_of_a_rerun_node_that_gives_the_same_output_are_reused(again):
    crew = chain(echoes())
    again(crew)
    assert reused(again(crew, rerun=["b"])) == "acd"
    with pytest.raises(GraphError, match="'bb'"):
        again(crew, rerun="bb")


def test_an_unrelated_node_invalidates_nothing_in_a_crew_built_anew(again):
    again(chain(echoes()))
    assert reused(again(chain(echoes(), "abcdz"))) == "abcd"


def test_inputs_need_not_be_given_again(again):
    crew = chain(echoes())
    again(crew, "a message")
    assert again(crew).usage.requests == 0
    assert again(crew, "another message").usage.requests == 4


def test_without_resume_or_a_run_id_every_run_is_fresh(tmp_path):
    crew = chain(echoes())
    crew.store = tmp_path / "runs.db"
    assert [crew.run().usage.requests for _ in range(2)] == [4, 4]


def test_a_failed_agent_goes_on_from_its_last_call_and_no_tool_runs_twice(again):
    sent = []

    def crew(description, replies):
        def send(to: str):
            sent.append(to)
            raise OSError("bounced")

        send.__doc__ = description
        with Crew(llm=ScriptedLLM(replies)) as made:
            Agent("a", "", "Mail.", tools=send)
        return made

    with pytest.raises(RunError):
        again(crew("Send.", [call("send", to="x"), call("send", to="x"), RuntimeError("down")]))
    assert again(crew("Send.", ["done"])).usage.requests == 1
    edited = again(crew("Send a mail.", [call("send", to="x"), "done"]))
    assert (sent, edited["a"].tool_calls[0].result) == (["x", "x"], "Error: OSError: bounced")


def test_replies_that_made_an_agent_fail_are_not_replayed(again):
    ran = []
    llm = ScriptedLLM([call("note"), "a", "b", "c", "d", "7"])
    with Crew(llm=llm) as crew:
        Agent("a", "", "Count.", tools=tool(lambda: ran.append(1), name="note"), output=int)
    with pytest.raises(RunError):
        again(crew)
    assert (again(crew).output, ran) == (7, [1])


def test_a_loop_and_a_map_resume_where_they_stopped(again):
    llm = ScriptedLLM({"each": lambda request: request.prompt, "round": ["r1", RuntimeError("down"), "r2", "r3"]})
    with Crew(llm=llm) as crew:
        with Map(over="items") as each:
            Agent("each", "", "{item}")
        with Loop() as loop:
            Agent("round", "", "Go.")
        each >> loop
    with pytest.raises(RunError):
        again(crew, {"items": ["x", "x", "y"]})
    result = again(crew)
    assert (result.output, result.usage.requests, result["each"].reused) == ("r3", 2, True)


def defined(source):
    scope = {"__name__": "notebook"}
    exec(source, scope)
    with Crew() as crew:
        step(scope["work"])
    return crew


def test_a_step_runs_again_when_its_code_or_its_helpers_change_but_not_for_a_comment(again):
    source = "def helper(): return 1\ndef work(): return helper() + 10"
    again(defined(source))
    assert again(defined(f"# a comment\n\n{source}  # another"))["work"].reused
    assert again(defined(source.replace("10", "20"))).output == 21
    assert again(defined(source.replace("return 1\n", "return 2\n"))).output == 12


def test_a_step_runs_again_when_a_constant_that_it_closes_over_changes(again):
    def times(factor):
        with Crew() as crew:
            step(lambda: 2 * factor, name="times")
        return crew

    assert [again(times(factor)).output for factor in (2, 3)] == [4, 6]


class Point(BaseModel):
    x: int


def test_a_steps_value_comes_back_in_its_declared_type(again):
    with Crew() as crew:

        @step
        def points() -> tuple[Point, ...]:
            return (Point(x=1),)

        points >> step(lambda given: given[0].x, name="first")
    again(crew)
    result = again(crew)
    assert (result["points"].output, reused(result)) == ((Point(x=1),), "pointsfirst")


def test_in_memory_an_object_stands_in_by_the_call_that_made_it():
    with Crew(verbose=False) as crew:
        with Map() as each:
            step(lambda thing: id(thing), name="use")
        step(lambda: [object()], name="make") >> each
    first = crew.run()
    assert crew.run(resume=first)["use"].reused
    assert crew.run(resume=first, rerun="make").output != first.output


def test_an_input_of_unknown_content_is_never_taken_for_unchanged():
    class Box:
        value = 1

    box = Box()
    with Crew(verbose=False) as crew:
        step(lambda *, box: box.value, name="open")
    first = crew.run({"box": box})
    assert crew.run(resume=first)["open"].reused
    box.value = 2
    with pytest.raises(GraphError, match="content of a Box can't be read.*deps="):
        crew.run(resume=first)
    assert crew.run(resume=first, rerun="open").output == 2


def test_a_value_that_a_later_step_mutated_is_not_replayed():
    with Crew(verbose=False) as crew:
        step(lambda: [1], name="make") >> step(lambda items: items.append(2) or list(items), name="grow")
    assert crew.run(resume=crew.run()).output == [1, 2]


def test_a_step_runs_again_when_a_default_or_its_objects_setting_changes(again):
    class Scale:
        def __init__(self, factor):
            self.factor, self.calls = factor, 0

        def apply(self, table={"base": 1}):  # noqa: B006
            self.calls += 1
            return self.factor * table["base"]

    def scaled(scale):
        with Crew() as crew:
            step(scale.apply)
        return crew

    three = Scale(3)
    assert [again(scaled(scale)).output for scale in (Scale(2), three, three)] == [2, 3, 3]
    assert three.calls == 1
    Scale.apply.__defaults__ = ({"base": 5},)
    assert again(scaled(three)).output == 15


def test_a_helpers_calls_are_kept_when_its_caller_does_something_else_first(again):
    sent = []

    def crew(task, first):
        replies = {"boss": [*first, call("helper", message="go"), "ok"], "helper": [call("mail"), "sent"]}
        with Crew(llm=ScriptedLLM(replies)) as made:
            helper = Agent("helper", "", "Mail.", tools=tool(lambda: sent.append(1), name="mail"))
            Agent("boss", "", task, tools=[helper, tool(lambda: 1, name="look")])
        return made

    again(crew("Go.", []))
    again(crew("Look first.", [call("look")]))
    assert sent == [1]


def test_a_blocking_call_that_finishes_after_the_run_was_stopped_is_not_made_again():
    may_finish, sent = threading.Event(), []
    with Crew(budget=Budget(seconds=0.05), verbose=False) as crew:
        step(lambda: may_finish.wait(20) and sent.append(1), name="mail")
    with pytest.raises(RunError):
        crew.run()
    may_finish.set()
    crew.budget = None
    assert (crew.run(resume=crew.last_result)["mail"].reused, sent) == (True, [1])


def test_calls_that_came_from_a_store_go_on_to_a_resume_in_memory_and_to_another_store(tmp_path):
    crew = chain(echoes())
    crew.verbose, crew.store = False, tmp_path / "first.db"
    crew.run(run_id="one")
    from_store = crew.run(run_id="one")
    crew.store = None
    in_memory = crew.run(resume=from_store)
    crew.store = tmp_path / "second.db"
    crew.run(resume=from_store)
    assert (reused(in_memory), reused(crew.run(run_id="one"))) == ("abcd", "abcd")
    assert in_memory.output == from_store.output


def test_a_long_replay_waits_for_a_slow_store_and_piles_up_no_events(tmp_path):
    written = []

    class SlowStore(Store):
        def claim(self, *arguments):
            run = super().claim(*arguments)
            write = run.write

            def slowly(outcomes, events):
                time.sleep(0.05)
                written.append(len(events))
                write(outcomes, events)

            run.write = slowly
            return run

    with Crew(llm=ScriptedLLM(lambda request: "ok"), store=tmp_path / "runs.db", verbose=False) as crew:
        with Map(over="rows"):
            Agent("Scorer", "You score.", "Score {item}.")
    crew.run({"rows": list(range(1000))}, run_id="one")
    with SlowStore(tmp_path / "runs.db") as store:
        crew.store = store
        assert crew.run(run_id="one").usage.requests == 0
        assert len(store.events("one")) > 5000
    assert max(written) < 1500
