import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from microcrew import LLM, Agent, Crew, MicrocrewError, Tool
from microcrew.models import local
from microcrew.models.local import convert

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for every repository of the hub. A file that is not in it can't be reached."""

    def download(repo, name):
        if not (tmp_path / name).exists():
            raise ConnectionError("no route to host")
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("MICROCREW_CACHE", str(tmp_path / "cache"))
    return tmp_path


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


def test_a_gguf_on_the_hub_is_used_as_it_is(hub):
    (hub / "small.gguf").touch()
    assert local.model_file("someone/models/small.gguf") == hub / "small.gguf"


def test_with_no_network_the_error_says_what_else_to_do(hub):
    with pytest.raises(MicrocrewError, match=r"someone/model.*no route to host.*local:path"):
        ask("Hi", "someone/model")


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    (hub / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(MicrocrewError, match=r"only models with SmolLM2's architecture.*Name a GGUF"):
        ask("Hi", "someone/model")


def test_an_interrupted_conversion_leaves_no_model_behind(hub, monkeypatch):
    def half(sources, target):
        target.write_text("half")
        raise KeyboardInterrupt

    for name in convert.SOURCES:
        (hub / name).write_text('{"model_type": "llama", "vocab_size": 49152}')
    monkeypatch.setattr(convert, "convert", half)
    with pytest.raises(KeyboardInterrupt):
        local.model_file("someone/model")
    assert not [file for file in (hub / "cache").iterdir() if file.suffix != ".lock"]


@pytest.mark.model
def test_two_processes_convert_once_and_the_model_makes_sense(tmp_path):
    code = f"from microcrew.models.local import model_file; print(model_file({TINY!r}))"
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
    assert reply.message.content.startswith("Need: ")
