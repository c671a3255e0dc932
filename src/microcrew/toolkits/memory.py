"""`Memory`: lasting facts, recalled by meaning."""

from __future__ import annotations

import functools
import os
import threading
from pathlib import Path
from typing import Any

from microcrew.records.errors import ConfigError, ToolError, describe, require
from microcrew.toolkits.database import Table
from microcrew.tools.tool import tool

MODEL = "Xenova/all-MiniLM-L6-v2"  # part of the stored format: another model's vectors don't compare
MAX_TOKENS = 256  # what the model was made for
MAX_DISTANCE = 0.85  # by cosine; unrelated sentences lie near 1

_loading = threading.Lock()


class Memory:
    """Facts in the SQLite file at `path`. `recall` gives up to `max_results` of them, the nearest first."""

    def __init__(self, path: str | Path, *, max_results: int = 5) -> None:
        self._table = Table(path, "memories", 1, "fact TEXT NOT NULL UNIQUE, vector BLOB NOT NULL")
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
        vector = _embed(fact := fact.strip())
        with self._table.open() as db:
            db.execute("INSERT OR IGNORE INTO memories (fact, vector) VALUES (?, ?)", (fact, vector))
        return f"Remembered: {fact}"

    @tool
    def recall(self, query: str) -> str:
        """Look up facts that were saved earlier."""
        vector = _embed(query)
        with self._lock, self._table.open() as db:
            for row in db.execute("SELECT id, vector FROM memories WHERE id > ? ORDER BY id", (self._indexed,)):
                self._index.execute("INSERT INTO facts (rowid, vector) VALUES (?, ?)", row)
                self._indexed = row[0]
            search = "SELECT rowid, distance FROM facts WHERE vector MATCH ? AND k = ? ORDER BY distance"
            near = [
                n for n, distance in self._index.execute(search, (vector, self.max_results)) if distance < MAX_DISTANCE
            ]
            facts = [fact for n in near for (fact,) in db.execute("SELECT fact FROM memories WHERE id = ?", (n,))]
        return "\n".join(f"- {fact}" for fact in facts) or "Nothing is remembered about that."


@functools.cache
def _model() -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports to its maker unless told before import
    hub, tokenizers, onnx = (require(name, "memory") for name in ("huggingface_hub", "tokenizers", "onnxruntime"))
    files = []
    for name in ("tokenizer.json", "onnx/model_quantized.onnx"):
        try:
            files.append(hub.try_to_load_from_cache(MODEL, name) or hub.hf_hub_download(MODEL, name))
        except Exception as error:
            raise ConfigError(f"Memory needs the network once, to download {MODEL}. {describe(error)}") from error
    options = onnx.SessionOptions()
    options.intra_op_num_threads = 1  # enough for a sentence, and a local language model needs the cores
    return tokenizers.Tokenizer.from_file(files[0]).compile(), onnx.InferenceSession(files[1], options)


def _embed(text: str) -> bytes:
    """The mean of the text's token vectors, as 32-bit floats."""
    if not text.strip():
        raise ToolError("The text is empty. Give a sentence.")
    with _loading:
        tokenizer, session = _model()
    ids = tokenizer.encode(text, padding=None, truncation=None).ids
    if len(ids) > MAX_TOKENS:
        raise ToolError(
            f"The text has {len(ids):,} tokens, and the limit is {MAX_TOKENS}. Give one sentence at a time."
        )
    inputs = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "token_type_ids": [[0] * len(ids)]}
    return bytes(session.run(None, inputs)[0][0].mean(axis=0).astype("<f4"))
