"""A budget holds with many requests in flight, across a pause, and around a run inside a tool or a step."""

import asyncio

import pytest

from microcrew import LLM, Agent, Budget, BudgetError, Crew, Map, RunError, Store, step, tool
from microcrew.testing import ScriptedLLM, call


def rows(llm, budget):
    with Crew(llm=llm, budget=budget, verbose=False) as crew, Map(over="rows"):
        Agent("A", "", "Read {item}.")
    return crew


def spent(crew, *inputs, **options):
    with pytest.raises(RunError, match="reached its budget") as failure:
        crew.run(*inputs, **options)
    assert isinstance(failure.value.__cause__, BudgetError)
    return failure.value.result.usage


def test_requests_in_flight_pass_a_budget_in_dollars_by_one_at_most(model_server):
    llm = LLM("m", base_url=model_server.url, price=(500, 500))
    one = rows(llm, None).run({"rows": [0]}).usage.cost
    assert spent(rows(llm, Budget(dollars=2 * one)), {"rows": list(range(100))}).requests <= 3


@pytest.mark.parametrize("limit", [500, 40_000])
def test_a_budget_in_tokens_holds_when_the_first_replies_are_the_cheapest(limit):
    async def reply(request):
        await asyncio.sleep(0.001)
        return "word " * (1 if len(llm.requests) < 4 else 5000)

    llm = ScriptedLLM(reply)
    assert limit <= spent(rows(llm, Budget(tokens=limit)), {"rows": list(range(100))}).total_tokens < limit + 5010


@pytest.mark.parametrize("budget", [Budget(tokens=1_000_000), Budget(dollars=1), Budget(requests=32)])
def test_an_ample_budget_costs_no_concurrency(budget):
    together = asyncio.Barrier(32)

    async def reply(request):
        await asyncio.wait_for(together.wait(), 20)
        return "Read."

    assert rows(ScriptedLLM(reply), budget).run({"rows": list(range(32))}).status == "done"


@pytest.mark.parametrize("stored", [False, True])
def test_an_answer_does_not_renew_a_budget_and_a_resume_after_a_failure_does(stored, tmp_path):
    llm = ScriptedLLM(lambda request: call("pay", n=len(request.messages)))
    store = tmp_path / "runs.db" if stored else None
    with Crew(llm=llm, budget=Budget(requests=2), store=store, verbose=False, on_question=lambda _: None) as crew:
        Agent("A", "", "Pay.", tools=tool(lambda n: n, name="pay", approve=True))

    def go_on():
        last = crew.last_result
        answers = {question.id: True for question in last.questions}
        return {"answers": answers, **({"run_id": last.run_id} if stored else {"resume": last})}

    crew.run()
    crew.run(**go_on())
    spent(crew, **go_on())
    assert len(llm.requests) == 2
    assert crew.run(**go_on()).status == "paused" and len(llm.requests) == 3


def asking_twenty_times(kind, **settings):
    other = Agent("Other", "", "Think.", llm=ScriptedLLM(lambda request: "Thought."))

    def research():
        return [other.run(verbose=False) for _ in range(20)]

    async def research_async():
        return [await other.arun(verbose=False) for _ in range(20)]

    llm = ScriptedLLM(lambda request: "Done." if request.messages[-1].role == "tool" else call("research"))
    with Crew(llm=llm, verbose=False, **settings) as crew:
        if kind == "step":
            step(research)
        else:
            Agent("A", "", "Go.", tools=tool(research if kind == "tool" else research_async, name="research"))
    return crew


@pytest.mark.parametrize(("kind", "requests"), [("tool", 22), ("async tool", 22), ("step", 20)])
def test_a_run_inside_a_tool_or_a_step_counts_in_usage_and_budget(kind, requests):
    with Store(None) as store:
        assert asking_twenty_times(kind, store=store).run().usage.requests == requests
        assert store.runs()[0].usage.requests == requests

    crew = asking_twenty_times(kind)
    with pytest.raises(RunError, match="reached its budget of 3 requests") as failure:
        crew.run(budget=Budget(requests=3))
    assert failure.value.result.usage.requests == 3
    assert "budget" not in str(crew.run(resume=failure.value.result).output)
