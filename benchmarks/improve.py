"""How much `improve` lifts a one-line prompt: python benchmarks/improve.py FOLDER [--only examples|texts]

FOLDER holds Banking77's train.csv and test.csv. The cases are ordered so that the 100 which `improve` keeps aside come
from the test split, and the other 550 from the training split. With the same --store, a stopped run goes on.
"""

import argparse
import csv
import random
from pathlib import Path
from typing import Literal

from microcrew import LLM, Agent, Budget
from microcrew.evals import improve
from microcrew.evals.search import Search, split

LABELS = (
    "card_arrival",
    "card_delivery_estimate",
    "pending_transfer",
    "transfer_timing",
    "transfer_not_received_by_recipient",
    "balance_not_updated_after_bank_transfer",
    "failed_transfer",
    "declined_transfer",
    "top_up_failed",
    "top_up_reverted",
)


def sample(path, size):
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in LABELS]
    return [
        {"message": row["text"].strip(), "expected": row["category"]} for row in random.Random(0).sample(rows, size)
    ]


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--only", choices=["examples", "texts"])
parser.add_argument("--llm", default="local")
parser.add_argument("--requests", type=int, default=600)
parser.add_argument("--store")
args = parser.parse_args()

drawn = sample(args.folder / "test.csv", 100) + sample(args.folder / "train.csv", 550)
held_out, validation, training = split(len(drawn), seed=0)
assert len(held_out) == 100
by_number = dict(zip(held_out + validation + training, drawn, strict=True))
cases = [by_number[number] for number in range(len(drawn))]
if args.only:
    setattr(Search, "try_texts" if args.only == "examples" else "try_examples", lambda _: None)

llm = LLM(args.llm, temperature=0, reasoning="none")
router = Agent("Router", "", "Which intent does this bank customer have?", output=Literal[LABELS], llm=llm)
improve(router, cases, budget=Budget(requests=args.requests), store=args.store)
