"""Approval holds however a tool is given, and a model sees all that a tool gives."""

import asyncio
import functools
import json
import threading
import time
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from microcrew import Agent, Crew, ToolError, tool
from microcrew.testing import ScriptedLLM, call


def use(tools, *calls, **settings):
    llm = ScriptedLLM([calls, "ok"])
    with Crew(llm=llm, verbose=False, **settings) as crew:
        Agent("A", "", "Go.", tools=tools)
    return [record.result for record in crew.run()["A"].tool_calls], llm.requests[0].tools


def pay(euros: int = 1, to: str = "ada"):
    raise AssertionError("it ran without approval")


class Bank:
    @tool
    def pay(self):
        raise AssertionError("it ran without approval")


def method_that_was_told_to_ask():
    bank = Bank()
    bank.pay.approve = True
    assert not Bank().pay.approve
    return bank.pay


@pytest.mark.parametrize(
    "tools",
    [
        lambda: [pay, tool(pay, approve=True)],
        lambda: [tool(pay, approve=True), pay],
        lambda: [plain := tool(pay), tool(plain, approve=True)],
        lambda: tool(tool(pay, approve=True), timeout=5),
        lambda: functools.partial(tool(pay, approve=True), to="bob"),
        lambda: tool(Agent("pay", "", "Pay.").as_tool(), approve=True),
        method_that_was_told_to_ask,
    ],
)
def test_wherever_approval_was_asked_for_it_is_asked(tools):
    asked = []
    given = tools()
    arguments = {"message": "now"} if hasattr(given, "node") else {}
    (result,), _ = use(given, call("pay", **arguments), on_question=lambda question: asked.append(question) or False)
    assert (len(asked), "refused" in result) == (1, True)


def test_the_calls_of_one_reply_are_bounded_by_the_runs_concurrency():
    at_work, most, lock = 0, 0, threading.Lock()

    def look(n: int):
        nonlocal at_work, most
        with lock:
            at_work += 1
            most = max(most, at_work)
        time.sleep(0.002)
        with lock:
            at_work -= 1

    results, _ = use(look, *(call("look", n=n) for n in range(200)), max_concurrency=2)
    assert (len(results), most <= 4) == (200, True)


def yields():
    yield "Oslo"
    yield "Lima"


async def yields_async():
    for city in yields():
        await asyncio.sleep(0)
        yield city


async def returns_an_iterator():
    return map(str, yields())


@pytest.mark.parametrize("fn", [yields, yields_async, returns_an_iterator, lambda: iter(["Oslo", "Lima"])])
def test_the_model_gets_all_that_a_tool_yields(fn):
    assert use(tool(fn, name="cities"), call("cities"))[0] == ['["Oslo", "Lima"]']


def test_a_tool_that_yields_for_ever_is_stopped():
    assert "more than 100,000 items" in use(tool(lambda: iter(int, 1), name="zeros"), call("zeros"))[0][0]


def test_a_table_or_an_array_is_shown_whole():
    import numpy
    import pandas

    def giving(value):
        return lambda: value

    frame = pandas.DataFrame({"order": range(100), "price": range(500, 600)})
    for value in (frame, frame["price"], {"found": frame}, numpy.arange(500, 3000)):
        (text,), _ = use(tool(giving(value), name="look"), call("look"))
        assert all(str(price) in text for price in range(500, 600))


def test_a_text_in_annotated_describes_the_parameter():
    def weather(city: Annotated[str, "In English"], day: Annotated[int, "From today"] | None = None): ...

    described = tool(weather).parameters["properties"]
    assert [rule["description"] for rule in described.values()] == ["In English", "From today"]


def test_a_strict_model_takes_what_its_schema_asks_for():
    class Visit(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date
        hours: tuple[int, int]

    def book(visit: Visit):
        return visit.day.year + visit.hours[1]

    assert use(book, call("book", visit={"day": "2031-04-09", "hours": [1, 2]}))[0] == ["2033"]
    assert "visit.hours" in use(book, call("book", visit={"day": "2031-04-09", "hours": ["1", 2]}))[0][0]


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


def test_a_discriminated_unions_schema_has_no_dangling_reference():
    def adopt(pet: Annotated[Cat | Dog, Field(discriminator="kind")]): ...

    assert "$defs" not in json.dumps(tool(adopt).parameters)


@pytest.mark.parametrize(
    "names", [("销售 Agent", "客服 Agent"), ("Отдел продаж север", "Отдел продаж юг"), ("a b", "a_b")]
)
def test_agents_with_different_names_are_different_tools(names):
    helpers = [Agent(name, "", "Help.", llm=ScriptedLLM([name])) for name in names]
    _, offered = use(helpers, call("nothing"))
    assert use(helpers, *(call(spec.name, message="hi") for spec in offered))[0] == list(names)


def test_an_async_validator_of_an_argument_is_refused():
    async def exists(name): ...

    def greet(name: Annotated[str, AfterValidator(exists)]): ...

    with pytest.raises(ToolError, match="exists is async"):
        tool(greet)
