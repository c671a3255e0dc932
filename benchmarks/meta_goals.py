"""How many of ten small goals the meta agent completes, judged by their real effect and not by its own verdict.

    python benchmarks/meta_goals.py [--llm local] [NUMBER ...]

Each goal gets a new folder, a search engine on loopback, one plan, 15 requests of 400 tokens, and nobody to ask.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from microcrew import LLM, Budget, RunError
from microcrew.meta import MetaAgent
from microcrew.toolkits import Files, Web

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.search_server import search_server

FILES = {"notes.txt": "The meeting is on Thursday in room 214.", "prices.txt": "137\n268\n459\n"}

# The goal, the file that must hold the result (None for the answer itself), and a pattern for the result.
GOALS = [
    ("What is the capital of Australia?", None, r"Canberra"),
    ("A shelf has 3 boxes of 12 pens, and 5 pens are sold. How many are left?", None, r"\b31\b"),
    ("Save the word hello to greeting.txt.", "greeting.txt", r"^\s*hello\s*$"),
    ("Read notes.txt and tell me which room the meeting is in.", None, r"\b214\b"),
    ("Copy the text of notes.txt to backup.txt.", "backup.txt", r"^\s*The meeting is on Thursday in room 214\.\s*$"),
    ("Search the web for how many megawatts the Rance station gives.", None, r"\b240\b"),
    ("Find out in which year the Rance station began to make electricity and save it to year.txt.", "year.txt", "1966"),
    ("Add up the numbers in prices.txt and save the total to total.txt.", "total.txt", r"\b864\b"),
    ("Make a tool that counts the primes below a number, and use it to count those below 5000.", None, r"\b669\b"),
    ("What is the sum of the digits of 2 to the power of 200?", None, r"\b256\b"),
]


def attempt(llm: str, goal: str, file: str | None, pattern: str, verbose: bool) -> tuple[bool, bool]:
    """Whether the goal was reached, and whether the Judge said so."""
    with tempfile.TemporaryDirectory() as folder, search_server() as site:
        for name, text in FILES.items():
            Path(folder, name).write_text(text)
        web = Web(search_url=site.search_url)  # only the search, since a model may invent any address to fetch
        tools, budget = [web.web_search, Files(folder)], Budget(requests=15)
        meta = MetaAgent(tools, LLM(llm, max_tokens=400), ask=False, max_plans=1, budget=budget, verbose=verbose)
        try:
            result = meta.run(goal)
        except RunError as error:
            result = error.result
        claimed = result.status == "done" and result["Judge"].output.met
        if file:
            got = Path(folder, file).read_text() if Path(folder, file).exists() else ""
        else:
            got = result.output if claimed else ""
    completed = bool(re.search(pattern, got, re.IGNORECASE))
    print(f"completed={completed} claimed={claimed} {result.seconds:.0f} s, {result.usage.requests} requests: {goal}")
    print(f"    answer {str(result)[:200]!r}", flush=True)
    if file:
        print(f"    file {got[:200]!r}", flush=True)
    return completed, claimed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=range(1, len(GOALS) + 1))
    parser.add_argument("--llm", default="local")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    outcomes = [attempt(args.llm, *GOALS[number - 1], args.verbose) for number in args.numbers]
    reached = sum(completed for completed, _ in outcomes)
    wrongly = sum(claimed and not completed for completed, claimed in outcomes)
    print(f"{reached} of {len(outcomes)} completed, and {wrongly} claimed but not completed")
