"""`max_surrogates`: the search, prediction, pruning, files, displays, exports and the audit."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    DecisionTreeRegressorCV,
    export_onnx,
    export_rules,
    export_text,
    load,
    save,
    shap_values,
    stack_models,
)
from jaxcart.growth import surrogate_search
from jaxcart.testing import audit
from tests.export.models import make_correlated_dataset

# `falling` agrees with the split on `x` in 7 rows of 8, and `rising` in 6.
SMALL = pd.DataFrame(
    {
        "x": [1.0, 2, 3, 4, 5, 6, 7, 8],
        "rising": [1.0, 1, 2, 2, 2, 2, 2, 1],
        "falling": [9.0, 9, 3, 2, 2, 3, 3, 1],
        "constant": 0.0,
    }
)
STEP = [0.0] * 3 + [1.0] * 5


X, Y = make_correlated_dataset(0)
ROWS = make_correlated_dataset(1, missing_fraction=0.4)[0]
WEIGHT = np.random.default_rng(0).integers(4, size=120)


@pytest.fixture(scope="module")
def model():
    return DecisionTreeRegressor(max_surrogates=3).fit(X, Y)


def find_leaf(tree, row):
    """Return the leaf of the encoded `row`, by the documented rule."""

    def apply_split(splits, index):
        value = row[splits.feature[index]]
        if not np.isnan(splits.threshold[index]):
            is_reversed = splits is not tree and splits.is_reversed[index]
            return None if np.isnan(value) else (value <= splits.threshold[index]) != is_reversed
        entries = slice(*splits.category_offsets[index : index + 2])
        return dict(zip(splits.category_codes[entries], splits.category_left[entries])).get(value)

    node = 0
    while not tree.is_leaf[node]:
        sides = [apply_split(tree, node)]
        if not tree.saw_missing[node]:
            sides += [apply_split(tree.surrogates, i) for i in tree.surrogates.get_indices(node)]
        goes_left = next((s for s in sides if s is not None), tree.missing_go_to_left[node])
        node = node + 1 if goes_left else tree.children_right[node]
    return node


def assert_same_surrogates(actual, expected):
    np.testing.assert_equal(vars(actual.tree_.surrogates), vars(expected.tree_.surrogates))


def test_surrogates_are_ranked_by_agreement_and_route_in_order():
    model = DecisionTreeRegressor(max_surrogates=5).fit(SMALL, STEP)
    assert export_text(model, decimals=3).splitlines()[:4] == [
        "|--- x <= 3.500",
        "|    surrogate: falling > 6.000 (agreement 0.875)",
        "|    surrogate: rising <= 1.500 (agreement 0.750)",
        "|   |--- value: 0.000",
    ]
    nan = np.nan
    rows = [[nan, 2, 9, 0], [nan, 1, 1, 0], [nan, 1, nan, 0], [nan, nan, nan, 0], [8, 1, 9, 0]]
    assert model.predict(pd.DataFrame(rows, columns=SMALL.columns)).tolist() == [0, 1, 0, 1, 1]
    assert_allclose(model.surrogate_importances_, np.array([3, 1, 2, 0]) / 6)


def test_learnt_direction_takes_precedence_over_surrogates():
    train = SMALL.assign(x=[np.nan, 2, 3, 4, 5, 6, 7, 8])
    model = DecisionTreeRegressor(max_surrogates=1).fit(train, STEP)
    assert "unused surrogate: falling" in export_text(model)
    assert model.predict(SMALL.assign(x=np.nan)).tolist() == [0] * 8


def test_default_has_no_surrogates_and_same_splits(model):
    plain = DecisionTreeRegressor().fit(X, Y)
    assert plain.tree_.surrogates is None
    assert_array_equal(plain.tree_.threshold, model.tree_.threshold)
    assert_array_equal(plain.surrogate_importances_, plain.feature_importances_)
    assert (plain.apply(ROWS) != model.apply(ROWS)).any()


@pytest.mark.parametrize("is_parallel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_apply_matches_reference_traversal(model, is_parallel, data_parallel):
    if is_parallel:
        data_parallel()
    expected = [find_leaf(model.tree_, row) for row in model.schema_.encode(ROWS)]
    assert model.apply(ROWS).tolist() == expected


@pytest.mark.slow
def test_sparse_input_equals_dense_input():
    train, rows = (table[["a", "b", "c"]].to_numpy() for table in (X, ROWS))
    dense = DecisionTreeRegressor(max_surrogates=2).fit(train, Y)
    model = clone(dense).fit(sparse.csr_array(train), Y)
    assert_same_surrogates(model, dense)
    assert_array_equal(model.apply(sparse.csr_array(rows)), dense.apply(rows))


@pytest.mark.parametrize("min_samples_leaf", [1, 4])
@pytest.mark.parametrize("weight", [None, pytest.param(WEIGHT / 7, marks=pytest.mark.slow)])
def test_audit_passes(min_samples_leaf, weight):
    model = DecisionTreeRegressor(max_surrogates=3, min_samples_leaf=min_samples_leaf)
    report = audit(model.fit(X, Y, weight), X, Y, weight)
    assert report.checked["surrogate agreement"] == len(model.tree_.surrogates) > 20


@pytest.mark.slow
def test_audit_passes_with_losses_and_class_weights():
    model = DecisionTreeClassifier(
        max_surrogates=2, loss_matrix=[[0, 1], [3, 0]], class_weight="balanced"
    )
    assert audit(model.fit(X, Y > 1), X, Y > 1).checked["surrogate agreement"]


@pytest.mark.parametrize("field", ["threshold", "agreement", "is_reversed", "category_left"])
def test_audit_rejects_changed_surrogates(model, field):
    surrogates, changed = model.tree_.surrogates, copy.copy(model)
    array = getattr(surrogates, field)
    surrogates = replace(surrogates, **{field: ~array if array.dtype == bool else array * 0.999})
    changed.tree_ = replace(model.tree_, surrogates=surrogates)
    with pytest.raises(AssertionError, match="surrogate"):
        audit(changed, X, Y)


@pytest.mark.slow
def test_weights_equal_copies_in_any_row_order():
    weighted = DecisionTreeRegressor(max_surrogates=3).fit(X, Y, WEIGHT)
    rows = np.random.default_rng(0).permutation(np.arange(120).repeat(WEIGHT))
    assert_same_surrogates(clone(weighted).fit(X.iloc[rows], Y[rows]), weighted)


def test_block_size_and_threads_do_not_change_surrogates(model, monkeypatch):
    monkeypatch.setattr(surrogate_search, "BLOCK_ELEMENTS", 1)
    assert_same_surrogates(clone(model).set_params(n_jobs=2).fit(X, Y), model)


def test_pruning_equals_fit_at_same_alpha(model):
    assert_same_surrogates(
        model.prune(ccp_alpha=0.05), clone(model).set_params(ccp_alpha=0.05).fit(X, Y)
    )
    assert model.prune(max_leaf_nodes=1).tree_.surrogates is None
    assert clone(model).fit(X, 0 * Y).tree_.surrogates is None


@pytest.mark.slow
def test_cross_validation_routes_test_rows_by_surrogates():
    table, y = pd.concat([X, ROWS]), np.append(Y, make_correlated_dataset(1)[1])
    search = DecisionTreeRegressorCV(max_surrogates=3, cv=[(range(120), range(120, 240))])
    fold_model = DecisionTreeRegressor(max_surrogates=3).fit(X, Y)
    assert_allclose(search.fit(table, y).cv_scores_[0], fold_model.score(ROWS, y[120:]))
    assert search.surrogate_importances_.all()


def test_saved_model_follows_surrogates(model, tmp_path):
    save(model, tmp_path / "model")
    for restored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(restored.apply(ROWS), model.apply(ROWS))
        assert not restored.tree_.surrogates.threshold.flags.writeable


@pytest.mark.parametrize("field", ["node", "feature", "category_codes", "category_offsets"])
def test_out_of_range_surrogate_index_is_not_saved(model, field, tmp_path):
    surrogates, changed = model.tree_.surrogates, copy.copy(model)
    surrogates = replace(surrogates, **{field: getattr(surrogates, field) + 1000})
    changed.tree_ = replace(model.tree_, surrogates=surrogates)
    with pytest.raises(ValueError, match=f"surrogates.*{field}"):
        save(changed, tmp_path / "model")


@pytest.mark.slow
def test_jax_model_follows_surrogates(model):
    import jax

    function, plain = model.to_jax(ROWS), DecisionTreeRegressor().fit(X, Y)
    assert_array_equal(jax.jit(function.apply)(function.encode(ROWS)), model.apply(ROWS))
    assert_allclose(stack_models([plain, model])(ROWS), [plain.predict(ROWS), model.predict(ROWS)])


def test_exports_without_surrogates_raise():
    model = DecisionTreeRegressor(max_surrogates=1).fit(SMALL, STEP)
    with pytest.raises(ValueError, match="surrogate"):
        export_onnx(model)
    with pytest.raises(ValueError, match=r"surrogate.*allow_lossy"):
        model.to_sklearn()
    assert model.to_sklearn(allow_lossy=True).predict(SMALL).tolist() == STEP
    assert export_rules(model, SMALL)["observed_rows"] == [3, 5]
    for describe_rows in export_rules, shap_values:
        with pytest.raises(ValueError, match=r"Row 0 of X.*surrogate"):
            describe_rows(model, SMALL.assign(x=np.nan))
