from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import batched_r2, r2_score, sums_of_squares

rng = np.random.default_rng(0)
Y = (2**20 + rng.integers(0, 9, 40)).astype(np.float32)  # float32 sums would lose the spread
PREDICTIONS = Y + rng.integers(-2, 3, (3, 40)).astype(np.float32)
WEIGHT = rng.random(40, np.float32)


def compute_weighted_sums(y, predictions, weight):
    return sums_of_squares(y, predictions, sample_weight=weight)


def test_float32_input_is_summed_in_float64():
    sums = compute_weighted_sums(*map(jnp.asarray, (Y, PREDICTIONS, WEIGHT)))
    assert all(isinstance(value, jax.Array) and value.dtype == np.float32 for value in sums)
    assert_allclose(sums, compute_weighted_sums(Y, PREDICTIONS, WEIGHT), rtol=1e-7)
    assert not jax.config.jax_enable_x64


def test_x64_caller_gets_float64():
    big = np.array([0, 3, 9, 4], np.uint64) + np.uint64(2**63)
    with jax.enable_x64(True):
        r2 = batched_r2(jnp.asarray(big), jnp.asarray(big[::-1]))
    assert r2.dtype == np.float64
    assert_allclose(r2, 1 - 104 / 42, rtol=1e-14)


def test_numpy_targets_with_jax_predictions_keep_precision():
    y, prediction = Y.astype(float) + 0.01, jnp.asarray(PREDICTIONS[0])
    expected = r2_score(y, PREDICTIONS[0])
    assert_allclose(r2_score(y, prediction), expected, rtol=1e-7)
    assert_allclose(jax.jit(partial(r2_score, y))(prediction), expected, rtol=1e-7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.uint8])
def test_narrow_dtypes_are_exact(dtype):
    y, prediction = jnp.array([200, 202, 204, 206], dtype), jnp.array([200, 202, 204, 208], dtype)
    assert_allclose(r2_score(y, prediction), 0.8)
    assert r2_score(np.asarray(y), np.asarray(prediction)) == 0.8


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this XLA always flushes subnormals")
def test_subnormal_values_match_numpy():
    arguments = [np.float32(np.float64(a) * 1e-45) for a in (Y, PREDICTIONS)] + [WEIGHT]
    r2 = compute_weighted_sums(*map(jnp.asarray, arguments)).r2
    assert_allclose(r2, compute_weighted_sums(*arguments).r2, rtol=1e-6)


def test_traced_options_match_numpy():
    def compute_score(predictions, baseline, n_features):
        return batched_r2(Y, predictions.T, axis=0, baseline=baseline, n_features=n_features)

    arguments = PREDICTIONS, Y[0], np.arange(3)
    assert_allclose(jax.jit(compute_score)(*arguments), compute_score(*arguments), rtol=1e-7)


def test_constant_targets_have_finite_gradient():
    gradient = jax.jit(jax.grad(partial(batched_r2, jnp.ones(4))))(jnp.arange(4.0))
    assert_array_equal(gradient, 0)


def test_invalid_values_raise_eagerly_and_affect_one_model_under_jit():
    y, weight = jnp.asarray(Y), jnp.asarray(WEIGHT)
    invalid_predictions = jnp.asarray(PREDICTIONS).at[1, 5].set(jnp.nan)
    with pytest.raises(ValueError, match="y_pred contains NaN"):
        compute_weighted_sums(y, invalid_predictions, weight)
    compute_score = jax.jit(compute_weighted_sums)
    for targets in (y, jnp.ones(40)):
        assert_array_equal(
            np.isnan(compute_score(targets, invalid_predictions, weight).r2), [False, True, False]
        )
    for bad_weight in (weight.at[0].set(-1), 0 * weight):
        assert np.isnan(compute_score(y, jnp.asarray(PREDICTIONS), bad_weight)).all()
    with pytest.raises(ValueError, match="numbers of samples"):
        compute_score(y[1:], invalid_predictions, weight)


def test_transfer_guard_is_not_triggered():
    arguments = [jnp.asarray(a) for a in (Y, PREDICTIONS, WEIGHT)]
    with jax.transfer_guard("disallow"):
        sums = compute_weighted_sums(*arguments)
    assert sums.r2.devices() == arguments[1].devices()


@pytest.mark.parametrize(
    ("function", "y_shape"),
    [
        (sums_of_squares, (999,)),
        (batched_r2, (999,)),
        pytest.param(partial(batched_r2, axis=0), (999,), marks=pytest.mark.slow),
        pytest.param(r2_score, (999, 999), marks=pytest.mark.slow),
    ],
)
def test_compiled_program_does_not_copy_predictions(function, y_shape):
    y, predictions, weight = (
        jax.ShapeDtypeStruct(shape, np.float32) for shape in (y_shape, (999, 999), (999,))
    )
    compute_score = jax.jit(lambda y, p, w: function(y, p, sample_weight=w))
    memory = compute_score.lower(y, predictions, weight).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.5 * predictions.size  # bytes


def test_blockwise_sums_and_gradients_match_numpy():
    y = rng.integers(0, 9, (140_001, 2)).astype(np.float32)
    prediction, weight = y + rng.random(y.shape, np.float32), rng.random(len(y), np.float32)
    weight[:10_000] = 0
    compute_score = partial(sums_of_squares, y, sample_weight=weight, axis=0)
    assert_allclose(jax.jit(compute_score)(prediction), compute_score(prediction), rtol=1e-7)
    gradient = jax.grad(lambda p: compute_score(p).ssr.sum())(jnp.asarray(prediction))
    assert_allclose(gradient, 2 * weight[:, None] * (prediction - y), rtol=1e-5)


def test_sums_lower_for_cuda():
    """`jax.export` rejects a program that calls back to the host."""
    exported = jax.export.export(jax.jit(compute_weighted_sums), platforms=["cuda"])(
        Y, PREDICTIONS, WEIGHT
    )
    assert "f64" in exported.mlir_module()


def test_captured_numpy_target_stays_usable_in_other_jit():
    y, predictions = np.arange(5.0), jnp.arange(1.0, 6.0)
    compute_score = jax.jit(lambda p: batched_r2(y, p))
    assert compute_score(predictions) == 0.5
    assert jax.jit(lambda p: p * y)(predictions).tolist() == [0, 2, 6, 12, 20]
