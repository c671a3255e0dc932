"""A session remembers what its agents found and did, and a long conversation stays within its window."""

import json
import re
import subprocess
import sys

import pytest

from microcrew import LLM, Agent, ConfigError, Crew, Loop, Map, ModelError, RunError, Store, step, tool
from microcrew.testing import RecordedLLM, ScriptedLLM, call
from tests.model_server import error
from tests.released.later_programs import PICTURE


def book():
    """Book a table."""
    return "Booking code ZX-4411"


def chat(llm, store=None, on_event=None, **settings):
    with Crew(llm=llm, store=store, verbose=False, on_event=on_event, on_question=lambda question: True) as crew:
        Agent("Chat", "", "{message}", **settings)
    return crew


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "store" else None


def roles(request):
    return [message.role for message in request.messages]


def test_a_turns_calls_results_and_picture_are_there_at_the_next(store):
    crew = chat(ScriptedLLM([call("book"), "Booked.", call("book"), "Again.", "ZX-4411."]), store, tools=book)
    for message in (["Book this.", PICTURE], "Once more.", "What is the code?"):
        crew.run({"message": message}, session="ada")

    last = crew.llm.requests[-1]
    assert roles(last) == ["user", "assistant", "tool", "assistant"] * 2 + ["user"]
    assert last.messages[0].attachments == (PICTURE,) and last.messages[2].content == "Booking code ZX-4411"
    ids = [made.id for message in last.messages for made in message.tool_calls]
    assert len(set(ids)) == 2 and ids == [message.tool_call_id for message in last.messages if message.role == "tool"]


def test_an_agent_sees_its_own_calls_and_not_anothers():
    llm = ScriptedLLM({"Booker": [call("book"), "Booked.", "Yes."], "Teller": "Told."})
    with Crew(llm=llm, verbose=False) as crew:
        Agent("Booker", "", "Book.", tools=book) >> Agent("Teller", "", "Tell.")
    for message in ("Friday.", "Done?"):
        crew.run(message, session="ada")
    booker, teller = llm.requests[-2:]
    assert "ZX-4411" in booker.prompt and "ZX-4411" not in teller.prompt and "Friday." in teller.prompt


def test_a_turn_that_failed_is_kept_with_what_it_did(store):
    crew = chat(ScriptedLLM([call("book"), ModelError("Down."), "It did."]), store, tools=book)
    with pytest.raises(RunError):
        crew.run("Book Friday.", session="ada")
    crew.run("Did it work?", session="ada")
    assert re.search("(?s)Book Friday.*ZX-4411.*stopped before", crew.llm.requests[-1].prompt)


def test_a_call_that_waits_for_approval_is_known_not_to_have_run():
    crew = chat(ScriptedLLM([call("book"), "No."]), tools=tool(book, approve=True))
    crew.on_question = lambda question: None
    crew.run("Book Friday.", session="ada")
    crew.run("Did it work?", session="ada")
    assert "waited for the user, and did not run" in crew.llm.requests[-1].prompt


KILLED = """
import os, time
from microcrew import Agent, Crew
from microcrew.testing import ScriptedLLM, call

def pay():
    time.sleep(0.5)
    os.kill(os.getpid(), 9)

with Crew(llm=ScriptedLLM([call("book"), call("pay")]), store="runs.db", verbose=False) as crew:
    def book():
        return "ZX-4411"
    Agent("Chat", "", "{message}", tools=[book, pay])
crew.run("Book and pay.", session="ada")
"""


def test_a_turn_whose_process_was_killed_is_kept(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -9
    crew = chat(ScriptedLLM(["Perhaps."]), tmp_path / "runs.db")
    crew.run("Did it work?", session="ada")
    assert re.search("(?s)Book and pay.*ZX-4411.*may have taken effect", crew.llm.requests[-1].prompt)


def test_no_blank_message_is_sent_from_a_history():
    with Crew(llm=ScriptedLLM(lambda request: "Hello."), verbose=False) as crew:
        Agent("Chat", "", "Reply.") >> step(lambda: "", name="blank")
    for _ in range(2):
        crew.run(" ", session="ada")
    assert all(message.content.strip() for message in crew.llm.requests[-1].messages)


def test_a_caller_may_keep_the_history():
    crew = chat(ScriptedLLM(["Ada."]))
    crew.run("My name?", history=[{"role": "user", "content": "I am Ada."}, {"role": "assistant", "content": "Hi."}])
    assert [message.content for message in crew.llm.requests[0].messages] == ["I am Ada.", "Hi.", "My name?"]
    with pytest.raises(ConfigError, match="Message 1 of history="):
        crew.run("Hi", history=["I am Ada."])


def test_a_store_gives_a_sessions_turns_and_forgets_them(place):
    with Store(place) as store:
        crew = chat(ScriptedLLM([call("book"), "Booked.", "Hello."]), store, tools=book)
        crew.run("Book Friday.", session="ada")
        crew.run("Hi.", session="bob")
        (turn,) = store.turns("crew", "ada")
        assert (turn.said, turn.answer, turn.status) == ("Book Friday.", "Booked.", "done")
        assert turn.calls["Chat"][1].content == "Booking code ZX-4411"

        store.delete_session("crew", "ada")
        assert (store.turns("crew", "ada"), [run.session for run in store.runs()]) == ([], ["bob"])


def is_summary(request):
    return request.prompt.endswith("Write the summary alone.")


def tokens(request):
    arguments = [made.arguments for message in request.messages for made in message.tool_calls]
    return len(request.prompt + json.dumps(arguments) + repr(request.tools)) / 4


def assert_calls_have_their_results(request):
    made = [made.id for message in request.messages for made in message.tool_calls]
    assert made == [message.tool_call_id for message in request.messages if message.role == "tool"]


def test_a_long_session_is_summarised_once_and_its_beginning_can_be_recalled(store):
    def reply(request):
        last = request.messages[-1]
        if is_summary(request):
            return "They talked of recipes."
        if last.content == "Book Friday.":
            return call("book")
        if last.content == "The code?":
            return call("recall", query="booking code")
        return last.content if last.name == "recall" else "Stir well. " * 100

    events = []
    crew = chat(ScriptedLLM(reply), store, events.append, tools=tool(book, approve=True), context_tokens=3000)
    for message in ["Book Friday.", *(f"Recipe {number}?" for number in range(40))]:
        crew.run(message, session="ada")
    assert 'book({}) gave "Booking code ZX-4411"' in crew.llm.requests[-1].prompt
    assert "Booking code ZX-4411" in crew.run("The code?", session="ada").output

    summaries = list(filter(is_summary, crew.llm.requests))
    assert 3 <= sum(event.kind == "notice" for event in events) <= len(summaries) <= 8
    assert sum("Recipe 3?" in request.prompt for request in summaries) == 1
    for request in crew.llm.requests:
        assert tokens(request) <= 3000
        assert_calls_have_their_results(request)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_session_that_outgrows_a_servers_window_goes_on(model_server, is_recorded, tmp_path):
    def reply(request):
        length = sum(len(message["content"]) for message in request["messages"])
        if length > 4096:
            return error(400, f"This model's maximum context length is 4096 tokens. You requested {length} tokens.")
        return "好" * 1000

    model_server.reply = reply
    llm = LLM("m", base_url=model_server.url)
    for _ in range(1 + is_recorded):  # The second time, the recording is replayed.
        crew = chat(RecordedLLM(tmp_path / "chat.json", llm) if is_recorded else llm)
        assert [crew.run(f"Turn {number}", session="ada").output for number in range(12)] == ["好" * 1000] * 12


def reader(pages, reply=None, **settings):
    """It reads every page, and then looks for the third page's fact."""

    def read(page: int, note: str = ""):
        return "filler " * 600 + f"The password of vault {page} is ZQ{page * 7}. " + "filler " * 600

    def next_call(request):
        if is_summary(request):
            return "Pages were read."
        if request.messages[-1].name == "recall":
            return request.messages[-1].content
        done = [made.arguments["page"] for message in request.messages for made in message.tool_calls]
        if done and done[-1] + 1 == pages:
            return call("recall", query="password of vault 3")
        return call("read", page=done[-1] + 1 if done else 0, note="long argument " * 160)

    with Crew(llm=ScriptedLLM(reply or next_call), verbose=False) as crew:
        Agent("Reader", "", "Read.", tools=read, max_rounds=1000, **settings)
    return crew


def test_a_long_agent_stays_in_its_window_finds_what_it_read_and_resumes_for_nothing():
    crew = reader(120, context_tokens=8000)
    result = crew.run()
    assert "vault 3 is ZQ21" in result.output and any(map(is_summary, crew.llm.requests))
    assert len(result["Reader"].tool_calls) == 121 and not result["Reader"].cut_short
    for request in crew.llm.requests:
        assert tokens(request) <= 8000
        assert_calls_have_their_results(request)
    assert crew.run(resume=result).usage.requests == 0


def test_a_long_result_can_be_read_on():
    def reply(request):
        last = request.messages[-1]
        if found := re.search(r"id=(\w+), start=(\d+)", last.content):
            return call("recall", id=found[1], start=int(found[2]))
        return last.content[-7:] if last.role == "tool" else call("dump")

    crew = chat(ScriptedLLM(reply), tools=tool(lambda: "x" * 40_000 + "The end", name="dump"))
    assert crew.run("Go.").output == "The end"


def test_a_loops_earlier_rounds_are_moved_aside():
    def reply(request):
        if request.messages[-1].name == "recall":
            return request.messages[-1].content
        return call("recall", query="idea 2") if request.path[1] == 40 else f"Idea {request.path[1]} " + "word " * 200

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Loop(max_rounds=40):
        Agent("Thinker", "", "Think.", context_tokens=2000)
    assert "Idea 2 " in crew.run().output
    assert max(map(tokens, crew.llm.requests)) <= 2000 and "Idea 39 " in crew.llm.requests[-2].prompt


def test_a_task_that_can_not_fit_is_an_error():
    with pytest.raises(RunError, match="context_tokens is 100. Raise that"):
        chat(ScriptedLLM(["No."]), context_tokens=100).run("word " * 1000)


def test_an_answer_that_max_rounds_forced_is_cut_short():
    events, llm = [], ScriptedLLM(lambda request: call("book") if request.tools else "All is fine.")
    with Crew(llm=llm, verbose=False, on_event=events.append) as crew, Map(over="days"):
        Agent("Booker", "", "Book {item}.", tools=book, max_rounds=1)
    assert crew.run({"days": ["Friday"]})["Booker"].cut_short
    assert ["may be unfinished" in event.text for event in events if event.kind == "notice"] == [True]


def test_a_search_puts_first_the_passage_where_the_words_stand_together():
    def ledger():
        """Read the ledger."""
        entries = [f"Entry 7. The password of vault {vault} is ZQ{vault}." for vault in range(20, 0, -1)]
        return ("\n" + "Nothing here. " * 100).join(entries)

    llm = ScriptedLLM([call("ledger"), call("recall", query="password of vault 7"), "Done."])
    result = chat(llm, tools=ledger).run("Find it.")
    assert "vault 7 is ZQ7." in result["Chat"].tool_calls[-1].result.split("\n\n")[0]
