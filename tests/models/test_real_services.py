"""What real services were seen to refuse, to ignore or to charge, each against its stand-in."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from pydantic import create_model

from microcrew import Agent, Attachment, Budget, Crew, Map, RunError, Store, Tool, tool
from microcrew._stores.runs import load_usage
from tests.documents import pdf, picture
from tests.model_server import Raw, Say, error, render, schema_of, tool_call
from tests.models.services import objects_in, parts


def mapped(llm, tolerate):
    with Crew(llm=llm, verbose=False, max_concurrency=4) as crew, Map("rows", tolerate=tolerate):
        Agent("A", "", "Row {item}.")
    try:
        return crew.run({"rows": list(range(20))})
    except RunError as failed:
        return failed.result


# Schemas.


def test_a_type_too_rich_to_enforce_goes_in_the_prompt_alone(at):
    service = at("anthropic")
    form = create_model("Form", **{f"f{n}": (str | None, None) for n in range(17)})
    for _ in range(2):
        assert service.run('{"f3": "x"}', output=form).output.f3 == "x"
    assert [bool(schema_of(request)) for request in service.requests] == [True, False, False]


def test_a_schema_that_was_dropped_in_vain_is_sent_again_next_time(at):
    service = at()
    assert "Odd request" in service.run(lambda _: error(400, "Odd request"), output=dict[str, int]).error
    service.run("{}", output=dict[str, int])
    assert [bool(schema_of(request)) for request in service.requests] == [True, False, True]


@pytest.mark.parametrize("choice", ["anyOf", "oneOf", "allOf"])
def test_a_tool_with_a_choice_at_its_root_is_offered_with_all_its_arguments(at, choice):
    text = {"type": "string"}
    branches = [{"properties": {"route": text}, "required": ["route"]}, {"$ref": "#/$defs/File"}]
    schema = {"properties": {"page": text}, choice: branches, "$defs": {"File": {"properties": {"file": text}}}}
    service = at("anthropic")
    fetch = Tool("fetch", "Fetch.", schema, lambda **given: given)
    assert service.run(tool_call("fetch", file="a"), "Done", tools=fetch).output == "Done"
    offered = service.requests[0]["tools"][0]["input_schema"]
    assert offered["properties"] == {"route": text, "file": text, "page": text} and choice in offered["description"]
    assert service.of("tool_finished")[0].result == '{"file": "a"}'


@pytest.mark.parametrize("name", ["gemini", "azure"])
def test_a_tool_takes_a_tuple_at_any_depth(at, name):
    def view(lines: tuple[int, int], more: dict[str, list[tuple[str, tuple[int, int]]]] | None = None) -> str:
        return repr(lines)

    service = at(name)
    assert service.run(tool_call("view", lines=[1, 2]), "Done", tools=view).output == "Done"
    assert service.of("tool_finished")[0].result == "(1, 2)"


# Refusals.


@pytest.mark.parametrize(
    ("said", "credit", "caps"), [(30104, 30104, [None, 27093]), (0, 9000, [None, 4096]), (0, 0, [None, 4096])]
)
def test_a_cap_that_the_credit_cannot_cover_is_lowered(at, said, credit, caps):
    words = "This request requires more credits, or fewer max_tokens. You requested up to 65536 tokens, "
    words += f"but can only afford {said}."
    service = at("openrouter")
    result = service.run(lambda body: error(402, words) if body.get("max_tokens", 65536) > credit else "Done")
    assert result.output == "Done" if credit else "used up" in result.error
    assert [request.get("max_tokens") for request in service.requests] == caps


def test_a_lasting_refusal_that_names_the_cap_ends_the_run(at):
    service = at("anthropic")
    result = service.run(lambda body: error(400, "max_tokens: this value is not allowed"))
    assert "not allowed" in result.error and len(service.requests) < 10


def test_too_many_scanned_pages_are_blamed_for_their_number(at):
    service, scan = at("groq"), Attachment(pdf(*[None] * 4))
    result = service.run(task="Read {scan}", inputs={"scan": scan}, llm=service.llm("qwen/qwen3"))
    assert "Send fewer pictures" in result.error and len(service.requests) == 1


def test_the_oldest_pictures_make_way_when_a_model_takes_no_more(at):
    def look(number: int) -> Attachment:
        return Attachment(picture(seed=number))

    service = at("groq")
    calls = [tool_call("look", number=n) for n in range(7)]
    assert service.run(*calls, "Done", tools=look, llm=service.llm("qwen/qwen3")).output == "Done"
    assert parts(service.requests[-1], "image_url")[-1]["image_url"]["url"] == look(6).data_url
    assert "can't see" not in service.requests[-1].prompt


@pytest.mark.parametrize(
    "words",
    [
        "prompt tokens (400007) exceed model maximum (278528) for openai.gpt-5.5",
        "Input is too long for requested model.",
        "E1234: no can do, ref 20261229",
    ],
)
def test_an_overflow_is_mended_in_known_words_and_in_new_ones(at, words):
    def page(number: int) -> str:
        return f"Page {number}. " + "words " * 1000

    def reply(body):
        if len(body.prompt) > 45_000:
            return error(400, words)
        return next(calls, "Done")

    service, calls = at("bedrock"), (tool_call("page", number=n) for n in range(8))
    result = service.run(reply, tools=page)
    assert result.output == "Done" and page(7) in service.requests[-1].prompt


def test_an_unknown_refusal_that_length_does_not_explain_ends_in_its_own_words(at):
    service = at()
    result = service.run(
        lambda body: error(400, "Odd request") if body["messages"][2:] else tool_call("page"),
        tools=tool(lambda: "words " * 3000, name="page"),
    )
    assert "Odd request" in result.error and len(service.requests) == 3


@pytest.mark.parametrize("whose", ["", "workspace "])
def test_a_spend_limit_stops_a_map_at_once(at, whose):
    service = at("anthropic")
    service.server.reply = error(400, f"You have reached your specified {whose}API usage limits. You will regain")
    result = mapped(service.llm(), tolerate=20)
    assert "used up" in result.error and len(service.requests) <= 4


@pytest.mark.parametrize(("words", "row"), [("Request blocked", 3), ("Forbidden", 0), ("Access denied", 10)])
def test_one_rows_403_is_one_failed_row(model_server, words, row):
    model_server.reply = lambda body: Raw(403, words) if f"Row {row}." in body.prompt else Say("ok", delay=0.02)
    result = mapped(model_server.llm(), tolerate=0.5)
    assert (result.status, result.output.count("ok"), len(model_server.requests)) == ("done", 19, 20)


def test_a_403_for_every_row_still_stops_a_map(model_server):
    model_server.reply = Raw(403, "Forbidden")
    assert "api_key" in mapped(model_server.llm(), tolerate=20).error and len(model_server.requests) <= 4


# Settings.


def test_ollamas_window_grows_for_a_reply_that_fills_it(at):
    def reply(body):
        window = body["options"]["num_ctx"]
        return "Done" if window > 12_000 else Say(usage=(20, window - 20), cut_off=True)

    service = at("ollama")
    assert service.run(reply).output == "Done"
    assert [request["options"]["num_ctx"] for request in service.requests] == [8192, 32768]


@pytest.mark.parametrize(
    ("model", "thinking"),
    [
        ("claude-opus-4-8", {"type": "adaptive"}),
        ("claude-sonnet-4-6", {"type": "adaptive"}),
        ("claude-haiku-4-5-20251001", {"type": "enabled", "budget_tokens": 12_000}),
        ("claude-sonnet-5-6", None),
    ],
)
def test_each_claude_is_told_to_think_in_its_own_way(at, model, thinking):
    service = at("anthropic")
    for level in ("high", None):
        service.run(llm=service.llm(model, reasoning=level))
    assert [request.get("thinking") for request in service.requests] == [thinking, None]


@pytest.mark.parametrize("model", ["gpt-oss:20b", "gpt-oss:120b-cloud"])
def test_gpt_oss_on_ollama_thinks_as_little_as_it_can(at, model):
    service = at("ollama")
    service.run(llm=service.llm(model, reasoning="none"))
    assert service.requests[0]["think"] == "low"


@pytest.mark.parametrize(
    ("model", "extra", "marked"),
    [
        ("anthropic/claude-sonnet-5.6", None, [0, 3, 5]),
        ("anthropic/claude-sonnet-5.6", {"cache_control": None}, []),
        ("openai/gpt-4o", None, []),
    ],
)
def test_claude_through_openrouter_is_asked_to_cache(at, model, extra, marked):
    service = at("openrouter")
    calls = [tool_call("add", a=n, b=n) for n in range(2)]
    assert service.run(*calls, "Done", tools=service.add, llm=service.llm(model, extra=extra)).output == "Done"
    messages = enumerate(service.requests[-1]["messages"])
    assert [n for n, message in messages if any("cache_control" in part for part in objects_in(message))] == marked


# Prices.


def test_a_stored_run_keeps_the_cost_of_its_day(at, monkeypatch, tmp_path):
    service, then = at("groq"), datetime(2026, 12, 1, 12, tzinfo=UTC).timestamp()
    service.server.reply = Say("ok", usage=(100_000, 10_000))
    monkeypatch.setattr("microcrew._models.llm.time", SimpleNamespace(time=lambda: then))
    with Store(tmp_path / "runs.db") as store:
        with Crew(llm=service.llm("openai/gpt-oss-120b"), store=store, verbose=False) as crew:
            Agent("A", "", "Go.")
        first = crew.run(run_id="run").usage
        monkeypatch.setattr("microcrew._models.llm.time", time)
        assert first.cost == store.runs()[0].usage.cost == crew.run(run_id="run").saved.cost == 0.021
        later = crew.run().usage
    assert later.cost != 0.021 and (first + later).cost == pytest.approx(0.021 + later.cost)


def test_a_charge_that_was_stored_with_no_time_still_has_a_cost():
    charge = ["openai", "gpt-4o", 0, 1, 1000, 100, 0, 0, 0.0]
    assert load_usage(json.dumps({"requests": 1, "charges": [charge]})).cost == 0.0035


def test_prompts_on_both_sides_of_a_tier_are_priced_apart(at):
    service = at("anthropic")
    replies = Say(calls=[tool_call("add", a=1, b=2)], usage=(97_000, 1000)), Say("3", usage=(102_000, 1000))
    result = service.run(*replies, tools=service.add, llm=service.llm("claude-haiku-5-5"))
    assert result.usage.cost == pytest.approx(0.0102 + 0.0535)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", ["openrouter/auto", "openai/gpt-4o"])
def test_openrouters_own_figure_is_the_cost_and_counts_in_a_budget(at, model, streamed):
    def reply(body):
        usage, raw = {"usage": {"prompt_tokens": 1000, "completion_tokens": 100, "cost": 0.0421}}, render("ok", body)
        return replace(raw, body=raw.body | usage, events=raw.events and [*raw.events[:-2], usage, "[DONE]"])

    service = at("openrouter", streamed)
    assert service.run(reply, llm=service.llm(model)).usage.cost == 0.0421
    with Crew(llm=service.llm(model), budget=Budget(dollars=0.04), verbose=False) as crew:
        Agent("A", "", "One.") >> Agent("B", "", "Two.")
    with pytest.raises(RunError, match="0.04 dollars"):
        crew.run()
