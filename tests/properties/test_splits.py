"""Properties of fitted trees, checked against the exact oracle."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import split_impurities
from tests.oracle import approx_exact, assert_same_tree, compute_midpoint, list_node_rows
from tests.properties import problems as kinds
from tests.properties.problems import KINDS, parametrize_kinds, problems


@parametrize_kinds(*KINDS)
@given(data=st.data())
def test_tree_passes_audit(kind, data):
    """The audit checks statistics, best splits, the tie rule, limits and why each leaf stopped."""
    data.draw(problems(kind)).create_oracle().audit()


@parametrize_kinds(
    kinds.PLAIN_REGRESSION, kinds.MULTICLASS, kinds.CONSTRAINED, kinds.MEDIANS, kinds.SAMPLED
)
@given(data=st.data())
def test_max_leaf_nodes_matches_best_first_growth(kind, data):
    problem = data.draw(problems(kind))
    unlimited = problem.create_oracle()
    for n_leaves in range(2, unlimited.tree.n_leaves + 2):
        limited = problem.replace(max_leaf_nodes=n_leaves).grow_tree()
        assert_same_tree(limited, unlimited.grow_best_first(n_leaves))
    problem.replace(max_leaf_nodes=data.draw(st.integers(2, 8))).create_oracle().audit()


@parametrize_kinds(kinds.MULTICLASS, kinds.SUBSETS, kinds.COUNTS)
@given(data=st.data())
def test_children_sum_to_parent_without_higher_cost(kind, data):
    tree = data.draw(problems(kind)).grow_tree()
    internal_nodes = np.flatnonzero(~tree.is_leaf)
    weight = tree.weighted_n_node_samples

    def sum_children(values):
        return (
            values[tree.children_left[internal_nodes]] + values[tree.children_right[internal_nodes]]
        )

    assert_array_equal(sum_children(tree.n_node_samples), tree.n_node_samples[internal_nodes])
    assert_allclose(sum_children(weight), weight[internal_nodes], rtol=1e-12)
    totals = weight[:, None, None] * tree.value
    assert_allclose(sum_children(totals), totals[internal_nodes], rtol=1e-11)
    cost = weight * tree.impurity
    assert (sum_children(cost) <= cost[internal_nodes] * (1 + 1e-12)).all()
    assert (tree.impurity >= 0).all()


@parametrize_kinds(kinds.MULTICLASS, kinds.SUBSETS, kinds.RANDOM)
@given(data=st.data())
def test_training_rows_reach_training_nodes(kind, data):
    problem = data.draw(problems(kind))
    oracle = problem.create_oracle()
    X = problem.X if problem.weight is None else problem.X[problem.weight > 0]
    path, leaves = oracle.model.decision_path(X).toarray(), oracle.model.apply(X)
    for node, rows in enumerate(list_node_rows(oracle.tree, oracle.X)):
        assert_array_equal(np.flatnonzero(path[:, node]), rows)
        assert (leaves[rows] == node).all() == oracle.tree.is_leaf[node]


@parametrize_kinds(*[kind for kind in KINDS if kind.monotonic])
@given(data=st.data())
def test_constrained_predictions_exactly_monotonic(kind, data):
    problem = data.draw(problems(kind))
    model, X = problem.fit(), problem.X
    for feature in np.flatnonzero(model.monotonic_cst):
        distinct_values = np.unique(X[~np.isnan(X[:, feature]), feature])
        if len(distinct_values):
            grid = np.repeat(X, len(distinct_values), axis=0)
            grid[:, feature] = np.tile(distinct_values, len(X))
            values = model.predict_proba(grid)[:, 1] if kind.n_classes else model.predict(grid)
            assert (model.monotonic_cst[feature] * np.diff(values.reshape(len(X), -1)) >= 0).all()


@parametrize_kinds(
    kinds.PLAIN_REGRESSION, kinds.MULTICLASS, kinds.MEDIANS, default_kinds=[kinds.PLAIN_REGRESSION]
)
@given(data=st.data())
def test_split_impurities_matches_exact_cost_at_every_threshold(kind, data):
    problem = data.draw(problems(kind, limits=st.just({})))
    oracle = problem.create_oracle()
    thresholds, J = split_impurities(problem.X, problem.y, kind.criterion, problem.weight)
    rows, total = oracle.node_rows[0], oracle.total_weight
    assert thresholds.shape == J.shape == (problem.X.shape[1], len(rows) - 1)
    for feature, x in enumerate(oracle.X.T):
        order = np.argsort(x).tolist()
        for position, (low, high) in enumerate(zip(x[order], x[order[1:]])):
            if low == high or np.isnan(low):
                assert J[feature, position] == np.inf
                continue
            left, right = order[: position + 1], order[position + 1 :]
            exact = (oracle.compute_cost(left) + oracle.compute_cost(right)) / total
            assert J[feature, position] == approx_exact(exact, oracle.compute_cost(rows) / total)
            assert J[feature, position] >= 0
            expected = np.inf if np.isnan(high) else compute_midpoint(low, high)
            assert thresholds[feature, position] == expected
