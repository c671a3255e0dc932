"""How well and how fast `Documents` searches.

    git clone https://github.com/oussbenk/cranfield-trec-dataset cranfield
    python benchmarks/documents.py cranfield [--only quality codes speed] [--keep FOLDER]

quality  nDCG@10 on the Cranfield collection, with a file for each abstract
codes    how many of 50 exact codes bring their own invoice first, among 500 invoices that differ in little else
speed    a search among 50,000 passages or more, in units of the time that embedding its query takes
"""

import argparse
import math
import random
import sqlite3
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

from microcrew.toolkits import Documents
from microcrew.toolkits.embedding import Embedder

COPIES = 34  # of the collection, to make 50,000 passages


class Cranfield:
    def __init__(self, folder):
        docs = ElementTree.fromstring(f"<all>{(folder / 'cran.all.1400.xml').read_text()}</all>")
        self.abstracts = {doc.findtext("docno").strip(): doc.findtext("text") for doc in docs}
        self.queries = [
            " ".join(top.findtext("title").split()) for top in ElementTree.parse(folder / "cran.qry.xml").getroot()
        ]
        self.relevant = defaultdict(set)  # by the query's place, from 1
        for line in (folder / "cranqrel.trec.txt").read_text().splitlines():
            query, _, abstract, grade = line.split()
            if int(grade) > 0:
                self.relevant[int(query)].add(abstract)


def indexed(folder, texts):
    """`Documents` on a folder with these files. What is kept from an earlier run is used again."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if not (folder / f"{name}.txt").exists():
            (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    documents = Documents(folder, folder.with_suffix(".db"))
    documents.search("start")
    return documents


def quality(cranfield, scratch):
    documents = indexed(scratch / "abstracts", cranfield.abstracts)
    scores = []
    for place, query in enumerate(cranfield.queries, 1):
        relevant = cranfield.relevant[place]
        files = list(dict.fromkeys(Path(passage.path).stem for passage in documents.search(query, 40)))[:10]
        gain = sum(1 / math.log2(rank + 2) for rank, name in enumerate(files) if name in relevant)
        scores.append(gain / sum(1 / math.log2(rank + 2) for rank in range(min(10, len(relevant)))))
    print(f"nDCG@10 over {len(scores)} queries: {statistics.mean(scores):.3f} (target: 0.41 or more)")


def codes(cranfield, scratch):
    chance = random.Random(1)
    shapes = ["INV-2031-{:04}", "E{:04}", "7731{:04}", "PO/31/{}/B", "sku_{}_xl"]
    every = [shapes[number % 5].format(number) for number in chance.sample(range(1, 700), 500)]
    goods = ["kettles", "paper", "cables", "chairs", "lamps"]
    texts = {
        f"invoice {chr(97 + place % 26)}{chr(97 + place // 26)}": (
            f"Invoice {code}. We delivered {chance.randint(1, 700)} boxes of {chance.choice(goods)}, "
            f"for {chance.randint(1, 700)} euros. Please pay within 30 days."
        )
        for place, code in enumerate(every)
    }
    documents = indexed(scratch / "invoices", texts)
    for question in ("{}", "How many boxes of lamps were delivered under {}?"):
        first = sum(f" {code}. " in documents.search(question.format(code))[0].text for code in every[:50])
        print(f"Codes found first, asked as {question.format('CODE')!r}: {first} of 50 (target: 50)")


def speed(cranfield, scratch):
    """The collection is copied until it is large. Copies share their vectors, which shortens only the indexing."""
    abstracts = list(cranfield.abstracts.values())
    layouts = {
        "books": ["\n\n".join(abstracts[start : start + 100]) for start in range(0, 1400, 100)],
        "notes": abstracts,
    }
    embedder = Embedder("documents")
    for name, texts in layouts.items():
        copies = {f"{copy} {place}": text for copy in range(COPIES) for place, text in enumerate(texts)}
        documents = indexed(scratch / name, copies)
        with closing(sqlite3.connect(scratch / f"{name}.db")) as db:
            (passages,) = db.execute("SELECT count(*) FROM passages").fetchone()
        print(f"{passages:,} passages in {len(copies):,} files (target: under 5 times)")
        short = [" ".join(query.split()[-4:-1]) for query in cranfield.queries]
        for label, queries, pause in [
            ("whole questions", cranfield.queries, 0),
            ("three words", short, 0),
            ("whole questions, seconds apart", cranfield.queries[:7], 2.1),
        ]:
            searching, embedding = [], []
            for query in queries:
                time.sleep(pause)
                embedder.embed("warm")
                embedding.append(cpu_time(embedder.embed, query))
                searching.append(cpu_time(documents.search, query))
            search, embed = statistics.median(searching), statistics.median(embedding)
            print(f"  {label}: {search / embed:.1f} times ({search * 1000:.1f} ms against {embed * 1000:.1f} ms)")


def cpu_time(work, query):
    started = time.process_time()
    work(query)
    return time.process_time() - started


def main():
    parts = {"quality": quality, "codes": codes, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cranfield", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files and their indexes for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            parts[name](Cranfield(args.cranfield), args.keep or Path(scratch))


if __name__ == "__main__":
    main()
