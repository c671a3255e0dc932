"""Whether the passage that `Documents` finds holds a table's value in the right row and under the right heading.

    git clone https://github.com/camelot-dev/camelot
    python benchmarks/document_tables.py camelot/tests/files/tabula/icdar2013-dataset/competition-dataset-us

The folder has the PDFs of the ICDAR 2013 table competition, each with the cells that its makers marked. A question is a
column's heading and a row's label, drawn at random. With --scans its page is made into a slightly tilted JPEG.
"""

import argparse
import random
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pypdfium2

from microcrew.toolkits import Documents


def plain(text):
    return re.sub(r"\W", "", text).lower()


def questions(truth):
    """Each page, label, heading and figure, where no other cell of the file has that label and that heading."""
    found = []
    for region in ElementTree.parse(truth).iter("region"):
        cells = {
            (int(cell.get("start-row")), int(cell.get("start-col"))): " ".join((cell.findtext("content") or "").split())
            for cell in region.iter("cell")
        }
        figures = [place for place, text in cells.items() if re.fullmatch(r"\W*\d[\d\W]*", text)]
        left = min((column for _, column in cells), default=0)
        labelled = [(row, column) for row, column in figures if re.search(r"[^\W\d]{3}", cells.get((row, left), ""))]
        top = max(min((row for row, _ in labelled), default=0), 1)
        for row, column in labelled:
            above = [cells[each, column] for each in range(top) if (each, column) in cells]
            if row >= top and above and re.search(r"[^\W\d]{3}|\d{4}", above[-1]):
                found.append((int(region.get("page")), cells[row, left], above[-1], cells[row, column]))
    asked = Counter(question[1:3] for question in found)
    return [question for question in found if asked[question[1:3]] == 1]


def holds(text, label, heading, figure):
    """A label or a heading that is broken over lines may stand in the rows around."""
    rows = [[plain(cell) for cell in line.split("|")] for line in text.splitlines() if line.startswith("|")]
    for number, row in enumerate(rows):
        alike = [other for other in rows[:number] if len(other) == len(row)]
        near = "".join(other[1] for other in rows[max(number - 3, 0) : number + 4])
        own = next(filter(None, row), "")
        in_row = plain(label) in "".join(row) or (plain(label) in near and (not row[1] or own in plain(label)))
        for column, cell in enumerate(row):
            if in_row and cell == plain(figure) and plain(heading) in "".join(other[column] for other in alike):
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scans", type=int, default=0, metavar="N", help="ask about N files, as scans")
    parser.add_argument("--each", type=int, default=3, help="questions from each file")
    parser.add_argument("--first", default="us-021", help="the first file; the reader was tuned on those before it")
    args, chance, asked = parser.parse_args(), random.Random(1), []
    with tempfile.TemporaryDirectory() as scratch:
        for truth in sorted(args.folder.glob("*-str.xml")):
            pdf, possible = truth.with_name(truth.name.replace("-str.xml", ".pdf")), questions(truth)
            if pdf.stem < args.first or not (pdf.exists() and possible) or 0 < args.scans <= len(asked):
                continue
            asked += chance.sample(possible, min(1 if args.scans else args.each, len(possible)))
            if args.scans:
                page = pypdfium2.PdfDocument(pdf)[asked[-1][0] - 1].render(scale=150 / 72).to_pil()
                page.convert("L").rotate(0.7, 3, fillcolor="white").save(Path(scratch, f"{pdf.stem}.jpg"), quality=60)
            else:
                shutil.copy(pdf, scratch)
        documents, first, among_five = Documents(scratch, Path(scratch, ".index.db")), 0, 0
        for _, label, heading, figure in asked:
            passages = documents.search(f"What is the {heading} of {label}?")
            right = [holds(passage.text, label, heading, figure) for passage in passages]
            first, among_five = first + any(right[:1]), among_five + any(right)
            if not any(right):
                print(f"Missed: {label} / {heading} / {figure}")
    print(f"Of {len(asked)} questions, {among_five} are right in the tool's five passages, and {first} in the first.")


if __name__ == "__main__":
    main()
