"""Maps that tolerate failures, people as nodes, hidden inputs and costs, over HTTP."""

import pytest
from pydantic import BaseModel

from microcrew import LLM, Agent, Budget, Crew, Human, Input, Loop, Map, step
from microcrew.testing import ScriptedLLM, call
from tests.model_server import ModelServer
from tests.serve.serving import booking, crew_of, events_of, say


class Verdict(BaseModel):
    good: bool
    stars: int


def start(http, inputs):
    return http.post("/runs?wait=1", json={"inputs": inputs}).json()


def answer(http, run, given):
    answers = {run["questions"][0]["id"]: given}
    return http.post(f"/runs/{run['run_id']}/answers?wait=1", json={"answers": answers})


@pytest.mark.parametrize(("tolerate", "status", "output"), [(1, "done", [1, None, 3]), (0, "failed", None)])
def test_a_runs_state_lists_the_items_that_failed(serve, store, tolerate, status, output):
    with Crew(store=store) as crew, Map(over="rows", name="each", tolerate=tolerate):
        step(lambda row: int(row["n"]), name="read")
    http = serve(crew)
    run = start(http, {"rows": [{"n": "1"}, {"n": "two"}, {"n": "3"}]})
    (failure,) = run["failures"]
    assert (run["status"], run["output"]) == (status, output)
    assert "'two'" in failure["error"]
    assert failure | {"error": ""} == {"node": "each", "index": 1, "item": {"n": "two"}, "error": ""}
    assert http.get(f"/runs/{run['run_id']}").json() == run


def test_a_person_sends_a_draft_back_in_a_conversation(serve, store):
    llm = ScriptedLLM(["First draft.", "Second draft."])
    with Crew(llm=llm, store=store) as crew, Loop(until=lambda said: said == "ok"):
        Agent("Writer", "", "{message}") >> Human("Editor", "Is it good?")
    http = serve(crew)
    assert say(http, "Write.").endswith("First draft.\n\nIs it good?")
    assert "Second draft." in say(http, "Shorter.")
    assert "Shorter." in llm.requests[-1].prompt
    assert say(http, "ok") == "ok"


@pytest.mark.parametrize(
    ("kind", "wrong", "right"), [(int, "many", 3), (bool, 7, False), (Verdict, {"good": 5}, {"good": True, "stars": 4})]
)
def test_a_person_answers_with_data_and_is_asked_again_if_it_does_not_fit(serve, store, kind, wrong, right):
    with Crew(store=store) as crew:
        Human("Judge", "Well?", output=kind)
    http = serve(crew)
    again = answer(http, start(http, "Judge."), wrong).json()
    assert "invalid" in again["questions"][0]["text"]
    assert answer(http, again, right).json()["output"] == right


def test_null_is_no_answer_and_a_number_is_no_approval(serve):
    crew, booked = booking()
    http = serve(crew)
    run = start(http, "book")
    assert answer(http, run, None).status_code == 422
    run = answer(http, run, "Oslo").json()
    assert answer(http, run, 1).status_code == 422
    assert (answer(http, run, True).json()["status"], booked) == ("done", ["Oslo"])


def test_a_hidden_input_comes_from_the_request_and_a_missing_one_is_named(serve):
    def orders(shop: Input[str]) -> str:
        return f"orders of {shop}"

    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("orders", shop="another")

    http = serve(crew_of(reply, orders))
    assert start(http, {"message": "hi", "shop": "north"})["output"] == "orders of north"
    refused = http.post("/agent", json={"query": "hi"})
    assert refused.status_code == 422 and "shop" in refused.text


def test_every_answer_says_what_was_spent_and_a_continued_run_what_it_saved(serve, store):
    def cost_of(usage):
        return pytest.approx((usage["input_tokens"] * 2 + usage["output_tokens"] * 10) / 1e6)

    with ModelServer(lambda request: "Hello.") as model:
        with Crew(llm=LLM("m", base_url=model.url, price=(2, 10)), store=store, budget=Budget(dollars=1)) as crew:
            Agent("Writer", "", "{message}") >> Human("Editor", "Is it good?")
        http = serve(crew)
        run = start(http, "Write.")
        reply = http.post("/agent", json={"query": "Write."}).json()
        chat = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Write."}]}).json()
    spent = run["usage"]
    assert 0 < spent["cost"] == cost_of(spent)
    assert reply["usage"]["cost"] == chat["usage"]["cost"] == spent["cost"]
    events = [event.get("reply", event) for event in events_of(http, run["run_id"]) if event["node"] != "Editor"]
    assert [event["usage"] for event in events if "usage" in event] == [spent] * 3  # the call, the agent, the run
    continued = answer(http, run, "yes").json()
    assert (continued["usage"]["cost"], continued["saved"]) == (0, spent)
