"""Real PDFs and Word files for tests."""

import io

import docx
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


def word(*paragraphs, table=()):
    """A .docx file with these paragraphs, a picture, and then a table of these rows."""
    document, picture, data = docx.Document(), io.BytesIO(), io.BytesIO()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    document.add_picture(picture)
    for row in table:
        for cell, text in zip(document.add_table(1, len(row)).rows[0].cells, row, strict=True):
            cell.text = text
    document.save(data)
    return data.getvalue()
