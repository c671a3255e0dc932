import pytest

from tests.model_server import ModelServer
from tests.serve.serving import listening


@pytest.fixture
def ports():
    with listening()[0] as one, listening()[0] as other:
        return ["--ports", *(str(listener.getsockname()[1]) for listener in (one, other))]


@pytest.mark.slow
def test_one_flag_runs_both_on_gemini_and_the_draft_goes_back_to_be_restyled(example, ports, monkeypatch):
    with ModelServer(["It is 2 years.", "Thanks for asking! Two whole years."]) as gemini:
        monkeypatch.setenv("GEMINI_BASE_URL", gemini.url)
        monkeypatch.setenv("GEMINI_API_KEY", gemini.key)
        monkeypatch.setenv("MICROCREW_TOKEN", "secret")
        printed = example("two_services/run.py", "How long is the warranty?", "--gemini", *ports)
    draft, voice = gemini.requests
    assert draft["model"].startswith("gemini") and "warranty of 2 years" in draft.prompt
    assert "Copper Kettle" in voice.prompt and "It is 2 years." in voice.prompt
    assert "Two whole years." in printed


@pytest.mark.model
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_real_model_answers_with_the_handbooks_fact_in_the_companys_voice(example, ports):
    printed = example("two_services/run.py", "How long is the warranty?", "--llm", "local", *ports).lower()
    assert "thank" in printed and any(fact in printed for fact in ("2 year", "2-year", "two year", "two-year"))
