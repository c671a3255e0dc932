"""However a run is stopped and resumed, it does what an undisturbed run does: each thing once, and nothing unapproved.

`MICROCREW_SEEDS=5000 pytest tests/test_disturbed_runs.py` tries more crews. A failure lists its seed's disturbances.
"""

import asyncio
import itertools
import os
import random
import shutil
import sqlite3
import threading
from collections import Counter
from contextlib import closing, suppress

import pytest
from pydantic import SecretStr

from microcrew import Budget, RunError
from tests.random_crews import INPUTS, ROWS, SECRET, Builder, World, rows_as_saved

SEEDS = range(int(os.environ.get("MICROCREW_SEEDS", 30)))


def at(number, act):
    """A function that acts on being called for that time."""
    calls = itertools.count()
    return lambda *_: act() if next(calls) == number else None


def raising(error):
    def act():
        raise error

    return act


# The disturbances. Each makes one attempt at the run; `when` is early or late.


def a_call_fails(crew, world, options, when):
    fail = at(when, raising(OSError("It is down.")))
    world.on_call = lambda may_fail: may_fail and fail()
    crew.run(**options)


def the_requests_run_out(crew, world, options, when):
    crew.budget = Budget(requests=when + 1)
    crew.run(**options)


def the_time_runs_out(crew, world, options, when):
    crew.budget = Budget(seconds=(when + 1) / 500)
    crew.run(**options)


def ctrl_c(crew, world, options, when):
    crew.on_event = at(when * 5, raising(KeyboardInterrupt))
    with suppress(KeyboardInterrupt):
        crew.run(**options)


def the_stream_is_left(crew, world, options, when):
    with closing(crew.stream(**options)) as events:
        list(itertools.islice(events, when * 5 + 1))


def the_task_is_cancelled_in_a_call(crew, world, options, when):
    async def attempt():
        task, loop = asyncio.create_task(crew.arun(**options)), asyncio.get_running_loop()

        def cancel():
            with suppress(RuntimeError):  # the run has ended, and its loop with it
                loop.call_soon_threadsafe(task.cancel)

        world.on_call = at(when, cancel)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(attempt())


def killed_in_an_approved_call(crew, world, options, when):
    """The store and the world are put back as they were at that moment, which is what a kill leaves."""
    if not crew.store:
        return the_task_is_cancelled_in_a_call(crew, world, options, when)
    copy, left, before = crew.store.with_name("killed.db"), {}, len(world.finished)

    def kill():
        left.update(started=Counter(world.started), doubted=Counter(world.doubted))
        with closing(sqlite3.connect(crew.store)) as db, closing(sqlite3.connect(copy)) as other:
            db.backup(other)
        left["finished"] = len(world.finished)

    world.on_approved_call = at(when // 4, kill)
    crew.run(**options)
    if left:
        world.started, world.doubted = left["started"], left["doubted"]
        del world.finished[left["finished"] :]
        world.in_flight += world.finished[before:]  # test_kills.py checks exactly which of these were written
        shutil.move(copy, crew.store)
    return None


def the_person_leaves(crew, world, options, when):
    asked = itertools.count()
    crew.on_question = lambda question: world.answer(question) if next(asked) < when // 2 else None
    crew.run(**options)


def nothing(crew, world, options, when):
    crew.run(**options)


DISTURBANCES = [
    a_call_fails,
    the_requests_run_out,
    the_time_runs_out,
    ctrl_c,
    the_stream_is_left,
    the_task_is_cancelled_in_a_call,
    killed_in_an_approved_call,
    the_person_leaves,
    the_person_leaves,
]


def attempt(seed, world, disturbance, when=0, store=None, inputs=None, **options):
    """On a crew that is built anew, as it is in a new process or when a notebook's cell is run again.

    Each attempt has fresh tokens and a fresh connection.
    """
    crew = Builder(seed, world).crew()
    crew.store, crew.on_question, crew.on_event = store, world.answer, world.in_sight.append
    world.on_call, world.on_approved_call = lambda may_fail: None, lambda: None
    inputs = {**(inputs or {}), "key": SecretStr(SECRET + os.urandom(4).hex())}
    deps = {"token": SECRET + os.urandom(4).hex(), "line": threading.Lock()}
    with suppress(RunError):
        disturbance(crew, world, {"inputs": inputs, "deps": deps, **options}, when)
    print(f"{disturbance.__name__}({when}): {crew.last_result.status} {crew.last_result.error}")
    return crew.last_result


def outputs(result):
    return result.output, {name: (result[name].status, result[name].output) for name in result}


@pytest.mark.parametrize("kept_in", ["memory", "store"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_disturbed_run_does_what_an_undisturbed_one_does(seed, kept_in, tmp_path):
    calm, stormy, dice = World(seed), World(seed), random.Random(f"{seed} {kept_in}")
    first = INPUTS | {"rows": ROWS}
    expected = attempt(seed, calm, nothing, inputs=first)

    result, questions = None, []
    for disturbance in [*dice.choices(DISTURBANCES, k=dice.randint(1, 5)), nothing]:
        options = {"store": tmp_path / "runs.db", "run_id": "run"} if kept_in == "store" else {"resume": result}
        answers = {question.id: stormy.answer(question) for question in questions if dice.random() < 0.7}
        when = dice.randrange(len(calm.finished) // 2 + 2)
        has_rows = result and any(what[0] == "step" and "Ada" in what for what in stormy.finished)
        again = dice.choice([None, INPUTS | {"rows": rows_as_saved(dice) if has_rows else ROWS}])
        result = attempt(seed, stormy, disturbance, when, inputs=again if result else first, answers=answers, **options)
        questions = result.questions

    assert calm.unapproved == stormy.unapproved == []
    for ticket, times in stormy.started.items():
        assert times <= calm.started[ticket] + stormy.doubted[ticket], "it was made again unasked"
    made_again = Counter(stormy.finished) - Counter(calm.finished) - Counter(stormy.in_flight)
    assert made_again == Counter()
    assert SECRET not in repr(stormy.in_sight)
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.iterdir())
    assert Counter(calm.finished) - Counter(stormy.finished) == Counter(), "these were never made"
    assert outputs(result) == outputs(expected)
