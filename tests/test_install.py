"""The package as a new user gets it: in an environment of its own, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CREW = """
from microcrew import Agent, Crew, ConfigError, toolkits
with Crew(verbose=False) as crew:
    Agent("a", "", "Go.") >> Agent("b", "", "Go.")
print(crew.run())
try:
    toolkits.Web()
except ConfigError as error:
    print(error)
"""


def run(*command, cwd, **options):
    ran = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_is_small_and_runs_a_crew(source, default_model, program, tmp_path):
    uv, python = program("uv"), tmp_path / "env/bin/python"
    run(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    if source == "wheel":
        run(uv, "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(uv, "pip", "install", "--python", python, package, cwd=tmp_path)

    assert len(json.loads(run(uv, "pip", "list", "--python", python, "--format", "json", cwd=tmp_path))) <= 30
    answer, hint = run(python, "-c", CREW, cwd=tmp_path).splitlines()
    assert answer == "ok"
    assert 'pip install "microcrew[web]"' in hint
    assert "usage: microcrew" in run(tmp_path / "env/bin/microcrew", "--help", cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/microcrew/py.typed"))


@pytest.mark.model
@pytest.mark.timeout(1200)
def test_the_readmes_first_command_saves_the_translators_poem(tmp_path):
    command = re.search(r"```sh\n(.*?)\n", (ROOT / "README.md").read_text(encoding="utf-8"))[1]
    for name in ("src", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = run("sh", "-c", command, cwd=tmp_path, env=os.environ | {"PATH": path})

    def words(text):
        return re.findall(r"\w+", text)

    poem = words((tmp_path / "poem.txt").read_text(encoding="utf-8"))
    translated = re.search(r"(?s)Translator +done.*?\n(.*?)\n[^\n]*Writer", printed)[1]
    assert poem == words(translated)
    assert len({"el", "la", "las", "los", "de", "del", "en", "y", "mar", "un", "una"} & set(map(str.lower, poem))) >= 3
