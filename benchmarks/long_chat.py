"""Whether a real model can tell, at a chat's 30th turn, what a tool said at the second.

python benchmarks/long_chat.py [--orders]

The turns between are small talk or, with --orders, other orders that fill the window. Each of the five questions is
asked in a copy of the store.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from microcrew import LLM, Agent, Crew

FACTS = {
    "carrier": "Bluefinch",
    "tracking code": "ZX-4411",
    "warehouse": "Tromsdal",
    "box colour": "turquoise",
    "invoice number": "INV-70823",
}
TERMS = "The parcel is insured, and may be returned within thirty days. " * 9
looked_up = set()


def look_up_order(number: int) -> str:
    """Look an order up by its number."""
    if number in looked_up:  # So the answer can only come from the conversation.
        return "This order was looked up earlier in the chat."
    looked_up.add(number)
    facts = ", ".join(f"{name}: {value}" for name, value in FACTS.items()) if number == 502 else ""
    return f"Order {number} is on its way. {TERMS}{facts}"


def say(store, message):
    with Crew(llm=LLM("local"), store=store, verbose=False) as crew:
        Agent("Clerk", "You help a shop's customers. Answer in a few words.", "{message}", tools=look_up_order)
    return crew.run(message, session="ada").output


def main(folder):
    between = "Is order {} on its way?" if "--orders" in sys.argv else "What is {} plus 1?"
    said = [say(folder / "chat.db", message) for message in ("Hello.", "Is order 502 on its way?")]
    said += [say(folder / "chat.db", between.format(number)) for number in range(603, 630)]
    print("facts that an earlier answer repeated:", sum(value in " ".join(said) for value in FACTS.values()))
    for name, value in FACTS.items():
        answer = say(shutil.copy(folder / "chat.db", folder / f"{name}.db"), f"What was the {name} of order 502?")
        print("right" if value.lower() in answer.lower() else "wrong", name, repr(answer), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
