"""Cost-complexity pruning, checked against a brute-force search in exact arithmetic."""

from dataclasses import fields
from fractions import Fraction
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor


@st.composite
def problems(draw):
    """Draw a fitted model and its integer data, on which ties and zero-gain splits are common."""
    n_rows = draw(st.integers(3, 14))

    def draw_integers(shape, low, high):
        return draw(arrays(int, shape, elements=st.integers(low, high), fill=st.nothing()))

    X, y, weight = (
        draw_integers((n_rows, 2), 0, 4).astype(float),
        draw_integers(n_rows, 0, 2),
        draw_integers(n_rows, 1, 3),
    )
    y[:3] = 0, 1, 2  # always three classes, for one compilation
    model = draw(st.sampled_from([DecisionTreeClassifier, DecisionTreeRegressor]))()
    return model.fit(X, y, weight), X, y, weight


def compute_exact_risks(model, X, y, weight):
    """Return the risk R(t) of each node of `model`, as a `Fraction`."""
    targets = np.eye(3, dtype=int)[y] if is_classifier(model) else y[:, None]  # Gini is a variance
    risks = []
    for is_in_node in model.decision_path(X).toarray().T.astype(int):
        node_weight = weight * is_in_node
        scaled_variance = (
            node_weight.sum() * (node_weight @ targets**2).sum()
            - ((node_weight @ targets) ** 2).sum()
        )
        risks.append(Fraction(int(scaled_variance), int(node_weight.sum() * weight.sum())))
    return risks


def list_subtrees(tree, risks, node=0):
    """Return the (risk, leaf count) of every subtree of `tree` whose root is `node`."""
    subtrees = {(risks[node], 1)}
    if not tree.is_leaf[node]:
        left = list_subtrees(tree, risks, tree.children_left[node])
        right = list_subtrees(tree, risks, tree.children_right[node])
        subtrees |= {
            (left_risk + right_risk, left_leaves + right_leaves)
            for left_risk, left_leaves in left
            for right_risk, right_leaves in right
        }
    return subtrees


@given(problems())
def test_path_subtrees_are_nested(problem):
    model, X, y, weight = problem
    alphas = model.cost_complexity_pruning_path(X, y, weight).ccp_alphas
    assert alphas[0] == 0
    assert np.all(np.diff(alphas) > 0)
    subtrees = [model.prune(ccp_alpha=alpha) for alpha in alphas]
    nodes = [set(map(tuple, tree.decision_path(X).toarray().T)) for tree in subtrees]
    assert all(smaller < larger for larger, smaller in pairwise(nodes))
    assert len(nodes[0]) == model.tree_.node_count


@given(problems())
def test_path_matches_brute_force(problem):
    model, X, y, weight = problem
    subtrees = list_subtrees(model.tree_, compute_exact_risks(*problem))

    def find_smallest_minimizer(alpha):
        return min(subtrees, key=lambda subtree: (subtree[0] + alpha * subtree[1], subtree[1]))

    alphas, risks = [], []
    alpha = Fraction(0)
    while True:
        risk, n_leaves = find_smallest_minimizer(alpha)
        alphas.append(alpha)
        risks.append(risk)
        if n_leaves == 1:
            break
        alpha = min(
            (other_risk - risk) / (n_leaves - other_leaves)
            for other_risk, other_leaves in subtrees
            if other_leaves < n_leaves
        )
    path = model.cost_complexity_pruning_path(X, y, weight)
    assert_allclose(path.ccp_alphas, np.array(alphas, float), rtol=1e-12)
    assert_allclose(path.impurities, np.array(risks, float), rtol=1e-12)

    midpoints = [(low + high) / 2 for low, high in pairwise([*alphas, alpha + 1])]
    for alpha in alphas[1:] + midpoints:
        pruned = model.prune(ccp_alpha=float(alpha))
        leaf_risks = np.array(compute_exact_risks(pruned, X, y, weight))[pruned.tree_.is_leaf]
        assert (leaf_risks.sum(), len(leaf_risks)) == find_smallest_minimizer(alpha)


@given(problems(), st.data())
def test_prune_matches_fit_with_same_alpha(problem, data):
    model, X, y, weight = problem
    path = model.cost_complexity_pruning_path(X, y, weight).ccp_alphas.tolist()
    alphas = {"ccp_alpha": data.draw(st.sampled_from(path) | st.floats(0, 0.2))}
    if is_classifier(model):
        alphas["chi2_alpha"] = data.draw(st.none() | st.floats(0, 1))
    pruned, fitted = model.prune(**alphas), clone(model).set_params(**alphas).fit(X, y, weight)
    assert pruned.get_params() == fitted.get_params()
    for field in fields(fitted.tree_):
        assert_array_equal(getattr(pruned.tree_, field.name), getattr(fitted.tree_, field.name))


@given(problems(), st.floats(0, 0.2), st.floats(0, 0.2))
def test_pruning_twice_matches_larger_alpha(problem, first, second):
    model = problem[0]
    twice = model.prune(ccp_alpha=first).prune(ccp_alpha=second)
    once = model.prune(ccp_alpha=max(first, second))
    assert_array_equal(twice.tree_.threshold, once.tree_.threshold)
