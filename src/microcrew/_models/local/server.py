"""Serving a model with llama.cpp inside this process."""

from __future__ import annotations

import os
import secrets
import threading
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

from microcrew._models.local.files import model_file
from microcrew.errors import ModelError, require

WINDOW = 8192  # tokens

_servers: dict[Path, tuple[Any, str]] = {}
_files: dict[str, Path] = {}
_starting = threading.Lock()


def start(model: str) -> tuple[str, str]:
    """The base URL and key of this process's server for a model. The first call blocks until it is ready."""
    with _starting:
        llama = _llama()
        if model not in _files:
            _files[model] = model_file(model)
        if (path := _files[model]) not in _servers:
            key = secrets.token_urlsafe(32)
            _servers[path] = _serve(llama, path, key), key
        server, key = _servers[path]
    return f"{server.listening_address}/v1", key


def _llama() -> ModuleType:
    # By default OpenMP's threads spin for so long that one busy core slows the model more than tenfold.
    # It reads this setting once, on loading, so it is taken back before a child process can inherit it.
    ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if ours:
        os.environ["GOMP_SPINCOUNT"] = "1000"
    try:
        return require("xllamacpp", "local")
    finally:
        if ours:
            del os.environ["GOMP_SPINCOUNT"]


def _serve(llama: ModuleType, path: Path, key: str) -> Any:
    params = llama.CommonParams()
    params.model.path = str(path)
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [key]
    params.ui = params.endpoint_slots = params.warmup = False
    params.verbosity = -1
    params.n_ctx, params.n_parallel = WINDOW, 1
    params.flash_attn_type = 0  # off: on a CPU it nearly halves the speed of writing after a long prompt
    params.n_predict = 2048  # a small model that is caught in a loop would otherwise fill the window
    # Keep the prompts of agents that take turns, so that none is read twice. By default a prompt is kept only
    # if the next one is unlike it, and all guided prompts begin alike.
    params.cache_ram_mib, params.slot_prompt_similarity = 512, 0
    if _is_smollm3(path):
        params.chat_template = files(__package__).joinpath("smollm3.jinja").read_text(encoding="utf-8")
        params.enable_reasoning = 0  # until a request asks for it
        params.load_mode = llama.llama_load_mode.LLAMA_LOAD_MODE_NONE  # mapped, four-bit weights are held twice
    try:
        return llama.Server(params)
    except RuntimeError as error:
        raise ModelError(
            f"llama.cpp can't load {path} ({error}). The file is damaged, is no GGUF chat model, or needs more "
            "memory than is free. If microcrew fetched it, delete it and it is fetched again."
        ) from error


def _is_smollm3(path: Path) -> bool:
    """The architecture is the first entry of a GGUF file. The library's reader takes seconds to open one."""
    with path.open("rb") as file:
        return b"smollm3" in file.read(80)
