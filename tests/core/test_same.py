"""When two values, rows or steps are the same: a resume repeats no work, and replays nothing stale."""

import math
import re
import sqlite3
import stat
import threading
from collections import Counter, OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from microcrew import Agent, ConfigError, Crew, GraphError, Human, Input, Map, RunError, Store, step, tool
from microcrew.testing import ScriptedLLM, call


class Colour(Enum):
    RED = 1
    BLUE = 2


class Size(StrEnum):
    SMALL = "s"


@dataclass(frozen=True)
class Bill:
    amount: Decimal
    days: tuple[date, ...]


class Order(BaseModel):
    bill: Bill
    note: object = None


class Customer:
    def __init__(self, name):
        self.name = name


Point = namedtuple("Point", "x y")
BILL = Bill(Decimal("1.10"), (date(2026, 1, 2),))
TYPED = [
    *(Decimal("19.90"), Fraction(1, 3), UUID(int=7), Path("a/b.csv"), Colour.RED, Size.SMALL, b"\xff\x00"),
    *(date(2026, 1, 2), datetime(2026, 1, 2, 3, tzinfo=UTC), time(3, 4), timedelta(days=1, microseconds=2)),
    *((1, "a"), {3, 1}, frozenset("ab"), {1: "a", (2, 3): None}, Point(1, 2), range(3), re.compile("a+", re.I)),
    *(Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1])),
    *(BILL, Order(bill=BILL, note=(1, Colour.BLUE)), [{"deep": [(BILL,)]}]),
    *(np.arange(4.0).reshape(2, 2), np.int64(3), pd.Timestamp("2026-01-02", tz="UTC"), pd.Series([1, 2], name="n")),
    pd.DataFrame({"n": [1, 2], "when": pd.to_datetime(["2026-01-02", None]), "x": ["a", None]}, index=["p", "q"]),
    *({"$attachment": 5}, {"$dict": "x"}, {"$dict": "Counter", "items": {}}, {"$microcrew": "secret"}),
    {"$attachment": "data:image/png;base64,AAAA", "name": ""},
]


def quiet(**settings):
    return Crew(verbose=False, on_question=lambda question: None, **settings)


def answers(result, answer=True):
    return {question.id: answer for question in result.questions}


def calls_then_done(*calls):
    return ScriptedLLM(lambda request: "Done." if request.messages[-1].role == "tool" else calls)


def round_trip(value, place):
    """What a step gets, and what a step's value comes back as, once a stored run has been resumed."""
    ran, got = [], []

    def book(*, value):
        ran.append(1)
        return value

    with quiet(store=place) as crew:
        booked, asked = step(book), Human("Clerk", "Well?")
        booked >> step(lambda: "Booked.", name="tell") >> asked
        [booked, asked] >> step(lambda kept, _, *, value: got.extend([kept, value]), name="after")
    paused = crew.run({"value": value})
    crew.run(run_id=paused.run_id, answers=answers(paused, "ok"))
    assert ran == [1]
    return got


@pytest.mark.parametrize("value", TYPED, ids=lambda value: type(value).__name__)
def test_a_typed_input_runs_its_step_once_and_comes_back_in_its_type(value, tmp_path):
    for again in round_trip(value, tmp_path / "runs.db"):
        assert type(again) is type(value)
        assert repr(again) == repr(value) or again == value


MARKERS = st.sampled_from(["$attachment", "$dict", "$microcrew", "items", "parts", "name", "a"])
JSON = st.recursive(
    st.none() | st.integers() | MARKERS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(MARKERS, inner, max_size=3),
    max_leaves=8,
)


@given(JSON)
def test_any_json_comes_back_as_it_went_in(value):
    with Store(None) as store:
        assert round_trip(value, store) == [value, value]


def mailing(sent, first=None, task="Mail {item.name}.", **settings):
    def mail(item: Input[dict]):
        sent.append(item["name"])

    with quiet(llm=calls_then_done(call("mail")), **settings) as crew, Map(over="rows"):
        mailer = Agent("Mailer", "", task, tools=mail)
        if first:
            step(first) >> mailer
    return crew


def test_a_step_that_changes_its_row_repeats_nothing():
    def tidy(row):
        row["name"] = row["name"].title()
        return row

    sent, rows = [], [{"name": "ada"}, {"name": "bob"}]
    crew = mailing(sent, tidy)
    again = crew.run(resume=crew.run({"rows": rows}))
    assert (sorted(sent), again.usage.requests, rows[0]) == (["ada", "bob"], 0, {"name": "ada"})


def test_a_steps_value_that_is_changed_later_is_replayed_as_it_was():
    ran = []
    with quiet() as crew:
        step(lambda: ran.append(1) or [1], name="make") >> step(lambda made: made.append(2) or made, name="change")
    first = crew.run()
    first["make"].output.append(3)
    assert (crew.run(resume=first).output, ran) == ([1, 2], [1])


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda row: row | {"city": "Oslo"},
        lambda row: row | {"city": ""},
        lambda row: row | {"seats": float(row["seats"])},
        lambda row: row | {"seats": np.int64(row["seats"])},
        lambda row: row | {"note": math.nan},
        lambda row: row | {"note": pd.NaT},
        lambda row: dict(reversed(row.items())),
    ],
)
def test_a_harmless_change_to_a_table_leaves_its_rows_the_same(change, stored, tmp_path):
    sent, rows = [], [{"name": name, "seats": 1, "note": None} for name in ("Ada", "Bob")]
    crew = mailing(sent, lambda row: sent.append(f"step {row['name']}"), store=tmp_path / "r.db" if stored else None)
    first = crew.run({"rows": rows})
    changed = [change(row) for row in [{"name": "Cy", "seats": 2, "note": None}, *rows]]
    crew.run({"rows": changed}, **{"run_id": first.run_id} if stored else {"resume": first})
    assert sorted(sent) == ["Ada", "Bob", "Cy", "step Ada", "step Bob", "step Cy"]


def test_a_step_that_may_read_a_new_column_runs_again():
    with quiet() as crew, Map(over="rows"):
        step(lambda row: row.get("city"), name="by name")
        step(lambda row: len(row), name="whole")
    again = crew.run({"rows": [{"name": "Ada", "city": "Oslo"}]}, resume=crew.run({"rows": [{"name": "Ada"}]}))
    assert again.output == [{"by name": "Oslo", "whole": 2}]


def test_a_frame_counts_by_its_content():
    def total(frame: Input[pd.DataFrame]):
        return int(frame["n"].sum())

    with quiet(llm=calls_then_done(call("total"))) as crew:
        Agent("A", "", "Sum.", tools=total)
    first = crew.run({"frame": pd.DataFrame({"n": [1, 2]})})
    same = crew.run({"frame": pd.DataFrame({"n": [1, 2]})}, resume=first)["A"].tool_calls[0]
    other = crew.run({"frame": pd.DataFrame({"n": [100, 200]})}, resume=first)["A"].tool_calls[0]
    assert (same.reused, other.result) == (True, "300")


def test_a_yes_for_one_object_never_pays_another():
    paid = []

    @tool(approve=True)
    def pay(customer: Input[Customer]):
        paid.append(customer.name)

    with quiet(llm=calls_then_done(call("pay"))) as crew:
        Agent("A", "", "Pay.", tools=pay)
    paused = crew.run({"customer": Customer("Ada")})
    with pytest.raises(GraphError, match="content of a Customer can't be read.*deps="):
        crew.run({"customer": Customer("Bob")}, resume=paused, answers=answers(paused))
    crew.run(resume=paused, answers=answers(paused))
    assert paid == ["Ada"]


def test_a_map_tells_objects_apart_or_is_refused(tmp_path):
    paid, (ada, bob, cy) = [], map(Customer, ("Ada", "Bob", "Cy"))
    with quiet() as crew, Map(over="customers"):
        step(lambda customer: paid.append(customer.name), name="pay")
    first = crew.run({"customers": [ada, bob]})
    crew.run({"customers": [cy, ada, bob]}, resume=first)
    with pytest.raises(GraphError, match="Customer"):
        crew.run({"customers": [Customer("Ada"), bob]}, resume=first)
    assert sorted(paid) == ["Ada", "Bob", "Cy"]

    with quiet(store=tmp_path / "runs.db") as crew:
        with Map(over=lambda names: [Customer(name) for name in names]) as each:
            step(lambda customer: customer.name, name="pay")
        step(lambda: ["Ada"], name="list") >> each
    with pytest.raises(RunError, match="content of a Customer"):
        crew.run()


RATE = 19
LOG = []


def note(log, line):
    log.append(line)


@pytest.mark.parametrize(
    ("one", "other"),
    [(Path("jan"), Path("feb")), (Colour.RED, Colour.BLUE), (date(2026, 1, 1), date(2026, 2, 1)), ([1], [2])],
)
def test_a_step_whose_enclosed_constant_has_changed_runs_again(one, other):
    def build(constant):
        with quiet() as crew:
            step(lambda: str(constant), name="read")
        return crew

    first = build(one).run()
    assert build(one).run(resume=first)["read"].reused
    assert build(other).run(resume=first).output == str(other)


def test_a_step_whose_global_has_changed_runs_again(monkeypatch):
    with quiet() as crew:
        step(lambda: RATE, name="rate")
    first = crew.run()
    monkeypatch.setitem(globals(), "RATE", 7)
    assert crew.run(resume=first).output == 7


@pytest.mark.parametrize("stored", [False, True])
def test_what_the_running_code_changes_is_no_constant(stored, tmp_path):
    LOG.clear()
    with quiet(store=tmp_path / "runs.db" if stored else None) as crew:
        step(lambda: note(LOG, "first"), name="first") >> step(lambda: len(LOG), name="second")
    result = crew.run()
    for _ in range(2):
        result = crew.run(run_id=result.run_id) if stored else crew.run(resume=result)
    assert (LOG, result.output) == (["first"], 1)


# Dependencies and secrets.


def signing_in(used, tmp_path):
    def mail(to: str, token: Input[str]):
        used.append(token)
        raise OSError(f"401 for https://mail.example/?t={token}")

    @tool(approve=True)
    def refund(token: Input[str]):
        used.append(token)
        return f"Signed with {token}."

    llm = ScriptedLLM([call("mail", to="ada"), call("refund"), "Done."])
    with quiet(llm=llm, store=tmp_path / "runs.db") as crew:
        step(lambda *, token: used.append("step"), name="open") >> Agent("A", "", "Work.", tools=[mail, refund])
    return crew


@pytest.mark.parametrize("passed", [lambda t: {"deps": {"token": t}}, lambda t: {"inputs": {"token": SecretStr(t)}}])
def test_a_fresh_token_repeats_nothing_and_is_seen_nowhere(passed, tmp_path):
    used, events = [], []
    crew = signing_in(used, tmp_path)
    crew.on_event = events.append
    paused = crew.run(**passed("tok-first"))
    with pytest.raises(GraphError, match="'token'"):
        crew.run(run_id=paused.run_id, answers=answers(paused))
    done = crew.run(**passed("tok-second"), run_id=paused.run_id, answers=answers(paused))

    assert (done.status, used) == ("done", ["step", "tok-first", "tok-second"])
    assert "tok-" not in repr([events, crew.llm.requests, paused.questions])
    assert not any(b"tok-" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_secret_is_given_again_without_the_other_inputs(tmp_path):
    with quiet(store=tmp_path / "runs.db") as crew:
        Human("Clerk", "Well?") >> step(lambda *, day, login: (day, login["key"].get_secret_value()), name="use")
    paused = crew.run({"day": date(2026, 1, 2), "login": {"key": SecretStr("a")}})
    done = crew.run({"login": {"key": SecretStr("b")}}, run_id=paused.run_id, answers=answers(paused, "ok"))
    assert done.output == (date(2026, 1, 2), "b")


def test_deps_reach_any_parameter_of_that_name_and_the_runs_add_to_the_crews():
    db, lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()
    with quiet(deps={"db": db, "region": "eu"}) as crew:
        with Crew("inner", deps={"unit": "kg"}) as inner:
            step(lambda db, n, *, lock, region, unit: (db, n, lock, region, unit), name="use")
        step(lambda: 1, name="one") >> inner
    assert crew.run(deps={"lock": lock, "region": "us"}).output == (db, 1, lock, "us", "kg")
    with pytest.raises(GraphError, match="'lock'"):
        crew.run()
    with pytest.raises(ConfigError, match="deps= takes a dict"):
        crew.run(deps=[lock])


def test_a_dependency_with_a_default_is_not_dropped_on_a_resume():
    with quiet() as crew:
        step(lambda *, tenant="public": tenant, name="use")
    with pytest.raises(GraphError, match="had 'tenant' among its deps"):
        crew.run(resume=crew.run(deps={"tenant": "acme"}))


def test_a_steps_error_holds_no_dependency():
    def connect(*, address):
        raise OSError(f"Can't reach {address}")

    with quiet() as crew:
        step(connect)
    with pytest.raises(RunError, match=r"Can't reach \*\*\*"):
        crew.run(deps={"address": "postgres://ada:hunter2@db"})


def test_a_hidden_input_never_enters_a_history():
    def look(token: Input[str]):
        """Look."""

    agent = Agent("A", "", "{question} for {user.name}", tools=look, llm=ScriptedLLM(["One.", "Two."]))
    for question in ("first", "second"):
        inputs = {"question": question, "token": "tok-123", "user": {"name": "Ada", "pin": "tok-456"}}
        agent.run(inputs, session="s", verbose=False)
    assert "first" in agent.llm.requests[1].prompt and "tok-" not in agent.llm.requests[1].prompt


def test_a_run_takes_another_model():
    with quiet(llm=ScriptedLLM(["own"])) as crew:
        agent = Agent("A", "", "Go.")
    assert crew.run(llm=ScriptedLLM(["other"])).output == "other"
    assert agent.run(llm=ScriptedLLM(["third"]), verbose=False) == "third"
    assert crew.run().output == "own"


def test_a_new_store_is_its_owners_alone(tmp_path):
    with Store(tmp_path / "runs.db"):
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir() if "lock" not in file.name}
    assert set(modes.values()) == {0o600} and "runs.db-wal" in modes


def test_clearing_out_old_runs_keeps_those_that_wait_for_a_person(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        with quiet(store=store) as crew:
            Human("Clerk", "Well?")
        crew.run(run_id="waits")
        assert store.delete_older_than(timedelta()) == []
        assert store.delete_older_than(timedelta(), paused=True) == ["waits"]
