"""The embedded model. The rest of the package knows it by these functions alone, and imports them on first use."""

from microcrew.models.local.files import model_file
from microcrew.models.local.guidance import converse
from microcrew.models.local.layout import as_sent
from microcrew.models.local.server import start

__all__ = ["as_sent", "converse", "model_file", "start"]
