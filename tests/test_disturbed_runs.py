"""However a run is stopped and resumed, it does what an undisturbed run does: each thing once, and nothing unapproved.

`MICROCREW_SEEDS=5000 pytest tests/test_disturbed_runs.py` tries more crews. A failure lists its seed's disturbances.
"""

import asyncio
import itertools
import os
import random
from collections import Counter
from contextlib import closing, suppress

import pytest

from microcrew import Budget, RunError
from tests.random_crews import INPUTS, Builder, World

SEEDS = range(int(os.environ.get("MICROCREW_SEEDS", 60)))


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
    the_person_leaves,
    the_person_leaves,
]


def attempt(seed, world, disturbance, when=0, store=None, **options):
    """On a crew that is built anew, as it is in a new process or when a notebook's cell is run again."""
    crew = Builder(seed, world).crew()
    crew.store, crew.on_question = store, world.answer
    world.on_call = lambda may_fail: None
    with suppress(RunError):
        disturbance(crew, world, {"inputs": INPUTS, **options}, when)
    print(f"{disturbance.__name__}({when}): {crew.last_result.status} {crew.last_result.error}")
    return crew.last_result


def outputs(result):
    return result.output, {name: (result[name].status, result[name].output) for name in result}


@pytest.mark.parametrize("kept_in", ["memory", "store"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_disturbed_run_does_what_an_undisturbed_one_does(seed, kept_in, tmp_path):
    calm, stormy, dice = World(seed), World(seed), random.Random(f"{seed} {kept_in}")
    expected = attempt(seed, calm, nothing)

    result, questions = None, []
    for disturbance in [*dice.choices(DISTURBANCES, k=dice.randint(1, 5)), nothing]:
        options = {"store": tmp_path / "runs.db", "run_id": "run"} if kept_in == "store" else {"resume": result}
        answers = {question.id: stormy.answer(question) for question in questions if dice.random() < 0.7}
        when = dice.randrange(len(calm.finished) // 2 + 2)
        result = attempt(seed, stormy, disturbance, when, answers=answers, **options)
        questions = result.questions

    assert calm.unapproved == stormy.unapproved == []
    assert Counter(stormy.finished) - Counter(calm.finished) == Counter(), "these were made again"
    assert Counter(calm.finished) - Counter(stormy.finished) == Counter(), "these were never made"
    assert outputs(result) == outputs(expected)
