import re

import pytest
from jupyter_client.manager import start_new_kernel

from tests.browser import page  # noqa: F401
from tests.views.samples import REVIEW_LOOP

pytestmark = pytest.mark.slow

INTERRUPT = object()  # in place of an answer
SETUP = """
import time
from microcrew import Agent, Crew, Map, step, tool
from microcrew.testing import ScriptedLLM, call

def send(text: str) -> str:
    return "sent"

def sender():
    with Crew(llm=ScriptedLLM([call("send", text="hi"), "ok"])) as crew:
        Agent("A", "", "Send.", tools=tool(send, approve=True))
    return crew
"""


@pytest.fixture(scope="module")
def cell():
    """Runs code in a real kernel, and gives the messages that a notebook would get."""
    manager, client = start_new_kernel()

    def run(code, answers=(), status="ok"):
        messages, left = [], list(answers)

        def keep(message):
            messages.append((message["msg_type"], message["content"]))

        def reply(message):
            keep(message)
            answer = left.pop(0)
            if answer is INTERRUPT:
                manager.interrupt_kernel()
            elif callable(answer):
                answer(client, message["header"])
            else:
                client.input(answer)

        options = {"allow_stdin": bool(answers), "output_hook": keep, "stdin_hook": reply, "timeout": 60}
        assert client.execute_interactive(code, stop_on_error=False, **options)["content"]["status"] == status, messages
        return messages

    run(SETUP)
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def of(messages, *kinds):
    return [content for kind, content in messages if kind in kinds]


def html_of(messages, *kinds):
    return "".join(content["data"].get("text/html", "") for content in of(messages, *kinds))


def test_one_picture_follows_the_run_and_ends_as_the_final_one_above_the_log(cell):
    messages = cell("""
with Crew(llm=ScriptedLLM(["<b>$5 or $6</b>"])) as crew:
    step(lambda: time.sleep(1.5), name="slow") >> Agent("Poet", "", "Write.")
crew.run()
""")
    (first,), updates = of(messages, "display_data"), of(messages, "update_display_data")
    assert {update["transient"]["display_id"] for update in updates} == {first["transient"]["display_id"]}
    assert "running" in updates[0]["data"]["image/svg+xml"]
    assert "critical path" in updates[-1]["data"]["image/svg+xml"]
    assert "Run done" in "".join(content["text"] for content in of(messages, "stream"))
    table = of(messages, "execute_result")[0]["data"]["text/html"]
    assert "<b>Poet</b>" in table
    assert "&lt;b&gt;$5 or $6&lt;/b&gt;" in table


def test_a_large_graph_has_no_live_picture_and_a_short_table(cell):
    messages = cell("""
with Crew() as crew:
    step(lambda: 0, name="first") >> [step(lambda: 1, name=f"s{n}") for n in range(200)]
crew.run()
""")
    assert of(messages, "display_data") == []
    assert "and 171 more nodes" in of(messages, "execute_result")[0]["data"]["text/html"]


@pytest.mark.parametrize("how", ["sender().run()", "(await sender().arun())"])
def test_a_question_is_asked_in_the_notebook(cell, how):
    messages = cell(f"{how}['A'].tool_calls[0].result", answers=["y"])
    assert 'Allow send with {"text": "hi"}' in of(messages, "input_request")[0]["prompt"]
    assert of(messages, "execute_result")[0]["data"]["text/plain"] == "'sent'"


@pytest.mark.parametrize("how", ["crew.run()", "await crew.arun()"])
def test_a_person_sends_a_draft_back_and_takes_the_next(cell, how):
    messages = cell(REVIEW_LOOP.replace("crew.run()", how), answers=["Make it shorter.", "ok"])
    first, second = (request["prompt"] for request in of(messages, "input_request"))
    assert "A long and winding draft." in first
    assert "A short draft." in second
    assert "Published: A short draft." in "".join(content["text"] for content in of(messages, "stream"))


def test_a_kernel_that_allows_no_input_pauses_the_run(cell):
    table = of(cell("sender().run()"), "execute_result")[0]["data"]["text/html"]
    assert "paused" in table
    assert "Allow send" in table


def traceback_of(messages):
    return "\n".join(of(messages, "error")[0]["traceback"])


def test_a_failed_run_shows_the_users_frames_the_cause_and_a_line_that_resumes_it(cell):
    code = """
rate = 0
def convert():
    return 1 / rate
with Crew(verbose=False) as prices:
    step(convert)
prices.run()
"""
    shown = traceback_of(cell(code, status="error"))
    assert re.search(r"Cell In\[\d+\], line \d+, in convert\n +return 1 / rate", shown)
    assert "ZeroDivisionError" in shown
    assert "microcrew/" not in shown
    assert len(shown.splitlines()) < 12
    resumed = cell(f"rate = 2\n{shown.splitlines()[-1].strip()}.output")
    assert of(resumed, "execute_result")[0]["data"]["text/plain"] == "0.5"


@pytest.mark.parametrize("how", ["crew.run({})", "(await crew.arun({}))"])
def test_an_interrupt_at_a_question_is_brief_and_the_next_question_gets_its_answer(cell, how):
    shown = traceback_of(cell(f"crew = sender()\n{how.format('')}", answers=[INTERRUPT], status="error"))
    assert "resume=crew.last_result" in shown
    assert len(shown.splitlines()) < 10
    resumed = cell(f"{how.format('resume=crew.last_result')}['A'].tool_calls[0].result", answers=["y"])
    assert of(resumed, "execute_result")[0]["data"]["text/plain"] == "'sent'"


@pytest.mark.parametrize("how", ["sender().run()", "(await sender().arun())"])
def test_a_yes_in_a_box_that_an_interrupt_left_open_approves_nothing(cell, how):
    boxes = []

    def leave_open(client, box):
        boxes.append(box)
        client.parent.interrupt_kernel()

    def type_in_both(client, box):
        for text, request in (("y", boxes[0]), ("not this one", box)):  # JupyterLab names the box that was typed in.
            client.stdin_channel.send(client.session.msg("input_reply", {"value": text}, parent=request))

    cell(how, answers=[leave_open], status="error")
    messages = cell(f"{how}['A'].tool_calls[0].result", answers=[type_in_both])
    assert "They said: not this one" in of(messages, "execute_result")[0]["data"]["text/plain"]


@pytest.mark.parametrize("stored", [False, True])
def test_after_a_restart_the_line_that_resumes_never_sends_an_unfilled_placeholder(cell, tmp_path, stored):
    define = f"""
prompts = []
with Crew("poem{stored}", verbose=False, store={str(tmp_path / "runs.db") if stored else None!r}) as poem:
    Agent("Poet", "", "On {{topic}}.", llm=ScriptedLLM(lambda request: prompts.append(request.prompt) or reply))
"""
    line = traceback_of(cell(f"{define}reply = ValueError()\npoem.run({{'topic': 'tides'}})", status="error"))
    cell(f"poem.last_result = None{define}reply = 'A poem.'")  # This is all that a restart leaves.
    messages = cell(line.splitlines()[-1].strip(), status="ok" if stored else "error")
    assert stored or "Start again with its inputs" in traceback_of(messages)
    cell(f"assert ['On tides.' in prompt for prompt in prompts] == {[True] * stored}")


def test_a_node_that_waits_for_a_person_says_so_until_they_answer(cell):
    code = """
@tool(approve=True)
def pay() -> None:
    time.sleep(1.5)
with Crew(llm=ScriptedLLM([call("pay"), "ok"]), on_question=lambda _: time.sleep(1.5) or True) as crew:
    Agent("A", "", "Pay.", tools=pay) >> step(len)
crew.run();
"""
    pictures = " ".join(update["data"]["image/svg+xml"] for update in of(cell(code), "update_display_data"))
    assert re.search("waiting for a person.*running", pictures, re.DOTALL)


def test_a_large_map_is_one_bar_and_a_few_lines(cell):
    messages = cell("""
with Crew() as crew, Map(over="items", name="each", tolerate=1):
    step(lambda item: 1 / item)
crew.run({"items": list(range(200))});
""")
    assert html_of(messages, "display_data").count("<progress") == 1
    assert "200 of 200 items · 1 failed" in html_of(messages, "update_display_data").rpartition("<progress")[2]
    assert "".join(content["text"] for content in of(messages, "stream")).count("\n") < 10


# The contrast of each text against the nearest background behind it, as WCAG defines it.
CONTRASTS = """texts => texts.filter(one => [...one.childNodes].some(n => n.data?.trim())).map(text => {
    const light = colour => colour.match(/\\d+/g).slice(0, 3).map(part => ((part / 255 + 0.055) / 1.055) ** 2.4)
        .reduce((sum, part, n) => sum + part * [0.2126, 0.7152, 0.0722][n], 0.05);
    let behind = text;
    while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const ratio = light(getComputedStyle(text).color) / light(getComputedStyle(behind).backgroundColor);
    return Math.max(ratio, 1 / ratio);
})"""


def test_in_a_browser_the_outputs_fit_and_can_be_read_on_any_theme_with_markdown_rendered(cell, page):  # noqa: F811
    messages = cell("""
with Crew(llm=ScriptedLLM(["# Tides\\n\\nThey are **high** <script>x</script>"])) as crew:
    with Map(over="items", tolerate=1) as each:
        step(lambda item: 1 / item)
    each >> Agent("Writer of " + "very " * 40 + "long texts", "", "Write.")
crew.run({"items": list(range(20))})
""")
    assert "**high**" not in "".join(content["text"] for content in of(messages, "stream"))
    outputs = html_of(messages, "display_data", "execute_result")
    for width, ink, paper in ((1200, "#000", "#fff"), (420, "#fff", "#111")):
        page.set_viewport_size({"width": width, "height": 800})
        page.set_content(f'<body style="color:{ink};background:{paper}">{outputs}')
        assert page.get_by_role("heading", name="Tides").count() == 2  # in the log, and in the result
        assert page.locator("script").count() == 0
        assert page.get_by_alt_text("The graph").evaluate("picture => picture.naturalWidth") > 420
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert min(page.locator("body *").evaluate_all(CONTRASTS)) >= 4.5
