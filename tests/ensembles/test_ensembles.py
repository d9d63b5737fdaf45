"""The behaviour that forests and boosting share."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, ensemble
from sklearn.base import clone, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import jaxcart
from jaxcart.growth.grower import TreeGrower
from jaxcart.growth.strategy import override_strategy
from jaxcart.protocols import get_constraints
from jaxcart.tree import cpu_traversal, traversal
from tests.ensembles.tables import (
    FRAME,
    PRICE,
    THREE,
    X,
    Y,
    assert_same_members,
    get_members,
    get_trees,
    mark_slow,
)

NAMES = [
    "RandomForestClassifier",
    "RandomForestRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
]
MODELS = [getattr(jaxcart, name)(n_estimators=5, random_state=0) for name in NAMES]
for_each_regressor = pytest.mark.parametrize("model", MODELS[1::2], ids=NAMES[1::2], indirect=True)


@pytest.fixture(params=MODELS, ids=NAMES)
def model(request):
    """Return each kind of ensemble, unfitted."""
    return clone(request.param)


@pytest.fixture
def y(model):
    """Return targets of the kind that `model` predicts."""
    return THREE if is_classifier(model) else Y


def predict_floats(model, X):
    """Return the probabilities of a classifier for `X`, or the predictions of a regressor."""
    return getattr(model, "predict_proba", model.predict)(X)


def list_expected_failures(model):
    """Return the reason for each estimator check that `model` cannot pass, by check name."""
    reason = "With a bootstrap, weights and duplicate rows are equal only in distribution."
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(names, reason) if getattr(model, "bootstrap", False) else {}


def parametrize_estimator_checks(models):
    """Return a decorator that runs scikit-learn's estimator checks on each of `models`."""
    models = [clone(model).set_params(n_jobs=1) for model in models]
    return parametrize_with_checks(models, expected_failed_checks=list_expected_failures)


@parametrize_estimator_checks(MODELS[2:])
def test_boosting_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_estimator_checks(MODELS[:2])
def test_forest_passes_estimator_checks(estimator, check):
    check(estimator)


def test_ensemble_passes_column_name_checks(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


def test_parameters_and_defaults_match_sklearn(model):
    actual = type(model)().get_params()
    expected = getattr(ensemble, type(model).__name__)().get_params()
    if hasattr(model, "predict_quantiles"):
        assert actual.pop("store_targets") is False
    if name := type(model).__name__.partition("GradientBoosting")[2]:
        defaults = getattr(ensemble, f"HistGradientBoosting{name}")().get_params()
        shared = defaults.keys() & {"class_weight", "l2_regularization", "monotonic_cst"}
        expected |= {key: defaults[key] for key in shared}
    assert actual.keys() == expected.keys() | {"categorical_features", "device", "n_jobs"}
    assert actual.keys() - get_constraints(model).keys() <= {
        "categorical_features",
        "device",
        "monotonic_cst",
    }
    differing = {name for name, default in expected.items() if actual[name] != default}
    assert differing <= {"categorical_features", "criterion"}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_generalization_score_matches_sklearn(name):
    load = datasets.load_breast_cancer if "Classifier" in name else datasets.load_diabetes
    X_train, X_test, y_train, y_test = train_test_split(
        *load(return_X_y=True), train_size=240, random_state=0
    )

    sampling = {"RandomForestClassifier": {"max_features": 0.25}, "RandomForestRegressor": {}}

    def compute_test_score(library, seed):
        parameters = sampling.get(name, {"subsample": 0.7})
        model = getattr(library, name)(n_estimators=30, random_state=seed, **parameters)
        return model.fit(X_train, y_train).score(X_test, y_test)

    actual, expected = (
        [compute_test_score(lib, seed) for seed in range(8)] for lib in (jaxcart, ensemble)
    )
    assert np.mean(actual) == pytest.approx(np.mean(expected), abs=2 * np.std(expected))


@for_each_regressor
def test_frame_with_categories_and_missing_values_fits(model):
    model.set_params(n_estimators=30).fit(FRAME[:180], PRICE[:180])
    assert model.score(FRAME[180:], PRICE[180:]) > 0.9
    assert model.feature_names_in_[model.feature_importances_.argmax()] == "colour"
    unseen, missing = (FRAME.assign(colour=value) for value in ("mauve", None))
    assert_array_equal(model.predict(unseen), model.predict(missing))
    members = get_members(model)
    assert_array_equal(model.apply(FRAME).T, [member.apply(FRAME) for member in members])


@for_each_regressor
def test_warm_start_without_some_categories_keeps_schema(model):
    model.set_params(warm_start=True).fit(FRAME, PRICE)
    schema, no_blue = model.schema_, FRAME["colour"] != "blue"
    model.set_params(n_estimators=30).fit(FRAME[no_blue], PRICE[no_blue])
    assert model.schema_ == schema
    assert model.score(FRAME[no_blue], PRICE[no_blue]) > 0.95
    with pytest.raises(ValueError, match="n_estimators=3 must be at least the 30"):
        model.set_params(n_estimators=3).fit(FRAME, PRICE)


def test_predictions_independent_of_row_batching(model, y, monkeypatch):
    model.set_params(n_estimators=20, n_jobs=3).fit(X, y)
    expected, leaves = predict_floats(model, X), model.apply(X)
    assert_array_equal([predict_floats(model, row[None])[0] for row in X[:20]], expected[:20])
    monkeypatch.setattr(cpu_traversal.CpuTraverser, "_choose_capacity", lambda *_: 64)
    monkeypatch.setattr(cpu_traversal, "MIN_STEPS_PER_THREAD", 100)
    assert_array_equal(predict_floats(model, X), expected)
    assert_array_equal(model.apply(X), leaves)


@pytest.mark.parametrize(
    "model", [*map(mark_slow, MODELS[:3]), MODELS[3]], ids=NAMES, indirect=True
)
def test_parallel_backend_predicts_same(model, data_parallel, monkeypatch):
    features, y = (X, THREE) if is_classifier(model) else (FRAME, PRICE)
    expected, leaves = predict_floats(model.fit(features, y), features), model.apply(features)
    data_parallel()
    monkeypatch.setattr(traversal, "DEVICE_CHUNK_SIZE", 1500)
    assert_array_equal(predict_floats(model, features), expected)
    assert_array_equal(model.apply(features), leaves)
    if features is X:
        assert_array_equal(model.apply(jnp.asarray(X)), leaves)
        assert_array_equal(predict_floats(model, jnp.asarray(X)), expected.astype(np.float32))


def test_jax_input_gives_jax_output(model, y):
    rows = jnp.asarray(X)
    assert_same_members(model.fit(rows, y), clone(model).fit(X, y))
    for method in model.predict, model.apply, lambda features: predict_floats(model, features):
        assert method(rows).devices() == rows.devices()
        assert_allclose(method(rows), method(X), rtol=1e-6)
    assert predict_floats(model, rows).dtype == np.float32
    assert not jax.enable_x64.value


def test_predictions_use_reassigned_members(model, y):
    before = predict_floats(model.fit(X, y), X)
    model.estimators_ = model.estimators_[:2]
    assert_array_equal(
        predict_floats(model, X),
        predict_floats(clone(model).set_params(n_estimators=2).fit(X, y), X),
    )
    assert not np.array_equal(predict_floats(model, X), before)


def test_predictor_cache_is_not_pickled_or_leaked(y, model):
    fitted = clone(model).fit(X, y)
    saved = pickle.dumps(fitted)
    assert_array_equal(predict_floats(pickle.loads(saved), X), predict_floats(fitted, X))
    assert len(pickle.dumps(fitted)) < len(saved) + 100
    tree = weakref.ref(get_trees(fitted)[0])
    del fitted
    gc.collect()
    assert tree() is None


def test_interrupted_fit_keeps_fitted_state(model, y, monkeypatch):
    expected = predict_floats(model.set_params(warm_start=True, n_jobs=1).fit(X, y), X)
    grow, calls = TreeGrower.grow_trees, []

    def interrupt_fifth_call(*args, **kwargs):
        calls.append(None)
        if len(calls) > 4:
            raise KeyboardInterrupt
        return grow(*args, **kwargs)

    monkeypatch.setattr(TreeGrower, "grow_trees", interrupt_fifth_call)
    with override_strategy(batch_size=1), pytest.raises(KeyboardInterrupt):
        model.set_params(n_estimators=20).fit(X, y)
    assert_array_equal(predict_floats(model, X), expected)


@pytest.mark.parametrize("size", [2, 7])
def test_members_independent_of_batch_size(model, y, size, monkeypatch):
    with override_strategy(batch_size=1):
        expected = clone(model).fit(X, y)
    grow_trees, sizes = TreeGrower.grow_trees, []

    def record_batch_size(self, specs, **kwargs):
        sizes.append(len(specs))
        return grow_trees(self, specs, **kwargs)

    monkeypatch.setattr(TreeGrower, "grow_trees", record_batch_size)
    with override_strategy(batch_size=size):
        assert_same_members(model.set_params(n_jobs=1).fit(X, y), expected)
    assert max(sizes) == min(size, getattr(model, "n_trees_per_iteration_", 5))


@pytest.mark.parametrize(
    "model", [*MODELS[1:3], jaxcart.DecisionTreeRegressor(), jaxcart.DecisionTreeRegressorCV(cv=2)]
)
def test_tracer_input_error_names_traceable_function(model):
    model = clone(model).fit(X, THREE)
    for fit in lambda x: model.fit(x, THREE), lambda x: model.fit(X, x[:, 0]):
        with pytest.raises(TypeError, match=r"jaxcart\.fit_trees"):
            jax.jit(fit)(X)
    with pytest.raises(TypeError, match=r"to_jax\(\)"):
        jax.jit(model.predict)(X)


def test_verbose_shows_only_ensemble_progress_bar(model, y, capsys):
    model.fit(X, y)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=1).fit(X, y)
    output = capsys.readouterr().err
    assert "5/5" in output
    assert "Growing" not in output


@pytest.mark.parametrize(
    "model",
    [
        jaxcart.DecisionTreeRegressor(),
        jaxcart.RandomForestRegressor(3, random_state=0),
        jaxcart.GradientBoostingRegressor(n_estimators=5),
    ],
)
def test_importances_independent_of_extreme_target_scale(model):
    expected = model.fit(X, Y).feature_importances_
    for scale in 2.0**-700, 2.0**-530, 2.0**510, 2.0**700:
        assert_allclose(model.fit(X, Y * scale).feature_importances_, expected, rtol=1e-12)


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**700])
def test_huber_importances_with_extreme_target_scale_raise(scale):
    model = jaxcart.GradientBoostingRegressor(n_estimators=2, loss="huber").fit(X, Y * scale)
    with pytest.raises(ValueError, match="Rescale y"):
        _ = model.feature_importances_
