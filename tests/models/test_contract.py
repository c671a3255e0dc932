"""What every provider must do alike, streamed and not, and then what is particular to each format."""

import json
from itertools import pairwise
from typing import Literal

import pytest
from pydantic import BaseModel

from microcrew._models import formats
from microcrew._values import jsonable
from microcrew.errors import ModelUnavailable
from tests.model_server import Raw, Say, error, schema_of, tool_call

PATHS = {
    "groq": "/openai/v1/chat/completions",
    "ollama": "/api/chat",
    "openai": "/v1/responses",
    "anthropic": "/v1/messages",
    "azure": "/openai/v1/responses",
    "bedrock": "/openai/v1/chat/completions",
    "openrouter": "/api/v1/chat/completions",
}


class Sum(BaseModel):
    total: int
    note: str = ""


def test_an_answer_comes_with_its_usage(provider):
    result = provider.run(Say("Grüße from the sea 🌊", usage=(12, 5)), task="Say hé.")
    assert result.output == "Grüße from the sea 🌊"
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.requests) == (12, 5, 1)
    (request,) = provider.requests
    assert request.path == PATHS.get(provider.provider, "/v1/chat/completions")
    assert request["model"] == "test-model" and request.headers["Authorization"] == f"Bearer {provider.server.key}"
    assert "You help." in str(request) and "Say hé." in str(request)
    texts = [event.text for event in provider.of("text_delta")]
    assert texts == ["Grüße", " from", " the", " sea", " 🌊"] * provider.streamed


def test_missing_usage_is_unknown(provider):
    usage = provider.run(Say("Hi", usage=None)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.requests) == (None, None, 1)


def test_tools_are_offered_called_and_answered(provider):
    calls = [tool_call("add", a=1000, b=234), tool_call("add", a=5000, b=678)]
    assert provider.run(calls, "Done", tools=provider.add).output == "Done"
    assert sorted(provider.added) == [(1000, 234), (5000, 678)]
    assert "Add two numbers" in str(provider.requests[0]["tools"])
    assert "'1234'" in str(provider.requests[1]) and "'5678'" in str(provider.requests[1])


def test_tools_work_by_text_too(provider):
    written = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    assert provider.run(written, "3", tools=provider.add, llm=provider.llm(tool_protocol="text")).output == "3"
    assert provider.added == [(1, 2)] and "tools" not in provider.requests[0]


def test_the_final_turn_has_the_results_and_offers_no_tools(provider):
    assert provider.run(tool_call("add", a=1000, b=234), "Done", tools=provider.add, max_rounds=1).output == "Done"
    assert "tools" not in provider.requests[1] and "1234" in str(provider.requests[1])
    assert "tool_use" not in str(provider.requests[1])  # Anthropic refuses those blocks without tools


def test_a_typed_output_is_enforced_by_the_service(provider):
    assert provider.run('{"total": 3}', output=Sum).output == Sum(total=3)
    assert schema_of(provider.requests[0])["required"][0] == "total"
    assert provider.provider != "groq" or "stream" not in provider.requests[0]
    assert "".join(event.text for event in provider.of("text_delta")) == '{"total": 3}' * provider.streamed


def test_a_typed_output_with_tools_is_enforced_only_once_they_are_put_away(provider):
    result = provider.run(tool_call("add", a=1, b=2), "Three.", '{"total": 3}', tools=provider.add, output=Sum)
    assert result.output == Sum(total=3)
    assert [("tools" in r, bool(schema_of(r))) for r in provider.requests] == [(True, False)] * 2 + [(False, True)]


@pytest.mark.parametrize(("kind", "text", "value"), [(list[int], "[1]", [1]), (Literal["yes", "no"], "no", "no")])
def test_an_output_that_is_no_object_works(provider, kind, text, value):
    assert provider.run(text, output=kind).output == value
    assert bool(schema_of(provider.requests[0])) == (provider.provider == "ollama")


def test_nothing_is_sent_that_the_service_is_known_to_refuse(provider):
    def now() -> str:
        return ""

    llm = provider.llm(temperature=0.5, max_tokens=500, reasoning="high")
    replies = [tool_call("now"), tool_call("add", a=1, b=2)], '{"total": 3}'
    result = provider.run(*replies, tools=[now, provider.add], output=Sum, max_rounds=1, llm=llm)
    assert result.output == Sum(total=3) and len(provider.requests) == 2


EFFORTS = {
    "ollama": ({"think": "low"}, {"think": False}),
    "anthropic": ({"output_config": {"effort": "low"}}, {"thinking": {"type": "disabled"}}),
    **dict.fromkeys(
        ("openai", "azure", "openrouter"), ({"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}})
    ),
}


def test_the_reasoning_effort_is_said_in_each_services_way(provider):
    for level in ("low", "none", None):
        assert provider.run(llm=provider.llm(reasoning=level)).output == "ok"
    low, none, unset = provider.requests
    expected = EFFORTS.get(provider.provider, ({"reasoning_effort": "low"}, {"reasoning_effort": "none"}))
    assert (low, none) == (unset | expected[0], unset | expected[1])
    assert not unset.keys() & (expected[0] | expected[1])


def test_headers_and_a_key_from_a_function_go_with_each_request(provider):
    for_look_up = ["token-to-ask-for-the-models-size"] * (provider.provider == "ollama")
    keys = iter([*for_look_up, "first-token", "second-token"])
    llm = provider.llm(api_key=lambda: next(keys), headers={"X-Team": "search"})
    provider.run(tool_call("add", a=1, b=2), "3", tools=provider.add, llm=llm)
    sent = [(request.headers["Authorization"], request.headers["X-Team"]) for request in provider.requests]
    assert sent == [("Bearer first-token", "search"), ("Bearer second-token", "search")]


def test_each_request_begins_with_the_one_before_it_as_caches_need(provider):
    provider.run(*(tool_call("add", a=n, b=n) for n in range(3)), "Done", tools=provider.add)
    prompts = []
    for request in provider.requests:
        prompt = json.dumps([request["tools"], request.get("system"), request.get("messages") or request["input"]])
        prompts.append(prompt.replace(', "cache_control": {"type": "ephemeral"}', "").removesuffix("]]"))
    assert len(prompts) == 4 and all(later.startswith(earlier) for earlier, later in pairwise(prompts))


def test_each_message_is_encoded_once_however_many_rounds_send_it(unstreamed, monkeypatch):
    encoded, to_json = [], formats.to_json
    monkeypatch.setattr(formats, "to_json", lambda value: encoded.append(value) or to_json(value))
    unstreamed.run(*(tool_call("add", a=1000, b=n) for n in range(5)), "Done", tools=unstreamed.add, task="Add up.")
    assert len(unstreamed.requests) == 6 and str(encoded).count("Add up.") == str(encoded).count("'1001'") == 1


@pytest.mark.parametrize("reply", [error(401, "Bad key."), error(429, "Check your plan.", code="insufficient_quota")])
def test_a_refused_key_or_a_spent_quota_makes_the_model_unavailable(unstreamed, reply):
    unstreamed.run(reply)
    assert isinstance(unstreamed.error.__cause__, ModelUnavailable) and len(unstreamed.requests) == 1


def test_a_cut_off_reply_is_not_an_answer(provider):
    assert provider.run(Say("Half", cut_off=True), "Whole", llm=provider.llm(max_tokens=77)).output == "Whole"
    assert 77 in {**provider.requests[0], **provider.requests[0].get("options", {})}.values()


def test_passing_faults_are_outlasted(provider):
    faults = [error(500, "Oops."), error(429, "Slow down.", {"retry-after": "0"}), Raw(broken=True), Raw(events=[{}])]
    assert provider.run(*faults, Raw(events=[{"type": "error", "error": {"message": "Busy."}}]), "Hi").output == "Hi"
    assert len(provider.requests) == 6 and len(provider.of("retrying")) == 5


def test_an_error_names_the_agent_the_model_the_cause_and_the_next_step(provider):
    message = provider.run(error(401, f"The key {provider.server.key} is wrong.")).error
    assert all(part in message for part in ("Clerk", "test-model", "401", "The key *** is wrong", "api_key="))
    assert len(provider.requests) == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_gets_its_encrypted_reasoning_back_and_stores_nothing(at, streamed):
    service = at("openai", streamed)
    thought = {
        "type": "reasoning",
        "id": "r",
        "summary": [{"type": "summary_text", "text": "Hm."}],
        "encrypted_content": "e",
    }
    call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1, "b": 2}'}
    body = {"status": "completed", "output": [thought, call]}
    service.run(
        Raw(body=body, events=[{"type": "response.completed", "response": body}] * streamed or None),
        "3",
        tools=service.add,
    )
    assert service.requests[1]["input"][2:] == [
        thought,
        call,
        {"type": "function_call_output", "call_id": "c", "output": "3"},
    ]
    assert service.requests[1]["store"] is False
    assert service.of("model_finished")[0].reply.message.reasoning == "Hm."


def test_a_response_that_openai_marks_as_failed_is_an_error(at):
    failed = {"status": "failed", "error": {"code": "invalid_prompt", "message": "Not that."}}
    assert "Not that" in at("openai", True).run(Raw(events=[{"type": "response.failed", "response": failed}])).error


def test_anthropic_gets_its_thinking_back_a_cap_and_no_temperature(at):
    service = at("anthropic", True)
    use = {"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1, "b": 2}}
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 5, "cache_read_input_tokens": 20}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "s"}},
        {"type": "ping"},
        {"type": "content_block_start", "index": 1, "content_block": use},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}},
    ]
    service.run(Raw(events=events), "3", tools=service.add, llm=service.llm(temperature=0.2))
    request, reply = service.requests[1], service.of("model_finished")[0].reply
    assert request["messages"][-1]["content"][0].pop("cache_control") == {"type": "ephemeral"}
    assert request["messages"][1:] == [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "3"}]},
    ]
    assert request["max_tokens"] and "temperature" not in request and "anthropic-version" in request.headers
    assert reply.usage.input_tokens == 25 and json.loads(json.dumps(jsonable(reply)))["message"]["opaque"]


def test_anthropic_is_not_given_a_schema_that_it_would_close(at):
    service = at("anthropic")
    assert service.run('{"a": 1}', output=dict[str, int]).output == {"a": 1}
    assert "output_config" not in service.requests[0]


def test_geminis_thinking_counts_as_output(at):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 50}
    assert (
        at("gemini").run(Raw(200, {"choices": [{"message": {"content": "Hi"}}], "usage": usage})).usage.output_tokens
        == 40
    )


def test_ollamas_window_grows_with_the_prompt_and_nothing_may_be_dropped(at):
    service = at("ollama")
    for task in ("Short.", "word " * 10_000, "Short."):
        service.run("ok", task=task)
    assert [request["options"]["num_ctx"] for request in service.requests] == [8192, 32768, 32768]
    assert all(request["truncate"] is request["shift"] is False for request in service.requests)


def test_a_model_that_ollama_lacks_is_answered_with_the_command_to_fetch_it(at):
    assert "ollama pull test-model" in at("ollama").run(Raw(404, {"error": "model 'test-model' not found"})).error
