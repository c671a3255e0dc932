import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from microcrew import ToolError
from microcrew.toolkits import Files
from tests.documents import pdf


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def test_text_is_written_as_utf8_then_listed_and_read(tmp_path):
    files = Files(tmp_path / "new")
    assert files.list_files() == "The folder is empty."
    files.write_file.run(path="notes/sea.txt", text="Café → 🌊\n")
    assert (tmp_path / "new/notes/sea.txt").read_bytes() == "Café → 🌊\n".encode()
    assert (files.list_files(), files.list_files("notes")) == ("notes/", "notes/sea.txt")
    assert files.read_file("notes/sea.txt") == "Café → 🌊\n"


@pytest.mark.parametrize(
    "path",
    ["../root2/a.txt", "{outside}/a.txt", "door/a.txt", "door/new.txt", "link", "dangling", ".env", "env", "a\0"],
)
def test_no_path_leads_out_of_the_root_or_to_a_hidden_file(root, path):
    (outside := root.with_name("root2")).mkdir()
    for secret in (outside / "a.txt", root / ".env"):
        secret.write_text("secret")
    for name, target in {"door": outside, "link": outside / "a.txt", "dangling": outside / "b", "env": ".env"}.items():
        (root / name).symlink_to(target)
    files, path = Files(root), path.format(outside=outside)
    for use in (files.read_file, files.list_files, lambda path: files.write_file(path, "changed")):
        with pytest.raises(ToolError, match="hidden or outside"):
            use(path)
    assert [file.read_text() for file in (*outside.iterdir(), root / ".env")] == ["secret", "secret"]
    assert files.list_files() == "The folder is empty."


def test_a_link_within_the_root_is_followed_and_the_file_keeps_its_mode(root):
    (root / ".profile").write_text("old")
    (root / ".profile").chmod(0o600)
    (root / "link").symlink_to(".profile")
    Files(root, hidden=True).write_file("link", "new")
    assert ((root / ".profile").read_text(), (root / ".profile").stat().st_mode & 0o777) == ("new", 0o600)


def test_a_reader_never_sees_half_a_write(root):
    files, texts = Files(root), [letter * 10_000 for letter in "abcd"]

    def write_and_read(text):
        files.write_file("shared.txt", text)
        return files.read_file("shared.txt")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, texts * 10)) <= set(texts)
    assert os.listdir(root) == ["shared.txt"]


def test_a_write_that_fails_keeps_the_old_text(root, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (root / "a.txt").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ToolError, match="No space left"):
        Files(root).write_file("a.txt", "new")
    assert [file.read_text() for file in root.iterdir()] == ["old"]


def test_a_long_file_comes_in_parts(root):
    (root / "long.txt").write_text("a" * 12_000 + "end")
    assert Files(root).read_file("long.txt").endswith("a\n[Part 1 of 2. Call again with part=2 for more.]")
    assert Files(root).read_file("long.txt", part=2) == "end\n[Part 2 of 2.]"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_as_the_cause_and_can_be_set(root, encoding):
    (root / "a.txt").write_text("Café", encoding)
    with pytest.raises(ToolError, match="Save it as UTF-8"):
        Files(root).read_file("a.txt")
    assert Files(root, encoding=encoding).read_file("a.txt") == "Café"


def test_a_missing_or_huge_file_says_what_to_do(root):
    with (root / "huge.txt").open("w") as file:
        file.truncate(20_000_001)
    with pytest.raises(ToolError, match="no file 'hug.txt'. The folder has: huge.txt"):
        Files(root).read_file("hug.txt")
    with pytest.raises(ToolError, match="limit is 20,000,000"):
        Files(root).read_file("huge.txt")


def test_read_only_leaves_out_the_tool_that_writes(root):
    assert [each.name for each in Files(root, read_only=True).tools] == ["read_file", "list_files"]


@pytest.mark.parametrize("path", ["loop/../out/a.txt", "loop/../env", "loop/x/../../out/a.txt", "via/a.txt", "loop"])
def test_a_link_that_leads_in_a_circle_opens_no_way_out(root, path):
    (outside := root.with_name("outside")).mkdir()
    for secret in (outside / "a.txt", root / ".env"):
        secret.write_text("secret")
    for name, target in {"loop": "loop", "out": outside, "env": ".env", "via": "loop/../out"}.items():
        (root / name).symlink_to(target)
    files = Files(root)
    for use in (files.read_file, files.list_files, lambda path: files.write_file(path, "changed")):
        with pytest.raises(ToolError, match="hidden or outside"):
            use(path)
    assert (outside / "a.txt").read_text() == (root / ".env").read_text() == "secret"
    assert files.list_files() == "The folder is empty."


def test_a_pdf_is_read_page_by_page(root):
    (root / "a.pdf").write_bytes(pdf("Invoice 17", None))
    text = Files(root).read_file("a.pdf")
    assert text.startswith("[Page 1]\nInvoice 17\n\n[Page 2]\n(This page may be a scan.")


def test_a_locked_pdf_is_named(root):
    (root / "a.pdf").write_bytes(pdf("Invoice 17", password="key"))
    with pytest.raises(ToolError, match="'a.pdf' is locked"):
        Files(root).read_file("a.pdf")


def test_naming_the_toolkits_imports_no_extra():
    code = "import sys; from microcrew.toolkits import *; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mcp", "ddgs", "trafilatura", "onnxruntime", "apsw", "numpy", "pypdfium2", "aiohttp"} & set(loaded)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_what_is_written_in_another_encoding_reads_back_the_same(root, encoding):
    files = Files(root, encoding=encoding)
    files.write_file("a.txt", "Café")
    assert files.read_file("a.txt") == (root / "a.txt").read_text(encoding) == "Café"


def test_text_that_the_encoding_lacks_leaves_the_file_as_it_was(root):
    (root / "a.txt").write_text("old")
    with pytest.raises(ToolError, match="cp1252, which has no '🌊'"):
        Files(root, encoding="cp1252").write_file("a.txt", "sea 🌊")
    assert (root / "a.txt").read_text() == "old"


def test_a_read_only_file_is_not_replaced(root):
    (root / "a.txt").write_text("old")
    (root / "a.txt").chmod(0o444)
    with pytest.raises(ToolError, match="read-only"):
        Files(root).write_file("a.txt", "new")
    assert (root / "a.txt").read_text() == "old"
