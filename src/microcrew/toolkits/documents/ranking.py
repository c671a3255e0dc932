"""`Ranking`: the passages that best match a query, by BM25 and by cosine together.

It works on arrays in memory. SQLite's full-text search, or a product with every vector, would each take longer on a
large folder than the whole search may.
"""

from __future__ import annotations

import re
import unicodedata
import zlib
from typing import Any

import numpy as np

from microcrew.errors import require
from microcrew.toolkits.embedding import unit_vectors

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
        self.vectors = unit_vectors(packed, "<f2")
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


# The terms by which a text is found: the stems of its words, and its codes, such as INV-2031-07, whole.

COMMON = re.compile(
    r"a|about|an|and|any|are|as|at|be|been|but|by|can|could|did|do|does|for|from|had|has|have|how|i|if|in|is|it|its"
    r"|me|my|of|on|or|our|s|should|so|that|the|their|there|these|they|this|to|was|we|were|what|when|where|which|who"
    r"|why|will|with|would|you|your"
)
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese put no space between words
WORD = re.compile(rf"[^\W_{UNSPACED}]+")
PAIR = re.compile(rf"(?=([{UNSPACED}]{{2}}))")
JOINED = [re.compile(rf"{WORD.pattern}(?:[{marks}]{WORD.pattern})*") for marks in ("-_", "-_./:")]


def terms(text: str) -> list[int]:
    """Each term is a checksum. They are stored, so a change here needs a new version of the index."""
    text = _plain(text)
    words = [word for word in WORD.findall(text.casefold()) if not COMMON.fullmatch(word)]
    joined_codes = [_unify(code) for code in _codes(text) if not code.isalnum()]
    return _checksums([*words, *joined_codes, *PAIR.findall(text)])


def code_terms(text: str) -> list[int]:
    """Those of a text's terms that are codes."""
    return _checksums([_unify(code) for code in _codes(_plain(text))])


def _codes(text: str) -> set[str]:
    text = text.replace("-\n", "-")  # a code may be broken at a line's end
    found = {token for pattern in JOINED for token in pattern.findall(text)}
    return {token for token in found if len(token) >= 4 and _is_code(token)}


def _is_code(token: str) -> bool:
    digits = sum(map(str.isdigit, token))
    if not any(map(str.isalpha, token)):
        return digits >= 5  # fewer are a year or an amount
    return digits > 0 or "_" in token or token.isupper()


def _unify(code: str) -> str:
    """AB-12 and ab12 are one code, but 1-23 and 12-3 are two."""
    dashed = "-".join(WORD.findall(code.casefold()))
    return re.sub(r"(?<!\d)-|-(?!\d)", "", dashed)


def _plain(text: str) -> str:
    """Without accents, soft hyphens, ligatures and typographic hyphens."""
    if text.isascii():
        return text
    text = re.sub("[\u0300-\u036f\xad\u200b]", "", unicodedata.normalize("NFKD", text))
    return re.sub("[\u2010-\u2013\u2212]", "-", unicodedata.normalize("NFC", text))


def _checksums(words: list[str]) -> list[int]:
    stemmer = require("Stemmer", "documents").Stemmer("english", 0)  # a new one each time, as threads can't share it
    return [zlib.crc32(stem.encode()) for stem in stemmer.stemWords(words)]
