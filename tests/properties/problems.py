"""Hypothesis strategies for small training problems with many edge cases.

All the problems of one `ProblemKind` use the same compiled kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from sklearn.base import clone

from jaxcart import Criterion, DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.testing import strategies
from jaxcart.testing.strategies import FEATURE_COUNTS, ROW_COUNTS, TARGET_VALUES
from tests import oracle

CUSTOM_VARIANCE = Criterion(
    statistics=lambda y, centre: (y - centre, (y - centre) ** 2),
    impurity=lambda averages, centre: averages[1] - averages[0] ** 2,
)
CUSTOM_GINI = Criterion(
    statistics=lambda y, centre: (y,),
    impurity=lambda averages, centre: 1 - (averages[0] ** 2).sum(),
)
# Each custom criterion, with the oracle's equivalent cost function.
CUSTOM_CRITERIA = {
    "custom_variance": (CUSTOM_VARIANCE, oracle.compute_squared_error_cost),
    "custom_gini": (CUSTOM_GINI, oracle.compute_gini_cost),
}
LIMITS = strategies.parameters()


@dataclass(frozen=True)
class ProblemKind:
    """The properties of a problem on which the kernels are specialized."""

    criterion: str
    n_classes: tuple[int, ...] = ()  # for each output of a classifier
    n_outputs: int = 1  # of a regressor
    weights: str | None = None
    missing_values: bool = False
    categories: bool = False
    monotonic: bool = False
    sampled: bool = False  # has `max_features`
    random: bool = False  # has `splitter="random"`

    def __str__(self):
        flags = [name for name, value in vars(self).items() if value is True]
        sizes = "x".join(map(str, self.n_classes))
        sizes = sizes or (self.n_outputs > 1 and f"{self.n_outputs}outputs")
        return "-".join(filter(None, [self.criterion, sizes, self.weights, *flags]))


@dataclass(frozen=True)
class Problem:
    """An estimator with its training data, and the oracle's cost for a custom criterion."""

    model: DecisionTreeClassifier | DecisionTreeRegressor
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None = None
    cost: Callable | None = field(default=None, repr=False)

    def replace(self, **changes):
        """Return a copy with `changes` to its arrays or to its estimator's parameters."""
        arrays = {name: changes.pop(name) for name in ("X", "y", "weight") if name in changes}
        return replace(self, model=clone(self.model).set_params(**changes), **arrays)

    def fit(self):
        """Fit the estimator, and return it."""
        return self.model.fit(self.X, self.y, self.weight)

    def grow_tree(self):
        """Fit the estimator, and return its `Tree`."""
        return self.fit().tree_

    def create_oracle(self):
        """Fit the estimator, and return the exact oracle for it."""
        return oracle.Oracle(self.fit(), self.X, self.y, self.weight, self.cost)


@st.composite
def problems(
    draw, kind, limits=LIMITS, rows=ROW_COUNTS, features=FEATURE_COUNTS, targets=TARGET_VALUES
):
    """Draw a `Problem` of `kind`. The other arguments are those of `strategies.problems`."""
    criterion, cost = CUSTOM_CRITERIA.get(kind.criterion, (kind.criterion, None))
    needs_two_features = kind.sampled or (kind.missing_values and kind.categories)
    n_features = max(draw(features), 1 + needs_two_features)
    X, y, weight, parameters = draw(
        strategies.problems(
            rows,
            n_features,
            gaps=kind.missing_values,
            categories=kind.categories,
            weighted=kind.weights,
            limits=limits,
            n_classes=kind.n_classes or None,
            outputs=len(kind.n_classes) or kind.n_outputs,
            non_negative=criterion == "poisson",
            values=targets,
        )
    )
    # Data that lacks a property of its kind would compile the kernels of another kind.
    categorical = parameters.get("categorical_features", np.zeros(n_features, bool))
    assume(categorical.any() == kind.categories)
    assume(np.isnan(X[:, ~categorical]).any() == kind.missing_values)
    assume(weight is None or (weight != (weight > 0)).any())
    if kind.monotonic:  # add a feature that is always constrained
        rng = np.random.default_rng(draw(st.integers(0, 2**32)))
        X = np.column_stack([X, rng.integers(0, 9, len(X))])
        signs = np.where(categorical, 0, rng.integers(-1, 2, n_features))
        parameters["monotonic_cst"] = np.append(signs, rng.choice([-1, 1])).tolist()
        if kind.categories:
            parameters["categorical_features"] = np.append(categorical, False)
    if kind.sampled:
        parameters["max_features"] = draw(st.integers(1, n_features - 1))
    if kind.sampled or kind.random:
        parameters["random_state"] = draw(st.integers(0, 99))
        parameters["splitter"] = "random" if kind.random else "best"
    estimator_type = DecisionTreeClassifier if kind.n_classes else DecisionTreeRegressor
    return Problem(estimator_type(criterion=criterion, **parameters), X, y, weight, cost)


# Every option, and the pairs of options that interact in the kernels. Each costs a compilation.
PLAIN_REGRESSION = ProblemKind("squared_error")
PLAIN_CLASSES = ProblemKind("gini", (2,))
MULTICLASS = ProblemKind("entropy", (5,), weights="whole", missing_values=True)
CONSTRAINED = ProblemKind(
    "gini", (2,), weights="fractional", missing_values=True, categories=True, monotonic=True
)
MEDIANS = ProblemKind("absolute_error", weights="fractional", missing_values=True)
SUBSETS = ProblemKind("squared_error", weights="whole", missing_values=True, categories=True)
SAMPLED = ProblemKind("squared_error", missing_values=True, categories=True, sampled=True)
RANDOM = ProblemKind("entropy", (3,), missing_values=True, categories=True, random=True)
COUNTS = ProblemKind("poisson", n_outputs=2, weights="wide", categories=True)
DEFAULT_KINDS = [
    PLAIN_REGRESSION,
    PLAIN_CLASSES,
    MULTICLASS,
    CONSTRAINED,
    MEDIANS,
    SUBSETS,
    SAMPLED,
    RANDOM,
]
KINDS = [
    *DEFAULT_KINDS,
    COUNTS,
    ProblemKind("gini", (3, 2), weights="fractional", categories=True),
    ProblemKind("entropy", (3,), weights="extreme"),
    ProblemKind("squared_error", weights="extreme", monotonic=True),
    ProblemKind("absolute_error", categories=True, monotonic=True),
    ProblemKind("custom_variance", missing_values=True),
    ProblemKind("custom_gini", (3,), categories=True),
]


def parametrize_kinds(*kinds, default_kinds=DEFAULT_KINDS):
    """Parametrize a test's `kind` by `kinds`. Those not in `default_kinds` are marked as slow."""
    cases = [
        pytest.param(kind, id=str(kind), marks=() if kind in default_kinds else pytest.mark.slow)
        for kind in kinds
    ]
    return pytest.mark.parametrize("kind", cases)
