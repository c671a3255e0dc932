from __future__ import annotations

import asyncio
import functools
import socket
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from microcrew import Agent, Tool, ToolError, tool


@tool
def search(query: str, limit: int = 5, exact: bool = False, tags: list[str] | None = None) -> dict:
    """Search the notes.

    Args:
        query: What to look for.
    """
    return {"query": query, "limit": limit, "exact": exact, "tags": tags}


def test_a_tool_is_still_callable_and_describes_itself():
    assert search("a")["limit"] == 5
    assert (search.name, search.description) == ("search", "Search the notes.")
    assert search.parameters["required"] == ["query"]
    assert search.parameters["properties"]["query"] == {"type": "string", "description": "What to look for."}
    assert search.parameters["properties"]["limit"] == {"type": "integer", "default": 5}


def test_local_models_literals_and_awkward_names_give_a_schema_without_references():
    class Place(BaseModel):
        title: str

    @tool
    def go(to: Place, how: Literal["foot", "bus"], json: Annotated[int, Field(ge=1)] = 1, _id: str = Field("x")):
        return to, json, _id

    assert go.description == ""
    assert go.parameters["properties"]["to"] == {
        "type": "object",
        "properties": {"title": {"type": "string"}},
        "required": ["title"],
    }
    assert go.parameters["properties"]["how"]["enum"] == ["foot", "bus"]
    assert go.run(to={"title": "Rome"}, how="bus", json="2") == (Place(title="Rome"), 2, "x")


class Tree(BaseModel):
    children: list[Tree] = []


def test_a_recursive_model_keeps_its_definitions():
    def count(tree: Tree):
        return len(tree.children)

    assert "Tree" in tool(count).parameters["$defs"]
    assert tool(count).run(tree={"children": [{}, {}]}) == 2


def test_methods_bind_to_their_own_instance():
    class Counter:
        def __init__(self, start):
            self.start = start

        @tool
        def plus(self, n: int):
            return self.start + n

        async def minus(self, n: int):
            await asyncio.sleep(0)
            return self.start - n

    one, ten = Counter(1), Counter(10)
    assert list(one.plus.parameters["properties"]) == ["n"]
    assert (one.plus.run(n=1), ten.plus(1), tool(ten.minus).run(n="1")) == (2, 11, 9)


def test_a_partial_hides_what_it_fixes():
    def greet(name: str, secret: str):
        return name + secret

    made = tool(functools.partial(greet, secret="!"))
    assert (made.name, list(made.parameters["properties"]), made.run(name="a")) == ("greet", ["name"], "a!")


def test_an_unsupported_type_fails_at_decoration_by_name():
    def send(link: socket.socket): ...

    def spread(*values: int): ...

    with pytest.raises(ToolError, match="'link' of the tool 'send'.*socket"):
        tool(send)
    with pytest.raises(ToolError, match="'values'"):
        tool(spread)
    with pytest.raises(ToolError, match="name="):
        tool(lambda: 1)


@pytest.mark.parametrize(
    ("sent", "name", "read"),
    [
        ({"exact": "false"}, "exact", False),
        ({"limit": "3"}, "limit", 3),
        ({"limit": 3.0}, "limit", 3),
        ({"limit": None}, "limit", 5),
        ({"tags": '["a"]'}, "tags", ["a"]),
        ({"query": 12}, "query", "12"),
    ],
)
def test_arguments_are_coerced_without_loss(sent, name, read):
    assert search.run(**{"query": "q", **sent})[name] == read


@pytest.mark.parametrize("sent", [{"limit": 2.9}, {"limit": "2.9"}, {"exact": "maybe"}, {"query": None}, {"page": 1}])
def test_other_arguments_are_refused_by_name(sent):
    with pytest.raises(ToolError, match=next(iter(sent))):
        search.run(**{"query": "q", **sent})


@given(st.one_of(st.text(), st.sampled_from(['{"a": 1}', "[1]", "null", '"x"'])))
def test_a_string_stays_the_string_that_it_is(text):
    assert search.run(query=text, tags="[]")["query"] == text


def test_run_raises_the_functions_own_error():
    with pytest.raises(ZeroDivisionError):
        tool(lambda: 1 / 0, name="divide").run()


def test_a_ready_schema_is_kept_and_checked():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "m": {"type": "string"}}, "required": ["n"]}
    made = Tool(name="echo", description="Echo.", parameters=schema, fn=lambda **given: given)
    assert (made.parameters, made.run(n="2")) == (schema, {"n": 2})
    with pytest.raises(ToolError, match="n: Field required"):
        made.run(m="x")


def test_two_tools_of_one_name_are_refused():
    with pytest.raises(ToolError, match="Two tools are named 'search'"):
        Agent("a", "", "", tools=[search, tool(lambda: 1, name="search")], llm="x").run()
