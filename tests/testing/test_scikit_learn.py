"""Audits of scikit-learn's trees, which also test the oracle on an independent engine."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
)

from jaxcart.testing import audit
from tests.ensembles.tables import COUNTS, FRAME, PRICE, THREE, TWO, X, Y
from tests.testing.mutations import assert_audit_fails

X_MISSING = np.where(np.arange(X.size).reshape(X.shape) % 7, X.round(1), np.nan)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (DecisionTreeRegressor(), (X / 3, Y)),
        (DecisionTreeRegressor(min_samples_leaf=0.03), (X_MISSING, np.c_[Y, TWO], COUNTS)),
        (DecisionTreeRegressor(criterion="absolute_error", max_depth=4), (X, Y, COUNTS / 10)),
        (DecisionTreeRegressor(criterion="poisson", max_leaf_nodes=9), (X, THREE)),
        (DecisionTreeRegressor(monotonic_cst=[1, -1, 0, 0, 0], max_depth=5), (X, Y)),
        (DecisionTreeRegressor(ccp_alpha=0.05), (sparse.csr_array(X), Y)),
        (DecisionTreeClassifier(class_weight="balanced"), (X_MISSING, THREE.astype(str), COUNTS)),
        (DecisionTreeClassifier(criterion="log_loss", max_features=2), (X, THREE)),
        (DecisionTreeClassifier(monotonic_cst=[1, 1, 0, 0, 0]), (X, TWO)),
        (ExtraTreeClassifier(min_weight_fraction_leaf=0.05), (X, THREE)),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else str(value),
)
def test_audit_scikit_learn_tree_passes(model, data):
    report = audit(model.set_params(random_state=0).fit(*data), *data)
    assert report.checked["impurity"] == model.tree_.node_count > 5


def test_audit_scikit_learn_categories_pass():
    model = DecisionTreeRegressor(categorical_features=["colour", "shape"], max_depth=4)
    assert audit(model.fit(FRAME, PRICE), FRAME, PRICE).checked["best split"] > 5


def test_audit_scikit_learn_random_split_with_empty_side_passes():
    features, sizes = [[1], [np.nan]], set()
    for seed in range(6):
        model = ExtraTreeClassifier(random_state=seed).fit(features, [0, 1])
        sizes.add(audit(model, features, [0, 1]).checked["leaf"])
    assert sizes == {1, 2}


def test_audit_scikit_learn_any_tied_split_passes():
    duplicated, roots = np.tile(X[:, :1], 3), set()
    for seed in range(6):
        model = DecisionTreeRegressor(max_depth=1, random_state=seed).fit(duplicated, Y)
        assert "tie rule: any of the tied splits" in str(audit(model, duplicated, Y))
        roots.add(model.tree_.feature[0])
    assert len(roots) > 1


@pytest.mark.parametrize("y", [TWO + 1e9, TWO * 1e-9], ids=["offset", "tiny"])
def test_audit_scikit_learn_lost_variance_fails(y):
    model = DecisionTreeRegressor().fit(X[:8], y[:8])
    assert model.get_n_leaves() == 1
    with pytest.raises(AssertionError, match="node 0: leaf: it should have been split"):
        audit(model, X[:8], y[:8])


def test_audit_scikit_learn_values_merged_by_float32_fail():
    times = 1.7e9 + np.arange(8.0)[:, None]
    assert_audit_fails("node 0: leaf", DecisionTreeRegressor().fit(times, Y[:8]), times, Y[:8])


def test_audit_scikit_learn_mutated_best_first_tree_fails():
    model = DecisionTreeRegressor(max_leaf_nodes=6).fit(X, Y)
    model.tree_.threshold[2] += 0.2
    assert_audit_fails("node 2: best split", model, X, Y)
