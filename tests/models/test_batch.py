"""`LLM(..., batch=True)`, against stand-ins for the four batch APIs."""

import asyncio
import json
import re
import subprocess
import sys
from collections import Counter

import pytest

from microcrew import LLM, Agent, Budget, ConfigError, Crew, RunError, Store, tool
from microcrew._core import waves
from microcrew._models import batch
from microcrew.cli import main
from microcrew.evals import evaluate
from tests.model_server import Raw, Say, error, tool_call
from tests.models.batch_server import EXPIRED, BatchServer

every_service = pytest.mark.parametrize("server", ["groq", "openai", "azure", "anthropic"], indirect=True)
both_kinds = pytest.mark.parametrize("server", ["groq", "anthropic"], indirect=True)


def number_in(request):
    return int(re.search(r"lead (\d+)", json.dumps(request))[1])


def leads(request):
    """The researcher looks a lead up and reports on it, and the scorer scores that."""
    said, number = json.dumps(request), number_in(request)
    if "You score" in said:
        return Say(f"Score {number}\u2028é", usage=(100, 10))
    if "staff" in said:
        return Say(f"lead {number} is large", usage=(100, 10))
    return Say(calls=[tool_call("look_up", number=number)], usage=(100, 10))


def echo(request):
    return Say(f"Answer {number_in(request)}", usage=(100, 10))


def rows(count):
    return [{"n": number} for number in range(count)]


def outputs(table):
    return [row["output"] for row in table.rows]


def answers(count):
    return [f"Answer {number}" for number in range(count)]


@pytest.fixture
def server(request, monkeypatch, tmp_path):
    monkeypatch.setattr(batch, "FIRST_POLL", 0.002)
    monkeypatch.setattr(batch, "LISTING_DELAY", 0.02)
    monkeypatch.setattr(waves, "QUIET", 0.003)
    monkeypatch.chdir(tmp_path)
    with BatchServer(getattr(request, "param", "groq"), echo) as server:
        yield server


def one_agent(llm, tools=(), **settings):
    with Crew(llm=llm, **{"store": "runs.db", "verbose": False, **settings}) as crew:
        Agent("Clerk", "You help.", "Answer lead {n}.", tools=tools)
    return crew


def two_agents(llm, looked_up, **settings):
    def look_up(number: int) -> str:
        """Look a lead up."""
        looked_up.append(number)
        return f"{number} staff"

    with Crew(llm=llm, **{"store": "runs.db", "verbose": False, **settings}) as crew:
        Agent("Researcher", "You research.", "Study lead {n}.", tools=look_up) >> Agent("Scorer", "You score.", "Go.")
    return crew


def interrupt(server, crew, count, when, step):
    """Run a table, and cancel it just `before` or `after` the service takes a step, whose response is then lost."""

    async def run():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(crew.aeach(rows(count)))

        def hook(name):
            if name == step:
                loop.call_soon_threadsafe(task.cancel)
                return Raw(broken=True, delay=0.2)
            return None

        setattr(server, when, hook)
        with pytest.raises(asyncio.CancelledError):
            await task
        setattr(server, when, lambda _: None)

    asyncio.run(run())


@every_service
def test_two_agents_and_a_tool_take_three_batches_and_give_the_live_table_at_half_the_cost(server):
    server.reply, looked_up, events = leads, [], []
    live = two_agents(server.llm(batch=False, price=(1, 2)), [], store=None).each(rows(20))
    crew = two_agents(server.llm(price=(1, 2)), looked_up, max_concurrency=3, on_event=events.append)
    table = crew.each(rows(20))

    assert (server.sizes, len(server.requests), sorted(looked_up)) == ([20, 20, 20], 60, list(range(20)))
    assert outputs(table) == outputs(live) == [f"Score {number}\u2028é" for number in range(20)]
    assert table.usage.cost == pytest.approx(live.usage.cost / 2) == pytest.approx(60 * 60e-6)
    polls = [(event.wave, event.lines, event.done) for event in events if event.kind == "batch_waiting"]
    assert polls == [(wave, 20, done) for wave in (1, 2, 3) for done in (0, 20)]
    assert not server.files
    assert not server.jobs or server.provider != "anthropic"
    with Store("runs.db") as store:
        run = store.claim(table.result.run_id)
        assert not [key for key in run.outcomes if key.startswith("batch")]
        run.close()


def test_a_listed_price_is_halved_too(server):
    live = one_agent(server.llm("openai/gpt-oss-120b", batch=False), store=None).each(rows(2))
    table = one_agent(server.llm("openai/gpt-oss-120b")).each(rows(2))
    assert 0 < table.usage.cost == pytest.approx(live.usage.cost / 2)


def test_rows_that_were_tried_live_are_not_sent_again(server):
    one_agent(server.llm(batch=False)).each(rows(5), limit=2)
    assert outputs(one_agent(server.llm()).each(rows(5))) == answers(5)
    assert server.sizes == [3]


@both_kinds
def test_a_line_that_may_be_tried_again_joins_the_next_batch_and_one_that_may_not_fails_its_row(server):
    first = {1: EXPIRED, 2: error(500, "Oops"), 3: error(429, "Slow down"), 4: error(400, "That is nonsense")}
    server.reply = lambda request: first.pop(number_in(request), None) or echo(request)
    table = one_agent(server.llm()).each(rows(5))
    assert (server.sizes, outputs(table)[:4]) == ([5, 3], answers(4))
    assert "answered 400: That is nonsense" in table.rows[4]["error"]


def test_a_line_that_fails_goes_to_the_fallback(server):
    server.reply = lambda request: error(400, "No") if request["model"] == "test-model" else echo(request)
    table = one_agent([server.llm(), server.llm("other", batch=False)], max_concurrency=2).each(rows(6))
    assert (outputs(table), server.sizes, len(server.requests)) == (answers(6), [6], 6)


def test_each_model_and_each_part_within_the_limits_is_a_batch_of_the_same_wave(server, monkeypatch):
    server.max_lines, server.max_bytes, events = 4, 5_000, []
    monkeypatch.setattr(batch, "MAX_LINES", 4)
    monkeypatch.setitem(batch.MAX_BYTES, "groq", 5_000)
    with Crew(store="runs.db", verbose=False, on_event=events.append) as crew:
        Agent("Short", "", "Answer lead {n}.", llm=server.llm("one"))
        Agent("Long", "x" * 2000, "Answer lead {n}.", llm=server.llm("two"))
    assert crew.each(rows(6)).status == "done"
    assert sorted(server.sizes) == [2, 2, 2, 2, 4]
    assert {event.wave for event in events if event.kind == "batch_waiting"} == {1}


def test_a_map_starts_no_more_items_while_too_many_requests_wait(server, monkeypatch):
    monkeypatch.setattr(waves, "MAX_WAITING", 10)
    assert outputs(one_agent(server.llm(), max_concurrency=1).each(rows(25))) == answers(25)
    assert (len(server.sizes), sum(server.sizes)) == (3, 25)


@both_kinds
def test_a_batch_that_is_refused_whole_fails_the_run_with_the_services_words(server):
    server.refuses, crew = "Enqueued token limit reached.", one_agent(server.llm())
    with pytest.raises(RunError, match="refused a batch of 1 requests: Enqueued token limit reached"):
        crew.run({"n": 7}, run_id="one")
    server.refuses = ""
    assert (crew.run(run_id="one").output, server.files) == ("Answer 7", {})


STEPS = ["create_files", "create_batches", "get_batches", "content_files", "delete_files"]
ANTHROPIC_STEPS = ["create_batches", "get_batches", "results_batches", "delete_batches"]
MOMENTS = [("groq", step) for step in STEPS] + [("anthropic", step) for step in ANTHROPIC_STEPS]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("server", "step"), [*MOMENTS, ("openai", "create_batches")], indirect=["server"])
def test_a_run_that_ends_at_any_step_goes_on_with_the_same_batch(server, step, when):
    events = []
    interrupt(server, one_agent(server.llm()), 3, when, step)
    table = one_agent(server.llm(), on_event=events.append).each(rows(3))
    assert (outputs(table), server.sizes, server.files) == (answers(3), [3], {})
    is_in_doubt = (when, step) == ("before", "create_batches")
    assert any("3 requests may have gone" in getattr(event, "text", "") for event in events) == is_in_doubt


@pytest.mark.parametrize("server", ["anthropic"], indirect=True)
def test_another_runs_batch_of_the_same_size_is_left_alone(server):
    interrupt(server, one_agent(server.llm()), 3, "after", "create_batches")
    interrupt(server, one_agent(server.llm(), store="other.db"), 3, "after", "create_batches")
    theirs = list(server.jobs)[1:]
    assert outputs(one_agent(server.llm()).each(rows(3))) == answers(3)
    assert (server.sizes, list(server.jobs)) == ([3, 3], theirs)


@pytest.mark.parametrize(("server", "step"), MOMENTS[:4] + MOMENTS[5:8], indirect=["server"])
def test_a_lost_response_makes_no_second_batch(server, step):
    lost = {step: Raw(broken=True)}
    server.after = lambda name: lost.pop(name, None)
    assert (outputs(one_agent(server.llm()).each(rows(3))), server.sizes, server.files) == (answers(3), [3], {})


def test_a_batch_that_can_not_be_asked_about_stops_the_run_and_no_fallback_pays_again(server):
    server.before = lambda step: error(401, f"Bad key {server.key}") if step == "get_batches" else None
    crew = one_agent([server.llm(), server.llm("other", batch=False)])
    with pytest.raises(RunError, match="with the key that sent it") as failure:
        crew.run({"n": 1}, run_id="one")
    assert server.key not in str(failure.value)
    server.before = lambda _: None
    assert (crew.run(run_id="one").output, server.sizes, server.requests) == ("Answer 1", [1], [])


def test_a_live_run_waits_for_the_batch_that_is_paid_for(server):
    server.reply, events = leads, []
    interrupt(server, two_agents(server.llm(), []), 3, "after", "get_batches")
    assert two_agents(server.llm(batch=False), [], on_event=events.append).each(rows(3)).status == "done"
    assert (server.sizes, len(server.requests)) == ([3], 6)
    assert any("microcrew cancel each-crew" in getattr(event, "text", "") for event in events)


def test_a_batch_that_an_edit_has_made_useless_is_pointed_out(server):
    events = []
    interrupt(server, one_agent(server.llm()), 3, "after", "get_batches")
    one_agent(server.llm(temperature=1), on_event=events.append).each(rows(3))
    assert any("3 requests of an earlier batch" in getattr(event, "text", "") for event in events)


def test_an_agent_that_times_out_in_a_batch_holds_up_no_later_wave(server):
    def release(event):
        server.held = server.held and not (event.kind == "node_finished" and event.node == "Hasty")

    server.held = True
    with Crew(llm=server.llm(), store="runs.db", verbose=False, on_event=release) as crew:
        Agent("Hasty", "", "Answer lead 1.", timeout=0.2)
        Agent("First", "", "Answer lead 2.") >> Agent("Second", "", "Answer lead 3.")
    with pytest.raises(RunError, match="Hasty") as failure:
        crew.run(run_id="one")
    assert (failure.value.result["Second"].status, server.sizes) == ("done", [2, 1])
    assert (crew.run(run_id="one").status, server.sizes) == ("done", [2, 1])


@both_kinds
def test_the_command_cancels_a_batch_and_the_stragglers_are_finished_live(server, monkeypatch, capfd):
    monkeypatch.setenv(f"{server.provider.upper()}_API_KEY", server.key)
    server.held, server.finished_early = True, 3
    interrupt(server, one_agent(server.llm()), 5, "after", "get_batches")
    main(["runs"])
    assert "cancelled, waits for a batch" in capfd.readouterr().out
    assert main(["cancel", "each-crew"]) == 2  # The key in the environment is for another address.
    assert "--crew" in capfd.readouterr().err

    monkeypatch.setenv(f"{server.provider.upper()}_BASE_URL", server.root)
    assert main(["cancel", "each-crew"]) == 0
    main(["runs"])
    shown = capfd.readouterr()
    assert "Results kept: 3." in shown.err
    assert "batch" not in shown.out
    table = one_agent(server.llm(batch=False, price=(1, 0))).each(rows(5))
    assert (outputs(table), len(server.requests), server.files) == (answers(5), 2, {})
    assert table.usage.cost == pytest.approx(3 * 50e-6 + 2 * 100e-6)


def test_a_batch_that_someone_else_cancelled_is_not_sent_again_unasked(server):
    server.held, server.finished_early = True, 1

    def cancel(step):
        for job in server.jobs.values() if step == "get_batches" else ():
            job.state = "cancelling"

    server.before = cancel
    table = one_agent(server.llm()).each(rows(2))
    assert (outputs(table)[0], server.sizes, table.status) == ("Answer 0", [2], "failed")
    assert "was cancelled" in table.result.error


@pytest.mark.parametrize("budget", [Budget(requests=30), Budget(dollars=0.003), Budget(tokens=3300)])
def test_a_budget_holds_back_what_it_has_no_room_for(server, budget):
    crew = one_agent(server.llm(price=(2, 0), max_tokens=10), budget=budget, max_concurrency=2)
    table = crew.each(rows(60))
    assert "reached its budget" in table.result.error
    assert sum(server.sizes) == table.usage.requests == 30


@pytest.mark.parametrize(("max_tokens", "largest_wave"), [(None, 12), (200, 60)])
def test_a_wave_is_as_large_as_the_longest_replies_that_the_budget_covers(server, max_tokens, largest_wave):
    table = one_agent(server.llm(price=(0.1, 1), max_tokens=max_tokens), budget=Budget(dollars=0.1)).each(rows(60))
    assert outputs(table) == answers(60)
    assert max(server.sizes) == pytest.approx(largest_wave, abs=1)


def test_a_run_inside_a_tool_may_wait_for_the_budget_that_a_batch_has_set_aside(server):
    def ask(number: int) -> str:
        """Ask a colleague."""
        return f"{Agent('Inner', '', f'lead {number} staff', llm=server.llm(batch=False)).run()} staff"

    server.reply = lambda body: echo(body) if "staff" in json.dumps(body) else tool_call("ask", number=number_in(body))
    crew = one_agent(server.llm(), ask, budget=Budget(tokens=40_000), max_concurrency=1)
    assert outputs(crew.each(rows(4))) == answers(4)


def test_an_approval_pauses_between_two_waves(server):
    @tool(approve=True)
    def look_up(number: int) -> str:
        """Look a lead up."""
        return "9 staff"

    server.reply = leads
    crew = one_agent(server.llm(), look_up, on_question=lambda _: None)
    (question,) = crew.run({"n": 4}, run_id="one").questions
    assert crew.run(run_id="one", answers={question.id: True}).output == "lead 4 is large"
    assert server.sizes == [1, 1]


def test_an_answer_that_does_not_fit_its_type_is_asked_for_in_the_next_wave(server):
    tries = Counter()
    server.reply = lambda request: tries.update([n := number_in(request)]) or ("many" if tries[n] == n else "7")
    with Crew(llm=server.llm(), store="runs.db", verbose=False) as crew:
        Agent("Counter", "", "Count lead {n}.", output=int)
    assert (outputs(crew.each(rows(3))), server.sizes) == ([7, 7, 7], [3, 1])


def test_an_evaluation_is_one_batch(server):
    cases = [{"n": number, "expected": f"Answer {number}"} for number in range(4)]
    assert (evaluate(one_agent(server.llm()), cases, verbose=False).score, server.sizes) == (1, [4])


@pytest.mark.parametrize(("setting", "flags"), [(", batch: true", []), ("", ["--batch"])])
def test_yaml_and_the_flag(server, setting, flags, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GROQ_API_KEY", server.key)
    monkeypatch.setenv("GROQ_BASE_URL", server.root)
    agent = "  - name: Clerk\n    backstory: You help.\n    task_description: Answer lead 5.\n"
    agent += f"    llm: {{model: 'groq:test'{setting}}}\n"
    (tmp_path / "crew.yaml").write_text(f"agents:\n{agent}")
    assert main(["run", "crew.yaml", "--store", "runs.db", *flags]) == 0
    assert (capfd.readouterr().out.strip(), server.sizes) == ("Answer 5", [1])
    assert main(["run", "crew.yaml", "--store", "runs.db", "--chat", *flags]) == 2
    assert "in a chat" in capfd.readouterr().err


def test_a_model_that_is_named_to_eval_goes_in_batches_too(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", server.key)
    monkeypatch.setenv("GROQ_BASE_URL", server.root)
    (tmp_path / "crew.yaml").write_text("agents:\n  - name: Clerk\n    task_description: Answer lead {n}.\n")
    (tmp_path / "cases.csv").write_text("n,expected\n1,Answer 1\n2,Answer 2\n")
    assert main(["eval", "crew.yaml", "cases.csv", "--store", "runs.db", "--batch", "--llm", "groq:test"]) == 0
    assert server.sizes == [2]


def test_where_a_batch_can_not_work_it_is_refused(server):
    from microcrew.serve import create_app
    from microcrew.temporal.worker import make_worker

    crew = one_agent(server.llm())
    for words, attempt in {
        "has no batch API": lambda: LLM("ollama:llama3.2", batch=True),
        "needs a store": lambda: one_agent(server.llm(), store=None).run({"n": 1}),
        "in a stream": lambda: list(crew.stream({"n": 1})),
        "in the service": lambda: create_app(crew),
        "on Temporal": lambda: asyncio.run(make_worker(crew, "temporal://127.0.0.1:1")),
    }.items():
        with pytest.raises(ConfigError, match=words):
            attempt()
    assert not (server.sizes or server.requests)


def test_a_live_crew_loads_none_of_this(server):
    script = f"""
import sys, microcrew
llm = microcrew.LLM("test", base_url={server.url!r})
with microcrew.Crew(llm=llm, store="runs.db", verbose=False) as crew:
    microcrew.Agent("Clerk", "", "Answer lead 1.")
crew.run()
assert not {{"microcrew._models.batch", "microcrew._core.waves"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
