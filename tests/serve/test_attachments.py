import json

import pytest

from microcrew import Agent, Attachment, Crew
from microcrew.testing import ScriptedLLM
from tests import documents
from tests.serve.serving import crew_of, say

PICTURE = Attachment(documents.picture(2_000_000))


def seen(request):
    return " ".join(attachment.digest for message in request.messages for attachment in message.attachments) or "none"


def chat(http, *parts):
    return http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": list(parts)}]})


@pytest.mark.parametrize("sent", [PICTURE.data_url, [PICTURE.data_url], PICTURE.as_json()], ids=type)
def test_a_data_url_among_the_inputs_reaches_the_model_as_a_picture(serve, store, sent):
    with Crew(llm=ScriptedLLM(seen), store=store) as crew:
        Agent("Eye", "", "Describe {photo}.")
    run = serve(crew).post("/runs?wait=1", json={"inputs": {"photo": sent}}).json()
    assert run["output"] == PICTURE.digest


def test_a_chats_picture_reaches_the_model_and_an_address_is_not_fetched(serve):
    http = serve(crew_of(seen))
    reply = chat(http, {"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": PICTURE.data_url}})
    assert reply.json()["choices"][0]["message"]["content"] == PICTURE.digest
    reply = chat(http, {"type": "image_url", "image_url": {"url": f"{http.url}/health"}})
    assert reply.status_code == 422 and "data URLs" in reply.text


def test_a_chats_picture_may_come_in_a_message_of_its_own_even_after_one_that_was_refused(serve):
    sent = [[{"type": "image_url", "image_url": {"url": url}}] for url in ("file.png", PICTURE.data_url)]
    messages = [{"role": "user", "content": content} for content in (*sent, "What is this?")]
    reply = serve(crew_of(seen)).post("/v1/chat/completions", json={"messages": messages})
    assert reply.json()["choices"][0]["message"]["content"] == PICTURE.digest


def test_a_conversations_message_may_have_a_picture(serve, store):
    http = serve(crew_of(seen, store=store))
    assert say(http, ["What is this?", PICTURE.data_url]) == PICTURE.digest
    body = json.dumps({"input": {"message": PICTURE.data_url}}).replace("/", r"\/")  # as PHP writes JSON
    reply = http.post("/invoke", content=body, headers={"Content-Type": "application/json"})
    assert reply.json()["response"] == PICTURE.digest


def test_a_sessions_turn_names_a_picture_and_does_not_spell_it_out(serve):
    crew = crew_of(seen)
    http = serve(crew)
    http.post("/runs?wait=1", json={"inputs": {"message": ["See", PICTURE.data_url]}, "session_id": "s"})
    say(http, "And now?")
    assert str(PICTURE) in crew.llm.requests[-1].messages[0].content


def test_a_data_url_that_holds_no_picture_and_text_past_the_limit_are_refused(serve):
    http = serve(crew_of(seen))
    reply = http.post("/runs", json={"inputs": "data:image/png;base64,aGVsbG8="})
    assert reply.status_code == 422 and "no PNG" in reply.text
    for text in ("word " * 300_000, "data:text/plain;base64," + "word" * 300_000):
        reply = http.post("/runs", json={"inputs": text})
        assert reply.status_code == 413 and "1,048,576" in reply.json()["error"]["message"]
