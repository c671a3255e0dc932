import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from microcrew import ConfigError, GraphError
from microcrew._attachments import pdf_page_count, pdf_page_image, pdf_page_texts
from tests.documents import pdf


def test_each_page_gives_its_text_and_a_scan_gives_none():
    data = pdf("Invoice 17\nTotal: 40 €", None, "Café")
    assert pdf_page_texts(data) == ["Invoice 17\nTotal: 40 €", "", "Café"]
    assert pdf_page_count(data) == 3


def test_a_word_that_is_broken_at_the_end_of_a_line_is_whole_again():
    assert "reimbursement" in pdf_page_texts(pdf("Ask for a reim-\nbursement in time."))[0]


def test_a_code_that_is_broken_at_the_end_of_a_line_keeps_its_hyphen():
    assert "AB-CD-EF12" in pdf_page_texts(pdf("See order AB-CD-\nEF12 for more."))[0]


def test_what_was_typed_into_a_form_is_read():
    data = io.BytesIO()
    canvas = Canvas(data)
    canvas.drawString(50, 700, "Name:")
    canvas.acroForm.textfield(name="name", value="Copper Kettle", x=100, y=690)
    canvas.showPage()
    canvas.showPage()
    canvas.save()
    assert [text.split() for text in pdf_page_texts(data.getvalue())] == [["Name:", "Copper", "Kettle"], []]


def test_a_page_becomes_a_picture():
    picture = Image.open(io.BytesIO(pdf_page_image(pdf("One", None), 2)))
    assert (picture.format, picture.getpixel((500, 500))) == ("PNG", (255, 0, 0))
    assert picture.height == pytest.approx(1568, abs=1)


@pytest.mark.parametrize("read", [pdf_page_count, pdf_page_texts, lambda data, name: pdf_page_image(data, 1, name)])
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
