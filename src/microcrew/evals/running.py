"""`evaluate`: running the cases as one map, and scoring what they gave."""

from __future__ import annotations

import asyncio
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from microcrew import _sync, views
from microcrew._core.scheduler import numbered
from microcrew._messages import Budget, Question
from microcrew._models.llm import LLMLike
from microcrew._run import Run
from microcrew._stores.migrations import content_in_format_2
from microcrew._tables.each import RowRun, prepare_rows, split_rows
from microcrew._tables.reading import read_file
from microcrew._values import is_missing, rows_of
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import BudgetError, ConfigError, ModelError, RunError, StoreError, describe
from microcrew.evals.cases import Case, Sample, ScoresByCase
from microcrew.evals.evaluation import Evaluation
from microcrew.evals.scores import EXPECTED, Rubric, Score, as_number, by_name, inputs_of
from microcrew.result import Result
from microcrew.views.console import Terminal

if TYPE_CHECKING:
    from microcrew._stores import Store

Cases = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Scores = Score | Mapping[str, Score] | None
# Keys among the stored run's calls. The number is the format's.
SCORES_KEY, HISTORY_KEY = "scores-1", "history-1"


def evaluate(
    crew: Crew | Agent[Any],
    cases: Cases,
    score: Scores = None,
    *,
    repeats: int = 1,
    resume: Evaluation | Result | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    budget: Budget | None = None,
    llm: LLMLike = None,
    engine: str | None = None,
    verbose: bool = True,
) -> Evaluation:
    """Run the crew on each case, and score what it gives. A case that fails or pauses scores 0.

    Args:
        cases: Dicts, a frame, or a CSV, JSON Lines or Excel file. A case's keys are the inputs, but for `expected`.
        score: `score(result, case)` gives a bool or a number from 0 to 1; or a dict of such functions by name.
            By default the output must equal `expected`, or have the fields that it names.
        repeats: How many samples to take of each case.
        resume: An earlier evaluation. Only the model calls that differ from its own are paid for.
        store: Does the same across processes. By default the crew's.
        budget: For all cases together. By default the crew's.
        llm: Takes the place of the crew's.
        engine: `temporal://host:port` runs the cases on Temporal's workers.
    """
    job = Job(crew, cases, score, repeats, resume, store, budget, llm, engine, verbose)
    return job.shown(job.evaluate())


async def aevaluate(crew: Crew | Agent[Any], cases: Cases, score: Scores = None, **options: Any) -> Evaluation:
    """`evaluate`, on the caller's event loop. It takes the same arguments."""
    job = Job(crew, cases, score, **options)
    return job.shown(await job.aevaluate())


@dataclass
class History:
    """What one evaluation hands to the next."""

    scores: ScoresByCase = field(default_factory=dict)  # The latest of each case.
    baseline: ScoresByCase = field(default_factory=dict)  # What the latest evaluation was compared with.
    fingerprints: dict[str, str] = field(default_factory=dict)  # Of the latest evaluation's cases.
    # By sample. An unfinished one keeps its salt, and so its tools' results. A finished one has None.
    salts: dict[str, str | None] = field(default_factory=dict)

    def salt(self, case: str, repeat: int) -> str:
        """A finished sample gets a new one, so that its tools are tested again."""
        name = f"{case} {repeat}"
        salt = self.salts.get(name, None if case in self.scores else "")
        salt = self.salts[name] = os.urandom(6).hex() if salt is None else salt
        return salt

    def add(self, evaluation: Evaluation) -> None:
        """An evaluation that only repeats or completes the latest one is compared with what that one was."""
        ran = {case.key: case.fingerprint for case in evaluation.cases if case.ran}
        shared = ran.keys() & (self.fingerprints or self.scores).keys()
        if any(self.fingerprints.get(key) != ran[key] for key in shared):
            self.baseline, self.fingerprints = self.scores, {}
        self.scores = {**self.scores, **evaluation.scores_by_case()}
        self.fingerprints = self.fingerprints | ran
        for case in evaluation.cases if evaluation.result.status != "failed" else ():
            self.salts |= {f"{case.key} {n}": None for n, sample in enumerate(case.samples) if sample.is_finished}


_histories: WeakKeyDictionary[Result, History] = WeakKeyDictionary()  # For `resume=`.
_interrupted: dict[str, Result] = {}  # In a notebook, by the crew's name, so that running the cell again goes on.


@dataclass
class Job:
    """One evaluation under way. A row of its map is one sample of one case."""

    crew: Crew | Agent[Any]
    given: Cases
    score: Scores = None
    repeats: int = 1
    resume: Evaluation | Result | None = None
    store: Store | str | os.PathLike[str] | None = None
    budget: Budget | None = None
    llm: LLMLike = None
    engine: str | None = None
    verbose: bool = True
    variant: str = ""  # Sets its stored run apart from that of the crew's usual evaluation.

    def __post_init__(self) -> None:
        if not (isinstance(self.repeats, int) and self.repeats >= 1):
            raise ConfigError(f"repeats={self.repeats!r} would run nothing. Give a whole number from 1 up.")
        if not isinstance(self.resume, Evaluation | Result | None):
            raise ConfigError("resume= takes an earlier Evaluation. To go on with a stored one, give the same store=.")
        self.cases = _read_cases(self.given)
        self.keys = numbered(content_in_format_2(inputs_of(case)) for case in self.cases)
        self.scores = by_name(self.score, self.crew, self.cases)
        sampled = [case for case in self.cases for _ in range(self.repeats)]
        self.judges = {name: one.judge(name, sampled) for name, one in self.scores.items() if isinstance(one, Rubric)}
        self.run = self.prepare()

    def prepare(self, salts: Sequence[str] = ()) -> Run:
        rows = [inputs_of(case) for case in self.cases for _ in range(self.repeats)]
        judges = list(self.judges.values())
        options: dict[str, Any] = {"llm": self.llm, "budget": self.budget, "engine": self.engine}
        run = prepare_rows(self.crew, rows, "cases", tolerate=1.0, then=judges, salts=salts, **options)
        run.resume = self.resume.result if isinstance(self.resume, Evaluation) else self.resume
        run.store, run.verbose = self.store or run.store, self.verbose
        run.run_id = f"eval-{run.crew_name}{self.variant}" if run.store else ""
        person = run.on_question

        def answer(question: Question) -> Any:
            if question.approval:
                return False
            return person(question) if person else None

        run.on_question = answer
        return run

    def evaluate(self) -> Evaluation:
        self._begin()
        with self._resumable():
            with suppress(RunError):
                self.run.run()
            return self._end(_sync.wait(self.scored))

    async def aevaluate(self) -> Evaluation:
        await asyncio.to_thread(self._begin)
        with self._resumable():
            with suppress(RunError):
                await self.run.arun()
            return await asyncio.to_thread(self._end, await self.scored())

    def shown(self, evaluation: Evaluation) -> Evaluation:
        if self.verbose and not views.in_notebook():  # A notebook shows it as the cell's value.
            Terminal(None).write(f"\n{evaluation}\n")
        return evaluation

    # What is handed from one evaluation to the next.

    def _begin(self) -> None:
        """The salts are stored before any tool runs, so that not even a kill repeats one."""
        self.resume = resume = _interrupted.get(self.run.crew_name) or self.run.resume
        stored = self._stored_history()
        known = _histories.get(resume, stored) if resume else stored
        self.history = replace(known, salts=known.salts | stored.salts)
        self.run = self.prepare([self.history.salt(key, n) for key in self.keys for n in range(self.repeats)])
        self._stored_history(self.history)

    def _end(self, evaluation: Evaluation) -> Evaluation:
        self.history.add(evaluation)
        evaluation.earlier = self.history.baseline
        _histories[evaluation.result] = self.history
        _interrupted.pop(self.run.crew_name, None)
        self._stored_history(self.history)
        return evaluation

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        """After an interrupt there is no `Evaluation` to resume from, so the error carries the calls."""
        try:
            yield
        except BaseException as error:
            if result := self.run.result:
                vars(error)["result"], _histories[result] = result, self.history
                how = "evaluate with the same store" if self.run.store else "pass this error's `result` as resume="
                if views.in_notebook():
                    _interrupted[self.run.crew_name], how = result, "run this cell again"
                error.add_note(f"What is done is kept. To go on, {how}.")
                views.shorten_traceback(error, None)
            raise

    def _stored_history(self, new: History | None = None) -> History:
        """Read the store's history, or write a new one. A store that fails here must not lose the evaluation."""
        from microcrew._stores import Store

        place, kept = self.run.store, {}
        if place:
            with suppress(StoreError), ExitStack() as stack:
                store = place if isinstance(place, Store) else stack.enter_context(Store(place))
                run = stack.enter_context(closing(store.claim(self.run.run_id)))
                kept = run.outcomes
                if new and run.crew:
                    rest = {name: value for name, value in vars(new).items() if name != "scores"}
                    run.write({SCORES_KEY: json.dumps(new.scores), HISTORY_KEY: json.dumps(rest)}, [])
        return History(json.loads(kept.get(SCORES_KEY, "{}")), **json.loads(kept.get(HISTORY_KEY, "{}")))

    # Scoring.

    async def scored(self) -> Evaluation:
        whole = self.run.result
        assert whole
        rows = iter(split_rows(whole))
        cases = []
        for case, key in zip(self.cases, self.keys, strict=True):
            samples = [await self._sample(next(rows), case) for _ in range(self.repeats)]
            cases.append(Case(inputs_of(case), case.get(EXPECTED), samples, key))
        return Evaluation(self.run.crew_name, cases, whole)

    async def _sample(self, row: RowRun, case: dict[str, Any]) -> Sample:
        result, scores = row.result(), dict.fromkeys(self.scores, 0.0)
        sample = Sample(result, row.trace, scores, result.error)
        if result.status == "paused":
            return replace(sample, error=f"It paused to ask: {result.questions[0].text}")
        if outage := sample.unanswered():
            return replace(sample, error=result.error or outage, ran=False)
        if result.status != "done":
            return replace(sample, ran=row.whole.status != "failed")
        errors, reasons, ran = [], [], True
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
                cause = error.__cause__ if isinstance(error, RunError) else error
                ran = ran and not isinstance(cause, ModelError | BudgetError)
        return replace(sample, error="\n".join(errors), reason="\n".join(reasons), ran=ran)


def _verdict(row: RowRun, judge: str) -> Any:
    end = row.end_of(judge)
    if end.status != "done":
        raise ModelError(end.error)
    return end.output


def _read_cases(given: Cases) -> list[dict[str, Any]]:
    """A frame's ways to write an empty cell all become None."""
    if isinstance(given, str | os.PathLike):
        rows, notes = read_file(given)
        given = [{EXPECTED if name.lower() == EXPECTED else name: cell for name, cell in row.items()} for row in rows]
        for note in notes:
            logging.getLogger("microcrew").warning(note)
    given, cases = rows_of(given), []
    for number, case in enumerate(given if isinstance(given, Iterable) else (), 1):
        if not isinstance(case, Mapping):
            raise ConfigError(f'Case {number} is a {type(case).__name__}. Give a dict, such as {{"message": "Hi"}}.')
        cases.append({name: None if is_missing(cell) else cell for name, cell in case.items()})
        if inputs_of(case) and all(map(is_missing, inputs_of(case).values())):
            raise ConfigError(f"Case {number} has only empty inputs. Fill them in, or leave it out.")
    if not cases:
        raise ConfigError("There are no cases. Give a list of dicts, a frame, or the path of a table.")
    return cases
