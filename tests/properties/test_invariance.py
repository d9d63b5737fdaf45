"""Changes to the data that must not change the tree."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.oracle import assert_same_tree
from tests.properties import problems as kinds
from tests.properties.problems import KINDS, LIMITS, TARGET_VALUES, parametrize_kinds, problems

STATISTICS = "impurity", "impurity_decrease", "weighted_n_node_samples", "value"
RELATIVE_LIMITS = LIMITS.map(lambda limits: {**limits, "min_impurity_decrease": 0.0})
WEIGHT_LIMITS = LIMITS.map(lambda limits: {**limits, "min_samples_split": 2, "min_samples_leaf": 1})
SMALL_INTEGERS = TARGET_VALUES[:2]
INTEGER_WEIGHT_KINDS = [kinds.MULTICLASS, kinds.SUBSETS, replace(kinds.MEDIANS, weights="whole")]


def get_numeric_features(problem):
    categorical = problem.model.categorical_features
    return np.flatnonzero(
        [True] * problem.X.shape[1] if isinstance(categorical, str) else ~categorical
    )


def select_rows(problem, rows):
    weight = None if problem.weight is None else problem.weight[rows]
    return problem.replace(X=problem.X[rows], y=problem.y[rows], weight=weight)


@parametrize_kinds(*KINDS)
@given(data=st.data())
def test_row_permutation_keeps_tree(kind, data):
    problem = data.draw(problems(kind))
    shuffled = select_rows(problem, data.draw(st.permutations(range(len(problem.X)))))
    rtol = 1e-14 if kind.criterion == "absolute_error" else 0
    assert_same_tree(shuffled.grow_tree(), problem.grow_tree(), rtol=rtol)


@parametrize_kinds(kinds.PLAIN_REGRESSION, kinds.MULTICLASS, kinds.CONSTRAINED)
@given(data=st.data())
def test_increasing_feature_transform_keeps_splits(kind, data):
    problem = data.draw(problems(kind))
    X = problem.X.copy()
    for feature in get_numeric_features(problem):
        ranks = np.unique(X[:, feature], return_inverse=True)[1]
        X[:, feature] = np.where(np.isnan(X[:, feature]), np.nan, np.exp(ranks) - 9)
    assert_same_tree(
        problem.replace(X=X).grow_tree(),
        problem.grow_tree(),
        ignored_fields=["threshold", "neighbours"],
    )


@parametrize_kinds(*INTEGER_WEIGHT_KINDS)
@given(data=st.data())
def test_integer_weights_match_repeated_rows(kind, data):
    problem = data.draw(problems(kind, limits=WEIGHT_LIMITS))
    weighted = problem.replace(weight=np.maximum(problem.weight, 1))
    rows = np.repeat(np.arange(len(problem.X)), weighted.weight.astype(int))
    repeated = select_rows(problem, rows).replace(weight=None)
    assert_same_tree(
        weighted.grow_tree(), repeated.grow_tree(), rtol=1e-12, ignored_fields=["n_node_samples"]
    )


@parametrize_kinds(kinds.PLAIN_REGRESSION, kinds.MEDIANS, kinds.SAMPLED, kinds.RANDOM)
@given(data=st.data())
def test_zero_weight_rows_keep_tree(kind, data):
    problem = data.draw(problems(kind))
    n_rows = len(problem.X)
    X, y = problem.X[::-1].copy(), problem.y if kind.n_classes else np.full_like(problem.y, 1e300)
    X[:, get_numeric_features(problem)] = np.arange(n_rows)[:, None] - 2.5
    weight = np.ones(n_rows) if problem.weight is None else problem.weight
    padded = problem.replace(
        X=np.vstack([X, problem.X]), y=np.vstack([y, problem.y]), weight=np.pad(weight, (n_rows, 0))
    )
    assert_same_tree(padded.grow_tree(), problem.grow_tree())


@parametrize_kinds(kinds.CONSTRAINED, kinds.MEDIANS, kinds.SUBSETS)
@given(data=st.data(), factor=st.sampled_from([0.3, 1 / 7, 1e-290, 7e290]))
def test_scaled_weights_keep_tree(kind, data, factor):
    problem = data.draw(problems(kind))
    tree, scaled = problem.grow_tree(), problem.replace(weight=problem.weight * factor).grow_tree()
    assert_same_tree(scaled, tree, rtol=1e-11, ignored_fields=["weighted_n_node_samples"])
    assert_allclose(scaled.weighted_n_node_samples, tree.weighted_n_node_samples * factor, 1e-12)


@parametrize_kinds(kinds.MEDIANS, kinds.SUBSETS, kinds.COUNTS)
@given(data=st.data(), factor=st.sampled_from([0.1, 19.9, 3e-300, 7e300]))
def test_scaled_targets_keep_splits(kind, data, factor):
    problem = data.draw(problems(kind, limits=RELATIVE_LIMITS, targets=SMALL_INTEGERS))
    tree, scaled = problem.grow_tree(), problem.replace(y=problem.y * factor).grow_tree()
    assert_same_tree(scaled, tree, ignored_fields=STATISTICS)
    assert_allclose(scaled.value, tree.value * factor, rtol=1e-11, atol=1e-320)


@parametrize_kinds(kinds.PLAIN_REGRESSION, kinds.MEDIANS, kinds.SUBSETS)
@given(data=st.data(), shift=st.sampled_from([-3.0, 0.5, 1e9, -1e15]))
def test_shifted_targets_keep_splits(kind, data, shift):
    problem = data.draw(problems(kind, targets=SMALL_INTEGERS))
    tree, shifted = problem.grow_tree(), problem.replace(y=problem.y + shift).grow_tree()
    assert_same_tree(shifted, tree, rtol=1e-12, ignored_fields=["value"])
    assert_allclose(shifted.value, tree.value + shift, rtol=1e-15, atol=1e-12)
