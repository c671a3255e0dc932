import os
import random
import sqlite3
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from microcrew import ConfigError, Crew, StoreError, ToolError, step
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Documents, Tasks
from microcrew.toolkits.documents import Passage, index, reading, toolkit
from microcrew.toolkits.embedding import Embedder
from tests.documents import BILL_TEXT, pdf, photo, scan, word

pytestmark = pytest.mark.model

DOG, BREAD = "Our office dog is a beagle called Biscuit.", "Bake the loaf for forty minutes."


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


@pytest.fixture
def holding(folder):
    """Writes files into the folder, and returns a new `Documents` on it."""

    def holding(files):
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Documents(folder, folder.with_name("index.db"))

    return holding


@pytest.fixture
def embedded(monkeypatch):
    """Every text that the model is given."""
    texts, embed = [], Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda self, text: texts.append(text) or embed(self, text))
    return texts


def best(documents, query):
    passage = documents.search(query)[0]
    return passage.path, passage.page, passage.text


def test_each_kind_of_file_is_found_by_meaning_with_its_file_and_page(holding):
    documents = holding(
        {
            "a.txt": DOG,
            "sub/b.MD": f"# Recipe\n\n{BREAD}",
            "c.html": "<meta charset=windows-1252><script>x()</script><p>Café: an espresso is 2 €.".encode("cp1252"),
            "d.pdf": pdf("Contents", "Staff may take thirty days of leave."),
            "e.docx": word("Fares", table=[("Train to Oslo", "40")]),
        }
    )
    assert best(documents, "What pet lives here?") == ("a.txt", None, DOG)
    assert best(documents, "making bread")[:2] == ("sub/b.MD", None)
    assert best(documents, "price of coffee") == ("c.html", None, "Café: an espresso is 2 €.")
    assert best(documents, "How much vacation do employees get?")[:2] == ("d.pdf", 2)
    assert best(documents, "railway ticket") == ("e.docx", None, "Fares\n\n| Train to Oslo | 40 |")
    assert documents.search("What is a quasar?") == []
    assert documents.search_documents("What is a quasar?") == "The documents hold nothing about that."


@pytest.mark.parametrize("shape", ["INV-2031-{:02}", "A-{}-1", "7731{:02}", "PO/{}/B", "ERR_{}", "v2.{}.1"])
def test_an_exact_code_brings_its_own_passage_first(holding, shape):
    codes = [shape.format(number) for number in range(1, 21)]
    pages = [
        f"Order {code}: {number % 7} boxes of {'lamps' if number % 2 else 'tea'}." for number, code in enumerate(codes)
    ]
    documents = holding({"orders.pdf": pdf(*pages)})
    found = [best(documents, f"How many boxes of lamps were in {code.lower()}?")[1] for code in codes]
    assert found == list(range(1, 21))


@pytest.mark.parametrize(
    ("text", "query"),
    [("Zoe\u0308 Mu\u0308ller signed.", "Müller"), ("Part AB\u20111234.", "ab1234"), ("今天收到发票了", "发票")],
)
def test_words_are_found_however_they_are_written(holding, text, query):
    others = {"b.txt": "Zoe Miller signed.", "c.txt": "Part AB-1243.", "d.txt": "今天天气很好"}
    assert best(holding({"a.txt": text} | others), query)[0] == "a.txt"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_notepad_saves_it_is_the_same_text(holding, encoding):
    assert best(holding({"a.txt": "Café\r\nmenu".encode(encoding)}), "menu")[2] == "Café\nmenu"


def test_a_long_document_is_searched_to_its_end(holding):
    documents = holding({"a.txt": "The minutes were read and agreed. " * 100 + DOG})
    assert DOG in best(documents, "beagle")[2]
    assert [len(passage.text) < 1500 for passage in documents.search("minutes", k=2)] == [True, True]


def test_added_changed_and_deleted_files_are_noticed_and_only_those_are_read(holding, folder, monkeypatch):
    documents = holding({"a.txt": "The fee is 10 euros.", "b.txt": DOG, "c.txt": BREAD})
    documents.search("fee")
    read, read_passages = [], index.read_passages
    monkeypatch.setattr(index, "read_passages", lambda *given: read.append(given[1]) or read_passages(*given))

    before = (folder / "a.txt").stat()
    later = holding({"a.txt": "The fee is 20 euros.", "new/d.txt": "Parking is free."})
    os.utime(folder / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "b.txt").unlink()
    for each in (documents, later):
        assert [passage.text for passage in each.search("fee") if "fee" in passage.text] == ["The fee is 20 euros."]
        assert best(each, "parking")[0] == "new/d.txt"
        assert "b.txt" not in each.search_documents("beagle")
    assert read == ["a.txt", "new/d.txt"]


@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_the_index_holds_just_what_the_folder_does(holding, folder, seed):
    chance, documents = random.Random(seed), holding({})
    for _ in range(25):
        file, other = (folder / f"{name}.txt" for name in chance.sample("abcd", 2))
        match chance.choice(["write", "rename", "delete"]) if file.exists() else "write":
            case "write":
                file.write_text("Note " + "very " * chance.randrange(6) + "short")
            case "rename":
                file.replace(other)
            case "delete":
                file.unlink()
        searcher = chance.choice([documents, holding({})])
        found = {passage.path: passage.text for passage in searcher.search("note", k=10)}
        assert found == {file.name: file.read_text() for file in folder.iterdir()}


def test_a_resumed_run_gets_a_steps_passages_back_without_a_search(holding, folder):
    documents = holding({"a.pdf": pdf(BREAD, DOG)})
    with Crew(store=folder.with_name("runs.db"), verbose=False) as crew:

        @step
        def search(*, message: str) -> list[Passage]:
            return documents.search(message, k=1)

    crew.run("beagle", run_id="one")
    (folder / "a.pdf").unlink()
    assert crew.run("beagle", run_id="one").output == [Passage("a.pdf", 2, DOG)]


def test_a_large_folder_is_listed_again_only_after_a_change(holding, monkeypatch):
    documents = holding({"a.txt": "The fee is 10 euros.", "sub/b.txt": BREAD})
    monkeypatch.setattr(toolkit, "LARGE", 0)
    documents.search("fee"), documents.search("fee")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", pytest.fail)
        assert best(documents, "fee")[0] == "a.txt"
    for name, text in [("a.txt", "The fee is 200 euros."), ("sub/b.txt", DOG), ("new/c.txt", "Parking is free.")] * 2:
        holding({name: text})
        assert best(documents, text) == (name, None, text)


def test_a_scan_names_the_extra_and_is_read_once_that_is_installed(holding, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=r"microcrew\[ocr\]"):
        patch.setitem(sys.modules, "rapidocr", None)
        told = holding({"a.pdf": scan(), "b.png": photo()}).search_documents("refund")
    assert "Not searched: a.pdf" in told and "Not searched: b.png" in told
    assert {passage.path for passage in holding({}).search("refund") if BILL_TEXT in passage.text} == {"a.pdf", "b.png"}


def test_what_an_earlier_release_read_is_read_again(holding, folder):
    holding({"a.html": "<p>10<sup>2</sup> copies</p>"}).search("copies")
    with closing(sqlite3.connect(folder.with_name("index.db"))) as db, db:
        db.execute("UPDATE documents SET stamp = ?", (str(reading._stamp((folder / "a.html").stat())),))
        db.execute("UPDATE passages SET text = '102 copies'")
    assert best(holding({}), "copies")[2] == "10^2 copies"


def test_a_renamed_file_is_not_embedded_again(holding, folder, embedded):
    documents = holding({"a.txt": DOG})
    documents.search("pet")
    (folder / "a.txt").rename(folder / "b.txt")
    assert best(documents, "pet")[0] == "b.txt"
    assert embedded.count(DOG) == 1


def test_an_interrupt_keeps_what_was_indexed_and_progress_is_shown(holding, embedded, monkeypatch, capsys):
    embed = Embedder.embed

    def interrupted(self, text):
        if len(embedded) == 4:
            raise KeyboardInterrupt
        return embed(self, text)

    notes = [f"Note {number}" for number in range(6)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(index, "SAVE_EVERY", -1)
        patch.setattr(Embedder, "embed", interrupted)
        holding({"a.pdf": pdf(*notes)}).search("query")
    assert len(holding({}).search("note", k=10)) == 6
    assert sorted(text for text in embedded if text in notes) == notes
    assert "Indexing folder: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.pdf", pdf("Secret", password="key"), "is locked"),
        ("b.pdf", b"%PDF-1.7", "is damaged"),
        ("b.pdf", pdf(None), "has a scan or a picture that was not read"),
        ("b.pdf", pdf("Cover", None), "on page 2"),
        ("b.docx", b"PK", "can't be read"),
        ("b.doc", b"old", "can't be read"),
        ("b.png", b"none", "is damaged"),
        ("b.mp3", b"ID3", "of a kind that is not read"),
        ("b.txt", "Café".encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_once_and_skipped(holding, name, content, cause):
    for documents in (holding({"a.txt": DOG, name: content}), holding({})):
        with pytest.warns(UserWarning, match=f"{name}.*{cause}"):
            assert best(documents, "beagle")[0] == "a.txt"
        with warnings.catch_warnings(action="error"):
            assert f"Not searched: {name}" in documents.search_documents("beagle")


def test_hidden_files_and_links_out_of_the_folder_are_not_searched(holding, folder):
    documents = holding({".notes.txt": DOG, ".git/a.txt": DOG, "~$open.docx": "lock", "empty.txt": ""})
    folder.with_name("outside.txt").write_text(DOG)
    for name, target in {"out.txt": "../outside.txt", "up": "..", "loop.txt": "loop.txt"}.items():
        (folder / name).symlink_to(target)
    assert documents.search_documents("beagle") == "The documents hold nothing about that."


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_whose_name_is_not_utf8_is_searched(holding):
    assert best(holding({os.fsdecode(b"caf\xe9.txt"): DOG}), "beagle")[0] == "caf\\xe9.txt"


def test_a_folder_that_is_gone_is_an_error_and_its_index_is_kept(holding, folder, embedded):
    documents = holding({"a.txt": DOG})
    documents.search("pet")
    away = folder.rename(folder.with_name("away"))
    for use in (lambda: documents.search("pet"), lambda: Documents(folder)):
        with pytest.raises(ConfigError, match="folder .*folder"):
            use()
    away.rename(folder)
    assert (best(documents, "pet")[0], embedded.count(DOG)) == ("a.txt", 1)


def test_the_index_shares_a_file_and_one_in_a_newer_format_is_refused(holding, folder):
    tasks = Tasks(folder.with_name("index.db"))
    tasks.add_task("Buy tea")
    holding({"a.txt": DOG}).search("pet")
    with closing(sqlite3.connect(folder.with_name("index.db"))) as db, db:
        db.execute("UPDATE toolkit_formats SET version = 2 WHERE name = 'documents'")
    with pytest.raises(StoreError, match="Upgrade microcrew"):
        holding({}).search("pet")
    assert tasks.list_tasks() == "#1 Buy tea"


def test_many_searchers_may_build_one_index_at_once(holding):
    searchers = [holding({f"{number}.txt": f"Note {number}"}) for number in range(4)] * 2
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda documents: len(documents.search("note", k=10)), searchers)) == {4}


@pytest.mark.parametrize(("query", "k", "cause"), [(" ", 5, "empty"), ("pet", 0, "from 1 up")])
def test_a_search_for_nothing_is_refused(holding, query, k, cause):
    with pytest.raises(ToolError, match=cause):
        holding({}).search(query, k)


def test_the_signs_of_a_query_language_are_only_text(holding):
    assert best(holding({"a.txt": DOG}), 'beagle" OR NEAR(* \0 \ud83d')[0] == "a.txt"


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache on Linux")
def test_an_agent_from_yaml_gets_passages_and_the_index_is_in_the_cache(folder, tmp_path, monkeypatch):
    Embedder("documents").embed("Loads the model before its cache is moved.")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder / "a.pdf").write_bytes(pdf(BREAD, DOG))
    (tmp_path / "crew.yaml").write_text(
        "agents:\n- {name: Clerk, task_description: Find it., tools: [{Documents: folder}]}"
    )
    llm = ScriptedLLM([call("search_documents", query="beagle"), lambda request: request.messages[-1].content])
    crew = Crew.from_yaml(tmp_path / "crew.yaml")
    crew.llm = llm
    assert crew.run().output.startswith(f"[a.pdf, page 2]\n{DOG}")
    assert len(list(tmp_path.glob("cache/microcrew/documents/*.db"))) == 1


def test_without_the_extra_the_error_names_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "Stemmer", None)
    with pytest.raises(ConfigError, match=r"microcrew\[documents\]"):
        Documents(folder)
