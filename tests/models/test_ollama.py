"""A real Ollama, serving a file that was converted for the embedded server."""

from contextlib import closing
from typing import Literal

import pytest

from microcrew import LLM, Agent, Crew, RunError
from microcrew._models import local
from tests.models.ollama_server import ollama_server

pytestmark = [pytest.mark.model, pytest.mark.timeout(600), pytest.mark.xdist_group("ollama")]

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PLAIN = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
# Ollama offers native calls only if the template renders the tools and the calls.
WITH_TOOLS = """<|im_start|>system
{{ .System }}{{ if .Tools }}
<tools>{{ range .Tools }}
{{ json .Function }}{{ end }}
</tools>
To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>
Its result comes back in <tool_response>.{{ end }}<|im_end|>
{{ range .Messages }}{{ if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>user
<tool_response>
{{ .Content }}
</tool_response><|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", \
"arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}{{ else }}{{ .Content }}{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""
# Ollama lets a model think only if the template renders its thinking.
THINKING = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if .Think }}<think>{{ end }}"""


@pytest.fixture(scope="module")
def host(program, tmp_path_factory):
    templates = {"plain": PLAIN, "with-tools": WITH_TOOLS, "thinking": THINKING}
    modelfiles = {name: f'FROM {local.model_file(MODEL)}\nTEMPLATE """{text}"""\n' for name, text in templates.items()}
    with ollama_server(program("ollama"), tmp_path_factory.mktemp("ollama"), modelfiles) as address:
        yield address


@pytest.fixture
def ollama(host, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    return lambda name, **settings: LLM(f"ollama:{name}", **{"temperature": 0, "max_tokens": 80, **settings})


@pytest.mark.parametrize(("model", "protocol"), [("with-tools", "native"), ("plain", "text"), ("plain", "auto")])
def test_a_crew_uses_a_tool_by_native_calls_by_text_and_by_default_with_guidance(ollama, model, protocol):
    asked = []

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return "It is 17 degrees."

    with Crew(llm=ollama(model, tool_protocol=protocol), verbose=False) as crew:
        guide = Agent("Guide", "You know maps.", "Name the capital of Portugal.", output=Literal["Lisbon", "Oslo"])
        guide >> Agent(
            "Reporter", "You use tools.", "Get that city's temperature.", tools=get_temperature, max_rounds=1
        )
    events = list(crew.stream())
    result = events[-1].result
    assert result.status == "done", result.error
    assert result["Guide"].output == "Lisbon" and asked[:1] == ["Lisbon"] and result.usage.input_tokens > 0
    reply = [event.reply for event in events if event.kind == "model_finished"][1]
    assert (reply.by_text, reply.guided) == (protocol != "native", protocol == "auto")
    deltas = [event.text for event in events if event.kind == "text_delta" and event.node == "Reporter"]
    assert len(deltas) > 1 and "".join(deltas).endswith(result.output)
    assert "17" in result.output


def first_turn(llm):
    """The events up to a model's first reply, however good that is."""
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Guide", "You are brief.", "Name the capital of Portugal.")
    events = []
    with closing(crew.stream()) as stream:
        for event in stream:
            events.append(event)
            if event.kind == "model_finished":
                return event.reply, [one.reason for one in events if one.kind == "retrying"]
    raise AssertionError(events[-1].error)


@pytest.mark.parametrize(("level", "thinks"), [("none", False), ("low", True)])
def test_reasoning_turns_a_models_thinking_off_and_on(ollama, level, thinks):
    reply, retries = first_turn(ollama("thinking", reasoning=level, max_tokens=8))
    assert (bool(reply.message.reasoning), retries, reply.usage.cost) == (thinks, [], 0)


@pytest.mark.long
def test_a_model_that_cannot_think_goes_on_without_the_setting(ollama):
    reply, (reason,) = first_turn(ollama("plain", reasoning="high", max_tokens=8))
    assert reply.message.content and "does not support thinking" in reason and "without the reasoning" in reason


def test_a_prompt_over_the_models_window_is_an_error_and_is_not_cut(ollama):
    with pytest.raises(RunError, match="context.*largest part is the task"):
        Agent("Reader", "You read.", "1 " * 9000, llm=ollama("plain")).run(verbose=False)


def test_a_model_that_is_not_there_is_an_error_with_the_command_to_fetch_it(ollama):
    with pytest.raises(RunError, match="ollama pull absent"):
        Agent("Reader", "You read.", "Hello.", llm=ollama("absent")).run(verbose=False)
