"""The small model that turns a text into a vector, for `Memory` and `Documents`."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from microcrew.errors import ConfigError, describe, require

MODEL = "Xenova/all-MiniLM-L6-v2"  # part of the stored formats: another model's vectors don't compare
DIMENSIONS = 384
MAX_TOKENS = 256  # what the model was made for

_loading = threading.Lock()


class Embedder:
    """The model, which a process loads once, at its first use. `extra` is what to install if a library is missing."""

    def __init__(self, extra: str) -> None:
        self.extra = extra

    def tokens(self, text: str) -> list[int]:
        tokenizer, _ = self._model()
        return list(tokenizer.encode(text, padding=None, truncation=None).ids)

    def embed(self, text: str) -> Any:
        """The mean of the vectors of the text's first `MAX_TOKENS` tokens, as a NumPy array."""
        _, session = self._model()
        *tokens, end = self.tokens(text)
        ids = [*tokens[: MAX_TOKENS - 1], end]
        inputs = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "token_type_ids": [[0] * len(ids)]}
        return session.run(None, inputs)[0][0].mean(axis=0)

    def _model(self) -> tuple[Any, Any]:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports to its maker unless told first
        with _loading:
            return _load(*(require(name, self.extra) for name in ("huggingface_hub", "tokenizers", "onnxruntime")))


@functools.cache
def _load(hub: Any, tokenizers: Any, onnx: Any) -> tuple[Any, Any]:
    files = []
    for name in ("tokenizer.json", "onnx/model_quantized.onnx"):
        try:
            files.append(hub.try_to_load_from_cache(MODEL, name) or hub.hf_hub_download(MODEL, name))
        except Exception as error:
            raise ConfigError(
                f"Search by meaning needs the network once, to download {MODEL}. {describe(error)}"
            ) from error
    options = onnx.SessionOptions()
    options.intra_op_num_threads = 1  # enough for a passage, and a local language model needs the cores
    return tokenizers.Tokenizer.from_file(files[0]).compile(), onnx.InferenceSession(files[1], options)


def unit_vectors(stored: list[bytes], number_type: str) -> Any:
    """Vectors as SQLite keeps them, as the rows of a NumPy matrix. The product of two rows is their cosine."""
    numpy = require("numpy", "memory")
    matrix = numpy.frombuffer(b"".join(stored), number_type).reshape(-1, DIMENSIONS).astype("f4")
    matrix /= numpy.linalg.norm(matrix, axis=1, keepdims=True)
    return matrix
