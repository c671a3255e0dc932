import io
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption

from microcrew import Attachment, GraphError
from tests.documents import pdf, picture, word

WHOLE = {f"image/{kind}": picture(4000, kind=kind) for kind in ("png", "jpeg", "gif", "webp")}
WHOLE["application/pdf"] = pdf("One", None)


def blank(side):
    data = io.BytesIO()
    Image.new("1", (side, side)).save(data, "PNG")
    return data.getvalue()


@pytest.mark.parametrize("media_type", WHOLE)
def test_the_kind_is_known_by_the_content_whatever_the_name_and_whatever_follows(tmp_path, media_type):
    (tmp_path / "a.jpg").write_bytes(WHOLE[media_type])
    assert Attachment(tmp_path / "a.jpg").media_type == media_type
    assert Attachment(tmp_path / "a.jpg") == Attachment(WHOLE[media_type], media_type)
    assert Attachment(WHOLE[media_type] + bytes(5000)).media_type == media_type


def test_a_pdf_that_only_forbids_printing_is_taken():
    restricted = pdf("One", password=StandardEncryption("", "owner", canPrint=0))
    assert Attachment(restricted).media_type == "application/pdf"


UNUSABLE = {
    "is empty": lambda: b"",
    "is no PNG.*Convert it": lambda: word("Hello"),
    "is no PNG": lambda: picture(kind="TIFF"),
    "is locked with a password": lambda: pdf("Secret", password="key"),
    "is damaged, and can't be read as a PDF": lambda: b"%PDF-1.7 nothing %%EOF",
    "is damaged, and can't be read as a picture": lambda: picture()[:60] + bytes(9) + picture()[69:],
    "is larger than 20 MiB": lambda: picture() + bytes(20 * 2**20),
    "has more than 64,000,000 pixels": lambda: blank(8001),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_file_that_no_model_could_read_is_refused_by_name_with_the_cause(tmp_path, cause):
    (tmp_path / "scan").write_bytes(UNUSABLE[cause]())
    with pytest.raises(GraphError, match=f"^scan {cause}"):
        Attachment(tmp_path / "scan")


@given(st.sampled_from(sorted(WHOLE)), st.floats(0.02, 0.98))
def test_a_download_that_broke_off_is_refused(media_type, share):
    data = WHOLE[media_type]
    with pytest.raises(GraphError, match="is damaged"):
        Attachment(data[: int(len(data) * share)])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gone.png", "gone.png: No such file"),
        (".", "Can't attach .: "),
        ("a\0.png", "null byte"),
        ("https://example.com/a.png", "not a URL"),
        ("data:image/png;base64,AAAA", "not a URL"),
        (io.BytesIO(), "not BytesIO"),
    ],
)
def test_a_source_that_is_no_file_is_refused(source, cause):
    with pytest.raises(GraphError, match=cause):
        Attachment(source)


def test_a_media_type_that_the_content_belies_is_refused():
    with pytest.raises(GraphError, match="holds image/png, not application/pdf"):
        Attachment(picture(), "application/pdf")


@pytest.mark.parametrize("media_type", ["image/png", "image/jpeg", "application/pdf"])
def test_without_the_extra_a_whole_file_is_taken_and_half_of_one_is_not(monkeypatch, media_type):
    for library in ("PIL.Image", "pypdfium2"):
        monkeypatch.setitem(sys.modules, library, None)
    data = WHOLE[media_type]
    assert Attachment(data).data == data
    with pytest.raises(GraphError, match="its end is missing"):
        Attachment(data[: len(data) // 2])
