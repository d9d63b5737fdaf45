import copy
import pickle
from dataclasses import fields

import numpy as np
import pytest
import sklearn.tree
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxcart import load, save
from tests.export.models import get_fitted_model, make_dataset


def test_arrays_are_read_only_after_copy_and_load(tmp_path):
    model = get_fitted_model("DecisionTreeClassifier")
    save(model, tmp_path / "model")
    others = load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for tree in (other.tree_ for other in (model, model.prune(ccp_alpha=0.01), *others)):
        derived = "is_leaf", "parent", "depth", "subtree_end", "split_kind"
        stored = [field.name for field in fields(tree)[1:] if getattr(tree, field.name) is not None]
        for name in *stored, *derived:
            with pytest.raises(ValueError, match="read-only"):
                getattr(tree, name)[...] = 0


def test_neighbours_and_saw_missing_match_training_rows():
    model = get_fitted_model("DecisionTreeClassifier").prune(ccp_alpha=0.009)
    tree, X = model.tree_, model.schema_.encode(make_dataset(True)[0])
    assert set(tree.split_kind) == {-1, 0, 1} and tree.saw_missing.any()
    for node, is_in_node in enumerate(tree.decision_path(X).toarray().T == 1):
        values, threshold = X[is_in_node, tree.feature[node]], tree.threshold[node]
        expected = [np.nan, np.nan]
        if tree.split_kind[node] == 0:
            sides = values[values <= threshold], values[values > threshold]
            expected = [max(sides[0]), min(sides[1], default=np.nan)]
        assert_array_equal(tree.neighbours[node], expected)
        assert tree.saw_missing[node] == (np.isnan(values).any() and not tree.is_leaf[node])


@pytest.mark.parametrize("kind", ["DecisionTreeClassifier", "DecisionTreeRegressor"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_methods_match_scikit_learn(kind, n_outputs):
    X = np.float32([[0], [1], [2], [3], [4]])
    y = np.array([[0, 0, 1, 1, 9], [3, 3, 3, 3, 7]]).T[:, :n_outputs]
    expected = getattr(sklearn.tree, kind)().fit(X, y).tree_
    actual = type(get_fitted_model(kind))().fit(X, y).tree_
    assert_array_equal(actual.predict(X), expected.predict(X), strict=True)
    assert_array_equal(actual.apply(sparse.csr_array(X)), expected.apply(X), strict=True)
    assert_array_equal(actual.decision_path(X).toarray(), expected.decision_path(X).toarray())
    if hasattr(expected, "split_kind"):
        assert_array_equal(actual.split_kind, expected.split_kind, strict=True)


def test_unencoded_rows_raise():
    tree = get_fitted_model("DecisionTreeRegressor").tree_
    with pytest.raises(ValueError, match=r"shape \(rows, 5\)"):
        tree.apply(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="encode"):
        tree.predict(make_dataset(True)[0])
