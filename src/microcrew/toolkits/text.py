"""Text from the outside: decoding a mail or a page, and all the text of some HTML."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress
from html.parser import HTMLParser

# The charset labels of mails and pages, read as a browser reads them.
#
# The `webencodings` package does this too, but `Email` needs no extra. A test holds this file to that package.

# By Python's codec: the labels of the WHATWG Encoding Standard that Python lacks, or takes for a smaller charset.
_LABELS = {
    "big5hkscs": "big5 cn-big5 x-x-big5",
    "cp874": "windows-874 dos-874 tis-620 iso8859-11 iso885911",
    "cp932": "shift_jis windows-31j x-sjis",
    "cp949": "euc_kr cseuckr csksc56011987 iso-ir-149 ks_c_5601-1989 ksc_5601 windows-949",
    "cp1252": "ascii iso8859-1 iso88591",
    "cp1254": "iso8859-9 iso88599",
    "euc_jp": "cseucpkdfmtjapanese",
    "gb18030": "gb2312 gbk csgb2312 gb_2312 gb_2312-80",
    "iso8859-6": "csiso88596e csiso88596i iso-8859-6-e iso-8859-6-i",
    "iso8859-7": "sun_eu_greek",
    "iso8859-8": "csiso88598e csiso88598i iso-8859-8-e iso-8859-8-i visual logical",
    "iso8859-15": "csisolatin9",
    "koi8-r": "koi koi8",
    "koi8-u": "koi8-ru",
    "mac-cyrillic": "x-mac-ukrainian",
    "mac-roman": "csmacintosh mac",
    "utf-8": "unicode-1-1-utf-8 unicode11utf8 unicode20utf8 x-unicode20utf8 utf8mb3 utf8mb4",
    "utf-16-be": "unicodefffe",
    "utf-16-le": "utf-16 csunicode iso-10646-ucs-2 ucs-2 unicode unicodefeff",
}
_CODECS = {label: codec for codec, labels in _LABELS.items() for label in labels.split()}
_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def codec_for(label: str | None) -> str | None:
    """The name of Python's codec for a label, or None if the label is unknown."""
    name = (label or "").strip().lower()
    if name not in _CODECS:
        with suppress(LookupError, ValueError):
            spelling = re.sub(r"^iso8859(?=\d)", "iso8859-", name.removeprefix("x-"))
            "".encode(spelling)  # refuses a codec that is not for text, such as base64
            name = codecs.lookup(spelling).name
            return _CODECS.get(name, name)
    return _CODECS.get(name)


def codec_of_page(page: bytes) -> str | None:
    """The codec that an HTML page names in a `<meta>` tag."""
    declared = re.search(rb"""<meta[^<>]+charset\s*=\s*["']?([\w.:-]+)""", page[:8192], re.IGNORECASE)
    codec = codec_for(declared[1].decode()) if declared else None
    return "utf-8" if codec and codec.startswith("utf-16") else codec  # in real UTF-16 the tag would not have matched


def decode(data: bytes, codec: str | None, errors: str = "replace") -> str:
    """The text in some bytes. A byte-order mark overrules the codec, and with neither they are UTF-8."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    return data.decode(marked or codec or "utf-8", errors)


# All the text of an HTML mail or document, with a line for each paragraph or row.

UNSEEN = {"script", "style", "title", "template"}
BLOCK = re.compile(r"p|div|br|hr|h[1-6]|li|d[dt]|table|pre|blockquote|section|article|aside|header|footer|nav")
NEXT_CELL, NEXT_ROW = "\x1f", "\x1e"  # marks in the text while it is read


def html_text(html: str) -> str:
    reader = _Reader()
    reader.feed(html)
    reader.close()
    # A cell often holds a paragraph, whose breaks must not cut the row.
    rows = "".join(reader.pieces).split(NEXT_ROW)
    text = "\n".join(" | ".join(cell.strip() for cell in row.split(NEXT_CELL)) for row in rows)
    lines = (" ".join(line.split()) for line in text.split("\n"))
    return "\n".join(line for line in lines if line.strip("| "))


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.unseen = False
        self.keeps_lines = False
        self.row_has_cell = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._mark(tag, opens=True)
        if tag in ("td", "th"):
            if self.row_has_cell:
                self.pieces.append(NEXT_CELL)
            self.row_has_cell = True

    def handle_endtag(self, tag: str) -> None:
        self._mark(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if not self.unseen:
            self.pieces.append(data if self.keeps_lines else data.replace("\n", " "))

    def _mark(self, tag: str, opens: bool) -> None:
        if tag in UNSEEN:
            self.unseen = opens
        if tag == "pre":
            self.keeps_lines = opens
        if tag == "tr":
            self.row_has_cell = False
            self.pieces.append(NEXT_ROW)
        if BLOCK.fullmatch(tag):
            self.pieces.append("\n")
