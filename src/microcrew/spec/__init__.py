"""A crew as data: read from YAML or planned by a model, checked, and built."""

from __future__ import annotations

import os
from pathlib import Path

import yaml

from microcrew.crew import Crew
from microcrew.spec.build import build_crew
from microcrew.spec.document import Document
from microcrew.spec.shape import VERSION, AgentSpec, CrewSpec, SpecError, parse_spec

__all__ = ["AgentSpec", "CrewSpec", "SpecError", "build_crew", "load_crew", "parse_spec", "to_yaml"]


def load_crew(path: str | os.PathLike[str]) -> Crew:
    """The crew that a YAML file describes. A mistake is a `SpecError` that gives the file and the line."""
    document = Document(Path(path))
    try:
        return build_crew(parse_spec(document.data), folder=Path(path).resolve().parent)
    except SpecError as error:
        raise SpecError(f"{path}:{document.line(error.place)}: {error}") from error.__cause__


def to_yaml(spec: CrewSpec) -> str:
    """Text that `load_crew` reads back as the same spec."""
    data = {"version": VERSION, **spec.model_dump(exclude_defaults=True)}
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Several lines read best as a block. PyYAML loses U+0085 unless it is in double quotes."""
        return super().represent_scalar(tag, value, '"' if "\x85" in value else "|" if "\n" in value else style)
