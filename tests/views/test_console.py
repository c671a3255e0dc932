import io
import os
import re
import subprocess
import sys

import pytest

from microcrew import Agent, Crew, Loop, Map, RunError, step, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.views.console import Console
from tests.model_server import Say, error, model_server  # noqa: F401


class Terminal(io.StringIO):
    def isatty(self):
        return True


def add(a: int, b: int) -> int:
    return a + b


def pair(replies, **options):
    with Crew(llm=ScriptedLLM(replies), **options) as crew:
        Agent("Adder", "", "Add.", tools=add) >> Agent("Teller", "", "Tell.")
    return crew


def test_it_shows_who_runs_their_thoughts_calls_outputs_time_and_tokens(capsys):
    result = pair(
        [
            "<think>I need the tool.</think>" + '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>',
            "3",
            "It is\nthree.",
        ]
    ).run()
    out = capsys.readouterr().out
    expected = [
        "Adder  started · 1 of 2",
        "Adder  thinks: I need the tool.",
        "Adder  add(a=1, b=2)",
        "Adder  add: 3",
        "Teller  started · 2 of 2",
        f"s · {result['Teller'].usage.total_tokens} tokens\n  │ It is\n  │ three.\n",
        f"s · {result.usage.total_tokens} tokens · 3 requests",
    ]
    assert sorted(expected, key=out.index) == expected
    assert "\x1b" not in out


def test_it_is_silent_when_not_verbose(capsys):
    pair(["3", "three"], verbose=False).run()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_no_color_is_set(monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    pair(["3", "three"], verbose=False, on_event=Console(terminal := Terminal())).run()
    assert ("\x1b[" in terminal.getvalue()) == (not no_color)


def test_control_characters_from_a_model_or_a_name_never_reach_the_terminal(capsys):
    text = "a\x1b[2Jb\x9bc\rd\x07e\u202ef"
    with Crew(llm=ScriptedLLM([call("add", a=text, b=1), text])) as crew:
        Agent(f"{text}\nforged", "", "Go.", tools=add)
    crew.run()
    out = capsys.readouterr().out
    assert r"│ a\x1b[2Jb\x9bc\rd\x07e\u202ef" in out
    assert all(line.isprintable() and not line.startswith("forged") for line in out.split("\n"))


def test_a_cp1252_console_gets_what_it_can_show():
    script = (
        "from microcrew import Agent; from microcrew.testing import ScriptedLLM\n"
        "Agent('A', '', 'Go.', llm=ScriptedLLM(['caf\\xe9 \\u2192 \\U0001f30a'])).run()"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert ran.stderr == b""
    assert "  | café -> ?" in ran.stdout.decode("cp1252")


def test_a_resumed_run_says_what_was_reused_and_what_that_saved(capsys):
    crew = pair(lambda _: "3")
    first = crew.run()
    crew.agents[1].task_description = "Tell it again."
    capsys.readouterr()
    crew.run(resume=first)
    out, saved = capsys.readouterr().out, f"saved {first['Adder'].usage.total_tokens} tokens"
    assert f"Adder  reused · {saved}" in out
    assert "Teller  done" in out
    assert out.endswith(f"1 request · 1 call reused · {saved}\n")


def test_usage_that_a_service_leaves_out_is_unknown_not_zero(model_server, capsys):  # noqa: F811
    model_server.reply = [Say("hi", usage=None)]
    Agent("A", "", "Go.", llm=model_server.llm()).run()
    assert "tokens unknown" in capsys.readouterr().out


def test_retries_and_fallbacks_show(model_server, capsys):  # noqa: F811
    model_server.reply = [error(503, "overloaded"), error(404, "no such model", code="model_not_found"), "hi"]
    Agent("A", "", "Go.", llm=[model_server.llm("first"), model_server.llm("second")]).run()
    retry, fallback = [line for line in capsys.readouterr().out.splitlines() if line.startswith("! A")]
    assert "retries first" in retry
    assert "overloaded" in retry
    assert "falls back from first to second" in fallback


def test_a_wait_for_a_rate_limit_shows(model_server, capsys):  # noqa: F811
    model_server.reply = [error(429, "slow down", {"retry-after": "1"}), "hi"]
    Agent("A", "", "Go.", llm=model_server.llm()).run()
    assert re.search(r"! A  waits .*s for the rate limit of test-model", capsys.readouterr().out)


def test_a_loop_names_its_rounds(capsys):
    with Crew(llm=ScriptedLLM(["no", "yes"])) as crew, Loop(until=lambda text: text == "yes", name="revise"):
        Agent("Critic", "", "Judge.")
    crew.run()
    out = capsys.readouterr().out
    assert "revise[2] / Critic  done" in out
    assert "round 2 ended, condition met" in out


def test_a_map_of_a_thousand_is_a_screenful_that_still_names_a_failure(capsys):
    with Crew() as crew, Map(over="items", name="each"):
        step(lambda item: 1 / (item - 500), name="divide")
    with pytest.raises(RunError):
        crew.run({"items": list(range(1001))})
    out = capsys.readouterr().out
    assert len(out.splitlines()) < 30
    assert "each[500] / divide  failed" in out
    assert "1,001 of 1,001 items · 1 failed" in out


def test_a_paused_run_lists_its_questions_by_id(capsys):
    with Crew(llm=ScriptedLLM([call("add", a=1, b=2)])) as crew:
        Agent("A", "", "Go.", tools=tool(add, approve=True))
    (question,) = crew.run().questions
    assert capsys.readouterr().out.endswith(f"│ {question.id}: {question.text}\n")
