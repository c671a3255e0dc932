"""`Remote` talks to an agent that is served by the official SDK alone, and to a served crew by A2A."""

import asyncio
from contextlib import ExitStack

import pytest
from a2a import types
from a2a.client import BaseClient
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import Part
from a2a.utils.errors import TaskNotFoundError
from starlette.applications import Starlette

from microcrew import Agent, Attachment, ConfigError, Crew, Map, Remote, RunError, step
from microcrew.testing import ScriptedLLM, call
from tests.documents import picture
from tests.serve.serving import booking, crew_of, eventually, listening, recall, served
from tests.temporal.cluster import dev_server, worker_thread


class Stranger(AgentExecutor):
    """Does what its message's last word says, or else repeats the message."""

    def __init__(self):
        self.heard, self.cancelled = [], []

    async def execute(self, context, event_queue):
        said = context.get_user_input()
        self.heard.append(context.message)
        if said == "briefly":
            return await event_queue.enqueue_event(new_text_message("No task."))
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if said == "ask":
            return await task.requires_input(task.new_agent_message([Part(text="Which city?")]))
        if said == "fail":
            return await task.failed(task.new_agent_message([Part(text="Out of order.")]))
        if said == "hang":
            await asyncio.Event().wait()
        if said == "history":
            await task.start_work(task.new_agent_message([Part(text="It is 17 degrees.")]))
        elif said == "files":
            sheet = Part(raw=b"PK\x03\x04", media_type="application/vnd.ms-excel", filename="sales.xls")
            await task.add_artifact([Part(text="Here."), sheet, Part(raw=b'{"a": 1}', media_type="application/json")])
        elif said == "data":
            await task.add_artifact([new_data_part({"order": 1042})])
        elif said == "picture":
            await task.add_artifact([Part(raw=picture(), media_type="image/png")])
        else:
            await task.add_artifact([Part(text="You said ")], "answer")
            await task.add_artifact([Part(text=said)], "answer", append=True, last_chunk=True)
        return await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@pytest.fixture
def stranger():
    def start(streaming=True, binding="JSONRPC", version="1.0", advertised=None, wrap=lambda app: app):
        agent, place = Stranger(), listening()
        address = f"{advertised or place[1]}/rpc"
        card = types.AgentCard(
            name="stranger",
            supported_interfaces=[
                types.AgentInterface(url=address, protocol_binding=binding, protocol_version=version)
            ],
            capabilities=types.AgentCapabilities(streaming=streaming),
        )
        handler = DefaultRequestHandler(agent, InMemoryTaskStore(), card)
        routes = create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=version == "0.3")
        routes += create_agent_card_routes(card) + create_rest_routes(handler, path_prefix="/rpc")
        agent.url = stack.enter_context(served(wrap(Starlette(routes=routes)), place)).url
        return agent

    with ExitStack() as stack:
        yield start


def calling(url, token=None, timeout=60, **settings):
    with Crew("caller", verbose=False, **settings) as crew:
        Remote("Far", url, token=token, protocol="a2a").timeout = timeout
    return crew


@pytest.mark.parametrize("kind", [{}, {"streaming": False}, {"binding": "HTTP+JSON"}, {"version": "0.3"}], ids=str)
def test_a_question_pauses_the_run_and_its_answer_goes_to_the_same_task(stranger, kind, tmp_path):
    agent = stranger(**kind)
    crew = calling(agent.url, store=tmp_path / "runs.db", on_question=lambda _: None)
    paused = crew.run("ask")
    (question,) = paused.questions
    assert (question.text, question.approval) == ("Which city?", False)
    assert crew.run(run_id=paused.run_id, answers={question.id: "Oslo"}).output == "You said Oslo"
    assert crew.run(run_id=paused.run_id).output == "You said Oslo"
    first, second = agent.heard
    assert first.task_id == second.task_id


def test_the_output_is_a_plain_message_or_data_or_a_picture(stranger):
    crew = calling(stranger().url)
    assert crew.run("briefly").output == "No task."
    assert repr(crew.run("data").output) == "{'order': 1042}"
    assert crew.run("picture").output == Attachment(picture())


def test_an_answer_may_be_in_the_history_or_beside_files_of_any_kind(stranger):
    crew = calling(stranger().url)
    assert crew.run("history").output == "It is 17 degrees."
    text, sheet, data = crew.run("files").output.splitlines()
    assert (text, data) == ("Here.", '{"a": 1}') and sheet.startswith("[sales.xls is left out.")


def test_the_answer_of_an_agent_that_keeps_no_ended_task_is_taken_as_it_was_sent(stranger, monkeypatch):
    async def forgotten(*_):
        raise TaskNotFoundError

    monkeypatch.setattr(DefaultRequestHandler, "on_get_task", forgotten)
    crew = calling(stranger().url)
    assert [crew.run(said).output for said in ("hi", "history")] == ["You said hi", "It is 17 degrees."]


def test_it_is_a_tool_and_works_in_a_map(stranger):
    far = Remote("Far", stranger().url, description="Repeats.", protocol="a2a")

    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("Far", message=last.content)

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Map("words"):
        Agent("Asker", "", "{item}", tools=far)
    assert crew.run({"words": ["a", "b"]}).output == ["You said a", "You said b"]


def test_it_sends_the_conversation_and_pictures_but_no_other_input(stranger):
    agent = stranger()
    crew = calling(agent.url)
    crew.run("one", session="s")
    crew.run({"message": ["two", Attachment(picture())], "account": "secret"}, session="s")
    earlier, said, file = agent.heard[1].parts
    assert '<context from="assistant">\nYou said one\n' in earlier.text
    assert "two" in said.text
    assert file.raw == picture()
    assert "secret" not in str(agent.heard)
    with pytest.raises(RunError, match="nothing to send"):
        crew.run({"account": "secret"})


@pytest.mark.parametrize("streaming", [True, False])
def test_cancelling_the_run_cancels_the_task(stranger, streaming, monkeypatch):
    agent, begun, send = stranger(streaming), [], BaseClient.send_message

    async def watched(*arguments):
        async for event in send(*arguments):
            yield event
            begun.append(event)

    async def main():
        run = asyncio.ensure_future(calling(agent.url).arun("hang"))
        await asyncio.to_thread(eventually, lambda: begun)
        run.cancel()
        await asyncio.wait([run])

    monkeypatch.setattr(BaseClient, "send_message", watched)
    asyncio.run(main())
    assert eventually(lambda: agent.cancelled) == [agent.heard[0].task_id]


def test_a_task_whose_stream_breaks_is_waited_for_and_not_sent_again(stranger):
    def breaking(app):
        async def broken(scope, receive, send):
            async def send_until_first_event(message):
                await send(message)
                if message.get("body", b"").startswith(b"data:"):
                    raise ConnectionError

            await app(scope, receive, send_until_first_event)

        return broken

    agent = stranger(wrap=breaking)
    assert calling(agent.url).run("hi").output == "You said hi"
    assert len(agent.heard) == 1


def test_the_call_stays_on_the_host_that_was_named_whatever_the_card_says(stranger):
    other = stranger()
    assert calling(stranger(advertised=other.url).url, "secret").run("hi").output == "You said hi"
    assert other.heard == []


def test_a_failure_names_its_cause_and_never_the_token(stranger, serve):
    listener, nobody = listening()
    listener.close()
    for url, words in [
        (stranger().url, "ended as failed. Out of order."),
        (stranger(binding="GRPC").url, "no compatible transports"),
        (stranger().url + "/wrong", "answered 404.*Check the url"),
        (serve(crew_of(recall), token="other").url, "answered 401.*Check the token"),
        (nobody, "could not be reached"),
    ]:
        with pytest.raises(RunError, match=words) as raised:
            calling(url, "s3cret").run("fail")
        assert url in str(raised.value)
        assert "s3cret" not in str(raised.value)
    with pytest.raises(ConfigError, match="protocol='grpc'"):
        Remote("Far", nobody, protocol="grpc")


@pytest.mark.parametrize(("answer", "cities"), [(True, ["Oslo"]), (False, [])])
def test_a_served_crews_approval_is_an_approval_here(serve, answer, cities):
    far, booked = booking()
    asked = []

    def person(question):
        asked.append((question.text, question.approval))
        return answer if question.approval else "Oslo"

    calling(serve(far, token="secret").url, "secret", on_question=person).run("book")
    assert asked == [("Which city?", False), ('Allow book with {"city": "Oslo"}?', True)]
    assert booked == cities


def test_crews_that_call_each_other_for_ever_are_stopped(serve):
    place = listening()
    serve(calling(place[1]), place)
    with pytest.raises(RunError, match="508"):
        calling(place[1]).run("ping")


def test_it_is_a_node_and_a_tool_in_yaml(stranger, tmp_path):
    url = stranger().url
    (tmp_path / "crew.yaml").write_text(f"""
agents:
  - name: Asker
    task_description: "{{message}}"
    tools:
      - Remote: {{name: far, url: "{url}", protocol: a2a}}
  - {{name: Far, remote: "{url}", protocol: a2a, after: Asker}}
""")
    crew = Crew.from_yaml(tmp_path / "crew.yaml")
    crew.llm = ScriptedLLM([call("far", message="one"), lambda request: request.messages[-1].content])
    output = crew.run("go").output
    assert output.startswith("You said <context")
    assert "You said one" in output


@pytest.mark.parametrize("protocol", ["microcrew", "a2a"])
def test_a_picture_reaches_a_served_crew_and_comes_back(serve, protocol):
    with Crew() as far:
        step(lambda *, message: message[-1], name="last")
    with Crew(verbose=False) as crew:
        step(lambda: Attachment(picture()), name="draw") >> Remote("Far", serve(far).url, protocol=protocol)
    assert crew.run().output == Attachment(picture())


@pytest.mark.slow
def test_it_asks_and_is_answered_on_temporal(stranger, program):
    crew = calling(stranger().url, on_question=lambda _: "Oslo")
    with dev_server(program("temporal")) as engine, worker_thread(crew, engine):
        assert crew.run("ask", engine=engine).output == "You said Oslo"
