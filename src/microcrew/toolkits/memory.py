"""`Memory`: lasting facts, recalled by meaning."""

from __future__ import annotations

from pathlib import Path

from microcrew.errors import ToolError, require
from microcrew.toolkits.database import Database
from microcrew.toolkits.embedding import MAX_TOKENS, Embedder, unit_vectors
from microcrew.tools import tool

SCHEMA = "CREATE TABLE memories (id INTEGER PRIMARY KEY AUTOINCREMENT, fact TEXT NOT NULL UNIQUE, vector BLOB NOT NULL)"
LEAST_CLOSENESS = 0.15  # By cosine. That of unrelated sentences is near 0.


class Memory:
    """Facts in the SQLite file at `path`. `recall` gives up to `max_results` of them, the nearest first.

    Each identified user of a service has their own, unless `shared`.
    """

    def __init__(self, path: str | Path, *, max_results: int = 5, shared: bool = False) -> None:
        self._database, self._embedder = Database(path, "memories", 1, [SCHEMA], shared), Embedder("memory")
        self.max_results = max_results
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
        numpy, vector = require("numpy", "memory"), self._vector(query)
        with self._database.open() as db:
            saved = db.execute("SELECT fact, vector FROM memories ORDER BY id").fetchall()
        closeness = unit_vectors([row[1] for row in saved], "<f4") @ unit_vectors([vector], "<f4")[0]
        nearest = numpy.argsort(-closeness, kind="stable")[: self.max_results]
        facts = [saved[place][0] for place in nearest if closeness[place] > LEAST_CLOSENESS]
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
