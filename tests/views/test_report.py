# ruff: noqa: F811
import html
import sys
from dataclasses import replace

import pytest

from microcrew import Agent, Crew, Loop, Map, RunError, events, step, tool
from microcrew.runtime.trace import Trace
from microcrew.stores import Store
from microcrew.testing import ScriptedLLM, call
from microcrew.views.report import write_report
from tests.browser import page  # noqa: F401
from tests.model_server import error, model_server, tool_call  # noqa: F401

MARKUP = '</pre></details><script>document.title = "ran"</script><img src="x.png"> é🌊'


def look_up(word: str) -> str:
    return "start " + " ".join(map(str, range(20_000))) + " finish"


def text_of(path):
    return html.unescape(path.read_text("utf-8"))


def test_in_a_browser_the_page_loads_nothing_keeps_text_as_text_and_opens_a_node(page, tmp_path):
    llm = ScriptedLLM({"Poet": [call(MARKUP, word=MARKUP), MARKUP], MARKUP: ValueError(MARKUP)})
    with Crew(MARKUP, llm=llm, verbose=False) as crew:
        Agent("Poet", "You rhyme.", "Write on {topic}.", tools=look_up) >> Agent(MARKUP, "", "Go.")
    with pytest.raises(RunError) as failure:
        crew.run({"topic": MARKUP})
    url, requests, complaints = failure.value.result.report(tmp_path / "new" / "run.html").as_uri(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url)

    assert (requests, complaints) == ([url], [])
    assert page.title() == f"{MARKUP} · microcrew"
    assert page.locator("script, img").count() == 0
    assert f"ValueError: {MARKUP}" in page.locator("details.failed").inner_text()
    prompt = page.get_by_text(f"Write on {MARKUP}.")
    assert not prompt.is_visible()
    page.click("svg text:text-is('Poet')")
    prompt.wait_for()
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None


def test_a_wait_is_a_bar_of_its_length_at_its_time(page, tmp_path):
    with Crew(llm=ScriptedLLM(["ok"]), verbose=False) as crew:
        Agent("A", "", "Go.")
    past = [event for event in crew.stream() if event.kind != "text_delta"]
    past = [replace(event, time=0.0 if n < 3 else 10.0) for n, event in enumerate(past)]
    past.insert(3, events.Waiting(past[0].run_id, "A", 2.0, ("A",), "groq:m", 5.0))
    page.goto(write_report(Trace(past), tmp_path / "run.html").as_uri())
    lane, wait = page.locator(".lane").bounding_box(), page.locator(".lane .wait").bounding_box()
    assert (wait["x"] - lane["x"]) / lane["width"] == pytest.approx(0.2, abs=0.01)
    assert wait["width"] / lane["width"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_every_message_sent_is_there_with_whole_results_and_retries_and_no_key(model_server, tmp_path, protocol):
    by_text = '<tool_call>{"name": "look_up", "arguments": {"word": "tide"}}</tool_call>'
    model_server.reply = [
        error(503, "overloaded"),
        by_text if protocol == "text" else tool_call("look_up", word="tide"),
    ]
    with Crew(llm=model_server.llm(tool_protocol=protocol), verbose=False) as crew:
        Agent("A", "You look things up.", "Look up tide.", tools=look_up)
    text = text_of(crew.run().report(tmp_path / "run.html"))
    for request in model_server.requests:
        assert all(f"\n{message['content'][:200]}" in text for message in request["messages"] if message.get("content"))
    assert look_up("tide") in text
    assert "overloaded" in text
    assert model_server.key not in text


def test_rounds_items_and_agents_called_as_tools_each_have_a_row(tmp_path):
    llm = ScriptedLLM({"Boss": [call("Expert", message="Why?"), "ok"], "Expert": "Because.", "Critic": "no"})
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Boss", "", "Ask.", tools=Agent("Expert", "You know the sea.", "Answer."))
        with Map(over="items"), Loop(max_rounds=2):
            Agent("Critic", "", "Judge {item}.")
    text = text_of(crew.run({"items": ["a", "b"]}).report(tmp_path / "run.html"))
    assert 'title="Boss[1] / Expert"' in text
    assert "You know the sea." in text
    assert text.count("Critic <small>round") == 4


def test_a_stored_run_has_a_report_wherever_it_broke_off_and_with_no_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    llm = ScriptedLLM([[1, 2], call("look_up", word="tide")])
    with Crew(llm=llm, store=tmp_path / "runs.db", verbose=False) as crew:
        asker = Agent("Asker", "", "Go.", tools=tool(look_up, approve=True))
        Agent("Lister", "", "List.", output=list[int]) >> asker >> Agent("Later", "", "Go.")
    (question,) = crew.run(run_id="one").questions
    with Store(tmp_path / "runs.db") as store:
        past = store.events("one")
    for length in range(len(past)):
        assert "unfinished" in text_of(write_report(Trace(past[:length]), tmp_path / "run.html"))
    text = text_of(write_report(Trace(past), tmp_path / "run.html"))
    assert f"question {question.id}" in text
    assert "Later  after Asker · pending" in text
    assert 'pip install "microcrew[plot]"' in text


def test_a_thousand_nodes_each_have_a_row_and_a_place_in_the_picture(page, tmp_path):
    with Crew(llm=ScriptedLLM(lambda request: f"from {request.agent}"), verbose=False) as crew:
        step(lambda: 0, name="first") >> [Agent(f"A{n}", "", "Go.") for n in range(998)] >> step(lambda: 0, name="last")
    page.goto(crew.run().report(tmp_path / "run.html").as_uri())
    assert page.locator("details.node").count() == page.locator("svg g.node").count() == 1000
    page.click("summary[title='A997']")
    assert page.get_by_text("from A997").is_visible()
