"""A model's settings and its secrets, on a real Temporal server."""

import asyncio

import pytest
from temporalio.client import Client

from microcrew import Agent, Crew, RunError
from tests.model_server import Say, error


async def history(engine, run_id):
    client = await Client.connect(engine.removeprefix("temporal://"))
    events = (await client.get_workflow_handle(run_id).fetch_history()).events
    return b"".join(event.SerializeToString() for event in events)


def test_the_settings_reach_the_service_and_no_secret_reaches_the_history(on_temporal, model_server, run_id):
    secret = {"api_key": lambda: "very-secret-token", "headers": {"X-Gateway": "very-secret-header"}}
    llm = model_server.llm(reasoning="high", extra={"seed": 7}, price=(3, 15), **secret)
    model_server.reply = [Say("Fine.", usage=(1000, 100)), error(401, "Got very-secret-token and very-secret-header")]
    with Crew(llm=llm, verbose=False) as crew:
        Agent("First", "You help.", "Do it.") >> Agent("Second", "You help.", "Do it too.")
    engine = on_temporal(crew)
    with pytest.raises(RunError, match=r"Got \*\*\* and \*\*\*") as raised:
        crew.run(engine=engine, run_id=run_id)

    request = model_server.requests[0]
    assert (request["reasoning_effort"], request["seed"]) == ("high", 7)
    assert request.headers["Authorization"] == "Bearer very-secret-token"
    assert request.headers["X-Gateway"] == "very-secret-header"
    assert raised.value.result.usage.cost == 0.0045
    stored = asyncio.run(history(engine, run_id))
    assert b"Fine." in stored and b"very-secret" not in stored
