"""Running a notebook's cells again, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

START = """
from microcrew import Agent, Crew, GraphError
from microcrew.testing import ScriptedLLM
llm = ScriptedLLM(lambda request: request.prompt)
"""


def run_cells(*cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in (START, *cells)])
    NotebookClient(notebook, timeout=100).execute()
    return notebook.cells[-1].outputs[0].text


@pytest.mark.slow
def test_an_agent_that_is_made_again_takes_the_old_ones_place_and_edges():
    printed = run_cells(
        "crew = Crew(llm=llm, verbose=False)",
        "with crew:\n    a, b, c = (Agent(name, '', 'Old.') for name in 'abc')\n    a >> b >> c",
        "with crew:\n    b = Agent('b', '', 'Newer.')",
        "a = Agent('a', '', 'Newest.')\na >> b",
        "output = crew.run().output",
        "print(crew.agents, b.dependencies == [a], [word in output for word in ('Newer', 'Newest')])",
    )
    assert printed == "[a, b, c] True [True, True]\n"


@pytest.mark.slow
def test_two_crews_with_no_name_keep_their_own_last_results():
    def cell(name):
        return f"with Crew(llm=llm, verbose=False) as {name}:\n    Agent('a', '', '{name}')"

    cells = [cell("one"), "one.run();", cell("two"), "fresh = two.last_result\ntwo.run();", cell("one")]
    assert run_cells(*cells, "print(fresh, one.last_result, two.last_result)") == "None one two\n"
