"""A long agent and a long session, on a scripted model that knows only what is in its request.

python benchmarks/long_agents.py
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from microcrew import Agent, Crew
from microcrew.testing import ScriptedLLM, call

WINDOW = 32_000
FACTS = range(3, 483, 6)  # the 80 pages that hold one


def read_page(page: int) -> str:
    """Read one page."""
    lines = [f"Page {page} line {line} says nothing that matters to anybody at all." for line in range(140)]
    if page in FACTS:
        lines[70] = f"The password of vault {page} is ZQ{page * 7}."
    return "\n".join(lines)[:8192]


class Model:
    """It reads the pages in order, and then asks for each fact. It counts four characters as a token."""

    def __init__(self, pages, die_at=None):
        self.pages, self.die_at = pages, die_at
        self.facts = [page for page in FACTS if page < pages]
        self.found, self.requests, self.summaries = set(), 0, 0
        self.largest = self.sent = self.cached = 0
        self.before = []
        self.llm = ScriptedLLM(self.reply)

    def reply(self, request):
        self.llm.requests.clear()
        if self.requests == self.die_at:
            print(self.requests, flush=True)
            os._exit(9)
        self.count(request)
        last = request.messages[-1]
        if last.content.endswith("Write the summary alone."):
            self.summaries += 1
            return "Pages were read, in order."
        made = [made for message in request.messages for made in message.tool_calls]
        if last.role == "user":  # a turn of a session
            return call("read_page", page=int(last.content))
        if request.agent == "Chat":
            return "That page says little."
        if made[-1].name == "read_page" and made[-1].arguments["page"] + 1 < self.pages:
            return call("read_page", page=made[-1].arguments["page"] + 1)
        asked = int(made[-1].arguments["query"].split()[-1]) if made[-1].name == "recall" else -1
        if re.search(rf"vault {asked} is ZQ{asked * 7}\b", last.content):
            self.found.add(asked)
        left = [page for page in self.facts if page > asked]
        return call("recall", query=f"password of vault {left[0]}") if left else "Done."

    def count(self, request):
        parts = [repr(request.tools)]
        parts += [one.content + json.dumps([made.arguments for made in one.tool_calls]) for one in request.messages]
        for part, earlier in zip(parts, self.before, strict=False):
            if part != earlier:
                break
            self.cached += len(part) / 4
        tokens = sum(map(len, parts)) / 4
        self.requests, self.sent, self.largest = self.requests + 1, self.sent + tokens, max(self.largest, tokens)
        self.before = parts


def crew_of(model, store, name):
    with Crew(llm=model.llm, store=store, verbose=False) as crew:
        Agent(name, "", "{message}", tools=read_page, max_rounds=10_000, context_tokens=WINDOW)
    return crew


def read(model, store):
    crew_of(model, store, "Reader").run("0", run_id="reading")


def talk(model, store):
    crew = crew_of(model, store, "Chat")
    for page in range(model.pages):
        crew.run(str(page), session="ada")


def measured(work, count, store):
    model, began = Model(count), time.process_time()
    model.facts = []
    work(model, store)
    seconds = time.process_time() - began
    with closing(sqlite3.connect(store)) as db:
        ((size,),) = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    return seconds, size


def main(folder):
    whole = Model(500)
    read(whole, folder / "whole.db")
    print(f"500 pages: {whole.requests} requests, {whole.summaries} of them summaries")
    print(f"  the largest has {whole.largest:,.0f} tokens; {whole.cached / whole.sent:.0%} repeat the request before")
    print(f"  facts found again: {len(whole.found)} of {len(FACTS)}")

    killed = subprocess.run([sys.executable, __file__, folder / "killed.db"], capture_output=True, text=True)
    rest = Model(500)
    read(rest, folder / "killed.db")
    print(f"killed after {int(killed.stdout)} requests, and resumed with {rest.requests} more")

    for name, work in (("rounds", read), ("turns", talk)):
        few, many = (measured(work, count, folder / f"{name}{count}.db") for count in (200, 2000))
        growth = f"{many[0] / few[0]:.1f} times the CPU, and {many[1] / few[1]:.1f} times the store"
        print(f"2,000 {name} against 200: {growth} ({many[0]:.1f} s, {many[1] / 1e6:.0f} MB)")


if __name__ == "__main__":
    if sys.argv[1:]:
        read(Model(500, die_at=300), sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
