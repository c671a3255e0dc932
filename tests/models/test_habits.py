"""The habits of particular services and models, as their documents and their users tell them."""

import json
import re

import pytest
from pydantic import BaseModel

from tests.model_server import Call, Raw, Say, error, schema_of, tool_call
from tests.models.services import AnthropicCache, parts

LONG = "word " * 4000


class Sum(BaseModel):
    total: int
    note: str = ""


def rejected(words, generation, code="tool_use_failed"):
    return error(400, words, code=code, failed_generation=generation)


def said(*pieces):
    """A reply in the chat format. In a stream, each piece is a delta."""
    if len(pieces) == 1:
        return Raw(200, {"choices": [{"message": pieces[0], "finish_reason": "stop"}]})
    return Raw(events=[*({"choices": [{"delta": piece}]} for piece in pieces), "[DONE]"])


CALLS = [{"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}]


def groq_with_a_hidden_cap(limit, reports_it):
    """It books the prompt and the whole cap against the minute's limit, and with no cap it stops at 2,048 tokens."""

    def reply(request):
        read, cap = len(request.prompt) // 4, request.get("max_completion_tokens")
        if read + (cap or 0) > limit:
            words = f"Request too large on tokens per minute (TPM): Limit {limit}, Requested {read + cap}"
            return error(413, words, code="rate_limit_exceeded")
        written = min(cap or 2048, 4000)
        headers = {f"x-ratelimit-{part}-tokens": str(limit) for part in ("limit", "remaining") if reports_it}
        headers |= {"x-ratelimit-reset-tokens": "1ms", "x-ratelimit-remaining-tokens": str(limit - 100)}
        return Say("word " * written, usage=(read, written), cut_off=written < 4000, headers=headers)

    return reply


@pytest.mark.parametrize("reports_it", [True, False])
@pytest.mark.parametrize("limit", [8000, 250_000])
def test_a_long_answer_arrives_with_default_settings_on_both_of_groqs_tiers(at, limit, reports_it):
    service = at("groq")
    result = service.run(groq_with_a_hidden_cap(limit, reports_it))
    assert result.output == LONG.strip()
    assert (result.usage.output_tokens, result.usage.requests) == (2048 + 4000, 1)
    assert not any("shorter" in request.prompt for request in service.requests)


def test_a_cap_that_was_needed_is_kept_only_where_the_limit_has_room_for_it(at):
    for name, limit, kept in (("free", 8000, False), ("paid", 250_000, True)):
        service = at("groq")
        service.run(groq_with_a_hidden_cap(limit, reports_it=True), llm=service.llm(name))
        service.run("Short.", llm=service.llm(name))
        assert ("max_completion_tokens" in service.requests[-1]) == kept


@pytest.mark.parametrize("note", ["max completion tokens reached before generating a valid document", ""])
def test_groqs_note_on_length_is_a_cut_off_reply_and_not_the_models_words(service, note):
    cut_off = rejected("Failed to generate JSON.", note, "json_validate_failed")
    assert service.run(cut_off, '{"total": 3}', output=Sum).output == Sum(total=3)
    assert "tokens reached" not in str(service.requests) + str(service.of("model_finished"))
    assert max(service.requests[1].get(cap, 0) for cap in ("max_tokens", "max_completion_tokens")) > 4000


@pytest.mark.parametrize("name", ["json", "JSON", "Sum"])
def test_a_typed_answer_given_as_a_call_is_the_answer(service, name):
    generation = json.dumps({"name": name, "arguments": {"total": 3}})
    refused = rejected(f"attempted to call tool '{name}' which was not in request.tools", generation)
    for reply in (refused, tool_call(name, total=3)):
        assert service.run(reply, tools=service.add, output=Sum).output == Sum(total=3)
    assert len(service.requests) == 2


def test_a_tools_name_ends_where_channel_markup_begins(service):
    name = "add<|channel|>commentary"
    refused = rejected("attempted to call tool", json.dumps({"name": name, "arguments": {"a": 1, "b": 2}}))
    assert service.run(refused, tool_call(name, a=3, b=4), "Done", tools=service.add).output == "Done"
    assert service.added == [(1, 2), (3, 4)] and "<|" not in str(service.requests)


def test_a_rejected_generation_leaves_the_other_replies_tokens_counted(service):
    replies = rejected("Failed.", "no call"), Say("3", usage=(300, 50))
    usage = service.run(*replies, tools=service.add).usage
    assert (usage.input_tokens, usage.output_tokens, usage.requests, usage.partial) == (300, 50, 2, True)


@pytest.mark.parametrize("name", ["groq", "openai", "azure", "openrouter"])
def test_a_schema_is_strict_unless_closing_it_would_empty_a_dict(at, name):
    service = at(name)
    assert service.run('{"total": 3, "note": ""}', output=Sum).output == Sum(total=3)
    assert service.run('{"a": 1}', output=dict[str, int]).output == {"a": 1}
    assert ["'strict': True" in str(request) for request in service.requests] == [True, False]


def test_a_schema_that_is_refused_does_not_cost_other_schemas_their_enforcement(at):
    class Odd(BaseModel):
        pattern: str

    service = at("groq")

    def reply(request):
        return error(400, "Invalid JSON schema for response_format") if "pattern" in str(schema_of(request)) else None

    assert service.run(reply, output=Odd).output == Odd(pattern="ok")
    service.run(reply, output=Sum)
    assert service.requests[-1]["response_format"]["json_schema"]["strict"]


def test_a_limit_on_output_a_minute_lowers_the_cap_and_cuts_no_result(at):
    words = "Request too large on output tokens per minute (OTPM): Limit 1000, Requested 1456. Reduce max_tokens."
    service = at("groq")

    def reply(request):
        if request["messages"][-1]["role"] != "tool":
            return tool_call("page")
        return "Done" if request.get("max_completion_tokens", 9999) <= 1000 else error(429, words)

    def page() -> str:
        return "x" * 3000

    assert service.run(reply, tools=page).output == "Done" and service.told == page()
    message = service.run(lambda _: error(429, words)).error
    assert "max_tokens" in message and "largest part" not in message


def test_a_model_that_goes_on_calling_in_its_final_turn_is_told_its_calls_as_text(service):
    def reply(request):
        if "tools" in request:
            return tool_call("add", a=1000, b=234)
        if any("tool_calls" in message for message in request["messages"]):
            return rejected("Tool choice is none, but model called a tool", '{"name": "add", "arguments": {}}')
        return "1234"

    assert service.run(reply, tools=service.add, max_rounds=1).output == "1234"
    assert "1234" in service.requests[-1].prompt and len(service.requests) == 3


def test_a_gateway_that_insists_on_an_empty_list_of_required_arguments_gets_it(service):
    def now() -> str:
        return "noon"

    def reply(request):
        if service.provider == "groq" or "required" in request["tools"][0]["function"]["parameters"]:
            return "Done"
        return error(400, "Invalid schema for function 'now': null is not of type \"array\"")

    assert service.run(reply, tools=now).output == "Done"


THOUGHTS = [{"type": "thinking", "thinking": text, "signature": f"signed {text}"} for text in ("one", "two")]
BLOCKS = [THOUGHTS[0], {"type": "text", "text": "Adding."}, THOUGHTS[1]]
BLOCKS += [{"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1, "b": 2}}]


def test_anthropics_blocks_go_back_in_the_order_in_which_they_came(at):
    service = at("anthropic")
    service.run(Raw(200, {"content": BLOCKS, "stop_reason": "tool_use"}), "3", tools=service.add)
    assert service.requests[1]["messages"][1]["content"] == BLOCKS


def test_thinking_that_is_bound_to_another_conversation_is_dropped_and_later_thinking_is_not(at):
    service = at("anthropic")
    stale = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a ...")
    fresh = [{**THOUGHTS[0], "signature": "fresh"}, {**BLOCKS[-1], "id": "u", "input": {"a": 3, "b": 4}}]
    replies = [Raw(200, {"content": blocks, "stop_reason": "tool_use"}) for blocks in (BLOCKS, fresh)]
    assert service.run(replies[0], stale, replies[1], "Done", tools=service.add).output == "Done"
    signatures = [[block["signature"] for block in parts(request, "thinking")] for request in service.requests]
    assert signatures == [[], ["signed one", "signed two"], [], ["fresh"]]


@pytest.mark.parametrize(("calls_a_round", "max_rounds"), [(1, 10), (1, 20), (12, 10)])
def test_ten_tool_rounds_read_three_quarters_of_their_input_from_anthropics_cache(at, calls_a_round, max_rounds):
    def page(number: int) -> str:
        return f"Page {number}. " + "words " * 400

    def reply(request):
        done = len(parts(request, "tool_result"))
        return [tool_call("page", number=done + n) for n in range(calls_a_round)] if done < 10 * calls_a_round else "ok"

    usage = at("anthropic").run(AnthropicCache(reply), tools=page, max_rounds=max_rounds).usage
    assert usage.requests == 11 and usage.cached_tokens >= 0.75 * usage.input_tokens


def test_caching_is_left_out_for_a_gateway_that_refuses_it_and_for_a_user_who_says_so(at):
    service = at("anthropic")
    service.run(llm=service.llm(extra={"cache_control": None}))
    service.run(lambda request: error(400, "cache_control: Extra inputs") if "cache_control" in str(request) else "ok")
    assert ["cache_control" in str(request) for request in service.requests] == [False, True, False]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("code", ["bio_policy", "cyber_policy", "image_content_policy_violation", "server_error"])
def test_a_policy_refusal_is_sent_once_and_a_servers_error_again(at, streamed, code):
    service = at("openai", streamed)
    failed = {"status": "failed", "error": {"code": code, "message": "Not this one"}}
    result = service.run(
        Raw(200, failed, events=[{"type": "response.failed", "response": failed}] if streamed else None)
    )
    if code == "server_error":
        assert result.output == "ok"
    else:
        assert "Not this one" in result.error and len(service.requests) == 1


def test_a_message_goes_back_to_openai_with_its_phase(at):
    service = at("openai")
    message = {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "Adding."}]}
    call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1, "b": 2}'}
    service.run(Raw(200, {"status": "completed", "output": [message, call]}), "3", tools=service.add)
    assert service.requests[1]["input"][2:4] == [message | {"role": "assistant", "content": "Adding."}, call]


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=stock>\n<parameter=item>\n007\n</parameter>\n<parameter=least>\n5\n</parameter>\n"
        "</function>\n</tool_call>",
        "<function=stock>\n<parameter=item>\n007\n</parameter>\n<parameter=least>\n5\n</parameter>\n</function>",
        "<tool_call>stock\n<arg_key>item</arg_key><arg_value>007</arg_value>"
        "<arg_key>least</arg_key><arg_value>5</arg_value></tool_call>",
        '<minimax:tool_call><invoke name="stock"><parameter name="item">007</parameter>'
        '<parameter name="least">5</parameter></invoke></minimax:tool_call>',
        '<tools>\n{"name":"stock","arguments": {"item": "007", "least": 5}}\n</tools>',
        '[TOOL_CALLS]stock[ARGS]{"item": "007", "least": 5}',
        '<|python_tag|>{"name": "stock", "parameters": {"item": "007", "least": 5}}',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.stock:0<|tool_call_argument_begin|>"
        '{"item": "007", "least": 5}<|tool_call_end|><|tool_calls_section_end|>',
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>stock<｜tool▁sep｜>{"item": "007", "least": 5}<｜tool▁call▁end｜>',
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary to=functions.stock "
        '<|constrain|>json<|message|>{"item": "007", "least": 5}<|call|>',
    ],
)
def test_a_call_in_any_familys_markup_runs_and_is_not_shown(at, text):
    def stock(item: str, least: int) -> str:
        return repr((item, least))

    service = at(streamed=True)
    assert service.run(text, "Done", tools=stock).output == "Done"
    assert service.told == "('007', 5)" and [event.text for event in service.of("text_delta")] == ["Done"]


@pytest.mark.parametrize("inside", ["<hammer/>", '{"name": "add", "description": "Adds.", "parameters": {}}'])
def test_a_tools_tag_that_holds_no_call_is_the_answer(service, inside):
    text = f"I have these:\n<tools>{inside}</tools>"
    assert service.run(text, tools=service.add).output == text
    assert "".join(event.text for event in service.of("text_delta")) == text * service.streamed


def test_of_a_text_in_channels_only_the_final_one_is_the_answer(service):
    text = "<|channel|>analysis<|message|>Two and two.<|end|><|start|>assistant<|channel|>final<|message|>4"
    assert service.run(text).output == "4"
    assert service.of("model_finished")[0].reply.message.reasoning == "Two and two."
    assert "".join(event.text for event in service.of("text_delta")) == "4" * service.streamed


@pytest.mark.parametrize("name", ["", "groq", "cerebras"])
@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_content_goes_back_except_to_services_that_refuse_it(at, name, streamed):
    service = at(name, streamed)
    pieces = [{"reasoning_content": "H"}, {"reasoning_content": "m."}, {"tool_calls": CALLS}]
    first = said(*pieces) if streamed else said({"reasoning_content": "Hm.", "tool_calls": CALLS})
    assert service.run(first, "3", tools=service.add).output == "3"
    assert service.requests[1]["messages"][2].get("reasoning_content") == (None if name else "Hm.")


def test_a_server_that_wants_reasoning_in_a_turn_that_had_none_gets_it_blank(at):
    service = at()
    replies = tool_call("add", a=1, b=2), error(400, "Missing `reasoning_content` field in the assistant message"), "3"
    assert service.run(*replies, tools=service.add).output == "3"
    assert service.requests[2]["messages"][2]["reasoning_content"] == ""


def test_reasoning_details_that_are_spread_over_a_stream_go_back_whole(at):
    service = at("openrouter", True)
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "YWJj", "index": 1}
    details = [text | {"text": "Let "}, text | {"text": "me."}, text | {"signature": "s"}, sealed]
    service.run(said(*({"reasoning_details": [one]} for one in details), {"tool_calls": CALLS}), "3", tools=service.add)
    whole = [text | {"text": "Let me.", "signature": "s"}, sealed]
    assert service.requests[1]["messages"][2]["reasoning_details"] == whole


def test_no_request_has_a_user_after_a_tool_or_after_a_user(service):
    replies = "", tool_call("add", a=1, b=2), "", "Three.", '{"total": 3}'
    assert service.run(*replies, tools=service.add, max_rounds=1, output=Sum).output == Sum(total=3)
    for request in service.requests:
        roles = " ".join(message["role"] for message in request["messages"])
        assert not re.search("(tool|user) user|assistant assistant", roles)


@pytest.mark.parametrize("dress", [json.dumps, lambda cause: cause, lambda cause: cause["error"]["message"]])
def test_a_gateways_error_is_shown_and_judged_by_its_cause(at, dress):
    def passed_on(words):
        return error(400, "Provider returned error", code=400, metadata={"raw": dress({"error": {"message": words}})})

    service = at("openrouter")
    assert "at most 8 tools are allowed" in service.run(passed_on("at most 8 tools are allowed")).error
    assert service.run(passed_on("The model is overloaded"), "Hi").output == "Hi"


@pytest.mark.parametrize("call", ['{"name": "add", "arguments": {"a": 1, "b": 2}}', Call("add", {"a": 1, "b": 2}, "x")])
def test_a_server_that_wants_ids_of_nine_characters_gets_them_whoever_made_them(service, call):
    def reply(request):
        ids = re.findall(r"'(?:id|tool_call_id)': '(.*?)'", str(request))
        if wrong := [id for id in ids if not re.fullmatch("[a-zA-Z0-9]{9}", id)]:
            return error(400, f"Tool call id was {wrong[0]} but must be a-z, A-Z, 0-9, with a length of 9.")
        return "3" if ids else call

    assert service.run(reply, tools=service.add).output == "3" and service.added == [(1, 2)]


@pytest.mark.parametrize("words", ["System role not supported", "Developer instruction is not enabled for gemma-3"])
def test_a_model_with_no_system_role_gets_the_backstory_from_the_user_and_other_models_do_not(service, words):
    def reply(request):
        return error(400, words) if (request["model"], request["messages"][0]["role"]) == ("gemma", "system") else "ok"

    for model in ("gemma", "gemma", "other"):
        assert service.run(reply, llm=service.llm(model)).output == "ok"
    assert [request["messages"][0]["role"] for request in service.requests] == ["system", "user", "user", "system"]
    assert all("You help." in request.prompt for request in service.requests)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (lambda m: m["content"] == "", "The text field in the ContentBlock object at messages.1.content.0 is blank."),
        (lambda m: m["role"] == "tool" and "name" not in m, "function_response.name: Name cannot be empty."),
    ],
)
def test_a_message_whose_form_is_refused_is_sent_in_another(at, refused, words):
    def reply(request):
        if any(map(refused, request["messages"])):
            return error(400, words)
        return "3" if request["messages"][2:] else tool_call("add", a=1, b=2)

    service = at()
    assert service.run(reply, tools=service.add).output == "3" and len(service.requests) == 3


def test_a_temperature_that_is_refused_is_dropped_and_another_is_still_sent(at):
    def reply(request):
        return "ok" if request.get("temperature", 1) == 1 else error(400, "invalid temperature: only 1 is allowed")

    service = at()
    for temperature in (0, 0, 1):
        assert service.run(reply, llm=service.llm(temperature=temperature)).output == "ok"
    assert [request.get("temperature") for request in service.requests] == [0, None, None, 1]


def test_an_effort_that_a_model_lacks_becomes_the_nearest_and_other_efforts_are_still_sent(at):
    service = at("groq")
    for level in ("none", "none", "high"):
        assert service.run(llm=service.llm("openai/gpt-oss-120b", reasoning=level)).output == "ok"
    assert [request["reasoning_effort"] for request in service.requests] == ["none", "low", "low", "high"]
    assert ['reasoning="low"' in event.reason for event in service.of("retrying")] == [True]
