"""`each`, from rows to a `Table`."""

import asyncio
import datetime
import signal
from typing import Literal

import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from microcrew import LLM, Agent, Attachment, Budget, ConfigError, Crew, GraphError, Input, Store, Table, When, step
from microcrew._tables.reading import read_file
from microcrew.errors import ModelError
from microcrew.events import ModelStarted
from microcrew.testing import ScriptedLLM, call
from tests.documents import picture


class Score(BaseModel):
    points: int


def named(count):
    return [{"name": f"n{number}"} for number in range(count)]


def echo(request):
    return ModelError(f"{request.prompt!r} is refused") if "bad" in request.prompt else request.prompt


def greeter(task="Hi {name}", reply=echo, output=None, **settings):
    with Crew(llm=ScriptedLLM(reply), **{"verbose": False} | settings) as crew:
        Agent("Greeter", "", task, output=output)
    return crew


def mailer(sent, reply=None, **settings):
    async def mail(name: Input[str]) -> str:
        """Send the letter."""
        sent.append(name)
        return f"Sent to {name}."

    def after_tool(request):
        if reply:
            reply()
        return request.messages[-1].content if request.messages[-1].role == "tool" else call("mail")

    with Crew(llm=ScriptedLLM(after_tool), verbose=False, **settings) as crew:
        Agent("Clerk", "", "Write to {name}: {note}", tools=mail)
    return crew


def column(table, name="output"):
    return [row[name] for row in table.rows]


def test_a_trial_estimates_the_rest_and_the_rest_pays_for_itself_alone():
    crew = greeter()
    trial = crew.each(named(10), key="name", limit=2)
    assert (type(trial), trial.status, column(trial, "error")) == (Table, "done", [None] * 2 + ["not run"] * 8)
    table = crew.each(named(10), key="name", resume=trial)
    assert (table.usage, table.saved, table.estimate.requests) == (trial.estimate, trial.usage, 0)
    assert table.rows[9] == {"name": "n9", "output": "Hi n9", "error": None}


def test_the_estimate_has_a_price(model_server):
    agent = Agent("A", "", "Hi {name}", llm=LLM("m", base_url=model_server.llm().base_url, price=(1, 2)))
    trial = agent.each(named(8), limit=2, verbose=False)
    assert trial.estimate.cost == pytest.approx(3 * trial.usage.cost) != 0


def test_with_a_key_a_corrected_cell_repeats_no_effect():
    sent, rows = [], [{"name": "a", "note": "Hullo"}, {"name": "b", "note": "Hi"}]
    crew = mailer(sent)
    first = crew.each(rows, key="name")
    rows[0]["note"] = "Hello"
    again = crew.each(rows[::-1], key="name", resume=first)
    assert (sent, again.usage.requests, first.rows[0]["note"]) == (["a", "b"], 2, "Hullo")


def test_a_pandas_frame_comes_back_with_its_index_and_types():
    cells = {"name": ["a", "bad", None], "seen": pd.to_datetime(["2024-02-01", None, None]), 7: [1, 2, 3]}
    frame = pd.DataFrame(cells, index=["x", "x", "y"])
    crew = greeter(
        reply=lambda request: echo(request) if "bad" in request.prompt else {"points": 2**60 + 1}, output=Score
    )
    table = crew.each(frame)
    frame["later"] = 0
    out = table.to_frame()
    pd.testing.assert_frame_equal(out.iloc[:, :3], frame.iloc[:, :3])
    assert (list(out)[3:], out["points"].tolist()) == (["points", "error"], [2**60 + 1, pd.NA, 2**60 + 1])
    assert out["error"].notna().tolist() == [False, True, False]


def test_a_polars_frame_comes_back_as_one_and_a_list_as_pandas():
    expected = {"name": ["a"], "output": ["Hi a"], "error": [None]}
    assert greeter().each(pl.DataFrame({"name": ["a"]})).to_frame().to_dict(as_series=False) == expected
    assert greeter().each([{"name": "a"}]).to_frame().to_dict("list") == expected


def test_failed_rows_are_grouped_by_cause_and_every_other_row_is_run(capsys):
    rows = [{"name": "bad1"}, {"other": "<b>"}, {"name": "bad2"}, *named(20), {"name": "bad3"}]
    table = greeter(max_concurrency=1, verbose=True).each(rows, tolerate=1)
    assert (table.status, [failure.index for failure in table.failures]) == ("failed", [0, 1, 2, 23])
    assert capsys.readouterr().out.splitlines()[-3:-1] == [
        "Table failed: 24 rows · 20 done · 4 failed",
        "Rows 1, 3, 24: Greeter failed: 'Hi bad1' is refused",
    ]
    page = table._repr_html_()
    assert ("Rows 1, 3, 24" in page, "bad3" in page, "<b>" in page) == (True, True, False)


def test_it_stops_once_when_the_first_rows_all_fail_alike():
    crew, rows = greeter(max_concurrency=2), [{"name": f"bad{number}"} for number in range(15)] + named(15)
    stopped = crew.each(rows, tolerate=1.0)
    assert (stopped.status, len(stopped.rows), "all failed alike" in stopped.result.error) == ("failed", 30, True)
    assert len(stopped.failures) == len(crew.llm.requests) < 14
    table = crew.each(rows, tolerate=1.0, resume=stopped)
    assert (table.status, len(table.failures)) == ("done", 15)


@settings(max_examples=20, deadline=None)
@given(
    stops=st.lists(st.tuples(st.sampled_from(["budget", "limit", "cancel"]), st.integers(1, 11)), max_size=3),
    names=st.lists(st.sampled_from("abcd"), min_size=1, max_size=6),
    at_once=st.integers(1, 4),
    is_stored=st.booleans(),
)
def test_a_table_that_is_stopped_anywhere_ends_as_one_that_never_was(stops, names, at_once, is_stored):
    rows, sent, countdown = [{"name": name, "note": ""} for name in names], [], []

    def on_request():
        if countdown and (task := countdown.pop()):
            task.cancel()

    crew = mailer(sent, on_request, max_concurrency=at_once, store=Store(None) if is_stored else None)

    async def stop_and_go_on():
        earlier = None
        for how, when in stops:
            options = {"budget": {"budget": Budget(requests=when)}, "limit": {"limit": when}}.get(how, {})
            task = asyncio.create_task(crew.aeach(rows, resume=earlier, **options))
            countdown[:] = [task] + [None] * (when - 1) if how == "cancel" else []
            await asyncio.wait([task])
            assert task.cancelled() or len(task.result().rows) == len(rows)
            earlier = None if is_stored else crew.last_result if task.cancelled() else task.result()
        countdown.clear()
        return await crew.aeach(rows, resume=earlier)

    assert asyncio.run(stop_and_go_on()).rows == mailer([]).each(rows).rows
    assert sorted(sent) == sorted(names)


def test_ctrl_c_gives_the_table_so_far():
    async def reply(request):
        if "n2" in request.prompt:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        return "Hi"

    table = greeter(reply=reply, max_concurrency=1).each(named(4))
    assert (table.status, column(table)) == ("cancelled", ["Hi", "Hi", None, None])


def test_a_shared_secret_is_not_stored_and_a_fresh_one_repeats_nothing(tmp_path):
    seen = []
    with Crew(store=tmp_path / "runs.db", verbose=False) as crew:
        step(lambda *, name, token: seen.append(token.get_secret_value()), name="use")
    for token in ("first-token", "second-token"):
        assert crew.each(named(2), {"token": SecretStr(token)}).status == "done"
    assert seen == ["first-token"] * 2
    assert not any(b"-token" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


def test_a_shared_attachment_is_read_back_from_the_store_once():
    crew = greeter("{name} {photo}", store=Store(None))
    table = crew.each(named(3), {"photo": Attachment(picture())})
    starts = [event for event in crew.store.events(table.result.run_id) if isinstance(event, ModelStarted)]
    assert (len(starts), len({id(start.messages[0].attachments[0]) for start in starts})) == (3, 1)


def test_any_columns_name_is_filled_in():
    table = greeter("{item.Amount (EUR)} at {item.VAT %}{item.2024}").each(
        [{"Amount (EUR)": 5, "VAT %": 7, 2024: pd.NA}]
    )
    assert column(table) == ["5 at 7"]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (named(2) * 2, {"key": "name", "limit": 1}, "Rows 1 and 3 have the same key"),
        (named(1), {"inputs": {"name": "x"}}, "both a column and an input"),
        ([{"name": "a"}, {"name": "b", "VAT %": 7}], {}, "Write {item.VAT %}"),
        (["a"], {}, "Row 1 is a str"),
        ({"name": ["a"]}, {}, "The rows are a dict"),
        ([], {}, "no rows"),
        (named(1), {"tolerate": "5%"}, "Give a count"),
        (named(1), {"session": "one"}, "no conversation"),
    ],
)
def test_a_mistake_is_refused_before_any_call(rows, options, cause):
    crew = greeter("Hi {name} {VAT %}")
    with pytest.raises((GraphError, ConfigError), match=cause):
        crew.each(rows, **options)
    assert not crew.llm.requests


# Saving.


@pytest.mark.parametrize(
    ("encoding", "said", "written"),
    [("cp1252", "Grüße", "cp1252"), ("cp1252", "你好", "utf-8-sig"), ("utf-8-sig", "Hi", ""), ("utf-16", "你好", "")],
)
def test_a_csv_file_goes_out_as_it_came_in(tmp_path, encoding, said, written):
    (tmp_path / "in.csv").write_bytes("name;phone;zip\r\n@Müller;+49 30 1234-5;01234\r\n".encode(encoding))
    crew = greeter(reply=[{"said": f"={said}", "share": 0.5}], output=dict[str, str | float])
    saved = crew.each(tmp_path / "in.csv").save(tmp_path / "out.csv")
    expected = f"name;phone;zip;said;share;error\r\n@Müller;+49 30 1234-5;01234;'={said};0,5;\r\n"
    assert saved.read_bytes() == expected.encode(written or encoding)


def test_a_workbook_keeps_dates_long_numbers_and_zeros_and_has_no_formula(tmp_path):
    row = {"name": "007", "day": datetime.date(2024, 2, 1), "at": datetime.datetime(2024, 2, 1, 9, 30), "paid": True}
    row |= {"seats": 12, "card": 12345678901234567, "note": None}
    path = greeter(reply=["=1+1"]).each([row]).save(tmp_path / "out.xlsx")
    assert read_file(path)[0] == [row | {"card": "12345678901234567", "output": "=1+1", "error": None}]
    assert openpyxl.load_workbook(path).active["H2"].data_type == "s"


def test_a_cell_that_excel_would_cut_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no room for 'output' of row 1"):
        greeter(reply=["x" * 40_000]).each(named(1)).save(tmp_path / "out.xlsx")


# A large table's finished rows are not replayed, and yet every edit is noticed.


def routed(task="Hi {name} {sender}", output=str, wanted="n1", ending="!", reply=echo):
    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew:
        first = Agent("Greeter", "", task, output=output)
        first >> When(lambda text: wanted in text) >> step(lambda text: text + ending, name="shout")
    return crew


@pytest.mark.parametrize("is_stored", [False, True])
def test_finished_rows_are_taken_as_they_are_unless_something_that_decides_them_has_changed(monkeypatch, is_stored):
    monkeypatch.setattr("microcrew._tables.finished.MIN_ROWS", 1)
    rows, store = named(40), Store(None) if is_stored else None

    def run(crew, rows=rows, sender="Li", **options):
        crew.store = store
        table = crew.each(rows, {"sender": sender}, resume=None if store else first, **options)
        return table, len(table.result["rows"].output or ())

    first = None
    first, _ = run(routed())
    again, replayed = run(routed())
    assert (again.rows, again.saved, again.usage.requests, replayed) == (first.rows, first.usage, 0, 0)
    edited, replayed = run(routed(), [*rows[:39], {"name": "new"}])
    assert (column(edited), edited.usage.requests) == ([*column(first)[:39], "Hi new Li"], 1)
    assert 0 < replayed < 40

    assert run(routed(), sender="Bo")[0].rows[0]["output"] == "Hi n0 Bo"
    run(routed())
    for change in (
        {"task": "Ho {name}"},
        {"wanted": "n2"},
        {"ending": "?"},
        {"output": Literal["x"], "reply": ["x"] * 40},
    ):
        assert run(routed(**change))[0].rows == routed(**change).each(rows, {"sender": "Li"}).rows != first.rows
        run(routed())
    assert run(routed(), rerun=["Greeter"])[0].usage.requests == 40
