"""Every error that microcrew raises.

MicrocrewError
├── GraphError      the crew is wired wrongly; raised before any model call
├── ToolError       a tool is declared wrongly, or refuses its arguments
├── ConfigError     a wrong setting, a missing key or a missing extra
├── StoreError      the store is damaged, newer, full or busy
├── ModelError      the service gave no usable reply
│   ├── ModelTimeout
│   └── ModelUnavailable
├── NodeError       a node could not finish its work
├── BudgetError     the run reached its budget
└── RunError        the run did not finish; `.result` holds what did
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any


class MicrocrewError(Exception):
    """The base of every error that microcrew raises."""


class GraphError(MicrocrewError, ValueError):
    """The crew is wired wrongly, or an input is missing."""


class ToolError(MicrocrewError, ValueError):
    """A tool is declared wrongly, or refuses its arguments. A model is shown the message alone."""


class ConfigError(MicrocrewError, ValueError):
    """A setting is wrong, or a key or an extra is missing."""


class StoreError(MicrocrewError):
    """The store is damaged, newer, full, or the run is being driven by someone else."""


class ModelError(MicrocrewError):
    """The service gave no usable reply."""


class ModelTimeout(ModelError, TimeoutError):
    """The service did not answer in time."""


class ModelUnavailable(ModelError):
    """No request to this model can succeed for now: its key is refused, its quota is spent, or it does not exist."""


class NodeError(MicrocrewError):
    """A node could not finish its work."""


class BudgetError(MicrocrewError):
    """The run reached its budget."""


class RunError(MicrocrewError):
    """The run did not finish. `result` holds what did, and can be passed to `resume=`."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def describe(error: BaseException) -> str:
    """One of our errors speaks for itself; any other needs its type."""
    return str(error) if isinstance(error, MicrocrewError) else f"{type(error).__name__}: {error}".removesuffix(": ")


def require(module: str, extra: str) -> ModuleType:
    """Import a module that an extra brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f'{error}. Install the extra that brings it: pip install "microcrew[{extra}]"') from error


def no_attribute(owner: object, name: str, advice: Mapping[str, str]) -> AttributeError:
    hint = f". Write {advice[name]}" if name in advice else ""
    return AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}{hint}", name=name, obj=owner)
