"""Audits of pruned and cross-validated trees."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, DecisionTreeRegressorCV
from jaxcart.protocols import copy_with
from jaxcart.testing import audit
from tests.ensembles.tables import THREE, X, Y
from tests.properties import problems as kinds
from tests.properties.problems import problems
from tests.testing.mutations import assert_audit_fails, collapse_node, list_splits

OVER_PRUNED, UNDER_PRUNED = (re.compile(rf"node \d+: pruning: {word} ") for word in ("it", "its"))


@pytest.mark.parametrize(
    "kind",
    [
        kinds.PLAIN_REGRESSION,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (kinds.MULTICLASS, kinds.CONSTRAINED, kinds.SUBSETS)
        ),
    ],
    ids=str,
)
@given(data=st.data(), max_leaf_nodes=st.none() | st.integers(2, 6))
def test_audit_pruned_tree_passes(kind, data, max_leaf_nodes):
    problem = data.draw(problems(kind)).replace(max_leaf_nodes=max_leaf_nodes)
    arguments = problem.X, problem.y, problem.weight
    path = problem.model.cost_complexity_pruning_path(*arguments).ccp_alphas.tolist()
    alphas = {"ccp_alpha": data.draw(st.sampled_from(path) | st.floats(0, 2 * path[-1]))}
    if kind.n_classes:
        alphas["chi2_alpha"] = data.draw(st.sampled_from([None, 0.01, 0.1, 0.5]))
        alphas["chi2_bonferroni"] = data.draw(st.booleans())
    audit(problem.replace(**alphas).fit(), *arguments)


@pytest.mark.parametrize(
    ("Tree", "y"), [(DecisionTreeRegressor, Y), (DecisionTreeClassifier, THREE)]
)
def test_audit_pruning_step_passes_only_at_matching_alpha(Tree, y):
    data = X[:80], y[:80]
    model = Tree(max_depth=4).fit(*data)
    for low, high in pairwise(model.cost_complexity_pruning_path(*data).ccp_alphas):
        larger, smaller = model.prune(ccp_alpha=low), model.prune(ccp_alpha=high)
        audit(smaller, *data)
        assert_audit_fails(OVER_PRUNED, copy_with(smaller, ccp_alpha=high * (1 - 1e-8)), *data)
        assert_audit_fails(UNDER_PRUNED, copy_with(larger, ccp_alpha=high * (1 + 1e-8)), *data)


def test_audit_over_pruned_tree_names_node():
    model = DecisionTreeRegressor(ccp_alpha=0.05).fit(X, Y)
    for node in list_splits(model):
        with pytest.raises(AssertionError, match=f"node {node}: pruning: it is over-pruned"):
            audit(collapse_node(model, node), X, Y)


def test_audit_pruning_counts_gains_below_zero_gain_split():
    features, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]]), [0, 1, 1, 0]
    model = DecisionTreeRegressor().fit(features, y)
    assert_audit_fails(
        "node 0: pruning", copy_with(collapse_node(model, 0), ccp_alpha=0.08), features, y
    )
    audit(copy_with(collapse_node(model, 0), ccp_alpha=1 / 12), features, y)
    assert_audit_fails(
        "node 0: pruning", copy_with(model, ccp_alpha=1 / 12), features, y
    )  # not the smallest


@pytest.mark.parametrize("bonferroni", [False, True])
def test_audit_wrong_chi_square_pruning_fails(bonferroni):
    model = DecisionTreeClassifier(chi2_alpha=0.01, chi2_bonferroni=bonferroni).fit(X, THREE)
    audit(model, X, THREE)
    assert_audit_fails(UNDER_PRUNED, copy_with(model, chi2_alpha=1e-12), X, THREE)
    for node in list_splits(model)[-2:]:
        assert_audit_fails(
            re.compile(f"(?s:.*)node {node}: pruning: it "), collapse_node(model, node), X, THREE
        )


@pytest.mark.parametrize("rule", ["best", "1se"])
def test_audit_cv_tree_checks_pruning_and_alpha(rule):
    model = DecisionTreeRegressorCV(cv=3, rule=rule, max_depth=5).fit(X, Y)
    assert "cv_scores_" in str(audit(model, X, Y))
    best = model.best_estimator_
    model.best_estimator_ = collapse_node(best, 0)
    assert_audit_fails("node 0: pruning", model, X, Y)
    model.best_estimator_ = best.prune(ccp_alpha=model.ccp_alphas_[-1])
    assert_audit_fails("model: choice of alpha", model, X, Y)
