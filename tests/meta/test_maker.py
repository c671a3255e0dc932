from microcrew import tool
from microcrew.meta import Toolbox
from microcrew.testing import call
from microcrew.toolkits import Files
from tests.meta.story import asked, code, meta_with, part, plan

MAKE = call("make_tool", name="square", purpose="Square a number.")
SQUARE = 'def square(n: int) -> int:\n    """Square."""\n    return n * n\n'
ALONE = plan(part("W", "make_tool"))


def offered(request):
    return [spec.name for spec in request.tools]


def test_a_missing_tool_is_made_fails_is_repaired_and_is_used(tmp_path):
    repair = call("repair_tool", name="square", problem="It fails on 0.")
    written = [code("square", "return n ** two"), code("square", "return n ** 3 // n"), code("square", "return n * n")]
    worker = [MAKE, call("square", n=0), repair, call("square", n=12), lambda request: request.messages[-1].content]
    meta = meta_with({"Planner": ALONE, "W": worker, "Toolmaker": written}, toolbox=tmp_path, max_concurrency=1)
    result = meta.run("Square 12.")
    assert (result.output, result["W"].output, meta.llm.unused) == ("All done. 144", "144", [])
    assert [one.failed for one in result["W"].tool_calls] == [False, True, False, False]
    first, second, *_ = map(offered, asked(meta, "W"))
    assert first == ["ask_user", "calculate", "make_tool"] and {"square", "repair_tool", "remove_tool"} < set(second)
    _, retry, repaired = asked(meta, "Toolmaker")
    assert "NameError" in retry.prompt and "It fails on 0." in repaired.prompt and "n ** 3" in repaired.prompt
    assert Toolbox(tmp_path).tools[0].run(n=0) == 0
    assert result.usage.requests == len(meta.llm.requests)


def test_an_endless_loop_and_a_memory_hog_are_stopped_and_never_offered(tmp_path):
    written = [code("square", "while True: pass"), code("square", "return [0] * 10**9"), "I give up."]
    script = {"Planner": ALONE, "W": [MAKE, "I can't."], "Toolmaker": written}
    meta = meta_with(script, toolbox=Toolbox(tmp_path, seconds=0.2))
    (made,) = meta.run("Square 12.")["W"].tool_calls
    _, second, third = asked(meta, "Toolmaker")
    assert "time limit of 0.2 s" in second.prompt and "bytes of memory" in third.prompt
    assert made.failed and "after 2 repairs" in made.result
    assert "square" not in offered(asked(meta, "W")[-1]) and not list(tmp_path.iterdir())


def test_a_tool_that_keeps_failing_in_use_is_removed(tmp_path):
    Toolbox(tmp_path).add(SQUARE)
    repairs = [call("repair_tool", name="square", problem=f"Wrong {n}.") for n in range(3)]
    script = {"Planner": plan(part("W", "square")), "W": [*repairs, "No."], "Toolmaker": code("square", "return 1")}
    meta = meta_with(script, toolbox=tmp_path)
    assert "is removed" in meta.run("Square 12.")["W"].tool_calls[-1].result
    assert len(asked(meta, "Toolmaker")) == 2 and Toolbox(tmp_path).tools == []


def test_a_tool_with_no_example_or_a_failing_one_is_sent_back():
    written = [SQUARE, f"{SQUARE}assert square(3) == 6", f"{SQUARE}assert square(3) == 9"]
    meta = meta_with({"Planner": ALONE, "W": [MAKE, "ok"], "Toolmaker": written})
    assert not meta.run("Square 12.")["W"].tool_calls[0].failed
    _, second, third = asked(meta, "Toolmaker")
    assert "There is no example" in second.prompt and "AssertionError" in third.prompt


def test_the_user_can_have_a_tool_removed(tmp_path):
    Toolbox(tmp_path).add(SQUARE)
    script = {"Planner": plan(part("W", "remove_tool")), "W": [call("remove_tool", name="square"), "Gone."]}
    meta = meta_with(script, toolbox=tmp_path)
    meta.run("Remove the tool square.")
    assert Toolbox(tmp_path).tools == [] and "square" not in offered(asked(meta, "W")[-1])


def test_a_granted_tool_is_not_replaced_repaired_or_removed(tmp_path):
    tries = [call("make_tool", name=name, purpose="x") for name in ("write_file", "../x", "class")]
    tries += [call("repair_tool", name="read_file", problem="x"), call("remove_tool", name="read_file")]
    Toolbox(tmp_path).add(SQUARE)
    meta = meta_with({"Planner": ALONE, "W": [tuple(tries), "No."]}, [Files(tmp_path)], toolbox=tmp_path)
    assert [one.failed for one in meta.run("Work.")["W"].tool_calls] == [True] * 5
    assert not asked(meta, "Toolmaker")


def test_trying_a_tool_has_no_effect_even_where_no_approval_is_needed(tmp_path):
    written = [code("square", "return write_file(n)"), code("square", "return write_file(f'{n}.txt', str(n * n))")]
    script = {"Planner": plan(part("W", "write_file")), "W": [MAKE, call("square", n=5), "ok"], "Toolmaker": written}
    meta = meta_with(script, [Files(tmp_path)])
    meta.run("Save a square.")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"5.txt": "25"}
    assert "write_file(path, text)" in asked(meta, "Toolmaker")[0].prompt
    assert "Invalid arguments" in asked(meta, "Toolmaker")[1].prompt


def test_a_made_tool_reaches_later_workers_and_later_runs(tmp_path):
    parts = plan(part("W", "make_tool"), part("Mid", after=["W"]), part("Last", "make_tool", after=["Mid"]))
    script = {"Planner": parts, "W": [MAKE, "ok"], "Toolmaker": code("square", "return n * n"), "Mid (draft)": "m"}
    result = meta_with({**script, "Mid": "m", "Last": [call("square", n=4), "ok"]}, toolbox=tmp_path).run("Work.")
    assert result["Last"].tool_calls[0].result == "16"
    later = meta_with({"Planner": plan(part("W", "square")), "W": [call("square", n=6), "ok"]}, toolbox=tmp_path)
    assert later.run("Work.")["W"].tool_calls[0].result == "36"
    assert "square: Compute." in asked(later, "Planner")[0].prompt


def test_a_stored_run_resumes_without_paying_again_though_the_toolbox_has_changed(tmp_path):
    sent = []
    post = tool(lambda text: sent.append(text), name="post", approve=True)
    settings = {"toolbox": tmp_path / "tools", "store": tmp_path / "runs.db"}
    script = {"Planner": plan(part("W", "post")), "Toolmaker": code("square", "return post(str(n * n))")}
    paused = meta_with({**script, "W": [MAKE, call("square", n=7)]}, [post], **settings).run("Post.", run_id="r")
    assert paused.status == "paused" and not sent
    Toolbox(tmp_path / "tools").add(SQUARE.replace("square", "other"))
    again = meta_with({"W": ["Posted."]}, [post], **settings)
    result = again.run("Post.", run_id="r", answers={paused.questions[0].id: True})
    assert (result.output, sent) == ("All done.", ["49"])
    assert [request.agent for request in again.llm.requests] == ["W", "Judge"]


def test_a_forgotten_import_is_added_and_a_hopeless_tool_is_not_tried_twice():
    hopeless = [call("make_tool", name="never", purpose=f"Try {n}.") for n in (1, 2)]
    written = [code("square", "return math.prod([n, n])"), "No."]
    script = {"Planner": ALONE, "W": [MAKE, call("square", n=9), *hopeless, "ok"], "Toolmaker": written}
    _, used, _, again = meta_with(script, max_repairs=0).run("Square 9.")["W"].tool_calls
    assert used.result == "81" and "could not be made to work" in again.result


def test_of_several_versions_in_one_reply_the_last_is_kept_with_its_helpers(tmp_path):
    helper = "```python\ndef times(a, b):\n    return a * b\n```"
    written = "\n".join([code("square", "return n + n"), helper, code("square", "return times(n, n)")])
    script = {"Planner": ALONE, "W": [MAKE, call("square", n=9), "ok"], "Toolmaker": written}
    assert meta_with(script, toolbox=tmp_path, max_repairs=0).run("Square 9.")["W"].tool_calls[1].result == "81"
    assert "n + n" not in (tmp_path / "square.py").read_text()


def test_a_tool_that_opens_a_file_is_sent_back_even_if_it_hides_the_failure():
    hiding = code("square", "try:\n        return len(open('n.txt').read())\n    except OSError:\n        return 0")
    meta = meta_with({"Planner": ALONE, "W": [MAKE, "ok"], "Toolmaker": [hiding, code("square", "return n * n")]})
    assert not meta.run("Square 12.")["W"].tool_calls[0].failed
    assert "There are no files, so open() always fails" in asked(meta, "Toolmaker")[1].prompt
