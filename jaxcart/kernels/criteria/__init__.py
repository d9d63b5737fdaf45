"""The split criteria, and the evaluators that compute their gains inside a kernel."""

from jaxcart.kernels.criteria.absolute_error import AbsoluteErrorEvaluator
from jaxcart.kernels.criteria.criterion import Criterion
from jaxcart.kernels.criteria.evaluator import SplitEvaluator
from jaxcart.kernels.criteria.selection import (
    ADDITIVE_CRITERIA,
    CLASSIFICATION_CRITERIA,
    REGRESSION_CRITERIA,
    WeightProperties,
    create_split_evaluator,
)

__all__ = [
    "ADDITIVE_CRITERIA",
    "CLASSIFICATION_CRITERIA",
    "REGRESSION_CRITERIA",
    "AbsoluteErrorEvaluator",
    "Criterion",
    "SplitEvaluator",
    "WeightProperties",
    "create_split_evaluator",
]
