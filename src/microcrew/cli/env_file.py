"""The command's `.env` file. A package for this would take the base install past its limit of 28."""

from __future__ import annotations

import os
import re
from pathlib import Path

from microcrew.records.errors import ConfigError

_SETTING = re.compile(r"""(?:export\s+)?(\w+)\s*=(?:\s*"([^"]*)"|\s*'([^']*)'|(?!\s*["'])(.*?))(?:\s+#.*)?""")


def load_env_file(path: Path) -> None:
    """Set each variable that is not yet set."""
    if not path.is_file():  # a virtual environment is often named .env
        return
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError:
        raise ConfigError(f"Can't read {path}. Save it as UTF-8 text.") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if "\0" in line or not (found := _SETTING.fullmatch(line)):
            raise ConfigError(f"{path}, line {number}, is no setting. Write NAME=value on one line, in UTF-8.")
        os.environ.setdefault(found[1], found[2] or found[3] or (found[4] or "").strip())
