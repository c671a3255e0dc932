"""A real Ollama, serving a file that was converted for the embedded server."""

import os
import shutil
import socket
import subprocess
import time
from typing import Literal

import pytest

from microcrew import LLM, Agent, Crew, RunError
from microcrew.models import local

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


@pytest.fixture(scope="module")
def host(program, tmp_path_factory):
    ollama, folder, weights = program("ollama"), tmp_path_factory.mktemp("ollama"), local.model_file(MODEL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder), "OLLAMA_MODELS": str(folder)}
    env = os.environ | settings | {"GOMP_SPINCOUNT": "1000"}  # else one busy core slows the model tenfold
    with (folder / "log").open("w") as log, subprocess.Popen([ollama, "serve"], env=env, stderr=log) as server:
        try:
            while subprocess.run([ollama, "list"], env=env, capture_output=True).returncode:
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            for name, template in {"plain": PLAIN, "with-tools": WITH_TOOLS}.items():
                (folder / "Modelfile").write_text(f'FROM {weights}\nTEMPLATE """{template}"""\n')
                subprocess.run([ollama, "create", name], env=env, cwd=folder, check=True, capture_output=True)
            yield address
        finally:
            server.terminate()
    shutil.rmtree(folder)  # it holds a copy of the weights


@pytest.fixture
def ollama(host, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    return lambda name: LLM(f"ollama:{name}", temperature=0, max_tokens=80)


@pytest.mark.parametrize(("model", "by_text"), [("with-tools", False), ("plain", True)])
def test_a_crew_uses_a_tool_by_native_calls_and_by_the_fall_back_to_text(ollama, model, by_text):
    asked = []

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return "It is 17 degrees."

    with Crew(llm=ollama(model), verbose=False) as crew:
        guide = Agent("Guide", "You know maps.", "Name the capital of Portugal.", output=Literal["Lisbon", "Oslo"])
        guide >> Agent(
            "Reporter", "You use tools.", "Get that city's temperature.", tools=get_temperature, max_rounds=1
        )
    events = list(crew.stream())
    result = events[-1].result
    assert result.status == "done", result.error
    assert result["Guide"].output == "Lisbon" and asked[:1] == ["Lisbon"] and result.usage.input_tokens > 0
    assert [event.reply.by_text for event in events if event.kind == "model_finished"][1] == by_text
    assert any(event.kind == "retrying" and "support tools" in event.reason for event in events) == by_text
    deltas = [event.text for event in events if event.kind == "text_delta" and event.node == "Reporter"]
    assert len(deltas) > 1 and "".join(deltas).endswith(result.output)
    assert "17" in result.output


def test_a_prompt_over_the_models_window_is_an_error_and_is_not_cut(ollama):
    with pytest.raises(RunError, match="context.*largest part is the task"):
        Agent("Reader", "You read.", "1 " * 9000, llm=ollama("plain")).run(verbose=False)


def test_a_model_that_is_not_there_is_an_error_with_the_command_to_fetch_it(ollama):
    with pytest.raises(RunError, match="ollama pull absent"):
        Agent("Reader", "You read.", "Hello.", llm=ollama("absent")).run(verbose=False)
