import asyncio
import os
import re
import signal
from typing import Literal

import pytest

from microcrew import LLM, Agent, Budget, ConfigError, Crew, Input, Map, ModelError, tool
from microcrew.evals import Improvement, aimprove, evaluate, improve, rubric
from microcrew.testing import ScriptedLLM, call

WORDS = [f"{kind}{number}" for number in range(100, 115) for kind in ("fin", "paw")]
CASES = [{"word": word, "expected": "fish" if "fin" in word else "beast"} for word in WORDS]
RULE = "A fin means fish."
PLENTY = {"budget": Budget(requests=2000), "verbose": False}


def word_in(text):
    return re.findall(r"(?:fin|paw)\d+", text)[-1]


def by_rule(request):
    """It learns from its instructions, and not from examples."""
    if request.agent == "Teacher":
        return f"Sort {{word}}. {RULE}"
    word = word_in(request.messages[-1].content)
    if request.agent != "Sorter":
        return word
    return "fish" if RULE in request.prompt and "fin" in word else "beast"


def by_example(request):
    """It answers as the nearest example does."""
    if request.agent == "Teacher":
        return "Sort {word} well."
    if request.agent != "Sorter":
        return word_in(request.messages[-1].content)
    kind = word_in(request.messages[-1].content)[:3]
    pairs = zip(request.messages[-3::-2], request.messages[-2::-2], strict=False)
    return next((answer.content for given, answer in pairs if kind in word_in(given.content)), "beast")


def sorting(reply, before=(), **settings):
    with Crew("zoo", llm=ScriptedLLM(reply), **settings) as crew:
        agents = [Agent(name, "", "Pass on {word}") for name in before]
        agents.append(Agent("Sorter", "", "Sort {word}", output=Literal["fish", "beast"], sees=before[-1:]))
        for source, target in zip(agents, agents[1:], strict=False):  # noqa: RUF007
            source >> target
    return crew


def taught(crew):
    return [request for request in crew.llm.requests if request.agent == "Teacher"]


def test_examples_come_first_and_the_crew_changes_only_when_asked():
    crew = sorting(by_example)
    found = improve(crew, CASES, **PLENTY)
    assert (found.before.score < 1, found.after.score, found.error, taught(crew)) == (True, 1, "", [])
    assert set(found.changes["Sorter"]["examples"]) < {(case["word"], case["expected"]) for case in CASES}
    assert (crew.agents[0].examples, crew.last_result) == (None, None)
    found.apply()
    assert evaluate(crew, CASES, verbose=False).score == 1


def test_a_later_agents_examples_hold_what_it_was_handed():
    found = improve(sorting(by_example, ["Reader"]), CASES, **PLENTY)
    given, _ = found.changes["Sorter"]["examples"][0]
    assert (found.after.score, given.split("\n")) == (1, [word_in(given)] * 2)


def test_the_teacher_reads_the_failures_and_nobody_the_cases_kept_aside():
    crew = sorting(by_rule, ["Reader"])
    found = improve(crew, CASES, **PLENTY)
    assert (found.changes, found.after.score) == ({"Sorter": {"task_description": f"Sort {{word}}. {RULE}"}}, 1)
    assert re.search(r"word: (fin\d+)\nReader said: \1\nSorter said: beast\n.*: fish", taught(crew)[0].prompt)
    aside = {case.inputs["word"] for case in found.after.cases}
    shown = [message.content for request in crew.llm.requests for message in request.messages[:-1]]
    assert len(aside) == 10
    assert not any(word in text for word in aside for text in [*shown, *(one.prompt for one in taught(crew))])
    assert f"- Sort {{word}}\n+ Sort {{word}}. {RULE}" in str(found)
    assert ("could be chance" in str(found)) != found.comparison.significant


def test_the_teacher_reads_a_rubrics_reason():
    judge = ScriptedLLM(lambda request: {"reason": "Fins swim.", "met": 'answer">\nfish' in request.prompt})
    crew, teacher = sorting(by_rule), ScriptedLLM(by_rule)
    improve(crew, CASES[::2], rubric("It is right.", judge), teacher=teacher, **PLENTY)
    assert ("Fins swim." in teacher.requests[0].prompt, taught(crew)) == (True, [])


def test_the_last_of_three_is_improved_for_under_half_of_the_calls():
    def reply(request):
        """The teacher's first two texts are of no use."""
        attempts = len(taught(crew))
        return f"Sort {{word}}, take {attempts}." if request.agent == "Teacher" and attempts < 3 else by_rule(request)

    crew = sorting(reply, ["First", "Second"])
    found = improve(crew, CASES, agents=["Sorter"], **PLENTY)
    assert (found.after.score, found.usage.requests) == (1, len(crew.llm.requests))
    assert found.usage.requests <= (found.usage.requests + found.saved.requests) / 2


@pytest.mark.parametrize(
    ("written", "sent"),
    [("{expected} {word} {{x}} {a.b}", "{expected} fin1 {x} "), ("```\nSort it.\n```", "Sort it.")],
)
def test_a_rewritten_text_keeps_its_placeholders_and_gains_none(written, sent):
    crew = sorting(by_rule)
    teacher = ScriptedLLM(lambda _: written.replace("it.", f"it. {RULE}") if "`" in written else f"{written} {RULE}")
    improve(crew, CASES, teacher=teacher, **PLENTY).apply()
    crew.run({"word": "fin1"})
    assert crew.agents[0].placeholders() == ["word"]
    assert crew.llm.requests[-1].prompt.startswith(sent)


@pytest.mark.parametrize("budget", [Budget(requests=n) for n in (0, 5, 25, 38, 45)] + [Budget(tokens=600)])
def test_the_budget_is_hard_and_a_change_is_never_given_unmeasured(budget):
    crew = sorting(by_rule)
    found = improve(crew, CASES, budget=budget, verbose=False)
    assert (found.error, found.changes) == ("The budget is spent.", {})
    assert len(crew.llm.requests) == found.usage.requests <= (budget.requests or 60)


def test_ctrl_c_gives_the_best_so_far_and_a_store_goes_on_from_there(tmp_path):
    def reply(request):
        """Examples mend the odd fins, and the rule the others."""
        if request.agent == "Teacher" or int(word_in(request.messages[-1].content)[-1]) % 2 == 0:
            return by_rule(request)
        return by_example(request)

    async def interrupt(_):
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(10)

    crew, store = sorting(reply), tmp_path / "runs.db"
    cut = improve(crew, CASES, teacher=ScriptedLLM(interrupt), store=store, **PLENTY)
    assert (list(cut.changes["Sorter"]), cut.error) == (["examples"], "It was interrupted.")
    whole = improve(crew, CASES, store=store, **PLENTY)
    unbroken = improve(sorting(reply), CASES, **PLENTY)
    assert (whole.changes, whole.after.score) == (unbroken.changes, 1)
    assert cut.usage.requests + whole.usage.requests == unbroken.usage.requests


def test_an_outage_ends_the_search_and_is_no_gain():
    crew = sorting(lambda request: ModelError("503") if len(crew.llm.requests) > 10 else "beast")
    found = improve(crew, CASES, **PLENTY)
    assert (found.changes, "503" in found.error, "Nothing better" in str(found)) == ({}, True, True)


def test_with_nothing_better_it_ends_by_itself():
    found = improve(sorting(lambda request: "Try {word}" if request.agent == "Teacher" else "beast"), CASES, **PLENTY)
    assert (found.changes, found.error, found.comparison.change) == ({}, "", 0)


def test_a_tool_runs_once_for_each_case_with_its_hidden_input_and_approvals_are_refused():
    looked, sold = [], []

    def look(word: Input[str], token: Input[str]) -> str:
        """Look."""
        looked.append(word)
        return word

    @tool(approve=True)
    def sell() -> str:
        """Sell."""
        sold.append(1)

    def reply(request):
        if request.agent == "Sorter" and request.messages[-1].role == "user":
            return call("sell"), call("look")
        return by_rule(request)

    crew = sorting(reply, on_question=lambda _: True)
    crew.agents[0].tools = [look, sell]
    assert improve(crew, [case | {"token": "tok-1"} for case in CASES * 2], **PLENTY).after.score == 1
    assert not any("tok-1" in request.prompt for request in crew.llm.requests)
    assert (len(looked), sold) == (len(set(looked)), [])


def test_an_agent_alone_or_in_a_map_is_improved_also_in_async_code():
    alone = asyncio.run(aimprove(sorting(by_rule, ["Reader"]).agents[1], CASES, **PLENTY))
    with Crew(llm=ScriptedLLM(by_rule)) as crew, Map("parts"):
        Agent("Sorter", "", "Sort {word}")
    mapped = improve(crew, [case | {"parts": [1], "expected": [case["expected"]]} for case in CASES], **PLENTY)
    assert alone.after.score == mapped.after.score == 1


def test_cancelling_it_ends_its_requests():
    async def slow(request):
        await asyncio.sleep(0.02)
        return by_rule(request)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aimprove(crew, CASES, **PLENTY), 0.1)
        await asyncio.sleep(0.05)
        asked = len(crew.llm.requests)
        await asyncio.sleep(0.2)
        assert len(crew.llm.requests) == asked

    crew = sorting(slow, max_concurrency=1)
    asyncio.run(main())


def test_it_is_saved_loaded_and_shown_with_text_as_text(tmp_path):
    cases = [case | {"word": f"<img src=x>\x1b[2J {case['word']}"} for case in CASES]
    found = improve(sorting(by_example), cases, **PLENTY)
    loaded = Improvement.load(found.save(tmp_path / "better.json"))
    assert (loaded.changes, str(loaded)) == (found.changes, str(found))
    loaded.apply(fresh := sorting(by_example))
    assert evaluate(fresh, cases, verbose=False).score == 1
    for page in (found._repr_html_(), found.report(tmp_path / "page.html").read_text(encoding="utf-8")):
        assert ("+ &lt;img" in page, "<img" in page, "\x1b" in str(found)) == (True, False, False)
    with pytest.raises(ConfigError, match="no agent 'Sorter'"):
        loaded.apply(Agent("Other", "", "Go."))
    with pytest.raises(ConfigError, match="Can't read"):
        Improvement.load(tmp_path / "page.html")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"budget": Budget()}, "with a limit"),
        ({"cases": CASES[:2] * 5}, "6 different cases"),
        ({"agents": ["sorter"]}, "Did you mean 'Sorter'"),
        ({"teacher": LLM("groq:any")}, "needs a key"),
    ],
)
def test_a_mistake_is_refused_before_any_call(arguments, cause):
    crew = sorting(by_rule)
    with pytest.raises(ConfigError, match=cause):
        improve(crew, **{"cases": CASES, **PLENTY, **arguments})
    assert not crew.llm.requests
