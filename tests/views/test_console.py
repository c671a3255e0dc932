import io
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from microcrew import Agent, Attachment, Crew, Loop, Map, RunError, step, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.views.console import Console
from tests.model_server import Say, error, model_server  # noqa: F401
from tests.views.samples import picture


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
        f"s · {result['Teller'].usage.total_tokens} tokens · $0\n  │ It is\n  │ three.\n",
        f"s · {result.usage.total_tokens} tokens · $0 · 3 requests",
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
    assert re.search(f"1 request · {saved}.* · 1 call reused\n$", out)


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


def test_cost_stands_beside_tokens_and_a_resumed_run_says_what_it_saved(model_server, capsys):  # noqa: F811
    model_server.reply = lambda _: Say("ok", usage=(1000, 100))
    with Crew(llm=model_server.llm(price=(3, 15))) as crew:
        Agent("A", "", "Go.") >> Agent("B", "", "Go.")
    first = crew.run()
    assert "2,200 tokens · $0.0090 · 2 requests" in capsys.readouterr().out
    crew.run(resume=first, rerun="B")
    assert "1,100 tokens · $0.0045 · 1 request · saved 1,100 tokens and $0.0045" in capsys.readouterr().out


def test_a_sum_with_an_unknown_part_says_that_it_is_partial(model_server, capsys):  # noqa: F811
    model_server.reply = [Say("ok", usage=(1000, 100)), Say("ok", usage=None)]
    with Crew(llm=model_server.llm(price=(3, 15))) as crew:
        Agent("A", "", "Go.") >> Agent("B", "", "Go.")
    crew.run()
    assert "1,100 tokens · $0.0045 (partial) · 2 requests" in capsys.readouterr().out


def test_a_quiet_run_loads_no_price_list_and_a_log_loads_no_templates(default_model):
    script = (
        "import sys; from microcrew import Agent, Crew\n"
        "with Crew(verbose=False) as crew: Agent('A', '', 'Go.')\n"
        "crew.run(); assert 'genai_prices' not in sys.modules\n"
        "crew.verbose = True; crew.run(); assert not {'jinja2', 'graphviz'} & set(sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_an_attachment_is_named_and_a_check_is_mentioned(capsys):
    with Crew(llm=ScriptedLLM(["ok"])) as crew:
        step(lambda: Attachment(picture("red")), name="scan") >> Agent("A", "", "Go.", check=bool)
    crew.run()
    out = capsys.readouterr().out
    assert "│ [picture " in out
    assert "base64" not in out
    assert "A  answer checked" in out


def rows(count, **options):
    """A map in which every seventh row fails."""
    with Crew(**options) as crew, Map(over="rows", name="each", tolerate=1.0):
        step(lambda item: 1 / (item["n"] % 7), name="divide")
    return crew, {"rows": [{"name": f"Row {n}", "n": n} for n in range(count)]}


def test_in_a_log_a_large_map_is_a_screenful_that_names_its_first_failures(capsys):
    crew, inputs = rows(500)
    crew.run(inputs)
    out = capsys.readouterr().out
    assert len(out.splitlines()) < 30
    assert "each[7]  Row 7, 7 · failed\n  │ divide failed: ZeroDivisionError" in out
    assert "each  250 of 500 items" in out
    assert "each  done · 500 of 500 items · 72 failed" in out


def test_at_a_terminal_a_large_map_is_one_line_with_failures_and_time_left(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    crew, inputs = rows(100, verbose=False, max_concurrency=1)
    console, ended = Console(terminal := Terminal()), 0
    for event in crew.stream(inputs):
        ended += event.kind == "item_finished"
        console(replace(event, time=1000 + ended * 6.0))
    assert "██████░░░░░░ each  50 of 100 items · 8 failed · 5 min 0 s left" in terminal.getvalue()
    left_on_screen = [line.rpartition("\r\x1b[K")[2] for line in terminal.getvalue().split("\n")]
    assert not any("░" in line for line in left_on_screen)
    assert len(left_on_screen) < 20


def test_a_bar_counts_cost_and_replayed_items(model_server, capsys):  # noqa: F811
    model_server.reply = lambda _: Say("ok", usage=(1000, 100))
    with Crew(llm=model_server.llm(price=(3, 15))) as crew, Map(over="rows"):
        Agent("A", "", "Score {item}.")
    crew.run({"rows": list(range(20))}, resume=crew.run({"rows": list(range(8))}))
    assert re.search(r"20 of 20 items · 8 reused · .*s · 13,200 tokens · \$0.054\n", capsys.readouterr().out)


def test_a_map_that_gives_up_says_how_far_it_got(capsys):
    with Crew(max_concurrency=1) as crew, Map(over="items", name="each", tolerate=2):
        step(lambda item: 1 / 0, name="divide")
    with pytest.raises(RunError):
        crew.run({"items": list(range(100))})
    assert "each  failed · 3 of 100 items · 3 failed" in capsys.readouterr().out


def test_a_paused_run_lists_its_questions_by_id(capsys):
    with Crew(llm=ScriptedLLM([call("add", a=1, b=2)])) as crew:
        Agent("A", "", "Go.", tools=tool(add, approve=True))
    (question,) = crew.run().questions
    assert capsys.readouterr().out.endswith(f"│ {question.id}: {question.text}\n")
