"""A program that was written against a release keeps working: its names, arguments, flags and routes are all there."""

import argparse

import pytest
from fastapi import FastAPI

import microcrew
from microcrew import Agent, Crew, GraphError, Result
from tests.released import runs
from tests.released.surface import breaks, from_text, surface

# The methods by which a node, a tool or a store serves the rest of the package. No manual has named them as public.
INTERNAL = {"validate_inputs", "inputs_inside", "execute", "prepare_run", "lesson", "shows_form", "add_turn"}


@pytest.fixture
def promised(release):
    listed = from_text((runs.HERE / release / "surface.txt").read_text(encoding="utf-8"))
    return {name: shape for name, shape in listed.items() if name.rpartition(".")[2] not in INTERNAL}


def test_all_that_a_release_made_public_still_is(promised):
    assert breaks(promised, surface()) == []


# The guard itself: each of these breaks the real package on purpose.


def test_a_name_a_member_and_a_base_that_are_taken_away_are_noticed(promised, monkeypatch):
    monkeypatch.setattr(microcrew, "__all__", [name for name in microcrew.__all__ if name != "Budget"])
    monkeypatch.delattr(Result, "report")
    monkeypatch.setattr(microcrew, "GraphError", type("GraphError", GraphError.__bases__[:1], {}))

    found = set(breaks(promised, surface()))
    assert {"microcrew.Budget is gone", "microcrew.Result.report is gone"} <= found
    assert "microcrew.GraphError is a ValueError is gone" in found


def test_a_changed_default_is_noticed(promised, monkeypatch):
    monkeypatch.setitem(Agent.__init__.__wrapped__.__kwdefaults__, "max_rounds", 11)
    (found,) = breaks(promised, surface())
    assert found.startswith("microcrew.Agent: Parameter default was changed")


def test_a_renamed_argument_is_noticed(promised, monkeypatch):
    monkeypatch.setattr(Crew, "from_yaml", classmethod(lambda cls, file: None))
    assert {found.partition(":")[0] for found in breaks(promised, surface())} == {"microcrew.Crew.from_yaml"}


def test_a_renamed_flag_and_a_newly_required_one_are_noticed(promised, monkeypatch):
    add_argument = argparse.ArgumentParser.add_argument

    def add_changed(parser, *flags, **settings):
        if "--slots" in flags:
            settings["required"] = True
        return add_argument(parser, *["--talk" if flag == "--chat" else flag for flag in flags], **settings)

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_changed)
    assert breaks(promised, surface()) == ["microcrew run --chat is gone", "microcrew worker requires --slots too"]


def test_a_route_and_a_field_that_are_taken_away_are_noticed(promised, monkeypatch):
    describe = FastAPI.openapi

    def describe_less(app):
        api = describe(app)
        del api["paths"]["/invoke"]
        del api["components"]["schemas"]["Usage"]["properties"]["requests"]
        return api

    monkeypatch.setattr(FastAPI, "openapi", describe_less)
    assert {"POST /invoke is gone", "POST /runs gives usage.requests is gone"} <= set(breaks(promised, surface()))


@pytest.mark.parametrize(
    ("signature", "fits"),
    [
        ("(a, b=1, c=2, *, d=3, e=4)", True),
        ("(a=0, b=1, d=3)", True),
        ("(a, b=1, *, d=3, e)", False),
        ("(a, c=2, b=1, *, d=3)", False),
        ("(a, *, b=1, d=3)", False),
        ("(a, b, *, d=3)", False),
        ("(a, b=1)", False),
    ],
)
def test_a_signature_may_grow_but_not_change(signature, fits):
    assert (breaks({"f": "(a, b=1, *, d=3)"}, {"f": signature}) == []) is fits
