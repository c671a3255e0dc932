import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

from microcrew import Agent, Crew, GraphError, Loop, Map, RunError, When, step
from microcrew.testing import ScriptedLLM, call


def agent(name, task="Work.", **options):
    return Agent(name, "", task, **options)


def prompts(llm, name):
    return [request.prompt for request in llm.requests if request.agent == name]


def test_a_router_runs_one_branch_and_the_join_gets_what_exists():
    llm = ScriptedLLM({"router": "Billing.", "billing": "paid", "join": "bye"})
    with Crew(llm=llm, verbose=False) as crew:
        router = agent("router", output=Literal["billing", "tech"])
        billing, tech, join = agent("billing"), agent("tech"), agent("join")
        router >> When("billing") >> billing
        router >> When("tech") >> tech >> agent("after tech")
        [billing, tech] >> join
        [billing, tech] >> step(lambda *both: both, name="both")
    result = crew.run()
    assert result.output == {"join": "bye", "both": ("paid", None)}
    assert (result["tech"].status, result["after tech"].status) == ("skipped", "skipped")
    assert "tech" not in prompts(llm, "join")[0]


@pytest.mark.parametrize(("value", "status"), [(1, "done"), (7, "done"), (2, "skipped")])
def test_several_conditions_on_one_pair_mean_either(value, status):
    with Crew(verbose=False) as crew:
        source, target = step(lambda: value, name="source"), step(lambda n: n, name="target")
        source >> When(1) >> target
        source >> When(lambda n: n > 5) >> target
    result = crew.run()
    assert (result["target"].status, result.output) == (status, value)


def test_a_condition_that_raises_fails_its_target():
    with Crew(verbose=False) as crew:
        step(lambda: "text", name="source") >> When(lambda output: output.good) >> step(lambda x: x, name="target")
    with pytest.raises(RunError, match="target failed: AttributeError"):
        crew.run()


def test_a_step_stays_callable_and_passes_any_object_whole():
    thing = object()

    @step
    def make():
        return thing

    @step(name="look")
    async def inspect(made, *, topic, missing="default"):
        return made is thing, topic, missing

    with Crew(verbose=False) as crew:
        make >> inspect
    assert make() is thing
    assert crew.run({"topic": "sea", "unused": 1})["look"].output == (True, "sea", "default")


class Verdict(BaseModel):
    good: bool


def test_a_loop_repeats_until_satisfied_and_everyone_after_sees_every_round():
    llm = ScriptedLLM(
        {"brief": "BRIEF", "draft": ["D1", "D2"], "judge": [{"good": False}, {"good": True}], "publish": "out"}
    )
    with Crew(llm=llm, verbose=False) as crew:
        with Loop(until=lambda verdict: verdict.good, max_rounds=5, name="review") as review:
            agent("draft") >> agent("judge", output=Verdict)
        agent("brief") >> review >> [agent("publish"), step(lambda verdict: verdict, name="last")]
    result = crew.run()
    assert result["last"].output == result["review"].output == Verdict(good=True)
    assert (result["draft"].output, result["review"].rounds, result["review"].satisfied) == ("D2", 2, True)
    assert all(part in prompts(llm, "draft")[1] for part in ("BRIEF", "D1", '{"good": false}'))
    assert prompts(llm, "judge")[1].index("D1") < prompts(llm, "judge")[1].index("D2")
    for label in ("draft, round 1", "judge, round 1", "draft, round 2", "judge, round 2"):
        assert f'from="{label}"' in prompts(llm, "publish")[0]


def test_reaching_max_rounds_is_no_error_and_is_recorded():
    with Crew(verbose=False) as crew, Loop(until=lambda n: n > 100, max_rounds=4, name="count"):
        step(lambda *, previous: (previous or 0) + 1, name="add")
    result = crew.run()
    assert (result.output, result["count"].rounds, result["count"].satisfied) == (4, 4, False)


def test_a_map_of_a_thousand_keeps_their_order():
    async def reply(request):
        number = int(request.prompt.split()[1])
        await asyncio.sleep(number % 3 / 1000)
        return number * 2

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew:
        with Map() as each:
            agent("double", "Double {item}", output=int)
        step(lambda: list(range(1000)), name="numbers") >> each
    result = crew.run()
    assert result.output == result["double"].output == list(range(0, 2000, 2))
    assert result["double"].usage.requests == result.usage.requests == 1000


def test_an_empty_map_gives_an_empty_list():
    with Crew(verbose=False) as crew, Map(over="items"):
        step(lambda item: item, name="same")
    result = crew.run({"items": ()})
    assert result.output == result["same"].output == []


def test_an_agent_that_does_not_mention_the_item_gets_it_as_context():
    llm = ScriptedLLM(lambda request: "ok")
    with Crew(llm=llm, verbose=False) as crew:
        with Map(over=lambda found: found["cities"]) as each:
            agent("guide")
        step(lambda: {"cities": ["Oslo"]}, name="find") >> each
    crew.run()
    assert prompts(llm, "guide") == ['<context from="item">\nOslo\n</context>\n\nWork.']


def test_a_failed_item_is_named_and_the_others_are_kept():
    with Crew(verbose=False) as crew, Map(over="items", name="each"):
        step(lambda *, item: 6 // item, name="divide")
    with pytest.raises(RunError, match=r"each\[1\] / divide failed: ZeroDivisionError"):
        crew.run({"items": [1, 0, 3]})
    result = crew.last_result
    assert result["each"].output == result["divide"].output == [6, None, 2]
    assert result["divide"].status == "failed"


@pytest.mark.parametrize("items", ["abc", {"a": 1}, None, {1}])
def test_a_map_refuses_anything_but_a_list_or_tuple(items):
    with Crew(verbose=False) as crew, Map(over="items"):
        step(lambda item: item, name="same")
    with pytest.raises(RunError, match="needs a list or a tuple"):
        crew.run({"items": items})


@pytest.mark.parametrize(("over", "message"), [(None, "has no items"), ("absent", "input 'absent'")])
def test_a_map_with_nothing_to_map_over_is_refused_before_the_run(over, message):
    with Crew(verbose=False) as crew, Map(over=over):
        step(lambda item: item, name="same")
    with pytest.raises(GraphError, match=message):
        crew.run()


def test_maps_nest():
    with Crew(verbose=False) as crew, Map(over="rows"), Map():
        step(lambda cell: cell + 1, name="add")
    assert crew.run({"rows": [[1, 2], [], [3]]})["add"].output == [[2, 3], [], [4]]


def test_a_crew_inside_a_crew_is_one_node_with_its_own_names_and_model():
    def team(name, answer):
        with Crew(name, llm=ScriptedLLM(lambda request: answer)) as inner:
            agent("writer")
        return inner

    left, right = team("left", "L"), team("right", "R")
    with Crew(verbose=False) as crew:
        step(lambda: "SEED", name="seed") >> [left, right] >> step(lambda a, b: a + b, name="join")
    result = crew.run()
    assert (result.output, result["right", "writer"].output, result.usage.requests) == ("LR", "R", 2)
    assert "SEED" in left.llm.requests[0].prompt
    with pytest.raises(KeyError, match="Say which"):
        result["writer"]


def test_an_agent_or_a_crew_as_a_tool_runs_within_the_run_and_is_not_also_scheduled():
    llm = ScriptedLLM(
        {
            "boss": [(call("Fact_checker", message="Is it?"), call("team", message="Go")), "done"],
            "Fact checker": "It is.",
            "member": "Went.",
        }
    )
    with Crew(llm=llm, verbose=False) as crew:
        with Crew("team") as team:
            agent("member", "Do this: {message}")
        agent("boss", tools=[agent("Fact checker"), team])
    result = crew.run()
    assert (result.output, result.usage.requests, result["boss"].usage.requests) == ("done", 4, 4)
    assert [used.result for used in result["boss"].tool_calls] == ["It is.", "Went."]
    assert prompts(llm, "member") == ["Do this: Go"]
    assert "Is it?" in prompts(llm, "Fact checker")[0]


def test_agents_that_call_each_other_are_stopped_at_the_depth_limit():
    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call(request.tools[0].name, message="again")

    with Crew(llm=ScriptedLLM(reply), max_concurrency=1, verbose=False) as crew:
        ping = agent("ping")
        ping.tools = agent("pong", tools=ping)
    assert "at most 5 deep" in crew.run().output


def test_the_failure_of_an_agent_used_as_a_tool_goes_to_its_caller():
    llm = ScriptedLLM({"boss": [call("helper", message="hi"), "coped"], "helper": RuntimeError("down")})
    with Crew(llm=llm, verbose=False) as crew:
        agent("boss", tools=agent("helper"))
    result = crew.run()
    assert result.output == "coped"
    assert "down" in result["boss"].tool_calls[0].result
