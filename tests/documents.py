"""Real pictures, PDFs and Word files for tests."""

import io
import math
import random

import docx
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def picture(size=100, seed=0, kind="PNG"):
    """A picture of noise, another for each seed. As a PNG it has about `size` bytes."""
    side = math.isqrt(size) + 1
    data = io.BytesIO()
    Image.frombytes("L", (side, side), random.Random(seed).randbytes(side * side)).save(data, kind)
    return data.getvalue()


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


def word(*paragraphs, table=()):
    """A .docx file with these paragraphs, a picture, and then a table of these rows."""
    document, data = docx.Document(), io.BytesIO()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.add_picture(io.BytesIO(picture()))
    for row in table:
        for cell, text in zip(document.add_table(1, len(row)).rows[0].cells, row, strict=True):
            cell.text = text
    document.save(data)
    return data.getvalue()
