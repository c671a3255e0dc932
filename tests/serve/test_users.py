import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from microcrew import Input, Store, tool
from microcrew.testing import call
from microcrew.toolkits import Files, Tasks
from tests.serve.serving import booking, client, crew_of, events_of, process, recall, say

ADA, BOB = {"X-User": "ada"}, {"X-User": "bob"}


def by_header(request):
    return request.headers.get("x-user")


async def by_header_async(request):
    return by_header(request)


def orders(user: Input[str]) -> str:
    """The caller's orders."""
    return f"orders of {user}"


def ask_for_bobs(request):
    last = request.messages[-1]
    return last.content if last.role == "tool" else call("orders", user="bob")


@pytest.mark.parametrize("identify", [by_header, by_header_async])
def test_every_route_but_health_refuses_a_stranger(serve, identify):
    crew = crew_of(recall)
    http = serve(crew, identify=identify)
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert [path for method, path in routes if http.request(method, path, json={}).status_code != 401] == ["/health"]
    assert http.post("/agent", json={"query": "hi"}, headers=ADA).json()["response"] == "hi"


def test_one_session_id_is_two_sessions_for_two_users(serve, store):
    http = serve(crew_of(recall, store=store), identify=by_header)
    with client(http.url, headers=ADA) as ada, client(http.url, headers=BOB) as bob:
        assert [say(ada, "a"), say(bob, "b"), say(ada, "c")] == ["a", "b", "a|a|c"]
        assert say(bob, "d", session='["ada", "s"]') == "d"
        reply = ada.post("/agent", json={"session_id": "s", "query": "e"}).json()
        assert reply["session_id"] == events_of(ada, reply["run_id"])[0]["session"] == "s"


def test_another_users_run_is_not_found_by_any_route(serve, store):
    crew, booked = booking(store=store)
    http = serve(crew, identify=by_header)
    key = {"Idempotency-Key": "same"}
    run = http.post("/runs?wait=1", json={"inputs": "book"}, headers=ADA | key).json()
    path, question = f"/runs/{run['run_id']}", run["questions"][0]["id"]
    replies = [
        http.get(path, headers=BOB),
        http.get(f"{path}/events", headers=BOB),
        http.post(f"{path}/cancel", headers=BOB),
        http.post(f"{path}/answers", json={"answers": {question: "Rome"}}, headers=BOB),
        http.post("/runs", json={"run_id": run["run_id"]}, headers=BOB),
        http.post("/runs", json={"run_id": run["run_id"], "inputs": {"message": "x", "user": "ada"}}, headers=BOB),
    ]
    assert [reply.status_code for reply in replies] == [404] * 6
    assert http.post("/runs?wait=1", json={"inputs": "book"}, headers=BOB | key).json()["run_id"] != run["run_id"]
    asked = {"role": "assistant", "content": f"?\n\n[//]: # (run {run['run_id']} question {question})"}
    http.post("/v1/chat/completions", json={"messages": [asked, {"role": "user", "content": "Rome"}]}, headers=BOB)
    assert (http.get(path, headers=ADA).json(), booked) == (run, [])


def test_of_two_users_who_choose_one_run_id_at_once_only_one_gets_it(serve, tmp_path):
    def store_that_answers_after(seconds):
        class SlowStore(Store):
            def state(self, run_id):
                found = super().state(run_id)
                time.sleep(seconds)
                return found

        return SlowStore(tmp_path / "runs.db")

    def start(replica, user):
        return replica.post("/runs?wait=1", json={"inputs": user, "run_id": "one"}, headers={"X-User": user})

    users = ["ada", "bob"]
    # The quick replica's whole run fits between the slow one's last look at the id and its start.
    stores = [store_that_answers_after(0.5), store_that_answers_after(0.3)]
    replicas = [serve(crew_of(recall, store=store), identify=by_header) for store in stores]
    with ThreadPoolExecutor(2) as threads:
        statuses = [reply.status_code for reply in threads.map(start, replicas, users)]
    assert sorted(statuses) == [200, 404]
    owner = users[statuses.index(200)]
    assert replicas[0].get("/runs/one", headers={"X-User": owner}).json()["output"] == owner


def test_a_tool_gets_the_callers_id_whatever_the_model_or_the_request_says(serve, store):
    http = serve(crew_of(ask_for_bobs, orders, store=store), identify=by_header)
    http.headers.update(ADA)
    forged = {"inputs": {"message": "hi", "user": "bob"}, "run_id": "one"}
    for body in (forged, forged, {"run_id": "one"}):
        assert http.post("/runs?wait=1", json=body).json()["output"] == "orders of ada"
    assert say(http, "hi") == "orders of ada"
    chat = {"messages": [{"role": "user", "content": "hi"}], "user": "bob"}
    assert "orders of ada" in http.post("/v1/chat/completions", json=chat).text


@pytest.mark.parametrize(
    ("identify", "status"),
    [(lambda _: 0, 200), (lambda _: "", 401), (lambda _: False, 401), (lambda _: True, 500), (lambda _: {}["s3"], 500)],
)
def test_only_an_id_lets_a_caller_in(serve, identify, status):
    reply = serve(crew_of(recall), identify=identify).post("/agent", json={"query": "hi"})
    assert reply.status_code == status and "s3" not in reply.text


def test_a_token_is_needed_as_well_if_there_is_one(serve):
    http = serve(crew_of(recall), identify=by_header, token="secret")
    token = {"Authorization": "Bearer secret"}
    assert [http.get("/v1/models", headers=sent).status_code for sent in (ADA, token, ADA | token)] == [401, 401, 200]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["users:who", "users.py:who"])
def test_the_command_takes_the_function_by_its_name(tmp_path, name):
    (tmp_path / "users.py").write_text("def who(request):\n    return request.headers.get('x-user')\n")
    (tmp_path / "app.py").write_text(
        "from microcrew import Crew, step\nwith Crew() as crew:\n    step(lambda *, user: user, name='me')\n"
    )
    with process("-m", "microcrew", "serve", "app.py", "--port", "0", "--identify", name, cwd=tmp_path) as (_, http):
        assert http.post("/agent", json={"query": "hi"}).status_code == 401
        assert http.post("/agent", json={"query": "hi"}, headers=ADA).json()["response"] == "ada"


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("kit", "write", "read"),
    [
        (Tasks, call("add_task", title="oncologist"), call("list_tasks")),
        (Files, call("write_file", path="oncologist", text="x"), call("list_files")),
    ],
)
def test_a_toolkit_keeps_users_apart_unless_it_is_shared(serve, tmp_path, kit, write, read, shared):
    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else write if last.content == "write" else read

    http = serve(crew_of(reply, kit(tmp_path / "data", shared=shared)), identify=by_header)
    with client(http.url, headers=ADA) as ada, client(http.url, headers={"X-User": "../Ada"}) as other:
        say(ada, "write")
        assert ["oncologist" in say(user, "read") for user in (ada, other)] == [True, shared]


def test_what_a_tool_trusts_comes_from_deps_and_from_no_request_or_edit(serve, store):
    @tool(approve=True)
    def pay(euros: int, user: Input[str], role: Input[str], note: Input[str] = "") -> str:
        return f"{euros} for {user} as {role} {note}"

    async def deps(request):
        return {"role": f"guest of {request.headers['x-user']}"}

    def reply(request):
        return request.messages[-1].content if request.messages[-1].role == "tool" else call("pay", euros=5)

    http = serve(crew_of(reply, pay, store=store), identify=by_header, deps=deps, inputs=["note"])
    http.headers.update(BOB)
    refused = http.post("/runs", json={"inputs": {"message": "x", "role": "admin"}})
    assert refused.status_code == 422 and "'role'" in refused.text
    run = http.post("/runs?wait=1", json={"inputs": {"message": "x", "note": "hi"}}).json()
    question = run["questions"][0]["id"]

    def edit(**arguments):
        answers = {question: {"question": question, "arguments": arguments}}
        return http.post(f"/runs/{run['run_id']}/answers?wait=1", json={"answers": answers})

    assert edit(user="ada").status_code == 422
    assert edit(euros=2).json()["output"].endswith("2 for bob as guest of bob hi")
