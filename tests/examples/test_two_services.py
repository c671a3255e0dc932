import pytest

from tests.model_server import ModelServer
from tests.serve.serving import listening

NO_ANSWER = "Our documents don't hold an answer"


@pytest.fixture
def ports():
    with listening()[0] as one, listening()[0] as other:
        return ["--ports", *(str(listener.getsockname()[1]) for listener in (one, other))]


@pytest.mark.model  # the one that embeds
def test_on_gemini_a_draft_goes_back_to_be_restyled_and_no_answer_is_made_up(example, ports, monkeypatch):
    questions = ["How long is the warranty?", "Which colours does the kettle come in?", "What is a quasar?"]
    with ModelServer(["It is 2 years.", "Thanks for asking! Two whole years.", "Not stated."]) as gemini:
        monkeypatch.setenv("GEMINI_BASE_URL", gemini.url)
        monkeypatch.setenv("GEMINI_API_KEY", gemini.key)
        monkeypatch.setenv("MICROCREW_TOKEN", "secret")
        printed = example("two_services/run.py", *questions, "--gemini", *ports)
    draft, voice, _ = gemini.requests
    assert draft["model"].startswith("gemini") and "warranty of 2 years" in draft.prompt
    assert "Copper Kettle" in voice.prompt and "It is 2 years." in voice.prompt
    assert "Two whole years." in printed
    assert [f"> {question}\n{NO_ANSWER}" in printed for question in questions] == [False, True, True]


@pytest.mark.model
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_real_model_gives_the_handbooks_fact_and_says_when_there_is_none(example, ports):
    unknown = "Which colours does the kettle come in?"
    printed = example("two_services/run.py", "How long is the warranty?", unknown, "--llm", "local", *ports)
    assert "Thank" in printed and any(fact in printed for fact in ("2 year", "2-year", "two year", "two-year"))
    assert f"> {unknown}\n{NO_ANSWER}" in printed
