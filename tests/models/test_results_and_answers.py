"""What a model is shown of a tool's value, and what is taken as its answer."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from microcrew import tool
from tests.model_server import Say, tool_call


def beside_a_call(words):
    return Say(words, [tool_call("add", a=1, b=2)])


def test_an_answer_beside_the_last_call_stands_if_nothing_follows(at):
    service = at()
    assert service.run(beside_a_call("The total is 390."), *[""] * 4, tools=service.add).output == "The total is 390."
    assert "tools" not in service.requests[-1] and service.added == [(1, 2)]


def test_words_that_announce_a_call_are_no_answer(at):
    service = at()
    assert service.run(beside_a_call("Adding up."), "", "", "", "3", tools=service.add).output == "3"
    assert "unusable" in service.run(beside_a_call("Sure, let me add those."), *[""] * 4, tools=service.add).error


class Tip(BaseModel):
    text: str


@pytest.mark.parametrize("text", ["Run ```ls``` first.", 'Say "hi":\n```sh\nls\n``` and ```json {} ``` too'])
@pytest.mark.parametrize("dress", ["```json\n%s\n```", 'A 5" tip:\n```\n%s\n```\nEnjoy [1].', "Here it is: %s"])
def test_a_fence_inside_an_answers_string_is_text(at, dress, text):
    assert at().run(dress % json.dumps({"text": text}), output=Tip).output == Tip(text=text)


class Order:
    def __init__(self, **fields):
        vars(self).update(fields, _token="hidden")


class Point:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@dataclass
class Page:
    items: list


def rows(query):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchall()


def circle():
    order = Order(id=1)
    order.lines = [Order(order=order)]
    return order


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda: rows("SELECT 7 AS id, 'Ada' AS name"), [{"id": 7, "name": "Ada"}]),
        (lambda: rows("SELECT 1 AS id, 2 AS id")[0], [["id", 1], ["id", 2]]),
        (lambda: Order(id=7, total=9.5), {"id": 7, "total": 9.5}),
        (lambda: {"page": Page([Order(at=Point(3))])}, {"page": {"items": [{"at": {"x": 3}}]}}),
        (circle, {"id": 1, "lines": [{"order": "<the Order that holds this>"}]}),
    ],
)
def test_a_row_or_a_plain_object_is_shown_by_its_names_and_values(at, make, shown):
    service = at()
    service.run(tool_call("find"), tools=tool(make, name="find"))
    assert json.loads(service.told) == shown


def test_an_object_with_nothing_to_show_fails_the_call(at):
    service = at()
    service.run(tool_call("find"), tools=tool(lambda: [Page([Order()])], name="find"))
    assert service.of("tool_finished")[0].failed and "has run" in service.told and "hidden" not in service.told
