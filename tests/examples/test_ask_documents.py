import pytest

from tests.documents import pdf
from tests.model_server import ModelServer

pytestmark = pytest.mark.model

NO_ANSWER = "The documents hold no answer to that."


def test_the_citation_is_that_of_the_passage_that_the_model_names(example, tmp_path, monkeypatch):
    (tmp_path / "lease.pdf").write_bytes(pdf("The tenant keeps the garden.", "The lease ends in May."))
    questions = ["When does the lease end?", "Who signed the lease?", "What is a quasar?"]
    with ModelServer(['{"answer": "In May.", "passage": 1}', '{"answer": "Nobody.", "passage": 0}']) as groq:
        monkeypatch.setenv("GROQ_API_KEY", groq.key)
        monkeypatch.setenv("GROQ_BASE_URL", groq.root)
        printed = example("ask_documents.py", "--folder", ".", *questions)
    assert printed.splitlines()[1::3] == ["In May. (lease.pdf, page 2)", NO_ANSWER, NO_ANSWER]
    assert len(groq.requests) == 2


@pytest.mark.timeout(300)
def test_the_embedded_model_answers_from_a_pdf_and_cites_its_page(example):
    printed = example("ask_documents.py", "--llm", "local")
    assert "lid" in printed and "(manual.pdf, page 3)" in printed
