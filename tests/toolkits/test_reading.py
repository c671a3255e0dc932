"""Documents are read as they were written. These tests need no model: a word counts as a token."""

import io

import docx
import pptx
import pytest
import xlsxwriter
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from microcrew.toolkits.documents.reading import read_passages
from tests.documents import drawn


class Words:
    tokens = staticmethod(str.split)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        if hasattr(content, "save"):
            content.save(tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        passages, problem = read_passages(tmp_path, name, Words())
        assert not problem
        return [passage.text for passage in passages]

    return read


def add_xml(paragraph, tag, inside):
    paragraph._p.append(parse_xml(f"<{tag} {nsdecls('w', 'w14', 'm')}>{inside}</{tag}>"))


def test_words_check_boxes_of_both_kinds(read):
    document = docx.Document()
    for label, ticked in [("Smoker", 0), ("Diabetic", 1)]:
        new, old = document.add_paragraph(), document.add_paragraph()
        state = f'<w:sdtPr><w14:checkbox><w14:checked w14:val="{ticked}"/></w14:checkbox></w:sdtPr>'
        add_xml(new, "w:sdt", f"{state}<w:sdtContent><w:r><w:t>{'☐☒'[ticked]}</w:t></w:r></w:sdtContent>")
        box = f'<w:ffData><w:checkBox><w:default w:val="0"/>{"<w:checked/>" * ticked}</w:checkBox></w:ffData>'
        add_xml(old, "w:r", f'<w:fldChar w:fldCharType="begin">{box}</w:fldChar>')
        add_xml(old, "w:r", "<w:instrText>FORMCHECKBOX</w:instrText>")
        add_xml(old, "w:r", '<w:fldChar w:fldCharType="end"/>')
        new.add_run(f" {label}"), old.add_run(f" {label}")
    assert read("a.docx", document)[0].split("\n\n") == ["☐ Smoker"] * 2 + ["☒ Diabetic"] * 2


@pytest.mark.parametrize("how", ["strike", "double_strike", "style"])
def test_words_struck_and_raised_text(read, how):
    document = docx.Document()
    fee, old, _, power, _ = map(document.add_paragraph().add_run, ["_Fee_ [A*]: ", "40", " 55 for 10", "2", " copies"])
    if how == "style":
        old.style, power.style = (document.styles.add_style(name, 2) for name in ("Gone", "Raised"))
        old.style.font.strike = power.style.font.superscript = True
    else:
        setattr(old.font, how, True)
        power.font.superscript = True
    assert read("a.docx", document) == [f"{fee.text}~~40~~ 55 for 10^2 copies"]


def test_words_merged_cells(read):
    document = docx.Document()
    table = document.add_table(4, 3)
    for row, texts in zip(table.rows, ["Depot,Item,Price", "Oslo,nails,4", ",rope,9", "Total,,13"], strict=True):
        for cell, text in zip(row.cells, texts.split(","), strict=True):
            cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(3, 0).merge(table.cell(3, 1))
    assert read("a.docx", document)[0].endswith("| Oslo | nails | 4 |\n| Oslo | rope | 9 |\n| Total |  | 13 |")


def test_words_numbers_equations_and_page_headers(read):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Leaflet LF-2209"
    document.sections[0].footer.paragraphs[0].text = "Printed in Oslo"
    for text in ("Rent is due.", "Pets are allowed."):
        document.add_paragraph(text, "List Number")
    weight, four = (f"<m:r><m:t>{text}</m:t></m:r>" for text in ("weight", 4))
    add_xml(document.add_paragraph("Dose: "), "m:oMath", f"<m:f><m:num>{weight}</m:num><m:den>{four}</m:den></m:f>")
    document.add_paragraph("Clause 2 ends.", "List Number")
    (text,) = read("a.docx", document)
    assert text.startswith("1. Rent is due.\n2. Pets are allowed.\n\nDose: $\\frac{weight}{4}$\n\n3. Clause 2 ends.")
    assert "Leaflet LF-2209" in text and "Printed in Oslo" in text


def test_slides_with_their_notes(read):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text = "Area in m"
    power = slide.shapes.title.text_frame.paragraphs[0].add_run()
    power.text = "2"
    power.font._element.set("baseline", "30000")
    slide.notes_slide.notes_text_frame.text = "Mention the garden."
    (text,) = read("a.pptx", deck)
    assert "Area in m^2" in text and "Mention the garden." in text


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<s>40</s> <del>45</del> 55 for 10<sup>2</sup>", "~~40~~ ~~45~~ 55 for 10^2"),
        ('<span style="text-decoration: line-through"><span>4</span>0</span> 55', "~~40~~ 55"),
        ('<style>b, .was {text-decoration: line-through}</style><i class="a was">40</i> 55', "~~40~~ 55"),
        ("<input type=checkbox>Smoker<br><input type=radio checked>Diabetic", "[ ] Smoker\n[x] Diabetic"),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>", "3. a\nb\n4. c"),
        ("<table><tr><td rowspan=2>Oslo<td>nails<tr><td><p>rope</table>", "| Oslo | nails |\n| Oslo | rope |"),
        ("<table><tr><th colspan=2>A<th>B<tr><td colspan=2>x<td>a|b", "| A | A | B |\n| x | | a\\|b |"),
        ("<table><tr><td>Menu<td><table><tr><td><td>4</table></table>End", "Menu\n| | 4 |\nEnd"),
    ],
)
def test_html(read, html, text):
    assert read("a.html", html) == [text]


ROWS = [("Part", "Stock", "Price"), *((f"P-{1000 + row}", str(row % 17), str(row + 1)) for row in range(200))]


def long_table(kind):
    if kind == "docx":
        document = docx.Document()
        table = document.add_table(0, 3)
        for row in ROWS:
            for cell, text in zip(table.add_row().cells, row, strict=True):
                cell.text = text
        return document
    if kind == "xlsx":
        with xlsxwriter.Workbook(data := io.BytesIO()) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate([("Our stock",), (), *ROWS]):
                sheet.write_row(number, 0, row)
        return data.getvalue()

    def pages(canvas):
        for number, row in enumerate(ROWS):
            if number and not number % 55:
                canvas.showPage()
            for column, text in enumerate(row):
                canvas.drawString(50 + 100 * column, 780 - 14 * (number % 55), text)

    markdown = [f"| {' | '.join(row)} |" for row in ROWS]
    return {
        "pdf": drawn(pages),
        "md": "\n".join(["# Stock\n", markdown[0], "|---|---|---|", *markdown[1:]]),
        "csv": "\n".join(map(";".join, ROWS)),
        "html": "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in ROWS),
    }[kind]


@pytest.mark.parametrize("kind", ["md", "html", "csv", "xlsx", "docx", "pdf"])
def test_each_passage_of_a_long_table_has_its_header_once(read, kind):
    passages = [text for text in read(f"a.{kind}", long_table(kind)) if "P-1" in text]
    assert len(passages) > 4
    assert all(
        text.count("| Part | Stock | Price |") == 1 == text.partition("P-1")[0].count("Price") for text in passages
    )
    assert all(any(f"| {' | '.join(row)} |" in text for text in passages) for row in ROWS)
