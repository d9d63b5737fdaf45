"""`loss_matrix`: altered priors, predictions of least expected loss, scores and exports."""

import pickle
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import StratifiedKFold

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeClassifierCV,
    export_onnx,
    export_rules,
    export_sql,
    export_text,
    load,
    save,
    stack_models,
)
from jaxcart.testing import audit
from tests.export.databases import evaluate_sql

SEPALS, SPECIES = load_iris(return_X_y=True)
SEPALS = SEPALS[:, :2]
LOSS = np.array([[0, 1, 1], [1, 0, 5], [2, 1, 0]])
WEIGHT = np.random.default_rng(0).integers(4, size=150) / 3


def fit_iris(sample_weight=None, **parameters):
    model = DecisionTreeClassifier(loss_matrix=LOSS, max_depth=3, min_samples_leaf=7)
    return model.set_params(**parameters).fit(SEPALS, SPECIES, sample_weight)


def test_leaf_predicts_least_expected_loss_and_keeps_frequencies():
    model = DecisionTreeClassifier(loss_matrix=[[0, 4], [1, 0]])
    model.fit([[0]] * 4, ["bad", "good", "good", "good"])
    assert model.predict([[0]]).tolist() == ["bad"]
    assert model.predict_proba([[0]]).tolist() == [[0.25, 0.75]]
    assert export_text(model, show_weights=True) == "|--- weights: [1, 3] class: bad\n"
    assert export_rules(model)["probability"] == [0.25]


def test_tied_losses_predict_first_class():
    model = DecisionTreeClassifier(loss_matrix=[[0, 0.3], [0.1, 0]]).fit([[0]] * 4, [0, 1, 1, 1])
    assert model.predict([[0]]).tolist() == [0]


def test_splits_and_pruning_path_equal_those_of_row_sums_as_class_weights():
    models = fit_iris(), fit_iris(loss_matrix=None, class_weight={0: 2, 1: 6, 2: 3})
    assert_array_equal(*(model.tree_.threshold for model in models))
    paths = [model.cost_complexity_pruning_path(SEPALS, SPECIES) for model in models]
    for name in "ccp_alphas", "impurities":
        assert_allclose(paths[0][name], paths[1][name], rtol=1e-12)


def test_row_order_does_not_change_values():
    order = np.random.default_rng(1).permutation(150)
    model = fit_iris(WEIGHT)
    shuffled = clone(model).fit(SEPALS[order], SPECIES[order], WEIGHT[order])
    assert_array_equal(shuffled.tree_.value, model.tree_.value)


def test_later_change_of_matrix_does_not_change_predictions():
    matrix = LOSS.astype(float)
    model = fit_iris(loss_matrix=matrix)
    matrix[:] = 1 - np.eye(3)
    assert_array_equal(model.prune(ccp_alpha=1e-9).predict(SEPALS), fit_iris().predict(SEPALS))


@pytest.mark.parametrize(
    "parameters",
    [{}, {"class_weight": "balanced", "ccp_alpha": 0.01}, {"chi2_alpha": 0.01, "max_depth": None}],
)
def test_audit_passes(parameters):
    model = fit_iris(WEIGHT, **parameters)
    assert audit(model, SEPALS, SPECIES, WEIGHT).checked["least loss"] == model.get_n_leaves()


@pytest.mark.slow
def test_monotonic_cst_holds_for_restored_fractions():
    model = DecisionTreeClassifier(loss_matrix=[[0, 1], [7, 0]], monotonic_cst=[1, 0])
    audit(model.fit(SEPALS, SPECIES == 2), SEPALS, SPECIES == 2)
    rows = np.column_stack([np.linspace(4, 8, 100), np.full(100, 3.0)])
    assert (np.diff(model.predict_proba(rows)[:, 1]) >= 0).all()


def test_audit_rejects_majority_predictions_and_other_matrix():
    model = fit_iris()
    model.tree_ = replace(model.tree_, loss_matrix=None)
    with pytest.raises(AssertionError, match="least loss"):
        audit(model, SEPALS, SPECIES)
    with pytest.raises(AssertionError, match="best split"):
        audit(fit_iris().set_params(loss_matrix=LOSS.T), SEPALS, SPECIES)


def test_cross_validation_scores_negated_mean_loss():
    search = DecisionTreeClassifierCV(loss_matrix=LOSS, max_depth=3, cv=3).fit(SEPALS, SPECIES)
    for fold, (train, test) in enumerate(StratifiedKFold(3).split(SEPALS, SPECIES)):
        model = DecisionTreeClassifier(loss_matrix=LOSS, max_depth=3)
        model.fit(SEPALS[train], SPECIES[train])
        subtrees = (model.prune(ccp_alpha=alpha) for alpha in search.cv_alphas_)
        losses = [LOSS[SPECIES[test], tree.predict(SEPALS[test])].mean() for tree in subtrees]
        assert_allclose(-search.cv_scores_[:, fold], losses)
    assert audit(search, SEPALS, SPECIES).checked["least loss"]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0, -1], [1, 0]], r"loss_matrix\[0, 1\].*predicting 'b' for a true 'a'.*got -1"),
        ([[0, 1], [np.nan, 0]], r"loss_matrix\[1, 0\].*finite.*got nan"),
        ([[0, 1], ["2", 0]], r"loss_matrix\[1, 0\].*got '2'"),
        ([[0, 1], [1, 2]], r"loss_matrix\[1, 1\].*must be 0; got 2"),
        ([[0, 1], [0, 0]], r"loss_matrix\[1\].*true 'b'.*positive"),
        ([[0, 1], [1]], r"shape \(2, 2\).*got \(2,\)"),
        (LOSS, r"shape \(2, 2\).*\['a', 'b'\]; got \(3, 3\)"),
        (pd.DataFrame([[0, 1], [2, 0]], ["b", "a"], ["b", "a"]), "order of classes_"),
    ],
)
def test_malformed_matrix_raises_and_names_entry(matrix, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeClassifier(loss_matrix=matrix).fit([[0], [1]], ["a", "b"])


def test_several_outputs_raise():
    with pytest.raises(ValueError, match="one output; got 2"):
        DecisionTreeClassifier(loss_matrix=[[0, 1], [1, 0]]).fit([[0], [1]], [[0, 1], [1, 0]])


def test_saved_model_predicts_least_loss(tmp_path):
    model = fit_iris()
    save(model, tmp_path / "model")
    for restored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(restored.predict(SEPALS), model.predict(SEPALS))


@pytest.mark.slow
def test_exports_predict_least_loss():
    import jax
    import onnxruntime

    model, plain = fit_iris(), fit_iris(loss_matrix=None)
    expected = model.predict(SEPALS)
    assert (expected != model.predict_proba(SEPALS).argmax(axis=1)).any()
    assert_array_equal(jax.jit(model.to_jax())(SEPALS), expected)
    assert_array_equal(stack_models([plain, model])(SEPALS), [plain.predict(SEPALS), expected])
    session = onnxruntime.InferenceSession(export_onnx(model).SerializeToString())
    assert_array_equal(session.run(["label"], {"X": SEPALS})[0], expected)
    query, frame = export_sql(model, "sqlite"), pd.DataFrame(SEPALS).add_prefix("feature_")
    with closing(sqlite3.connect(":memory:")) as database:
        assert_array_equal(evaluate_sql("sqlite", database, query, frame), expected)
    with pytest.raises(ValueError, match=r"loss_matrix.*allow_lossy"):
        model.to_sklearn()
    lossy = model.to_sklearn(allow_lossy=True)
    assert_allclose(lossy.predict_proba(SEPALS), model.predict_proba(SEPALS))


@pytest.mark.slow
def test_sparse_input_equals_dense_input():
    model = clone(fit_iris()).fit(sparse.csr_array(SEPALS), SPECIES)
    assert_array_equal(model.tree_.value, fit_iris().tree_.value)
