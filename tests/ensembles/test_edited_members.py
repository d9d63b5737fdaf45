"""An ensemble whose `estimators_` was sliced or replaced is a valid model."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from jaxcart import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestRegressor,
    load,
    save,
    shap_values,
)
from tests.ensembles.tables import THREE, X, Y, assert_same_members, get_members

EDITS = {
    "head": lambda members: members[:3],
    "tail": lambda members: tuple(members[2:]),
    "selection": lambda members: np.array(members, object).ravel()[[4, 0]],
    "extension": lambda members: [*members, *members[:2]],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("model_type", [GradientBoostingRegressor, RandomForestRegressor])
def test_edited_members_predict_same_in_every_export(model_type, edit, tmp_path):
    model = model_type(n_estimators=5, max_depth=3, random_state=0).fit(X, Y)
    model.predict(X)
    model.estimators_ = edit(model.estimators_)
    terms = np.array([member.predict(X) for member in get_members(model)])
    expected = (
        terms.mean(0) if model_type is RandomForestRegressor else Y.mean() + 0.1 * terms.sum(0)
    )
    save(model, tmp_path / "model")
    for restored in model, load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_allclose(restored.predict(X), expected, atol=1e-12)
    assert_allclose(model.to_sklearn().predict(X), expected, atol=1e-12)
    values, base_values = shap_values(model, X)
    assert_allclose(values.sum(axis=1) + base_values, expected, atol=1e-12)


def test_warm_start_after_truncation_equals_single_fit():
    model = GradientBoostingClassifier(n_estimators=5, subsample=0.7, random_state=0)
    expected = clone(model).fit(X, THREE)
    earlier_scores = model.fit(X, THREE).train_score_
    model.estimators_ = model.estimators_[:2]
    assert_same_members(model.set_params(warm_start=True).fit(X, THREE), expected)
    for name in "train_score_", "oob_scores_", "oob_improvement_":
        assert_array_equal(getattr(model, name), getattr(expected, name))
    assert not np.shares_memory(model.train_score_, earlier_scores)


def test_warm_start_after_extension_records_nan_for_added_iterations():
    model = GradientBoostingRegressor(n_estimators=2, warm_start=True).fit(X, Y)
    model.estimators_ = [*model, *model]
    model.set_params(n_estimators=5).fit(X, Y)
    assert np.isnan(model.train_score_).tolist() == [False, False, True, True, False]
    assert_allclose(model.train_score_[-1], np.mean((model.predict(X) - Y) ** 2))


def test_forest_warm_start_after_dropping_first_trees_repeats_no_tree():
    forest = RandomForestRegressor(5, max_depth=3, warm_start=True, random_state=0).fit(X, Y)
    forest.estimators_ = forest.estimators_[2:]
    assert len({member.random_state for member in forest.fit(X, Y)}) == 5


def test_iterations_without_tree_for_each_class_raise(tmp_path):
    model = GradientBoostingClassifier(n_estimators=3).fit(X, THREE)
    model.estimators_ = model.estimators_[:, :2]
    with pytest.raises(ValueError, match=r"shape \(rounds, 3\).*got \(3, 2\)"):
        model.predict(X)
    with pytest.raises(ValueError, match=r"shape \(any, 3\); got .* \(3, 2\)"):
        save(model, tmp_path / "model")
