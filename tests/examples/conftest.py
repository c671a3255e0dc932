import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path):
    """Runs a script of examples/ in an empty folder, and returns what it printed."""

    def run(name, *arguments):
        ran = subprocess.run(
            [sys.executable, EXAMPLES / name, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    return run
