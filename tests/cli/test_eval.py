import json
from pathlib import Path

import pytest

from tests.model_server import error

CREW = """
name: shouting
agents:
  - {name: Thinker, task_description: "Think of {word}"}
  - {name: Shouter, task_description: "TASK {word}", after: Thinker}
"""
SCORES = """
from microcrew.evals import rubric
def short(result, case): return len(result.output) < 4
def broken(result, case): return 1 / 0
more = {"half": lambda result, case: 0.5, "kind": rubric("It is kind.")}
"""
EVAL = ("eval", "crew.yaml", "cases.csv")


def reply(request):
    """It shouts whatever it is asked to, and an ant always."""
    if "Requirement" in request.prompt:
        return None
    *_, verb, word = request.prompt.split()
    return word.upper() if verb == "Shout" or word == "ant" else word


@pytest.fixture
def server(default_model, folder):
    Path("crew.yaml").write_text(CREW.replace("TASK", "Say"))
    Path("cases.csv").write_text("word;expected\nant;ANT\nbee;BEE\nwasp;WASP\nfly;fly\n", encoding="utf-8-sig")
    Path("eval_scores.py").write_text(SCORES)
    default_model.reply = reply
    return default_model


def test_the_score_and_the_misses_go_to_stdout(cli, server):
    done = cli(*EVAL, "--llm", "groq:other")
    assert (done.code, done.out.splitlines()[0]) == (0, "shouting: 50.0% on 4 cases (95% interval 15% to 85%)")
    assert [line.split() for line in done.out.splitlines()[-2:]] == [
        ["2", "missed", "0%", "bee", "BEE", "bee"],
        ["3", "missed", "0%", "wasp", "WASP", "wasp"],
    ]
    assert {request["model"] for request in server.requests} == {"other"}
    assert cli(*EVAL, "--quiet").err == ""


@pytest.mark.parametrize(("least", "code"), [("0.5", 0), ("50%", 0), ("0.51", 1)])
def test_at_least_sets_the_exit_code_and_the_page_is_written_either_way(cli, least, code):
    end = cli(*EVAL, "--at-least", least, "-o", "page.html", "--quiet")
    assert (end.code, "under --at-least" in end.err) == (code, bool(code))
    assert "50.0%" in Path("page.html").read_text(encoding="utf-8")


def test_with_a_store_an_edit_pays_for_itself_alone_and_is_compared_with_the_time_before(cli):
    stored = (*EVAL, "--store", "runs.db", "--json")
    assert json.loads(cli(*stored).out)["comparison"] is None
    Path("crew.yaml").write_text(CREW.replace("TASK", "Shout"))
    assert cli(*stored, "--budget", "requests=1").code == 1  # which leaves the earlier scores as they are
    after = json.loads(cli(*stored, "-o", "page.html").out)
    assert (after["score"], after["usage"]["requests"], after["saved"]["requests"]) == (0.75, 3, 5)
    assert after["comparison"] == {"change": 0.25, "significant": False, "p_value": 1, "fixed": [1, 2], "broken": [3]}
    assert (after["cases"][3]["expected"], after["cases"][3]["output"]) == ("fly", "FLY")
    assert "2 fixed · 1 broken" in Path("page.html").read_text(encoding="utf-8")


def test_scores_come_from_a_module_and_one_agent_can_be_scored_alone(cli, server):
    names = [f"--score=eval_scores:{name}" for name in ("short", "more", "broken")]
    scored = json.loads(cli(*EVAL, *names, "--agent", "Shouter", "--repeats", "2", "--json").out)
    assert scored["scores"] == {"short": 0.75, "half": 0.5, "kind": 1, "broken": 0}
    assert "ZeroDivisionError" in scored["cases"][0]["error"]
    assert (len(server.requests), any("Think" in request.prompt for request in server.requests)) == (16, False)


def test_a_refused_key_is_a_failure_and_no_score_of_zero(cli, server):
    server.reply = lambda _: error(401, "Invalid API Key", code="invalid_api_key")
    end = cli(*EVAL)
    assert (end.code, "stopped early" in end.out) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--at-least 90", "is no score"),
        ("--repeats 0", "would run nothing"),
        ("--agent shouter", "Did you mean 'Shouter'?"),
        ("--score eval_scores:shrot", "Did you mean 'short'?"),
        ("--score short", "module:name"),
        ("-o cases.csv", "End its name in .html"),
    ],
)
def test_a_mistake_is_refused_before_any_call(cli, server, flags, cause):
    end = cli(*EVAL, *flags.split())
    assert (end.code, end.out, server.requests) == (2, "", [])
    assert cause in end.err


def test_an_outage_fails_and_becomes_no_baseline(cli, server):
    server.reply = lambda _: error(400, "Try later")
    end = cli(*EVAL, "--store", "runs.db")
    assert (end.code, "4 of the cases could not be run" in end.out) == (1, True)
    server.reply = reply
    end = cli(*EVAL, "--store", "runs.db")
    assert (end.code, "earlier" in end.out) == (0, False)


def test_several_models_are_set_side_by_side(cli, server):
    server.reply = lambda request: reply(request).upper() if request["model"] == "loud" else reply(request)
    models = ("--llm", "groq:soft", "--llm", "groq:loud")
    head, soft, loud = cli(*EVAL, *models).out.splitlines()
    assert all(title in head for title in ("SCORE", "INTERVAL", "COST", "TIME"))
    assert (soft.split()[:5], loud.split()[1]) == (["groq:soft", "50.0%", "15%", "to", "85%"], "75.0%")
    assert "2 fixed · 1 broken" in loud
    end = cli(*EVAL, *models, "--json", "--at-least", "0.6")
    assert (end.code, json.loads(end.out)["models"]["groq:loud"]["score"]) == (1, 0.75)


COMMENTED = """# Our crew.
name: shouting
agents:
  - &first
    name: Shouter  # It has one job.
    task_description: "Say {word}"
  - <<: *first
    name: Spare
    enabled: false
"""
IMPROVE = ("improve", "crew.yaml", "cases.csv", "--budget", "requests=300")


@pytest.fixture
def improvable(server):
    Path("crew.yaml").write_text(COMMENTED)
    Path("cases.csv").write_text("word,expected\n" + "".join(f"w{n},W{n}\n" for n in range(9)))
    server.reply = lambda request: "Be loud.\nShout {word}" if "went wrong" in request.prompt else reply(request)


def test_improve_shows_a_diff_and_writes_the_yaml_with_its_comments(cli, improvable):
    end = cli(*IMPROVE, "--save", "crew.yaml", "-o", "page.html")
    assert (end.code, "- Say {word}\n+ Be loud.\n+ Shout {word}" in end.out) == (0, True)
    written = COMMENTED.replace('"Say {word}"', "|-\n      Be loud.\n      Shout {word}")
    assert Path("crew.yaml").read_text() == written + '    task_description: "Say {word}"\n'
    assert cli(*EVAL, "--at-least", "1").code == 0


def test_improve_writes_examples_that_the_crew_then_has(cli, server, improvable):
    server.reply = lambda request: reply(request).upper() if len(request["messages"]) > 1 else reply(request)
    found = json.loads(cli(*IMPROVE, "--save", "crew.yaml", "--json").out)
    assert (found["before"]["score"], found["after"]["score"], list(found["changes"]["Shouter"])) == (
        0,
        1,
        ["examples"],
    )
    assert cli(*EVAL, "--at-least", "1").code == 0


@pytest.mark.parametrize(("flags", "cause"), [(IMPROVE[:3], "--budget"), ((*IMPROVE, "--save", "cases.csv"), ".json")])
def test_a_mistake_in_improve_is_refused_before_any_call(cli, server, improvable, flags, cause):
    end = cli(*flags)
    assert (end.code, cause in end.err, server.requests) == (2, True, [])
