import datetime
import sys
import zipfile

import openpyxl
import pandas as pd
import pytest
import xlwt

from microcrew import ConfigError
from microcrew._tables.reading import read_file

ROWS = [{"name": "Zoë", "message": "It’s late,\nand  cold"}, {"name": "Li", "message": ""}]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_file(tmp_path / "a.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        'name,message\nZoë,"It’s late,\nand  cold"\nLi,\n',
        '\ufeffname;message;\r\nZoë;"It’s late,\r\nand  cold";\r\nLi;;\r\n;;\r\n',
        'sep=\t\nname \t message\n\nZoë\t"It’s late,\nand  cold"\nLi\t',
    ],
)
def test_cells_come_as_they_were_written_however_the_file_was_saved(read, text):
    assert read(text) == (ROWS, [])


def test_a_title_is_left_out_and_what_may_be_a_total_or_a_footnote_is_kept_and_named(read):
    rows, notes = read("Orders,\n,\nitem,count\nTea,4\nMilk,2\nTotal,6\n,\nFrom the shop,\n")
    assert [row["item"] for row in rows] == ["Tea", "Milk", "Total", "From the shop"]
    assert [note.partition(",")[0] for note in notes] == [
        "Left out line 1",
        "Line 6 is taken as a row",
        "Line 8 is taken as a row",
    ]


@pytest.mark.parametrize("rows", ["Al,x Bo,y Cy Di", "Shell,4 Total,12 BP,7", "min,1 max,2 sum,3", "a,1 b,2 ,3"])
def test_no_row_is_left_out_on_a_guess(read, rows):
    assert len(read("\n".join(["name,note", *rows.split()]))[0]) == len(rows.split())


@pytest.mark.parametrize(("outer", "inner"), [(a, b) for a in ",;\t|" for b in ",;\t|" if a != b])
def test_a_quoted_cell_has_no_say_in_the_separator(read, outer, inner):
    cell = "\n".join([f'Pay{inner} "monthly".'] * 4)
    quoted = cell.replace('"', '""')
    assert read(f'id{outer}text\n1{outer}"{quoted}"\n') == ([{"id": "1", "text": cell}], [])


def test_a_very_long_cell_is_read(read):
    assert len(read(f"id,text\n1,{'x' * 150_000}\n")[0][0]["text"]) == 150_000


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "Müller, Köln"), ("utf-16", "Müller"), ("cp1251", "Иван Петров"), ("cp932", "田中さん、東京")],
)
def test_what_excel_saves_in_any_country_is_read(read, encoding, name):
    assert read(f"id;name\r\n1;{name}\r\n", encoding)[0] == [{"id": "1", "name": name}]


def test_without_the_extra_utf_8_is_read_and_anything_else_names_it(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert read("\ufeffname\nZoë\n")[0] == [{"name": "Zoë"}]
    with pytest.raises(ConfigError, match=r"microcrew\[tables\]"):
        read("name\nZoë\n", "cp1252")


def test_a_sentence_about_a_total_is_data(read):
    assert len(read("question,expected\nTotal of 2 and 3,5\nGive the total,7\n")[0]) == 2


def test_one_column_of_sentences_is_not_cut_at_its_punctuation(read):
    rows, _ = read('question\nHello; who is there?\n"Well, well"\nThanks\n')
    assert [row["question"] for row in rows] == ["Hello; who is there?", "Well, well", "Thanks"]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("a,a\nx,y\n", "utf-8", "two columns called 'a'"),
        ('a,b\n"x,y\n', "utf-8", "line 2"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(read, text, encoding, cause):
    with pytest.raises(ConfigError, match=f"a.csv.*{cause}"):
        read(text, encoding)


CELLS = {"name": "Zoë", "zip": "01234", "seats": 12, "rate": 0.5, "since": datetime.date(2024, 2, 1), "note": None}


@pytest.mark.parametrize("suffix", [".xlsx", ".ods", ".xls"])
def test_a_workbook_keeps_its_types_and_its_sheet_can_be_named(tmp_path, suffix):
    path, sheets = tmp_path / f"a{suffix}", {"First": {"a": 1, "b": 2}, "Leads": CELLS}
    if suffix == ".xls":
        book = xlwt.Workbook()
        for name, row in sheets.items():
            sheet = book.add_sheet(name)
            for place, (column, cell) in enumerate(row.items()):
                sheet.write(0, place, column)
                sheet.write(1, place, cell, xlwt.easyxf(num_format_str="yyyy-mm-dd" if column == "since" else None))
        book.save(path)
    else:
        with pd.ExcelWriter(path) as book:
            for name, row in sheets.items():
                pd.DataFrame([row]).to_excel(book, sheet_name=name, index=False)
    assert read_file(f"{path}#Leads") == ([CELLS], [])
    rows, (note,) = read_file(path)
    assert (rows, note.endswith("#Leads")) == ([{"a": 1, "b": 2}], True)
    with pytest.raises(ConfigError, match="Its sheets are: First, Leads"):
        read_file(f"{path}#Other")


def test_a_number_that_excel_shows_with_leading_zeros_keeps_them(tmp_path):
    book = openpyxl.Workbook()
    book.active["B2"], book.active["C2"], book.active["B3"], book.active["C3"] = "zip", "seats", 1234, 7
    book.active["B3"].number_format = "00000"
    book.save(tmp_path / "a.xlsx")
    assert read_file(tmp_path / "a.xlsx")[0] == [{"zip": "01234", "seats": 7}]


def test_a_workbook_that_is_too_large_or_damaged_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("microcrew._tables.reading.MAX_UNPACKED", 2**20)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/worksheets/sheet1.xml", " " * 2**21)
    with pytest.raises(ConfigError, match="over 1 MiB"):
        read_file(tmp_path / "a.xlsx")
    (tmp_path / "a.xlsx").write_text("name\nLi\n")
    with pytest.raises(ConfigError, match="can't be opened as a workbook"):
        read_file(tmp_path / "a.xlsx")
