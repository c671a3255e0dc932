import pytest

from microcrew import Agent, Crew, ModelError
from microcrew.evals import evaluate
from microcrew.testing import ScriptedLLM, call


@pytest.mark.slow
def test_an_evaluation_on_workers_tests_its_tools_anew_and_tells_an_outage_apart(on_temporal):
    stock = ["3"]

    def count() -> str:
        """Count the stock."""
        return stock[0]

    def reply(request):
        if "bee" in request.prompt:
            return ModelError("503")
        return request.messages[-1].content if request.messages[-1].role == "tool" else call("count")

    with Crew(llm=ScriptedLLM(reply)) as crew:
        Agent("Clerk", "", "Count {word}", tools=count)
    cases, engine = [{"word": word, "expected": "3"} for word in ("ant", "bee")], on_temporal(crew)
    before = evaluate(crew, cases, engine=engine, verbose=False)
    assert [(case.score, case.ran) for case in before.cases] == [(1, True), (0, False)]
    stock[0] = "4"
    after = evaluate(crew, cases, engine=engine, resume=before, verbose=False)
    assert (after.compare(before).broken, after.saved.requests) == (after.cases[:1], 1)
