"""An evaluation as people see it: in a terminal, in a notebook and as a page."""

import pytest

from microcrew import Agent, ModelError
from microcrew.evals import evaluate
from microcrew.testing import ScriptedLLM
from tests.browser import page  # noqa: F401

MARKUP = "<img src=x onerror=\"document.title='ran'\">\x1b[2J"
KINDS = {"ant": "insect", "bee": "insect", "cod": "fish", "eel": "fish", MARKUP: "fish"}
CASES = [{"animal": animal, "expected": kind} for animal, kind in KINDS.items()]


def sorter(task, *replies):
    by_animal = dict(zip(KINDS, replies, strict=True))
    llm = ScriptedLLM(lambda request: by_animal[request.prompt.removeprefix(f"{task} ")])
    return Agent("Sorter", "", f"{task} {{animal}}", llm=llm)


@pytest.fixture
def edited():
    before = evaluate(sorter("Sort", "insect", "fish", "fish", "insect", "insect"), CASES, verbose=False)
    agent = sorter("Class", "insect", "insect", "insect", ModelError("no eels"), "insect")
    return evaluate(agent, CASES, resume=before, verbose=False)


def test_the_table_has_failures_first_and_text_stays_text(edited):
    outcomes = [line.split()[:2] for line in str(edited).splitlines()[-4:]]
    assert outcomes == [["3", "broken"], ["5", "missed"], ["2", "fixed"], ["4", "not"]]
    assert "\x1b" not in str(edited)
    assert ("&lt;img" in edited._repr_html_(), "<img" in edited._repr_html_()) == (True, False)


def labelled(answers, expected, backstory="", **options):
    agent = Agent("Sorter", backstory, "{n}", llm=ScriptedLLM(lambda request: answers[int(request.prompt.split()[-1])]))
    return evaluate(agent, [{"n": n, "expected": one} for n, one in enumerate(expected)], verbose=False, **options)


def test_many_misses_hide_no_fixed_case():
    before = labelled(["no"] * 30, ["yes"] * 30)
    after = labelled(["no"] * 28 + ["yes"] * 2, ["yes"] * 30, "Say yes.", resume=before)
    assert [line.split()[:2] for line in str(after).splitlines()[-3:-1]] == [["29", "fixed"], ["30", "fixed"]]
    assert str(after).endswith("and 20 more missed")
    assert after._repr_html_().count(">fixed<") == 2


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["b", "Well, " * 50, "b"], ["a", "a", "b"]),
        (["b", "a"], ["a", "b"]),
        (["b", "b", "b"], ["a" * 60, "a" * 60, "b"]),
        ([f"label {n + 1}" for n in range(77)], [f"label {n}" for n in range(77)]),
    ],
)
def test_the_confused_labels_are_shown_despite_a_long_answer_or_many_labels(answers, expected, tmp_path):
    text = labelled(answers, expected).report(tmp_path / "page.html").read_text(encoding="utf-8")
    assert f'<th scope="row">{expected[0]}</th>' in text
    assert f'<th scope="col">{answers[0]}</th>' in text


@pytest.mark.slow
def test_the_page_leads_from_a_failure_to_its_prompt_and_shows_the_confused_labels(edited, page, tmp_path):  # noqa: F811
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(edited.report(tmp_path / "page.html").as_uri())
    assert "1 fixed · 1 broken" in page.inner_text(".notice.plain")
    assert page.locator(".case > summary .badge").all_inner_texts() == [
        "broken",
        "missed",
        "fixed",
        "not run",
        "passed",
    ]

    assert "Class cod" not in page.inner_text("body")
    page.click("#case3 > summary")
    page.click("#case3 .node > summary")
    assert "Class cod" in page.inner_text("body")

    cells = [row.locator("th, td").all_inner_texts() for row in page.locator(".confusion tr").all()]
    assert cells == [["", "fish", "insect"], ["fish", "", "2"], ["insect", "", "2"]]
    assert (page.title(), len(fetched)) == ("Sorter evaluation · microcrew", 1)
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
