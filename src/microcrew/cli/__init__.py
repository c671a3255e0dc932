"""The `microcrew` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from dotenv import load_dotenv

from microcrew.cli.commands import split_target
from microcrew.cli.flags import parse
from microcrew.cli.output import DONE, INTERRUPTED, MISTAKE, give, stdout_to_ourselves, tell
from microcrew.records.errors import ConfigError, MicrocrewError


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    with stdout_to_ourselves() as args.out:
        try:
            beside_target = split_target(getattr(args, "target", ""))[0].parent
            for folder in dict.fromkeys((Path(), beside_target)):
                _load_env_file(folder / ".env")
            return args.command(args) or DONE
        except KeyboardInterrupt:
            tell("Interrupted.")
            return INTERRUPTED
        except (MicrocrewError, OSError, UnicodeError) as error:
            tell(f"error: {error}")
            if getattr(args, "json", False):
                give(args, json.dumps({"status": "error", "error": str(error)}))
            return MISTAKE


def _load_env_file(path: Path) -> None:
    try:
        load_dotenv(path, interpolate=False, encoding="utf-8-sig")
    except ValueError:
        raise ConfigError(f"Can't read {path}. Save it as UTF-8 text.") from None
