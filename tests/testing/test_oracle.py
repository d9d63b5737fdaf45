"""The oracle against its definitions: an upper bound may exclude only splits that are worse."""

from decimal import Context
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.testing import strategies
from jaxcart.testing.audit_case import AuditCase
from jaxcart.testing.oracle import exact
from jaxcart.testing.oracle.candidates import compute_prefix_sums
from jaxcart.testing.oracle.nodes import ExactDataset
from jaxcart.testing.oracle.search import ExhaustiveSearch

FINITE = st.floats(allow_nan=False, allow_infinity=False)


def create_search(X, y, weight, criterion, categorical=False, n_classes=None, **limits):
    categorical = np.broadcast_to(categorical, X.shape[1])
    weight = np.ones(len(X)) if weight is None else weight
    y, params = y.reshape(len(X), -1), Hyperparameters(criterion, **limits)
    root = ExactDataset(AuditCase(None, X.T, categorical, y, n_classes, weight, params)).root
    return None if root.is_pure else ExhaustiveSearch(root)


def list_left_masks(x, is_categorical):
    """Return the left mask of every split of the column `x`, by definition."""
    is_missing, values = np.isnan(x), np.unique(x[~np.isnan(x)])
    if is_categorical:
        left_masks = [
            np.isin(x, s) for n in range(len(values) + 1) for s in combinations(values, n)
        ]
    else:
        left_masks = [x <= value for value in values]
    return [
        side for left in left_masks for side in (left, left | is_missing) if 0 < side.sum() < len(x)
    ]


@pytest.mark.parametrize("criterion", exact.COST_FUNCTIONS)
@given(data=st.data(), outputs=st.integers(1, 2), monotonic=st.booleans())
def test_search_lists_every_split_with_tight_upper_bound(criterion, data, outputs, monotonic):
    n_classes = [2, 4][:outputs] if criterion in ("gini", "entropy") else None
    X, y, weight, limits = data.draw(
        strategies.problems(
            gaps=True,
            categories=data.draw(st.booleans()),
            weighted=data.draw(st.sampled_from([None, "any", "any"])),
            n_classes=n_classes,
            outputs=outputs,
            non_negative=criterion == "poisson",
        )
    )
    categorical = limits.pop("categorical_features", np.zeros(X.shape[1], bool))
    if monotonic and outputs == 1:
        limits["monotonic_cst"] = tuple(np.resize([1, -1], X.shape[1]) * ~categorical)
    search = create_search(X, y, weight, criterion, categorical, n_classes, **limits)
    if search is None:
        return
    node, splits = search.node, list(map(search.create_split, range(len(search.upper_bound))))
    assert {(split.feature, *(split.goes_left ^ split.goes_left[0])) for split in splits} == {
        (feature, *(left ^ left[0]))
        for feature, x in enumerate(X[node.rows].T)
        for left in list_left_masks(x, categorical[feature])
    }
    for split, upper_bound in zip(splits, search.upper_bound):
        if not split.find_violated_limit(node.dataset.min_slack):
            excess = Fraction(upper_bound) - split.gain / node.margin
            assert excess > 0.05  # of the 0.11 that is allowed for rounding
            assert excess < 0.2 or criterion == "absolute_error"


@pytest.mark.parametrize("criterion", ["squared_error", "poisson", "absolute_error"])
@pytest.mark.parametrize("weighted", [False, True])
def test_search_on_many_rows_excludes_most_candidates(criterion, weighted):
    rng = np.random.default_rng(0)
    y, weight = rng.random(10_000) + 1e9, rng.random(10_000) if weighted else None
    search = create_search(rng.random((10_000, 2)), y, weight, criterion)
    best = search.find_best_split(Fraction(0))
    assert 1 <= search.can_reach_gain(best.gain).sum() <= 3
    for index in rng.integers(len(search.upper_bound), size=3):
        assert (
            search.upper_bound[index] > search.create_split(index).gain / search.node.margin + 0.05
        )


@settings(max_examples=20)
@given(st.lists(st.floats(0, 1e9), min_size=1, max_size=50))
def test_prefix_sums_round_once(values):
    values = np.resize(values, 2000)
    assert compute_prefix_sums(values)[-1] == pytest.approx(sum(map(Fraction, values)), 2.0**-52, 0)


@given(st.lists(FINITE, min_size=1))
def test_to_integers_is_exact(values):
    integers, unit = exact.to_integers(np.array(values))
    assert [integer * unit for integer in integers] == list(map(Fraction, values))


@given(FINITE.filter(bool).map(abs))
def test_compute_log_has_150_digits(x):
    context = Context(prec=170)
    expected = Fraction(context.ln(context.create_decimal_from_float(x)))
    assert abs(exact.compute_log(Fraction(x)) - expected) < 1e-150


def test_costs_match_known_values():
    y, w = [0, 1, 4], [1, 2, 1]
    assert exact.compute_squared_error_cost(y, w) == 1.5**2 + 2 * 0.5**2 + 2.5**2
    assert (
        exact.compute_absolute_error_cost(y, w),
        exact.compute_median(y, w),
        exact.compute_median(y, [1, 1, 2]),
    ) == (
        4,
        1,
        2.5,
    )
    assert exact.compute_gini_cost(y, w) == 4 * (1 - 6 / 16)
    assert exact.compute_entropy_cost(y, w) == 4 * 1.5
    assert exact.compute_poisson_cost(y, w) == pytest.approx(
        2 * np.log(1 / 1.5) + 4 * np.log(4 / 1.5), 1e-14
    )
