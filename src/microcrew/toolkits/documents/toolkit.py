"""`Documents`: the passages of a folder's documents that answer a query, each with its file and page."""

from __future__ import annotations

import hashlib
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from microcrew._values import valid_unicode
from microcrew.errors import ConfigError, ToolError, require
from microcrew.toolkits.documents.reading import LARGE, Listing, Passage
from microcrew.toolkits.embedding import Embedder
from microcrew.toolkits.files import Folder
from microcrew.tools import tool

if TYPE_CHECKING:
    from microcrew.toolkits.documents.index import Contents

MAX_PROBLEMS_TOLD = 5


class Documents:
    """The text, PDF and Office files under `folder`, and with the extra `ocr` its scans and pictures.

    `index` is the SQLite file that holds their passages, by default in the user's cache. Each search first brings it
    in step with the folder.
    """

    def __init__(self, folder: str | Path, index: str | Path | None = None) -> None:
        for library in ("numpy", "Stemmer", "semantic_text_splitter"):
            require(library, "documents")
        from microcrew.toolkits.documents.index import Index  # only now, since it imports NumPy

        self._folder = Folder(folder)
        root = self._folder.root
        if not root.is_dir():
            raise ConfigError(f"There is no folder {root}. Give Documents the folder that holds the files.")
        self._embedder = Embedder("documents")
        self._index = Index(index or _default_index(root), root, self._embedder)
        self._lock = threading.Lock()
        self._listing: Listing | None = None
        self._contents: Contents | None = None
        self._problems: list[str] = []
        self.tools = [self.search_documents]

    def search(self, query: str, k: int = 5) -> list[Passage]:
        """Up to `k` passages, the best first. There are none if nothing in the folder is related to the query."""
        if not (isinstance(query, str) and query.strip()):
            raise ToolError("The query is empty. Give a question, or a few words to search for.")
        if not (isinstance(k, int) and k >= 1):
            raise ToolError(f"`k` is how many passages to give, from 1 up, not {k!r}.")
        query = valid_unicode(query)
        vector = self._embedder.embed(query)
        with self._lock:
            if self._listing and self._contents and self._listing.is_current():
                found = self._contents.best(query, vector, k)
                if not self._listing.has_changed(passage.path for passage in found):
                    return found
            return self._follow_folder().best(query, vector, k)

    @tool(timeout=None)  # the first search of a large folder indexes it
    def search_documents(self, query: str) -> str:
        """Search the documents. Gives the best passages, each under its file and page.

        Args:
            query: A question, some words or an exact code.
        """
        parts = [str(passage) for passage in self.search(query)] or ["The documents hold nothing about that."]
        parts += [f"Not searched: {problem}" for problem in self._problems[:MAX_PROBLEMS_TOLD]]
        if len(self._problems) > MAX_PROBLEMS_TOLD:
            parts.append(f"Not searched: {len(self._problems) - MAX_PROBLEMS_TOLD} more files, in whole or in part.")
        return "\n\n".join(parts)

    def _follow_folder(self) -> Contents:
        self._listing = None  # so that an update that is interrupted is taken up again
        was_large = self._contents is not None and len(self._contents.stamps) > LARGE
        listing = Listing(self._folder, self._index.database.path.resolve(), watch=was_large)
        if self._contents is None or self._contents.stamps != listing.stamps:
            self._contents = self._index.update(listing.stamps)
        self._listing = listing
        told, self._problems = set(self._problems), [*listing.problems, *self._contents.problems]
        for problem in self._problems:
            if problem not in told:
                warnings.warn(f"Not searched: {problem}", stacklevel=3)
        return self._contents


def _default_index(root: Path) -> Path:
    cache: Path = require("platformdirs", "documents").user_cache_path("microcrew") / "documents"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # an index holds the documents' whole text
    return cache / f"{hashlib.blake2b(bytes(root), digest_size=8).hexdigest()}.db"
