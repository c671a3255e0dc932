import pytest

from microcrew import Agent, RunError
from microcrew.testing import ScriptedLLM


def test_a_script_reports_the_replies_that_were_not_used():
    llm = ScriptedLLM({"a": ["one", "two"], "b": "always"})
    assert Agent("a", "", "Go.", llm=llm).run(verbose=False) == "one"
    assert llm.unused == ["two"]


@pytest.mark.parametrize("replies", [[], {"other": "x"}])
def test_a_script_that_runs_out_names_the_agent(replies):
    with pytest.raises(RunError, match="no reply left for 'a'"):
        Agent("a", "", "Go.", llm=ScriptedLLM(replies)).run(verbose=False)
