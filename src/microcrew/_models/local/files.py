"""Finding a model's GGUF file: on this machine, on Hugging Face, or by converting its weights."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from microcrew.errors import ConfigError, ModelError, describe, require

DEFAULT = "HuggingFaceTB/SmolLM3-3B"
READY = ("ggml-org/SmolLM3-3B-GGUF", "SmolLM3-Q4_K_M.gguf")  # the same model, at a third of the download
VERSION = 1  # in the name of each converted file; raise it when `convert` writes something else for the same model


class Unavailable(ModelError):
    """The hub does not offer a file, or can't be reached. Nothing was downloaded."""


def model_file(model: str) -> Path:
    """The GGUF file for "" (the default), a path, "owner/repo/file.gguf" or "owner/repo", fetched if need be."""
    path = Path(model or DEFAULT).expanduser()
    if path.is_file():
        return path.resolve()
    try:
        if (named := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", model)) and not path.parent.is_dir():
            return _fetch(named[1], [named[2]])[named[2]]
        if model in ("", DEFAULT):
            return _default()
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and path.suffix != ".gguf" and not path.is_dir():
            return _converted(model)
    except OSError as error:
        raise ModelError(f"Can't write in {_cache()}: {error}. Free some space, or set MICROCREW_CACHE.") from error
    raise ConfigError(
        f'There is no model file at {path.absolute()}. Write "local", "local:path/to/model.gguf", '
        'or "local:owner/repo/file.gguf" for a file on Hugging Face.'
    )


def _default() -> Path:
    repo, name = READY
    if not _target(DEFAULT).exists():
        with suppress(Unavailable):
            return _fetch(repo, [name])[name]
    return _converted(DEFAULT)


def _cache() -> Path:
    usual = require("platformdirs", "local").user_cache_dir("microcrew", appauthor=False)
    return Path(os.environ.get("MICROCREW_CACHE") or usual).expanduser().absolute()


def _downloads(repo: str) -> Path:
    return _cache() / repo.replace("/", "--")


def _target(repo: str) -> Path:
    return Path(f"{_downloads(repo)}.v{VERSION}.gguf")


def _lock(path: Path) -> Any:
    path.parent.mkdir(parents=True, exist_ok=True)
    return require("filelock", "local").FileLock(f"{path}.lock")


def _converted(repo: str) -> Path:
    target = _target(repo)
    if target.exists():
        return target
    require("gguf", "local")
    from microcrew._models.local import convert

    partial = target.with_suffix(".partial")
    with _lock(target.with_suffix("")):
        if target.exists():  # another process made it while this one waited
            return target
        try:
            config = json.loads(_fetch(repo, ["config.json"])["config.json"].read_bytes())
            sources = _fetch(repo, convert.sources_of(config))
            print(f"Converting {repo} to {target}, once.", file=sys.stderr)
            convert.convert(sources, partial)
            partial.replace(target)
        except (ValueError, KeyError) as error:
            raise ConfigError(
                f'Can\'t convert {repo} ({describe(error)}). Name a GGUF file, as "local:owner/repo/file.gguf"; '
                f"or, if the download is damaged, delete {_downloads(repo)} and run `hf cache rm model/{repo}`."
            ) from error
        finally:
            partial.unlink(missing_ok=True)
        for source in sources.values():
            if source.parent == _downloads(repo):  # what lies in the hub's own cache is not ours to delete
                source.unlink()
    return target


def _fetch(repo: str, names: Sequence[str]) -> dict[str, Path]:
    """Files of a repository. Those that are here need no network; the size of the others is said first."""
    hub = require("huggingface_hub", "local")
    paths = {name: Path(hub.try_to_load_from_cache(repo, name) or _downloads(repo) / name) for name in names}
    missing = {name: _look_up(hub, repo, name) for name, path in paths.items() if not path.exists()}
    size = sum(facts.size or 0 for facts in missing.values())
    if size > 1e7:
        print(f"Downloading {repo} ({size / 1e9:.1f} GB) to {_cache()}, once.", file=sys.stderr)
    for name, facts in missing.items():
        with _lock(paths[name]):
            if not paths[name].exists():
                _download(hub, repo, name, facts, paths[name])
    return paths


def _look_up(hub: Any, repo: str, name: str) -> Any:
    try:
        return hub.get_hf_file_metadata(hub.hf_hub_url(repo, name))
    except Exception as error:  # the hub's client lets the errors of several libraries through
        raise Unavailable(_cannot_fetch(repo, name, error)) from error


def _download(hub: Any, repo: str, name: str, facts: Any, path: Path) -> None:
    """Go on from where the last attempt stopped. `hf_hub_download` would start again, and strand what it had."""
    revision = re.sub(r"\W", "", facts.etag or "")[:16]
    partial = Path(f"{path}.{revision}.partial")
    with partial.open("ab") as file:
        try:
            hub.file_download.http_get(
                hub.hf_hub_url(repo, name),
                file,
                resume_size=file.tell(),
                headers=hub.utils.build_hf_headers(),
                expected_size=facts.size,
                displayed_filename=name,
            )
        except Exception as error:
            raise ModelError(_cannot_fetch(repo, name, error)) from error
    partial.replace(path)


def _cannot_fetch(repo: str, name: str, error: Exception) -> str:
    return (
        f"Can't fetch {name} of {repo} from Hugging Face ({describe(error).splitlines()[0]}). Check the name, "
        'the network and the free disk space, or name a file that you have, as "local:path/to/model.gguf".'
    )
