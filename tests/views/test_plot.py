import json
import random
import sys
import time
from xml.etree import ElementTree

import graphviz
import pytest

from microcrew import Agent, Crew, Human, Loop, Map, RunError, When, step
from microcrew._messages import Outline
from microcrew.errors import ConfigError
from microcrew.testing import ScriptedLLM
from microcrew.views.plot import draw

SVG = "{http://www.w3.org/2000/svg}"
ODD = ["Step 1: plan", "dir\\", "<a> <b>", 'say "hi"', "\\N", "R&D", "&amp;", "node", "%1", "#0", "a]b", "é→", "a--b"]


@pytest.fixture(params=["dot", "pygraphviz"])
def renderer(request, program, monkeypatch):
    if request.param == "dot":
        program("dot")
    else:
        monkeypatch.setenv("PATH", "")


def agent(name, **options):
    return Agent(name, "", "Work.", **options)


def search(query: str) -> str:
    return query


def shapes(picture, kind):
    """The lines of text on each node, edge or cluster of the drawn picture."""
    groups = ElementTree.fromstring(picture.pipe(format="svg")).iter(f"{SVG}g")
    found = [group for group in groups if set(kind.split()) <= set(group.get("class", "").split())]
    return [[text.text.strip() for text in group.iter(f"{SVG}text")] for group in found]


def edges(picture):
    laid_out = json.loads(picture.pipe(format="json"))
    names = [one["name"] for one in laid_out["objects"]]
    return {(names[edge["tail"]], names[edge["head"]], edge.get("dir")): edge for edge in laid_out["edges"]}


def test_a_plain_crew_draws_only_its_nodes_their_tools_and_its_edges(renderer):
    with Crew() as crew:
        agent("Poet") >> agent("Writer", tools=search)
    picture = crew.plot()
    assert isinstance(picture, graphviz.Digraph)
    assert "Poet -> Writer" in picture.source
    assert shapes(picture, "graph") == [["Poet", "Writer", "search"]]
    assert len(shapes(picture, "node")) == 2
    assert len(shapes(picture, "edge")) == 1


def test_an_odd_name_is_one_node_labelled_exactly_so(renderer):
    with Crew('the "crew"\\') as crew:
        agent("First") >> [agent(name) for name in ODD]
    assert sorted(shapes(crew.plot(), "node")) == sorted([name] for name in ["First", *ODD])
    assert len(shapes(crew.plot(), "edge")) == len(ODD)


def test_it_renders_to_a_file_and_shows_in_a_notebook(renderer, tmp_path):
    with Crew() as crew:
        agent("Poet")
    assert crew.plot().render(outfile=tmp_path / "a.png", cleanup=True) == str(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    crew.plot().render(tmp_path / "b", format="svg", cleanup=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "b.svg"]
    assert ">Poet</text>" in crew.plot()._repr_mimebundle_()["image/svg+xml"]


def test_with_no_graphviz_a_notebook_gets_text_and_the_install_command(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with Crew() as crew:
        agent("Poet") >> When("good") >> agent("Writer", tools=search)
    (text,) = crew.plot()._repr_mimebundle_().values()
    assert "Writer  after Poet (when " in text
    assert "tools: search" in text
    assert 'pip install "microcrew[plot]"' in text
    with pytest.raises(ConfigError, match=r"microcrew\[plot\]"):
        crew.plot().pipe(format="png")


@pytest.mark.parametrize("script", ["exit 1", "exit 0", "kill -SEGV $$"])
def test_where_dot_fails_the_other_renderer_draws_or_else_there_is_text(script, tmp_path, monkeypatch):
    (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with Crew(llm=ScriptedLLM(["ok"]), verbose=False) as crew:
        agent("Poet")
    result = crew.run()
    assert ">Poet</text>" in result.report(tmp_path / "run.html").read_text("utf-8")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert "Graphviz&#39;s dot" in result.report(tmp_path / "run.html").read_text("utf-8")
    assert "Poet" in crew.plot()._repr_mimebundle_()["text/plain"]


def test_a_person_and_a_kind_that_the_views_do_not_know_say_what_they_are():
    with Crew() as crew:
        Human("Editor", "Is it good?")
    assert shapes(crew.plot(), "node") == [["Editor", "human"]]
    members = (Outline("Nap", "sleep", note="2 s"), Outline("Best", "race", members=(Outline("Runner", "agent"),)))
    picture = draw(Outline("crew", "crew", members=members))
    assert ["Nap", "sleep · 2 s"] in shapes(picture, "node")
    assert shapes(picture, "cluster") == [["Best", "race"]]


def test_a_long_name_is_wrapped_and_cut():
    with Crew() as crew:
        agent("A senior analyst of " + "very " * 50 + "many things")
    (lines,) = shapes(crew.plot(), "node")
    assert len(lines) <= 4
    assert max(map(len, lines)) <= 28
    assert lines[-1].endswith("…")


def test_conditions_are_labelled_and_groups_are_boxes_and_a_loop_has_its_way_back(renderer):
    with Crew() as crew:
        with Loop(max_rounds=2, name="revise") as loop:
            agent("Draft") >> agent("Critic")
        with Map(name="each") as each:
            agent("Item")
        with Crew("inner") as inner:
            agent("Draft")
        agent("Triage") >> When(bool, label="<hard>") >> loop >> each >> inner
    picture = crew.plot()
    assert sorted(shapes(picture, "cluster")) == [["each", "for each item"], ["inner"], ["revise", "2 rounds"]]
    assert sorted(shapes(picture, "node")) == [["Critic"], ["Draft"], ["Draft"], ["Item"], ["Triage"]]
    assert ["<hard>"] in shapes(picture, "edge")
    drawn = edges(picture)
    assert drawn["Triage", "Draft", None]["lhead"] == "cluster_revise"
    assert drawn["Critic", "Item", None]["ltail"] == "cluster_revise"
    assert ("Draft", "Critic", "back") in drawn


def test_the_crews_that_a_node_planned_are_boxes_one_after_another(renderer):
    work = (Outline("Worker", "agent"),)
    plans = (Outline("plan 1", "crew", members=work), Outline("plan 2", "crew", (("plan 1", None),), members=work))
    picture = draw(Outline("crew", "crew", members=(Outline("Meta", "meta", members=plans),)))
    assert len(shapes(picture, "cluster")) == 3
    assert [(edge["ltail"], edge["lhead"]) for edge in edges(picture).values()] == [
        ("cluster_plan 1", "cluster_plan 2")
    ]


def test_a_result_shows_status_time_and_tokens_and_marks_the_longest_path(renderer):
    with Crew(llm=ScriptedLLM({"Start": "go", "Broken": ValueError("no")}), verbose=False) as crew:
        start = agent("Start")
        start >> [step(lambda: time.sleep(0.2), name="slow"), step(lambda: 1, name="fast")]
        with Crew("later") as later:
            agent("Never")
        start >> agent("Broken") >> later
    with pytest.raises(RunError) as failure:
        crew.run()
    picture = failure.value.result.plot()
    captions = {lines[0]: lines[-1] for lines in shapes(picture, "node")}
    assert captions["Start"].endswith(f"s · {failure.value.result['Start'].usage.total_tokens} tokens · $0")
    assert captions["Broken"].startswith("failed")
    assert captions["Never"] == "skipped"
    assert [lines[0] for lines in shapes(picture, "node critical")] == ["Start", "slow"]
    assert len(shapes(picture, "edge critical")) == 1


def test_a_node_in_a_map_shows_the_sum_over_its_items_and_a_replay_shows_as_reused(renderer):
    with Crew(llm=ScriptedLLM(lambda _: "ok"), verbose=False) as crew, Map(over="items"):
        agent("Each")
    result = crew.run({"items": [1, 2, 3]})
    ((_, caption),) = shapes(result.plot(), "node")
    assert caption.startswith("3×")
    assert caption.endswith(f"{result.usage.total_tokens} tokens · $0")
    assert shapes(crew.run(resume=result).plot(), "node") == [["Each", "reused · 3×"]]


def random_sketch(rng, name, names, depth=0):
    members = []
    for _ in range(rng.randint(1, 4)):
        own = f"{rng.choice(['n', *ODD])}{len(names)}"
        after = tuple((m.name, rng.choice([None, None, *ODD[:2]])) for m in members if rng.random() < 0.5)
        names.append(own)
        if depth < 2 and rng.random() < 0.35:
            inside = random_sketch(rng, own, names, depth + 1).members
            members.append(Outline(own, rng.choice(["loop", "map", "crew"]), after, members=inside))
        else:
            members.append(Outline(own, rng.choice(["agent", "step"]), after))
    return Outline(name, "crew", members=tuple(members))


@pytest.mark.parametrize("seed", range(8))
def test_every_node_of_a_random_nested_graph_is_drawn_once(renderer, seed):
    names = []
    picture = draw(random_sketch(random.Random(seed), "crew", names))
    assert sorted(lines[0] for lines in shapes(picture, "node") + shapes(picture, "cluster")) == sorted(names)
