import pytest

from microcrew import Crew
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Files
from tests.meta.story import asked, code, meta_with, part, plan

READ = call("read_file", path="prices.txt")
SUM = call("calculate", expression="1200 + 34.5")


def write(text):
    return call("write_file", path="total.txt", text=text)


def outcome(folder, work, answer="Done.", goal="Add up prices.txt, and save the total to total.txt.", **script):
    (folder / "prices.txt").write_text("1200\n34.5\n")
    script |= {"Planner": plan(part("W", "read_file", "write_file")), "Judge": {"answer": answer, "met": True}}
    meta = meta_with({"W": work, **script}, [Files(folder)])
    return meta, meta.run(goal)


def test_a_sum_that_code_has_done_and_that_the_file_holds_is_met(tmp_path):
    meta, result = outcome(tmp_path, [READ, SUM, write("1,234.50"), "Saved."], "The total is 1234.5.")
    assert (result.output, result["Judge"].output.met) == ("The total is 1234.5.", True)
    assert "This file now holds: 1,234.50" in asked(meta, "Judge")[0].prompt


@pytest.mark.parametrize(
    ("work", "answer", "doubt"),
    [
        ([READ, SUM, "I saved it."], "Done.", "total.txt is not there"),
        ([READ, write("1244.5"), "Saved."], "Done.", "no tool gave what total.txt holds"),
        ([READ, write("the total"), "Saved."], "Done.", "no tool gave what total.txt holds"),
        (
            [READ, call("calculate", expression="99"), write("99"), "Saved."],
            "Done.",
            "no tool gave what total.txt holds",
        ),
        ([READ, SUM, write("1234.5"), "Saved."], "It is 1243.5, not 1234.5.", "no tool gave the figure 1243.5"),
    ],
    ids=["no file", "a sum by head", "a placeholder", "a sum that is none", "a figure from nowhere"],
)
def test_what_no_tool_bears_out_is_unchecked_and_never_met(tmp_path, work, answer, doubt):
    _, result = outcome(tmp_path, work, answer)
    verdict = result["Judge"].output
    assert (result.output, verdict.met, verdict.unchecked) == (f"{answer}\n\nUnchecked: {doubt}.", False, [doubt])


@pytest.mark.parametrize(("example", "met"), [("assert square(3) == 9", True), ("square(3)", False)])
def test_a_written_tool_counts_only_if_its_examples_say_what_it_must_give(tmp_path, example, met):
    work = [call("make_tool", name="square", purpose="Square."), call("square", n=12), "It is 144."]
    written = code("square", "return n * n").replace("assert square(3)", example)
    meta, result = outcome(tmp_path, work, "It is 144.", "Square 12.", Toolmaker=written)
    assert result["Judge"].output.met == met and "assert double(4) == 8" in asked(meta, "Toolmaker")[0].prompt


def test_an_answer_that_has_dropped_the_result_gets_it_back(tmp_path):
    _, result = outcome(tmp_path, [call("calculate", expression="2^10"), "It is 1024."], goal="What is 2^10?")
    assert result.output == "Done. It is 1024."


def test_a_file_that_the_run_did_not_write_is_not_shown_to_the_judge(tmp_path):
    meta, _ = outcome(tmp_path, ["I would rather not."], goal="Look at prices.txt, and at https://example.com/a.txt.")
    assert "1200" not in asked(meta, "Judge")[0].prompt and "not there" not in asked(meta, "Judge")[0].prompt


def test_a_sum_runs_in_the_sandbox(tmp_path):
    _, result = outcome(tmp_path, [call("calculate", expression=f"open({str(tmp_path / 'x')!r}, 'w')"), "No."])
    assert result["W"].tool_calls[0].failed and not (tmp_path / "x").exists()


def test_a_saved_plan_can_still_calculate(tmp_path):
    meta, _ = outcome(tmp_path, [READ, SUM, write("1234.5"), "Saved."])
    crew = Crew.from_yaml(meta.save(tmp_path / "plan.yaml"))
    crew.llm, crew.verbose = ScriptedLLM([SUM, "Done."]), False
    assert crew.run()["W"].tool_calls[0].result == "1234.5"
