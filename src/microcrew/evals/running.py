"""`evaluate`: running the cases as one map, and scoring what they gave."""

from __future__ import annotations

import asyncio
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from microcrew import _sync, views
from microcrew._core.scheduler import numbered
from microcrew._messages import Budget, Question
from microcrew._stores.migrations import content_in_format_2
from microcrew._tables.each import RowRun, prepare_rows, split_rows
from microcrew._tables.reading import read_file
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import ConfigError, NodeError, RunError, StoreError, describe
from microcrew.evals.cases import Case, Sample, ScoresByCase
from microcrew.evals.evaluation import Evaluation
from microcrew.evals.scores import EXPECTED, Rubric, Score, as_number, by_name, equals_expected
from microcrew.result import Result
from microcrew.views.console import Terminal

if TYPE_CHECKING:
    from microcrew._stores import Store

Cases = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Scores = Score | Mapping[str, Score] | None
SCORES_KEY = "scores-1"  # among the stored run's calls; the number is the format's


def evaluate(
    crew: Crew | Agent[Any],
    cases: Cases,
    score: Scores = None,
    *,
    repeats: int = 1,
    resume: Evaluation | Result | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    budget: Budget | None = None,
    verbose: bool = True,
) -> Evaluation:
    """Run the crew on each case, and score what it gives. A case that fails or pauses scores 0.

    Args:
        cases: Dicts, or a CSV or JSON Lines file. A case's keys are the run's inputs, but for `expected`.
        score: `score(result, case)` gives a bool or a number from 0 to 1; or a dict of such functions by name.
            By default the output must equal `expected`.
        repeats: How many samples to take of each case.
        resume: An earlier evaluation. Only the calls that differ from its own are paid for.
        store: Does the same across processes. By default the crew's.
        budget: For all cases together. By default the crew's.
    """
    job = Job(crew, cases, score, repeats, resume, store, budget, verbose)
    return job.shown(job.evaluate())


async def aevaluate(
    crew: Crew | Agent[Any],
    cases: Cases,
    score: Scores = None,
    *,
    repeats: int = 1,
    resume: Evaluation | Result | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    budget: Budget | None = None,
    verbose: bool = True,
) -> Evaluation:
    """`evaluate`, on the caller's event loop."""
    job = Job(crew, cases, score, repeats, resume, store, budget, verbose)
    return job.shown(await job.aevaluate())


class Job:
    """One evaluation under way. A row of its map is one sample of one case."""

    def __init__(
        self,
        crew: Crew | Agent[Any],
        cases: Cases,
        score: Scores,
        repeats: int,
        resume: Evaluation | Result | None,
        store: Store | str | os.PathLike[str] | None,
        budget: Budget | None,
        verbose: bool,
    ) -> None:
        if not (isinstance(repeats, int) and repeats >= 1):
            raise ConfigError(f"repeats={repeats!r} would run nothing. Give a whole number from 1 up.")
        if not isinstance(resume, Evaluation | Result | None):
            raise ConfigError("resume= takes an earlier Evaluation. To go on with a stored one, give the same store=.")
        self.repeats, self.scores = repeats, by_name(score)
        self.cases = _read_cases(cases, needs_expected=equals_expected in self.scores.values())
        self.earlier = resume.scores_by_case() if isinstance(resume, Evaluation) else {}

        sampled = [case for case in self.cases for _ in range(repeats)]
        self.judges = {name: one.judge(name, sampled) for name, one in self.scores.items() if isinstance(one, Rubric)}
        rows = [_inputs_of(case) for case in sampled]
        self.run = run = prepare_rows(crew, rows, "cases", tolerate=1.0, then=list(self.judges.values()))
        run.resume = resume.result if isinstance(resume, Evaluation) else resume
        run.store, run.budget, run.verbose = store or run.store, budget or run.budget, verbose
        run.run_id = f"eval-{run.crew_name}" if run.store else ""
        self._person, run.on_question = run.on_question, self._answer

    def evaluate(self) -> Evaluation:
        with self._resumable():
            with suppress(RunError):
                self.run.run()
            return _sync.wait(self._scored)

    async def aevaluate(self) -> Evaluation:
        with self._resumable():
            with suppress(RunError):
                await self.run.arun()
            return await self._scored()

    def _answer(self, question: Question) -> Any:
        if question.approval:
            return False
        return self._person(question) if self._person else None

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        """After an interrupt there is no `Evaluation` to resume from, so the error carries the calls."""
        try:
            yield
        except BaseException as error:
            if self.run.result:
                vars(error)["result"] = self.run.result
                how = "the same store" if self.run.store else "resume=sys.last_value.result"
                error.add_note(f"What is done is kept. To go on, evaluate again with {how}.")
                views.shorten_traceback(error, None)
            raise

    async def _scored(self) -> Evaluation:
        whole = self.run.result
        assert whole
        rows = iter(split_rows(whole))
        inputs = [_inputs_of(case) for case in self.cases]
        scored = []
        for case, own, key in zip(self.cases, inputs, numbered(map(content_in_format_2, inputs)), strict=True):
            samples = [await self._sample(next(rows), case) for _ in range(self.repeats)]
            scored.append(Case(own, case.get(EXPECTED), samples, key))
        evaluation = Evaluation(self.run.crew_name, scored, whole, self.earlier)
        if self.run.store:
            stored = await asyncio.to_thread(_swap_scores, self.run.store, evaluation)
            evaluation.earlier = self.earlier or stored
        return evaluation

    async def _sample(self, row: RowRun, case: dict[str, Any]) -> Sample:
        result, scores = row.result(), dict.fromkeys(self.scores, 0.0)
        if result.status == "paused":
            return Sample(result, row.trace, scores, f"It paused to ask: {result.questions[0].text}")
        if result.status != "done":
            return Sample(result, row.trace, scores, result.error)
        errors, reasons = [], []
        for name, score in self.scores.items():
            try:
                if name in self.judges:
                    verdict = _verdict(row, self.judges[name].name)
                    scores[name] = float(verdict.met)
                    reasons.append(verdict.reason)
                else:
                    scores[name] = as_number(await _sync.call(score, result, dict(case)))
            except Exception as error:
                errors.append(f"The score {name!r} failed: {describe(error)}")
        return Sample(result, row.trace, scores, "\n".join(errors), "\n".join(reasons))

    def shown(self, evaluation: Evaluation) -> Evaluation:
        if self.run.verbose and not views.in_notebook():  # which shows it as a cell's value
            Terminal(None).write(f"\n{evaluation}\n")
        return evaluation


def _swap_scores(place: Store | str | os.PathLike[str], evaluation: Evaluation) -> ScoresByCase:
    """The scores that the store held for these cases. Those of a finished evaluation take their place."""
    from microcrew._stores import Store

    earlier = {}
    with suppress(StoreError), ExitStack() as stack:  # a store that fails now must not lose the evaluation
        store = place if isinstance(place, Store) else stack.enter_context(Store(place))
        run = stack.enter_context(closing(store.claim(evaluation.result.run_id)))
        earlier = json.loads(run.outcomes.get(SCORES_KEY, "{}"))
        if not evaluation.error:
            run.write({SCORES_KEY: json.dumps({**earlier, **evaluation.scores_by_case()})}, [])
    return earlier


def _verdict(row: RowRun, judge: str) -> Any:
    end = row.end_of(judge)
    if end.status != "done":
        raise NodeError(end.error)
    return end.output


def _inputs_of(case: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in case.items() if name != EXPECTED}


def _read_cases(given: Cases, needs_expected: bool) -> list[dict[str, Any]]:
    if isinstance(given, str | os.PathLike):
        rows, notes = read_file(given)
        given = [{EXPECTED if name.lower() == EXPECTED else name: cell for name, cell in row.items()} for row in rows]
        for note in notes:
            logging.getLogger("microcrew").warning(note)
    cases = list(given) if isinstance(given, Iterable) else []
    if not cases:
        raise ConfigError("There are no cases. Give a list of dicts, or the path of a CSV or JSON Lines file.")
    for number, case in enumerate(cases, 1):
        if not isinstance(case, Mapping):
            raise ConfigError(f'Case {number} is a {type(case).__name__}. Give a dict, such as {{"message": "Hi"}}.')
        if needs_expected and EXPECTED not in case:
            has = ", ".join(map(str, case))
            raise ConfigError(f"Case {number} has no {EXPECTED!r}, only: {has}. Add it, or give a score function.")
    return [dict(case) for case in cases]
