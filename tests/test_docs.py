"""The manual's samples run, its links lead somewhere, and its reference is whole."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.search_server import search_server

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
PAGES["README.md"] = (ROOT / "README.md").read_text(encoding="utf-8")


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


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_pages_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", PAGES[page])
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in PAGES["README.md"]] == []


REFERENCE = " ".join(re.findall(r"`(.*?)`", PAGES["docs/api.md"]))  # its code alone, since `step` is a word too
PUBLIC_MODULES = sorted({"microcrew", *re.findall(r"\bmicrocrew(?:\.[a-z]\w*)+\b(?!\()", REFERENCE)})


def in_the_reference(name):
    return name in re.findall(r"\w+", re.sub(r"\bmicrocrew(\.[a-z]\w*)+\b(?!\()", "", REFERENCE))


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_names_everything_that_is_exported(module):
    exported = getattr(importlib.import_module(module), "__all__", [])
    assert [name for name in exported if not in_the_reference(name) and f"{module}.{name}" not in PUBLIC_MODULES] == []


def test_the_manual_and_the_examples_import_only_from_modules_that_the_reference_names():
    programs = [file.read_text(encoding="utf-8") for file in ROOT.glob("examples/**/*.py")]
    pages = [text for page, text in PAGES.items() if page != "docs/architecture.md"]  # that one is about the inside
    imported = re.findall(r"^from (microcrew[\w.]*) import", "\n".join(pages + programs), re.MULTILINE)
    assert set(imported) - set(PUBLIC_MODULES) == set()
