"""What a store needs from a database, and the tables that it keeps there. docs/reference/formats.md describes them."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from microcrew.errors import StoreError

T = TypeVar("T")

VERSION = 3
TABLES = (
    "CREATE TABLE runs (id TEXT PRIMARY KEY, crew TEXT, status TEXT, session TEXT, updated DOUBLE PRECISION,"
    " usage TEXT, attempt INTEGER, events INTEGER, ticket TEXT, opening TEXT, ending TEXT)",
    "CREATE TABLE calls (run TEXT, key TEXT, outcome TEXT, PRIMARY KEY (run, key))",
    "CREATE TABLE events (run TEXT, position INTEGER, event TEXT, PRIMARY KEY (run, position))",
    "CREATE TABLE turns (id {serial}, crew TEXT, session TEXT, run TEXT, said TEXT, answer TEXT, detail TEXT,"
    " UNIQUE (crew, session, run))",
    "CREATE TABLE pieces (id TEXT PRIMARY KEY, text TEXT)",
    "CREATE TABLE uses (run TEXT, piece TEXT, PRIMARY KEY (run, piece)) {keys_only}",
    "CREATE TABLE claims (place {serial}, ticket TEXT UNIQUE, name TEXT, driver TEXT, since DOUBLE PRECISION,"
    " stop INTEGER)",
    "CREATE TABLE notes (key TEXT PRIMARY KEY, run TEXT, note TEXT, updated DOUBLE PRECISION)",
    "CREATE INDEX runs_by_session ON runs (session, updated)",
    "CREATE INDEX turns_by_session ON turns (crew, session, id)",
    "CREATE INDEX runs_running ON runs (crew) WHERE status = 'running'",
    "CREATE INDEX turns_by_run ON turns (run)",
    "CREATE INDEX uses_by_piece ON uses (piece)",
    "CREATE INDEX notes_by_run ON notes (run)",
)


class Transaction(Protocol):
    """Takes SQL that every database understands, with `?` for each value."""

    def execute(self, statement: str, *values: Any) -> list[Any]: ...

    def change(self, statement: str, *values: Any) -> int:
        """How many rows the statement changed."""

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Wait for other transactions that have locked this name, and keep them out until this one ends."""

    def is_alive(self, driver: str, since: float) -> bool:
        """Whether the driver that made a claim at that time still has the database open."""


class Database(Protocol):
    """Any thread may use it. Every failure is a `StoreError`."""

    name: str  # for people, with no password
    driver: str  # what others know this process by, for as long as it has the database open

    def transact(self, work: Callable[[Transaction], T], *, writes: bool = True) -> T:
        """Do `work` as one transaction. It is done again if the connection breaks, so it must be safe to repeat."""

    def close(self) -> None: ...


def check_version(name: str, version: int) -> None:
    if version > VERSION:
        raise StoreError(f"The store {name} has format {version}, newer than {VERSION}. Upgrade microcrew.")


# Text that repeats is stored once: long JSON is cut into pieces, which are known by their content.

LONGEST_INLINE = 1024
SHORTEST_PIECE = 128
LONGEST_PIECE = 2048

_MARK = "\x01"  # begins a piece's id. JSON text holds no such character.
_REFERENCE = re.compile(_MARK + "(.{16})")
_LONG_STRING = re.compile(r'"([^"]{256,})')
_MIXER = 0xD1342543DE82EF959E3779B97F4A7C15BF58476D1CE4E5B9
_CUT = re.compile(rb"\x00[\x00-\x7f]")  # one place in 512
_IDS_AT_ONCE = 500


class Packer:
    """Packs the texts of one run, and remembers which pieces the store already holds for it."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._saved: set[str] = set()
        self._unsaved: dict[str, str] = {}

    def pack(self, text: str) -> str:
        """A short stand-in for a JSON text. A list of pieces that is still long is cut into pieces in its turn."""
        text = _LONG_STRING.sub(self._pack_string, text)
        while len(text) > LONGEST_INLINE:
            text = "".join(map(self._refer_to, _cut(text)))
        return text

    def save(self, sql: Transaction) -> None:
        """Call it in the transaction that writes the packed texts, and `mark_saved` once that has ended."""
        if not self._unsaved:
            return
        pieces = sorted(self._unsaved.items())  # in one order, so that two writers never wait for each other
        sql.lock("pieces", shared=True)
        sql.execute_many("INSERT INTO pieces VALUES (?, ?) ON CONFLICT DO NOTHING", pieces)
        uses = [(self._run_id, piece_id) for piece_id, _ in pieces]
        sql.execute_many("INSERT INTO uses VALUES (?, ?) ON CONFLICT DO NOTHING", uses)

    def mark_saved(self) -> None:
        self._saved.update(self._unsaved)
        self._unsaved.clear()

    def _pack_string(self, match: re.Match[str]) -> str:
        if match[1].startswith("data:"):  # an attachment, which repeats whole or not at all
            return '"' + self._refer_to(match[1])
        return '"' + "".join(map(self._refer_to, _cut(match[1])))

    def _refer_to(self, piece: str) -> str:
        piece_id = base64.b64encode(hashlib.blake2b(piece.encode(), digest_size=12).digest()).decode()
        if piece_id not in self._saved:
            self._unsaved[piece_id] = piece
        return _MARK + piece_id


def _cut(text: str) -> Iterator[str]:
    """Cut at places that the nearby characters choose, so that a passage is cut alike wherever it stands."""
    if len(text) <= LONGEST_INLINE // 2:
        yield text
        return
    # One multiplication makes each byte a hash of the 24 before it, far faster than a loop in Python could.
    low_bytes = text.encode() if text.isascii() else text.encode("utf-32-le")[::4]  # the first takes less memory
    hashes = (int.from_bytes(low_bytes, "little") * _MIXER).to_bytes(len(text) + 24, "little")
    start = 0
    while start < len(text):
        cut = _CUT.search(hashes, start + SHORTEST_PIECE, start + LONGEST_PIECE)
        end = cut.end() if cut else start + LONGEST_PIECE
        yield text[start:end]
        start = end


def unpack(sql: Transaction, texts: list[str]) -> list[str]:
    """The JSON texts that these stand for."""
    pieces: dict[str, str] = {}
    while wanted := {piece_id for text in texts if _MARK in text for piece_id in _REFERENCE.findall(text)}:
        missing = list(wanted - pieces.keys())
        for start in range(0, len(missing), _IDS_AT_ONCE):
            ids = missing[start : start + _IDS_AT_ONCE]
            pieces.update(sql.execute(f"SELECT id, text FROM pieces WHERE id IN ({','.join('?' * len(ids))})", *ids))
        texts = [_REFERENCE.sub(lambda match: pieces[match[1]], text) for text in texts]
    return texts


def delete_pieces(sql: Transaction, run_id: str) -> None:
    """Delete the pieces that no other run uses."""
    sql.lock("pieces")
    sql.execute(
        "DELETE FROM pieces WHERE id IN (SELECT piece FROM uses WHERE run = ?)"
        " AND NOT EXISTS (SELECT 1 FROM uses WHERE piece = pieces.id AND run <> ?)",
        run_id,
        run_id,
    )
    sql.execute("DELETE FROM uses WHERE run = ?", run_id)
