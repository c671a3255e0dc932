"""How a run's inputs and a map's items reach texts and tools."""

import math
from collections import namedtuple
from dataclasses import dataclass

import pandas as pd
import pytest
from pydantic import BaseModel

from microcrew import Agent, Attachment, Budget, ConfigError, Crew, GraphError, Input, Map, RunError, events, step
from microcrew.testing import ScriptedLLM, call
from tests.documents import picture


class Address(BaseModel):
    city: str


@dataclass
class Customer:
    address: Address
    _secret: str = "hidden"

    def delete(self):
        raise AssertionError("a placeholder called a method")


def prompt_of(task, inputs):
    llm = ScriptedLLM(["ok"])
    Agent("A", "", task, llm=llm).run(inputs, verbose=False)
    return llm.requests[0].prompt


@pytest.mark.parametrize(
    ("task", "value", "sent"),
    [
        ("{c.address.city}", Customer(Address(city="Oslo")), "Oslo"),
        ("{c.address}", Customer(Address(city="Oslo")), '{"city": "Oslo"}'),
        ("{c.First name} {c.items}", {"First name": "Ada", "items": 3}, "Ada 3"),
        ("{c.x}", namedtuple("Point", "x")(4), "4"),
        ("{c.a}", {"a": "{c.b}", "b": "no"}, "{c.b}"),
        ("{{c.a}} {os.path} {{os.path}}", {"a": 1}, "{c.a} {os.path} {{os.path}}"),
        ("{c}", "café".encode(), "café"),
    ],
)
def test_a_placeholder_follows_keys_and_fields(task, value, sent):
    assert prompt_of(task, {"c": value}) == sent


@pytest.mark.parametrize("name", ["adress", "_secret", "delete", "__class__"])
def test_a_field_that_is_missing_private_or_a_method_is_an_error_that_lists_the_others(name):
    with pytest.raises(GraphError, match=rf"has no key or field '{name}'. It has: address\.$"):
        prompt_of(f"{{c.{name}}}", {"c": Customer(Address(city="Oslo"))})


def test_an_item_that_lacks_a_field_fails_alone():
    with Crew(llm=ScriptedLLM(lambda request: request.prompt), verbose=False) as crew:
        with Map(over="rows", tolerate=1) as each:
            Agent("A", "", "{item.name}")
    result = crew.run({"rows": [{"name": "Ada"}, {"nme": "Bob"}]})
    assert result.output == ["Ada", None]
    assert "It has: nme" in result[each].failures[0].error


@pytest.mark.parametrize("value", [b"\x89\xff\x00", [bytearray(b"\xff")], {"file": b"\xfe"}])
def test_bytes_that_are_no_text_are_never_sent_as_they_print(value):
    with pytest.raises(GraphError, match="Attachment"):
        prompt_of("{c}", {"c": value})
    with Crew(llm=ScriptedLLM([]), verbose=False) as crew:
        step(lambda: value) >> Agent("A", "", "Look.")
    with pytest.raises(RunError, match="Attachment"):
        crew.run()


def test_a_placeholder_that_goes_out_unfilled_gets_a_notice():
    seen = []
    with Crew(llm=ScriptedLLM(["ok"]), on_event=seen.append, verbose=False) as crew:
        Agent("Poet", "", "Write about {topic}.")
    crew.run(resume=crew.last_result)
    assert ["{topic}" in event.text for event in seen if isinstance(event, events.Notice)] == [True]


def test_an_input_parameter_must_be_given_unless_it_has_a_default():
    def orders(user: Input[str], shop: Input[str] | None = None):
        return f"{user} at {shop}"

    llm = ScriptedLLM([call("orders", shop="theirs"), lambda request: request.messages[-1].content])
    agent = Agent("Clerk", "", "Look.", tools=orders, llm=llm)
    with pytest.raises(GraphError, match="needs the input 'user'"):
        agent.run(verbose=False)
    assert agent.run({"user": "ada"}, verbose=False) == "ada at None"


@pytest.mark.parametrize("tolerate", [-1, 1.5, "3", True, None])
def test_a_tolerance_that_is_no_count_or_share_is_refused(tolerate):
    with Crew(verbose=False) as crew, Map(over="rows", tolerate=tolerate):
        step(lambda row: row)
    with pytest.raises(GraphError, match="tolerate"):
        crew.run({"rows": []})


def test_a_large_shared_input_is_not_read_again_for_each_of_a_maps_items():
    class Counted(list):
        reads = 0

        def __iter__(self):
            Counted.reads += 1
            return super().__iter__()

    with Crew(verbose=False) as crew, Map(over="rows"):
        step(lambda row, *, table: table[row])
    assert crew.run({"rows": list(range(50)), "table": Counted(range(5000))}).output == list(range(50))
    assert Counted.reads <= 5  # for its key, and for two copies


def test_a_stored_run_needs_its_attachments_file_no_more(tmp_path):
    (file := tmp_path / "logo.png").write_bytes(picture())
    llm = ScriptedLLM({"First": "one", "Second": [RuntimeError("down"), "two"]})
    with Crew(llm=llm, store=tmp_path / "runs.db", verbose=False) as crew:
        step(lambda *, logo: [logo]) >> Agent("First", "", "Look.") >> Agent("Second", "", "See {logo}.")
    logo = Attachment(file)
    with pytest.raises(RunError):
        crew.run({"logo": logo}, run_id="r")
    file.unlink()

    assert crew.run(run_id="r").usage.requests == 1
    assert [request.messages[-1].attachments for request in llm.requests] == [(logo,)] * 3


def test_an_agent_is_shown_only_the_dependencies_that_it_sees():
    llm = ScriptedLLM({"A": "from a", "B": "from b", "C": "ok"})
    with Crew(llm=llm, verbose=False) as crew:
        [Agent("A", "", "Go."), Agent("B", "", "Go.")] >> Agent("C", "", "Go.", sees=["B"])
    crew.run()
    assert ["from a" in llm.requests[-1].prompt, "from b" in llm.requests[-1].prompt] == [False, True]


def test_a_budget_in_dollars_needs_a_known_price(default_model):
    with Crew(llm="groq:unheard-of", budget=Budget(dollars=1)) as crew:
        Agent("A", "", "Go.")
    with pytest.raises(ConfigError, match="price"):
        crew.run()
    assert default_model.requests == []


def mailer(sent, task="Mail {item.name} in {item.city}.", **settings):
    def mail(to: str):
        sent.append(to)

    def reply(request):
        return "Done." if request.messages[-1].role == "tool" else call("mail", to=request.prompt.split()[1])

    with Crew(llm=ScriptedLLM(reply), verbose=False) as crew, Map(over="rows", **settings):
        Agent("Mailer", "", task, tools=mail)
    return crew


def test_a_row_with_a_key_stays_the_same_when_another_cell_is_corrected():
    sent, rows = [], [{"name": "Ada", "city": "Olso"}, {"name": "Bob", "city": "Rome"}]
    first = mailer(sent, key="name").run({"rows": rows})
    again = mailer(sent, key="name").run({"rows": [rows[1], rows[0] | {"city": "Oslo"}]}, resume=first)
    assert (sorted(sent), again.usage.requests) == (["Ada", "Bob"], 2)

    with pytest.raises(RunError, match=r"first run with key=\['name'\]"):
        mailer(sent).run(resume=first)
    with pytest.raises(GraphError, match="Rows 1 and 3 have the same key"):
        mailer(sent, key="name").run({"rows": [*rows, rows[0]]})


def test_a_map_takes_a_frame_whose_missing_cells_are_empty_and_whose_columns_have_any_name():
    columns = {"name": ["Ada"], "Amount (EUR)": [3], "No. %": [math.nan], "_due": pd.to_datetime([None])}
    for rows in (pd.DataFrame(columns), pd.DataFrame(columns).to_dict("records")):
        crew = mailer([], "Bill {item.name} {item.Amount (EUR)} [{item.No. %}] [{item._due}]")
        crew.run({"rows": rows})
        assert crew.llm.requests[0].prompt == "Bill Ada 3 [] []"
    with pytest.raises(RunError, match="no key or field 'VAT %'"):
        mailer([], "Bill {item.VAT %}").run({"rows": pd.DataFrame(columns)})
