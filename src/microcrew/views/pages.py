"""HTML from templates, in which every value is text unless it is marked otherwise."""

from __future__ import annotations

import os
import pathlib
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from microcrew.views import words
from microcrew.views.progress import COLOURS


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
    try:
        from mistune import HTMLRenderer, create_markdown
    except ImportError:  # the extra `markdown` brings it
        return Markup('<div style="white-space:pre-wrap">{}</div>').format(text)

    class Renderer(HTMLRenderer):
        def image(self, text: str, url: str, title: str | None = None) -> str:
            return self.link(text or "picture", url, title)

    to_html = create_markdown(hard_wrap=True, renderer=Renderer(escape=True), plugins=["table", "strikethrough"])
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
    environment.globals.update(count=words.count, dotted=words.dotted, COLOURS=COLOURS)
    return environment


def _harmless(value: Any) -> Any:
    return value if isinstance(value, Markup) else words.harmless(str(value))
