"""The limiter's behaviour. How close it comes to the least possible time is measured in benchmarks/pacing.py."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from benchmarks.pacing import Bucket
from microcrew import Agent, Crew
from microcrew._models import retry
from microcrew._models.pacing import seconds
from tests.model_server import Say, error


def fan(llm, workers, events=None, **settings):
    with Crew(llm=llm, verbose=False, on_event=None if events is None else events.append, **settings) as crew:
        Agent("First", "You help.", "Begin.") >> [Agent(f"W{n}", "You help.", f"Part {n}.") for n in range(workers)]
    return crew


@pytest.mark.parametrize("name", ["test-model", "groq:test-model"])
def test_a_crew_waits_for_tokens_before_it_sends(model_server, name):
    model_server.reply = bucket = Bucket(limit=100_000, rate=5000, level=200, latency=0)
    events = []
    assert fan(model_server.llm(name), 20, events).run().status == "done"
    assert bucket.refusals <= 1
    assert {event.node for event in events if event.kind == "waiting"} >= {"W19"}


def test_waiting_requests_go_in_the_order_they_came(model_server):
    empty = {
        "x-ratelimit-limit-requests": "1",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "9ms",
    }
    model_server.reply = Say("ok", headers=empty)
    events = []
    fan(model_server.llm(), 12, events).run()
    started = [event.messages[-1].content for event in events if event.kind == "model_started"]
    assert [request["messages"][-1]["content"] for request in model_server.requests] == started


def test_one_limiter_serves_every_thread_and_event_loop(model_server):
    model_server.reply = bucket = Bucket(limit=100_000, rate=5000, level=200, latency=0)
    fan(model_server.llm(), 1).run()
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: asyncio.run(fan(model_server.llm(), 5).arun()), range(4)))
    assert [result.status for result in results] == ["done"] * 4 and bucket.refusals <= 1


def test_a_limit_that_no_header_names_is_felt_for(model_server):
    accepted = [0.0]

    def one_in_20_ms(_):
        if time.monotonic() - accepted[-1] < 0.02:
            return error(429, "Rate limit reached on requests per minute (RPM). Please try again in 20ms.")
        return accepted.append(time.monotonic())

    model_server.reply = one_in_20_ms
    assert fan(model_server.llm(), 20).run().status == "done"
    assert len(model_server.requests) < 60  # each agent retrying by itself would send about 200


def test_a_refusal_holds_back_that_models_other_runs_and_the_wait_can_be_cancelled(model_server):
    def first_events(llm):
        """Leaves the stream, and so cancels the run, at its first wait."""
        return next(event for event in fan(llm, 1).stream() if event.kind in ("waiting", "run_finished"))

    model_server.reply = [error(429, "Slow down.", {"retry-after": "100"})]
    assert [90 < first_events(model_server.llm()).seconds <= 100 for _ in range(2)] == [True, True]
    assert len(model_server.requests) == 1
    assert first_events(model_server.llm("another")).status == "done"
    assert first_events(model_server.llm(api_key="another")).status == "done"


def test_a_cancelled_request_gives_up_its_place(model_server):
    model_server.reply = [error(429, "Slow down.", {"retry-after": "0.3"})]
    next(event for event in fan(model_server.llm(), 1).stream() if event.kind == "waiting")
    assert fan(model_server.llm(), 1).run().status == "done"


@pytest.mark.parametrize(
    "names",
    [
        "x-ratelimit-{}-tokens",
        "x-ratelimit-{}-tokens-minute",
        "x-ratelimit-{}-requests",
        "anthropic-ratelimit-tokens-{}",
    ],
)
def test_each_services_headers_are_understood(model_server, names):
    reset = (datetime.now(UTC) + timedelta(seconds=60)).isoformat() if "anthropic" in names else "59.5"
    parts = {"limit": "2", "remaining": "0", "reset": reset}
    model_server.reply = Say("ok", headers={names.format(part): value for part, value in parts.items()})
    event = next(event for event in fan(model_server.llm(), 1).stream() if event.kind == "waiting")
    assert event.seconds > 20 and len(model_server.requests) == 1


@pytest.mark.parametrize("parts", [("1000", "0", "23h59m"), ("1000", "900", "6s"), ("-", "many", ""), ("0", "0", "0s")])
def test_nobody_waits_for_a_daily_limit_a_full_bucket_or_nonsense(model_server, parts):
    names = [f"x-ratelimit-{part}-requests" for part in ("limit", "remaining", "reset")]
    model_server.reply, events = Say("ok", headers=dict(zip(names, parts, strict=True))), []
    assert fan(model_server.llm(), 5, events).run().status == "done"
    assert not [event for event in events if event.kind == "waiting"]


def test_a_service_that_always_refuses_is_given_up_on(at, monkeypatch):
    monkeypatch.setitem(retry.RETRIES, "limited", 3)
    assert "Slow down (4 tries)" in at().run(lambda _: error(429, "Slow down.", {"retry-after": "0"})).error


def test_times_are_read_in_every_form():
    forms = {"7": 7, "2m59.56s": 179.56, "172ms": 0.172, "1h2m": 3720, "6m0s": 360, "2 minutes": 120, "soon": None}
    assert {text: seconds(text) for text in forms} == pytest.approx(forms)
    assert 80 < seconds(format_datetime(datetime.now(UTC) + timedelta(seconds=90), usegmt=True)) <= 90
