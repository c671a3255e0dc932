"""`reasoning`, `extra`, `headers`, `price` and a key from a function: in Python, in YAML and in a store."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest

from microcrew import LLM, Agent, Budget, BudgetError, ConfigError, Crew, RunError
from tests.model_server import Raw, Say, error, tool_call


@pytest.mark.parametrize(
    "settings",
    [
        {"reasoning": "max"},
        {"reasoning": True},
        {"extra": ["seed"]},
        {"extra": {"seed": object()}},
        {"extra": {"seed": float("nan")}},
        {"headers": "X-Key: very-secret"},
        {"headers": {"X-Key: very-secret": ""}},
        {"headers": {"X-Key": "very-secret\r\nX-Other: 1"}},
        {"headers": {"X-Key": 7}},
        {"price": 3},
        {"price": (3,)},
        {"price": (3, -1)},
        {"price": ("3", "15")},
        {"api_key": b"very-secret"},
    ],
)
def test_a_bad_setting_is_refused_by_name_and_without_its_secret(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))) as raised:
        LLM("model", **settings)
    assert "very-secret" not in str(raised.value)


def test_extra_is_merged_in_last_and_none_removes_a_key(at):
    service = at("ollama")
    extra = {"keep_alive": "1h", "options": {"seed": 7, "temperature": 1, "num_ctx": None}, "truncate": None}
    service.run(llm=service.llm(temperature=0, max_tokens=50, extra=extra))
    (request,) = service.requests
    assert request["options"] == {"seed": 7, "temperature": 1, "num_predict": 50}
    assert request["keep_alive"] == "1h" and "truncate" not in request


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"reasoning": "low"}, True),
        ({"extra": {"seed": 1}}, True),
        ({"extra": {}}, False),
        ({"headers": {"X-Team": "search"}}, False),
        ({"api_key": lambda: "another-key"}, False),
        ({"price": (3, 15)}, False),
    ],
)
def test_a_call_is_paid_for_again_only_if_a_setting_can_change_its_answer(model_server, settings, counts):
    with Crew(llm=model_server.llm(), verbose=False) as crew:
        Agent("Clerk", "You help.", "Do it.")
    first = crew.run()
    crew.llm = model_server.llm(**settings)
    assert crew.run(resume=first).usage.requests == counts


@pytest.mark.parametrize("streamed", [False, True])
def test_no_header_and_no_key_from_a_function_is_in_any_output_or_file(model_server, tmp_path, capsys, streamed):
    async def token():
        return f"very-secret-token-{len(model_server.requests)}"

    def echo(status):
        return lambda request: error(status, f"Got {dict(request.headers)}", {"retry-after": "0"})

    replies = iter([echo(500), lambda _: "Fine.", echo(429), echo(401)])
    model_server.reply, events = lambda request: next(replies)(request), []
    llm = model_server.llm(api_key=token, headers={"X-Gateway": "Key very-secret-header"})
    with Crew(llm=llm, store=tmp_path / "runs.db", on_event=events.append) as crew:
        Agent("First", "You help.", "Do it.") >> Agent("Second", "You help.", "Do it too.")
    with suppress(RunError):
        list(crew.stream()) if streamed else crew.run()
    crew.last_result.report(tmp_path / "report.html")

    assert "very-secret-token-3" in model_server.requests[3].headers["Authorization"]
    assert "X-Gateway" in crew.last_result.error
    files = b"".join(file.read_bytes() for file in tmp_path.iterdir()).decode("latin-1")
    assert "very-secret" not in f"{events} {capsys.readouterr()} {llm!r} {files}"


@pytest.mark.parametrize(("token", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "must return")])
def test_a_key_function_that_fails_is_named_and_nothing_is_sent(at, token, cause):
    service = at()
    message = service.run(llm=service.llm(api_key=token)).error
    assert "api_key function" in message and cause in message and not service.requests


def test_every_setting_can_be_written_in_yaml(model_server, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "very-secret")
    (tmp_path / "crew.yaml").write_text(f"""
llm:
  model: m
  base_url: {model_server.url}
  temperature: 0
  reasoning: none
  extra: {{seed: 7, temperature: null, user: "7", options: [True, 0.5, no]}}
  headers: {{X-Team: search}}
  headers_env: {{X-Gateway: GATEWAY_KEY}}
  price: [3, 15]
budget: {{dollars: 1}}
agents:
  - {{name: Clerk, task_description: Do it.}}
""")
    model_server.reply = Say("ok", usage=(1000, 100))
    assert Crew.from_yaml(tmp_path / "crew.yaml").run().usage.cost == pytest.approx(0.0045)
    (request,) = model_server.requests
    assert (request["reasoning_effort"], request["seed"], "temperature" in request) == ("none", 7, False)
    assert (request["user"], request["options"]) == ("7", [True, 0.5, "no"])
    assert (request.headers["X-Team"], request.headers["X-Gateway"]) == ("search", "very-secret")


@pytest.mark.parametrize("line", ["reasoning: max", "price: [3]", "extra: [1]", "headers: very-secret"])
def test_a_bad_setting_in_yaml_is_refused_with_its_line(tmp_path, line):
    (tmp_path / "crew.yaml").write_text(
        f"agents: [{{name: A, task_description: Go.}}]\nllm:\n  model: groq\n  {line}\n"
    )
    with pytest.raises(ConfigError, match=rf"crew.yaml:\d: .*{line.partition(':')[0]}") as raised:
        Crew.from_yaml(tmp_path / "crew.yaml")
    assert "very-secret" not in str(raised.value)


DETAILS = {"prompt_tokens": 1000, "completion_tokens": 100, "completion_tokens_details": {"reasoning_tokens": 30}}
USAGES = [
    ("", DETAILS | {"prompt_tokens_details": {"cached_tokens": 800}}),
    ("", DETAILS | {"num_cached_tokens": 800}),
    ("", DETAILS | {"cached_tokens": 800}),
    ("", DETAILS | {"prompt_cache_hit_tokens": 800}),
    ("gemini", {"prompt_tokens": 1000, "completion_tokens": 70, "total_tokens": 1100, "cached_tokens": 800}),
    (
        "azure",
        {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 800}}
        | {"output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 30}},
    ),
    (
        "anthropic",
        {"input_tokens": 50, "cache_read_input_tokens": 800, "cache_creation_input_tokens": 150}
        | {"output_tokens": 100, "output_tokens_details": {"thinking_tokens": 30}},
    ),
]


@pytest.mark.parametrize(("name", "counts"), USAGES)
def test_cached_and_reasoning_tokens_are_read_and_priced_however_a_service_counts(at, name, counts):
    text = [{"type": "text", "text": "Hi"}]
    in_every_format = {"choices": [{"message": {"content": "Hi"}}], "content": text}
    in_every_format["output"] = [{"type": "message", "content": text}]
    service = at(name)
    usage = service.run(Raw(200, in_every_format | {"usage": counts}), llm=service.llm(price=(3, 15, 0.3))).usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.reasoning_tokens) == (
        1000,
        800,
        100,
        30,
    )
    assert usage.cost == pytest.approx((200 * 3 + 800 * 0.3 + 100 * 15) / 1e6)


@pytest.mark.parametrize(
    ("name", "model", "seller"),
    [
        ("groq", "openai/gpt-oss-120b", "groq"),
        ("cerebras", "gpt-oss-120b", "cerebras"),
        ("gemini", "gemini-3.8-flash", "google"),
        ("openai", "gpt-6.2-sol", "openai"),
        ("anthropic", "claude-sonnet-5-6", "anthropic"),
        ("azure", "gpt-4o", "azure"),
        ("bedrock", "openai.gpt-oss-120b-1:0", "aws"),
        ("openrouter", "openai/gpt-4o", "openrouter"),
    ],
)
def test_a_price_that_is_not_given_is_the_listed_one(at, name, model, seller):
    import genai_prices

    service = at(name)
    replies = Say(calls=[tool_call("add", a=1, b=2)], usage=(1000, 100)), Say("3", usage=(1000, 100))
    usage = service.run(*replies, tools=service.add, llm=service.llm(model)).usage
    listed = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=100), model, provider_id=seller
    )
    assert usage.cost == pytest.approx(2 * float(listed.total_price)) and usage.cost > 0


def test_a_model_on_this_machine_is_free_an_unknown_price_is_none_and_a_mixed_sum_is_partial(model_server):
    model_server.reply = Say("ok", usage=(1000, 100))
    with Crew(verbose=False) as crew:
        Agent("Free", "", "Go.", llm=model_server.llm("ollama:small"))
        Agent("Unknown", "", "Go.", llm=model_server.llm())
        Agent("Priced", "", "Go.", llm=model_server.llm(price=(3, 15)))
    result = crew.run()
    assert [result[name].usage.cost for name in ("Free", "Unknown", "Priced")] == [0, None, 0.0045]
    assert (result.usage.cost, result.usage.partial, result["Priced"].usage.partial) == (0.0045, True, False)


def test_a_budget_in_dollars_stops_a_run_and_the_resumed_one_says_what_it_saved(model_server, tmp_path):
    model_server.reply = Say("ok", usage=(100_000, 0))
    llm = model_server.llm(price=(3, 15))
    with Crew(llm=llm, budget=Budget(dollars=0.5), store=tmp_path / "runs.db", verbose=False) as crew:
        Agent("A", "", "One.") >> Agent("B", "", "Two.") >> Agent("C", "", "Three.")
    with pytest.raises(RunError, match="0.5 dollars") as raised:
        crew.run(run_id="job")
    assert isinstance(raised.value.__cause__, BudgetError) and raised.value.result.usage.cost == 0.6
    crew.budget = Budget(dollars=5)
    result = crew.run(run_id="job")
    assert (result.usage.cost, result.saved.cost, len(model_server.requests)) == (0.3, 0.6, 3)


def test_a_budget_in_dollars_needs_the_price_of_a_fallback_too(model_server):
    with Crew(llm=[model_server.llm(price=(3, 15)), model_server.llm("other")], budget=Budget(dollars=1)) as crew:
        Agent("A", "", "One.")
    with pytest.raises(ConfigError, match="price of other is unknown.*price="):
        crew.run()
    assert not model_server.requests


def test_a_run_that_looks_at_no_cost_does_not_load_the_list_of_prices(default_model):
    script = """
import sys
from microcrew import Agent, Crew
with Crew(verbose=False) as crew:
    Agent("A", "You help.", "Do it.")
result = crew.run()
print("genai_prices" in sys.modules, result.usage.cost > 0, "genai_prices" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False True True\n"


def test_the_command_line_gives_the_cost_as_json(default_model, tmp_path):
    default_model.reply = Say("ok", usage=(1000, 100))
    crew = "llm: {model: groq, price: [3, 15]}\nagents: [{name: A, task_description: Go.}]\n"
    (tmp_path / "crew.yaml").write_text(crew)
    command = [sys.executable, "-m", "microcrew", "run", "crew.yaml", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout)["usage"]["cost"] == 0.0045
