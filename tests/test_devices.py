"""Sharded rows, an active mesh and a transfer guard do not change any result."""

from contextlib import ExitStack

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxcart
from jaxcart.testing import audit

rng = np.random.default_rng(0)
X = rng.integers(0, 50, (60, 3)).astype(np.float32)
Y = X.sum(axis=1) + rng.integers(0, 9, 60).astype(np.float32)
LABELS = (np.median(Y) < Y).astype(np.int32)
WEIGHT = rng.integers(0, 3, 60).astype(np.float32)

# The placement of the rows, and whether a mesh is active. The transfer guard always is.
PLACEMENTS = {
    "numpy in a mesh": (None, True),
    "one device in a mesh": ("device", True),
    "sharded": (AxisType.Explicit, False),
    "sharded in its mesh": (AxisType.Explicit, True),
    "sharded automatically": (AxisType.Auto, True),
}

# Each scenario returns its per-row results, which must be sharded like the rows, and its others.


def run_tree(X, y, labels, weight):
    model = jaxcart.DecisionTreeRegressor(max_depth=3).fit(X, y, weight)
    others = model.score(X, y, weight), model.decision_path(X).toarray()
    return [model.predict(X), model.apply(X)], others


def run_classifier(X, y, labels, weight):
    model = jaxcart.DecisionTreeClassifier(max_depth=2).fit(X, labels)
    per_row = [model.predict(X), model.predict_proba(X), model.predict_log_proba(X)]
    return per_row, (model.score(X, labels), model.prune(max_leaf_nodes=2).tree_.threshold)


def run_cross_validation(X, y, labels, weight):
    model = jaxcart.DecisionTreeRegressorCV(max_depth=3, cv=2).fit(X, y, weight)
    scored = jaxcart.DecisionTreeRegressorCV(max_depth=2, cv=2, scoring="neg_max_error")
    return [model.predict(X)], (model.cv_scores_, scored.fit(X, y).cv_scores_)


def run_forest(X, y, labels, weight):
    model = jaxcart.RandomForestRegressor(16, max_depth=2, oob_score=True, random_state=0)
    model.fit(X, y)
    return [model.predict(X), model.apply(X)], (model.oob_score_, model.decision_path(X)[1])


def run_boosting(X, y, labels, weight):
    options = {"n_estimators": 2, "n_iter_no_change": 2, "random_state": 0}
    model = jaxcart.GradientBoostingClassifier(**options).fit(X, labels, weight)
    per_row = [model.predict(X), model.predict_proba(X), model.decision_function(X), model.apply(X)]
    return [*per_row, *model.staged_predict_proba(X)], ()


def run_to_jax(X, y, labels, weight):
    function = jaxcart.DecisionTreeRegressor(max_depth=3, device="cpu").fit(X, y, weight).to_jax()
    return [function(X), function.apply(X)], ()


def run_stacks(X, y, labels, weight):
    return [jaxcart.fit_trees(X, y, sample_weight=weight, max_depth=3)(X)], ()


def run_metrics(X, y, labels, weight):
    accumulator = jaxcart.R2Accumulator(axis=0).update(y, X).update(y, X, sample_weight=weight)
    sums = jaxcart.sums_of_squares(y, X, sample_weight=weight, axis=0)
    return [jaxcart.gini(X)], (*sums, *accumulator.result(), jaxcart.r2_score(y, labels))


def run_explanations(X, y, labels, weight):
    model = jaxcart.DecisionTreeRegressor(max_depth=3).fit(X, y, weight)
    audit(model, X, y, weight)
    rules = jaxcart.export_rules(model, X, y).values()
    counts = [column for column in rules if not isinstance(column[0], str)]
    return [], (counts, jaxcart.shap_values(model, X).values, jaxcart.split_impurities(X, y)[1])


ESTIMATOR_SCENARIOS = run_tree, run_classifier, run_cross_validation, run_forest, run_boosting


def create_mesh(axis_type):
    if jax.device_count() != 3:
        pytest.skip("needs the three CPU devices")
    return jax.make_mesh((3,), ("rows",), (axis_type,))


@pytest.mark.slow
@pytest.mark.parametrize("placement_name", PLACEMENTS)
@pytest.mark.parametrize(
    ("run_scenario", "backend"),
    [
        *(
            (run_scenario, "sequential")
            for run_scenario in (
                run_to_jax,
                run_stacks,
                run_metrics,
                run_explanations,
                *ESTIMATOR_SCENARIOS,
            )
        ),
        (run_tree, "parallel"),
        *(
            pytest.param(run_scenario, "parallel", marks=pytest.mark.slow)
            for run_scenario in ESTIMATOR_SCENARIOS[1:]
        ),
    ],
)
def test_results_match_plain_arrays(run_scenario, backend, placement_name, data_parallel):
    placement, in_mesh = PLACEMENTS[placement_name]
    mesh = create_mesh(placement if isinstance(placement, AxisType) else AxisType.Explicit)
    arrays = X, Y, LABELS, WEIGHT
    expected = run_scenario(*arrays)
    if placement is not None:
        destination = jax.devices()[0] if placement == "device" else NamedSharding(mesh, P("rows"))
        arrays = jax.device_put(arrays, destination)
    if backend == "parallel":
        data_parallel()
    with ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("disallow"))
        if in_mesh:
            stack.enter_context(jax.set_mesh(mesh))
        actual = run_scenario(*arrays)
        assert jax.sharding.get_abstract_mesh().empty != in_mesh
    for actual_array, expected_array in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_allclose(actual_array, expected_array, rtol=1e-6)
    for per_row in actual[0] if placement is not None else ():
        assert per_row.sharding.is_equivalent_to(arrays[1].sharding, per_row.ndim)


@pytest.mark.parametrize("in_mesh", [False, True])
def test_jitted_prediction_accepts_sharded_rows(in_mesh):
    mesh, model = (
        create_mesh(AxisType.Explicit),
        jaxcart.DecisionTreeRegressor(max_depth=3).fit(X, Y),
    )
    stack = jaxcart.stack_models([model, model])

    @jax.jit
    def compute_scores(stack, rows, y):
        return jaxcart.batched_r2(y, stack(rows)), abs(stack(rows) - y).max()

    rows, y = jax.device_put((X, Y), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh if in_mesh else None):
        r2, max_error = compute_scores(stack, rows, y)
    assert_allclose(r2, [model.score(X, Y)] * 2, rtol=1e-6)
    assert_allclose(max_error, abs(model.predict(X) - Y).max(), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "in_mesh"),
    [
        (AxisType.Explicit, True),
        pytest.param(AxisType.Explicit, False, marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, False, marks=pytest.mark.slow),
    ],
)
def test_jitted_fit_accepts_sharded_rows(axis_type, in_mesh):
    mesh, model = create_mesh(axis_type), jaxcart.DecisionTreeRegressor(max_depth=3).fit(X, Y)
    rows, y = jax.device_put((X, Y), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh if in_mesh else None), jax.transfer_guard("disallow"):
        fitted = jax.jit(lambda rows, y: jaxcart.fit_trees(rows, y, max_depth=3)(rows))(rows, y)
    assert_allclose(fitted, model.predict(X), rtol=1e-6)


def test_warning_reports_caller_file():
    model = jaxcart.DecisionTreeRegressor(max_depth=3).fit(pd.DataFrame(X, columns=[*"abc"]), Y)
    with pytest.warns(UserWarning, match="feature names") as caught:
        model.predict(X=X)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("spec", [P("rows"), P(None, "rows")], ids=["by model", "by sample"])
@pytest.mark.slow
def test_sharded_models_scored_with_per_model_weights(spec):
    predictions, is_included = Y + rng.random((4500, 60), np.float32), rng.random((4500, 60)) < 0.5
    sharded = jax.device_put(
        (predictions, is_included), NamedSharding(create_mesh(AxisType.Explicit), spec)
    )
    actual = jaxcart.batched_r2(Y, sharded[0], sample_weight=sharded[1])
    assert_allclose(
        actual, jaxcart.batched_r2(Y, predictions, sample_weight=is_included), rtol=1e-6
    )
