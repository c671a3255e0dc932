"""The official SDK's client talks to a served crew."""

import asyncio
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_data_parts, get_message_text, new_data_part
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import Part, TaskState
from a2a.utils import errors
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st

from microcrew import Agent, Attachment, Crew, Input, ModelError, step
from microcrew._a2a import as_parts, values_of
from microcrew.serve import create_app, service
from microcrew.testing import ScriptedLLM, call
from tests.documents import picture
from tests.serve.half_spoken import HalfSpoken
from tests.serve.serving import Gate, Refunds, booking, crew_of, eventually, recall, say, served
from tests.serve.test_replicas import leave_dead

CARD = "/.well-known/agent-card.json"


class Peer:
    """The SDK's client, for tests that are not async."""

    def __init__(self, http, headers=None, version="1.0", **config):
        self.url, self.headers, self.version, self.config = getattr(http, "url", http), headers, version, config

    def use(self, work):
        async def main():
            async with httpx.AsyncClient(headers=self.headers, trust_env=False, verify=False, timeout=30) as http:
                card = await A2ACardResolver(http, self.url).get_agent_card()
                interfaces = [one for one in card.supported_interfaces if one.protocol_version == self.version]
                card = types.AgentCard(capabilities=card.capabilities, supported_interfaces=interfaces)
                return await work(await create_client(card, ClientConfig(httpx_client=http, **self.config)))

        return asyncio.run(main())

    def stream(self, *said, on_event=lambda event: None, **fields):
        parts = [Part(text=part) if isinstance(part, str) else part for part in said]
        message = types.Message(role=types.Role.ROLE_USER, parts=parts, **{"message_id": uuid.uuid4().hex, **fields})
        return self.use(lambda client: heard(client.send_message(types.SendMessageRequest(message=message)), on_event))

    def send(self, *said, **fields):
        """The task, as a client pieces it together from what it is sent."""
        return pieced_together(self.stream(*said, **fields))

    def subscribe(self, task_id, on_event=lambda event: None):
        request = types.SubscribeToTaskRequest(id=task_id)
        return pieced_together(self.use(lambda client: heard(client.subscribe(request), on_event)))

    def get(self, task_id):
        return self.use(lambda client: client.get_task(types.GetTaskRequest(id=task_id)))

    def cancel(self, task_id):
        return self.use(lambda client: client.cancel_task(types.CancelTaskRequest(id=task_id)))


async def heard(events, on_event):
    return [on_event(event) or event async for event in events]


def pieced_together(events):
    task = events[0].task
    for event in events[1:]:
        if event.HasField("artifact_update"):
            append_artifact_to_task(task, event.artifact_update)
        else:
            task.status.CopyFrom(event.status_update.status)
    return task


def outcome(task):
    state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    said = get_artifact_text(task.artifacts[0], "") if task.artifacts else get_message_text(task.status.message)
    return state, said


def test_the_card_names_the_crew_and_its_own_address_and_keeps_the_prompts_to_itself():
    site = FastAPI()
    for name in ("first", "second"):
        with Crew(name, llm=ScriptedLLM([name])) as crew:
            Agent("Helper", "The discount code is X1.", "{message}")
        site.mount(f"/{name}", create_app(crew))
    with served(site) as http:
        card = http.get(f"/second{CARD}")
        assert outcome(Peer(f"{http.url}/second").send("Who?")) == ("completed", "second")
    assert (card.json()["name"], card.json()["description"]) == ("second", "The crew second: Helper.")
    assert "X1" not in card.text


@pytest.mark.parametrize("options", [{}, {"streaming": False}, {"version": "0.3"}], ids=str)
def test_a_question_and_an_approval_come_back_and_are_answered(serve, store, options):
    crew, booked = booking(store=store)
    peer = Peer(serve(crew), **options)
    task = peer.send("book")
    assert outcome(task) == outcome(peer.get(task.id)) == ("input_required", "Which city?")
    approval = peer.send("Oslo", task_id=task.id, context_id=task.context_id)
    assert outcome(approval) == ("input_required", 'Allow book with {"city": "Oslo"}? (yes/no)')
    assert outcome(peer.send("yes", task_id=task.id)) == outcome(peer.get(task.id)) == ("completed", "Booked Oslo")
    assert booked == ["Oslo"]


def test_a_context_is_a_conversation_that_the_other_routes_share(serve, store):
    http = serve(crew_of(recall, store=store))
    peer = Peer(http)
    context = peer.send("one").context_id
    assert outcome(peer.send("two", context_id=context))[1] == "one|one|two"
    assert outcome(peer.send("apart"))[1] == "apart"
    assert say(http, "three", session=context).startswith("one|one|two|")


def test_the_answer_streams_while_the_model_speaks(serve):
    with HalfSpoken("First", " second") as model:
        with Crew(llm=model.llm) as crew:
            step(lambda: "notes", name="read") >> Agent("Writer", "", "{message}")
        events = Peer(serve(crew)).stream(
            "Go", on_event=lambda e: model.go_on.set() if e.artifact_update.task_id else None
        )
    chunks = [event.artifact_update for event in events if event.HasField("artifact_update")]
    assert [(get_artifact_text(chunk.artifact), chunk.last_chunk) for chunk in chunks] == [
        ("First", False),
        (" second", False),
        ("", True),
    ]
    assert [event.status_update.metadata["node"] for event in events[1:3]] == ["read", "Writer"]
    assert outcome(pieced_together(events)) == ("completed", "First second")


def test_a_running_task_is_cancelled_and_its_stream_says_so(serve, store):
    gate, seen = Gate(store=store), []
    peer = Peer(serve(gate.crew))
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(peer.send, "go", on_event=seen.append)
        eventually(lambda: gate.entered and seen)
        task_id = seen[0].task.id
        assert outcome(peer.cancel(task_id))[0] == outcome(streamed.result())[0] == "canceled"
    assert gate.cancelled == ["go"]
    with pytest.raises(errors.TaskNotCancelableError):
        peer.cancel(task_id)


def test_a_cancelled_question_takes_no_answer(serve, store):
    shop = Refunds(approve=True, store=store)
    peer = Peer(serve(shop.crew))
    task = peer.send("refund")
    assert outcome(peer.cancel(task.id))[0] == "canceled"
    with pytest.raises(errors.UnsupportedOperationError, match="waited for no answer"):
        peer.send("yes", task_id=task.id)
    assert shop.refunded == []


def test_a_yes_that_was_sent_before_the_approval_was_asked_for_approves_nothing(serve, monkeypatch):
    shop, waiting = Refunds(approve=True), []

    async def reply(request):
        while len(waiting) < 2:
            await asyncio.sleep(0.01)
        return call("refund")

    start = service.Service.start
    monkeypatch.setattr(service.Service, "start", lambda *arguments: waiting.append(1) or start(*arguments))
    shop.crew.llm = ScriptedLLM(reply)
    peer = Peer(serve(shop.crew), streaming=False, polling=True)
    task = peer.send("refund")
    with pytest.raises(errors.UnsupportedOperationError):
        peer.send("yes", task_id=task.id)
    assert (outcome(peer.get(task.id))[0], shop.refunded) == ("input_required", [])


def test_a_message_and_an_answer_that_are_sent_twice_are_done_once(serve, store):
    shop = Refunds(approve=True, store=store)
    peer = Peer(serve(shop.crew))
    first, again = (peer.send("refund", message_id="1") for _ in range(2))
    assert (again.id, again.context_id, outcome(again)) == (first.id, first.context_id, outcome(first))
    for _ in range(2):
        assert outcome(peer.send("yes", task_id=first.id, message_id="2")) == ("completed", "Refunded.")
    assert outcome(peer.send("refund", message_id="1")) == ("completed", "Refunded.")
    assert outcome(peer.send("something else", message_id="1")) == ("completed", "something else")
    assert shop.refunded == [1]


@pytest.mark.parametrize("identify", [None, lambda _: "ada"], ids=["anyone", "a user"])
def test_a_failed_task_that_is_asked_for_again_goes_on_without_a_second_refund(serve, store, identify):
    shop = Refunds(store=store)
    shop.failures = 1
    peer = Peer(serve(shop.crew, identify=identify))
    for _ in range(2):
        assert outcome(peer.send("refund", context_id="c", message_id="1"))[0] == "failed"
    assert outcome(peer.send("refund", context_id="c", message_id="2")) == ("completed", "Refunded.")
    assert shop.refunded == [1]


@pytest.mark.usefixtures("brisk")
def test_replicas_share_a_task_and_do_a_message_that_both_get_once(serve, place):
    shop, seen = Refunds(approve=True, store=place), []
    one, two = Peer(serve(shop.crew)), Peer(serve(shop.crew))
    task = one.send("refund")
    shop.open = False
    with ThreadPoolExecutor() as pool:
        followers = [
            pool.submit(peer.send, "yes", task_id=task.id, message_id="same", on_event=seen.append)
            for peer in (one, two)
        ]
        eventually(lambda: shop.held)
        followers += [pool.submit(peer.subscribe, task.id, seen.append) for peer in (one, two)]
        eventually(lambda: sum(event.HasField("task") for event in seen) == 4)
        shop.open = True
        assert {outcome(follower.result()) for follower in followers} == {("completed", "Refunded.")}
    assert shop.refunded == [1]


@pytest.mark.usefixtures("brisk")
def test_a_task_is_cancelled_from_another_replica(serve, place):
    gate = Gate(store=place)
    task = Peer(serve(gate.crew), streaming=False, polling=True).send("go")
    eventually(lambda: gate.entered)
    assert outcome(task)[0] == "working"
    assert (outcome(Peer(serve(gate.crew)).cancel(task.id))[0], gate.cancelled) == ("canceled", ["go"])


@pytest.mark.usefixtures("brisk")
def test_a_dead_replicas_task_is_at_work_until_another_has_finished_it(serve, tmp_path):
    peer, seen = Peer(serve(crew_of(recall, store=tmp_path / "runs.db"))), []
    peer.send("warm up")
    leave_dead(tmp_path / "runs.db", "run", session="s")
    eventually(lambda: seen.append(outcome(peer.get("run"))) or seen[-1][0] != "working")
    assert seen[-1] == ("completed", "orphan")


def test_the_token_covers_the_card_and_the_calls(serve):
    http = serve(crew_of(recall), token="secret")
    right = {"Authorization": "Bearer secret"}
    assert [http.get(CARD).status_code, http.post("/a2a", json={}).status_code] == [401, 401]
    assert http.get(CARD, headers=right).json()["securityRequirements"] == [{"schemes": {"bearer": {}}}]
    assert outcome(Peer(http, right).send("hello")) == ("completed", "hello")


def test_another_user_finds_no_such_task_and_has_a_context_of_their_own(serve, store):
    crew, _ = booking(store=store)
    http = serve(crew, identify=lambda request: request.headers.get("user"))
    ada, bob = Peer(http, {"user": "ada"}), Peer(http, {"user": "bob"})
    ada.send("private", context_id="c")
    task = ada.send("book", context_id="c", message_id="1")
    assert task.context_id == "c"
    for attempt in (bob.get, bob.cancel, bob.subscribe, lambda task_id: bob.send("Rome", task_id=task_id)):
        with pytest.raises(errors.TaskNotFoundError):
            attempt(task.id)
    assert outcome(bob.send("hello", context_id="c"))[1] == "hello"
    assert bob.send("book", context_id="c", message_id="1").id != task.id


def test_an_objects_fields_are_inputs_but_the_user_and_a_typed_output_is_data(serve):
    def look_up(*, order, user: Input[str]):
        return {"order": repr(order), "user": user}

    with Crew() as crew:
        step(look_up)
    task = Peer(serve(crew, identify=lambda _: "ada")).send(new_data_part({"order": 1042, "user": "bob"}))
    assert get_data_parts(task.artifacts[0].parts) == [{"order": "1042", "user": "ada"}]


def test_a_picture_goes_in_and_comes_out_and_an_address_stays_text(serve):
    with Crew() as crew:
        step(lambda *, message: message, name="echo")
    http, data = serve(crew), picture(2 * 2**20)
    address = f"{http.url}/health"
    task = Peer(http).send("Look:", Part(url=address), Part(raw=data, filename="a.png"))
    text, file = task.artifacts[0].parts
    assert (text.text, file.filename, file.media_type) == (f"Look:\n<{address}>", "a.png", "image/png")
    assert file.raw == data


def test_a_failed_run_is_a_failed_task_that_says_why(serve):
    state, said = outcome(Peer(serve(crew_of([ModelError("no credit")]))).send("go"))
    assert state == "failed"
    assert "no credit" in said


@pytest.mark.parametrize("streaming", [True, False])
def test_what_cannot_be_done_is_refused_in_the_protocols_words(serve, streaming, monkeypatch):
    crew, _ = booking()
    peer = Peer(serve(crew), streaming=streaming)
    paused = peer.send("book")
    for said, fields, error, words in [
        ("", {}, errors.InvalidParamsError, "empty"),
        (new_data_part({"topic": "sea"}), {}, errors.InvalidParamsError, "message"),
        (Part(raw=b"PK"), {}, errors.ContentTypeNotSupportedError, "no PNG"),
        ("hi", {"context_id": "c" * 201}, errors.InvalidParamsError, "200"),
        ("hi", {"task_id": "nothing"}, errors.TaskNotFoundError, "nothing"),
        ("hi", {"task_id": paused.id, "context_id": "other"}, errors.InvalidParamsError, "another context"),
        (Part(raw=picture()), {"task_id": paused.id}, errors.InvalidParamsError, "text"),
    ]:
        with pytest.raises(error, match=words):
            peer.send(said, **fields)
    with pytest.raises(errors.UnsupportedOperationError, match="not listed"):
        peer.use(lambda client: client.list_tasks(types.ListTasksRequest()))
    monkeypatch.setattr(service, "MAX_RUNS", 0)
    with pytest.raises(A2AClientError, match="429"):
        peer.send("hi")


def test_without_the_extra_the_card_says_how_to_get_it(serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "a2a.server.routes", None)
    reply = serve(crew_of(recall)).get(CARD)
    assert reply.status_code == 404
    assert "microcrew[a2a]" in reply.json()["error"]["message"]


@pytest.mark.slow
def test_a_service_that_nobody_calls_by_a2a_does_not_load_the_sdk():
    code = """
import sys, microcrew, microcrew.serve
with microcrew.Crew() as crew:
    microcrew.Remote("Far", "http://127.0.0.1:1")
microcrew.serve.create_app(crew)
assert "a2a" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


SCALARS = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e9, 1e9) | st.text()
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(JSON | st.just(Attachment(picture())))
def test_a_value_comes_through_as_it_was(value):
    assert values_of([Part.FromString(part.SerializeToString()) for part in as_parts(value)], "") == [value]
