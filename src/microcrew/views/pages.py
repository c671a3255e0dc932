"""HTML from templates, in which every value is text unless it is marked otherwise."""

from __future__ import annotations

import os
import pathlib
import re
from bisect import bisect_left
from collections import Counter
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from microcrew._attachments import MAX_BYTES, Attachment
from microcrew._values import clip
from microcrew.views import words
from microcrew.views.progress import COLOURS

# A heading, a list, a quote, a table, code, a link, bold text or emphasis. An answer with none of them is no Markdown.
MARKDOWN = re.compile(
    r"^(#+ |[-*>] |1\. |\|)|`|\]\(|(?<![\w*])\*\*\S.*\*\*|(?<!\S)\*[A-Za-z][^*\n]*\w\*(?![\w*])",
    re.MULTILINE | re.ASCII,
)
# Markdown would take the marks in `2*3*4` and `__init__` for emphasis, and drop them.
NO_EMPHASIS = r"(?<=[A-Za-z0-9)\]])\*+(?=[A-Za-z0-9(\[])|__[a-z_]+__"


def render(template: str, package: str = "microcrew.views", /, **values: Any) -> str:
    """Fill a template from the `templates` folder of a package. It may extend `page.html`."""
    return _environment(package).get_template(template).render(values)


def write(page: str, path: str | os.PathLike[str]) -> pathlib.Path:
    target = pathlib.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, encoding="utf-8")
    return target


def markdown(text: str) -> Markup:
    """A model's answer as HTML. Its own tags stay text, and a picture is only a link, so nothing is fetched."""
    text = words.harmless(text)
    if not (MARKDOWN.search(text) and find_spec("mistune")):  # The extra `markdown` brings that.
        return Markup('<div style="white-space:pre-wrap">{}</div>').format(text)
    from mistune import HTMLRenderer, create_markdown

    class Renderer(HTMLRenderer):
        def image(self, text: str, url: str, title: str | None = None) -> str:
            return self.link(text or "picture", url, title)

    def keep_as_text(parser: Any, found: re.Match[str], state: Any) -> int:
        state.append_token({"type": "inline_html", "raw": found[0]})  # It is escaped, and never read for emphasis.
        return found.end()

    to_html = create_markdown(hard_wrap=True, renderer=Renderer(escape=True), plugins=["table", "strikethrough"])
    to_html.inline.register("no_emphasis", NO_EMPHASIS, keep_as_text, before="emphasis")
    return Markup(to_html(text))


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("microcrew.views")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_harmless,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in (markdown, words.duration, words.dollars, words.spent, words.one_line):
        environment.filters[function.__name__] = function
    environment.globals.update(count=words.count, dotted=words.dotted, words=words, COLOURS=COLOURS)
    return environment


def _harmless(value: Any) -> Any:
    return value if isinstance(value, Markup) else words.harmless(str(value))


# Keeping a page small: a long text or an attachment stands on it once, and is linked to from then on.

MIN_REPEAT = 1000  # A passage with fewer characters is shown again.
SAMPLE = 200  # A repeat is found by a piece of this length, and is shown up to the end of that.
MAX_TEXT, MAX_PAGE = 500_000, 3_000_000  # Characters.
EXCERPT = 400  # So much of each text is shown once the page is full.


class Passage(NamedTuple):
    """Text to show, and then how many characters are as in the earlier text of number `source`."""

    text: str
    repeated: int = 0
    source: int = 0


class Seen:
    """What a page has shown so far."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._first: dict[str, tuple[int, int]] = {}  # each sample's text and position
        self._last: dict[str, tuple[int, int]] = {}
        self._characters: Counter[str] = Counter()
        self._bytes = 0
        self._attachments: set[Attachment] = set()

    def text(self, text: str, rank: str) -> tuple[int, list[Passage]]:
        """The text's number, and its passages.

        Each rank has its own room on the page, so that what went well can't crowd out a failure. A `cause` of the
        run's failure is what the reader came for, so it is shown whole, with no link in place of a passage.
        """
        number = len(self._texts)
        longest = MAX_PAGE if rank == "cause" else MAX_TEXT
        text = clip(text, EXCERPT if self._characters[rank] > MAX_PAGE else longest)
        self._texts.append(text)
        passages = [Passage(text)] if rank == "cause" else self._passages(text)
        self._characters[rank] += sum(len(passage.text) for passage in passages)
        if len(text) >= MIN_REPEAT:
            for position in range(0, len(text) - SAMPLE, SAMPLE):
                sample = text[position : position + SAMPLE]
                self._last[sample] = (number, position)
                self._first.setdefault(sample, (number, position))
        return number, passages

    def attachment(self, attachment: Attachment) -> str:
        """Whether it is to be embedded `here`, stands `above`, or has `no room`."""
        if attachment in self._attachments:
            return "above"
        if self._bytes + len(attachment.data) > MAX_BYTES:
            return "no room"
        self._bytes += len(attachment.data)
        self._attachments.add(attachment)
        return "here"

    def _passages(self, text: str) -> list[Passage]:
        passages = []
        shown = position = 0
        while position + MIN_REPEAT <= len(text):
            sample = text[position : position + SAMPLE]
            if sample not in self._first:
                position += 1
                continue
            # The first place has the text itself. The last has most, where each prompt adds to the one before.
            places = (self._first[sample], self._last[sample])
            lengths = [_in_common(text, position, self._texts[number], start) for number, start in places]
            length = max(lengths)
            if length >= MIN_REPEAT:
                source, _ = places[lengths.index(length)]
                passages.append(Passage(text[shown : position + SAMPLE], length - SAMPLE, source))
                shown = position + length
            position += length
        return [*passages, Passage(text[shown:])]


def _in_common(text: str, position: int, other: str, start: int) -> int:
    """How many characters two texts have in common from those places on."""
    lengths = range(1, len(other) - start + 1)
    return bisect_left(lengths, True, key=lambda length: not text.startswith(other[start : start + length], position))
