import pytest
from jupyter_client.manager import start_new_kernel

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

    def run(code, answer=None):
        messages = []

        def keep(message):
            messages.append((message["msg_type"], message["content"]))

        def reply(message):
            keep(message)
            client.input(answer)

        options = {"allow_stdin": answer is not None, "output_hook": keep, "stdin_hook": reply, "timeout": 60}
        assert client.execute_interactive(code, **options)["content"]["status"] == "ok", messages
        return messages

    run(SETUP)
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def of(messages, *kinds):
    return [content for kind, content in messages if kind in kinds]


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
    messages = cell(f"{how}['A'].tool_calls[0].result", answer="y")
    assert 'Allow send with {"text": "hi"}' in of(messages, "input_request")[0]["prompt"]
    assert of(messages, "execute_result")[0]["data"]["text/plain"] == "'sent'"


def test_a_kernel_that_allows_no_input_pauses_the_run(cell):
    table = of(cell("sender().run()"), "execute_result")[0]["data"]["text/html"]
    assert "paused" in table
    assert "Allow send" in table
