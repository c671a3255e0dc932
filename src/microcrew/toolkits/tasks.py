"""`Tasks`: a lasting to-do list with due dates."""

from __future__ import annotations

import re
from datetime import date, datetime, timedelta
from pathlib import Path

from microcrew.errors import ToolError
from microcrew.toolkits.database import Database
from microcrew.tools import tool

SCHEMA = """CREATE TABLE tasks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, due TEXT NOT NULL, done INTEGER NOT NULL DEFAULT 0
)"""
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


class Tasks:
    """A to-do list in the SQLite file at `path`. Each identified user of a service has their own, unless `shared`."""

    def __init__(self, path: str | Path, *, shared: bool = False) -> None:
        self._database = Database(path, "tasks", 1, [SCHEMA], shared)
        self.tools = [self.add_task, self.list_tasks, self.complete_task]

    @tool
    def add_task(self, title: str, due: str = "") -> str:
        """Add a task, with its due day, to the to-do list.

        Args:
            due: today, tomorrow, a weekday or YYYY-MM-DD.
        """
        title = " ".join(title.split())
        if not title:
            raise ToolError("The title is empty. Say what is to be done.")
        task = (title, _read_due(due) if due.strip() else "")
        with self._database.open() as db:
            # Small models repeat their calls.
            same = db.execute("SELECT id FROM tasks WHERE title = ? AND due = ? AND NOT done", task).fetchone()
            number = same[0] if same else db.execute("INSERT INTO tasks (title, due) VALUES (?, ?)", task).lastrowid
        return f"{'Already listed' if same else 'Added'}: {_line(number, *task)}"

    @tool
    def list_tasks(self, include_done: bool = False) -> str:
        """List the tasks on the to-do list."""
        with self._database.open() as db:
            rows = db.execute("SELECT * FROM tasks WHERE done <= ? ORDER BY done, due = '', due, id", (include_done,))
            return "\n".join(_line(*row) for row in rows) or "There are no open tasks."

    @tool
    def complete_task(self, task: str) -> str:
        """Mark a task as done.

        Args:
            task: Its number or its title.
        """
        wanted = task.strip().removeprefix("#").casefold()
        with self._database.open() as db:
            rows = db.execute("SELECT id, title, due FROM tasks WHERE NOT done").fetchall()
            found = [row for row in rows if wanted in (str(row[0]), row[1].casefold())]
            if not found and wanted and not wanted.isdigit():
                found = [row for row in rows if re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", row[1].casefold())]
            if len(found) != 1:
                choices = "; ".join(_line(*row) for row in found or rows) or "there are none"
                raise ToolError(f"{len(found)} open tasks match {task!r}. Give the number of one: {choices}.")
            db.execute("UPDATE tasks SET done = 1 WHERE id = ?", (found[0][0],))
        return f"Completed: #{found[0][0]} {found[0][1]}"


def _read_due(due: str) -> str:
    """A date in ISO form, with its local time if it has one. A model doesn't know today's date, so words count too."""
    today = date.today()
    ahead = {name: (index - today.weekday() - 1) % 7 + 1 for index, name in enumerate(WEEKDAYS)}
    day, _, time = due.strip().lower().partition(" ")
    ahead |= {"today": 0, "tomorrow": 1}
    if day in ahead:
        day = str(today + timedelta(ahead[day]))
    try:
        moment = datetime.fromisoformat(f"{day} {time.removeprefix('at ')}".strip().upper())
    except ValueError:
        raise ToolError(
            f"Write the due date {due!r} as YYYY-MM-DD or YYYY-MM-DD HH:MM. Today is {today:%A %F}."
        ) from None
    return f"{moment.astimezone():%Y-%m-%d %H:%M}" if time or ":" in day else str(moment.date())


def _line(number: int | None, title: str, due: str, done: bool = False) -> str:
    late = due and not done and due < f"{datetime.now():%Y-%m-%d %H:%M}"[: len(due)]
    notes = ", ".join(filter(None, [due and f"due {due}", "overdue" if late else "", "done" if done else ""]))
    return f"#{number} {title}" + (f" ({notes})" if notes else "")
