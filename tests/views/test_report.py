# ruff: noqa: F811
import html
import re
import sys
from dataclasses import replace

import pytest

from microcrew import Agent, Attachment, Budget, Crew, Human, Loop, Map, RunError, events, step, tool
from microcrew._core.calls import AskModel
from microcrew._core.graph import Node
from microcrew._core.trace import Trace
from microcrew._messages import Message
from microcrew._stores import Store
from microcrew.cli import main
from microcrew.testing import ScriptedLLM, call
from microcrew.views.report import write_report
from tests.browser import page  # noqa: F401
from tests.model_server import Say, error, model_server, tool_call  # noqa: F401
from tests.views.samples import picture

MARKUP = '</pre></details><script>document.title = "ran"</script><img src="x.png"> é🌊'


def look_up(word: str) -> str:
    return "start " + " ".join(map(str, range(20_000))) + " finish"


def text_of(path):
    return html.unescape(path.read_text("utf-8"))


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_thousand_nodes_each_have_a_row_and_a_place_in_the_picture(page, tmp_path):
    with Crew(llm=ScriptedLLM(lambda request: f"from {request.agent}"), verbose=False) as crew:
        step(lambda: 0, name="first") >> [Agent(f"A{n}", "", "Go.") for n in range(998)] >> step(lambda: 0, name="last")
    page.goto(crew.run().report(tmp_path / "run.html").as_uri())
    assert page.locator("details.node").count() == page.locator("svg g.node").count() == 1000
    page.click("summary[title='A997']")
    assert page.get_by_text("from A997").is_visible()


def report_of(crew, inputs, tmp_path):
    try:
        result = crew.run(inputs)
    except RunError as failure:
        result = failure.result
    return result.report(tmp_path / "run.html")


def words_of(markup):
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup, flags=re.DOTALL)).split())


def registry(company: str) -> str:
    raise ConnectionError("the registry is down")


def leads(count, tolerate=0):
    """Company 3's tool fails, and Company 41 fails."""

    def reply(request):
        if "Company 41." in request.prompt:
            return ValueError("no such company")
        asked = any(message.role == "tool" for message in request.messages)
        return call("registry", company="3") if "Company 3." in request.prompt and not asked else "ok"

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Map(over="leads", name="each", tolerate=tolerate):
        Agent("Scorer", "", "Score {item.name}.", tools=registry)
    return crew, {"leads": [{"name": f"Company {n}", "city": "Oslo"} for n in range(count)]}


@pytest.mark.slow
def test_the_cause_is_on_the_first_screen_and_leads_to_its_item_in_any_theme_and_width(page, tmp_path):
    url = report_of(*leads(60), tmp_path).as_uri()
    backgrounds = set()
    for width, theme in ((1200, "light"), (360, "dark")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=theme)
        page.goto(url)
        cause, tool_failure = page.locator(".finding").all()
        assert "ValueError: no such company" in cause.inner_text()
        assert cause.bounding_box()["y"] < 300
        assert "the registry is down" in tool_failure.inner_text()
        assert "1 tool call failed" in page.inner_text("summary[title='each[3] / Scorer']")
        cause.get_by_role("link", name="Company 41, Oslo").click()
        assert 0 < page.get_by_text("Score Company 41.").bounding_box()["y"] < 700
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate("document.querySelector('.axis').parentNode.scrollWidth") < width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_failure_that_a_map_tolerates_is_told_apart_from_a_cause(tmp_path):
    words = words_of(report_of(*leads(45, tolerate=1), tmp_path).read_text("utf-8"))
    assert "Scorer failed and the run went on ValueError: no such company" in words


def test_a_tool_that_always_fails_does_not_hide_the_items_that_failed(tmp_path):
    def reply(request):
        if request.path[1] in range(500, 510):
            return ValueError("no such company")
        return "ok" if request.messages[-1].role == "tool" else call("registry", company="any")

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Map(over="items", name="each", tolerate=10):
        Agent("Scorer", "", "Score {item}.", tools=registry)
    text = text_of(report_of(crew, {"items": list(range(520))}, tmp_path))
    assert text.index("Scorer failed 10 times") < text.index("Scorer's call of registry failed 510 times")
    unfolded = text.partition('<details class="more">')[0]
    assert all(f'title="each[{n}] / Scorer"' in unfolded for n in range(500, 510))


def test_of_many_open_questions_a_few_are_shown_and_the_rest_counted(tmp_path):
    with Crew(verbose=False, on_question=lambda _: None) as crew, Map(over="items"):
        Human("Editor", "Is {item} right?")
    result = crew.run({"items": list(range(50))})
    assert result._repr_html_().count(" right?") == 10
    assert "40 more questions" in result._repr_html_()
    assert "40 more questions" in text_of(result.report(tmp_path / "run.html"))


def test_the_separate_requests_of_a_node_of_ones_own_are_not_one_conversation(tmp_path):
    class Vote(Node):
        kind = "vote"
        uses_model = True

        async def execute(self, scope, upstream):
            for _ in range(3):
                await scope.perform(AskModel(scope.path, (Message("user", "Is it a fruit?"),), llm=scope.plan.llm))

    with Crew(llm=ScriptedLLM(lambda _: "yes"), verbose=False) as crew:
        Vote("Jury")
    text = text_of(report_of(crew, {}, tmp_path))
    assert text.count("Is it a fruit?") == 3
    assert "begins with" not in text


def test_a_map_of_any_size_gives_a_page_of_one_size_that_keeps_its_failures(tmp_path):
    with Crew(verbose=False) as crew, Map(over="items", name="map"):
        step(lambda item: 1 / (item - 1400), name="divide")
    small = report_of(crew, {"items": list(range(1000))}, tmp_path).stat().st_size
    large = report_of(crew, {"items": list(range(3000))}, tmp_path)
    assert large.stat().st_size < small * 1.1
    assert 'title="map[1400] / divide"' in text_of(large)
    assert "2,000 other rows left out, of which none failed" in text_of(large)


def test_a_long_text_stands_once_however_many_prompts_hold_it(tmp_path):
    handbook = " ".join(f"rule-{n}" for n in range(5000))
    with Crew(llm=ScriptedLLM(lambda _: "ok"), verbose=False) as crew, Map(over="items"):
        Agent("A", "For {item}, follow {handbook}, and end with {item}!", "Go.")
    text = text_of(report_of(crew, {"items": [f"case {n}" for n in range(30)], "handbook": handbook}, tmp_path))
    assert text.count("rule-2500 ") == 1
    assert handbook in text
    assert all(f"and end with case {n}!" in text for n in range(30))


def test_a_loops_page_grows_in_proportion_to_its_rounds(tmp_path):
    def size(rounds):
        llm = ScriptedLLM(lambda request: " ".join(f"{len(request.prompt)}.{n}" for n in range(130)))
        with Crew(llm=llm, verbose=False) as crew, Loop(max_rounds=rounds):
            Agent("Writer", "", "Write.") >> Agent("Critic", "", "Judge.")
        return report_of(crew, {}, tmp_path).stat().st_size

    assert size(40) < 4.5 * size(10)


def test_nodes_are_ranked_by_time_and_by_money_with_waiting_apart(model_server, tmp_path):
    model_server.reply = [Say("ok", usage=(1000, 100)), Say("ok", usage=(9000, 100))]
    with Crew(llm=model_server.llm(price=(3, 15)), verbose=False, on_question=lambda _: "yes") as crew:
        Agent("Cheap", "", "Go.") >> Agent("Dear", "", "Go.") >> Human("Editor", "Good?")
    seconds = {("Cheap", "model_finished"): 10, ("Dear", "model_finished"): 2, ("Editor", "answered"): 30}
    past, now = [], 0
    for event in crew.stream():
        now += seconds.get((event.node, event.kind), 0)
        past.append(replace(event, time=now))
        if (event.node, event.kind) == ("Cheap", "model_started"):
            past.append(events.Waiting(event.run_id, "Cheap", now, event.path, "test-model", 7.0))
    words = words_of(write_report(Trace(past), tmp_path / "run.html").read_text("utf-8"))
    assert (
        "Editor 0 ms working 30.0 s waiting for a person "
        "Cheap 3.0 s working 7.0 s waiting for a rate limit or a retry Dear 2.0 s working"
    ) in words
    assert "Money Dear 9,100 tokens · $0.029 1 request Cheap 1,100 tokens · $0.0045" in words


@pytest.mark.parametrize("stored", [False, True])
def test_each_attachment_is_embedded_once(tmp_path, stored):
    given, made, fetched = (Attachment(picture(colour)) for colour in ("red", "green", "blue"))

    def fetch() -> Attachment:
        return fetched

    with Crew(llm=ScriptedLLM([call("fetch"), "ok"]), store=tmp_path / "runs.db", verbose=False) as crew:
        step(lambda: {"pages": [made, given]}, name="scan") >> Agent("A", "", "Read {photo}.", tools=fetch)
    result = crew.run({"photo": given})
    report = result.report(tmp_path / "run.html")
    if stored:
        with Store(tmp_path / "runs.db") as store:
            write_report(Trace(store.events(result.run_id)), report)
    for markup in (report.read_text("utf-8"), result._repr_html_()):
        assert [markup.count(one.base64) for one in (given, made, fetched)] == [1, 1, 1]
        assert markup.count("<img") == 3


def test_an_answer_is_rendered_as_markdown_but_its_html_pictures_and_scripts_are_not(tmp_path):
    answer = "# Tides\n\n**High** <b>x</b> `a<b` ![p](http://127.0.0.1:1/p.png) [go](javascript:alert(1))"
    answer += "\n\n<script>1</script>"
    with Crew(llm=ScriptedLLM([answer]), verbose=False) as crew:
        Agent("A", "", "Go.")
    result = crew.run()
    for markup in (result.report(tmp_path / "run.html").read_text("utf-8"), result._repr_html_()):
        assert "<h1>Tides</h1>" in markup
        assert "<strong>High</strong> &lt;b&gt;x&lt;/b&gt; <code>a&lt;b</code>" in markup
        assert not re.search('<img|<script|href="javascript', markup)


@pytest.mark.parametrize("lead", ["", "**Answer:** "])
@pytest.mark.parametrize("answer", ["2*3*4", "2**3**4", "(a+b)*(c+d)*2", "__init__.py", "f(*args, **kwargs)"])
def test_marks_that_are_no_markdown_stay_in_an_answer(lead, answer):
    with Crew(llm=ScriptedLLM([lead + answer]), verbose=False) as crew:
        Agent("A", "", "Go.")
    shown = crew.run()._repr_html_().partition("</table>")[2]
    assert answer in shown
    assert ("<strong>" in shown) == bool(lead)


@pytest.mark.parametrize("tolerate", [0, 8, 100])
def test_a_map_that_its_budget_stopped_blames_the_budget_first(tmp_path, tolerate):
    llm = ScriptedLLM(lambda request: ValueError(f"bad {request.path[1]}") if request.path[1] < 7 else "ok")
    with Crew(llm=llm, budget=Budget(requests=20), verbose=False) as crew, Map(over="items", tolerate=tolerate):
        Agent("Scorer", "", "Score {item}.")
    top = words_of(report_of(crew, {"items": list(range(60))}, tmp_path).read_text("utf-8")).partition("Graph")[0]
    assert crew.last_result.error.startswith("The run reached its budget")
    assert top.index("The run stopped The run reached its budget") < top.index("Scorer failed")
    assert top.count("reached its budget") == 1
    assert ("and the run went on" in top) == bool(tolerate)


@pytest.mark.parametrize("stored", [False, True])
def test_a_resumed_run_names_what_this_attempt_spent_and_what_all_did(model_server, tmp_path, stored):
    model_server.reply = lambda _: Say("ok", usage=(90_000, 0))
    store = tmp_path / "runs.db" if stored else None
    with Crew(llm=model_server.llm(price=(3, 15)), store=store, verbose=False) as crew:
        Agent("A", "", "Go.")
    result = crew.run()
    assert "all attempts" not in text_of(result.report(tmp_path / "run.html"))
    for _ in range(2):  # What a rerun replaces was paid for, and is in neither `usage` nor `saved`.
        result = crew.run(resume=result.run_id if stored else result, rerun="A")
    if stored:
        main(["report", result.run_id, "--store", str(store), "-o", str(tmp_path / "run.html")])
    else:
        result.report(tmp_path / "run.html")
    for markup in (text_of(tmp_path / "run.html"), result._repr_html_()):
        assert re.search(r"This attempt: [^$]*\$0\.27 .* In all attempts: 270,000 tokens · \$0\.81", words_of(markup))


def test_an_item_that_is_shown_has_all_of_its_rounds_and_calls(tmp_path, monkeypatch):
    monkeypatch.setattr("microcrew.views.report.MAX_ROWS", 40)

    def reply(request):
        is_first = request.agent == "Boss" and request.messages[-1].role != "tool"
        return call("Expert", message="Why?") if is_first else "ok"

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Map(over="items", name="each"), Loop(name="again"):
        Agent("Boss", "", "Ask about {item}.", tools=Agent("Expert", "You know the sea.", "Answer."))
    text = text_of(report_of(crew, {"items": list(range(30))}, tmp_path))
    items = text.count(' / again">')
    assert 5 < items < 30
    assert text.count(' / again[3] / Boss">') == items
    assert text.count(' / Boss[1] / Expert">') == 3 * items


def test_the_failing_nodes_prompt_is_whole_on_a_page_that_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr("microcrew.views.pages.MAX_PAGE", 20_000)
    monkeypatch.setattr("microcrew.views.pages.MAX_TEXT", 2_000)
    texts = [" ".join(f"{item}.{n}" for n in range(1000)) for item in range(15)]
    llm = ScriptedLLM({"Reader": lambda _: "ok", "Last": ValueError("too long")})
    with Crew(llm=llm, verbose=False) as crew:
        with Map(over="items") as each:
            Agent("Reader", "", "Read {item}.")
        each >> Agent("Last", "", "Sum up {text}, briefly.")
    assert f"Sum up {texts[0]}, briefly." in text_of(report_of(crew, {"items": texts, "text": texts[0]}, tmp_path))
