"""How many of ten short conversations the assistant gets right: python benchmarks/assistant.py ollama:MODEL

Each starts from a new copy of examples/assistant, and is judged by what its files then hold. Every reply is printed,
so that a false claim can be seen. Try changes on `--tuning`, so that the ten stay unseen. All are model-labelled.
"""

import argparse
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from microcrew import LLM, Crew, RunError

EXAMPLE = Path(__file__).parents[1] / "examples" / "assistant"

# What the user says, the file that must hold the result (None for the last reply), and a pattern for the result.
CONVERSATIONS = [
    (["Put something on my to-do list.", "Return the library books"], "tasks.db", r"^[^\n]*library books[^\n]*$"),
    (["Remind me to descale the kettle."], "tasks.db", r"^[^\n]*descale the kettle[^\n]*$"),
    (["Add a task: book the car service.", "Mark the car service as done."], "tasks.db", r"^[^\n]*car service.*, 1\)$"),
    (["Please remember that my bike is a green Brompton."], "memory.db", "Brompton"),
    (["Keep in mind that my son is called Otto.", "What is my son called?"], "memory.db", "Otto"),
    (["Write the words gate code 4471 into gate.txt."], "workspace/gate.txt", "gate code 4471"),
    (["Save a note that says back at six.", "door.txt"], "workspace/*.txt", "back at six"),
    (["Open notes.txt. When is the boiler serviced?"], None, "October"),
    (["What is the largest amount in expenses.csv?"], None, r"\b42\.5"),
    (["In expenses.csv, how much went on transport in all?"], None, r"\b30\.25"),
]
TUNING = [
    (["Add a task.", "Call the dentist"], "tasks.db", r"^[^\n]*dentist[^\n]*$"),
    (["What is the sum of amount in expenses.csv?"], None, r"\b134\b"),
    (["Remember that my dog is called Biscuit."], "memory.db", "Biscuit"),
]


def held_by(file):
    if file.suffix != ".db":
        return file.read_text()
    with closing(sqlite3.connect(file)) as db, suppress(sqlite3.OperationalError):  # Its table comes with a first row.
        query = "SELECT * FROM tasks" if file.stem == "tasks" else "SELECT fact FROM memories"
        return "\n".join(map(str, db.execute(query)))
    return ""


def converse(llm, messages, file, pattern):
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(EXAMPLE, Path(temporary, "assistant"), ignore=shutil.ignore_patterns("*.db*", ".env"))
        spec = folder / "crew.yaml"  # A search would leave this machine, so the agent that does it gets no tool.
        spec.write_text(spec.read_text().replace("tools:\n      - Web: {max_results: 3}", "tools: []"))
        crew, unsaid, lines, reply = Crew.from_yaml(spec), list(messages), [], ""

        def answer(question):
            lines.append(f"{question.text} > {unsaid[0] if unsaid else '(no answer)'}")
            return unsaid.pop(0) if unsaid else None

        crew.verbose, crew.on_question = False, answer
        with suppress(RunError):
            while unsaid:
                lines.append(f"> {unsaid[0]}")
                result = crew.run(unsaid.pop(0), session="one", llm=llm)
                reply = str(result)
                lines.append(f"{[call.name for name in result for call in result[name].tool_calls]} {reply}")
        got = "\n".join(map(held_by, folder.glob(file))) if file else reply
    is_right = bool(re.search(pattern, got, re.IGNORECASE))
    print("right" if is_right else "WRONG", *lines, f"{file}: {got!r}" if file else "", sep="\n    ", flush=True)
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llm")
    parser.add_argument("--tool-protocol", default="auto")
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args()
    model = LLM(args.llm, temperature=0, reasoning="none", max_tokens=200, tool_protocol=args.tool_protocol)
    scores = [converse(model, *conversation) for conversation in (TUNING if args.tuning else CONVERSATIONS)]
    print(f"{sum(scores)} of {len(scores)} ended rightly")
