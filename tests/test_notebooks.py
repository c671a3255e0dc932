from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
NAMES = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def execute(name, folder):
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    assert any("<svg" in str(output.get("data")) for output in outputs(notebook))


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_committed_with_its_outputs(name):
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert outputs(notebook)
    assert "error" not in [output.output_type for output in outputs(notebook)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_in_a_real_kernel(name, default_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MICROCREW_LLM", "groq")
    execute(name, tmp_path)
    assert default_model.requests


@pytest.mark.model
@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_lesson_runs_on_the_embedded_model(tmp_path):
    execute("multiagent_pattern.ipynb", tmp_path)
    assert len((tmp_path / "poem.txt").read_text(encoding="utf-8").split()) > 8
