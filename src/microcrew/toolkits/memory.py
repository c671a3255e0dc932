"""`Memory`: lasting facts, recalled by meaning."""

from __future__ import annotations

import threading
from pathlib import Path

from microcrew.errors import ToolError, require
from microcrew.toolkits.database import Database
from microcrew.toolkits.embedding import MAX_TOKENS, Embedder
from microcrew.tools import tool

SCHEMA = "CREATE TABLE memories (id INTEGER PRIMARY KEY AUTOINCREMENT, fact TEXT NOT NULL UNIQUE, vector BLOB NOT NULL)"
MAX_DISTANCE = 0.85  # by cosine; unrelated sentences lie near 1


class Memory:
    """Facts in the SQLite file at `path`. `recall` gives up to `max_results` of them, the nearest first."""

    def __init__(self, path: str | Path, *, max_results: int = 5) -> None:
        self._database, self._embedder = Database(path, "memories", 1, [SCHEMA]), Embedder("memory")
        # Many builds of Python's own sqlite3 can't load an extension, so the index is apsw's. It stays in memory,
        # because two copies of SQLite in one process would break each other's locks on a file.
        self._index = require("apsw", "memory").Connection(":memory:")
        self._index.enable_load_extension(True)
        self._index.load_extension(require("sqlite_vec", "memory").loadable_path())
        self._index.execute("CREATE VIRTUAL TABLE facts USING vec0(vector float[384] distance_metric=cosine)")
        self._indexed, self._lock, self.max_results = 0, threading.Lock(), max_results
        self.tools = [self.remember, self.recall]

    @tool
    def remember(self, fact: str) -> str:
        """Save a fact for later, as one full sentence."""
        fact = fact.strip()
        vector = self._vector(fact)
        with self._database.open() as db:
            db.execute("INSERT OR IGNORE INTO memories (fact, vector) VALUES (?, ?)", (fact, vector))
        return f"Remembered: {fact}"

    @tool
    def recall(self, query: str) -> str:
        """Look up facts that were saved earlier."""
        vector = self._vector(query)
        with self._lock, self._database.open() as db:
            for row in db.execute("SELECT id, vector FROM memories WHERE id > ? ORDER BY id", (self._indexed,)):
                self._index.execute("INSERT INTO facts (rowid, vector) VALUES (?, ?)", row)
                self._indexed = row[0]
            search = "SELECT rowid, distance FROM facts WHERE vector MATCH ? AND k = ? ORDER BY distance"
            near = [
                n for n, distance in self._index.execute(search, (vector, self.max_results)) if distance < MAX_DISTANCE
            ]
            facts = [fact for n in near for (fact,) in db.execute("SELECT fact FROM memories WHERE id = ?", (n,))]
        return "\n".join(f"- {fact}" for fact in facts) or "Nothing is remembered about that."

    def _vector(self, text: str) -> bytes:
        if not text.strip():
            raise ToolError("The text is empty. Give a sentence.")
        count = len(self._embedder.tokens(text))
        if count > MAX_TOKENS:
            raise ToolError(
                f"The text has {count:,} tokens, and the limit is {MAX_TOKENS}. Give one sentence at a time."
            )
        return bytes(self._embedder.embed(text).astype("<f4"))
