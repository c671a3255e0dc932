"""The `microcrew` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from microcrew.cli.commands import split_target
from microcrew.cli.env_file import load_env_file
from microcrew.cli.flags import parse
from microcrew.cli.output import DONE, INTERRUPTED, MISTAKE, give, stdout_to_ourselves, tell
from microcrew.records.errors import MicrocrewError


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    with stdout_to_ourselves() as args.out:
        try:
            for folder in (Path(), split_target(getattr(args, "target", ""))[0].parent):
                load_env_file(folder / ".env")
            return args.command(args) or DONE
        except KeyboardInterrupt:
            tell("Interrupted.")
            return INTERRUPTED
        except (MicrocrewError, OSError, UnicodeError) as error:
            tell(f"error: {error}")
            if getattr(args, "json", False):
                give(args, json.dumps({"status": "error", "error": str(error)}))
            return MISTAKE
