"""What only Temporal has: workers and callers that come and go, settings, and limits."""

import asyncio
import ssl
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import trustme

from microcrew import LLM, Agent, ConfigError, Crew, GraphError, Map, RunError, step
from microcrew._core.graph import make_plan
from microcrew.temporal import work
from microcrew.temporal.connection import connect
from microcrew.temporal.definition import Definition
from microcrew.testing import ScriptedLLM, call
from tests.model_server import Say, error, tool_call
from tests.temporal.cluster import free_port, histories, process, status, wait_until, worker_process

APP = """
import sys
from pydantic import BaseModel
from microcrew import LLM, Agent, Crew, Map, step, tool

class Order(BaseModel):
    number: int

@tool(approve=True)
def ship() -> str:
    return "shipped"

with Crew(llm=LLM("test-model", base_url={url!r}), verbose=False, max_concurrency=4) as crew:
    with Map(over="orders") as each:
        Agent("Clerk", "", "Handle {{item}}.", tools=ship)

    @step
    def total(notes, *, orders) -> Order:
        return Order(number=sum(order.number for order in orders))

    each >> total

if __name__ == "__main__":
    engine, run_id, count = sys.argv[1:]
    result = crew.run({{"orders": [Order(number=n) for n in range(int(count))]}}, engine=engine, run_id=run_id)
    print(result.questions[0].id if result.questions else (isinstance(result.output, Order), result.output.number))
"""


@pytest.fixture
def app(tmp_path, model_server):
    (tmp_path / "app.py").write_text(APP.format(url=model_server.url))
    return tmp_path / "app.py"


def caller(app, *arguments):
    return process(
        sys.executable, *arguments, cwd=app.parent, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    )


def one_agent(task="Greet.", llm=None, **settings):
    with Crew(llm=llm or ScriptedLLM(lambda request: "hello")) as crew:
        Agent("Greeter", "", task, **settings)
    return crew


@pytest.mark.slow
def test_a_run_survives_kill_9_of_its_worker_and_repeats_only_the_calls_in_flight(temporal, app, model_server, run_id):
    held, killed = [], []

    def reply(request):
        if len(model_server.requests) > 60 and not killed:
            held.append(request.prompt)
            return Say("too late", delay=60)
        return "ok"

    model_server.reply = reply
    with worker_process(app, temporal) as first, caller(app, app.name, temporal, run_id, "120") as run:
        wait_until(lambda: len(held) == 4)
        first.kill()
        first.wait()
        killed.append(first)
        with worker_process(app, temporal):
            assert run.stdout.read() == "(True, 7140)\n"

    counts = Counter(request.prompt for request in model_server.requests)
    assert len(counts) == 120
    assert {prompt: count for prompt, count in counts.items() if count > 1} == dict.fromkeys(held, 2)


@pytest.mark.slow
def test_a_caller_that_died_attaches_again_and_another_process_answers(temporal, app, model_server, run_id):
    go = threading.Event()

    async def reply(request):
        await asyncio.to_thread(go.wait, 60)
        return "ok" if request["messages"][-1]["role"] == "tool" else tool_call("ship")

    def go_on(options, shown):
        code = f"from app import crew; r = crew.run(run_id={run_id!r}, engine={temporal!r}{options}); print({shown})"
        with caller(app, "-c", code) as run:
            return run.stdout.read().strip()

    model_server.reply = reply
    with worker_process(app, temporal) as worker:
        with caller(app, app.name, temporal, run_id, "1"):
            wait_until(lambda: model_server.requests)
        go.set()
        question = go_on("", "r.questions[0].id")
        worker.terminate()
        assert worker.wait() == 0
    assert status(temporal, run_id) == "RUNNING"

    with worker_process(app, temporal):
        assert go_on(f", answers={{{question!r}: True}}", "r['Clerk'].tool_calls[0].result") == "shipped"
    assert len(model_server.requests) == 2


def test_the_id_of_a_finished_run_gives_the_same_result_even_from_a_new_worker(on_temporal, run_id):
    crew = one_agent("Greet {who}.")
    engine = on_temporal(crew)
    first = crew.run({"who": "Ann"}, run_id=run_id, engine=engine)
    wait_until(lambda: status(engine, run_id) == "COMPLETED")
    again = crew.run(run_id=run_id, engine=on_temporal(crew))

    assert (again.output, again.usage, again.seconds) == (first.output, first.usage, first.seconds)
    assert len(crew.llm.requests) == 1
    assert "Bob" in crew.run({"who": "Bob"}, run_id=run_id, engine=engine)["Greeter"].messages[0].content


def test_a_run_under_way_keeps_its_inputs_and_goes_on_after_being_terminated(on_temporal, run_id):
    async def terminate():
        await (await connect(engine)).get_workflow_handle(run_id).terminate(reason="by an operator")

    with Crew(llm=ScriptedLLM(["one", lambda request: asyncio.sleep(2), "two"])) as crew:
        Agent("A", "", "Go.") >> Agent("B", "", "Go.")
    engine = on_temporal(crew)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(crew.run, "x", run_id=run_id, engine=engine)
        wait_until(lambda: len(crew.llm.requests) == 2)
        with pytest.raises(ConfigError, match="is still going"):
            crew.run("y", run_id=run_id, engine=engine)
        asyncio.run(terminate())
        with pytest.raises(RunError, match="Temporal ended the run: by an operator"):
            running.result()

    result = crew.run(run_id=run_id, engine=engine)
    assert (result.output, result["A"].reused) == ("two", True)


def test_a_local_run_does_not_go_on_on_temporal(temporal):
    crew = one_agent()
    with pytest.raises(ConfigError, match="Temporal has no run"):
        crew.run(resume=crew.run(), engine=temporal)


def test_a_worker_with_another_definition_says_where_it_differs(on_temporal):
    engine = on_temporal(one_agent("Greet."))
    with pytest.raises(ConfigError, match=r"The worker \d+@.* different definition .* differ in 'Greeter'"):
        one_agent("Wave.").run(engine=engine)


def test_a_caller_that_names_no_model_leaves_it_to_the_workers(on_temporal):
    engine, crew = on_temporal(one_agent()), one_agent(llm="another")
    with pytest.raises(ConfigError, match="differ in the crew's llm"):
        crew.run(engine=engine)
    crew.llm = None
    assert crew.run(engine=engine).output == "hello"


def test_the_definition_holds_code_but_no_key_or_address():
    def fingerprint(**settings):
        return Definition(make_plan(one_agent(**settings))).parts

    assert fingerprint(llm=LLM("m", base_url="http://127.0.0.1:1", api_key="a")) == fingerprint(llm=LLM("m"))
    assert fingerprint(llm="m") != fingerprint(llm="n")

    def act():
        return 1

    before = fingerprint(tools=act)

    def act():
        return 2

    assert fingerprint(tools=act) != before


def test_keys_stay_on_the_workers(on_temporal, model_server, run_id, monkeypatch):
    model_server.reply = ["fine", error(401, "Wrong key: gsk_worker_secret")]
    with Crew() as crew:
        Agent("A", "", "One.") >> Agent("B", "", "Two.")
    with monkeypatch.context() as workers:
        workers.setenv("GROQ_API_KEY", "gsk_worker_secret")
        workers.setenv("GROQ_BASE_URL", model_server.root)
        engine = on_temporal(crew)
    with pytest.raises(RunError, match="Wrong key"):
        crew.run(run_id=run_id, engine=engine)

    assert model_server.requests[0].headers["Authorization"] == "Bearer gsk_worker_secret"
    history = b"".join(event.SerializeToString() for event in histories(engine, run_id)[0])
    assert b"fine" in history
    assert b"gsk_worker_secret" not in history


def test_history_grows_with_a_conversation_and_not_with_its_square(on_temporal, run_id):
    def page(number: int) -> str:
        return f"{number} " + "word " * 2000

    crew = one_agent(llm=ScriptedLLM([*(call("page", number=n) for n in range(10)), "read"]), tools=page)
    result = crew.run(run_id=run_id, engine=(engine := on_temporal(crew)))

    conversation = sum(len(message.content) for message in result["Greeter"].messages)
    assert len(crew.llm.requests[-1].prompt) > 100_000
    assert sum(event.ByteSize() for event in histories(engine, run_id)[0]) < 1.5 * conversation


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
def test_a_large_map_runs_in_child_workflows_and_may_give_more_than_a_payload(on_temporal, run_id):
    with Crew(max_concurrency=1) as crew, Map(over="letters"):
        step(lambda letter: letter * 800_000, name="repeat")
    engine = on_temporal(crew)

    assert crew.run({"letters": list("abcd")}, run_id=run_id, engine=engine).output == [c * 800_000 for c in "abcd"]
    assert len(histories(engine, run_id)) == 3


def test_what_can_not_travel_is_a_clear_error(on_temporal):
    def dump() -> str:
        return "é" * 1_000_000

    with Crew(llm=ScriptedLLM([call("dump"), "read"])) as crew:
        step(lambda: "x" * 3_000_000, name="huge")
        step(lambda: object(), name="odd")
        Agent("Reader", "", "Read.", tools=dump)
    engine = on_temporal(crew)
    with pytest.raises(RunError) as raised:
        crew.run(engine=engine)

    result = raised.value.result
    assert "its result takes 3,000,006 bytes as JSON, and Temporal carries at most 2,000,000" in result["huge"].error
    assert "the step 'odd' returned a object, which can't travel as JSON" in result["odd"].error
    assert result["Reader"].tool_calls[0].result.endswith("more characters cut]")
    with pytest.raises(GraphError, match="input can't be sent: all of it takes 3,000,"):
        crew.run({"text": "x" * 3_000_000}, engine=engine)
    with pytest.raises(GraphError, match="input can't be sent: a lock can't travel"):
        crew.run({"lock": threading.Lock()}, engine=engine)


def test_a_history_that_nears_its_limit_ends_the_run_with_the_reason(on_temporal, monkeypatch):
    monkeypatch.setattr("microcrew.temporal.mailbox.MAX_EVENTS", 12)
    with Crew(llm=ScriptedLLM(lambda request: "ok")) as crew:
        Agent("A", "", "Go.") >> Agent("B", "", "Go.") >> Agent("C", "", "Go.")

    with pytest.raises(RunError, match="C failed: the workflow's history holds .* near Temporal's limit"):
        crew.run(engine=on_temporal(crew))


def test_address_namespace_and_tls_come_from_temporals_settings(temporal, on_temporal, tmp_path, monkeypatch, run_id):
    async def relay(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", temporal.rpartition(":")[2])
        await asyncio.gather(relay(reader, to_server), relay(from_server, writer))

    async def run_through_tls():
        with closing(await asyncio.start_server(forward, "127.0.0.1", ssl=context)) as proxy:
            monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
            monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "ca.pem"))
            monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")
            return await crew.arun(run_id=run_id, engine="temporal://")

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("temporal.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context.set_alpn_protocols(["h2"])
    (tmp_path / "temporal.toml").write_text('[profile.default]\nnamespace = "other"\n')
    on_temporal(crew := one_agent())
    with monkeypatch.context() as monkeypatch:
        assert asyncio.run(run_through_tls()).output == "hello"

    assert histories(temporal, run_id)
    (tmp_path / "temporal.toml").write_text('[profile.default]\nnamespace = "missing"\n')
    with pytest.raises(ConfigError, match="Namespace missing is not found"):
        crew.run(engine=temporal)


@pytest.mark.parametrize(
    "engine", ["localhost:7233", "temporal://me:hunter2@127.0.0.1:1", "temporal://127.0.0.1/ns", 1]
)
def test_an_engine_of_another_form_is_refused_without_being_echoed(engine):
    with pytest.raises(ConfigError, match='takes "temporal://host:port"') as raised:
        one_agent().run(engine=engine)
    assert "hunter2" not in str(raised.value)


def test_a_server_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", "hunter2")
    with pytest.raises(ConfigError, match=r"Can't connect to Temporal at 127\.0\.0\.1:") as raised:
        one_agent().run(engine=f"temporal://127.0.0.1:{free_port()}")
    assert "hunter2" not in str(raised.value)


def test_a_worker_that_could_do_nothing_does_not_start(temporal):
    with pytest.raises(ConfigError, match="slots=0"):
        work(one_agent(), temporal, slots=0)
    with pytest.raises(ConfigError, match="GROQ_API_KEY"):
        work(one_agent(llm="groq:any"), temporal)


@pytest.mark.parametrize(
    ("kind", "message"), [("microcrew", "format 4, newer than 3"), ("billing", "no run of a crew")]
)
def test_a_workflow_that_is_newer_or_not_ours_is_left_alone(temporal, run_id, kind, message):
    async def start():
        await (await connect(temporal)).start_workflow(kind, {"format": 4}, id=run_id, task_queue="nobody")

    asyncio.run(start())
    with pytest.raises(ConfigError, match=message):
        one_agent().run(run_id=run_id, engine=temporal)
    assert status(temporal, run_id) == "RUNNING"
