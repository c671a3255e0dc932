"""`Index`: a folder's passages and their vectors in a SQLite file, kept in step with the folder."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from microcrew._pages import NEEDS_OCR, has_ocr
from microcrew.errors import require
from microcrew.toolkits.database import Database
from microcrew.toolkits.documents.ranking import Ranking, pack_terms, pack_vector
from microcrew.toolkits.documents.reading import Passage, Stamp, read_passages
from microcrew.toolkits.embedding import Embedder

T = TypeVar("T")
U = TypeVar("U")

VERSION = 1
SCHEMA = [
    "CREATE TABLE documents (path TEXT PRIMARY KEY, stamp TEXT NOT NULL, problem TEXT NOT NULL)",
    "CREATE TABLE passages (path TEXT NOT NULL, page INTEGER, text TEXT NOT NULL, terms BLOB, digest BLOB)",
    "CREATE INDEX passages_by_path ON passages (path)",
    # By the digest of the text, so that a file that is renamed, copied or partly edited pays for what is new alone.
    "CREATE TABLE passage_vectors (digest BLOB PRIMARY KEY, vector BLOB NOT NULL)",
]
READER = 2  # part of each file's stamp: raise it when files would be read better, and they are read again
SAVE_EVERY = 0.5  # seconds of work, which is all that an interrupt loses


@dataclass(frozen=True)
class Contents:
    """All that a search needs, as it was when the files had these `stamps`."""

    stamps: dict[str, Stamp]
    problems: list[str]
    passages: list[Passage]
    ranking: Ranking | None

    def best(self, query: str, vector: Any, k: int) -> list[Passage]:
        places = self.ranking.best(query, vector, k) if self.ranking else []
        return [self.passages[place] for place in places]


class Index:
    def __init__(self, file: str | Path, root: Path, embedder: Embedder) -> None:
        self.database, self.root, self.embedder = Database(file, "documents", VERSION, SCHEMA), root, embedder

    def update(self, stamps: dict[str, Stamp]) -> Contents:
        """Bring the file in step with a listing of the folder, and load it."""
        while True:
            self._read_changed(stamps)
            self._embed_new()
            with self.database.open() as db:
                problems = db.execute("SELECT problem FROM documents WHERE problem != '' ORDER BY path").fetchall()
                rows = db.execute(
                    "SELECT path, page, text, terms, vector FROM passages LEFT JOIN passage_vectors USING (digest) "
                    "ORDER BY path, passages.rowid"
                ).fetchall()
            vectors = [row[4] for row in rows]
            if all(vectors):  # else another process has added passages meanwhile
                ranking = Ranking([row[3] for row in rows], vectors) if rows else None
                return Contents(stamps, [row[0] for row in problems], [Passage(*row[:3]) for row in rows], ranking)

    def _read_changed(self, stamps: dict[str, Stamp]) -> None:
        with self.database.open() as db:
            if has_ocr():
                db.execute("UPDATE documents SET stamp = '' WHERE instr(problem, ?)", (NEEDS_OCR,))
            known = dict(db.execute("SELECT path, stamp FROM documents"))
            gone = [(path,) for path in known.keys() - map(_storable, stamps)]
            db.executemany("DELETE FROM documents WHERE path = ?", gone)
            db.executemany("DELETE FROM passages WHERE path = ?", gone)
        changed = [path for path in sorted(stamps) if known.get(_storable(path)) != f"{READER} {stamps[path]}"]

        def read(path: str) -> tuple[str, str, str, list[Passage]]:
            try:
                passages, problem = read_passages(self.root, path, self.embedder)
            except OSError as error:  # with no stamp it is tried again, since the cause may pass
                return _storable(path), "", _storable(f"{path} can't be read: {error.strerror}."), []
            return _storable(path), f"{READER} {stamps[path]}", _storable(problem), passages

        for batch in _in_batches(read, changed, f"Reading {self.root.name}", "files"):
            with self.database.open() as db:
                for path, stamp, problem, passages in batch:
                    db.execute("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", (path, stamp, problem))
                    db.execute("DELETE FROM passages WHERE path = ?", (path,))
                    db.executemany("INSERT INTO passages VALUES (?, ?, ?, ?, ?)", map(_row, passages))

    def _embed_new(self) -> None:
        with self.database.open() as db:
            db.execute("DELETE FROM passage_vectors WHERE digest NOT IN (SELECT digest FROM passages)")
            new = dict(
                db.execute("SELECT digest, text FROM passages WHERE digest NOT IN (SELECT digest FROM passage_vectors)")
            )

        def embed(digest: bytes) -> tuple[bytes, bytes]:
            return digest, pack_vector(self.embedder.embed(new[digest]))

        for batch in _in_batches(embed, list(new), f"Indexing {self.root.name}", "passages"):
            with self.database.open() as db:
                db.executemany("INSERT OR IGNORE INTO passage_vectors VALUES (?, ?)", batch)


def _in_batches(work: Callable[[T], U], items: list[T], title: str, unit: str) -> Iterator[list[U]]:
    """The results of some work on each item, a batch whenever it is time to save, with a progress bar on stderr."""
    if not items:
        return
    batch, saved = [], time.monotonic()
    for item in require("tqdm", "documents").tqdm(items, title, unit=f" {unit}", mininterval=1):
        batch.append(work(item))
        if time.monotonic() - saved > SAVE_EVERY:
            yield batch
            batch, saved = [], time.monotonic()
    yield batch


def _row(passage: Passage) -> tuple[object, ...]:
    path = _storable(passage.path)
    terms = pack_terms(f"{Path(path).stem}\n{passage.text}")  # people ask for a document by its name, too
    return path, passage.page, passage.text, terms, hashlib.blake2b(passage.text.encode(), digest_size=16).digest()


def _storable(path: str) -> str:
    """A file's name need not be valid UTF-8, but what SQLite stores must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
