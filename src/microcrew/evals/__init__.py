"""Scoring a crew on cases, to know whether an edit helped, and finding edits that do."""

from microcrew.evals.cases import Case, Comparison
from microcrew.evals.evaluation import Evaluation
from microcrew.evals.improvement import Improvement
from microcrew.evals.running import aevaluate, evaluate
from microcrew.evals.scores import rubric
from microcrew.evals.search import aimprove, improve

__all__ = ["Case", "Comparison", "Evaluation", "Improvement", "aevaluate", "aimprove", "evaluate", "improve", "rubric"]
