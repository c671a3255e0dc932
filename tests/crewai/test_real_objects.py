"""Runs `real_objects.py` in the environment that has CrewAI and LangChain, cut off from the network where it can be."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.peers.environments import QUIET

ROOT = Path(__file__).parents[2]
ISOLATED = """
import os, sys
from benchmarks.peers.environments import isolate
isolate(sys.argv[1:])
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_real_tools_and_crews_of_crewai_and_langchain_work_here(tmp_path):
    if not (folder := os.environ.get("MICROCREW_CREWAI_ENV")):
        reason = "this test needs CrewAI: run `.ci/crewai-env FOLDER`, and set MICROCREW_CREWAI_ENV=FOLDER"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    tests = ["-m", "pytest", "-q", "--disable-warnings", "--noconftest", "tests/crewai/real_objects.py"]
    ran = subprocess.run(
        [sys.executable, "-c", ISOLATED, f"{folder}/bin/python", *tests],
        cwd=ROOT,
        env={**os.environ, **QUIET, "HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
