"""Text from the outside: decoding a mail or a page, and all the text of some HTML."""

from __future__ import annotations

import codecs
import re
from collections import defaultdict
from contextlib import suppress
from html.parser import HTMLParser
from itertools import count, product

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


# All the text of an HTML mail or document, with a line for each paragraph, and with tables as in Markdown.

UNSEEN = {"script", "style", "title", "template"}
BLOCK = re.compile(r"p|div|br|hr|h[1-6]|li|d[dt]|table|pre|blockquote|section|article|aside|header|footer|nav")
MAX_SPAN = 100  # rows or columns of one cell


def html_text(html: str) -> str:
    reader = _Reader()
    reader.feed(html)
    reader.close()
    while reader.tables:
        reader.handle_endtag("table")
    lines = (" ".join(line.split()) for line in "".join(reader.pieces).split("\n"))
    return "\n".join(line for line in lines if line.strip("| "))


class _Table:
    def __init__(self, around: list[str]) -> None:
        self.around = around  # the pieces of text that the table is part of
        self.rows: defaultdict[int, dict[int, list[str]]] = defaultdict(dict)
        self.row = 0
        self.is_layout = False

    def add_cell(self, is_heading: bool, down: int, across: int) -> list[str]:
        """The cell's pieces of text. It is repeated in each row that it spans, and a heading in each column too."""
        cell: list[str] = []
        first = next(column for column in count() if column not in self.rows[self.row])
        for row, column in product(range(down), range(across)):
            self.rows[self.row + row][first + column] = cell if is_heading or not column else []
        return cell

    def text(self) -> str:
        rows = [row for number, row in sorted(self.rows.items()) if number <= self.row]
        width = max((max(row) + 1 for row in rows), default=0)
        grid = [["".join(row.get(column, [])) for column in range(width)] for row in rows]
        if self.is_layout or width == 1:
            return "\n".join(cell for row in grid for cell in row)
        return "\n".join(
            "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |" for row in grid
        )


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.tables: list[_Table] = []
        self.marks: defaultdict[str, list[str]] = defaultdict(list)  # for the open tags of each name, what ends them
        self.numbers: list[int | None] = []  # of the next item of each list, if it is numbered
        self.struck_classes: set[str] = set()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = defaultdict(str, {name: value or "" for name, value in attrs})
        self.pieces.append("\n" if BLOCK.fullmatch(tag) else "")
        if tag == "table":
            for outer in self.tables:
                outer.is_layout = True
            self.tables.append(_Table(self.pieces))
        elif tag == "tr" and self.tables:
            self.tables[-1].row += 1
        elif tag in ("td", "th") and self.tables:
            down, across = (min(_number(given[span]) or 1, MAX_SPAN) for span in ("rowspan", "colspan"))
            self.pieces = self.tables[-1].add_cell(tag == "th", down, across)
        elif tag in ("ol", "ul"):
            self.numbers.append(_number(given["start"]) or 1 if tag == "ol" else None)
        elif tag == "li" and self.numbers and self.numbers[-1]:
            self.pieces.append(f"{self.numbers[-1]}. ")
            self.numbers[-1] += 1
        elif tag == "input" and given["type"].lower() in ("checkbox", "radio"):
            self.pieces.append(" [x] " if "checked" in given else " [ ] ")
        is_struck = "line-through" in given["style"] or self.struck_classes.intersection(given["class"].split())
        mark = "~~" if is_struck or tag in ("s", "del", "strike") else ""
        is_raised = tag == "sup" or re.search(r"vertical-align:\s*super", given["style"])
        self.pieces.append(f"{mark}^" if is_raised else mark)
        self.marks[tag].append(mark)

    def handle_endtag(self, tag: str) -> None:
        if self.marks[tag]:
            self.pieces.append(self.marks[tag].pop())
        if tag == "table" and self.tables:
            table = self.tables.pop()
            self.pieces = table.around
            self.pieces.append(f"\n{table.text()}")
        elif tag in ("ol", "ul"):
            del self.numbers[-1:]
        self.pieces.append("\n" if BLOCK.fullmatch(tag) else "")

    def handle_data(self, data: str) -> None:
        if self.marks["style"]:
            rules = (rule.rpartition("{") for rule in data.split("}") if "line-through" in rule)
            self.struck_classes.update(*(re.findall(r"\.([\w-]+)\s*(?:,|$)", selectors) for selectors, _, _ in rules))
        if not any(self.marks[tag] for tag in UNSEEN):
            self.pieces.append(data if self.marks["pre"] else data.replace("\n", " "))


def _number(attribute: str) -> int:
    return int(attribute[:9]) if attribute.isdecimal() else 0
