from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Generic, NamedTuple, TypeVar

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, SecretStr

from microcrew import ConfigError, ModelTimeout, NodeError
from microcrew.errors import describe
from microcrew.temporal.payloads import Values

T = TypeVar("T")


class Box(BaseModel, Generic[T]):
    content: T = Field(alias="Content")


class Level(IntEnum):
    LOW = 1


class Point(NamedTuple):
    x: int


@dataclass
class Holder:
    anything: object


class Opaque:
    def __init__(self, text):
        self.text = text


def carried(value, annotations=()):
    return Values(annotations).loads(Values(annotations).dumps(value))


keys = st.none() | st.integers() | st.text() | st.dates() | st.uuids() | st.sampled_from(["dict", "json", "error"])
leaves = keys | st.floats() | st.sampled_from([Level.LOW, Point(1), Box[int](Content=1), Path("a/b"), b"text"])
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner) | st.builds(Holder, inner),
)


@given(values)
def test_a_value_arrives_as_it_left(value):
    assert repr(carried(value)) == repr(value)


@pytest.mark.parametrize(
    "error",
    [ModelTimeout("slow"), KeyError("k"), FileNotFoundError(2, "gone"), UnicodeDecodeError("utf-8", b"x", 0, 1, "bad")],
)
def test_an_error_reads_and_is_caught_as_the_original(error):
    assert describe(carried(error)) == describe(error)
    assert isinstance(carried(error), type(error))


def test_a_steps_annotation_says_how_an_object_travels():
    annotation = Annotated[Opaque, PlainValidator(Opaque), PlainSerializer(lambda value: value.text)]
    assert carried([Opaque("kept")], [annotation])[0].text == "kept"


@pytest.mark.parametrize("value", [Opaque("lost"), SecretStr("key"), iter([1]), len])
def test_what_would_not_arrive_whole_is_refused(value):
    with pytest.raises(NodeError, match="can't travel .*deps="):
        carried(value)


def test_a_class_that_the_other_side_lacks_is_named_and_not_imported():
    with pytest.raises(ConfigError, match="The class this.Poem is unknown here"):
        Values([]).loads('["json", "this", "Poem", "{}"]')
