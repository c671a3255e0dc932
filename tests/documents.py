"""Real PDFs for tests."""

import io

from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def pdf(*pages, password=None):
    """A PDF with each text on a page of its own. `None` makes a page that holds only a picture, as a scan does."""
    data = io.BytesIO()
    canvas = Canvas(data, encrypt=password)
    for page in pages:
        if page is None:
            canvas.drawImage(ImageReader(Image.new("RGB", (40, 40), "red")), 0, 0, 595, 842)
        else:
            text = canvas.beginText(50, 790)
            text.textLines(page)
            canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return data.getvalue()
