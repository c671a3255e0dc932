"""Installs come from a wheel that is built here, never from a network."""

import os
import zipfile

import pytest

from microcrew import Agent, Crew, ToolError
from microcrew.meta import Toolbox
from microcrew.testing import ScriptedLLM, call
from tests.meta.story import asked, code, meta_with, part, plan

MAKE = call("make_tool", name="triple", purpose="Triple a number.")
TRIPLE = code("triple", "return threefold.of(n)", "import threefold  # pip: three-fold\n")


@pytest.fixture(autouse=True)
def wheelhouse(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(folder / "three_fold-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("threefold.py", "def of(n):\n    return 3 * n\n")
        info = "three_fold-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: three-fold\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """Shared, since making its environment takes seconds."""
    return Toolbox(tmp_path_factory.mktemp("tools"), packages=True)


def make(box, written, *answers, then=()):
    questions, answers = [], list(answers)
    script = {"Planner": plan(part("W", "make_tool")), "W": [MAKE, *then, "ok"], "Toolmaker": written}
    meta = meta_with(script, toolbox=box, on_question=lambda q: questions.append(q) or answers.pop(0))
    return meta.run("Triple 5.")["W"].tool_calls, questions, meta


def use(box, body, answer=True):
    box.add(f'import os, subprocess\ndef job():\n    """Do a job."""\n    {body}')
    questions = []
    llm = ScriptedLLM([call("job"), "ok"])
    with Crew(llm=llm, verbose=False, on_question=lambda q: questions.append(q) or answer) as crew:
        Agent("A", "", "Work.", tools=box)
    result = crew.run()["A"].tool_calls[0].result
    box.remove("job")
    return result, len(questions)


def test_without_the_opt_in_nothing_is_installed_or_run_outside(tmp_path):
    (made,), questions, meta = make(Toolbox(tmp_path / "tools"), TRIPLE)
    assert made.failed and not questions and not list((tmp_path / "tools").iterdir())
    assert "No module named 'threefold'" in asked(meta, "Toolmaker")[1].prompt


def test_a_refused_source_never_runs(tmp_path):
    box, mark = Toolbox(tmp_path / "tools", packages=True), tmp_path / "ran"
    (made,), (question,), _ = make(box, code("triple", f"open({str(mark)!r}, 'w')", "import os\n"), False)
    assert question.approval and "outside the sandbox" in question.text and "\nimport os\n" in question.text
    assert "refused" in made.result and not mark.exists() and box.tools == []
    with pytest.raises(ToolError, match="not approved"):
        box.add('import os\ndef pid():\n    """Tell."""\n    return os.getpid()').run()


def test_code_that_the_sandbox_can_run_stays_there(tmp_path):
    box = Toolbox(tmp_path / "tools", packages=True)
    calls, questions, _ = make(box, code("triple", "return 3 * n", "import math\n"), then=[call("triple", n=5)])
    assert calls[1].result == "15" and not questions and not (box.folder / ".venv").exists()


@pytest.mark.slow
def test_an_install_is_refused_then_approved_and_the_call_is_retried(box):
    (made,), (_, install), _ = make(box, TRIPLE, True, False)
    assert install.approval and "three-fold" in install.text
    assert "was not installed" in made.result and box.tools == [] and not list(box.folder.rglob("threefold.py"))

    calls, (install,), meta = make(box, TRIPLE, True, then=[call("triple", n=5)])
    assert "install_package" in install.text and calls[1].result == "15" and len(asked(meta, "Toolmaker")) == 1
    assert Toolbox(box.folder, packages=True).tools[0].run(n=2) == 6
    box.remove("triple")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["--upgrade", "file:///tmp/x.whl", "x==1 y", "../x"])
def test_a_package_is_a_name_and_nothing_else(box, name):
    (made,), questions, _ = make(box, code("triple", "return n", f"import absent  # pip: {name}\n"), True)
    assert "is no package name" in made.result and len(questions) == 1


@pytest.mark.slow
def test_the_subprocess_has_none_of_our_keys_and_each_new_source_is_asked_about(box, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "sesame")
    body = "return [os.getpid(), dict(os.environ)]"
    result, questions = use(box, body)
    assert "PATH" in result and "sesame" not in result and f"[{os.getpid()}," not in result and questions == 1
    assert use(box, body)[1] == 0
    assert "refused" in use(box, f"{body}  # edited", answer=False)[0]


@pytest.mark.slow
def test_the_subprocess_has_limits_on_time_and_output(box):
    assert "over the limit" in use(box, "return 'a' * 200_000")[0]
    assert "time limit of 1 s" in use(Toolbox(box.folder, seconds=1, packages=True), "while True: pass")[0]
