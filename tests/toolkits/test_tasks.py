import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta

import pytest

from microcrew import StoreError, ToolError
from microcrew.toolkits import Tasks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "tasks.db"


def test_tasks_last_and_are_listed_by_due_date(path):
    for title, due in [("Read", ""), ("Pay '); --", "2999-01-02T09:30"), ("Call", "2001-01-01"), ("Read", "")]:
        Tasks(path).add_task(title, due)
    listed = ["#3 Call (due 2001-01-01, overdue)", "#2 Pay '); -- (due 2999-01-02 09:30)", "#1 Read"]
    assert Tasks(path).list_tasks().splitlines() == listed


@pytest.mark.parametrize("task", [1, "#1", "buy milk", "MILK"])
def test_a_task_is_completed_by_its_number_or_title(path, task):
    tasks = Tasks(path)
    tasks.add_task("Buy milk")
    assert tasks.complete_task.run(task=task) == "Completed: #1 Buy milk"
    assert (tasks.list_tasks(), tasks.list_tasks(True)) == ("There are no open tasks.", "#1 Buy milk (done)")


@pytest.mark.parametrize("task", ["buy", "12", "", "ilk"])
def test_an_unclear_task_completes_nothing_and_lists_the_choices(path, task):
    tasks = Tasks(path)
    tasks.add_task("Buy milk")
    tasks.add_task("Buy 12 eggs")
    with pytest.raises(ToolError, match="#1 Buy milk; #2 Buy 12 eggs"):
        tasks.complete_task(task)
    assert len(tasks.list_tasks().splitlines()) == 2


def test_a_due_date_can_be_a_word_but_is_never_guessed(path):
    tasks, today = Tasks(path), date.today()
    assert f"due {today})" in tasks.add_task("A", "today")
    assert f"due {today + timedelta(1)} 09:00)" in tasks.add_task("B", "Tomorrow at 09:00")
    assert f"due {today + timedelta(7)})" in tasks.add_task("C", f"{today:%A}")
    for due in ("01/02/2030", "2030-02-30", "soon", "tomorrow at 5 pm"):
        with pytest.raises(ToolError, match=f"YYYY-MM-DD.*Today is .*{today}"):
            tasks.add_task("D", due)


def test_threads_and_processes_lose_no_task(path):
    code = "import sys; from microcrew.toolkits import Tasks\nfor n in range(15): Tasks(sys.argv[1]).add_task(f'p{n}')"
    with subprocess.Popen([sys.executable, "-c", code, path]) as other, ThreadPoolExecutor(4) as pool:
        while other.poll() is None:
            list(pool.map(Tasks(path).add_task, map(str, range(15))))
    assert len(Tasks(path).list_tasks().splitlines()) == 30


def test_a_newer_or_foreign_file_is_an_error_and_is_left_alone(path):
    Tasks(path).add_task("Read")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE toolkit_formats SET version = 2")
    newer, tasks = path.read_bytes(), Tasks(path)
    for use in (tasks.list_tasks, lambda: tasks.add_task("Write"), lambda: tasks.complete_task("Read")):
        with pytest.raises(StoreError, match="format 2.*Upgrade"):
            use()
    assert path.read_bytes() == newer
    path.write_text("my own list")
    with pytest.raises(StoreError, match="not a database"):
        Tasks(path).add_task("Read")
    assert path.read_text() == "my own list"
