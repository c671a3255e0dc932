import asyncio
import json
from contextlib import closing

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from microcrew import Agent, Crew, Map, RunError, step
from microcrew.testing import ScriptedLLM, call
from microcrew.views.otel import Spans
from tests.model_server import Say, error, model_server, tool_call  # noqa: F401


@pytest.fixture
def provider():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    return provider


def shout(text: str) -> str:
    return text.upper()


def shouter(listener):
    async def reply(request):
        await asyncio.sleep(0)
        return "secret answer" if request.messages[-1].role == "tool" else call("shout", text="secret word")

    with Crew("town", llm=ScriptedLLM(reply), verbose=False, on_event=listener) as crew:
        Agent("Crier", "", "A secret task.", tools=shout)
    return crew


def lineages(spans):
    by_id = {span.context.span_id: span for span in spans}

    def lineage(span):
        return f"{lineage(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return sorted(map(lineage, spans))


def test_a_run_is_a_tree_of_spans_under_the_callers_own(provider):
    with provider.get_tracer("app").start_as_current_span("request"):
        result = shouter(Spans(provider)).run(session="talk")
    agent = "request > invoke_workflow town > invoke_agent Crier"
    assert lineages(provider.spans())[2:] == [agent, *[f"{agent} > chat scripted"] * 2, f"{agent} > execute_tool shout"]
    chats = [span for span in provider.spans() if span.kind == SpanKind.CLIENT]
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in chats) == result.usage.input_tokens
    assert {span.attributes["gen_ai.conversation.id"] for span in chats} == {"talk"}


def test_content_is_sent_only_when_asked_for(provider):
    shouter(Spans(provider)).run()
    assert not any("secret" in span.to_json().lower() for span in provider.spans())
    shouter(Spans(provider, content=True)).run()
    tool, chat = (span.attributes for span in provider.spans()[-4:-2])
    assert (tool["gen_ai.tool.call.arguments"], tool["gen_ai.tool.call.result"]) == (
        '{"text": "secret word"}',
        "SECRET WORD",
    )
    parts = [message["parts"][0]["type"] for message in json.loads(chat["gen_ai.input.messages"])]
    assert parts[-3:] == ["text", "tool_call", "tool_call_response"]
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "secret answer"}]
    used = {name for span in provider.spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def test_one_listener_keeps_many_runs_apart(provider):
    crew = shouter(Spans(provider))

    async def many():
        await asyncio.gather(*(crew.arun() for _ in range(20)))

    asyncio.run(many())
    traces = [span.context.trace_id for span in provider.spans()]
    assert [traces.count(one) for one in set(traces)] == [5] * 20


def test_items_sit_under_their_map_and_an_agent_used_as_a_tool_under_the_call(provider):
    llm = ScriptedLLM({"Boss": [(call("shout", text="a"), call("Expert", message="b")), "ok"], "Expert": "ok"})
    with Crew(llm=llm, verbose=False, on_event=Spans(provider)) as crew:
        Agent("Boss", "", "Ask.", tools=[shout, Agent("Expert", "", "Answer.")])
        with Map(over="items", name="each"):
            step(lambda item: item, name="copy")
    crew.run({"items": [1, 2]})
    found = lineages(provider.spans())
    assert found.count("invoke_workflow crew > map each > step copy") == 2
    assert "invoke_workflow crew > invoke_agent Boss > execute_tool Expert > invoke_agent Expert" in found


def test_a_failure_marks_its_spans_without_its_text(provider):
    with Crew(llm=ScriptedLLM([ValueError("secret")]), verbose=False, on_event=Spans(provider)) as crew:
        Agent("A", "", "Go.")
    with pytest.raises(RunError):
        crew.run()
    assert [span.status.status_code for span in provider.spans()] == [StatusCode.ERROR] * 3
    assert not any("secret" in span.to_json() for span in provider.spans())


def test_leaving_a_stream_early_still_ends_every_span(provider):
    with Crew(llm=ScriptedLLM(lambda _: asyncio.sleep(60)), verbose=False, on_event=Spans(provider)) as crew:
        Agent("A", "", "Go.")
    with closing(crew.stream()) as stream:
        next(event for event in stream if event.kind == "model_started")
    assert [span.attributes["microcrew.status"] for span in provider.spans()] == ["cancelled"] * 3


def test_a_retry_is_an_event_and_neither_unknown_nor_replayed_usage_is_counted(provider, model_server):  # noqa: F811
    model_server.reply = [error(503, "overloaded"), Say("a", usage=None), Say("b", usage=(7, 2))]
    with Crew(llm=model_server.llm(), verbose=False, on_event=Spans(provider)) as crew:
        Agent("A", "", "Go.") >> Agent("B", "", "Go.")
    crew.run(resume=crew.run())
    chats = [span for span in provider.spans() if span.name == "chat test-model"]
    assert [event.name for event in chats[0].events] == ["microcrew.retrying"]
    assert "gen_ai.response.model" not in chats[0].attributes  # The service's own name for it is not known.
    assert [span.attributes.get("gen_ai.usage.input_tokens") for span in chats] == [None, 7, None, None]
    assert [span.attributes["microcrew.reused"] for span in chats] == [False, False, True, True]


@pytest.mark.parametrize("content", [False, True])
def test_each_chat_span_says_why_its_reply_ended(provider, model_server, content):  # noqa: F811
    model_server.reply = [tool_call("shout", text="a"), Say("It was a dark", cut_off=True), "Done."]
    with Crew(llm=model_server.llm(max_tokens=4), verbose=False, on_event=Spans(provider, content=content)) as crew:
        Agent("A", "", "Go.", tools=shout)
    crew.run()
    chats = [span.attributes for span in provider.spans() if span.kind == SpanKind.CLIENT]
    assert [chat["gen_ai.response.finish_reasons"] for chat in chats] == [("tool_call",), ("length",), ("stop",)]
    if content:
        assert json.loads(chats[1]["gen_ai.output.messages"])[0]["finish_reason"] == "length"
