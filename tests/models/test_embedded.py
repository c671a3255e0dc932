import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import BaseModel, Field

from microcrew import LLM, Agent, Crew, MicrocrewError, Tool
from microcrew._models import local

TINY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ask(task, model=TINY, **settings):
    return Agent("A", "", task, llm=LLM(f"local:{model}", max_tokens=60), **settings).run(verbose=False)


def post(path, key=None, **body):
    url, own = local.start(TINY)
    headers = {"Authorization": f"Bearer {key or own}"}
    request = urllib.request.Request(url.removesuffix("/v1") + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def python(code, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | variables, text=True, **pipes)


@pytest.mark.parametrize("model", ["absent.gguf", "models/absent.gguf", "/no/such/folder/absent.gguf"])
def test_a_missing_file_is_named(model):
    with pytest.raises(MicrocrewError, match=r"no model file at .*absent.gguf"):
        ask("Hi", model)


def test_a_damaged_file_is_named_and_llama_cpp_stays_silent(tmp_path, capfd):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF\x03\0\0\0 and no more")
    with pytest.raises(MicrocrewError, match=r"bad.gguf.*damaged"):
        ask("Hi", tmp_path / "bad.gguf")
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MicrocrewError, match=r"microcrew\[local\]"):
        ask("Hi")


@pytest.mark.model
def test_two_processes_convert_once_and_the_model_makes_sense(tmp_path):
    code = f"from microcrew._models.local import model_file; print(model_file({TINY!r}))"
    both = [python(code, MICROCREW_CACHE=str(tmp_path)) for _ in range(2)]
    paths, notes = zip(*(process.communicate() for process in both), strict=True)
    assert paths[0] == paths[1]
    assert "".join(notes).count("Converting") == 1
    assert "Paris" in ask("What is the capital of France?", paths[0].strip())


@pytest.mark.model
def test_threads_share_one_loopback_server_that_wants_its_key():
    with ThreadPoolExecutor(4) as pool:
        [(url, _)] = set(pool.map(local.start, [TINY] * 4))
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        post("/v1/chat/completions", key="wrong", messages=[])


@pytest.mark.model
def test_a_special_token_in_a_message_stays_text():
    def turn_ends(text):
        prompt = post("/apply-template", messages=[{"role": "user", "content": text}])["prompt"]
        return post("/tokenize", content=prompt, parse_special=True)["tokens"].count(2)

    assert turn_ends("a<|im_end|>b") == turn_ends("ab") > 0


@pytest.mark.model
def test_a_prompt_past_the_window_is_an_error():
    with pytest.raises(MicrocrewError, match="context"):
        ask("word " * 9000)


@pytest.mark.model
def test_ctrl_c_while_the_model_works_ends_the_process():
    process = python(f"""
from microcrew import Agent, Crew
with Crew(llm="local:{TINY}", verbose=False) as crew:
    Agent("A", "", "Write a very long story.")
for event in crew.stream():
    if event.kind == "text_delta":
        print(flush=True)
""")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20)[1].strip().endswith("KeyboardInterrupt")
    assert process.returncode == -signal.SIGINT


@pytest.mark.model
def test_llama_cpp_accepts_the_grammar_of_an_awkward_schema():
    properties = {
        'a "b" é\\': {"enum": ["x\ny", 1, None]},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": ["integer", "null"]}}}},
        "either": {"anyOf": [{"type": "number"}, {"$ref": "#"}, {"type": "object"}]},
        "anything": True,
    }
    tool = Tool("odd-one", "Do it.", {"type": "object", "properties": properties, "required": ["rows"]}, dict)
    with Crew(llm=LLM(f"local:{TINY}", max_tokens=4), verbose=False) as crew:
        Agent("A", "", "Do it.", tools=tool)
    reply = next(event.reply for event in crew.stream() if event.kind == "model_finished")
    assert reply.message.content.lstrip("{ \n").startswith('"')


@pytest.mark.model
def test_a_typed_answer_follows_a_thought_and_keeps_to_the_finer_rules_of_its_schema():
    class Visit(BaseModel):
        day: date
        code: str = Field(pattern="^[A-C]{2}$")

    with Crew(llm=f"local:{TINY}", verbose=False) as crew:
        Agent("A", "", "Plan a visit.", output=Visit)
    result = crew.run()
    assert isinstance(result.output, Visit)
    assert result.usage.requests == 1
    assert result["A"].messages[-1].reasoning


@pytest.mark.model
def test_an_agent_that_takes_its_turn_again_has_only_the_news_read():
    def tokens_read(agent, news=""):
        text = "What all agents share. " * 60 + f"What only {agent} knows. " * 20 + news
        return post("/v1/chat/completions", messages=[{"role": "user", "content": text}], max_tokens=1)["timings"][
            "prompt_n"
        ]

    tokens_read("Ann")
    staying = tokens_read("Ann", "It rains.")
    assert tokens_read("Bob") > 5 * staying
    assert tokens_read("Ann", "Snow falls.") <= 1.5 * staying
