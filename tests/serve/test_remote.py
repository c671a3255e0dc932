import ssl

import pytest
import trustme

from microcrew import Agent, ConfigError, Crew, Map, ModelError, Remote, RunError, When, step
from microcrew.serve import service
from microcrew.testing import ScriptedLLM, call
from tests.model_server import ModelServer, Raw
from tests.serve.serving import Gate, Refunds, booking, crew_of, eventually, listening, recall, refunding, say
from tests.temporal.cluster import dev_server, worker_thread


def calling(url, token=None, **settings):
    with Crew("caller", verbose=False, **settings) as crew:
        Remote("Far", url, token=token)
    return crew


def test_as_a_node_it_takes_inputs_and_upstream_outputs_and_gives_typed_data(serve):
    with Crew(llm=ScriptedLLM(lambda request: [request.prompt.split("\n")[0]])) as far:
        Agent("Lister", "", "{topic}: {message}", output=list[str])
    with Crew(verbose=False) as crew:
        step(lambda: "draft", name="write") >> Remote("Far", serve(far).url + "/")
    assert crew.run({"topic": "sea"}).output == ["sea: draft"]


def test_it_gets_the_users_message_with_upstream_outputs_but_not_a_routers_choice(serve):
    url = serve(crew_of(recall)).url
    with Crew(verbose=False) as crew:
        pick = step(lambda: "far", name="pick")
        pick >> When("far") >> Remote("Routed", url)
        pick >> Remote("Fed", url)
    result = crew.run("hi")
    assert result["Routed"].output == "hi"
    assert result["Fed"].output == '<context from="user">\nhi\n</context>\n<context from="pick">\nfar\n</context>'


def test_it_gets_the_sessions_turns_and_a_maps_item(serve):
    url = serve(crew_of(recall)).url
    crew = calling(url)
    crew.run("one", session="s")
    assert crew.run("two", session="s").output == "one|one|two"
    with Crew(verbose=False) as mapped, Map(over="words"):
        Remote("Far", url)
    assert mapped.run({"words": ["a", "b"]}).output == ["a", "b"]


def test_as_a_tool_it_is_described_and_gets_the_models_message(serve):
    far = Remote("Far away", serve(crew_of(recall), token="secret").url, description="Knows.", token="secret\n")
    crew = crew_of([call("Far_away", message="ping"), lambda request: request.messages[-1].content], far)
    assert crew.run("hi").output == "ping"
    assert crew.llm.requests[0].tools[0].description == "Knows."


def test_a_failed_call_fails_the_node_and_is_made_again_on_resume_but_a_good_one_is_not(serve, store):
    far = crew_of([ModelError("no credit"), "fine"])
    crew = calling(serve(far).url, store=store)
    with pytest.raises(RunError, match="Far failed.*no credit") as failure:
        crew.run("hi")
    result = crew.run(resume=failure.value.result)
    assert result.output == "fine"
    assert crew.run(resume=result)["Far"].reused and len(far.llm.requests) == 2


def test_its_questions_and_approvals_come_to_our_user(serve, store):
    far, booked = booking()
    http = serve(calling(serve(far).url, store=store))
    replies = [say(http, text) for text in ("book", "Oslo", "yes")]
    assert replies == ["Which city?", 'Allow book with {"city": "Oslo"}? (yes/no)', "Booked Oslo"]
    assert booked == ["Oslo"]


def test_an_approval_that_on_question_refuses_stays_refused(serve):
    far, booked = booking()
    crew = calling(serve(far).url, on_question=lambda question: False if question.approval else "Oslo")
    assert "refused" in crew.run("book").output and not booked


def test_a_callback_within_a_conversation_neither_waits_nor_joins_it(serve, store, monkeypatch):
    monkeypatch.setattr(service, "MAX_RUNS", 1)
    place = listening()

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content
        return {"ask": call("B", message="restyle"), "restyle": "styled"}.get(last.content) or recall(request)

    http = serve(crew_of(reply, Remote("B", serve(calling(place[1])).url), store=store), place)
    assert say(http, "ask") == "styled"
    assert say(http, "next") == "ask||styled|styled|next"


def test_another_services_message_is_no_answer_to_the_users_question(serve, store):
    http = serve(booking(store=store)[0])
    say(http, "book")
    reply = http.post("/agent", json={"session_id": "s", "query": "Rome"}, headers={"Microcrew-Hops": "2"})
    assert reply.json()["response"] == "Rome"
    assert "Oslo" in say(http, "Oslo")


def test_endless_ping_pong_ends_at_the_hop_limit_even_from_a_step_that_runs_a_crew(serve):
    place, visits = listening(), []
    with Crew() as b:

        @step
        def back(*, message):
            visits.append(message)
            return calling(place[1]).run(message).output

    http = serve(calling(serve(b).url), place)
    reply = http.post("/agent", json={"query": "ping"})
    assert reply.status_code == 500 and "at most 5 hops" in reply.text
    assert len(visits) == 3


def test_a_call_that_times_out_stops_the_remote_run(serve):
    gate = Gate()
    crew = calling(serve(gate.crew).url)
    crew.agents[0].timeout = 1
    with pytest.raises(RunError, match="within 1 s"):
        crew.run("go")
    eventually(lambda: gate.cancelled)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (Raw(401, {"error": {"message": "bad key hush"}}), r"401\. bad key \*\*\*"),
        (Raw(200, "<html>hush</html>"), "not as a served crew does"),
        (Raw(307, "", {"Location": "/elsewhere"}), "answered 307"),
        (Raw(broken=True), "could not be reached"),
    ],
)
def test_a_wrong_answer_is_explained_and_the_token_stays_out_of_sight(reply, said, tmp_path):
    with ModelServer(reply) as server, pytest.raises(RunError, match=said) as failure:
        calling(server.root, "hush", store=tmp_path / "runs.db").run("hi")
    assert len(server.requests) == 1 and "hush" not in str(failure.value)
    assert not any(b"hush" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("url", ["localhost:8080", "ftp://host", "http://me:secret@host", None])
def test_a_malformed_url_is_refused_at_once(url):
    with pytest.raises(ConfigError, match="url such as"):
        Remote("Far", url)


def test_a_certificate_is_verified(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    done = Raw(200, {"run_id": "r", "status": "done", "output": "fine", "questions": []})
    with ModelServer(done, ssl=context) as server:
        with pytest.raises(RunError, match="certificate"):
            calling(server.root).run("hi")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert calling(server.root).run("hi").output == "fine"


@pytest.mark.slow
def test_on_temporal_a_failed_call_is_made_again_and_questions_come_through(serve, program):
    far, booked = booking()
    far.llm = ScriptedLLM([ModelError("no credit")])
    crew = calling(serve(far).url, on_question=lambda question: question.approval or "Oslo")
    with dev_server(program("temporal")) as engine, worker_thread(crew, engine):
        with pytest.raises(RunError, match="no credit"):
            crew.run("book", run_id="trip", engine=engine)
        far.llm = booking()[0].llm
        assert crew.run(run_id="trip", engine=engine).output == "Booked Oslo"
    assert booked == ["Oslo"]


both_protocols = pytest.mark.parametrize("protocol", ["microcrew", "a2a"])


@both_protocols
def test_a_resume_goes_on_with_the_remote_run(serve, store, protocol):
    shop = Refunds(store=store)
    shop.failures = 1
    with Crew("caller", verbose=False) as crew:
        Remote("Far", serve(shop.crew).url, protocol=protocol)
    with pytest.raises(RunError, match="no credit") as failure:
        crew.run("refund")
    assert (crew.run(resume=failure.value.result).output, shop.refunded) == ("Refunded.", [1])


@both_protocols
def test_approvals_in_a_row_come_with_their_arguments_and_can_be_edited(serve, protocol):
    far, paid = refunding(5, 6, 9000)

    def decide(question):
        return question.arguments["euros"] < 100 or question.edit(euros=20)

    with Crew("caller", verbose=False, on_question=decide) as crew:
        Remote("Far", serve(far).url, protocol=protocol)
    assert (crew.run("refund").output, paid) == ("Finished.", [5, 6, 20])


def test_in_a_session_the_remote_agent_remembers_its_calls_and_what_the_user_was_told(serve, store):
    url = serve(Refunds(store=store).crew).url
    with Crew("caller", verbose=False) as crew:
        Remote("Far", url) >> step(lambda text: text.upper(), name="shout")
    crew.run("refund", session="s")
    assert crew.run("and?", session="s")["Far"].output == "refund||Refunded.|REFUNDED.|and?"
    assert crew.run("and?", session="t")["Far"].output == "and?"
