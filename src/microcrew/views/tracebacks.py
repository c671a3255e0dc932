"""A run's error as a notebook shows it: the user's own frames, the cause, and the line that resumes."""

from __future__ import annotations

import pathlib
import sys
import sysconfig
import traceback
from typing import Any

from microcrew.graph.node import Node
from microcrew.records.errors import RunError
from microcrew.views.words import harmless

MAX_FRAMES = 8  # of one exception: the innermost
LIBRARIES = (str(pathlib.Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def short_traceback(error: BaseException, result: Any) -> list[str]:
    """To be called while `error` is on its way out of a run."""
    shell = sys.modules["IPython"].get_ipython()
    frames = _own(traceback.extract_stack()) + _own(traceback.extract_tb(error.__traceback__))
    if error.__cause__:
        frames += _own(traceback.extract_tb(error.__cause__.__traceback__))
    lines = []
    for frame in frames:
        place = " ".join(shell.compile.format_code_name(frame.filename) or ("File", frame.filename))
        function = "" if frame.name == "<module>" else f", in {frame.name}"
        lines.append(f"{place}, line {frame.lineno}{function}\n    {frame.line}")
    said = str(error) if isinstance(error, Exception) else "The run was interrupted."
    lines.append(f"\n{type(error).__name__}: {said}")
    lines += getattr(error, "__notes__", [])
    lines += _how_to_resume(error, result, shell.user_ns)
    return [harmless(line) for line in lines]


def _own(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    written = (frame for frame in frames if not frame.filename.startswith("<"))
    own = [frame for frame in written if not any(map(pathlib.Path(frame.filename).is_relative_to, LIBRARIES))]
    return own[-MAX_FRAMES:]


def _how_to_resume(error: BaseException, result: Any, variables: dict[str, Any]) -> list[str]:
    if result is None:
        return []
    for name, value in reversed(variables.items()):
        if not name.startswith("_") and isinstance(value, Node) and getattr(value, "last_result", None) is result:
            return ["\nWhat is done is kept. To go on:", f"    {name}.run(resume={name}.last_result)"]
    if isinstance(error, RunError):
        return [
            "\nWhat is done is kept. To go on, import sys and run it again with:",
            "    resume=sys.last_value.result",
        ]
    return []
