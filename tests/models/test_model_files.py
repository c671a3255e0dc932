"""Fetching the embedded model's file, with the hub's real client, from a hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from microcrew import MicrocrewError
from microcrew._models.local import convert, model_file

READY = "ggml-org/SmolLM3-3B-GGUF/SmolLM3-Q4_K_M.gguf"
SMOLLM3 = {"model_type": "smollm3", "vocab_size": 128256}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path[1:])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.asked.append((self.command, self.path[1:], start))
        self.send_response(404 if content is None else 206 if start else 200)
        body = (content or b"")[start:]
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"abc"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {}, []
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("MICROCREW_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def offer_weights(hub, repo):
    hub.files |= {f"{repo}/{name}": json.dumps(SMOLLM3).encode() for name in convert.sources_of(SMOLLM3)}


def test_the_default_is_the_ready_file_whose_size_is_said_and_which_then_needs_no_network(hub, capsys):
    hub.files[READY] = bytes(60_000_000)
    path = model_file("")
    assert path.stat().st_size == 60_000_000
    assert capsys.readouterr().err.startswith("Downloading ggml-org/SmolLM3-3B-GGUF (0.1 GB)")
    hub.asked.clear()
    assert model_file("") == path
    assert not hub.asked


def test_without_the_ready_file_the_weights_are_converted_and_then_deleted(hub, monkeypatch, tmp_path):
    offer_weights(hub, "HuggingFaceTB/SmolLM3-3B")
    monkeypatch.setattr(convert, "convert", lambda sources, target: target.write_text("converted"))
    assert model_file("").read_text() == "converted"
    assert not list(tmp_path.rglob("*.safetensors"))
    hub.asked.clear()
    assert model_file("").read_text() == "converted"
    assert not hub.asked


def test_a_file_that_an_earlier_version_converted_is_used(hub, tmp_path):
    old = tmp_path / "cache/HuggingFaceTB--SmolLM2-1.7B-Instruct.v1.gguf"
    old.parent.mkdir()
    old.touch()
    assert model_file("HuggingFaceTB/SmolLM2-1.7B-Instruct") == old


def test_an_interrupted_download_goes_on_where_it_stopped(hub, monkeypatch):
    def interrupted(url, file, **_):
        file.write(b"0123")
        raise KeyboardInterrupt

    hub.files["someone/models/small.gguf"] = b"0123456789"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(file_download, "http_get", interrupted)
        model_file("someone/models/small.gguf")
    assert model_file("someone/models/small.gguf").read_bytes() == b"0123456789"
    assert hub.asked[-1] == ("GET", "someone/models/small.gguf", 4)


def test_an_interrupted_conversion_leaves_no_model_behind_and_keeps_the_download(hub, monkeypatch, tmp_path):
    def half(sources, target):
        target.write_text("half")
        raise KeyboardInterrupt

    offer_weights(hub, "someone/model")
    monkeypatch.setattr(convert, "convert", half)
    with pytest.raises(KeyboardInterrupt):
        model_file("someone/model")
    assert not [*tmp_path.rglob("*.gguf"), *tmp_path.rglob("*.partial")]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_a_model_that_the_hub_lacks_is_an_error_that_says_what_else_to_do(hub):
    with pytest.raises(MicrocrewError, match=r"someone/model.*404.*local:path"):
        model_file("someone/model")


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files["someone/model/config.json"] = b'{"model_type": "qwen2"}'
    with pytest.raises(MicrocrewError, match=r"only models with the architecture.*Name a GGUF"):
        model_file("someone/model")
    assert {name for _, name, _ in hub.asked} == {"someone/model/config.json"}
