"""What the names in a spec stand for: tools, toolkits, models, types and the user's own code."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from microcrew import toolkits
from microcrew._core.graph import open_groups
from microcrew._models.llm import LLM, FromEnvironment
from microcrew._schemas import annotation
from microcrew.errors import ConfigError, MicrocrewError, describe
from microcrew.spec.shape import SECRETS, LLMSpec, SpecError, mistake, unknown

# By module name, since each is heavy, and `meta` itself builds on this package.
BUILT_IN = dict.fromkeys(toolkits.__all__, "microcrew.toolkits")
BUILT_IN |= {"Remote": "microcrew.remote", "Toolbox": "microcrew.meta"}
TYPES = {"str": str, "int": int, "float": float, "bool": bool, "list": list[str]}
CODE = re.compile(r"[\w./-]+:[^\W\d]\w*")


@dataclass
class Names:
    """With no `folder`, the spec is not trusted: it reaches the `granted` tools, and no code, address or key."""

    granted: Mapping[str, Any]
    folder: Path | None
    _made: dict[str, Any] = field(default_factory=dict)  # so that agents that name the same toolkit share it

    def trusted(self, what: str) -> Path:
        if self.folder is None:
            raise SpecError(f"A plan can't use {what}. Leave it out.")
        return self.folder

    def code(self, name: str) -> Any:
        return find_code(name, self.trusted(name))

    def output(self, name: str) -> Any:
        if listed := re.fullmatch(r"list\[([^\[\]]+)\]", name):
            return list[self.output(listed[1])]  # type: ignore[misc]
        if name not in TYPES and not CODE.fullmatch(name):
            raise unknown("output type", name, [*TYPES, "list[str]", "list[int]", "module:Type"])
        return TYPES.get(name) or self.code(name)

    def llm(self, spec: str | LLMSpec) -> LLM:
        folder = self.trusted("llm")
        settings: dict[str, Any] = {"model": spec} if isinstance(spec, str) else spec.model_dump()
        if variable := settings.pop("api_key_env", None):
            settings["api_key"] = FromEnvironment(variable)
        secret = {name: FromEnvironment(variable) for name, variable in settings.pop("headers_env", {}).items()}
        if secret and isinstance(settings["headers"], dict | None):
            settings["headers"] = (settings["headers"] or {}) | secret
        if settings["model"].startswith("local:") and os.path.exists(file := folder / settings["model"][6:]):
            settings["model"] = f"local:{file}"
        return LLM(**settings)

    def tools(self, entry: str | dict[str, Any]) -> list[Any]:
        """The tools of one entry: a name, or names with their settings."""
        entries = {entry: None} if isinstance(entry, str) else entry
        return [tool for name, settings in entries.items() for tool in self._tools(name, settings)]

    def _tools(self, name: str, given: Any) -> list[Any]:
        if name in self.granted:
            return [self.granted[name]]
        if self.folder is None or not (name in BUILT_IN or CODE.fullmatch(name)):
            raise unknown("tool", name, [*self.granted, *([*BUILT_IN, "module:function"] if self.folder else [])], name)
        found = getattr(importlib.import_module(BUILT_IN[name]), name) if name in BUILT_IN else self.code(name)
        if not isinstance(given, dict | None):  # `Files: notes` gives the first setting
            given = {next(iter(_parameters(found) if isinstance(found, type) else ()), ""): given}
        settings = {key: value for key, value in (given or {}).items() if value is not None}
        only = settings.pop("only", None)
        if isinstance(found, type):
            if (key := repr((name, settings))) not in self._made:
                self._made[key] = self.make(found, settings, name)
            found = self._made[key]
        elif settings:
            raise SpecError(f"{name} takes no settings. Write its name alone.", name)
        if only is None:
            return [found]
        offered = {tool.name: tool for tool in getattr(found, "tools", ())}
        for wanted in (only := only if isinstance(only, list) else [only]):
            if str(wanted) not in offered:
                raise unknown(f"{name} tool", wanted, offered, name, "only")
        return [offered[wanted] for wanted in only]

    def make(self, kind: type, settings: dict[str, Any], name: str) -> Any:
        """An instance of a class, with each setting read as the type that its parameter declares."""
        folder, parameters = self.trusted(name), _parameters(kind)
        valid = [f"{key}_env" if key in SECRETS else key for key in parameters]
        arguments: dict[str, Any] = {"cwd": folder} if "cwd" in parameters else {}
        for key, value in settings.items():
            if key not in valid:
                raise unknown(f"{name} setting", key, [*valid, "only"], name, key)
            if key in parameters:
                arguments[key] = _setting(kind, parameters[key], value, folder, name)
            else:
                arguments[key.removesuffix("_env")] = _secret(str(value))
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in arguments:
                raise SpecError(f"{name} needs the setting {key!r}. Write {name}: {{{key}: ...}}.", name)
        try:
            return kind(**arguments)
        except MicrocrewError:
            raise
        except Exception as error:
            raise SpecError(f"Can't make {name} with these settings: {describe(error)}", name) from error


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    every = inspect.signature(kind).parameters
    return {key: one for key, one in every.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}


def _setting(kind: type, parameter: inspect.Parameter, value: Any, folder: Path, name: str) -> Any:
    if parameter.annotation is parameter.empty:
        return value
    declared = annotation(inspect.getattr_static(kind, "__init__"), parameter.annotation)
    options = get_args(declared) if isinstance(declared, UnionType) else (declared,)
    if isinstance(value, str) and (Path in options or os.PathLike[str] in options):
        return folder / os.path.expanduser(value)
    errors = []
    for option in options:  # in their order, so that for `bool | str` the word true is True
        try:
            return TypeAdapter(option).validate_python(value)
        except ValidationError as error:
            errors.append(error)
    raise mistake(errors[0], name, parameter.name)


def _secret(variable: str) -> str:
    if not os.environ.get(variable):
        shown = variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", variable) else "that it names"  # it may be the key itself
        raise ConfigError(f"The crew's file takes a secret from the environment, and the variable {shown} is not set.")
    return os.environ[variable]


def find_code(name: str, folder: Path) -> Any:
    """What `module:name` or `file.py:name` stands for. A file in the folder comes before an installed module."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise SpecError(f"{name!r} names no code. Write it as module:name.")
    file = folder / (source if source.endswith(".py") else f"{source.replace('.', '/')}.py")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    outside = open_groups.set(())  # a node that the module makes joins no crew that is being built
    try:
        alone = source.endswith(".py") or ("." not in source and file.is_file())
        module = import_file(file) if alone else importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise unknown("module", source, sorted(path.stem for path in folder.glob("*.py"))) from None
        lines = [f", line {at.lineno}" for at in traceback.extract_tb(error.__traceback__) if at.filename == str(file)]
        raise SpecError(f"Can't import {source}{''.join(lines[-1:])}: {describe(error)}") from error
    finally:
        open_groups.reset(outside)
    if not hasattr(module, attribute):
        raise unknown("name", attribute, [key for key in vars(module) if key[0] != "_"])
    return getattr(module, attribute)


def import_file(file: Path) -> ModuleType:
    """Import a file under its stem, so that its classes have the same names in every process."""
    file, name = file.resolve(), file.stem
    if name in sys.stdlib_module_names or getattr(sys.modules.get(name), "__file__", str(file)) != str(file):
        name += f"_{zlib.crc32(bytes(file)):x}"  # the stem is another module's
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
