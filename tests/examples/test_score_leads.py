import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "score_leads"
COMMAND = "run crew.yaml --each leads.csv --key company --out scored.csv --tolerate 25% --store runs.db --json"


def score_edit_and_score(folder, *flags):
    def score():
        command = [sys.executable, "-m", "microcrew", *COMMAND.split(), *flags]
        ran = subprocess.run(command, cwd=folder, capture_output=True, check=True)
        with (folder / "scored.csv").open(encoding="utf-8") as file:
            return json.loads(ran.stdout)["usage"]["requests"], list(csv.DictReader(file))

    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs.db*"))
    requests, rows = score()
    assert (requests, [index for index, row in enumerate(rows) if row["error"]]) == (9, [3, 6, 10])
    assert all(row["rating"] in ("hot", "warm", "cold") for row in rows if not row["error"])

    table = folder / "leads.csv"
    table.write_text(table.read_text().replace("about ten", "10"))
    requests, edited = score()
    assert (requests, edited[3]["error"], edited[4:]) == (1, "", rows[4:])


def test_bad_rows_are_named_and_an_edit_pays_for_itself_alone(default_model, tmp_path):
    score_edit_and_score(tmp_path, "--llm", "groq")


@pytest.mark.model
@pytest.mark.long
@pytest.mark.timeout(900)
def test_on_the_embedded_model(tmp_path):
    score_edit_and_score(tmp_path)
