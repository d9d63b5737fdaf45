"""Every public JAX function under compositions of `jit`, `vmap`, `grad` and `scan`.

Each closes over float64 NumPy arrays, and is compared with its NumPy result or with an estimator.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit
from numpy.testing import assert_allclose, assert_array_equal

import jaxcart

N_ROWS = 12
rng = np.random.default_rng(0)
X = rng.integers(0, 99, (N_ROWS, 2)).astype(float)
Y, WEIGHT = rng.random((2, N_ROWS))
INPUTS = (rng.integers(8, 64, (3, N_ROWS)) / 64).astype(np.float32)


def apply_vmap(function):
    return lambda inputs: jax.vmap(function, 1)(inputs.T)


def apply_scan(function):
    return lambda inputs: jax.lax.scan(lambda _, row: (None, function(row)), None, inputs)[1]


def apply_shard_map(function):
    if jax.__version_info__ < (0, 12):
        pytest.skip("this XLA crashes on compiling a JaxModel under shard_map")
    mesh = jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"mesh": mesh, "in_specs": jax.P("rows"), "out_specs": jax.P("rows")}
    return jax.shard_map(lambda rows: function(rows[0])[None], **specs)


def differentiate_sum(function):
    return grad(lambda inputs: function(inputs).sum())


def disable_jit(function):
    return jax.disable_jit()(function)


# Each maps a function of one row of `INPUTS` over all the rows.
VALUE_TRANSFORMS = {
    "vmap": apply_vmap,
    "vmap-jit": lambda f: apply_vmap(jit(f)),
    "jit-scan": lambda f: jit(apply_scan(f)),
    "jit-shard_map": lambda f: jit(apply_shard_map(f)),
    "disable_jit-vmap-jit": lambda f: disable_jit(apply_vmap(jit(f))),
}
GRADIENT_TRANSFORMS = {
    "vmap-grad-jit": lambda f: apply_vmap(differentiate_sum(jit(f))),
    "grad-scan-checkpoint": lambda f: differentiate_sum(apply_scan(jax.checkpoint(f))),
    "jit-grad-vmap": lambda f: jit(differentiate_sum(apply_vmap(f))),
}


def list_cases(transforms, *arguments):
    """Return a test case for each name in `transforms`. All but two compositions are slow."""
    fast_names = "vmap-jit", "vmap-grad-jit"
    return [
        pytest.param(name, *arguments, marks=() if name in fast_names else pytest.mark.slow)
        for name in transforms
    ]


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["x32", "x64"])
def inputs(request):
    """`INPUTS` in the default float type. Afterwards, the caller's arrays must still have it."""
    with jax.enable_x64(request.param):
        inputs = jnp.asarray(INPUTS, float)
        yield inputs
        assert {jnp.asarray(array).dtype for array in (X, Y, WEIGHT)} == {inputs.dtype}


def compute_metrics(values):
    accumulator = jaxcart.R2Accumulator().update(Y, Y / 2).update(Y, values)
    sums = jaxcart.sums_of_squares(values, Y, sample_weight=values, baseline=0.5)
    results = [
        jaxcart.r2_score(Y, values, sample_weight=WEIGHT),
        jaxcart.batched_r2(values, Y, n_features=2),
        accumulator.result().r2,
        *sums,
        jaxcart.gini(values),
        jaxcart.entropy(values),
    ]
    return values.__array_namespace__().stack(results)


def differentiate_numerically(function, values, step=1e-6):
    return np.array(
        [function(values + delta) - function(values - delta) for delta in step * np.eye(N_ROWS)]
    ) / (2 * step)


@pytest.mark.parametrize("name", list_cases(VALUE_TRANSFORMS))
def test_metrics_under_transformation_match_numpy(name, inputs):
    actual = VALUE_TRANSFORMS[name](compute_metrics)(inputs)
    assert actual.dtype == inputs.dtype
    expected = [compute_metrics(row) for row in INPUTS.astype(float)]
    assert_allclose(actual, expected, rtol=100 * np.finfo(inputs.dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        *list_cases(GRADIENT_TRANSFORMS, False),
        pytest.param("jit-grad-vmap", True, marks=pytest.mark.slow),
    ],
    indirect=["inputs"],
)
def test_metric_gradients_match_finite_differences(name, inputs):
    actual = GRADIENT_TRANSFORMS[name](compute_metrics)(inputs)
    assert actual.dtype == inputs.dtype
    expected = [differentiate_numerically(compute_metrics, row).sum(1) for row in INPUTS]
    assert_allclose(actual, expected, atol=1e-5)


def test_r2_hessian_of_jitted_function_matches_formula(inputs):
    score = jit(lambda values: jaxcart.r2_score(Y, values))
    expected = -2 * np.eye(N_ROWS) / (N_ROWS * Y.var())
    for hessian in jax.hessian(score), jit(jax.jacrev(grad(score))):
        assert_allclose(hessian(inputs[0]), expected, rtol=1e-6)


@pytest.fixture(scope="module")
def classifier():
    return jaxcart.DecisionTreeClassifier(max_depth=2).fit(X, np.arange(N_ROWS) % 3)


def predict_scaled(model, values):
    """Return predictions on rows that depend on `values`, and on constant rows, times `values`."""
    rows = values[:, None] * np.float32([128, 64])
    return (model.predict_proba(rows)[:, 1] + model.apply(rows) + model.predict(X)) * values


@pytest.mark.parametrize("name", list_cases(VALUE_TRANSFORMS | GRADIENT_TRANSFORMS))
def test_jax_model_under_transformation_matches_estimator(name, inputs, classifier):
    model = classifier.to_jax()
    transform = (VALUE_TRANSFORMS | GRADIENT_TRANSFORMS)[name]
    actual = transform(lambda values: predict_scaled(model, values))(inputs)
    expected = np.array([predict_scaled(classifier, row) for row in INPUTS])
    assert_allclose(actual, expected / (INPUTS if "grad" in name else 1), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "inputs"),
    [
        (lambda f: apply_vmap(differentiate_sum(jit(f))), False),
        (
            lambda f: differentiate_sum(
                jit(apply_shard_map(lambda values: apply_scan(f)(values[None])[0]))
            ),
            True,
        ),
    ],
    indirect=["inputs"],
    ids=["x32-vmap-grad-jit", "x64-grad-jit-shard_map-scan"],
)
def test_fit_trees_under_transformation_matches_estimator(transform, inputs):
    def fit_and_predict(values):
        return jaxcart.fit_trees(X, values, sample_weight=WEIGHT, max_depth=2)(X) * values

    actual = transform(fit_and_predict)(inputs)  # a fitted tree is a constant to `grad`
    estimator = jaxcart.DecisionTreeRegressor(max_depth=2)
    expected = np.array([estimator.fit(X, row, WEIGHT).predict(X) for row in INPUTS])
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.slow
def test_arrays_captured_by_caller_jit_reach_kernels_as_float64():
    matrix, y = 1 + np.arange(4.0)[:, None] * 1e-12, 1e9 + np.arange(4.0)
    caller = jit(lambda value: (value * matrix, value * y))
    caller(1.0)  # JAX now remembers both arrays as float32, for as long as `caller` lives
    assert_allclose(jaxcart.r2_score(y, jnp.full(4, 1e9)), 1 - 14 / 5, rtol=1e-6)
    model = jaxcart.fit_trees(matrix, y - 1e9)
    with jax.enable_x64(True):
        assert_array_equal(model(matrix), [0, 1, 2, 3])


@pytest.mark.slow
def test_array_captured_by_caller_jit_reaches_accelerator_as_float64(data_parallel):
    matrix = 1 + np.arange(4.0)[:, None] * 1e-12
    caller = jit(lambda value: value * matrix)
    caller(1.0)
    data_parallel()
    model = jaxcart.DecisionTreeRegressor().fit(matrix, [0, 1, 2, 3])
    assert_array_equal(model.predict(matrix), [0, 1, 2, 3])


def test_estimator_on_constants_inside_jit_matches_eager_fit():
    model, rows = jaxcart.GradientBoostingRegressor(n_estimators=2), jnp.asarray(X)
    actual = jit(lambda scale: scale * model.fit(X, Y).predict(rows))(2.0)
    assert_allclose(actual, 2 * model.fit(X, Y).predict(X), rtol=1e-6)


def test_fast_math_option_on_caller_jit_gives_no_plausible_result(classifier):
    model = classifier.to_jax()
    options = {"xla_cpu_enable_fast_math": True, "xla_cpu_fast_math_honor_nans": False}
    function = jit(
        lambda values: (jaxcart.r2_score(Y, values), model(X * values[0])), compiler_options=options
    )
    score, labels = function(jax.device_put(INPUTS[0], jax.devices("cpu")[0]))
    assert np.isnan(score)
    assert_array_equal(labels, -1)
