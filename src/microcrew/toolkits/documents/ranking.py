"""`Ranking`: the passages that best match a query, by BM25 and by cosine together.

It works on arrays in memory. SQLite's full-text search, or a product with every vector, would each take longer on a
large folder than the whole search may.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from microcrew.toolkits.documents.words import code_terms, terms
from microcrew.toolkits.embedding import DIMENSIONS

K1, B = 1.2, 0.75  # BM25's usual settings
CANDIDATES = 300  # that words and meaning each put forward to be scored by both
MIN_COSINE = 0.15  # under it, a passage that shares no word with the query is unrelated
RARE = 20  # passages; a code that is in more, such as the firm's own number, singles none out


def pack_vector(vector: Any) -> bytes:
    return bytes((vector / np.linalg.norm(vector)).astype("<f2"))


def pack_terms(text: str) -> bytes:
    return bytes(np.array(terms(text), "<u4"))


class Ranking:
    """Made from each passage's packed terms and vector. A passage is known by its place in those lists."""

    def __init__(self, packed_terms: list[bytes], packed_vectors: list[bytes]) -> None:
        self.words, self.meaning = _Words(packed_terms), _Meaning(packed_vectors)

    def best(self, query: str, vector: Any, k: int) -> list[int]:
        count = max(CANDIDATES, k)
        vector = vector / np.linalg.norm(vector)
        bm25 = self.words.scores(terms(query))
        with_codes = self.words.with_rare(code_terms(query))
        matching = np.flatnonzero(bm25)
        by_words = matching[_largest(bm25[matching], count)]
        candidates = np.unique(np.concatenate([by_words, self.meaning.near(vector, count), with_codes]))

        bm25, cosines = bm25[candidates], self.meaning.cosines(vector, candidates)
        scores = _scaled(bm25) + _scaled(cosines)
        # The model can't tell one code from the next, so a passage with the very code outranks all without it.
        np.add.at(scores, np.searchsorted(candidates, with_codes), 2)
        related = (bm25 > 0) | (cosines >= MIN_COSINE)
        order = np.argsort(-scores[related], kind="stable")
        return list(candidates[related][order[:k]])


class _Words:
    """An inverted index: each pair of a term and a passage that has it, in the order of the terms."""

    def __init__(self, packed: list[bytes]) -> None:
        lengths = np.array([len(each) // 4 for each in packed])
        every_term = np.frombuffer(b"".join(packed), "<u4").astype(np.uint64)
        every_place = np.repeat(np.arange(len(packed), dtype=np.uint64), lengths)
        pairs, counts = np.unique(every_term << 32 | every_place, return_counts=True)
        self.size = len(packed)
        self.terms = (pairs >> 32).astype(np.uint32)
        self.places = (pairs & 0xFFFFFFFF).astype(np.int32)
        damping = K1 * (1 - B + B * lengths / (lengths.mean() or 1))
        self.weights = (counts / (counts + damping[self.places])).astype(np.float32)

    def scores(self, query: list[int]) -> Any:
        scores = np.zeros(self.size, np.float32)
        for term in set(query):
            span = self._span(term)
            having = span.stop - span.start
            rarity = np.log1p((self.size - having + 0.5) / (having + 0.5), dtype=np.float32)
            np.add.at(scores, self.places[span], rarity * self.weights[span])
        return scores

    def with_rare(self, query: list[int]) -> Any:
        """The passages that have one of these terms, if few have it. A passage comes once for each."""
        having = [self.places[self._span(term)] for term in set(query)]
        return np.array([place for places in having if len(places) <= RARE for place in places], np.int64)

    def _span(self, term: int) -> slice:
        key = np.uint32(term)
        return slice(self.terms.searchsorted(key, "left"), self.terms.searchsorted(key, "right"))


class _Meaning:
    """The vectors, and a sketch of each in 384 bits: on which side of the mean it lies in each dimension."""

    def __init__(self, packed: list[bytes]) -> None:
        self.vectors = np.frombuffer(b"".join(packed), "<f2").reshape(-1, DIMENSIONS).astype(np.float32)
        self.mean = self.vectors.mean(axis=0)
        self.sketches = np.ascontiguousarray(self._sketch(self.vectors).T)

    def near(self, vector: Any, count: int) -> Any:
        """Roughly the nearest passages: those whose sketches have most bits in common with the vector's."""
        same_bits = np.bitwise_count(self.sketches ^ ~self._sketch(vector)[:, None])
        return _largest(same_bits.sum(axis=0, dtype=np.int32), count)

    def cosines(self, vector: Any, places: Any) -> Any:
        return np.einsum("pd,d->p", self.vectors[places], vector)  # `@` would wake a thread on every core

    def _sketch(self, vectors: Any) -> Any:
        return np.packbits(vectors > self.mean, axis=-1).view(np.uint64)


def _largest(values: Any, count: int) -> Any:
    """The places of the `count` largest values, in no order."""
    if len(values) <= count:
        return np.arange(len(values))
    return np.argpartition(values, -count)[-count:]


def _scaled(scores: Any) -> Any:
    """As shares of the best, so that words and meaning weigh the same."""
    return np.maximum(scores, 0) / max(scores.max(), 1e-6)
