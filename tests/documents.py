"""Real pictures, PDFs and Word files for tests."""

import io
import math
import random

import docx
from PIL import Image, ImageDraw, ImageFont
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


def drawn(draw):
    """A PDF whose page is what a function draws on a canvas."""
    canvas = Canvas(None)
    draw(canvas)
    canvas.showPage()
    return canvas.getpdfdata()


BILL = [("Item", "Debit", "Credit"), ("Rent", "640", ""), ("Refund", "", "75")]
BILL_TEXT = "| Item | Debit | Credit |\n| Rent | 640 |  |\n| Refund |  | 75 |"


def photo(angle=0):
    """A PNG of `BILL`."""
    image, data = Image.new("RGB", (740, 740), "white"), io.BytesIO()
    for line, row in enumerate(BILL):
        for column, text in enumerate(row):
            ImageDraw.Draw(image).text((100 + 200 * column, 200 + 50 * line), text, "black", ImageFont.load_default(30))
    image.rotate(angle, fillcolor="white").save(data, "PNG")
    return data.getvalue()


def scan(footer="Page 1 of 1"):
    """A PDF that is a picture of `BILL`, with a typed line at its foot."""

    def draw(canvas):
        canvas.drawImage(ImageReader(io.BytesIO(photo())), 0, 200, 595, 595)
        canvas.drawString(250, 30, footer)

    return drawn(draw)
