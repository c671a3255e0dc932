"""How many of ten small goals the meta agent completes, judged by their real effect and not by its own verdict.

    python benchmarks/meta_goals.py [--llm local] [--tuning] [NUMBER ...]

Each goal gets a new folder, a search engine on loopback, one plan, 15 requests of 400 tokens, and nobody to ask.
Try changes on the other ten of `--tuning`, so that these stay unseen. All are model-labelled.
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
from tests.search_server import PAGES, search_server

FILES = {
    "notes.txt": "The meeting is on Thursday in room 214.",
    "prices.txt": "137\n268\n459\n",
    "booking.txt": "Booking 8802 is for a cottage in Whitby.",
    "miles.txt": "418\n173\n926\n",
}
SITE = PAGES | {"Harlow Mill viaduct": "It was opened in 1861, and is built of sandstone. It has 27 arches."}

# The goal, the file that must hold the result (None for the answer itself), and a pattern for the result.
GOALS = [
    ("Which is the largest ocean?", None, r"Pacific"),
    ("A hall has 7 rows of 14 chairs, and 23 are broken. How many can be used?", None, r"\b75\b"),
    ("Put the word ready into signal.txt.", "signal.txt", r"^\s*ready\s*$"),
    ("See what booking.txt says, and tell me which town the cottage is in.", None, r"Whitby"),
    ("Duplicate booking.txt as copy.txt.", "copy.txt", r"^\s*Booking 8802 is for a cottage in Whitby\.\s*$"),
    ("Search the web for how many arches the Harlow Mill viaduct has.", None, r"\b27\b"),
    ("Find out which stone the Harlow Mill viaduct is built of, and record it in stone.txt.", "stone.txt", "sandstone"),
    ("Sum the miles in miles.txt, and write the sum to trip.txt.", "trip.txt", r"\b1,?517\b"),
    ("Build a tool that counts the divisors of a number, and use it on 5040.", None, r"\b60\b"),
    ("How many digits does 7 to the power of 150 have?", None, r"\b127\b"),
]
TUNING = [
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
    """Whether the goal was reached, and whether it was reported as met. An unchecked answer is no such claim."""
    with tempfile.TemporaryDirectory() as folder, search_server(SITE) as site:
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
        is_offered = claimed or (result.status == "done" and result["Judge"].output.unchecked)
        if file:
            got = Path(folder, file).read_text() if Path(folder, file).exists() else ""
        else:
            got = result["Judge"].output.answer if is_offered else ""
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
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    goals = TUNING if args.tuning else GOALS
    outcomes = [attempt(args.llm, *goals[number - 1], args.verbose) for number in args.numbers]
    reached = sum(completed for completed, _ in outcomes)
    wrongly = sum(claimed and not completed for completed, claimed in outcomes)
    print(f"{reached} of {len(outcomes)} completed, and {wrongly} claimed but not completed")
