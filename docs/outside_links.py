"""A hook for MkDocs. The site holds docs/ alone, so a link to the rest of the repository becomes that file's path."""

import posixpath
import re


def on_page_markdown(markdown, page, **_):
    def as_path(link):
        text, target = link.groups()
        path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.file.src_uri), target))
        if path.startswith("docs/"):
            return link[0]
        return f"`{path}`" if text.strip("`/") in path else f"{text} (`{path}`)"

    return re.sub(r"\[([^][]+)\]\((\.\./[^)#]*)[^)]*\)", as_path, markdown)
