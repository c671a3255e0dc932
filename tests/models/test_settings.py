"""Choosing a model, and the environment."""

import subprocess
import sys

import pytest

from microcrew import LLM, ConfigError
from microcrew._models import providers
from microcrew._models.client import ModelClient
from microcrew._models.providers import PROVIDERS, Provider, ollama_url
from tests.model_server import error, tool_call


@pytest.mark.parametrize(
    ("llm", "key", "address", "suffix", "path"),
    [
        ("some/model", "GROQ_API_KEY", "GROQ_BASE_URL", "", "/openai/v1/chat/completions"),
        ("groq:some/model", "GROQ_API_KEY", "GROQ_BASE_URL", "/openai/v1/", "/openai/v1/chat/completions"),
        ("cerebras:some/model", "CEREBRAS_API_KEY", "CEREBRAS_BASE_URL", "/v1", "/v1/chat/completions"),
        (
            "gemini:some/model",
            "GOOGLE_API_KEY",
            "GEMINI_BASE_URL",
            "/v1beta/openai/",
            "/v1beta/openai/chat/completions",
        ),
        ("openai:some/model", "OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1", "/v1/responses"),
        ("anthropic:some/model", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "", "/v1/messages"),
        ("ollama:some/model", "OLLAMA_API_KEY", "OLLAMA_HOST", "", "/api/chat"),
        ("azure:some/model", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "/", "/openai/v1/responses"),
        (
            "azure:some/model",
            "AZURE_OPENAI_API_KEY",
            "AZURE_OPENAI_ENDPOINT",
            "/openai/deployments/mine/chat/completions?api-version=2024-12-01-preview",
            "/openai/v1/responses",
        ),
        ("bedrock:some/model", "AWS_BEARER_TOKEN_BEDROCK", "AWS_REGION", "/openai/v1", "/openai/v1/chat/completions"),
        ("openrouter:some/model", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", "/api/v1", "/api/v1/chat/completions"),
    ],
)
def test_a_providers_variables_are_read_at_each_run(at, monkeypatch, llm, key, address, suffix, path):
    service = at()
    monkeypatch.setenv(address, service.server.root + suffix)
    for value in ("first-key", "second-key"):
        monkeypatch.setenv(key, f" {value}\n")
        assert service.run(llm=llm).output == "ok"
        request = service.requests[-1]
        assert (request.path, request["model"]) == (path, "some/model")
        assert request.headers["Authorization"] == f"Bearer {value}"


@pytest.mark.parametrize(
    ("model", "endpoint"), [("openai.gpt-oss-120b-1:0", "chat/completions"), ("openai.gpt-5.5", "responses")]
)
def test_bedrocks_address_is_made_from_the_region(monkeypatch, model, endpoint):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    (target,) = ModelClient().endpoints(f"bedrock:{model}")  # and no run, which would reach Bedrock
    assert target.address.full_url == f"https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1/{endpoint}"
    assert target.model == model


@pytest.mark.parametrize(
    ("llm", "lacking"),
    [("azure:mine", "AZURE_OPENAI_ENDPOINT"), ("bedrock:some", "AWS_REGION"), ("openrouter:a/b", "OPENROUTER_API_KEY")],
)
def test_a_variable_that_a_provider_needs_is_named(llm, lacking):
    with pytest.raises(ConfigError, match=lacking):
        ModelClient().check([llm])


def test_a_provider_is_added_by_one_row(at, monkeypatch):
    service = at()
    row = Provider("acme", service.server.url, key_variables=("ACME_API_KEY",), workarounds=(providers.NO_SYSTEM,))
    monkeypatch.setitem(PROVIDERS, row.name, row)
    with pytest.raises(ConfigError, match="ACME_API_KEY"):
        service.run(llm="acme:large")
    monkeypatch.setenv("ACME_API_KEY", "acme-key")
    assert service.run(tool_call("add", a=1, b=2), "3", tools=service.add, llm="acme:large").output == "3"
    assert service.requests[0]["messages"][0]["role"] == "user"


def test_with_no_model_given_the_variable_comes_before_groqs_default(at, default_model, monkeypatch):
    at().run(llm=None)
    monkeypatch.setenv("MICROCREW_LLM", "groq:named")
    at().run(llm=None)
    assert [request["model"] for request in default_model.requests] == ["openai/gpt-oss-120b", "named"]


def test_with_no_model_at_all_the_error_lists_the_ways(at, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"llm=.*MICROCREW_LLM.*GROQ_API_KEY.*microcrew\[local\]"):
        at().run(llm=None)


@pytest.mark.parametrize(("extra", "package"), [("openai",) * 2, ("anthropic",) * 2, ("local", "xllamacpp")])
def test_a_missing_extra_gives_the_install_command(at, monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf"microcrew\[{extra}\]"):
        at().run(llm=extra)


BARE = {
    "ollama/llama3": "ollama:llama3",
    "azure/gpt-4o": "azure:gpt-4o",
    "gpt-4o": "openai:gpt-4o",
    "openai/gpt-4o": "openai:gpt-4o",
    "claude-haiku-5-5": "anthropic:claude-haiku-5-5",
    "models/small.gguf": "local:models/small.gguf",
}


@pytest.mark.parametrize("name", BARE)
def test_a_bare_name_that_fails_is_given_its_prefix_with_a_key_or_without(at, request, name):
    with pytest.raises(ConfigError, match=f'GROQ_API_KEY.*did you mean "{BARE[name]}"'):
        at().run(llm=name)
    request.getfixturevalue("default_model")
    assert f'did you mean "{BARE[name]}"' in at().run(error(404, "No.", code="model_not_found"), llm=name).error


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("llama3.2:1b", "ollama:llama3.2:1b"),
        ("ollama/llama3:8b", "ollama:llama3:8b"),
        ("Gemini:flash", "gemini:flash"),
        ("mistral:large", "ollama:mistral:large"),
    ],
)
def test_an_unknown_prefix_is_refused_before_any_request_even_in_a_list(at, default_model, name, meant):
    for llm in (name, ["groq", name]):
        with pytest.raises(ConfigError, match=f'unknown prefix.*did you mean "{meant}".*openrouter.*base_url='):
            at().run(llm=llm)
    assert not default_model.requests
    assert at().run(llm=default_model.llm(name)).output == "ok" and default_model.requests[0]["model"] == name


@pytest.mark.parametrize("name", BARE)
def test_another_providers_model_is_not_sent_to_groq_itself(monkeypatch, name):
    monkeypatch.setenv("GROQ_API_KEY", "a-key")
    with pytest.raises(ConfigError, match=f'nothing was sent.*did you mean "{BARE[name]}"'):
        ModelClient().check([name])  # and no run, which would reach Groq if this failed


@pytest.mark.parametrize("name", ["groq/compound", "openai/gpt-oss-20b", "qwen/qwen3-32b", "groq:gpt-4o"])
def test_groqs_own_names_get_no_such_hint(at, default_model, name):
    assert "did you mean" not in at().run(error(404, "No."), llm=name).error


@pytest.mark.parametrize(
    "settings",
    [{"timeout": 0}, {"timeout": "5"}, {"max_tokens": 1.5}, {"temperature": float("nan")}, {"tool_protocol": "xml"}],
)
def test_a_wrong_setting_is_refused_by_name(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        LLM("model", **settings)


@pytest.mark.parametrize(
    ("llm", "cause"),
    [
        ({"model": "x"}, "not dict"),
        ([], "llm= takes"),
        ("ollama:", "names no model"),
        (LLM("x", base_url="localhost:8000"), "base_url is no address"),
        (LLM("x", base_url="http://localhost:port"), "base_url is no address"),
        (LLM("x", api_key="two\nlines"), "line break"),
    ],
)
def test_a_model_that_could_never_work_is_refused_before_the_run(at, llm, cause):
    with pytest.raises(ConfigError, match=cause):
        at().run(llm=llm)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434"),
        ("box:80/ollama", "http://box:80/ollama"),
        (":9000", "http://127.0.0.1:9000"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("[::1]", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        ("http://box/", "http://box"),
        ("ollama.com", "https://ollama.com"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, url):
    assert ollama_url(host) == url


def test_a_plain_server_is_reached_without_loading_an_sdk(model_server):
    script = f"""
import sys
from microcrew import LLM, Agent
Agent("A", "You help.", "Do it.", llm=LLM("m", base_url={model_server.url!r})).run(verbose=False)
print(sorted({{"groq", "httpx", "openai", "anthropic", "pydantic", "certifi"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
