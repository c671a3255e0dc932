import os
import shutil
import signal

import pytest
from hypothesis import settings

pytest_plugins = ["tests.model_server", "tests.postgres_server"]

# A job that a shell put in the background ignores Ctrl-C, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SETTINGS = (
    "MICROCREW_LLM",
    "MICROCREW_RECORD",
    "MICROCREW_TOKEN",
    "MICROCREW_SEARCH_URL",
    "EMAIL_PASSWORD",
    "OLLAMA_HOST",
    "AZURE_OPENAI_ENDPOINT",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "NO_COLOR",
    "FORCE_COLOR",
)


@pytest.fixture(autouse=True)
def no_real_service(monkeypatch):
    """Whatever keys the developer has, no test can reach a real provider."""
    for name in list(os.environ):
        if name in SETTINGS or name.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def program():
    """Finds a system program. Without it a test skips for a newcomer, and fails in CI."""

    def find(name):
        if path := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
            return path
        reason = f"this test needs the program `{name}`; .ci/run shows how to install it"
        return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)

    return find


@pytest.fixture
def default_model(model_server, monkeypatch):
    """A loopback server in Groq's place, as the default model of this process and those that it starts."""
    monkeypatch.setenv("GROQ_API_KEY", model_server.key)
    monkeypatch.setenv("GROQ_BASE_URL", model_server.root)
    return model_server
