from concurrent.futures import ThreadPoolExecutor

import pytest

from microcrew import ToolError
from microcrew.toolkits import Memory, Tasks

pytestmark = pytest.mark.model

FACTS = {
    "What pet do I have?": "The user owns a dog called Biscuit.",
    "Which foods are dangerous for me?": "The user is allergic to peanuts.",
    "What is my job?": "The user works as a nurse at a hospital.",
    "Which vehicle is mine?": "The user drives a blue hatchback.",
}


def test_facts_last_and_are_recalled_by_meaning(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Memory(tmp_path / "m.db").remember, FACTS.values()))
    later = Memory(tmp_path / "m.db", max_results=1)
    assert {question: later.recall(question).removeprefix("- ") for question in FACTS} == FACTS
    assert later.recall("How do volcanoes form?") == "Nothing is remembered about that."


def test_what_another_writer_adds_is_recalled_once_from_a_file_shared_with_tasks(tmp_path):
    reader, writer, tasks = (kind(tmp_path / "all.db") for kind in (Memory, Memory, Tasks))
    assert reader.recall("tea") == "Nothing is remembered about that."
    tasks.add_task("Buy tea")
    for _ in range(2):
        writer.remember("I like green tea.")
        assert reader.recall("favourite drink") == "- I like green tea."
    assert tasks.list_tasks() == "#1 Buy tea"


@pytest.mark.parametrize(("fact", "cause"), [(" ", "empty"), ("word " * 300, "limit is 256")])
def test_a_fact_is_never_cut_or_empty(tmp_path, fact, cause):
    with pytest.raises(ToolError, match=cause):
        Memory(tmp_path / "m.db").remember(fact)
