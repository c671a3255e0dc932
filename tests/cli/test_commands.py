import asyncio
import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

from microcrew import Attachment, Crew
from tests.cli.spawning import spawn
from tests.model_server import Say, error, tool_call

CREW = """
name: poems
agents:
  - {name: Poet, task_description: "Write about {topic}.", tools: [ask_user, {Files: {root: ., approve: true}}]}
  - {name: Critic, task_description: Judge., after: Poet}
"""
APP = """
import os, subprocess, sys
from microcrew import Agent, Crew, step
print("noise on import")
class Note: pass
with Crew() as crew:
    @step
    def work(*, numbers=()):
        print("noise in a step")
        subprocess.run([sys.executable, "-S", "-c", "print('noise from a child')"])
        return {"sum": sum(numbers), "module": Note.__module__, "colour": os.environ.get("TEST_COLOUR")}
helper = Agent("Helper", "", "Reply.")
"""
RUN = ("run", "crew.yaml", "--input", "topic=a=b")


@pytest.fixture
def server(default_model, folder):
    """The default model, in a folder that holds crew.yaml and cli_app.py."""
    Path("crew.yaml").write_text(CREW)
    Path("cli_app.py").write_text(APP)
    return default_model


def test_the_result_goes_to_stdout_and_progress_to_stderr(cli, server):
    server.reply = ["a poem", "splendid"]
    done = cli(*RUN, "--llm", "groq:other")
    assert (done.code, done.out) == (0, "splendid\n")
    assert "a poem" in done.err
    assert "Write about a=b." in server.requests[0].prompt
    assert server.requests[0]["model"] == "other"
    assert cli(*RUN, "--quiet").err == ""
    assert sorted(os.listdir()) == ["cli_app.py", "crew.yaml"]


def test_a_forgotten_input_is_pointed_out(cli):
    assert "--input topic=" in cli("run", "crew.yaml", "--quiet").err


def test_a_message_may_follow_the_flags_or_come_from_stdin(cli, server):
    assert cli("run", "cli_app.py:helper", "--quiet", "first message").out == "ok\n"
    assert cli("run", "cli_app.py:helper", "-", stdin="second\nmessage").code == 0
    assert "first message" in server.requests[0].prompt
    assert "second\nmessage" in server.requests[1].prompt


def test_json_stays_clean_whatever_the_crew_prints_and_env_files_are_read(server):
    Path(".env").write_text("TEST_COLOUR=teal\r\n", encoding="utf-8-sig")
    out, err = spawn("run", "cli_app.py:crew", "--json", "--input", "numbers:=[1, 2]").communicate()
    result = json.loads(out)
    assert result["output"] == {"sum": 3, "module": "cli_app", "colour": "teal"}
    assert (result["status"], result["nodes"]["work"]["status"]) == ("done", "done")
    assert err.count("noise") == 3


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("export TEST_COLOUR = deep teal  # a note", "deep teal"),
        ("# a note\n\nTEST_COLOUR=a#b=$c", "a#b=$c"),
        ('TEST_COLOUR=" a # b" # a note', " a # b"),
        ("TEST_COLOUR='é\"'", 'é"'),
        ("TEST_COLOUR= # none yet", ""),
        ('TEST_COLOUR="Kind regards,\nThe shop"', "Kind regards,\nThe shop"),
        ("TEST_COLOUR=${HOME}", "${HOME}"),
    ],
)
def test_an_env_file_is_read_as_people_write_it(cli, monkeypatch, line, value):
    monkeypatch.setattr(os, "environ", {**os.environ, "TEST_SET": "before"})
    Path(".env").write_text(f"{line}\nTEST_SET=after", encoding="utf-8")
    assert cli(*RUN).code == 0
    assert (os.environ["TEST_COLOUR"], os.environ["TEST_SET"]) == (value, "before")


def test_a_bad_env_file_is_pointed_out_and_never_shown(server):
    for content, code, cause in [("KEY=s3cret".encode("utf-16"), 2, ".env. Save it"), (b'KEY="s3cret', 0, "line 1")]:
        Path(".env").write_bytes(content)
        process = spawn("plot", "crew.yaml")
        _, err = process.communicate()
        assert (process.returncode, cause in err, "s3cret" in err) == (code, True, False)


def test_a_virtual_environment_called_env_is_no_env_file(cli):
    Path(".env").mkdir()
    assert cli(*RUN).code == 0


def test_an_input_can_be_a_picture_and_a_handle_stays_text(cli, server):
    Image.new("RGB", (8, 8)).save("scan", "PNG")
    assert cli("run", "crew.yaml", "--input", "topic=@scan", "--llm", "groq:a-model-that-sees").code == 0
    assert Attachment("scan").data_url in json.dumps(server.requests[0])
    assert "There is no file 'ann'" in cli("run", "crew.yaml", "--input", "topic=@ann").err
    assert "Write about @ann." in server.requests[2].prompt
    assert cli("run", "crew.yaml", "--input", 'topic:="@scan"').code == 0
    assert "Write about @scan." in server.requests[4].prompt


def test_a_budget_in_dollars_stops_a_run_and_its_cost_is_shown(cli, server):
    server.reply = lambda _: Say("words", usage=(1_000_000, 0))
    stored = (*RUN, "--llm", "groq:llama-3.1-8b-instant", "--store", "runs.db", "--run-id", "r1", "--json")
    short = json.loads(cli(*stored, "--budget", "0.01").out)
    assert (short["status"], "0.01 dollars" in short["error"], short["usage"]["requests"]) == ("failed", True, 1)
    whole = json.loads(cli(*stored, "--budget", "5", "--budget", "requests=1").out)
    cost = whole["usage"]["cost"]
    assert (whole["status"], whole["saved"]["cost"], cost > 0.01) == ("done", cost, True)
    assert f"2,000,000 tokens · ${2 * cost:.2f}" in cli("runs").out
    assert json.loads(cli("runs", "--json").out)[0]["usage"]["cost"] == pytest.approx(2 * cost)


def test_a_budget_flag_leaves_the_crews_other_limits(cli):
    Path("crew.yaml").write_text(CREW + "budget: {requests: 1}")
    assert "budget of 1 requests" in cli(*RUN, "--budget", "tokens=99999", "--quiet").err


def test_a_failed_run_exits_with_1_and_resumes_without_paying_twice(cli, server):
    server.reply = ["a poem", error(400, "the service says no"), "splendid", "again"]
    stored = (*RUN, "--store", "runs.db", "--run-id", "r1", "--quiet")
    failed = cli(*stored)
    assert (failed.code, failed.out) == (1, "")
    assert "the service says no" in failed.err
    assert cli(*stored).out == "splendid\n"
    assert cli(*stored, "--rerun", "Critic").out == "again\n"
    assert len(server.requests) == 4


def test_a_paused_run_exits_with_3_and_goes_on_with_its_answers(cli, server):
    server.reply = [tool_call("ask_user", question="Name?"), tool_call("write_file", path="p.txt", text="hi"), "saved"]
    paused = cli(*RUN, "--store", "runs.db", "--json")
    result = json.loads(paused.out)
    (question,) = result["questions"]
    assert (paused.code, result["status"], question["text"]) == (3, "paused", "Name?")

    again = ("run", "crew.yaml", "--store", "runs.db")
    approval = cli(*again, "--run-id", result["run_id"], "--answer", f"{question['id']}=p.txt")
    assert (approval.code, approval.out, Path("p.txt").exists()) == (3, "", False)
    advice = approval.err.rpartition("the same command with ")[2].split()
    assert cli(*again, *advice).code == 0
    assert Path("p.txt").read_text() == "hi"


def test_ctrl_c_exits_with_130_and_keeps_what_is_done(cli, server):
    waiting = threading.Event()

    async def reply(request):
        if "Judge." in request.prompt and not waiting.is_set():
            waiting.set()
            await asyncio.sleep(100)

    server.reply = reply
    stored = (*RUN, "--store", "runs.db", "--run-id", "r1")
    process = spawn(*stored)
    assert waiting.wait(60)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (process.returncode, out) == (130, "")
    assert "Traceback" not in err
    assert json.loads(cli(*stored, "--json").out)["usage"]["requests"] == 1


def test_a_chat_remembers_asks_back_and_outlives_a_failed_turn(cli, server):
    server.reply = ["poem 1", "one", error(400, "no"), tool_call("ask_user", question="How long?"), "poem 2", "two"]
    chat = cli(*RUN, "--chat", "--quiet", stdin="I am Sam\n\nbreak\nanother\nfour lines\n")
    assert (chat.code, chat.out) == (1, "one\ntwo\n")
    assert "How long?" in chat.err
    assert "I am Sam" in server.requests[-2].prompt
    assert server.requests[-2]["messages"][-1]["content"] == "four lines"


def test_a_session_lasts_from_one_command_to_the_next(cli, server):
    for session, message in [("a", "I am Sam"), ("b", "Hello"), ("a", "Who am I?")]:
        cli("run", "cli_app.py:helper", message, "--store", "runs.db", "--session", session)
    assert ["I am Sam" in request.prompt for request in server.requests] == [True, False, True]


def test_stored_runs_can_be_listed_reported_and_deleted(cli, server):
    server.reply = ["a singular poem"]
    for run_id in ("r1", "r2"):
        cli(*RUN, "--store", "runs.db", "--run-id", run_id)
    assert [line.split()[:2] for line in cli("runs").out.splitlines()[1:]] == [["r2", "done"], ["r1", "done"]]
    assert Path(cli("report", "r1").out.strip()).name == "run.html"
    assert "a singular poem" in Path("run.html").read_text()
    assert cli("runs", "--delete", "r1").code == 0
    assert [run["run_id"] for run in json.loads(cli("runs", "--json").out)] == ["r2"]
    assert "has no run 'r1'" in cli("report", "r1").err


def test_a_plot_is_text_or_a_picture_and_calls_no_model(cli, server):
    assert "Critic  after Poet" in cli("plot", "crew.yaml").out
    assert cli("plot", "crew.yaml", "-o", "crew.svg").code == 0
    assert "Critic</text>" in Path("crew.svg").read_text()
    assert not server.requests


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run missing.yaml", "There is no file 'missing.yaml'"),
        ("run bad.yaml", "bad.yaml:1: There is no key 'agent'. Did you mean 'agents'?"),
        ("run bad.py:crew", "bad.py, line 2: NameError"),
        ("run cli_app.py:crw", "Did you mean 'crew'?"),
        ("run cli_app.py:os", "is a module. Name a Crew"),
        ("run crew.yaml --input topic", "name=value"),
        ("run crew.yaml --input topic:=[", "not JSON"),
        ("run crew.yaml --input subject=x", "mentions {topic}"),
        ("run crew.yaml --input topic=@absent.PDF", "Can't attach absent.PDF"),
        ("run crew.yaml --input topic=@bad.py", "bad.py is no PNG"),
        ("run crew.yaml --budget euros=2", "is no limit"),
        ("run crew.yaml --budget nan", "is no limit"),
        ("run crew.yaml --budget 1 --llm groq:unlisted", "price of groq:unlisted is unknown"),
        ("run crew.yaml --out scored.csv", "Name it with --each"),
        ("run crew.yaml --session s", "Add --store"),
        ("run crew.yaml --store crew.yaml", "is no store"),
        ("run crew.yaml --chat --run-id r", "Leave out --run-id"),
        ("plot crew.yaml -o crew.doc", "End its name in"),
        ("plot crew.yaml -o nowhere/crew.dot", "No such file"),
        ("serve crew.yaml --port http", "is no port"),
        ("worker crew.yaml", "--engine"),
        ("worker crew.yaml --engine temporal://127.0.0.1:1 --slots 0", "would run nothing"),
        ("meta goal --packages", "Add --toolbox"),
        ("meta goal --no-web --tool cli_app:wrok", "Did you mean 'work'?"),
        ("runs", "There is no store at runs.db"),
        ("report r1 --store deep/runs.db", "There is no store"),
        ("rnu", "invalid choice"),
    ],
)
def test_a_mistake_exits_with_2_names_its_cause_and_makes_no_file(cli, server, command, expected):
    Path("bad.yaml").write_text("agent: []")
    Path("bad.py").write_text("import os\nundefined")
    end = cli(*command.split())
    assert (end.code, end.out, server.requests) == (2, "", [])
    assert expected in end.err
    assert set(os.listdir()) <= {"crew.yaml", "cli_app.py", "bad.yaml", "bad.py", "__pycache__"}


def test_with_json_a_mistake_is_json_too(cli):
    assert json.loads(cli("run", "missing.yaml", "--json").out)["status"] == "error"


def test_a_served_crew_takes_its_port_and_token_from_the_environment_and_yaml_can_call_it(server, monkeypatch):
    monkeypatch.setenv("PORT", "0")
    monkeypatch.setenv("MICROCREW_TOKEN", "sesame")
    with spawn("serve", "cli_app.py:helper", "--store", "runs.db") as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            Path("caller.yaml").write_text(f"""
            agents:
              - {{name: Far, remote: "{url}", token_env: MICROCREW_TOKEN}}
              - name: Near
                task_description: Ask.
                after: Far
                tools: [{{Remote: {{name: oracle, url: "{url}", token_env: MICROCREW_TOKEN}}}}]
            """)
            server.reply = ["from afar", tool_call("oracle", message="well?"), "so be it", "done"]
            result = Crew.from_yaml("caller.yaml").run("hello")
        finally:
            process.terminate()
    assert (list(result), result["Far"].output) == (["Far", "Near"], "from afar")
    assert result["Near"].tool_calls[0].result == "so be it"
    assert (process.returncode, Path("runs.db").exists()) == (0, True)


def plan(*tools):
    return json.dumps(
        {"agents": [{"name": "Scribe", "role": "scribe", "task": "Save.", "tools": tools, "depends_on": []}]}
    )


def verdict(met):
    return json.dumps({"answer": "the verdict", "met": met})


def test_meta_asks_before_it_writes_a_file(cli, server):
    server.reply = [plan("write_file"), tool_call("write_file", path="x.txt", text="hi")]
    assert cli("meta", "save hi", "--no-web").code == 3
    assert not Path("x.txt").exists()


def test_meta_works_within_its_grants_and_saves_a_plan_that_runs_alone(cli, server):
    write = tool_call("write_file", path="x.txt", text="hi")
    server.reply = [plan("write_file"), write, "saved", verdict(True), write, "saved again"]
    done = cli("meta", "save hi", "--no-web", "--files", "out", "--no-approval", "--save", "plan.yaml")
    assert (done.code, done.out) == (0, "the verdict\n")
    assert "web_search" not in server.requests[0].prompt
    Path("out/x.txt").unlink()
    assert cli("run", "plan.yaml").out == "saved again\n"
    assert Path("out/x.txt").read_text() == "hi"


def test_meta_exits_with_1_when_the_goal_is_not_met(cli, server):
    server.reply = [plan("getlogin"), "no luck", verdict(False)] * 3
    Path("extra.py").write_text("def getlogin(): return 'nobody'")
    end = cli("meta", "who am I?", "--no-web", "--no-files", "--no-toolbox", "--no-ask", "--tool", "extra:getlogin")
    assert (end.code, "the verdict" in end.out) == (1, True)
    assert [tool["function"]["name"] for tool in server.requests[1]["tools"]] == ["getlogin"]


def test_meta_goes_without_a_web_extra_that_is_only_partly_installed_unless_asked_for_it(cli, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "trafilatura", None)
    assert "microcrew[web]" in cli("meta", "list files", "--web").err
    server.reply = [plan("list_files"), "none", verdict(True)]
    assert cli("meta", "list files", "--no-toolbox").code == 0
    assert "web_search" not in server.requests[0].prompt
