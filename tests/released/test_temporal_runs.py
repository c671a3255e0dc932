"""A run that a release began on Temporal is not stranded by an upgrade of its workers."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, Worker

from tests.released import programs, runs
from tests.released.begin import UNDER_WAY
from tests.temporal.cluster import dev_server, worker_thread

ROOT = runs.HERE.parents[1]
HISTORIES = {release: runs.kept(release, "histories.json.gz") for release in runs.RELEASES}


@pytest.fixture(scope="module")
def engine(program):
    with dev_server(program("temporal")) as engine:
        yield engine


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture
def replay(engine, monkeypatch):
    """Replays a history with the workflows and the settings that today's worker gives to Temporal's SDK."""
    given, make_worker = {}, Worker.__init__

    def noting(worker, client, **settings):
        given.update(settings, data_converter=client.data_converter)
        make_worker(worker, client, **settings)

    monkeypatch.setattr(Worker, "__init__", noting)
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", "replay-today")  # the SDK names a replay's queue after its build_id

    def replay(crew, kept):
        with worker_thread(crew, engine):
            names = ("workflows", "workflow_runner", "data_converter")
            replayer = Replayer(build_id="today", **{name: given[name] for name in names})
            asyncio.run(replayer.replay_workflow(WorkflowHistory.from_json(kept["id"], kept["history"])))

    return replay


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in HISTORIES for name in HISTORIES[release]])
def test_a_history_replays(release, name, replay):
    replay(programs.build(name.removesuffix(".child")), HISTORIES[release][name])


def test_a_history_does_not_replay_on_another_crew(release, replay):
    crew = programs.build("approval")
    crew.agents[0].task_description = "Draft something else."
    with pytest.raises(Exception, match="different definition"):
        replay(crew, HISTORIES[release]["approval"])


@pytest.fixture
def released_source(release, program, tmp_path):
    """A folder from which the release itself can be imported, as if it were installed."""
    git = [program("git"), "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", release], capture_output=True).returncode:
        pytest.skip(f"this copy of the project lacks the commit {release}, so only its histories are replayed")
    subprocess.run([*git, "archive", "-o", tmp_path / "release.zip", release, "src", "pyproject.toml"], check=True)
    shutil.unpack_archive(tmp_path / "release.zip", tmp_path)
    version = tomllib.loads((tmp_path / "pyproject.toml").read_text(encoding="utf-8"))["project"].get("version", "0")
    metadata = tmp_path / "src" / f"microcrew-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: microcrew\nVersion: {version}\n")
    return tmp_path / "src"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_todays_workers_finish_the_runs_that_a_releases_workers_began(release, released_source, program):
    noted = runs.kept(release, "runs.json.gz")["runs"]
    old = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [released_source, ROOT]))}
    with dev_server(program("temporal")) as engine:
        begin = [sys.executable, "-m", "tests.released.begin", engine]
        answers = json.loads(subprocess.run(begin, env=old, stdout=subprocess.PIPE, check=True).stdout)

        for name in [*answers, UNDER_WAY]:
            with worker_thread(programs.build(name), engine):
                now = runs.go_on(name, run_id=name, engine=engine, answers=answers.get(name) or None)
                if name == "large_map":
                    assert (now["output"].count("characters"), now["done"]) == (101, [])
                    continue
                then = noted[name]["going on"]
                assert (name, now["output"], now["done"]) == (name, then["output"], then["done"])

                resumed = programs.build(name)
                ended = resumed.run(run_id=name, engine=engine)
                again = resumed.run(resume=ended, engine=engine)  # a new execution, which looks up the old calls
                assert (name, repr(again.output), sorted(programs.done)) == (name, then["output"], then["done"])
