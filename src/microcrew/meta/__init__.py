"""An agent that plans its own crew, and writes the tools that it lacks."""

from microcrew.meta.agent import MetaAgent
from microcrew.meta.toolbox import Toolbox

__all__ = ["MetaAgent", "Toolbox"]
