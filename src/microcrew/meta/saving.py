"""Writing a plan that worked as a YAML crew."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from microcrew.crew import Crew
from microcrew.meta.maker import ACTIONS
from microcrew.meta.toolbox import Toolbox
from microcrew.meta.written import source_of
from microcrew.spec import CrewSpec, to_yaml
from microcrew.toolkits import Files, Web, ask_user
from microcrew.tools.tool import Tool


def save_plan(spec: CrewSpec, crew: Crew, box: Toolbox | None, path: Path) -> None:
    """Each agent keeps the tools that it had in the end, but for the tool maker. With no `box`, one is made."""
    agents, unnamed = [], set()
    held = {agent.name: agent.toolset() for agent in crew.agents}
    path.parent.mkdir(parents=True, exist_ok=True)
    for agent in spec.agents:
        entries: list[Any] = []
        for one in (one for name, one in held[agent.name].items() if name not in ACTIONS):
            if source := source_of(one):
                keeper = box or Toolbox(path.with_name(f"{path.stem}_tools"))
                if not (box and (box.folder / f"{source.name}.py").exists()):
                    keeper._keep(source)
            entry = _toolkit_entry(keeper if source else getattr(one.fn, "__self__", None), one, path.parent)
            entries.append(entry or _code_name(one) or one.name)
            if entries[-1] == one.name != ask_user.name:
                unnamed.add(one.name)
        agents.append(agent.model_copy(update={"tools": entries}))
    text = to_yaml(spec.model_copy(update={"name": path.stem, "agents": agents}))
    if unnamed:
        note = (
            f"Replace {', '.join(sorted(unnamed))} under `tools` with a toolkit and its settings, or module:function."
        )
        warnings.warn(f"{path} needs an edit before it loads. {note}", stacklevel=3)
        text = f"# {note}\n{text}"
    path.write_text(text, "utf-8")


def _toolkit_entry(kit: object, one: Tool, folder: Path) -> dict[str, Any] | None:
    """Only toolkits whose settings hold no secret are written out."""
    settings: dict[str, Any]
    if type(kit) is Files:
        settings = {"root": _relative(kit.root, folder), "approve": one.approve}
        settings |= {"hidden": kit.hidden, "encoding": kit.encoding}
    elif type(kit) is Web and not one.approve:
        settings = {"max_results": kit.max_results, "timeout": kit.timeout, "max_bytes": kit.max_bytes}
        private = kit.allow_private if isinstance(kit.allow_private, bool | str) else [*map(str, kit.allow_private)]
        settings |= {"allow_private": private, "search_url": kit.search_url}
    elif isinstance(kit, Toolbox):
        settings = {"folder": _relative(kit.folder, folder), "packages": bool(kit._runner.venv)}
        settings |= {"seconds": kit._runner.seconds, "max_bytes": kit._runner.max_bytes}
    else:
        return None
    defaults = {name: p.default for name, p in inspect.signature(type(kit)).parameters.items()}
    return {type(kit).__name__: {k: v for k, v in settings.items() if v != defaults[k]} | {"only": one.name}}


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix() if path.anchor == folder.anchor else str(path)


def _code_name(one: Tool) -> str | None:
    """`module:function`, if that gives the same tool. Loading the script itself would run the meta agent again."""
    module, name = getattr(one.fn, "__module__", ""), getattr(one.fn, "__name__", "")
    found = getattr(sys.modules.get(module), name, None)
    same = found is one or (found is one.fn and one.name == name and not one.approve)
    return f"{module}:{name}" if same and module != "__main__" else None
