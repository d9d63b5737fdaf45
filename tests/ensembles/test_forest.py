"""Forests: agreement with scikit-learn, sampling, out-of-bag scores and warm starts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, ensemble
from sklearn.base import clone
from sklearn.metrics import f1_score, mean_absolute_error

import jaxcart
from jaxcart import DecisionTreeClassifier, RandomForestClassifier, RandomForestRegressor
from tests.ensembles.tables import COUNTS, THREE, TWO, X, Y, assert_same_members, mark_slow


def create_regressor(n_estimators=6, **parameters):
    """Return a small, seeded regression forest."""
    return RandomForestRegressor(n_estimators, **{"random_state": 0, **parameters})


def create_classifier(n_estimators=6, **parameters):
    """Return a small, seeded classification forest."""
    return RandomForestClassifier(n_estimators, **{"random_state": 0, **parameters})


@pytest.mark.parametrize(
    ("parameters", "weight"),
    [
        ({}, None),
        ({"max_samples": 0.7}, None),
        ({"max_samples": 0.5}, COUNTS + 1),
        ({"max_samples": 300, "ccp_alpha": 0.05}, None),
        ({"min_samples_leaf": 0.05}, None),
    ],
)
def test_forest_without_ties_matches_sklearn(parameters, weight):
    parameters = {"min_samples_leaf": 10, "oob_score": True, "random_state": 3, **parameters}
    actual = RandomForestRegressor(40, **parameters).fit(X, Y, weight)
    reference = ensemble.RandomForestRegressor(40, **parameters).fit(X, Y, weight)
    assert_array_equal(actual.estimators_samples_, reference.estimators_samples_)
    assert_array_equal(actual.apply(X), reference.apply(X))
    assert_allclose(actual.predict(X), reference.predict(X))
    assert_allclose(actual.oob_prediction_, reference.oob_prediction_)
    assert_allclose(actual.oob_score_, reference.oob_score_)
    assert_allclose(actual.feature_importances_, reference.feature_importances_)
    (paths, starts), (expected, expected_starts) = (
        actual.decision_path(X),
        reference.decision_path(X),
    )
    assert_array_equal(starts, expected_starts)
    assert (paths != expected).nnz == 0


def test_forest_depends_only_on_seed():
    serial = create_classifier(n_jobs=1).fit(X, THREE)
    assert_same_members(serial, create_classifier(n_jobs=3).fit(X, THREE))
    assert_same_members(
        serial, create_classifier(random_state=np.random.RandomState(0)).fit(X, THREE)
    )
    other = create_classifier(random_state=1).fit(X, THREE)
    assert not np.array_equal(serial.predict_proba(X), other.predict_proba(X))


def test_members_have_all_classes_of_forest():
    labels = np.array(["low", "middle", "top"])[THREE]
    labels[0] = "one"
    forest = create_classifier(max_depth=3).fit(X, labels)
    assert any(0 not in rows for rows in forest.estimators_samples_)
    for member in forest:
        assert type(member) is DecisionTreeClassifier
        assert member.max_depth == 3
        assert_array_equal(member.classes_, forest.classes_)
    proba = np.mean([member.predict_proba(X) for member in forest], axis=0)
    assert_allclose(forest.predict_proba(X), proba)
    assert_allclose(np.exp(forest.predict_log_proba(X)), proba)
    assert_array_equal(forest.predict(X), forest.classes_[proba.argmax(axis=1)])


def test_duplicate_features_have_equal_importance():
    forest = create_regressor(60, max_depth=3).fit(np.repeat(X[:, :1], 3, axis=1), Y)
    assert_allclose(forest.feature_importances_, 1 / 3, atol=0.15)


@pytest.mark.parametrize("parameters", [{}, {"max_samples": 0.6}, {"bootstrap": False}])
def test_zero_weight_equals_removing_row(parameters):
    is_nonzero = COUNTS > 0
    weighted = create_regressor(**parameters).fit(X, Y, COUNTS)
    assert_same_members(
        weighted,
        create_regressor(**parameters).fit(X[is_nonzero], Y[is_nonzero], COUNTS[is_nonzero]),
    )
    assert is_nonzero[np.concatenate(weighted.estimators_samples_)].all()


@pytest.mark.parametrize("max_samples", [None, 7, 5000])
def test_members_grow_on_reported_samples_with_uneven_weights(max_samples):
    # Weights of 1e-20 leave the cumulative sum unchanged.
    weight = np.random.default_rng(0).choice([0, 1e-20, 0.01, 0.7, 30], size=len(Y))
    forest = create_regressor(max_samples=max_samples).fit(X, Y, weight)
    for member, rows in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        tree = member.tree_
        expected = np.bincount(member.apply(X[rows]), minlength=tree.node_count)
        assert_array_equal(tree.weighted_n_node_samples[tree.is_leaf], expected[tree.is_leaf])


def test_equal_weights_match_unweighted():
    assert_same_members(
        create_regressor().fit(X, Y), create_regressor().fit(X, Y, np.full(240, 0.3))
    )


def test_mutating_weights_after_fit_keeps_samples():
    weight = COUNTS.copy()
    forest = create_regressor().fit(X, Y, weight)
    samples = forest.estimators_samples_
    weight[:100] = 0
    assert_array_equal(forest.estimators_samples_, samples)


@pytest.mark.slow
def test_class_weight_sets_root_probabilities():
    is_rare = (Y > 3).astype(int)

    def get_root_probabilities(class_weight):
        forest = create_classifier(20, class_weight=class_weight, max_depth=1).fit(X, is_rare)
        return np.array([member.tree_.value[0, 0, 1] for member in forest])

    assert get_root_probabilities(None).mean() == pytest.approx(is_rare.mean(), abs=0.03)
    assert_allclose(get_root_probabilities("balanced_subsample"), 0.5)
    assert get_root_probabilities("balanced").mean() == pytest.approx(0.5, abs=0.03)
    assert get_root_probabilities("balanced").std() > 0.01
    assert not get_root_probabilities({0: 1, 1: 0}).any()


def test_oob_probabilities_and_score_match_definition():
    labels = np.array(["no", "yes"])[TWO]
    forest = create_classifier(35, oob_score=True).fit(X, labels)
    is_out_of_bag = np.array(
        [~np.isin(np.arange(240), rows) for rows in forest.estimators_samples_]
    )
    votes = np.array([member.predict_proba(X) for member in forest]) * is_out_of_bag[:, :, None]
    proba = votes.sum(axis=0) / is_out_of_bag.sum(axis=0)[:, None]
    assert_allclose(forest.oob_decision_function_, proba)
    assert forest.oob_score_ == (proba.argmax(axis=1) == TWO).mean() < forest.score(X, labels)

    forest.set_params(oob_score=lambda y, p: f1_score(y, p, pos_label="yes")).fit(X, labels)
    assert forest.oob_score_ == f1_score(TWO, proba.argmax(axis=1))
    assert not hasattr(forest.set_params(oob_score=False).fit(X, labels), "oob_score_")


def test_oob_score_skips_rows_in_every_sample():
    with pytest.warns(UserWarning, match="no out-of-bag prediction"):
        forest = create_regressor(1, oob_score=mean_absolute_error).fit(X, Y)
    is_in_bag = np.isin(np.arange(240), forest.estimators_samples_[0])
    assert_array_equal(np.isnan(forest.oob_prediction_), is_in_bag)
    assert_allclose(forest.oob_score_, np.abs(forest.predict(X) - Y)[~is_in_bag].mean())


@pytest.mark.parametrize("weight_source", ["class_weight", "sample_weight"])
def test_oob_score_of_class_in_every_sample_uses_extra_folds(weight_source):
    is_rare = np.arange(240) < 6  # independent of X: only a tree grown on them predicts them
    weight, class_weight = (
        (None, "balanced") if weight_source == "class_weight" else (1 + 39 * is_rare, None)
    )
    forest = create_classifier(30, oob_score=True, class_weight=class_weight).fit(
        X, is_rare, weight
    )
    assert all(np.isin(range(6), rows).all() for rows in forest.estimators_samples_)
    assert forest.predict(X)[is_rare].all()
    assert (forest.oob_decision_function_[is_rare, 1] < 0.5).all()
    assert forest.oob_score_ == (forest.oob_decision_function_.argmax(axis=1) == is_rare).mean()
    assert_same_members(
        forest, create_classifier(30, class_weight=class_weight).fit(X, is_rare, weight)
    )


def test_oob_score_of_separable_rare_class_is_perfect():
    is_rare = np.arange(240) < 6
    forest = create_classifier(30, oob_score=True, class_weight="balanced")
    assert forest.fit(X + 20 * is_rare[:, None], is_rare).oob_score_ == 1
    assert np.isfinite(forest.oob_decision_function_).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ExtraTreesRegressor", mark_slow("ExtraTreesClassifier")])
def test_extra_trees_match_sklearn_defaults_and_score(name):
    y = Y if "Regressor" in name else THREE
    actual, reference = (
        getattr(library, name)(30, random_state=0) for library in (jaxcart, ensemble)
    )
    differing = {k for k, v in reference.get_params().items() if clone(actual).get_params()[k] != v}
    assert differing <= {"categorical_features"}
    scores = [model.fit(X[:160], y[:160]).score(X[160:], y[160:]) for model in (actual, reference)]
    assert scores[0] == pytest.approx(scores[1], abs=0.08)
    assert {member.splitter for member in actual} == {actual.estimator.splitter} == {"random"}
    assert len({member.tree_.threshold[0] for member in actual}) == 30
    assert {member.tree_.n_node_samples[0] for member in actual} == {160}
    assert type(actual.to_sklearn()) is type(reference)
    for converted in actual.to_sklearn(), actual.to_jax():
        assert_allclose(converted.predict(X), actual.predict(X), atol=1e-5)


def test_decision_path_follows_sparse_interface():
    forest = create_regressor().fit(X, Y)
    for interface, kind in ("spmatrix", sparse.csr_matrix), ("sparray", sparse.csr_array):
        with config_context(sparse_interface=interface):
            assert type(forest.decision_path(X)[0]) is type(forest[0].decision_path(X)) is kind


@pytest.mark.slow
def test_multi_output_classifier_has_sklearn_shapes():
    labels = np.stack([TWO, THREE], axis=1)
    forest = create_classifier(35, oob_score=True).fit(X, labels)
    assert [proba.shape for proba in forest.predict_proba(X)] == [(240, 2), (240, 3)]
    assert forest.oob_decision_function_.shape == (240, 3, 2)
    assert 0.5 < forest.oob_score_ < 0.95 < (forest.predict(X) == labels).mean()


def test_warm_start_matches_single_fit():
    forest = create_classifier(2, warm_start=True).fit(X, THREE)
    first = forest[0]
    assert_same_members(
        forest.set_params(n_estimators=6).fit(X, THREE), create_classifier().fit(X, THREE)
    )
    assert forest[0] is first
    with pytest.warns(UserWarning, match="grows no trees"):
        forest.set_params(oob_score=False).fit(X, THREE)

    forest.set_params(n_estimators=7).fit(X[THREE > 0], THREE[THREE > 0])
    assert_array_equal(forest[-1].classes_, [0, 1, 2])
    assert set(forest[-1].predict(X)) == {1, 2}
    with pytest.raises(ValueError, match=r"new ones: \[3\]"):
        forest.set_params(n_estimators=8).fit(X, THREE + 1)


@pytest.mark.slow
def test_poisson_with_all_zero_sample_is_finite():
    y = (np.arange(240) == 0).astype(float)
    forest = create_regressor(criterion="poisson").fit(X, y)
    assert any(0 not in rows for rows in forest.estimators_samples_)
    assert np.isfinite(forest.predict(X)).all()
    assert np.isfinite(forest.feature_importances_).all()


def test_fractional_max_samples_handles_extreme_weights():
    for weight in 1 / 240, 0.3:
        weighted = create_regressor(max_samples=0.5).fit(X, Y, np.full(240, weight))
        assert_same_members(weighted, create_regressor(max_samples=0.5).fit(X, Y))
    with pytest.raises(MemoryError, match="max_samples"):
        create_regressor(max_samples=0.5).fit(X, Y, np.full(240, 1e12))


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_samples": 0},
        {"max_samples": np.inf},
        {"max_samples": 0.5, "bootstrap": False},
        {"oob_score": True, "bootstrap": False},
        {"oob_score": "yes"},
        {"class_weight": "even"},
        {"criterion": "poisson"},
    ],
    ids=str,
)
def test_invalid_parameter_error_names_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        create_classifier(**parameters).fit(X, TWO)
