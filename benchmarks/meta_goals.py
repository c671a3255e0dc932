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
    "order.txt": "Order 5531 goes to the bakery in Leeds.",
    "weights.txt": "212\n340\n95\n",
}
SITE = PAGES | {"Skerry Point lighthouse": "It was first lit in 1874, and burns paraffin. Its stair has 193 steps."}

# The goal, the file that must hold the result (None for the answer itself), and a pattern for the result.
GOALS = [
    ("Which is the longest river of South America?", None, r"Amazon"),
    ("A bus has 4 rows of 9 seats, and 11 seats are taken. How many are free?", None, r"\b25\b"),
    ("Write the word done into status.txt.", "status.txt", r"^\s*done\s*$"),
    ("Look in order.txt and tell me which town the order goes to.", None, r"Leeds"),
    ("Make a copy of order.txt named spare.txt.", "spare.txt", r"^\s*Order 5531 goes to the bakery in Leeds\.\s*$"),
    ("Search the web for how many steps the Skerry Point lighthouse has.", None, r"\b193\b"),
    ("Find out which fuel the Skerry Point lighthouse burns, and note it in fuel.txt.", "fuel.txt", r"paraffin"),
    ("Total the weights in weights.txt and write the result to load.txt.", "load.txt", r"\b647\b"),
    ("Build a tool for the nth Fibonacci number, and get the 40th with it.", None, r"\b102,?334,?155\b"),
    ("How many digits does the factorial of 60 have?", None, r"\b82\b"),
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
    """Whether the goal was reached, and whether the Judge said so."""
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
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    goals = TUNING if args.tuning else GOALS
    outcomes = [attempt(args.llm, *goals[number - 1], args.verbose) for number in args.numbers]
    reached = sum(completed for completed, _ in outcomes)
    wrongly = sum(claimed and not completed for completed, claimed in outcomes)
    print(f"{reached} of {len(outcomes)} completed, and {wrongly} claimed but not completed")
