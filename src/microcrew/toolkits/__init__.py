"""Ready tools. Each toolkit is imported when it is first named, and needs its extra only when it is made."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from microcrew.toolkits.ask import ask_user
    from microcrew.toolkits.data import Data
    from microcrew.toolkits.documents import Documents
    from microcrew.toolkits.email import Email
    from microcrew.toolkits.files import Files
    from microcrew.toolkits.mcp import MCP
    from microcrew.toolkits.memory import Memory
    from microcrew.toolkits.tasks import Tasks
    from microcrew.toolkits.web import Web

__all__ = ["MCP", "Data", "Documents", "Email", "Files", "Memory", "Tasks", "Web", "ask_user"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"microcrew.toolkits has no {name!r}. It has {', '.join(__all__)}.")
    return getattr(import_module(f"{__name__}.{name.lower().removesuffix('_user')}"), name)
