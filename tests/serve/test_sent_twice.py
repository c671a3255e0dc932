from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi.testclient import TestClient

from microcrew.serve import create_app
from tests.serve.serving import Refunds, booking, eventually, hanging_up, refunding, say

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
    assert say(http, "yes") == "refund||Refunded.|Refunded.|yes"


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


@pytest.mark.parametrize("again", ["yes", "OK"])
def test_a_yes_never_approves_a_later_call_unless_it_names_it(serve, store, again):
    crew, paid = refunding(5, 5000, store=store)
    http = serve(crew)
    say(http, "refund")
    second = http.post("/agent", json={"session_id": "s", "query": "yes"}).json()["questions"][0]
    assert (second["tool"], second["arguments"], second["in_doubt"]) == ("refund", {"euros": 5000}, False)
    for text in (again, again, "yes 0123456789ab"):
        assert f'5000}}? So that no earlier yes counts, allow it with "yes {second["id"]}"' in say(http, text)
    assert paid == [5]
    assert (say(http, f"yes {second['id']}"), paid) == ("Finished.", [5, 5000])


@pytest.mark.parametrize("first", ["yes", "refund"])
def test_the_message_that_led_to_an_approval_is_not_its_answer(serve, first):
    crew, paid = refunding(5)
    http = serve(crew)
    assert ["Allow refund" in say(http, first) for _ in range(2)] == [True, True] and not paid


def test_a_chats_yes_that_is_sent_again_shows_the_next_question(serve, store):
    crew, paid = refunding(5, 5000, store=store)
    http = serve(crew)
    asked = http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]
    yes = {"messages": [*CHAT["messages"], asked, {"role": "user", "content": "yes"}]}
    assert ["5000" in http.post("/v1/chat/completions", json=yes).text for _ in range(2)] == [True, True]
    assert paid == [5]


@pytest.mark.parametrize(
    ("path", "body"),
    [("/agent", {"query": "refund"}), ("/v1/chat/completions", CHAT), ("/runs?wait=1", {"inputs": "refund"})],
)
def test_of_two_equal_first_messages_only_the_one_whose_client_left_is_continued(serve, store, path, body):
    shop = Refunds(store=store)
    shop.open = False
    http = serve(shop.crew)
    with ThreadPoolExecutor() as pool:
        staying = pool.submit(http.post, path, json=body)
        eventually(lambda: shop.held)
        with hanging_up(http, path, body):
            eventually(lambda: len(shop.held) == 2)
        again = pool.submit(http.post, path, json=body)
        eventually(lambda: len(shop.held) == 3)
        shop.open = True
        assert "Refunded." in again.result().text and again.result().text != staying.result().text
    assert shop.refunded == [1, 1]


@pytest.mark.parametrize("headers", [{}, KEY])
def test_a_clients_retries_do_not_undo_a_cancel(serve, store, headers):
    events = []
    shop = Refunds(store=store, on_event=events.append)
    shop.open = False
    http = serve(shop.crew)
    client = openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", default_headers=headers)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.chat.completions.create, **CHAT)
        eventually(lambda: shop.held)
        http.post(f"/runs/{events[0].run_id}/cancel")
        shop.open = True
        assert reply.exception().status_code == 410
    if headers:
        assert http.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 410
    assert http.get(f"/runs/{events[0].run_id}").json()["status"] == "cancelled"


def test_a_key_outlasts_its_run_and_its_receipt(serve, monkeypatch):
    monkeypatch.setattr("microcrew.serve.service.MAX_KEPT", 1)
    monkeypatch.setattr("microcrew.serve.registry.MAX_NOTES", 1)
    shop = Refunds()
    http = serve(shop.crew)
    http.post("/agent", json=REFUND, headers=KEY)
    say(http, "other")
    reply = http.post("/agent", json=REFUND, headers=KEY)
    assert (reply.status_code, shop.refunded) == (410, [1]) and "done before" in reply.text
