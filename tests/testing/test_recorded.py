import asyncio
import difflib
import json

import pytest

from microcrew import Agent, Attachment, ConfigError, Crew, Map, RunError
from microcrew.evals import evaluate
from microcrew.testing import RecordedLLM, ScriptedLLM
from tests.documents import picture
from tests.model_server import tool_call


@pytest.fixture
def file(tmp_path):
    return tmp_path / "recordings" / "crew.json"


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def two_agents(llm, task="Double {number}.\nBe brief."):
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Doubler", "You double.", task, tools=double) >> Agent("Reader", "", "Which number?", output=int)
    return crew


def mapping(llm):
    with Crew(llm=llm, verbose=False) as crew, Map("words"):
        Agent("A", "", "Say {item}")
    return crew


def test_a_run_is_recorded_once_and_then_replayed_with_no_model(model_server, file):
    model_server.reply = [tool_call("double", number=21), "It is 42.\nVoilà.", "42"]
    recorded = two_agents(RecordedLLM(file, model_server.llm())).run({"number": 21})
    crew = two_agents(RecordedLLM(file, "groq:has-no-key"))
    for replayed in (crew.run({"number": 21}), list(crew.stream({"number": 21}))[-1].result):
        assert (replayed.output, replayed["Doubler"].output) == (42, "It is 42.\nVoilà.")
        assert (replayed["Doubler"].tool_calls[0].result, replayed.usage) == ("42", recorded.usage)
        assert replayed.usage.cost == 0
    assert len(model_server.requests) == 3


def test_a_request_that_was_not_recorded_shows_how_it_differs_from_the_nearest(file):
    two_agents(RecordedLLM(file, ScriptedLLM(["It is 42.", "42"]))).run({"number": 21})
    with pytest.raises(RunError, match="MICROCREW_RECORD=1") as missed:
        two_agents(RecordedLLM(file), "Double {number}.\nBe polite.").run({"number": 21})
    changed = [line.split() for line in str(missed.value).splitlines() if line.startswith(("- ", "+ "))]
    assert changed == [["-", '"Be', 'brief."'], ["+", '"Be', 'polite."']]


def test_the_file_holds_no_secret_and_an_edit_changes_only_its_own_lines(model_server, file, monkeypatch):
    monkeypatch.setenv("MICROCREW_RECORD", "1")
    llm = model_server.llm(base_url=f"{model_server.url}?token=s3cret-query", headers={"X-Team": "s3cret-header"})
    texts = []
    for task in ("Double {number}.\nBe brief.", "Double {number}.\nBe polite."):
        model_server.reply = ["It is 42.", "42"]
        two_agents(RecordedLLM(file, llm), task).run({"number": 21})
        texts.append(file.read_text(encoding="utf-8"))
    assert json.loads(texts[1])["format"] == 1
    assert not any(secret in texts[1] for secret in ("s3cret", model_server.key, "127.0.0.1"))
    added = [line for line in difflib.ndiff(*map(str.splitlines, texts)) if line.startswith("+")]
    assert (added[0].split(), len(added) <= 2) == (["+", '"Be', 'polite."'], True)  # and its count of tokens


def test_the_file_is_the_same_whichever_reply_comes_first(file):
    async def last_is_first(request):
        while request.prompt != "Say 11" and not file.exists():
            await asyncio.sleep(0.01)
        return "ok"

    words = {"words": list(range(12))}
    mapping(RecordedLLM(file, ScriptedLLM(last_is_first))).run(words)
    mapping(RecordedLLM(file.with_name("other.json"), ScriptedLLM(lambda _: "ok"))).run(words)
    assert file.read_text() == file.with_name("other.json").read_text()


def test_equal_requests_get_their_own_replies_and_items_may_change_places(file):
    crew = mapping(RecordedLLM(file, ScriptedLLM(lambda request: f"{request.prompt} {request.path[1]}")))
    assert crew.run({"words": ["a", "a", "b"]}).output == ["Say a 0", "Say a 1", "Say b 2"]
    crew = mapping(RecordedLLM(file))
    assert crew.run({"words": ["a", "a", "b"]}).output == ["Say a 0", "Say a 1", "Say b 2"]
    assert crew.run({"words": ["b", "a"]}).output == ["Say b 2", "Say a 1"]


def test_a_picture_counts_by_its_content_and_stays_out_of_the_file(file):
    first, second = (Attachment(picture(seed=seed)) for seed in (1, 2))
    mapping(RecordedLLM(file, ScriptedLLM(["a cat"]))).run({"words": [first]})
    assert first.base64 not in file.read_text()
    assert mapping(RecordedLLM(file)).run({"words": [first]}).output == ["a cat"]
    with pytest.raises(RunError, match="does not hold this request"):
        mapping(RecordedLLM(file)).run({"words": [second]})


def test_an_evaluation_replays_and_a_missing_request_is_no_mere_miss(file):
    def scored(*words):
        agent = Agent("A", "", "Say {word}", llm=RecordedLLM(file, ScriptedLLM(["a", "x"])))
        return evaluate(agent, [{"word": word, "expected": word} for word in words], verbose=False)

    assert scored("a", "b").score == scored("b", "a").score == 0.5
    assert "does not hold this request" in scored("a", "c").error


def test_with_no_file_and_no_key_the_error_is_the_models_and_no_file_is_left(file):
    with pytest.raises(RunError, match="needs a key"):
        two_agents(RecordedLLM(file, "groq:any")).run({"number": 21})
    assert not file.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "can't be read"), ("[]", "can't be read"), ("<<<<<<< ours", "can't be read"), ('{"format": 2}', "Upgrade")],
)
def test_a_damaged_or_newer_file_is_refused_and_left_alone(tmp_path, text, cause):
    (tmp_path / "crew.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        RecordedLLM(tmp_path / "crew.json")
    assert (tmp_path / "crew.json").read_text() == text


def test_recording_anew_holds_the_requests_that_a_store_has_answered_before(file, tmp_path, monkeypatch):
    def scored(words, store=None):
        agent = Agent("A", "", "Say {word}", llm=RecordedLLM(file, ScriptedLLM(lambda request: request.prompt[-1])))
        return evaluate(agent, [{"word": word, "expected": word} for word in words], store=store, verbose=False).score

    assert scored("abc", tmp_path / "runs.db") == scored("abc", tmp_path / "runs.db") == 1
    monkeypatch.setenv("MICROCREW_RECORD", "1")
    scored("abcd", tmp_path / "runs.db")
    monkeypatch.delenv("MICROCREW_RECORD")
    assert scored("abcd") == 1


def test_a_large_recording_is_added_to_in_place_and_is_whole_at_any_time(file):
    crew = mapping(RecordedLLM(file, ScriptedLLM(lambda request: request.prompt * 200)))
    crew.run({"words": list(range(60))})
    with file.open("rb") as same_file:
        said = crew.run({"words": list(range(60, 120))}).output
        assert same_file.read() == file.read_bytes()
    assert mapping(RecordedLLM(file)).run({"words": list(range(60, 120))}).output == said
