"""What a model writes wrongly, read from a real connection, streamed and not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from microcrew._messages import Message, ModelRequest, ToolSpec
from microcrew._models.replies import Deltas, normalised
from tests.model_server import Call, Raw, Say, tool_call

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'


def whole(**message):
    return Raw(200, {"choices": [{"message": message, "finish_reason": "stop"}]})


def stream(*deltas):
    return Raw(events=[*({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]"])


def shown(service):
    return "".join(event.text for event in service.of("text_delta"))


@pytest.mark.parametrize("function", [{"arguments": ""}, {"arguments": None}, {"arguments": "null"}, {}])
def test_no_arguments_in_any_form_are_no_arguments(service, function):
    def now() -> str:
        return "noon"

    service.run(whole(tool_calls=[{"function": {"name": "now", **function}}]), "Done", tools=now)
    assert service.told == "noon"


@pytest.mark.parametrize("encode", [lambda x: x, json.dumps, lambda x: json.dumps(json.dumps(x))])
def test_arguments_are_read_by_their_declared_types_however_often_they_were_encoded(service, encode):
    def keep(text: str, loud: bool) -> str:
        return repr((text, loud))

    function = {"name": "keep", "arguments": encode({"text": '{"n": 1}', "loud": "false"})}
    reply = (stream if service.streamed else lambda said: whole(**said))({"tool_calls": [{"function": function}]})
    service.run(reply, "Done", tools=keep)
    assert service.told == repr(('{"n": 1}', False))


def test_an_argument_is_not_coerced_with_loss(service):
    service.run(tool_call("add", a=2.9, b=1), "Done", tools=service.add)
    assert not service.added and "valid integer" in service.told


def test_of_two_calls_the_good_one_runs_and_the_broken_one_is_answered(service):
    service.run([Call("add", '{"a": 1, "b'), tool_call("add", a=3, b=4)], "7", tools=service.add)
    *_, said, first, second = service.requests[1]["messages"]
    assert service.added == [(3, 4)] and said["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "not a JSON object" in first["content"] and second["content"] == "7"


@pytest.mark.parametrize("given_id", ["", "same"])
def test_empty_or_repeated_ids_become_unique(service, given_id):
    service.run([Call("add", {"a": n, "b": 1}, given_id) for n in (1, 2)], "Done", tools=service.add)
    *_, said, first, second = service.requests[1]["messages"]
    ids = [call["id"] for call in said["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]] and all(ids) and len(set(ids)) == 2


@pytest.mark.parametrize("place", [{}, {"index": 0}])
def test_streamed_calls_are_told_apart_without_an_index_and_keep_a_late_signature(streaming, place):
    def part(n):
        return {
            "tool_calls": [{**place, "id": f"c{n}", "function": {"name": "add", "arguments": f'{{"a":{n},"b":1}}'}}]
        }

    signature = {"tool_calls": [{**place, "extra_content": {"signature": "s"}}]}
    streaming.run(stream(part(1), signature, part(2)), "Done", tools=streaming.add)
    assert sorted(streaming.added) == [(1, 1), (2, 1)]
    calls = streaming.requests[1]["messages"][2]["tool_calls"]
    assert [call.get("extra_content") for call in calls] == [{"signature": "s"}, None]


@pytest.mark.parametrize(
    "reply",
    [
        f"<tool_call>{CALL}</tool_call>",
        f"<tool_call>\n{CALL}",
        CALL,
        f"```json\n{CALL}\n```",
        f"<think>I should add.</think>\n<tool_call>{CALL}</tool_call>",
        f"<tool_call>{CALL}</tool_call>\n<tool_response>99</tool_response>\nIt is 99.",
        f"{CALL}\nObservation: 99\nAnswer: 99",
    ],
)
def test_a_call_written_in_the_text_runs_and_is_not_shown(service, reply):
    assert service.run(reply, "3", tools=service.add).output == "3"
    assert service.added == [(1, 2)] and "99" not in service.requests[1].prompt
    assert shown(service) == "3" * service.streamed


def test_an_observation_invented_beside_a_native_call_is_dropped(service):
    service.run(Say("Adding.\nObservation: 99\nIt is 99.", [tool_call("add", a=1, b=2)]), "3", tools=service.add)
    assert service.requests[1]["messages"][2]["content"] == "Adding."


@pytest.mark.parametrize(
    "text",
    [
        f"You would write <tool_call>{CALL}</tool_call> to add them.",
        f"A call looks like {CALL}",
        '{"name": "Ada", "arguments": {}}',
        "Models write <think> and then </think> around their reasoning.",
        "It ends with `</think>`, always.",
        "1 < 2 and <b>bold</b> <",
    ],
)
def test_what_an_answer_only_mentions_stays_in_it(service, text):
    assert service.run(text, tools=service.add).output == text
    assert not service.added and shown(service) == text * service.streamed


@pytest.mark.parametrize(
    "text", [f"<think>Hm. <tool_call>{CALL}</tool_call></think>\n4", "Hm. Two and two.\n</think>4"]
)
def test_reasoning_stays_in_the_trace_and_out_of_the_answer(service, text):
    assert service.run(text, tools=service.add).output == "4"
    assert not service.added and service.of("model_finished")[0].reply.message.reasoning.startswith("Hm.")
    assert "think>" not in shown(service) and shown(service).endswith("4" * service.streamed)


def test_a_near_miss_of_a_name_is_not_guessed(service):
    service.run(tool_call("Add", a=1, b=2), "Done", tools=service.add)
    assert not service.added and "add" in service.told


def test_typed_parts_and_broken_unicode_are_read_as_text(service):
    parts = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "Half \ud83d"},
        {"type": "text", "text": "!"},
    ]
    assert service.run(whole(content=parts)).output == "Half \ufffd!"
    assert service.run(Raw(200, b'{"choices": [{"message": {"content": "caf\xe9"}}]}')).output == "caf\ufffd"


def test_a_character_split_between_two_pieces_is_joined(streaming):
    assert streaming.run(stream({"content": "Hi \ud83d"}, {"content": "\ude00"})).output == shown(streaming) == "Hi 😀"


@pytest.mark.parametrize(
    "reply",
    [
        Raw(200, {"choices": []}),
        whole(content=None),
        whole(content=None, refusal="No."),
        "<think>I never finish",
        Say("The first half", cut_off=True),
        Say(calls=[tool_call("add", a=1, b=2)], cut_off=True),
        Raw(200, {"choices": [{"message": {"content": "Some"}, "finish_reason": "content_filter"}]}),
    ],
)
def test_an_empty_or_cut_off_reply_is_asked_for_again_and_then_fails(service, reply):
    assert service.run(reply, "Whole", tools=service.add).output == "Whole"
    assert "unusable replies" in service.run(lambda _: reply, tools=service.add).error
    assert not service.added


def test_the_same_call_for_ever_ends_in_an_error_with_the_transcript(service):
    result = service.run(lambda _: tool_call("add", a=1, b=2), tools=service.add)
    assert "transcript" in result.error and "tools" not in service.requests[-1]
    assert len(service.requests) < 8


def test_json_in_a_fence_is_unwrapped_and_a_wrong_type_is_sent_back(service):
    assert service.run('```json\n{"n": "x"}\n```', '```json\n{"n": 1}\n```', output=dict[str, int]).output == {"n": 1}
    assert "valid integer" in service.told


@given(
    st.sampled_from(["", "<think>Secret < x.</think>", "\n<think>\nSecret\n</think>\n\n"]),
    st.text(" \nab<>/`{", max_size=20),
    st.sampled_from(["", f"\n<tool_call>{CALL}</tool_call> Secret"]),
    st.integers(1, 9),
)
def test_deltas_add_up_to_the_answer_however_the_reply_is_split(reasoning, answer, call, step):
    text, pieces = reasoning + "A" + answer.replace("```", "") + call, []
    deltas = Deltas(pieces.append, has_tools=True)
    for start in range(0, len(text), step):
        deltas.feed(text[start : start + step])
    content = normalised(Message("assistant", text), ModelRequest((), (), (ToolSpec("add", "", {}),))).content
    deltas.finish(content)
    assert "".join(pieces) == content and "Secret" not in content
