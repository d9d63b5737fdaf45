"""A sparse `X` gives the results of its dense copy, in every method that takes `X`."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

import jaxcart
from jaxcart.estimators.tasks import TaskContext
from jaxcart.inputs.dataset import read_dataset
from jaxcart.testing import audit, audit_tree
from jaxcart.testing.oracle import search

N_ROWS, N_FEATURES = 120, 12
WIDE_FEATURE_COUNT = 100_000


def make_dataset():
    """Return mostly zeros, with negative values and NaN, and a target of several features."""
    generator = np.random.default_rng(0)
    shape = N_ROWS, N_FEATURES
    X = generator.integers(-2, 6, shape) * (generator.random(shape) < 0.3) / 10
    y = X[:, :6] @ np.arange(1, 7) + generator.normal(0, 0.1, N_ROWS)
    X[::7, 3] = np.nan
    return X, y


DENSE, Y = make_dataset()
SPARSE, LABELS = sparse.csr_array(DENSE), np.digitize(Y, [0.1, 1.5])


def get_trees(model):
    return [member.tree_ for member in np.ravel(getattr(model, "estimators_", [model]))]


def assert_same_trees(actual, expected):
    for actual_tree, expected_tree in zip(get_trees(actual), get_trees(expected), strict=True):
        for name in "feature", "threshold", "missing_go_to_left", "n_node_samples", "saw_missing":
            assert_array_equal(getattr(actual_tree, name), getattr(expected_tree, name), name)
        assert_allclose(actual_tree.value, expected_tree.value, rtol=1e-12, atol=1e-14)


def fit_sparse_and_dense(model, y):
    actual, expected = clone(model).fit(SPARSE, y), clone(model).fit(DENSE, y)
    assert_same_trees(actual, expected)
    return actual, expected


def assert_same_predictions(model, y):
    methods = "predict", "predict_proba", "predict_log_proba", "decision_function", "apply"
    for method in (getattr(model, name) for name in methods if hasattr(model, name)):
        assert_array_equal(method(SPARSE), method(DENSE), strict=True)
    assert model.score(SPARSE, y) == model.score(DENSE, y)


@pytest.fixture(scope="module")
def tree_model():
    return jaxcart.DecisionTreeRegressor().fit(DENSE, Y)


def test_tree_matches_dense():
    model, _ = fit_sparse_and_dense(jaxcart.DecisionTreeRegressor(), Y)
    assert_same_predictions(model, Y)
    assert_array_equal(model.decision_path(SPARSE).toarray(), model.decision_path(DENSE).toarray())
    assert audit(model, SPARSE, Y).checked["best split"] == model.get_n_leaves() - 1
    assert audit_tree(model.tree_, SPARSE, Y, criterion="squared_error").checked["best split"]


@pytest.mark.slow
@pytest.mark.parametrize("scoring", [None, "explained_variance"])
def test_cross_validation_matches_dense(scoring):
    rows = np.arange(N_ROWS)
    cv = [(rows[40:], rows[:40]), (rows[:80].repeat(2), rows[80:])]  # the second copies its rows
    model = jaxcart.DecisionTreeRegressorCV(cv=cv, scoring=scoring, min_samples_leaf=8)
    actual, expected = fit_sparse_and_dense(model, Y)
    assert_allclose(actual.cv_scores_, expected.cv_scores_, atol=1e-12)
    assert_same_predictions(actual, Y)


@pytest.mark.slow
def test_forest_with_warm_start_and_oob_score_matches_dense():
    model = jaxcart.RandomForestClassifier(20, oob_score=True, warm_start=True, random_state=0)
    actual, expected = fit_sparse_and_dense(model, LABELS)
    actual.set_params(n_estimators=24).fit(SPARSE.tocoo(), LABELS)
    expected.set_params(n_estimators=24).fit(DENSE, LABELS)
    assert_same_trees(actual, expected)
    assert_array_equal(actual.oob_decision_function_, expected.oob_decision_function_)
    assert_same_predictions(actual, LABELS)
    assert (actual.decision_path(SPARSE)[0] != expected.decision_path(DENSE)[0]).nnz == 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"subsample": 0.7, "n_iter_no_change": 9}])
def test_boosting_with_warm_start_matches_dense(options):
    model = jaxcart.GradientBoostingClassifier(n_estimators=3, warm_start=True, random_state=0)
    actual, expected = fit_sparse_and_dense(model.set_params(**options), LABELS)
    actual.set_params(n_estimators=5).fit(SPARSE, LABELS)
    expected.set_params(n_estimators=5).fit(DENSE, LABELS)
    assert_same_trees(actual, expected)
    assert_allclose(actual.train_score_, expected.train_score_, rtol=1e-12)
    assert_same_predictions(actual, LABELS)
    stages = (list(actual.staged_predict_proba(X)) for X in (SPARSE, DENSE))
    assert_array_equal(*stages)
    assert audit(actual, SPARSE, LABELS).checked["best split"]


@pytest.mark.slow
def test_boosting_init_receives_sparse_rows():
    class SparseOnlyRegression(LinearRegression):
        def fit(self, X, y):
            assert sparse.issparse(X) and X.shape == (108, N_FEATURES)
            return super().fit(X.toarray(), y)

    X = sparse.coo_matrix(np.nan_to_num(DENSE))
    model = jaxcart.GradientBoostingRegressor(n_estimators=3, n_iter_no_change=9, random_state=0)
    actual = clone(model).set_params(init=SparseOnlyRegression()).fit(X, Y)
    expected = model.set_params(init=LinearRegression()).fit(X.toarray(), Y)
    assert_allclose(actual.predict(X), expected.predict(X.toarray()), atol=1e-9)


@pytest.mark.slow
def test_accelerator_prediction_matches_dense(tree_model, data_parallel):
    expected = tree_model.predict(DENSE)
    data_parallel()
    assert_array_equal(tree_model.predict(SPARSE), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jaxcart.DecisionTreeRegressor(categorical_features=[3, 4], max_surrogates=2),
        jaxcart.GradientBoostingRegressor(n_estimators=3, categorical_features=[3, 4]),
        jaxcart.RandomForestRegressor(2, criterion="absolute_error", random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_categorical_features_and_absolute_error_match_dense(model):
    actual, _ = fit_sparse_and_dense(model, Y)
    assert_same_predictions(actual, Y)
    assert audit(actual, SPARSE, Y).checked == audit(actual, DENSE, Y).checked


def test_several_cpu_devices_keep_matrix_sparse(tree_model, monkeypatch):
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    model = jaxcart.DecisionTreeRegressor(device=jax.devices("cpu")[:2]).fit(SPARSE, Y)
    assert_same_trees(model, tree_model)


def test_audit_with_evicted_candidates_detects_suboptimal_split(monkeypatch):
    monkeypatch.setattr(search, "MAX_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(search, "MAX_CACHED_SETS", 1)
    model = jaxcart.DecisionTreeRegressor(max_depth=2).fit(DENSE, Y)
    assert audit(model, SPARSE, Y).checked["best split"] == 3
    rows = DENSE.copy()
    rows[:, 11] = Y * (Y > 1)
    with pytest.raises(AssertionError, match="best split"):
        audit(model, sparse.csr_array(rows), Y)


@pytest.mark.slow
def test_split_impurities_match_dense():
    actual, expected = (
        jaxcart.split_impurities(X[:, 4:], Y, "squared_error") for X in (SPARSE, DENSE)
    )
    assert_array_equal(actual, expected)


def test_task_context_pickles_and_measures_sparse_matrix(tree_model):
    context = TaskContext(tree_model, read_dataset(SPARSE, Y, classify=False))
    assert_array_equal(pickle.loads(pickle.dumps(context)).data.X.toarray(), DENSE)
    assert SPARSE.data.nbytes < context.__sizeof__() < DENSE.nbytes


def test_export_rules_match_dense(tree_model):
    rows = DENSE * 1.499  # close to the thresholds, which then need more decimals
    rows[0, :] = np.nan
    actual, expected = (
        jaxcart.export_rules(tree_model, X, decimals=0) for X in (sparse.csr_array(rows), rows)
    )
    assert actual == expected
    assert actual["rule"] != jaxcart.export_rules(tree_model, decimals=0)["rule"]


@pytest.mark.slow
def test_shap_values_match_dense(tree_model):
    actual, expected = (jaxcart.shap_values(tree_model, X) for X in (SPARSE, DENSE))
    assert_array_equal(actual.values, expected.values)


@pytest.mark.slow
def test_jax_model_matches_dense(tree_model):
    model, expected = tree_model.to_jax(SPARSE), tree_model.apply(DENSE)
    assert_array_equal(model.apply(SPARSE.tocsc()), expected)
    assert_array_equal(jax.jit(lambda: model.apply(SPARSE))(), expected)
    assert_array_equal(model.encode(SPARSE), DENSE, strict=True)


@pytest.mark.slow
def test_fit_trees_matches_dense():
    actual, expected = (jaxcart.fit_trees(X, Y, max_depth=3) for X in (SPARSE, DENSE))
    assert_array_equal(actual(DENSE), expected(DENSE))
    assert audit(actual, SPARSE, Y).checked["best split"]


def test_to_sklearn_checks_sparse_rows():
    model = jaxcart.DecisionTreeRegressor().fit([[0.0], [1.0]], [0, 1])
    rows = sparse.csr_array([[0.0], [0.5 + 1e-12]])
    assert_array_equal(model.to_sklearn(rows).predict(rows), [0, 1])
    with pytest.raises(ValueError, match=r"is 0\.500000000001 in row 2 of X"):
        model.to_sklearn(sparse.csr_array([[0.0], [0.5], [0.5 + 1e-12]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jaxcart.DecisionTreeRegressorCV(cv=2),
        jaxcart.RandomForestRegressor(2, random_state=0),
        jaxcart.GradientBoostingRegressor(n_estimators=2, learning_rate=1, subsample=0.9),
        jaxcart.DecisionTreeRegressor(criterion="absolute_error", categorical_features=[99_100]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_matrix_too_large_for_dense_copy_fits_and_predicts(model):
    n_rows = 200_000  # a dense copy would take 149 GiB
    rows = np.arange(0, n_rows, 100)
    X = sparse.coo_array((rows % 3, (rows, rows % 700 + 99_000)), (n_rows, WIDE_FEATURE_COUNT))
    y = X[:, 99_100].toarray() + 3.0 * X[:, 99_600].toarray()
    assert clone(model).fit(X, y).score(X, y) > 0.99


@pytest.mark.slow
def test_matrix_too_large_for_dense_copy_is_audited():
    shape, rows = (20_000, 10**6), np.arange(0, 20_000, 100)  # a dense copy would take 149 GiB
    X = sparse.coo_array((rows % 3, (rows, rows % 700 + 99_000)), shape).tocsr()
    y = X[:, 99_100].toarray()
    model = jaxcart.DecisionTreeRegressor().fit(X, y)
    assert audit(model, X, y).checked["best split"] == 2
