import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from microcrew import ConfigError, GraphError
from microcrew._pages import pdf_page_image, pdf_pages, picture_text
from tests.documents import BILL, BILL_TEXT, drawn, pdf, photo, picture, scan


def pdf_page_texts(data, name="The PDF"):
    return pdf_pages(data, name)[0]


def text_of(draw):
    return pdf_page_texts(drawn(draw))[0]


def test_each_page_gives_its_text_and_a_scan_gives_none():
    data = pdf("Invoice 17\nTotal: 40 €", None, "Café")
    assert pdf_page_texts(data) == ["Invoice 17\nTotal: 40 €", "", "Café"]
    assert pdf_pages(data, "a.pdf")[1] == [2]


def test_a_word_that_is_broken_at_the_end_of_a_line_is_whole_again():
    assert "reimbursement" in pdf_page_texts(pdf("Ask for a reim-\nbursement in time."))[0]


def test_a_code_that_is_broken_at_the_end_of_a_line_keeps_its_hyphen():
    assert "AB-CD-EF12" in pdf_page_texts(pdf("See order AB-CD-\nEF12 for more."))[0]


def test_what_was_typed_into_a_form_is_read():
    data = io.BytesIO()
    canvas = Canvas(data)
    canvas.drawString(50, 700, "Name:")
    canvas.acroForm.textfield(name="name", value="Copper Kettle", x=100, y=695, height=18)
    canvas.showPage()
    canvas.showPage()
    canvas.save()
    assert [text.split() for text in pdf_page_texts(data.getvalue())] == [["Name:", "Copper", "Kettle"], []]


def test_a_page_becomes_a_picture():
    picture = Image.open(io.BytesIO(pdf_page_image(pdf("One", None), 2, "a.pdf")))
    assert (picture.format, picture.getpixel((500, 500))) == ("PNG", (255, 0, 0))
    assert picture.height == pytest.approx(1568, abs=1)


@pytest.mark.parametrize("read", [pdf_page_texts, lambda data, name: pdf_page_image(data, 1, name)])
def test_a_locked_or_damaged_file_is_named_with_the_cause(read):
    with pytest.raises(GraphError, match="a.pdf is locked with a password"):
        read(pdf("Secret", password="key"), "a.pdf")
    for damaged in (pdf("Whole")[:300], b"%PDF-1.7 nothing", b""):
        with pytest.raises(GraphError, match="a.pdf is damaged"):
            read(damaged, "a.pdf")


def test_many_threads_may_read_at_once():
    files = [pdf(*[f"File {number}"] * 10) for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(pdf_page_texts, files)) == [[f"File {number}"] * 10 for number in range(40)]


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ConfigError, match=r"microcrew\[documents\]"):
        pdf_page_texts(b"%PDF-")


def test_a_picture_with_a_typed_footer_is_a_scan_and_a_letter_with_a_logo_is_not():
    def letter(canvas):
        canvas.drawImage(ImageReader(io.BytesIO(picture())), 400, 700, 150, 100)
        canvas.drawString(50, 600, "Paid.")

    assert pdf_pages(scan(), "a.pdf") == (["Page 1 of 1"], [1])
    assert pdf_pages(drawn(letter), "a.pdf") == (["Paid."], [])


@pytest.mark.parametrize("kind", ["checkbox", "radio", "printed"])
def test_a_ticked_box_differs_from_an_empty_one(kind):
    def form(canvas):
        for y, label, ticked in [(700, "Smoker", False), (680, "Diabetic", True)]:
            canvas.drawString(70, y, label)
            if kind == "checkbox":
                canvas.acroForm.checkbox(name=label, x=50, y=y - 2, size=12, checked=ticked)
            elif kind == "radio":
                canvas.acroForm.radio(name="one", value=label, x=50, y=y - 2, size=12, selected=ticked)
            else:
                canvas.rect(50, y - 2, 10, 10)
                canvas.lines([(50, y - 2, 60, y + 8), (50, y + 8, 60, y - 2)] if ticked else [])

    assert text_of(form) == "[ ] Smoker\n[x] Diabetic"


def test_struck_and_raised_text_is_marked_and_underlined_text_is_not():
    def draw(canvas):
        text = canvas.beginText(50, 700)
        text.textOut("40 55 EUR for 10")
        text.setRise(5)
        text.setFont("Helvetica", 8)
        text.textOut("12")
        canvas.drawText(text)
        canvas.line(50, 704, 63, 704)
        canvas.line(66, 698, 80, 698)

    assert text_of(draw) == "~~40~~ 55 EUR for 10^12"


@pytest.mark.parametrize("style", ["plain", "ruled", "figures on the right", "column by column", "on its side"])
def test_a_value_stays_under_its_heading(style):
    def table(canvas):
        cells = [(line, column, text) for line, row in enumerate(BILL) for column, text in enumerate(row)]
        if style == "on its side":
            canvas.transform(0, 1, -1, 0, 800, 0)
        if style == "ruled":
            canvas.grid([45, 145, 245, 345], [715, 695, 675, 655])
        for line, column, text in sorted(cells, key=lambda cell: cell[style == "column by column"]):
            if style == "figures on the right" and text.isdigit():
                canvas.drawRightString(138 + 100 * column, 700 - 20 * line, text)
            else:
                canvas.drawString(50 + 100 * column, 700 - 20 * line, text)

    assert text_of(table) == BILL_TEXT


def test_columns_of_prose_and_lists_are_no_tables():
    left, right = ([f"This is line {line} of the {side} column of text." for line in range(4)] for side in "AB")

    def paper(canvas):
        for x, lines in [(50, left), (320, right)]:
            for number, line in enumerate(lines):
                canvas.drawString(x, 700 - 14 * number, line)
        for y, mark, item in [(600, "1.", "Tea"), (586, "2.", "Milk")]:
            canvas.drawString(320, y, mark)
            canvas.drawString(345, y, item)

    assert text_of(paper).split("\n") == [*left, *right, "1. Tea", "2. Milk"]


@pytest.mark.model
@pytest.mark.parametrize("angle", [0, 4, 90, 180])
def test_ocr_reads_a_table_whichever_way_up_it_is(angle):
    assert picture_text(photo(angle)) == BILL_TEXT


@pytest.mark.model
def test_ocr_reads_a_scan_and_its_footer_once():
    assert pdf_pages(scan(), "a.pdf", ocr=True) == ([f"{BILL_TEXT}\nPage 1 of 1"], [])
