"""More programs, which use what 9ce542e did not have. As in `programs.py`: add some, but never edit or reformat one."""

import base64
from datetime import date
from decimal import Decimal
from pathlib import Path

from microcrew import Agent, Attachment, Crew, Human, Input, Loop, Map, step, tool
from microcrew.testing import call
from tests.released.programs import Tally, done, model, program, send, summary

DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
PICTURE = Attachment(base64.b64decode(DOT))
RATE = 19
LEADS = "name,seats\nAda,1\nBob,2\nCy,3\n"
CASES = [{"word": "owl", "expected": "bird"}, {"word": "elm", "expected": "tree"}]
HANDBOOK = {"kettle.md": "# Kettle\n\nDescale the kettle monthly.\n", "returns.txt": "Returns take 30 days.\n"}


def photograph() -> Attachment:
    """Take a picture."""
    done.append("photograph")
    return PICTURE


def scan() -> Attachment:
    done.append("scan")
    return PICTURE


@tool(approve=True)
def refund(euros: int, order: Input[str]) -> str:
    """Pay money back."""
    done.append(f"refund {euros} {order}")
    return "Paid."


def orders(user: Input[str], since: Input[date]) -> str:
    """List the orders."""
    done.append(f"orders {user}")
    return "A-1"


def book(*, amount, day) -> str:
    done.append("book")
    return f"{amount} on {day}"


def reading(file):
    def taxed() -> Tally:
        done.append("taxed")
        return Tally(len(file.name) * RATE, date(2026, 1, 2))

    return taxed


@program({"receipt": PICTURE})
def attachments():
    with Crew("attachments", llm=model(Reader=[call("photograph"), summary])) as crew:
        step(scan) >> Agent("Reader", "", "Read {receipt}.", tools=photograph) >> Human("Clerk", "Where from?")
    return crew


@program()
def human():
    with Crew("human", llm=model()) as crew, Loop(until=lambda answer: answer == "Oslo"):
        Agent("Writer", "", "Name a city.") >> Human("Editor", "Which city?")
    return crew


@program({"order": "A-1", "user": "ada", "since": date(2026, 1, 2)})
def hidden_inputs():
    llm = model(Clerk=[call("orders"), call("refund", euros=40), summary])
    with Crew("hidden_inputs", llm=llm) as crew:
        Agent("Clerk", "", "Settle it.", tools=[orders, refund])
    return crew


@program({"amount": Decimal("19.90"), "day": date(2026, 1, 2)})
def typed_inputs():
    with Crew("typed_inputs", llm=model()) as crew:
        step(book) >> Human("Clerk", "Where?")
    return crew


@program()
def constants():
    with Crew("constants", llm=model()) as crew:
        step(reading(Path("jan.csv"))) >> Human("Clerk", "Where?")
    return crew


@program({"rows": [{"name": "Ada", "seats": 1.0, "note": None}, {"name": "Bob", "seats": 2, "note": ""}]})
def rows():
    llm = model(Sender=[call("note", text="Seen"), call("send", text="Hi"), summary])
    with Crew("rows", llm=llm) as crew, Map(over="rows"):
        Agent("Sender", "", "Write to {item.name}.", tools=[note, send])
    return crew


@program()
def approved_agent():
    """An agent as a tool that needs approval."""
    with Crew("approved_agent", llm=model(Boss=[call("Payer", message="Pay."), summary])) as crew:
        payer = Agent("Payer", "", "{message}")
        Agent("Boss", "", "Decide.", tools=tool(payer.as_tool(), approve=True))
    return crew


def note(text: str) -> str:
    """Write a note."""
    done.append(f"note {text}")
    return "Noted."


def crew_for_each_lead():
    with Crew("leads", llm=model(Scorer=[call("note", text="Seen"), summary]), verbose=False) as crew:
        Agent("Scorer", "", "Score {name}, with {seats} seats.", tools=note)
    return crew


def sorter(llm=None):
    with Crew("sorter", llm=llm or model(Sorter=["bird"]), verbose=False) as crew:
        Agent("Sorter", "", "What is an {word}?")
    return crew


def each_lead(out):
    """The arguments of `microcrew run --each`, whose files it writes in the current folder."""
    Path("leads.csv").write_text(LEADS, encoding="utf-8")
    Path("leads.py").write_text(f"from {__name__} import crew_for_each_lead\ncrew = crew_for_each_lead()\n")
    return ["run", "leads.py", "--each", "leads.csv", "--store", "runs.db", "--quiet", "--out", str(out)]
