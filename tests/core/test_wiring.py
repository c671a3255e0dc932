import asyncio
import threading

import pytest

from microcrew import Agent, Crew, GraphError, Loop, Map, When, step
from microcrew.testing import ScriptedLLM


def agents(names):
    return [Agent(name, "", f"Be {name}.") for name in names]


def crew(**settings):
    return Crew(llm=ScriptedLLM(lambda request: request.agent.upper()), verbose=False, **settings)


def test_operators_return_the_right_hand_side_and_take_lists_and_tuples():
    with crew():
        a, b, c, d, e = agents("abcde")
        middle = [b, c]
        assert (a >> middle) is middle
        assert (middle >> d) is d
        assert (e << (a, d)) == (a, d)
    assert a.dependents == [b, c, e]
    assert d.dependencies == [b, c]
    assert e.dependencies == [a, d]


def test_a_repeated_edge_is_one_edge():
    a, b = agents("ab")
    a >> b
    b << a
    a.add_dependent(b)
    b.add_dependency([a])
    assert (a.dependents, b.dependencies) == ([b], [a])


def test_changing_the_lists_rewires_both_ends():
    with crew() as team:
        a, b, c = agents("abc")
        a >> c
    c.dependencies.insert(0, b)
    assert (b.dependents, c.dependencies) == ([c], [b, a])
    a.dependents.remove(c)
    assert c.dependencies == [b]
    b.dependents = []
    assert team.run().output == {"a": "A", "b": "B", "c": "C"}


def test_nodes_made_outside_serve_in_several_crews_each_with_its_own_edges():
    a, b = agents("ab")
    with crew() as forwards:
        a >> b
    with crew() as backwards:
        b >> a
    assert (forwards.run().output, backwards.run().output) == ("B", "A")


def test_a_node_made_outside_joins_the_crew_of_the_node_it_is_wired_to():
    with crew() as team:
        (a,) = agents("a")
    b, c = agents("bc")
    b >> c
    a >> b
    assert team.topological_sort() == [a, b, c]


def test_add_agent_keeps_edges_made_outside_any_crew():
    a, b = agents("ab")
    a >> b
    team = crew()
    team.add_agent(b)
    team.add_agent(a)
    assert team.topological_sort() == [a, b]


def test_the_current_crew_is_per_thread_and_task():
    seen = []

    async def build(name):
        with Crew(name) as own:
            await asyncio.sleep(0)
            Agent(name, "", "")
            return [agent.name for agent in own.agents]

    async def both():
        return await asyncio.gather(build("x"), build("y"))

    with crew() as team, Loop():
        assert Crew.current_crew is team
        thread = threading.Thread(target=lambda: seen.append(Crew.current_crew))
        thread.start()
        thread.join()
    assert seen == [None]
    assert Crew.current_crew is None
    assert asyncio.run(both()) == [["x"], ["y"]]


def test_register_agent_adds_to_the_open_crew():
    (a,) = agents("a")
    Crew.register_agent(a)
    with crew() as team:
        Crew.register_agent(a)
    assert team.agents == [a]


def test_a_cycle_is_refused_with_its_path_before_any_call():
    with crew() as team:
        start, a, b, c, tail = agents(["start", "a", "b", "c", "tail"])
        start >> a >> b >> c >> [a, tail]
    with pytest.raises(GraphError, match="cycle: a >> b >> c >> a"):
        team.run()
    assert team.llm.requests == []


def test_two_nodes_of_one_name_are_refused():
    with crew() as team:
        agents("a")
        with Loop():
            agents("a")
    with pytest.raises(ValueError, match="Two nodes are named 'a'"):
        team.run()


def test_an_edge_into_another_crew_is_refused():
    with Crew("first"):
        (a,) = agents("a")
    with Crew("second"):
        (b,) = agents("b")
        with pytest.raises(GraphError, match="'a' is in the crew 'first'"):
            a >> b
    with pytest.raises(GraphError, match="crosses a border"):
        a >> b


@pytest.mark.parametrize("group", [Loop, Map])
def test_an_edge_across_a_groups_border_says_to_wire_the_group(group):
    with crew():
        (outside,) = agents("o")
        with group():
            (inside,) = agents("i")
            with pytest.raises(GraphError, match="wire the loop, map or crew itself"):
                outside >> inside
        with pytest.raises(GraphError, match="wire the loop, map or crew itself"):
            inside >> outside


@pytest.mark.parametrize(("other", "message"), [([], "empty list"), (len, "@step"), ("b", "not a node")])
def test_only_nodes_can_be_wired(other, message):
    (a,) = agents("a")
    with pytest.raises(GraphError, match=message):
        a >> other


def test_a_condition_needs_both_ends():
    with crew() as team:
        a, b = agents("ab")
        with pytest.raises(GraphError, match="no source"):
            When("x") >> b
        a >> When("x")
    with pytest.raises(GraphError, match="wired to 'a' alone"):
        team.run()


def test_a_reused_condition_joins_only_the_pairs_that_it_stands_between():
    with crew():
        a, b, c, d = agents("abcd")
        yes = When("yes")
        a >> yes >> b
        d << yes << c
    assert (b.dependencies, d.dependencies) == ([a], [c])


@pytest.mark.parametrize("group", [Loop, Map, Crew])
def test_empty_groups_are_refused(group):
    with pytest.raises(GraphError, match="empty"):
        crew().run()
    with crew() as team:
        step(lambda: [1], name="items") >> group(name="nothing")
    with pytest.raises(GraphError, match="'nothing' is empty"):
        team.run()


def test_a_step_that_cannot_take_its_dependencies_is_refused_before_any_call():
    with crew() as team:
        agents("ab") >> step(lambda only: only, name="join")
    with pytest.raises(GraphError, match="'join' can't be called.*2 upstream"):
        team.run()
    assert team.llm.requests == []


def test_unnamed_groups_keep_their_names_when_another_is_added():
    def names(extra):
        with crew() as team:
            for name in extra + "ab":
                with Loop():
                    agents(name)
        return [node.name for node in team.agents]

    assert names("") == ["a loop", "b loop"]
    assert names("z") == ["z loop", "a loop", "b loop"]


def test_a_chain_of_ten_thousand_agents_runs_without_recursion():
    with crew() as team:
        chain = agents(f"a{n}" for n in range(10_000))
        for first, second in zip(chain, chain[1:]):  # noqa: B905, RUF007
            first >> second
    result = team.run()
    assert (result.output, result.usage.requests) == ("A9999", 10_000)


@pytest.mark.parametrize("make", [When, Loop, Map])
def test_an_async_predicate_is_refused(make):
    async def never(output):
        return False

    with pytest.raises(GraphError, match="not an async one"):
        make(never)


def test_a_cell_that_wires_an_outside_node_after_its_block_can_run_again():
    (a,) = agents("a")
    for _ in range(2):
        with crew() as team:
            (b,) = agents("b")
        a >> b
        assert team.topological_sort() == [a, b]
