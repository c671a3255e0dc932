import csv
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from microcrew import Crew
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Tasks
from tests.mail_server import mail_server
from tests.search_server import search_server

EXAMPLE = Path(__file__).parents[2] / "examples" / "assistant"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the example, whose searches go to a local server, and which fetches no page."""
    copy = shutil.copytree(EXAMPLE, tmp_path / "assistant", ignore=shutil.ignore_patterns("*.db*", ".env"))
    file = copy / "crew.yaml"
    file.write_text(file.read_text().replace("Web: {", "Web: {only: web_search, "))
    with search_server() as site:
        monkeypatch.setenv("MICROCREW_SEARCH_URL", site.search_url)
        yield copy


def scripted(folder, name, *replies):
    """The router picks the agent of this name, which ends by repeating its last tool result."""
    crew, data = Crew.from_yaml(folder / "crew.yaml"), yaml.safe_load((folder / "crew.yaml").read_text())
    (choice,) = [agent["when"] for agent in data["agents"] if agent["name"].lower() == name]
    crew.llm, crew.verbose = ScriptedLLM([choice, *replies, lambda request: request.messages[-1].content]), False
    return crew


def rows(name):
    with (EXAMPLE / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("choice", "use", "expected"),
    [
        ("search", call("web_search", query="tidal power"), "240 megawatts"),
        ("file", call("read_file", path="notes.txt"), "blue jar"),
        ("data", call("aggregate_csv", path="expenses.csv", operation="sum", column="amount"), "134"),
        ("task", call("add_task", title="Call the dentist"), "Added"),
    ],
    ids=["search", "file", "data", "task"],
)
def test_each_choice_leads_to_an_agent_with_working_tools(folder, choice, use, expected):
    assert expected in scripted(folder, choice, use).run("Please.").output


def test_it_asks_back_for_a_missing_detail(folder):
    crew = scripted(
        folder, "file", call("ask_user", question="Which name?"), call("write_file", path="a.txt", text="x")
    )
    paused = crew.run("Save x.")
    assert [question.text for question in paused.questions] == ["Which name?"]
    crew.run(resume=paused, answers={paused.questions[0].id: "a.txt"})
    assert (folder / "workspace" / "a.txt").read_text() == "x"


def test_email_is_not_on_offer_until_it_is_switched_on(folder, program, monkeypatch):
    crew = scripted(folder, "chat")
    crew.run("Hello.")
    assert "email" not in crew.llm.requests[0].prompt

    with mail_server(program("dovecot")) as mail:
        mail.deliver(b"Subject: Your tickets\n\nEnjoy.")
        settings, data = mail.settings(), yaml.safe_load((folder / "crew.yaml").read_text())
        monkeypatch.setenv("EMAIL_PASSWORD", settings.pop("password"))
        data["agents"][-1]["enabled"] = True
        data["agents"][-1]["tools"][-1]["Email"] = settings
        (folder / "crew.yaml").write_text(yaml.safe_dump(data, sort_keys=False))
        assert "Your tickets" in scripted(folder, "email", call("search_email")).run("Any mail?").output


def test_the_score_counts_right_choices_on_messages_that_tuning_never_saw(default_model, folder):
    assert sorted(Counter(row["expected"] for row in rows("messages.csv")).values()) == [5] * 5
    assert not {row["message"] for row in rows("messages.csv")} & {row["message"] for row in rows("tuning.csv")}
    labels = {row["message"]: row["expected"] for row in rows("messages.csv")}
    default_model.reply = lambda request: next(labels[message] for message in labels if message in request.prompt)
    command = ["eval", folder / "crew.yaml", folder / "messages.csv", "--agent", "Router", "--llm", "groq:any"]
    scored = subprocess.run([sys.executable, "-m", "microcrew", *command], capture_output=True, text=True, check=True)
    assert scored.stdout.startswith("Router: 100.0% on 25 cases")


@pytest.mark.model
def test_what_it_remembers_outlives_the_crew(folder):
    scripted(folder, "chat", call("remember", fact="The user owns a dog called Biscuit.")).run("I have a dog.")
    assert "Biscuit" in scripted(folder, "chat", call("recall", query="What pet do I have?")).run("My pet?").output


@pytest.mark.model
@pytest.mark.long
@pytest.mark.timeout(900)
def test_on_the_embedded_model_the_task_agent_adds_a_task(folder):
    """The other agents are off: how well the router picks is for `microcrew eval` to measure."""
    data = yaml.safe_load((folder / "crew.yaml").read_text())
    for agent in data["agents"][1:]:
        agent["enabled"] = agent["name"] == "Task"
    (folder / "crew.yaml").write_text(yaml.safe_dump(data, sort_keys=False))
    command = [sys.executable, "-m", "microcrew", "run", folder / "crew.yaml", "Add a task: water the plants."]
    subprocess.run(command, input=b"", check=True)
    assert "water the plants" in Tasks(folder / "tasks.db").list_tasks().lower()
