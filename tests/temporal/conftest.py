import os
import uuid
from contextlib import ExitStack

import pytest

from tests.temporal.cluster import dev_server, worker_thread


@pytest.fixture(scope="session")
def temporal(program):
    with dev_server(program("temporal")) as engine:
        yield engine


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """Each test has its own task queue, and none of the developer's Temporal settings."""
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", uuid.uuid4().hex)


@pytest.fixture
def run_id():
    return uuid.uuid4().hex


@pytest.fixture
def on_temporal(temporal):
    """Starts a worker for a crew, in place of the last one, and gives the `engine=` to run it with."""
    with ExitStack() as stack:

        def serve(crew, **options):
            stack.close()
            stack.enter_context(worker_thread(crew, temporal, **options))
            return temporal

        yield serve


@pytest.fixture(params=["local", "temporal"])
def engine_for(request):
    return request.getfixturevalue("on_temporal") if request.param == "temporal" else lambda crew: None


@pytest.fixture
def small_chunks(monkeypatch):
    """Maps of more than three items are split, so that few items show what thousands do."""
    monkeypatch.setattr("microcrew.temporal.workflow.CHUNK", 3)
