"""How often the assistant's router picks right, with all six agents on offer.

python examples/assistant/score_router.py [--llm MODEL] [--messages FILE.csv]
"""

import argparse
import csv
from pathlib import Path

import yaml

from microcrew.spec import build_crew, parse_spec

HERE = Path(__file__).resolve().parent

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--llm", help="default: the one in crew.yaml")
parser.add_argument("--messages", type=Path, default=HERE / "messages.csv", help="a CSV of label and message")
args = parser.parse_args()

data = yaml.safe_load((HERE / "crew.yaml").read_bytes())
router, *agents = data["agents"]
labels = {agent["when"]: agent["name"].lower() for agent in agents}
crew = build_crew(parse_spec(data | {"agents": [router]}), folder=HERE)
crew.llm, crew.verbose = args.llm or crew.llm, False

with args.messages.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
right = 0
for row in rows:
    choice = labels[crew.run(row["message"]).output]
    right += choice == row["label"]
    if choice != row["label"]:
        print(f"{choice}, not {row['label']}: {row['message']}", flush=True)
print(f"{right} of {len(rows)} right")
