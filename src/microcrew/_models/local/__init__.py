"""The embedded model. The rest of the package knows it by these functions alone, and imports them on first use."""

from microcrew._models.local.files import model_file
from microcrew._models.local.server import start

__all__ = ["model_file", "start"]
