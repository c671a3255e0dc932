"""Wire LLM agents with >>, run them as a graph, see what happened."""

from microcrew.tools.tool import Tool, tool

__all__ = ["Tool", "tool"]
