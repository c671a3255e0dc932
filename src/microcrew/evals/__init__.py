"""Scoring a crew on cases, to know whether an edit helped."""

from microcrew.evals.cases import Case, Comparison
from microcrew.evals.evaluation import Evaluation
from microcrew.evals.running import aevaluate, evaluate
from microcrew.evals.scores import rubric

__all__ = ["Case", "Comparison", "Evaluation", "aevaluate", "evaluate", "rubric"]
