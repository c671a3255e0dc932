"""The terms by which a text is found: the stems of its words, and its codes, such as INV-2031-07, whole."""

from __future__ import annotations

import re
import unicodedata
import zlib

from microcrew.records.errors import require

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
