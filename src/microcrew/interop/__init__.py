"""CrewAI projects: run as they are, or written out as our own YAML. CrewAI is never imported.

`folder` or `objects` reads a `Project`. `tasks` works out what each task means. `building` or `writing` makes the crew.
"""

from __future__ import annotations

import contextvars
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from microcrew.crew import Crew
from microcrew.interop.building import build
from microcrew.interop.folder import read_folder
from microcrew.interop.objects import read_objects
from microcrew.interop.project import Project
from microcrew.interop.tasks import Unassigned, check_code, tasks_of
from microcrew.interop.writing import write
from microcrew.models.llm import LLMLike

__all__ = ["Unassigned", "crewai_as_yaml", "from_crewai"]


def from_crewai(
    source: Any,
    *,
    assign: Mapping[str, str] | None = None,
    tools: Mapping[str, Any] | None = None,
    llm: LLMLike = None,
) -> Crew:
    """What `Crew.from_crewai` does."""
    project = _read(source, [name for name, value in {"tools": tools, "llm": llm}.items() if value is not None])
    project.refuse_if_changed()  # first, since nobody should pair the tasks of a crew that can't run
    tasks = tasks_of(project, assign or {}, tools or {}, own_models=llm is None)
    for task in tasks:
        check_code(task, project)
    project.refuse_if_changed()
    for note in project.notes:
        warnings.warn(note, stacklevel=3)
    return contextvars.Context().run(build, project, tasks, llm)  # so that it joins no crew


def crewai_as_yaml(source: Any, assign: Mapping[str, str] | None = None) -> tuple[str, list[str]]:
    """The text of a crew's YAML file, and what is left to do by hand."""
    project = _read(source)
    return write(project, tasks_of(project, assign or {}, {}, own_models=True))


def _read(source: Any, supplied: Collection[str] = ()) -> Project:
    return read_folder(Path(source), supplied) if isinstance(source, str | os.PathLike) else read_objects(source)
