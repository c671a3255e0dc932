"""The embedded model: finding its file, and serving it with llama.cpp inside this process."""

from __future__ import annotations

import json
import os
import re
import secrets
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from microcrew.models import convert
from microcrew.records.errors import ConfigError, ModelError, describe, require

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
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


def model_file(model: str) -> Path:
    """The GGUF file for "" (the default), a path, "owner/repo/file.gguf" or "owner/repo", fetched if need be."""
    path = Path(model or DEFAULT).expanduser()
    if path.is_file():
        return path.resolve()
    if (named := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", model)) and not path.parent.is_dir():
        return _fetch(named[1], named[2])
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model or DEFAULT) and path.suffix != ".gguf" and not path.is_dir():
        return _converted(model or DEFAULT)
    raise ConfigError(
        f'There is no model file at {path.absolute()}. Write "local", "local:path/to/model.gguf", '
        'or "local:owner/repo/file.gguf" for a file on Hugging Face.'
    )


def _converted(repo: str) -> Path:
    usual = require("platformdirs", "local").user_cache_dir("microcrew", appauthor=False)
    folder = Path(os.environ.get("MICROCREW_CACHE") or usual).expanduser().absolute()
    target = folder / f"{repo.replace('/', '--')}.v{convert.VERSION}.gguf"
    if target.exists():
        return target
    partial = target.with_suffix(".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with require("filelock", "local").FileLock(target.with_suffix(".lock")):
            if not target.exists():  # another process may have made it while this one waited
                convert.check(json.loads(_fetch(repo, "config.json").read_bytes()))
                sources = {name: _fetch(repo, name) for name in convert.SOURCES}
                print(f"Converting {repo} to {target}, once.", file=sys.stderr)
                try:
                    convert.convert(sources, partial)
                    partial.replace(target)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"Can't write {target}: {error}. Free some space, or set MICROCREW_CACHE.") from error
    except ConfigError:
        raise
    except (ValueError, KeyError) as error:
        raise ConfigError(
            f'Can\'t convert {repo} ({describe(error)}). Name a GGUF file, as "local:owner/repo/file.gguf"; '
            f"or, if the download is damaged, remove it with `hf cache rm model/{repo}`."
        ) from error
    return target


def _fetch(repo: str, name: str) -> Path:
    hub = require("huggingface_hub", "local")
    try:
        cached = hub.try_to_load_from_cache(repo, name)  # asking the hub first would stall a machine that is offline
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repo, name))
    except Exception as error:  # the hub's client lets the errors of several libraries through
        raise ModelError(
            f"Can't fetch {name} of {repo} from Hugging Face ({describe(error).splitlines()[0]}). Check the name, "
            'the network and the free disk space, or name a file that you have, as "local:path/to/model.gguf".'
        ) from error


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
    params.cache_ram_mib = 1024  # keeps the prompts of agents that take turns, so that none is read twice
    try:
        return llama.Server(params)
    except RuntimeError as error:
        raise ModelError(
            f"llama.cpp can't load {path} ({error}). The file is damaged, is no GGUF chat model, or needs more "
            "memory than is free. If microcrew fetched it, delete it and it is fetched again."
        ) from error
