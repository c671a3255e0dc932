import asyncio
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from microcrew import Agent, Crew, Loop, Map, RunError, When, step
from microcrew.testing import ScriptedLLM, call


def agents(names, **options):
    return [Agent(name, "", "Work.", **options) for name in names]


def senders(request):
    return re.findall(r'<context from="(.*?)">\n(.*?)\n</context>', request.prompt)


def test_a_node_with_two_paths_to_it_runs_once_with_both_outputs_in_declared_order():
    llm = ScriptedLLM(lambda request: request.agent * 2)
    with Crew(llm=llm, verbose=False) as crew:
        a, b, c, d = agents("abcd")
        a >> b >> c >> d
        a >> d
    crew.run()
    assert [senders(request) for request in llm.requests if request.agent == "d"] == [[("c", "cc"), ("a", "aa")]]


def test_a_node_does_not_wait_for_an_unrelated_slow_one():
    after_ran = threading.Event()
    with Crew(verbose=False) as crew:
        step(lambda: after_ran.wait(20), name="slow")
        step(lambda: 1, name="fast") >> step(lambda _: after_ran.set(), name="after")
    assert crew.run()["slow"].output is True


def test_where_slots_are_short_the_longest_remaining_path_goes_first():
    llm = ScriptedLLM(lambda request: "ok")
    with Crew(llm=llm, max_concurrency=1, verbose=False) as crew:
        _, a, b, c, d = agents(["short", "a", "b", "c", "d"])
        a >> b >> c >> d
    crew.run()
    assert [request.agent for request in llm.requests] == ["a", "b", "c", "short", "d"]


@pytest.mark.parametrize("limit", [1, 3])
def test_nested_groups_and_agents_as_tools_share_the_limit_and_never_deadlock(limit):
    busy = peak = 0

    async def reply(request):
        nonlocal busy, peak
        busy += 1
        peak = max(peak, busy)
        await asyncio.sleep(0.001)
        busy -= 1
        first = request.tools and request.messages[-1].role == "user"
        return (call("helper", message="one"), call("helper", message="two")) if first else "ok"

    with Crew(llm=ScriptedLLM(reply), max_concurrency=limit, verbose=False) as crew:
        (helper,) = agents(["helper"])
        with Map(over="items"), Loop(max_rounds=2), Crew("inner"):
            agents("ab", tools=helper)
    result = crew.run({"items": [1, 2, 3]})
    assert result.usage.requests == 3 * 2 * 2 * 4
    assert peak == limit


def test_a_failure_skips_its_descendants_and_lets_the_other_branches_finish():
    llm = ScriptedLLM({"a": "A", "bad": RuntimeError("boom"), "good": "G", "last": "L"})
    with Crew(llm=llm, verbose=False) as crew:
        a, bad, good, join, tail, last = agents(["a", "bad", "good", "join", "tail", "last"])
        a >> [bad, good] >> join >> tail
        good >> last
    with pytest.raises(RunError, match="bad failed: RuntimeError: boom") as caught:
        crew.run()
    result = caught.value.result
    assert result is crew.last_result
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert [result[name].status for name in ("bad", "join", "tail", "last")] == ["failed", "skipped", "skipped", "done"]
    with pytest.raises(RunError, match="no output"):
        result.output


@pytest.mark.parametrize("error", [SystemExit(1), KeyboardInterrupt(), StopIteration(), asyncio.CancelledError()])
@pytest.mark.parametrize("blocking", [True, False])
def test_nothing_that_a_step_raises_can_hang_the_run(error, blocking):
    def sync():
        raise error

    async def not_sync():
        raise error

    with Crew(verbose=False) as crew:
        step(sync if blocking else not_sync, name="odd")
        step(lambda: 1, name="fine")
    with pytest.raises(RunError, match="odd failed"):
        crew.run()
    assert crew.last_result["fine"].output == 1


@st.composite
def dags(draw):
    count = draw(st.integers(1, 12))
    pairs = [(a, b) for b in range(count) for a in range(b)]
    edges = draw(st.lists(st.sampled_from(pairs), max_size=30)) if pairs else []
    return draw(st.permutations(range(count))), edges


@settings(max_examples=60)
@given(dags(), st.integers(1, 4), st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_each_agent_runs_once_after_its_dependencies_with_exactly_their_outputs(dag, limit, delays):
    order, edges = dag
    ended = []

    async def reply(request):
        sources = dict.fromkeys(f"n{a}" for a, b in edges if f"n{b}" == request.agent)
        assert set(sources) <= set(ended)
        assert senders(request) == [(name, f"by {name}") for name in sources]
        for _ in range(delays[int(request.agent[1:])]):
            await asyncio.sleep(0)
        ended.append(request.agent)
        return f"by {request.agent}"

    with Crew(llm=ScriptedLLM(reply), max_concurrency=limit, verbose=False) as crew:
        nodes = dict(zip(order, agents(f"n{n}" for n in order), strict=True))
        for a, b in edges:
            nodes[a] >> nodes[b]
    crew.run()
    assert sorted(ended) == sorted(f"n{n}" for n in order)


# Skips and nested groups, against a sequential model of the rules. A shape is a list of (kind, edges, inner shape),
# and an edge is (source, the parity that its condition asks for, or None).


@st.composite
def shapes(draw, depth=2):
    shape = []
    for index in range(draw(st.integers(1, 4))):
        kind = draw(st.sampled_from(["step", "step", "loop", "map", "crew"] if depth else ["step"]))
        sources = draw(st.lists(st.integers(0, index - 1), unique=True, max_size=3)) if index else []
        edges = [(source, draw(st.sampled_from([None, None, 0, 1]))) for source in sources]
        shape.append((kind, edges, None if kind == "step" else draw(shapes(depth - 1))))
    return shape


def number(value):
    return sum(repr(value).encode())


def work(name, inputs, log):
    log.append((name, inputs))
    return number((name, inputs)) % 97


def items_of(*outputs):
    return list(range(number(outputs) % 3))


def build(shape, prefix, log):
    nodes = []
    for index, (kind, edges, inner) in enumerate(shape):
        name = f"{prefix}{index}"
        if kind == "step":
            node = step(lambda *inputs, name=name: work(name, inputs, log), name=name)
        else:
            make = {
                "loop": lambda name: Loop(lambda output: number(output) % 3 == 0, 2, name),
                "map": lambda name, wired=bool(edges): Map(items_of if wired else "items", name),
                "crew": Crew,
            }[kind]
            with make(name) as node:
                build(inner, f"{name}.", log)
        for source, parity in edges:
            condition = When(lambda output, parity=parity: number(output) % 2 == parity)
            nodes[source] >> node if parity is None else nodes[source] >> condition >> node
        nodes.append(node)


def by_the_rules(shape, prefix, upstream, log):
    outputs = {}
    for index, (kind, edges, inner) in enumerate(shape):
        name = f"{prefix}{index}"
        holding = [s in outputs and number(outputs[s]) % 2 == parity for s, parity in edges if parity is not None]
        if (holding and not any(holding)) or (edges and not any(source in outputs for source, _ in edges)):
            continue
        inputs = tuple(outputs.get(source) for source, _ in edges) if edges else upstream
        if kind == "step":
            outputs[index] = work(name, inputs, log)
        elif kind == "map":
            items = items_of(*(outputs[source] for source, _ in edges if source in outputs)) if edges else [5, 6]
            outputs[index] = [by_the_rules(inner, f"{name}.", (item,), log) for item in items]
        else:
            outputs[index] = by_the_rules(inner, f"{name}.", inputs, log)
            if kind == "loop" and number(outputs[index]) % 3:
                outputs[index] = by_the_rules(inner, f"{name}.", inputs, log)
    feeding = {source for _, edges, _ in shape for source, _ in edges}
    feeding_what_ran = {source for index in outputs for source, _ in shape[index][1]}
    final = [i for i in outputs if i not in feeding] or [i for i in outputs if i not in feeding_what_ran]
    return outputs[final[0]] if len(final) == 1 else {f"{prefix}{index}": outputs[index] for index in final}


@settings(max_examples=120)
@given(shapes(), st.sampled_from([1, 2, 32]))
def test_skips_and_nested_groups_follow_a_sequential_model_of_the_rules(shape, limit):
    log, expected_log = [], []
    with Crew(max_concurrency=limit, verbose=False) as crew:
        build(shape, "n", log)
    assert crew.run({"items": [5, 6]}).output == by_the_rules(shape, "n", (), expected_log)
    assert sorted(map(repr, log)) == sorted(map(repr, expected_log))
