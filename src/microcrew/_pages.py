"""The text of a PDF's page or of a picture, with its tables made from where the words stand.

The libraries that turn a PDF into Markdown were tried, and each lost some plain tables or ran their rows together.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import io
import math
import os
import re
import statistics
import sys
import threading
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from microcrew._attachments import Attachment, fit_to_send, opened_pdf
from microcrew._values import valid_unicode
from microcrew.errors import GraphError, require

NEEDS_OCR = 'To read scans and pictures: pip install "microcrew[ocr]"'
MAX_SCANS = 100  # in one PDF; no service takes many more pictures in a request
LONGEST_SIDE = 1568  # pixels of a page's picture; services shrink what is larger
# What belongs to the text after it, and is no cell: a bullet, a check box, an item's number, or such as "Table 2:".
LIST_MARK = re.compile(r"[•◦▪●☐☒☑\ue000-\uf8ff]|\[[x ]\]|\(?\w{1,2}[.)]|[^\W\d]+ \S*\d[.:]")
FIGURE = re.compile(r"\W*(?!(19|20)\d\d(\W\d+)?$)\d[\d\W]*")  # but not a year, which often heads a column
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")
PROSE = 30  # characters, from which a run of words is more likely a line of prose than a cell

_ocr_lock = threading.Lock()


@dataclass
class Box:
    """Some words on one line. `y` grows down the page."""

    text: str
    left: float
    right: float
    y: float
    height: float

    def gap_to(self, other: Box) -> float:
        """The space between the two from side to side, which is negative if one stands over the other."""
        return max(self.left, other.left) - min(self.right, other.right)

    def add(self, other: Box, space: str = " ") -> None:
        self.text += space + other.text
        self.left, self.right = min(self.left, other.left), max(self.right, other.right)


@functools.lru_cache(maxsize=16)  # an agent sends the same attachments in each of its rounds
def for_model(attachment: Attachment, sees: bool) -> tuple[str, list[Attachment]]:
    """The text and the pictures that stand for a picture or a PDF. A model that can't see gets what OCR reads."""
    if not attachment.is_pdf:
        if not sees and (text := picture_text(attachment.data)):
            return f"\n\nYou can't see {attachment}, but OCR read this text in it:\n{text}", []
        return "", [fit_to_send(attachment)]
    name = attachment.name or "The PDF"
    texts, unread = pdf_pages(attachment.data, name, ocr=not sees)
    if texts.count("") > MAX_SCANS:
        raise GraphError(f"{name} has {texts.count('')} pages with no text, and the limit is {MAX_SCANS}. Split it.")
    scans, is_read = [], not sees and has_ocr() and any(texts)
    for number in unread:
        if is_read or (texts[number - 1] and (not sees or len(unread) > MAX_SCANS)):
            texts[number - 1] += "\n[The rest of this page is a picture, which is left out.]"
        else:
            scans.append(fit_to_send(Attachment(pdf_page_image(attachment.data, number, name))))
            texts[number - 1] = f"{texts[number - 1]}\n{scans[-1]}".strip()
    return "".join(f"\n\nPage {number} of {attachment}:\n{text}" for number, text in enumerate(texts, 1)), scans


def pdf_pages(data: bytes, name: str, ocr: bool = False) -> tuple[list[str], list[int]]:
    """Each page's text, and the numbers of the scans that are left unread. With `ocr`, those that it can read are."""
    with opened_pdf(data, name) as document:
        pages = [_read_page(document, index) for index in range(len(document))]
    texts, unread = [], []
    for number, (text, is_scan) in enumerate(pages, 1):
        seen = picture_text(pdf_page_image(data, number, name)) if is_scan and ocr and has_ocr() else ""
        typed = [line for line in text.split("\n") if line not in seen]
        texts.append("\n".join([seen, *typed]) if seen else text)
        if is_scan and not seen:
            unread.append(number)
    return texts, unread


def pdf_page_image(data: bytes, number: int, name: str) -> bytes:
    """One page as a PNG. The first page has the number 1."""
    require("PIL", "documents")
    png = io.BytesIO()
    with opened_pdf(data, name) as document, closing(document[number - 1]) as page:
        scale = LONGEST_SIDE / max(page.get_size())
        with closing(page.render(scale=scale)) as bitmap:
            bitmap.to_pil().save(png, "PNG")
    return png.getvalue()


def _read_page(document: Any, index: int) -> tuple[str, bool]:
    """A page's text, and whether it is a scan: mostly a picture, with at most a few typed lines such as a footer."""
    raw = require("pypdfium2", "documents").raw
    with closing(document[index]) as page:
        buttons, is_form = _flatten_form(page, raw) if document.formenv else ([], False)
    with closing(document[index]) as page, closing(page.get_textpage()) as text_page:
        paths = list(page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1))
        directions = _words(text_page, [path.get_bounds() for path in paths], raw)
        buttons = buttons or _printed_boxes(paths, text_page, raw)
        pictured = sum(_area(each) for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
        written = sum((box.right - box.left) * box.height for boxes in directions.values() for box in boxes)
        is_scan = not written or pictured > max(10 * written, math.prod(page.get_size()) / 5)
    directions[0] += buttons
    blocks = [block for boxes in directions.values() for block in ([boxes] if is_form else _text_columns(boxes))]
    text = "\n".join(_lay_out(block) for block in blocks if block)
    text = valid_unicode(text)  # PDFium gives a rare letter as a pair of surrogates
    # PDFium marks a hyphen at a line's end. One before a small letter only broke a word; any other belongs to a code.
    return re.sub("[\x02\ufffe]\n?", lambda mark: "" if text[mark.end() :][:1].islower() else "-", text), is_scan


def _area(drawn: Any) -> float:
    """Of a picture on the page. It is a unit square that its own matrix, and those of the groups around it, stretch."""
    a, b, c, d, *_ = drawn.get_matrix().get()
    return float(abs(a * d - b * c) * (_area(drawn.container) if drawn.container else 1))


def _flatten_form(page: Any, raw: Any) -> tuple[list[Box], bool]:
    """Makes what was typed part of the page, in memory. Gives the boxes to tick, and whether there were any fields."""
    buttons, is_form, at = [], False, raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        field = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetFormFieldType(page.formenv, field)
        is_form |= raw.FPDF_FORMFIELD_CHECKBOX <= kind <= raw.FPDF_FORMFIELD_TEXTFIELD
        if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            raw.FPDFAnnot_GetRect(field, at)
            mark = "[x]" if raw.FPDFAnnot_IsChecked(page.formenv, field) else "[ ]"
            buttons.append(Box(mark, at.left, at.right, -(at.top + at.bottom) / 2, abs(at.top - at.bottom)))
            raw.FPDFAnnot_SetFlags(field, raw.FPDF_ANNOT_FLAG_HIDDEN)  # or its tick would be read as some letter
        raw.FPDFPage_CloseAnnot(field)
    page.flatten()
    return buttons, is_form


def _printed_boxes(paths: list[Any], text_page: Any, raw: Any) -> list[Box]:
    """The check boxes of a form that was saved without its fields: small squares, in which a mark may be drawn."""
    squares: list[Box] = []
    marks: list[Box] = []
    filled, outlined = ctypes.c_int(), ctypes.c_int()
    for path in paths:
        left, bottom, right, top = path.get_bounds()
        raw.FPDFPath_GetDrawMode(path, filled, outlined)
        if outlined and 5 < right - left < 18 and 5 < top - bottom < 18:
            box = Box("[ ]", left, right, -(top + bottom) / 2, top - bottom)
            is_square = raw.FPDFPath_CountSegments(path) == 5 and abs(right - left - box.height) < 1 and not filled
            (squares if is_square else marks).append(box)
            if is_square and text_page.get_text_bounded(left + 3, bottom + 3, right - 3, top - 3).strip():
                squares.pop()  # a letter is typed in it, and speaks for itself
    for box in squares:
        if any(mark.gap_to(box) < 0 and abs(mark.y - box.y) < box.height / 2 for mark in marks):
            box.text = "[x]"
    return squares


def _words(text_page: Any, drawn: list[tuple[float, ...]], raw: Any) -> dict[int, list[Box]]:
    """Runs of words in the order of drawing, by the quarter turns of their direction."""
    strokes = {
        (left, right, (bottom + top) / 2) for left, bottom, right, top in drawn if top - bottom < 3 < right - left
    }
    directions: dict[int, list[Box]] = {0: []}
    crop = text_page.page.get_bbox()
    space, baseline, x, y = "", 0.0, ctypes.c_double(), ctypes.c_double()
    for index in range(text_page.count_chars()):
        letter = chr(min(raw.FPDFText_GetUnicode(text_page, index), sys.maxunicode))
        if letter.isspace() or letter == "\0":
            space = " "
            continue
        left, bottom, right, top = text_page.get_charbox(index, loose=True)
        if right < crop[0] or top < crop[1] or left > crop[2] or bottom > crop[3]:
            continue
        raw.FPDFText_GetCharOrigin(text_page, index, x, y)
        middle, low, high = (left + right) / 2, y.value + 0.15 * (top - bottom), y.value + 0.4 * (top - bottom)
        if any(low < level < high and start < middle < end for start, end, level in strokes):
            letter = f"~~{letter}~~"
        # As complex numbers, points are turned by multiplying, until the letter is upright.
        turns = round(raw.FPDFText_GetCharAngle(text_page, index) / (math.pi / 2)) % 4
        one, other, origin = (complex(*at) * 1j**turns for at in ((left, bottom), (right, top), (x.value, y.value)))
        start, end = sorted([one.real, other.real])
        box = Box(letter, start, end, -(one + other).imag / 2, abs((one - other).imag))
        boxes = directions.setdefault(turns, [])
        is_figure = boxes and not any(map(str.isalpha, boxes[-1].text[-2:] + letter))
        reach = 1.1 if letter.islower() else 0.33 if is_figure else 0.6  # prose has wide spaces, and tables narrow ones
        if boxes and max(abs(box.y - boxes[-1].y) / 0.6, box.gap_to(boxes[-1]) / reach) < boxes[-1].height:
            rise = min(origin.imag - baseline, boxes[-1].y - box.y + 0.1 * box.height)
            boxes[-1].add(box, "^" if rise > 0.2 * boxes[-1].height else space)
        else:
            boxes.append(box)
        space, baseline = "", origin.imag
    return directions


def _text_columns(boxes: list[Box]) -> list[list[Box]]:
    """A new column of text begins where the drawing goes back up, to the right of some lines of prose."""
    columns: list[list[Box]] = [[]]
    for box in boxes:
        if columns[-1] and box.y < columns[-1][-1].y - 1.5 * box.height:
            beside = [each for each in columns[-1] if each.y > box.y - box.height]
            prose = [each.text for each in beside if len(each.text) > PROSE and each.right < box.left]
            if len(prose) > 2 and sum(map(len, prose)) > sum(len(each.text) for each in beside) / 2:
                columns.append([])
        columns[-1].append(box)
    return columns


def has_ocr() -> bool:
    return importlib.util.find_spec("rapidocr") is not None


def why_unread() -> str:
    return "OCR could read no text in it." if has_ocr() else NEEDS_OCR


def picture_text(data: bytes) -> str:
    """The text in a picture, whichever way up it is. Without the extra `ocr` there is none."""
    if not has_ocr():
        return ""
    pillow, texts = require("PIL.Image", "ocr"), []
    for frame in require("PIL.ImageSequence", "ocr").Iterator(pillow.open(io.BytesIO(data))):
        upright = require("PIL.ImageOps", "ocr").exif_transpose(frame).convert("RGBA")
        upright = upright.crop(
            (0, 0, *(max(side, max(upright.size) // 8) for side in upright.size))
        )  # OCR fails on a strip
        on_white = pillow.alpha_composite(pillow.new("RGBA", upright.size, "white"), upright)
        texts.append(_lay_out(_recognise(on_white.convert("RGB"))))
        if frame.format != "TIFF":  # whose frames are pages
            break
    return "\n".join(texts).strip()


def _recognise(picture: Any) -> list[Box]:
    """The picture is turned until its lines run across and are read with confidence."""
    for angle in (0, 90, 270, 180):
        with _ocr_lock:
            found = _ocr()(picture.rotate(angle, expand=True))
        if not getattr(found, "txts", None):
            break
        corners = [[complex(*point) for point in box] for box in found.boxes]
        along, down = (sum(box[corner] - box[0] for box in corners) for corner in (1, 3))
        if abs(along) > abs(down) and statistics.median(found.scores) > 0.9:
            level = [[point * abs(along) / along for point in box] for box in corners]  # a photo is seldom straight
            return [
                Box(text, a.real, c.real, (a + c).imag / 2, abs(d - a))
                for text, (a, _, c, d) in zip(found.txts, level, strict=True)
            ]
    return []


@functools.cache
def _ocr() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports to its maker unless told first
    settings = {"Global.log_level": "error", "Global.use_cls": False, "Global.text_score": 0}
    return require("rapidocr", "ocr").RapidOCR(params=settings | {"EngineConfig.onnxruntime.intra_op_num_threads": 1})


def _lay_out(boxes: list[Box]) -> str:
    """Lines of text from top to bottom, where those that share columns are the rows of a Markdown table."""
    groups: list[list[list[Box]]] = []
    for row in _rows(boxes):
        if groups and _continues(groups[-1], row):
            groups[-1].append(row)
        else:
            groups.append([row])
    return re.sub("~~( ?)~~", r"\1", "\n".join(map(_table, groups)))


def _rows(boxes: list[Box]) -> list[list[Box]]:
    lines: list[list[Box]] = []
    for box in sorted(boxes, key=lambda box: box.y):
        if not lines or box.y - lines[-1][0].y > min(box.height, lines[-1][0].height) / 2:
            lines.append([])
        lines[-1].append(box)
    rows = []
    for line in lines:
        line.sort(key=lambda box: box.left, reverse=any(RIGHT_TO_LEFT.search(box.text) for box in line))
        cells = line[:1]
        for box in line[1:]:
            if box.gap_to(cells[-1]) < box.height * (2.5 if LIST_MARK.fullmatch(cells[-1].text) else 0.1):
                cells[-1].add(box)
            else:
                cells.append(box)
        rows.append(cells)
    return rows


def _continues(table: list[list[Box]], row: list[Box]) -> bool:
    """A row that keeps to a table's columns may follow it after a wider space than one that does not."""
    fullest = max(reversed(table), key=len)
    fits = all(sum(cell.gap_to(other) < 0 for other in fullest) <= 1 for cell in row)
    is_label = len(row) == 1 and len(row[0].text) < PROSE
    lines_allowed = 2.5 * (fits or is_label) + 2 * (len(row) > 1)
    return len(fullest) > 1 and row[0].y - table[-1][0].y < lines_allowed * row[0].height


def _table(rows: list[list[Box]]) -> str:
    if sum(len(row) > 1 for row in rows) < 2:
        return "\n".join(" ".join(cell.text for cell in row) for row in rows)
    margin = min(row[0].right for row in rows if len(row) > 1)
    is_data = [row[0].left < margin and any(FIGURE.fullmatch(cell.text) for cell in row) for row in rows]
    header_rows = is_data.index(True) if any(is_data) else 1
    columns, lines = _columns(rows, header_rows), []
    for number, row in enumerate(rows):
        texts = [""] * len(columns)
        for cell in row:
            nearest = min(range(len(columns)), key=lambda place: cell.gap_to(columns[place]))
            under = [place for place, column in enumerate(columns) if cell.gap_to(column) < -cell.height / 2]
            under = under or [nearest]
            for place in under if number < header_rows and len(cell.text) < PROSE else under[:1]:
                texts[place] = f"{texts[place]} {cell.text}".strip()
        lines.append(f"| {' | '.join(texts)} |")
    return "\n".join(lines)


def _columns(rows: list[list[Box]], header_rows: int) -> list[Box]:
    """Ordinary rows and narrow cells come first, so that a cell over several columns does not make them one."""
    usual = statistics.mode(len(row) for row in rows if len(row) > 1)
    cells = [(cell, number) for number, row in enumerate(rows) for cell in row]
    cells.sort(key=lambda each: (each[1] < header_rows, len(rows[each[1]]) != usual, each[0].right - each[0].left))
    columns: list[tuple[Box, set[int]]] = []  # each with the numbers of its rows
    for cell, number in cells:
        under = [column for column in columns if cell.gap_to(column[0]) <= 0]
        if not under:
            columns.append((replace(cell), {number}))
        elif len(under) == 1:
            under[0][1].add(number)
            if number >= header_rows or max(under[0][1]) < header_rows:
                under[0][0].add(cell)
    # A heading on the left and its figures on the right don't stand over each other, but they share no row either.
    merged: list[Box] = []
    taken: set[int] = set()
    columns.sort(key=lambda column: column[0].left)
    all_have_headings = all(min(numbers) < header_rows for _, numbers in columns[1:])
    for column, numbers in columns:
        gap = column.gap_to(merged[-1]) / (column.height or 1) if merged else math.inf
        is_heading = bool(merged) and min(max(numbers), max(taken)) < header_rows
        is_word_of_heading = is_heading and all_have_headings and gap < 1.5
        if is_word_of_heading or (not numbers & taken and (gap < 1 or (is_heading and len(merged) > 1))):
            merged[-1].add(column)
            taken |= numbers
        else:
            merged.append(column)
            taken = numbers
    return merged
