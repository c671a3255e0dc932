"""The manual's samples run, its links lead somewhere, and its reference is whole."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.search_server import search_server

ROOT = Path(__file__).parents[1]


def read(*patterns):
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    return {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in files}


def markdown_cells(notebook):
    return "\n".join(
        "".join(cell["source"]) for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "markdown"
    )


PAGES = read("README.md", "docs/**/*.md")
PROSE = read("*.md", "docs/**/*.md", "benchmarks/**/*.md", "examples/**/README.md")
PROSE |= {name: markdown_cells(text) for name, text in read("notebooks/*.ipynb").items()}


def samples(text):
    blocks = re.findall(r"(<!-- not run: .*? -->\n)?^```python\n((?s:.*?))^```", text, re.MULTILINE)
    return "\n".join(code for skipped, code in blocks if not skipped)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if samples(text)))
def test_a_pages_samples_run(page, default_model, tmp_path, monkeypatch):
    (tmp_path / "sample.py").write_text(samples(PAGES[page]), encoding="utf-8")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with search_server() as site:
        monkeypatch.setenv("MICROCREW_SEARCH_URL", site.search_url)
        ran = subprocess.run([sys.executable, "sample.py"], cwd=tmp_path, capture_output=True, text=True, input="")
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", sorted(PROSE))
def test_a_pages_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", PROSE[page])
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_contents_list_every_page():
    pages = [page.removeprefix("docs/") for page in PAGES if not page.endswith("README.md")]
    assert [page for page in pages if f"({page})" not in PAGES["docs/README.md"]] == []


def test_the_readme_lists_every_page_of_the_guide():
    assert [page for page in PAGES if page.startswith("docs/guide/") and f"({page})" not in PAGES["README.md"]] == []


def test_no_page_installs_the_package_by_name_since_it_is_not_published():
    assert [page for page, text in PROSE.items() if re.search(r"pip install \W?microcrew", text)] == []


API = PAGES["docs/reference/api.md"]
DOCUMENTED = dict(re.findall(r"^::: (\S+)(?:\n +options: \{.*\bmembers: \[(.*)\]\})?", API, re.MULTILINE))
PUBLIC_MODULES = sorted({"microcrew.events", *(name.rpartition(".")[0] for name in DOCUMENTED)})
TABLES = PAGES["docs/reference/events.md"] + PAGES["docs/reference/results.md"]


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_the_api_page_has_everything_that_is_exported_but_events_and_errors_which_have_tables(name):
    module = importlib.import_module(name)
    documented = [pkgutil.resolve_name(path) for path in [*DOCUMENTED, *PUBLIC_MODULES]]
    left = [export for export in getattr(module, "__all__", []) if getattr(module, export) not in documented]
    tabled = [export for export in left if name == "microcrew.events" or export.endswith(("Error", "Timeout"))]
    assert left == [export for export in tabled if f"`{export}`" in TABLES]


def test_each_name_of_the_api_page_has_a_linked_line():
    assert [name for name in DOCUMENTED if f"- `{name}`: [" not in API] == []


def test_the_members_that_the_api_page_lists_exist():
    # MkDocs leaves out a member that it can't find, without a warning.
    listed = [(name, member) for name, members in DOCUMENTED.items() for member in re.findall(r"\w+", members)]
    assert [(name, member) for name, member in listed if member not in dir(pkgutil.resolve_name(name))] == []


def test_the_manual_and_the_examples_import_only_from_modules_that_the_reference_names():
    programs = [file.read_text(encoding="utf-8") for file in ROOT.glob("examples/**/*.py")]
    pages = [text for page, text in PAGES.items() if "architecture" not in page]  # that one is about the inside
    imported = re.findall(r"^from (microcrew[\w.]*) import", "\n".join(pages + programs), re.MULTILINE)
    assert set(imported) - set(PUBLIC_MODULES) == set()
