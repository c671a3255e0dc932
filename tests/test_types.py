"""What a user's type checker knows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import microcrew

PROGRAM = """
from typing import Any, Literal, assert_type
from pydantic import BaseModel
from microcrew import Agent, Crew, Input

class Review(BaseModel):
    stars: int

critic = Agent("Critic", "", "Review it.", output=Review)
assert_type(critic.run(), Review)
assert_type(Crew().run()[critic].output, Review)
assert_type(Agent("Lister", "", "List them.", output=list[Review]).run(), list[Review])
assert_type(Agent("Plain", "", "Say it.").run(), Any)
assert_type(Agent("Router", "", "Sort it.", output=Literal["a", "b"]).run(), Any)
assert_type(Agent("Finder", "", "Find it.", output=Review | None).run(), Any)
Agent("Typo", "", "Go.", output=Review, max_round=3)  # type: ignore[call-overload]

def orders(user: Input[str]) -> None:
    assert_type(user, str)
"""


@pytest.mark.slow
def test_a_type_checker_knows_an_agents_output(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    source = {"MYPYPATH": str(Path(microcrew.__file__).parents[1])}
    checked = subprocess.run(command, cwd=tmp_path, env=os.environ | source, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
