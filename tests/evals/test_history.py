"""What one evaluation hands to the next: which tools run again, and what is compared with what."""

import pytest

from microcrew import Agent, Budget, Crew, Input, ModelError, step
from microcrew.evals import evaluate, rubric
from microcrew.testing import ScriptedLLM, call

CASES = [{"word": word, "expected": word.upper()} for word in ("ant", "bee", "cat", "dog")]


class World:
    """A crew that mails a word, looks it up and says what it found. Its tool and its service can be broken."""

    def __init__(self, store):
        self.store, self.latest = store, None
        self.mailed, self.unanswered, self.lookup = [], (), str.upper

        def mail(word: Input[str]) -> str:
            """Mail it."""
            self.mailed.append(word)
            return "sent"

        def look_up(word: Input[str]) -> str:
            """Look it up."""
            return self.lookup(word)

        with Crew(llm=ScriptedLLM(self.reply), max_concurrency=1) as self.crew:
            self.agent = Agent("Clerk", "", "Handle {word}", tools=[mail, look_up])

    def reply(self, request):
        results = [message.content for message in request.messages if message.role == "tool"]
        if len(results) < 2:
            return call("look_up" if results else "mail")
        if any(word in request.prompt for word in self.unanswered):
            return ModelError("503")
        return results[-1].lower() if "Whisper" in request.prompt else results[-1]

    def evaluate(self, **options):
        self.mailed.clear()
        resume = None if self.store else self.latest
        self.latest = evaluate(self.crew, CASES, store=self.store, resume=resume, verbose=False, **options)
        return self.latest


@pytest.fixture(params=["resume", "store"])
def world(request, tmp_path):
    return World(tmp_path / "runs.db" if request.param == "store" else None)


def test_each_evaluation_tests_the_tools_and_replays_the_model(world):
    assert world.evaluate().score == 1
    assert (world.evaluate().usage.requests, len(world.mailed)) == (0, 4)
    world.lookup = str.lower
    assert "4 broken" in str(world.evaluate())


def test_a_case_whose_tool_raised_says_so_and_goes_on_without_repeating_an_effect(world):
    world.evaluate()
    world.lookup = lambda word: open(f"/no/such/{word}").read()  # noqa: SIM115
    broken = world.evaluate()
    assert (broken.score, "look_up failed" in broken.cases[0].error, "4 broken" in str(broken)) == (0, True, True)
    world.lookup = str.upper
    assert (world.evaluate().score, world.mailed) == (1, [])


def test_steps_are_tested_anew_too(tmp_path):
    prices = tmp_path / "price.txt"
    with Crew() as crew:
        step(lambda: prices.read_text())
    scores = []
    for price in ("3", "4"):
        prices.write_text(price)
        scores.append(evaluate(crew, [{"expected": "3"}], store=tmp_path / "runs.db", verbose=False).score)
    assert scores == [1, 0]


def test_a_case_that_got_no_reply_is_compared_with_nothing_and_keeps_its_effects(world):
    world.unanswered = ("ant", "bee")
    outage = world.evaluate()
    assert ([case.ran for case in outage.cases], outage.error) == ([0, 0, 1, 1], "Clerk failed: 503")
    assert "2 of the cases could not be run" in str(outage)
    world.unanswered = ()
    whole = world.evaluate()
    assert (whole.score, whole.error, world.mailed) == (1, "", ["cat", "dog"])
    assert (whole.compare(outage).fixed, "earlier" in str(whole)) == ([], False)


def test_going_on_after_a_spent_budget_repeats_no_effect(world):
    world.evaluate(budget=Budget(requests=7))
    mailed = list(world.mailed)
    assert world.evaluate().score == 1
    assert mailed + world.mailed == ["ant", "bee", "cat", "dog"]


def test_the_comparison_stays_when_an_evaluation_is_repeated_or_completed(world):
    world.evaluate()
    world.agent.backstory, world.unanswered = "Whisper.", ("ant",)
    assert "on 3 cases · 0 fixed · 3 broken" in str(world.evaluate())
    world.unanswered = ()
    assert all("4 broken" in str(world.evaluate()) for _ in range(2))
    world.agent.backstory = "Speak up."
    assert "4 fixed" in str(world.evaluate())


def test_an_outage_of_a_helper_or_a_judge_is_no_wrong_answer():
    down = ScriptedLLM(lambda _: ModelError("503"))
    helper = Agent("Helper", "", "Help.", llm=down)
    asking = Agent("Asker", "", "Ask.", tools=helper, llm=ScriptedLLM([call("Helper", message="?"), "Sorry"]))
    plain = Agent("Plain", "", "Say {word}", llm=ScriptedLLM(lambda _: "ANT"))
    judged = rubric("It is loud.", down)
    for agent, score in ((asking, None), (plain, judged), (plain, lambda *given: judged(*given))):
        assert not evaluate(agent, CASES[:1], score, verbose=False).cases[0].ran


@pytest.mark.slow
def test_in_a_notebook_an_interrupted_cell_goes_on_when_it_is_run_again():
    import nbclient
    import nbformat

    setup = """
import asyncio, os, signal
from microcrew import Agent, Crew
from microcrew.evals import evaluate
from microcrew.testing import ScriptedLLM

async def reply(request):
    if len(llm.requests) == 3:
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(10)
    return "ok"

with Crew(llm=(llm := ScriptedLLM(reply)), max_concurrency=1) as crew:
    Agent("A", "", "Say {n}")
"""
    cell = 'print(evaluate(crew, [{"n": n, "expected": "ok"} for n in range(4)], verbose=False).usage.requests)'
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (setup, cell, cell)])
    nbclient.NotebookClient(notebook, allow_errors=True).execute()
    assert "run this cell again" in "\n".join(notebook.cells[1].outputs[-1].traceback)
    assert notebook.cells[2].outputs[-1].text == "2\n"
