from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi.testclient import TestClient

from microcrew.serve import create_app
from tests.serve.serving import Refunds, booking, eventually, hanging_up, say

REFUND = {"session_id": "s", "query": "refund"}
CHAT = {"model": "any", "messages": [{"role": "user", "content": "refund"}]}
KEY = {"Idempotency-Key": "one"}


def test_a_yes_that_is_sent_again_goes_on_with_its_run(serve, store):
    shop = Refunds(approve=True, store=store)
    http = serve(shop.crew)
    say(http, "refund")
    shop.open = False
    with hanging_up(http, "/agent", {"session_id": "s", "query": "yes"}):
        eventually(lambda: shop.held)
    eventually(lambda: shop.cancelled)
    shop.open = True
    assert (say(http, "yes"), shop.refunded) == ("Refunded.", [1])
    assert say(http, "yes") == "refund|Refunded.|yes"


@pytest.mark.parametrize(("path", "body"), [("/agent", REFUND), ("/v1/chat/completions", CHAT)])
def test_a_message_that_is_sent_again_after_a_failure_repeats_no_tool(serve, store, path, body):
    shop = Refunds(store=store)
    shop.failures = 2
    http = serve(shop.crew)
    assert [http.post(path, json=body).status_code for _ in range(3)] == [500, 500, 200]
    assert shop.refunded == [1]
    assert "Refunded." in http.post(path, json=body).text  # now that it has had its reply, it is meant anew
    assert shop.refunded == [1, 1]


def test_a_message_is_new_after_its_reply_even_if_the_server_stops_with_each_request(store):
    shop = Refunds(store=store)
    http = TestClient(create_app(shop.crew))
    assert [say(http, "refund") for _ in range(2)] == ["Refunded."] * 2
    assert shop.refunded == [1, 1]


def test_an_old_failure_is_not_gone_on_with_once_the_conversation_has_moved_on(serve, store):
    shop = Refunds(store=store)
    shop.failures = 1
    http = serve(shop.crew)
    assert http.post("/agent", json=REFUND).status_code == 500
    say(http, "never mind")
    assert (say(http, "refund"), shop.refunded) == ("Refunded.", [1, 1])


def test_the_retry_of_a_chat_client_that_timed_out_repeats_no_tool(serve, store):
    shop = Refunds(store=store)
    shop.open = False
    client = openai.OpenAI(base_url=f"{serve(shop.crew).url}/v1", api_key="none", timeout=1, max_retries=5)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.chat.completions.create, **CHAT)
        eventually(lambda: shop.cancelled)
        shop.open = True
        assert (reply.result().choices[0].message.content, shop.refunded) == ("Refunded.", [1])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/agent", {"query": "refund"}),
        ("/invoke", {"input": {"message": "refund", "session_id": "s"}}),
        ("/runs?wait=1", {"inputs": "refund"}),
        ("/runs", {"inputs": "refund", "session_id": "s", "run_id": "named"}),
        ("/v1/chat/completions", CHAT),
    ],
)
def test_requests_with_one_key_are_one_run(serve, store, path, body):
    shop = Refunds(store=store)
    http = serve(shop.crew)
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: http.post(path, json=body, headers=KEY), range(4)))
    replies.append(http.post(path, json=body, headers=KEY))
    assert all(reply.is_success for reply in replies)
    assert len({reply.json().get("run_id") or reply.json()["id"] for reply in replies}) == 1
    assert eventually(lambda: shop.refunded) == [1]


def test_a_run_with_a_key_outlasts_its_client_and_the_key_is_for_that_request_alone(serve, store):
    shop = Refunds(store=store)
    shop.open = False
    http = serve(shop.crew)
    with hanging_up(http, "/agent", REFUND, KEY):
        eventually(lambda: shop.held)
    other = http.post("/agent", json=REFUND | {"query": "other"}, headers=KEY)
    assert other.status_code == 422 and "Idempotency-Key" in other.text
    shop.open = True
    assert http.post("/agent", json=REFUND, headers=KEY).json()["response"] == "Refunded."
    assert (shop.refunded, shop.cancelled) == ([1], [])


def test_an_answer_that_is_sent_again_with_its_key_does_not_answer_the_next_question(serve, store):
    crew, booked = booking(store=store)
    http = serve(crew)
    say(http, "book")
    yes = {"session_id": "s", "query": "yes"}
    replies = [http.post("/agent", json=yes, headers=KEY).json()["response"] for _ in range(2)]
    assert (replies, booked) == (['Allow book with {"city": "yes"}? (yes/no)'] * 2, [])


def test_a_run_id_from_another_session_is_refused_and_replaces_no_turn(serve, store):
    http = serve(Refunds(store=store).crew)
    http.post("/runs?wait=1", json={"inputs": "mine", "session_id": "s", "run_id": "one"})
    reply = http.post("/runs?wait=1", json={"inputs": "theirs", "session_id": "t", "run_id": "one"})
    assert reply.status_code == 409 and "another session" in reply.text
    assert say(http, "next") == "mine|mine|next"
