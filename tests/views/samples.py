"""Material for the views' tests."""

import io

from PIL import Image


def picture(colour):
    """A small PNG."""
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return file.getvalue()
