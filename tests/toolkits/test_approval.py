import pytest

from microcrew import Agent, Crew, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Files


def set_on_the_method(root):
    files = Files(root)
    files.write_file.approve = True
    return files


WAYS = {
    "the toolkit": lambda root: Files(root, approve=True),
    "its list": lambda root: Files(root, approve=True).tools,
    "the method": lambda root: Files(root, approve=True).write_file,
    "the method of a read-only one": lambda root: Files(root, approve=True, read_only=True).write_file,
    "a copy with other settings": lambda root: tool(Files(root, approve=True).write_file, timeout=5),
    "beside the same toolkit": lambda root: [files := Files(root), tool(files.write_file, approve=True)],
    "set on the method": set_on_the_method,
}


def writing(tools, approved):
    """Lets an agent write a.txt, and returns the questions that a person was asked."""
    asked = []
    llm = ScriptedLLM([call("write_file", path="a.txt", text="Hello"), "Done."])
    with Crew(llm=llm, verbose=False, on_question=lambda question: asked.append(question) or approved) as crew:
        Agent("Clerk", "You keep files.", "Write a.txt.", tools=tools)
    crew.run()
    return asked


@pytest.mark.parametrize("approved", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_person_is_asked_before_a_write_however_the_tool_is_given(tmp_path, way, approved):
    (question,) = writing(WAYS[way](tmp_path), approved)
    assert "write_file" in str(question) and "a.txt" in str(question)
    assert (tmp_path / "a.txt").exists() == approved


def test_the_approval_of_one_toolkit_does_not_spread_to_another(tmp_path):
    Files(tmp_path, approve=True)
    assert writing(Files(tmp_path).write_file, approved=False) == []
    assert (tmp_path / "a.txt").read_text() == "Hello"
