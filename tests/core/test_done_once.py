"""Work is neither lost nor done twice where a cancel, a store, an edit and another crew meet."""

import asyncio
import importlib
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from microcrew import Agent, ConfigError, Crew, Store, StoreError, events, step
from microcrew.testing import ScriptedLLM, call


class SlowMail:
    def __init__(self, store=None):
        self.began, self.may_finish, self.sent = threading.Event(), threading.Event(), 0
        llm = ScriptedLLM(lambda request: "ok" if request.messages[-1].role == "tool" else call("mail"))
        with Crew(llm=llm, store=store, verbose=False) as self.crew:
            Agent("A", "", "Go.", tools=self.mail)

    def mail(self):
        self.sent += 1
        self.began.set()
        self.may_finish.wait(20)
        return "sent"

    def cancel_midway(self):
        async def run():
            task = asyncio.create_task(self.crew.arun(run_id="r"))
            await asyncio.to_thread(self.began.wait)
            task.cancel()
            await asyncio.wait([task])

        asyncio.run(run())  # whose event loop is closed while the tool goes on


@pytest.mark.parametrize("stored", [False, True])
def test_a_resume_waits_for_a_tool_that_is_still_running(stored, tmp_path):
    job = SlowMail(tmp_path / "runs.db" if stored else None)
    job.cancel_midway()
    job.crew.on_event = lambda event: isinstance(event, events.Notice) and job.may_finish.set()
    result = job.crew.run(run_id="r") if stored else job.crew.run(resume=job.crew.last_result)
    assert (job.sent, result["A"].tool_calls[0].result) == (1, "sent")


def test_a_tool_that_finishes_after_its_run_was_cancelled_is_stored_and_the_run_is_held_until_then(tmp_path):
    job = SlowMail(tmp_path / "runs.db")
    job.cancel_midway()
    with Store(tmp_path / "runs.db") as store:
        with pytest.raises(StoreError, match="already running"):
            store.claim("r")
        job.may_finish.set()
        while True:
            try:
                claim = store.claim("r")
                break
            except StoreError:
                time.sleep(0.01)
        assert any("sent" in outcome for outcome in claim.outcomes.values())
        claim.close()


def test_a_locked_store_holds_up_no_other_run(tmp_path):
    Store(tmp_path / "runs.db").close()
    with Crew(store=tmp_path / "runs.db", verbose=False) as stored:
        step(lambda: "stored")
    with Crew(verbose=False) as free:
        step(lambda: "free")

    async def both():
        lock = sqlite3.connect(tmp_path / "runs.db", isolation_level=None)
        lock.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(stored.arun())
        first = await free.arun()
        assert not waiting.done()
        lock.close()
        return first.output, (await waiting).output

    assert asyncio.run(both()) == ("free", "stored")


def chat(name, store):
    with Crew(name, llm=ScriptedLLM(lambda _: "ok"), store=store, verbose=False) as crew:
        Agent("A", "", "{message}")
    return crew


def test_a_run_id_crosses_neither_crews_nor_sessions(tmp_path):
    one, two = chat("one", tmp_path / "runs.db"), chat("two", tmp_path / "runs.db")
    first = one.run("hello", run_id="r", session="ada")
    with pytest.raises(ConfigError, match="belongs to the crew 'one'"):
        two.run(run_id="r")
    with pytest.raises(ConfigError, match="another session"):
        one.run("bye", run_id="r", session="bob")

    assert two.run(resume=first).run_id != "r"
    assert one.run(resume=first, session="bob").run_id != "r"
    assert one.run(run_id="r").usage.requests == 0


def test_in_a_notebook_the_last_result_outlasts_the_cell_being_run_again(monkeypatch):
    monkeypatch.setattr("microcrew.crew.in_notebook", lambda: True)
    chat("cell", None).run("hello")
    again = chat("cell", None)
    assert again.run(resume=again.last_result).usage.requests == 0
    again.last_result = None


MODULE = """
import functools
from microcrew import Crew, step, tool

{helper}

with Crew(verbose=False) as crew:
    @step
    def total():  {comment}
        return {use}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(helper, use, comment=""):
        (tmp_path / "edited.py").write_text(MODULE.format(helper=helper, use=use, comment=comment), encoding="utf-8")
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        return importlib.import_module("edited").crew

    return load


@pytest.mark.parametrize(
    ("helper", "use"),
    [
        ("@tool\ndef rate(): return N", "rate()"),
        ("@step\ndef rate(): return N", "rate()"),
        ("@functools.cache\ndef rate(): return N", "rate()"),
        ("@tool\n@functools.cache\ndef rate(): return N", "rate.run()"),
        ("def times(n): return n\nrate = functools.partial(times, N)", "rate()"),
        ("class Rates:\n    def today(self): return N", "Rates().today()"),
    ],
)
def test_an_edit_to_a_steps_helper_is_noticed_however_that_is_dressed(load, helper, use):
    first = load(helper.replace("N", "1"), use).run()
    assert load(helper.replace("N", "1"), use, "# a comment").run(resume=first)["total"].reused
    assert load(helper.replace("N", "22"), use).run(resume=first).output == 22


def test_a_file_that_was_edited_after_its_import_does_not_lend_its_key_to_the_old_code(load):
    old = load("", "1")
    new = load("", "22")
    assert new.run(resume=old.run()).output == 22


def test_a_steps_key_is_the_same_in_another_version_of_python(tmp_path):
    """Steps need none of the dependencies, so any Python can run this checkout."""
    script = """
        import sys
        from microcrew import Crew, step

        def clean(words, *, least=2):
            return sorted({f"{word!r:>{least}}" for word in words if len(word) >= least}, key=lambda word: -len(word))

        with Crew(verbose=False) as crew:
            step(lambda: "a bc def".split(), name="split") >> step(lambda words: clean(words), name="clean")
        print(*crew.run()._journal.outcomes)
    """
    (tmp_path / "keys.py").write_text(textwrap.dedent(script), encoding="utf-8")
    environment = {"PYTHONPATH": str(Path(importlib.import_module("microcrew").__file__).parents[1])}
    others = [shutil.which(f"python3.{minor}") for minor in range(11, 20) if minor != sys.version_info.minor]

    def keys_in(python):
        return subprocess.run([python, "keys.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)

    found = [ran.stdout for ran in map(keys_in, filter(None, others)) if ran.returncode == 0]
    # Stored runs depend on these, so the test holds on a machine with one Python too.
    assert {*found, keys_in(sys.executable).stdout} == {
        "b1feb2f3d89e5ca9c9fc9d3a55e54d6e-1 f24503f13bf41975fdc519e357b11231-1\n"
    }
