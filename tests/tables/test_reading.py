import pytest

from microcrew import ConfigError
from microcrew._tables.reading import read_rows

ROWS = [{"name": "Zoë", "message": "It’s late,\nand  cold"}, {"name": "Li", "message": ""}]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_rows(tmp_path / "a.csv")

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


def test_a_title_a_total_and_a_footnote_are_left_out_and_named(read):
    rows, notes = read("Orders,\n,\nitem,count\nTea,4\nMilk,2\nTotal,6\n,\nFrom the shop,\n")
    assert rows == [{"item": "Tea", "count": "4"}, {"item": "Milk", "count": "2"}]
    assert [note.split()[3] for note in notes] == ["1,", "6,", "8,"]


def test_a_sentence_about_a_total_is_data(read):
    assert len(read("question,expected\nTotal of 2 and 3,5\nGive the total,7\n")[0]) == 2


def test_one_column_of_sentences_is_not_cut_at_its_punctuation(read):
    rows, _ = read('question\nHello; who is there?\n"Well, well"\nThanks\n')
    assert [row["question"] for row in rows] == ["Hello; who is there?", "Well, well", "Thanks"]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("name\nZoë\n", "cp1252", "UTF-8"),
        ("name\nLi\n", "utf-16-le", "UTF-8"),
        ("a,a\nx,y\n", "utf-8", "two columns called 'a'"),
        ('a,b\n"x,y\n', "utf-8", "line 2"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(read, text, encoding, cause):
    with pytest.raises(ConfigError, match=f"a.csv.*{cause}"):
        read(text, encoding)
