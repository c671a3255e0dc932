"""What a service does wrong, on the Groq SDK's route and on aiohttp's, streamed and not."""

import json

import pytest

from microcrew import ModelTimeout, tool
from microcrew._models import retry
from tests.model_server import Raw, Say, error, tool_call

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
HALF = {"choices": [{"delta": {"content": "Half an"}}]}


def rejected(generation, words="Failed to call a function.", code="tool_use_failed"):
    return error(400, words, code=code, **({} if generation is None else {"failed_generation": generation}))


@pytest.mark.parametrize(
    "generation",
    [
        CALL,
        f"<tool_call>{CALL}</tool_call>",
        '<function=add>{"a": 1, "b": 2}</function>',
        '<function=add{"a": "1", "b": 2}</function>',
        '<function=add({"a": 1, "b": 2})</function>',
    ],
)
def test_a_rejected_generation_that_is_a_good_call_runs(service, generation):
    result = service.run(rejected(generation), "3", tools=service.add)
    assert (result.output, service.added) == ("3", [(1, 2)])
    assert result.usage.partial  # a rejected generation reports no tokens, and the other reply's are kept


@pytest.mark.parametrize(
    "reply",
    [
        rejected("I think it is 3."),
        rejected(""),
        rejected(None),
        rejected(CALL.replace("add", "plus")),
        rejected('<function=add>{"a": 1, </function>'),
        rejected(None, code="output_parse_failed"),
        Raw(500, {"error": "error parsing tool call: raw='{\"a\"', err=unexpected end of JSON input"}),
    ],
)
def test_any_other_rejected_generation_is_asked_for_again_with_the_reason(service, reply):
    assert service.run(reply, "3", tools=service.add).output == "3"
    assert not service.added
    assert "could not be used" in service.told and "The tools are: add" in service.told


def test_a_rejected_call_with_wrong_arguments_is_told_which(service):
    assert service.run(rejected(CALL.replace('"b"', '"c"')), "3", tools=service.add).output == "3"
    assert not service.added
    assert "b: Field required" in service.told


def test_a_generation_rejected_inside_a_stream_is_read_the_same_way(streaming):
    body = {"error": {**rejected(CALL).body["error"], "status_code": 400}}
    stream = Raw(events=[b"event: error\ndata: " + json.dumps(body).encode()])
    assert streaming.run(stream, "3", tools=streaming.add).output == "3"
    assert streaming.added == [(1, 2)]


def test_rejected_generations_are_bounded(service):
    result = service.run(lambda _: rejected("no"), tools=service.add)
    assert "Clerk" in result.error and "test-model" in result.error and "Failed to call a function" in result.error
    assert len(service.requests) == 4


def test_an_agent_without_tools_is_asked_for_plain_text(service):
    assert service.run(rejected(CALL, "Tool choice is none, but model called a tool"), "3").output == "3"
    assert "plain text" in service.told


def test_rejected_json_is_validated_here_and_the_exact_error_goes_back(service):
    bad = rejected('{"n": "many"}', "Failed to generate JSON.", "json_validate_failed")
    assert service.run(bad, '{"n": 3}', output=dict[str, int]).output == {"n": 3}
    assert "n: Input should be a valid integer" in service.told


@pytest.mark.parametrize(
    "reply",
    [error(400, "It has been retired.", code="model_decommissioned"), error(404, "No.", code="model_not_found")],
)
def test_a_retired_model_fails_at_once_and_names_the_setting(service, reply):
    message = service.run(reply).error
    assert len(service.requests) == 1
    assert "test-model" in message and "llm=" in message
    assert ("openai/gpt-oss-120b" in message) == (service.provider == "groq")


OVERFLOWS = [
    error(413, "Request too large for model `m-120b` (TPM): Limit 3000, Requested 4100", code="rate_limit_exceeded"),
    error(429, "Rate limit reached on tokens per minute: Limit 3000, Used 0, Requested 4100. Try again in 22s."),
    error(400, "Too long.", code="context_length_exceeded"),
    error(400, "Please reduce the length of the messages or completion."),
    Raw(400, {"message": "Current length is 4100 while limit is 3000"}),
    Raw(400, [{"error": {"message": "The count (4100) exceeds the maximum number of tokens allowed (3000)."}}]),
    error(400, "prompt is too long: 4100 tokens > 3000 maximum"),
    error(400, "This model's maximum context length is 3000 tokens. However, you requested 4100 tokens."),
    error(500, "the request exceeds the available context size"),
    Raw(400, {"error": "the input length exceeds the context length"}),
    Raw(413, "<html><h1>Payload Too Large</h1></html>"),
]


def page(number: int) -> str:
    return f"Page {number}. " + "words " * 1300


@pytest.mark.parametrize("overflow", OVERFLOWS)
def test_an_overflow_moves_aside_the_oldest_result_visibly_and_for_good(service, overflow):
    replies = [*(tool_call("page", number=n) for n in range(1, 7)), overflow, tool_call("add", a=1, b=2), "Done"]
    result = service.run(*replies, tools=[page, service.add])
    assert result.output == "Done"
    before, after, later = ([m["content"] for m in r["messages"] if m["role"] == "tool"] for r in service.requests[6:])
    assert after[0].startswith("Page 1.") and "[Moved aside" in after[0]
    assert after[-1] == before[-1] and later[:-1] == after
    assert ["Made room" in event.text for event in service.of("notice")] == [True]
    assert service.of("tool_finished")[0].result == page(1)


def test_an_overflow_with_nothing_to_trim_gives_both_numbers_and_the_largest_part(service):
    message = service.run(OVERFLOWS[0], task="word " * 3000).error
    assert len(service.requests) == 1
    assert "3000" in message and "4100" in message and "largest part is the task" in message


def test_an_output_cap_over_the_limit_is_named_as_the_cause(service):
    result = service.run(tool_call("page", number=1), OVERFLOWS[0], tools=page, llm=service.llm(max_tokens=4000))
    assert "largest part is max_tokens" in result.error
    assert len(service.requests) == 2


def test_a_request_that_never_fits_is_never_sent_unchanged(service):
    result = service.run(lambda body: OVERFLOWS[0] if body["messages"][2:] else tool_call("page", number=1), tools=page)
    sizes = [len(request.prompt) for request in service.requests[1:]]
    assert result.status == "failed" and 1 < len(sizes) < 6
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize(
    "reply",
    [
        error(429, "Slow down.", {"retry-after": "0.03"}),
        error(429, "Slow down.", {"retry-after-ms": "30", "retry-after": "1"}),
        error(429, "On tokens per minute (TPM). Please try again in 30ms. Upgrade today at /settings/billing"),
        Raw(429, [{"error": {"message": "You exceeded your current quota.", "details": [{"retryDelay": "0.03s"}]}}]),
        Raw(200, {"error": {"message": "Rate limit reached. Try again in 0.03 seconds."}}),
    ],
)
def test_a_rate_limit_is_waited_out_as_told(service, reply):
    assert service.run(reply, "Done").output == "Done"
    assert [event.seconds for event in service.of("retrying")] == [pytest.approx(0.03)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (error(429, "On tokens per day (TPD): Limit 9000, Used 8990. Please try again in 6m30.5s."), "resets in 7 min"),
        (error(429, "On requests per day (RPD).", {"retry-after": "86"}), "resets in 2 min"),
        (error(429, "Slow down.", {"retry-after": "7200"}), "resets in 120 min"),
        (error(429, "Quota.", details=[{"quotaId": "RequestsPerDayPerModel"}, {"retryDelay": "14s"}]), "midnight"),
        (error(429, "Check your plan.", code="insufficient_quota"), "used up"),
        (error(429, "No more.", type="enforced_spend_limit_reached"), "used up"),
        (error(400, "Your credit balance is too low."), "used up"),
        (Raw(402, "Payment Required"), "used up"),
    ],
)
def test_a_daily_limit_or_spent_credit_fails_at_once_with_the_reset(service, reply, expected):
    assert expected in service.run(reply).error
    assert len(service.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        error(503, "model replica not found"),
        error(429, "Tokens per minute (TPM) used. Try again in 20ms. Upgrade for higher daily limits."),
        error(500, "Oops."),
        error(529, "Busy.", type="overloaded_error"),
        error(498, "Busy.", code="capacity_exceeded"),
        error(422, "The request could not be followed."),
        Raw(502, "<html><body>Bad gateway</body></html>"),
        Raw(503),
        Raw(200),
        Raw(200, {"error": {"message": "Upstream failed.", "code": 502}}),
        Raw(200, b'{"choices": [{"message": {"content": "The rate limit per day is'),
        Raw(200, {"choices": "none"}),
        Raw(broken=True),
        Raw(200, b'{"choices": ', broken=True),
        Raw(events=[HALF], broken=True),
        Raw(events=[HALF]),
        Raw(events=[HALF, b'data: {"choi']),
        Raw(events=[HALF, {"error": {"message": "Oops."}, "status_code": 500}]),
        Raw(
            events=[HALF, {"choices": [{"delta": {}, "finish_reason": "stop"}], "x_groq": {"error": "over"}}, "[DONE]"]
        ),
    ],
)
def test_a_passing_fault_repeats_the_request_and_not_the_tool(service, reply):
    assert service.run(tool_call("add", a=1, b=2), reply, "3", tools=service.add).output == "3"
    assert service.added == [(1, 2)]
    assert service.requests[1] == service.requests[2]
    assert len(service.of("retrying")) == 1


def test_retries_back_off_for_about_fifteen_seconds_and_then_give_up(service):
    result = service.run(lambda _: error(503, "Down for repairs."))
    assert "Clerk" in result.error and "test-model answered 503: Down for repairs (7 tries)" in result.error
    assert 12 < sum(event.seconds for event in service.of("retrying")) * 0.25 / retry.BACKOFF < 18


def test_a_silent_server_is_a_typed_error_and_is_not_asked_again(service):
    result = service.run(Say("Late", delay=30), llm=service.llm(timeout=0.05))
    assert "within 0.05 s" in result.error and "timeout=" in result.error
    assert not service.of("retrying")
    assert service.streamed or isinstance(service.error.__cause__, ModelTimeout)


@pytest.mark.parametrize(
    "reply",
    [
        Raw(400, {"message": "Odd request", "type": "invalid_request_error"}),
        Raw(400, [{"error": {"message": "Odd request"}}]),
        Raw(400, {"error": "Odd request"}),
        Raw(400, '"Odd request"'),
        Raw(400, {"detail": "Odd request"}),
        Raw(422, {"detail": [{"msg": "Odd request: field required"}]}),
        Raw(400, "<html><style>p {}</style><p>Odd\n\x1brequest</p>" + "<p>more</p>" * 9000),
        Raw(200, {"error": {"message": "Odd request", "type": "invalid_request_error"}}),
        Raw(200, [{"error": {"message": "Odd request", "code": 400}}]),
        Raw(200, {"message": "Odd request", "status_code": 400}),
    ],
)
def test_an_error_in_any_wrapping_is_given_in_the_services_own_words(service, reply):
    message = service.run(reply).error
    assert "Odd request" in message and len(message) < 800 and "<" not in message
    assert f"answered {reply.status}" in message or "answered 400" in message
    assert len(service.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        Raw(400, {"error": "library/small:latest does not support tools"}),
        error(400, "`tool calling` is not supported with this model"),
        error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        error(500, "tools param requires --jinja flag"),
        error(404, "No endpoints found that support tool use."),
    ],
)
def test_a_model_without_tools_goes_on_by_text_and_is_remembered(service, reply):
    assert service.run(reply, f"<tool_call>{CALL}</tool_call>", "3", tools=service.add).output == "3"
    assert service.added == [(1, 2)]
    service.run("ok", tools=service.add)
    assert all("tools" not in request and "Add two numbers" in request.prompt for request in service.requests[1:])


def test_native_tools_that_were_insisted_on_are_never_dropped(service):
    llm = service.llm(tool_protocol="native")
    assert "tool_protocol" in service.run(error(400, "It does not support tools"), tools=service.add, llm=llm).error


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("response_format", "This model does not support response format `json_schema`"),
        ("stream_options", "Unknown field: stream_options"),
        ("temperature", "Unsupported value: 'temperature' does not support 0.5 with this model."),
        ("max_tokens", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
    ],
)
def test_a_refused_optional_setting_is_left_out_from_then_on(at, key, words):
    service = at(streamed=True)
    llm = service.llm(temperature=0.5, max_tokens=99)
    for _ in range(2):
        result = service.run(lambda body: error(400, words) if key in body else "{}", output=dict[str, int], llm=llm)
        assert result.output == {}
    assert [key in request for request in service.requests] == [True, False, False]
    assert 99 in service.requests[-1].values()
    assert f"without {key}" in service.of("retrying")[0].reason


def test_only_allowed_keys_are_sent_and_opaque_fields_go_back_untouched(service):
    signed = {"google": {"thought_signature": "c2lnbmVk"}}
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}, "extra_content": signed}
    said = {"content": None, "reasoning_content": "Hm.", "annotations": [], "tool_calls": [call]}
    service.run(Raw(200, {"choices": [{"message": said}]}), "3", tools=service.add)
    *_, assistant, result = service.requests[1]["messages"]
    assert assistant.pop("reasoning_content", None) == (None if service.provider == "groq" else "Hm.")
    assert assistant.keys() == {"role", "content", "tool_calls"}
    assert result.keys() == {"role", "content", "tool_call_id"}
    assert assistant["tool_calls"][0]["extra_content"] == signed


@pytest.mark.parametrize("name", ["get_credit_balance", "check_moderation", "unauthorized_charge", "rate_limit_status"])
def test_a_tools_name_does_not_decide_the_kind_of_an_error(service, name):
    result = service.run(error(400, f"Invalid schema for function '{name}'."), tools=tool(lambda: 1, name=name))
    assert "Check the model's name, address and settings" in result.error and not service.of("retrying")
