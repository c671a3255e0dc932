from contextlib import ExitStack

import pytest

from microcrew.serve import create_app, registry, service
from tests.serve.serving import served


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda crew, place=None, **options: stack.enter_context(served(create_app(crew, **options), place))


@pytest.fixture(params=["in memory", "in a store"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "in a store" else None


@pytest.fixture
def brisk(monkeypatch):
    """Replicas look at the store more often than they do in use."""
    monkeypatch.setattr(registry, "POLL", 0.02)
    monkeypatch.setattr(service, "POLL", 0.02)
    monkeypatch.setattr(service, "SWEEP", 0.1)
