import random
import subprocess
import sys

import pytest

from microcrew import Agent, ConfigError, Crew, ToolError, tool
from microcrew.meta import Toolbox
from microcrew.testing import ScriptedLLM, call

DOUBLE = 'def double(n: int) -> int:\n    """Double a number."""\n    return n * 2\n'


def source(body, parameters=""):
    return f'def job({parameters}):\n    """Do a job."""\n' + "".join(f"    {line}\n" for line in body.split("\n"))


@pytest.fixture
def box(tmp_path):
    return Toolbox(tmp_path / "new" / "tools")


def crew_with(tools, *replies, **settings):
    with Crew(llm=ScriptedLLM({"A": list(replies)}), verbose=False, **settings) as crew:
        Agent("A", "", "Work.", tools=tools)
    return crew


def test_a_tool_is_kept_as_a_readable_file_until_it_is_removed(box):
    assert box.add(DOUBLE).run(n="21") == 42
    assert (box.folder / "double.py").read_text() == f"# microcrew tool, format 1\n{DOUBLE}"
    (later,) = Toolbox(box.folder).tools
    assert (later.name, later.description, later.run(n=2)) == ("double", "Double a number.", 4)
    box.remove("double")
    assert box.tools == [] and list(box.folder.iterdir()) == []


def test_the_schema_comes_from_the_annotations_and_the_docstring(box):
    made = box.add(
        "from typing import Literal, Optional\n"
        "def _helper(x): return x\n"
        "def pick(rows: list[dict[str, int]], how: Literal['min', 'max'] = 'max', *, key: Optional[str] = None,\n"
        "         skip: list[int] | None = [1]):\n"
        '    """Pick one.\n\n    Args:\n        rows: The table.\n    """\n'
        "    return _helper([rows, how, key, skip])\n"
    )
    rules = made.parameters["properties"]
    assert made.parameters["required"] == ["rows"] and rules["how"]["enum"] == ["min", "max"]
    assert rules["rows"]["description"] == "The table."
    assert made.run(rows=[{"a": "1"}]) == [[{"a": 1}], "max", None, [1]]
    with pytest.raises(ToolError, match="how"):
        made.run(rows=[], how="middle")


def test_any_text_passes_in_and_out_unchanged(box):
    echo, rng = box.add(source("return text", "text: str")), random.Random(7)
    for _ in range(20):
        text = "".join(rng.choices(["'", '"', "\\", "\n", "{x}", ")", "é", "😀", "\0", "#"], k=12))
        assert echo.run(text=text) == text


@pytest.mark.parametrize("where", ["{}\n" + DOUBLE, "@{}\n" + DOUBLE, DOUBLE.replace("n: int", "n: int = {}")])
def test_no_part_of_a_source_runs_in_this_process(box, tmp_path, where):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(ToolError):
        box.add(where.format(code)).run(n=1)
    with pytest.raises(ToolError, match="needs a type"):
        box.add(DOUBLE.replace("n: int", f"n: {code}"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("while True: pass", "time limit of 0.3 s"),
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "time limit"),
        ("import time\ntime.sleep(5)", "time limit"),
        ("return 'a' * 10**9", "limit of 20,000,000 bytes of memory"),
        ("return [str(n) * 100_000 for n in range(1000)]", "bytes of memory"),
        ("return 'a' * 200_000", "over the limit of 100,000 characters"),
        ("print('a' * 200_000)", "of printed output"),
        ("return job()", "RecursionError"),
        ("return open('notes.txt').read()", "PermissionError"),
        ("import os\nreturn os.environ['PATH']", "not supported"),
        ("import socket", "No module named 'socket'.*The sandbox has: base64"),
        ("return 1 // 0", r"ZeroDivisionError.*`return 1 // 0`"),
        ("return read_file('x')", "NameError"),
    ],
)
def test_code_is_stopped_at_the_edge_of_the_sandbox(tmp_path, body, words):
    box = Toolbox(tmp_path, seconds=0.3, max_bytes=20_000_000)
    with pytest.raises(ToolError, match=words):
        box.add(source(body)).run()
    assert box.add(DOUBLE).run(n=1) == 2


def test_every_module_that_the_sandbox_is_said_to_have_imports(box):
    with pytest.raises(ToolError) as error:
        box.add(source("import numpy")).run()
    modules = str(error.value).rpartition("has: ")[2].rstrip(".")
    assert box.add(source(f"import {modules}\nreturn 1")).run() == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def f(:", "not valid Python"),
        ("x = 1", "must define a function"),
        ("def f(n: int): return n", "no docstring"),
        (source("pass", "n"), "n of job needs a type"),
        (source("pass", "*n: int"), "only named parameters"),
        (source("pass  # \x1b[2K"), r"invisible character '\\x1b'"),
        ("#" * 30_000, "limit is 20,000"),
        ("-" * 15_000 + "1", "not valid Python"),
    ],
    ids=range(8),
)
def test_a_bad_source_is_refused_with_its_cause(box, text, words):
    with pytest.raises(ToolError, match=words):
        box.add(text)
    assert box.tools == []


def test_a_file_saved_on_windows_gives_the_same_tool(box):
    box.add(DOUBLE)
    file = box.folder / "double.py"
    text = file.read_text()
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert box.tools[0].run(n=4) == 8
    file.write_text(text, "utf-16")
    with pytest.raises(ToolError, match="double.py as UTF-8"):
        box.tools


def test_a_newer_file_or_a_foreign_one_is_an_error_and_is_left_alone(box):
    file = box.folder / "double.py"
    for text, words in ((f"# microcrew tool, format 2\n{DOUBLE}", "Upgrade microcrew"), (DOUBLE, "not a tool's file")):
        file.write_text(text)
        for act in (lambda: box.tools, lambda: box.add(DOUBLE), lambda: box.remove("double")):
            with pytest.raises(ToolError, match=words):
                act()
        assert file.read_text() == text


def test_remove_takes_a_name_and_never_a_path(box):
    Toolbox(box.folder.parent).add(DOUBLE)
    with pytest.raises(ToolError, match="no tool named"):
        box.remove("../double")
    assert (box.folder.parent / "double.py").exists()


def test_wrong_settings_and_a_missing_extra_say_what_to_do(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="above 0"):
        Toolbox(tmp_path, seconds=None)
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match=r"microcrew\[sandbox\]"):
        Toolbox(tmp_path)


def test_a_script_can_exit_straight_after_a_call(tmp_path):
    script = f"from microcrew.meta import Toolbox; print(Toolbox('.').add({DOUBLE!r}).run(n=4))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "8\n", "")


@pytest.fixture
def post():
    @tool(approve=True)
    def post(text: str) -> str:
        """Post a text."""
        post.sent.append(text)
        return "posted"

    post.sent = []
    return post


def test_written_code_calls_its_agents_tools_and_their_approval_holds(box, post):
    box.add(source("try:\n    return post(text='a') + post('b')\nexcept RuntimeError as error:\n    return str(error)"))
    crew = crew_with([box, post], call("job"), "ok", on_question=lambda question: '"a"' in question.text)
    calls = crew.run()["A"].tool_calls
    assert post.sent == ["a"]
    assert [one.name for one in calls] == ["job", "post", "post"] and "refused" in calls[0].result


def test_a_pause_passes_through_the_sandbox_and_the_resumed_code_repeats_nothing(box, post):
    body = "import random, datetime\nfor _ in 'ab':\n    try: post(f'{random.random()} {datetime.datetime.now()}')\n"
    box.add(source(body + "    except BaseException: pass"))
    crew = crew_with([box, post], call("job"), "ok")
    result = crew.run()
    for sent in (0, 1):
        assert (result.status, len(post.sent)) == ("paused", sent)
        result = crew.run(resume=result, answers={result.questions[0].id: True})
    assert result.output == "ok" and len(set(post.sent)) == len(post.sent) == 2


def test_waiting_for_a_person_does_not_count_against_the_time_limit(tmp_path, post):
    import time

    box = Toolbox(tmp_path, seconds=0.2)
    box.add(source("return post('a') + str(sum(range(1000)))"))
    crew = crew_with([box, post], call("job"), "ok", on_question=lambda _: time.sleep(1.4) or True)
    assert crew.run()["A"].tool_calls[0].result == "posted499500"


def test_written_code_reaches_no_tool_that_its_agent_lacks(box, post):
    box.add(source("return post('a')"))
    (failed,) = crew_with([box], call("job"), "ok").run()["A"].tool_calls
    assert failed.failed and "NameError" in failed.result and post.sent == []


def test_an_indented_source_with_a_helper_and_a_union_gets_its_arguments_in_their_types(box):
    made = box.add('''
        def pick(table: dict[int, str], pair: tuple[int, int], mark: Union[int, str]) -> str:
            """Pick an entry."""
            return marked(table[1], mark) + str(isinstance(pair, tuple))

        def marked(text, mark):
            """Mark a text."""
            return f"{text}{mark}"
    ''')
    assert made.run(table={"1": "é'"}, pair=[1, 2], mark="!") == "é'!True"
    with pytest.raises(ToolError, match="getsource"):
        box.add(len)
