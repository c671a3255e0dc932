"""How a store grows with what was said.

    python benchmarks/stores.py

The model is scripted, and its replies are random words, so that no two are alike. Each store is an SQLite file.
"""

import random
import string
import tempfile
from pathlib import Path

from microcrew import Agent, Crew, Loop, Map
from microcrew.testing import ScriptedLLM

CHANCE = random.Random(0)


def words(length: int) -> str:
    return "".join(CHANCE.choices(string.ascii_lowercase + "    ", k=length))


def loop(store: Path, rounds: int) -> None:
    with Crew(llm=ScriptedLLM(lambda _: words(1000)), store=store, verbose=False) as crew, Loop(max_rounds=rounds):
        Agent("a", "", "Go.") >> Agent("b", "", "Go.")
    crew.run()


def long_input(store: Path, items: int) -> None:
    with Crew(llm=ScriptedLLM(lambda _: "ok"), store=store, verbose=False) as crew, Map(over="items"):
        Agent("a", "Remember {manual}.", "Look at {item}.")
    crew.run({"items": list(range(items)), "manual": words(50_000)})


def main() -> None:
    for workload, size in ((loop, 50), (loop, 200), (long_input, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "runs.db")
            workload(store, size)
            print(f"{workload.__name__} of {size}: {store.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
