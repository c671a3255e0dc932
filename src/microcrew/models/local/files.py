"""Finding a model's GGUF file: on this machine, on Hugging Face, or by converting its weights."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path

from microcrew.models.local import convert
from microcrew.records.errors import ConfigError, ModelError, describe, require

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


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
