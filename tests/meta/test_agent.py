import asyncio
import runpy
import sys
from pathlib import Path

import pytest

from microcrew import Budget, ConfigError, Crew, GraphError, ModelError, RunError, tool
from microcrew.meta import MetaAgent
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Files, Web
from tests.meta.story import MET, UNCHECKED, asked, code, meta_with, part, plan
from tests.search_server import search_server

NOT_MET = {"answer": "The file is missing.", "met": False}
WRITE = call("write_file", path="x.txt", text="1966")


def test_a_goal_is_planned_run_as_a_crew_and_judged(tmp_path):
    parts = plan(part("Saver", "write_file", after=["Finder"]), part("Finder", "web_search"))
    script = {"Planner": parts, "Finder": [call("web_search", query="Rance"), "In 1966."], "Saver": [WRITE, "Saved."]}
    with search_server() as site:
        meta = meta_with(script, [Web(search_url=site.search_url), Files(tmp_path)], max_concurrency=1)
        result = meta.run("Find out when Rance opened and save it to x.txt.")
    assert (result.output, (tmp_path / "x.txt").read_text(), site.queries) == ("All done.", "1966", ["Rance"])
    assert "In 1966." in asked(meta, "Saver")[0].prompt and "Called write_file" in asked(meta, "Judge")[0].prompt
    assert [spec.name for spec in asked(meta, "Saver")[0].tools] == ["write_file", "ask_user", "make_tool"]
    assert result.usage.requests == 6 and result["Judge"].output.met and meta.last_result is result
    assert all(name in result.plot().source for name in ("Planner", "plan 1", "Finder", "Saver", "Judge"))


def test_by_default_it_has_the_web_and_asks_before_touching_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llm = ScriptedLLM({"Planner": plan(part("W", "write_file")), "W": [WRITE, "Saved."], "Judge": MET})
    meta = MetaAgent(llm=llm, verbose=False)
    paused = meta.run("Save it.")
    assert paused.status == "paused" and not list(tmp_path.iterdir()) and "web_search" in llm.requests[0].prompt
    result = meta.run("Save it.", resume=paused, answers={paused.questions[0].id: True})
    assert (tmp_path / "x.txt").read_text() == "1966" and result.usage.requests == 2


def test_it_works_without_the_extras(monkeypatch):
    for module in ("ddgs", "pydantic_monty"):
        monkeypatch.setitem(sys.modules, module, None)
    llm = ScriptedLLM([plan(part("W")), "4", "4", MET])
    assert MetaAgent(llm=llm, verbose=False).run("Add.").output == UNCHECKED
    assert "web_search" not in llm.requests[0].prompt and "make_tool" not in llm.requests[0].messages[-1].content


def test_a_task_without_tools_is_reasoned_checked_and_may_ask_the_user():
    script = {
        "Planner": plan(part("R")),
        "R (draft)": [call("ask_user", question="Of what?"), "7 * 8 is 54"],
        "R": "56",
    }
    meta = meta_with(script, on_question=lambda question: "7 and 8")
    assert meta.run("Multiply.")["R"].output == "56"
    first, second = asked(meta, "R (draft)")
    assert "step by step" in first.prompt and "7 and 8" in second.prompt and "is 54" in asked(meta, "R")[0].prompt


def test_independent_workers_run_at_the_same_time():
    both = asyncio.Barrier(2)

    async def meet(request):
        await asyncio.wait_for(both.wait(), 20)
        return "here"

    meta = meta_with({"Planner": plan(part("A", "make_tool"), part("B", "make_tool")), "A": meet, "B": meet})
    assert asyncio.run(meta.arun("Meet."))["B"].output == "here"


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (plan(part("A", "os:system")), "tools.0"),
        (plan(part("A", after=["Nobody"])), "Nobody"),
        (plan(part("A", after=["B"]), part("B", after=["A"])), "cycle"),
        (plan(part("A", "make_tool"), part("A", "make_tool", task="More.")), "Two nodes"),
        (plan(*(part(name) for name in "ABCDEF")), "at most 5"),
        (plan(), "at least 1"),
        ("First I would search.", "JSON"),
    ],
)
def test_an_invalid_plan_goes_back_with_its_error(bad, words):
    meta = meta_with({"Planner": [bad, plan(part("W", "make_tool"))], "W": "ok"})
    assert meta.run("Work.").output == UNCHECKED
    assert words in asked(meta, "Planner")[1].messages[-1].content


def test_it_plans_again_with_what_went_wrong(tmp_path):
    plans = [plan(part("W", "make_tool")), plan(part("W", "write_file"))]
    meta = meta_with({"Planner": plans, "W": ["I saved it.", WRITE, "ok"], "Judge": [NOT_MET, MET]}, [Files(tmp_path)])
    result = meta.run("Save it.")
    assert all(words in asked(meta, "Planner")[1].prompt for words in ("Called no tool.", "The file is missing."))
    assert (result["plan 1", "W"].output, result["W"].output) == ("I saved it.", "ok")
    assert result.output.startswith("All done.")


def test_after_its_last_plan_it_says_what_it_could_not_do(tmp_path):
    meta = meta_with({"Planner": plan(part("W", "make_tool")), "W": "", "Judge": NOT_MET}, max_plans=2)
    result = meta.run("Save it.")
    assert result.output == "The goal was not met, after 2 plans. The file is missing."
    assert result["W"].status == "failed" and "did not finish" in asked(meta, "Judge")[0].prompt
    with pytest.raises(ConfigError, match="no plan to save"):
        meta.save(tmp_path / "plan.yaml")


def test_one_budget_covers_it_all_and_a_failing_service_is_not_planned_around():
    script = {"Planner": plan(part("R")), "R (draft)": "4", "R": [ModelError("The service is down."), "4"]}
    meta = meta_with(script, budget=Budget(requests=2))
    with pytest.raises(RunError, match="budget of 2 requests"):
        meta.run("Add.")
    with pytest.raises(RunError, match="service is down"):
        meta.run("Add.", resume=meta.last_result)
    assert meta.run("Add.", resume=meta.last_result).output == UNCHECKED and len(asked(meta, "Planner")) == 1


def test_braces_in_the_goal_or_the_plan_stay_text():
    meta = meta_with({"Planner": plan(part("W", "make_tool", task="Fill {message} and {{x}}.")), "W": "ok"})
    with Crew() as crew:
        meta.run("Explain {name}.")
    prompt = asked(meta, "W")[0].prompt
    assert "Fill {message} and {{x}}." in prompt and "Explain {name}." in prompt and crew.agents == []


def test_bad_arguments_are_refused_before_any_model_call():
    with pytest.raises(GraphError, match="Say in words"):
        meta_with({}).run(" ")
    with pytest.raises(ConfigError, match="max_plans=0"):
        meta_with({}, max_plans=0).run("Work.")


def test_a_saved_plan_runs_without_the_planner_and_keeps_its_tools_and_approvals(tmp_path):
    steps = [call("square", n=4), WRITE, "Saved."]
    script = {"Planner": plan(part("R", task="Mind {braces}."), part("W", "write_file", after=["R"])), "R": "4"}
    script |= {"R (draft)": "4", "Toolmaker": code("square", "return n * n")}
    script["W"] = [call("make_tool", name="square", purpose="Square."), *steps]
    meta = meta_with(script, [Files(tmp_path / "out", approve=True)], on_question=lambda question: True)
    meta.run("Save a square.")
    (tmp_path / "out" / "x.txt").unlink()

    crew, questions = Crew.from_yaml(meta.save(tmp_path / "plans" / "plan.yaml")), []
    crew.llm, crew.verbose = ScriptedLLM(["4", "4", *steps]), False
    crew.on_question = lambda question: questions.append(question) or True
    result = crew.run()
    assert result["W"].tool_calls[0].result == "16" and (tmp_path / "out" / "x.txt").read_text() == "1966"
    assert len(questions) == 1 and crew.llm.requests[0].prompt == asked(meta, "R (draft)")[0].prompt
    assert {spec.name for spec in crew.llm.requests[-1].tools} == {"write_file", "ask_user", "square"}


def test_a_saved_plan_names_a_modules_function_and_flags_a_tool_that_it_cannot_name(tmp_path, monkeypatch):
    (tmp_path / "meta_kitchen.py").write_text('def boil(minutes: int):\n    """Boil."""\n')
    monkeypatch.syspath_prepend(tmp_path)
    from meta_kitchen import boil

    tools = [boil, tool(boil, name="careful", approve=True), Web(max_results=2)]
    meta = meta_with({"Planner": plan(part("W", "boil", "careful", "fetch_page")), "W": "ok"}, tools, ask=False)
    meta.run("Cook.")
    with pytest.warns(UserWarning, match="Replace careful under"):
        file = meta.save(tmp_path / "plan.yaml")
    file.write_text(file.read_text().replace("  - careful\n", ""))
    first, second, _ = Crew.from_yaml(file).agents[0].tools
    assert first.fn is boil and (second.name, second.fn.__self__.max_results) == ("fetch_page", 2)


def test_the_example_leaves_its_tool_its_plan_and_its_report(tmp_path, monkeypatch):
    script = {"Planner": plan(part("W", "make_tool")), "Toolmaker": code("square", "return n * n"), "Judge": MET}
    llm = ScriptedLLM({**script, "W": [call("make_tool", name="square", purpose="Square."), "ok"]})
    monkeypatch.setattr("microcrew.meta.MetaAgent", lambda tools, _, **settings: MetaAgent(tools, llm, **settings))
    monkeypatch.setattr(sys, "argv", ["meta_agent.py", "--folder", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "meta_agent.py"), run_name="__main__")
    assert "square" in (tmp_path / "run.html").read_text("utf-8")
    assert Crew.from_yaml(tmp_path / "plan.yaml").agents[0].tools[-1].run(n=3) == 9


def test_a_tool_listed_among_the_dependencies_costs_no_second_plan():
    meta = meta_with({"Planner": [plan(part("W", "make_tool", after=["make_tool"]))], "W": "ok"})
    assert meta.run("Work.").output == UNCHECKED


def test_the_planner_is_shown_the_schema_only_after_an_invalid_plan():
    meta = meta_with({"Planner": ["Let me think.", plan(part("R"))], "R (draft)": "4", "R": "4"})
    meta.run("Add.")
    first, second = (call.messages[-1].content for call in asked(meta, "Planner"))
    assert first.endswith("Goal: Add.")
    assert '"maxItems": 5' in second


def test_two_parts_with_the_same_words_stay_two_unless_they_also_have_one_name():
    def same(name, *after):
        return part(name, "make_tool", task="Roll the die.", after=after)

    meta = meta_with({"Planner": plan(same("A"), same("A"), same("B"), same("C", "A")), "A": "1", "B": "2", "C": "3"})
    result = meta.run("Roll three times.")
    assert [one.name for one in result["Planner"].output.agents] == ["A", "B", "C"]
    assert [result[name].output for name in "ABC"] == ["1", "2", "3"]
