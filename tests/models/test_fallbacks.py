import pytest

from microcrew import LLM, Agent, ConfigError, Crew, RunError
from tests.model_server import ModelServer, Raw, Say, error, tool_call

DAILY = error(429, "Rate limit reached on tokens per day (TPD). Please try again in 3h2m.")


def first_fails(reply):
    return lambda body: reply if body["model"] == "first" else "From the second"


def models(service):
    return [request["model"] for request in service.requests]


@pytest.mark.parametrize(
    ("reply", "tries"),
    [
        (DAILY, 1),
        (error(401, "No."), 1),
        (error(404, "No.", code="model_not_found"), 1),
        (error(400, "prompt is too long"), 1),
        (Say("Late", delay=30), 1),
        (error(503, "Down."), 4),
        (error(429, "Slow down.", {"retry-after": "0"}), 4),
    ],
)
def test_the_next_model_answers_and_the_switch_is_an_event(at, reply, tries):
    service = at()
    result = service.run(first_fails(reply), llm=[service.llm("first", timeout=0.5), service.llm("second")])
    assert result.output == "From the second" and models(service) == ["first"] * tries + ["second"]
    assert [(event.model, event.to) for event in service.of("fell_back")] == [("first", "second")]
    assert service.of("model_finished")[0].reply.model == "second"


def test_a_model_without_a_key_is_passed_over_with_one_event(at):
    service = at()
    result = service.run(tool_call("add", a=1, b=2), "3", tools=service.add, llm=["cerebras:big", service.llm()])
    (event,) = service.of("fell_back")
    assert result.output == "3" and "CEREBRAS_API_KEY" in event.reason


def test_a_list_in_which_no_model_has_a_key_is_refused_before_the_run(at):
    with pytest.raises(ConfigError, match="(?s)CEREBRAS_API_KEY.*GEMINI_API_KEY"):
        at().run(llm=["cerebras:big", "gemini:small"])


def test_when_every_model_fails_the_error_has_each_cause(at):
    service = at()
    result = service.run(DAILY, error(401, "Who?"), llm=[service.llm("first"), service.llm("second"), "gemini:third"])
    assert all(part in result.error for part in ("first answered 429", "second answered 401", "GEMINI_API_KEY"))


def test_a_model_that_is_out_for_the_day_is_asked_once_in_a_run(model_server):
    model_server.reply = first_fails(DAILY)
    with Crew(verbose=False, max_concurrency=1) as crew:
        for n in range(5):
            Agent(f"A{n}", "You help.", "Do it.", llm=[model_server.llm("first"), model_server.llm("second")])
    crew.run()
    assert models(model_server) == ["first"] + ["second"] * 5


def test_a_daily_limit_keeps_what_is_done_for_a_resumed_run(model_server):
    model_server.reply = ["One", DAILY, "Two"]
    with Crew(llm=model_server.llm(), verbose=False) as crew:
        Agent("A", "You help.", "Start.") >> Agent("B", "You help.", "End.")
    with pytest.raises(RunError, match="B failed.*resets in 182 min") as raised:
        crew.run()
    assert crew.run(resume=raised.value.result).output == "Two"
    assert len(model_server.requests) == 3


@pytest.mark.parametrize("other", ["", "gemini", "openai", "anthropic", "ollama"])
def test_a_fallback_takes_over_mid_task_without_the_first_models_opaque_fields(at, other):
    second = at(other)
    call = {"id": "add:0", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}, "extra_content": "SIGNED"}
    signed = Raw(200, {"choices": [{"message": {"tool_calls": [call], "extra_content": "SIGNED"}}]})
    with ModelServer([signed, DAILY]) as first:
        assert second.run("3", tools=second.add, llm=[first.llm(), second.llm()]).output == "3"
    assert second.added == [(1, 2)] and str(first.requests[1]).count("SIGNED") == 2
    sent = str(second.requests[0])
    assert "SIGNED" not in sent and ("skip_thought_signature_validator" in sent) == (other == "gemini")
    assert ("add_0" in sent) == (other == "anthropic")


def test_a_server_that_is_not_there_is_fallen_back_from(at):
    service = at()
    with ModelServer() as gone:
        pass
    assert service.run("Hi", llm=[LLM("first", base_url=gone.url), service.llm()]).output == "Hi"
    assert gone.url in service.of("fell_back")[0].reason
