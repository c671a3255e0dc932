import asyncio
import os
import subprocess
import sys

import pytest

from microcrew import Agent, Crew, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user
from tests.views.samples import REVIEW_LOOP

pty = pytest.importorskip("pty")


@pytest.fixture
def type_in(monkeypatch):
    """Makes stdin a real terminal, and types at it."""
    keyboard, terminal = pty.openpty()
    with open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda text: os.write(keyboard, text.encode())
    os.close(keyboard)


def senders(text="hi", names=("A",)):
    sent = []

    @tool(approve=True)
    def send(text: str) -> None:
        sent.append(text)

    llm = ScriptedLLM({name: [call("send", text=text), "finished"] for name in names})
    with Crew(llm=llm, verbose=False) as crew:
        for name in names:
            Agent(name, "", "Send.", tools=send)
    return crew, sent


@pytest.mark.parametrize(("typed", "allowed"), [("y", True), (" YES ", True), ("", False), ("yes, but later", False)])
def test_only_a_yes_approves(type_in, typed, allowed):
    crew, sent = senders()
    type_in(f"{typed}\n")
    (record,) = crew.run()["A"].tool_calls
    assert sent == ["hi"] * allowed
    assert allowed or record.result.endswith(typed or "no")


def test_the_whole_question_is_on_stderr_with_invisible_characters_spelled_out(type_in, capsys):
    crew, _ = senders("x" * 50_000 + "\u200b\u202e\U000e0041\ufe0f\x9b end")
    type_in("y\n")
    crew.run()
    out, err = capsys.readouterr()
    assert out == ""
    assert "x" * 50_000 + r"\u200b\u202e\U000e0041\ufe0f\x9b end" in err


def test_an_open_question_gets_the_typed_text(type_in):
    with Crew(llm=ScriptedLLM([call("ask_user", question="Where?"), "ok"]), verbose=False) as crew:
        Agent("A", "", "Ask.", tools=ask_user)
    type_in("Lisbon\n")
    assert crew.run()["A"].tool_calls[0].result == "Lisbon"


def test_the_end_of_input_pauses_the_run(type_in):
    type_in("\x04")
    assert senders()[0].run().status == "paused"


def test_piped_input_is_never_taken_for_an_answer(monkeypatch, tmp_path):
    (tmp_path / "data").write_text("y\n")
    with open(tmp_path / "data") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert senders()[0].run().status == "paused"


def test_questions_at_the_same_time_each_get_the_answer_typed_under_them(type_in, capsys):
    crew, _ = senders(names="ABC")
    type_in("one\ntwo\nthree\n")
    result = asyncio.run(crew.arun())
    order = [line[0] for line in capsys.readouterr().err.splitlines() if " asks: " in line]
    assert [result[name].tool_calls[0].result.split()[-1] for name in order] == ["one", "two", "three"]


def test_a_question_that_was_cancelled_does_not_take_the_next_answer(type_in, capsys):
    async def until_asked():
        while " asks: " not in capsys.readouterr().err:
            await asyncio.sleep(0.01)

    async def interrupt_and_run_again():
        first = asyncio.create_task(crew.arun())
        await until_asked()
        first.cancel()
        second = asyncio.create_task(senders_again.arun())
        await until_asked()
        type_in("y\n")
        await second

    (crew, sent), (senders_again, sent_again) = senders(), senders()
    asyncio.run(asyncio.wait_for(interrupt_and_run_again(), 30))
    assert (sent, sent_again) == ([], ["hi"])


def test_a_person_at_a_terminal_sends_a_draft_back_and_takes_the_next():
    keyboard, terminal = pty.openpty()

    def read_until(words):
        screen = b""
        while words.encode() not in screen:
            screen += os.read(keyboard, 4096)
        return screen.decode()

    command = [sys.executable, "-c", REVIEW_LOOP]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as program:
        os.close(terminal)
        with open(keyboard, "wb", buffering=0) as keys:
            for draft, answer in (("A long and winding draft.", b"Make it shorter.\n"), ("A short draft.", b"ok\n")):
                assert draft in read_until("Your answer: ").partition("Editor asks:")[2]
                keys.write(answer)
            read_until("Published: A short draft.")
            assert program.wait() == 0
