"""`kill -9` at seeded random points. MICROCREW_KILLS=100 runs the full hundred."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from microcrew import Store

CREW = Path(__file__).with_name("crashing_crew.py")


def attempt(folder, chance=-1, delay=0.0):
    """What the process printed, and the calls that it really made."""
    (folder / "log").write_text("")
    ran = subprocess.run([sys.executable, CREW, folder, str(chance), str(delay)], capture_output=True, text=True)
    assert ran.returncode in (0, -9), ran.stderr
    return ran.stdout, (folder / "log").read_text().splitlines()


def recorded(folder):
    """The calls that the store holds, as the crew logs them."""
    with Store(folder / "runs.db") as store:
        lengths = {}
        for event in store.events("only"):
            if event.kind == "model_started":
                lengths[event.path] = lengths.get(event.path, 0) + len(event.messages)
            elif event.kind == "model_finished":
                yield json.dumps(["model", event.path, lengths[event.path]])
            elif event.kind == "tool_finished":
                yield json.dumps(["tool", repr(event.path)])
            elif event.kind == "step_finished":
                yield json.dumps(["step"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return attempt(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("MICROCREW_KILLS", 4))))
def test_a_killed_run_ends_as_an_unbroken_one_with_no_recorded_call_repeated(seed, unbroken, tmp_path):
    output, calls = unbroken
    chance = random.Random(seed)
    printed, before = attempt(tmp_path, chance.randrange(len(calls) - 8), chance.uniform(0, 0.003))
    assert printed == ""
    kept = set(recorded(tmp_path))
    with Store(tmp_path / "runs.db") as store:
        assert [run.status for run in store.runs()] == ["interrupted"]
        count = store._read("SELECT count(*) FROM calls WHERE key NOT LIKE 'started%'")[0][0]

    printed, after = attempt(tmp_path)
    work, asked = ([line for line in after if line.startswith('["asked"') is flag] for flag in (False, True))
    assert printed == output
    assert not kept & set(after)
    assert len(work) == sum(not line.startswith('["asked"') for line in calls) - count
    assert len(set(work) & set(before)) <= 4  # only what was in flight: one call for each item of the map
    assert len(asked) == sum(line.startswith('["tool"') for line in work)
    assert not list(tmp_path.glob("*lock*"))
