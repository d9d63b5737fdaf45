"""Excluded samples, and sums near the limits of float64, on NumPy and JAX arrays."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcart import R2Accumulator, batched_r2, r2_score, sums_of_squares
from jaxcart.metrics import tiles

rng = np.random.default_rng(0)
Y = rng.integers(0, 9, 40).astype(np.float32)
PREDICTIONS = Y + rng.integers(-2, 3, (3, 40)).astype(np.float32)
IS_EXCLUDED = rng.random((3, 40)) < 0.4
IS_EXCLUDED[:, 0] = True
WEIGHT = rng.random(40, np.float32)
NONFINITE_Y = np.append(np.float32(np.nan), Y[1:])
NONFINITE_PREDICTIONS = np.where(
    IS_EXCLUDED, rng.choice(np.float32([np.nan, np.inf, -np.inf]), 40), PREDICTIONS
)
MAX_FLOAT = np.finfo(float).max


def compute_expected_sums(weight):
    sums = (
        sums_of_squares(
            Y[is_included], row[is_included], sample_weight=weight[is_included], n_features=2
        )
        for row, is_included in zip(PREDICTIONS, ~IS_EXCLUDED)
    )
    return np.transpose(list(sums))


@pytest.mark.parametrize("mode", ["numpy", "tiles", "eager", "jit"])
def test_nan_with_zero_weight_is_ignored(mode, monkeypatch):
    def score(y, predictions, weight):
        return sums_of_squares(y, predictions, sample_weight=weight, n_features=2)

    if mode == "tiles":
        monkeypatch.setattr(tiles, "TILE_SIZE", 16)
        monkeypatch.setattr(tiles, "MIN_TILE_SAMPLES", 4)
    arguments = (
        NONFINITE_Y,
        jnp.asarray(NONFINITE_PREDICTIONS) if mode == "eager" else NONFINITE_PREDICTIONS,
        WEIGHT * ~IS_EXCLUDED,
    )
    sums = (jax.jit(score) if mode == "jit" else score)(*arguments)
    assert_allclose(sums, compute_expected_sums(WEIGHT), rtol=1e-7)


def test_nan_with_zero_weight_does_not_affect_gradient():
    def compute_gradients(y, predictions):
        def sum_scores(y, predictions):
            return batched_r2(y, predictions, sample_weight=~IS_EXCLUDED).sum()

        return np.vstack(jax.jit(jax.grad(sum_scores, (0, 1)))(y, predictions))

    assert_allclose(
        compute_gradients(NONFINITE_Y, NONFINITE_PREDICTIONS),
        compute_gradients(Y, PREDICTIONS),
        rtol=1e-6,
    )


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_masked_samples_are_excluded(weight):
    expected = compute_expected_sums(np.ones(40) if weight is None else weight)
    y, masked = (
        np.ma.masked_invalid(NONFINITE_Y),
        np.ma.array(NONFINITE_PREDICTIONS, mask=IS_EXCLUDED),
    )
    options = {"sample_weight": weight, "n_features": 2}
    assert_allclose(sums_of_squares(y, masked, **options), expected)
    assert_allclose(sums_of_squares(y, masked.T, axis=0, **options), expected)
    traced = jax.jit(lambda y: sums_of_squares(y, masked, **options))(NONFINITE_Y)
    assert_allclose(traced, expected, rtol=1e-7)
    accumulator = R2Accumulator()
    for rows in slice(1), slice(1, 9), slice(9, 40):
        batch_weight = None if weight is None else weight[rows]
        accumulator.update(y[rows], masked[:, rows], sample_weight=batch_weight)
    assert_allclose(accumulator.result(n_features=2), expected)


def test_r2_score_excludes_masked_samples():
    raw = r2_score(
        np.tile(Y, (3, 1)).T,
        np.ma.array(NONFINITE_PREDICTIONS, mask=IS_EXCLUDED).T,
        multioutput="raw_values",
    )
    assert_allclose(raw, batched_r2(Y, PREDICTIONS, sample_weight=~IS_EXCLUDED))
    weight = np.ma.array([1, 1, 1, 1, -5], mask=[0, 0, 0, 0, 1])
    assert r2_score([1, 2, 3, 4, 9], [1, 2, 3, 5, 0], sample_weight=weight) == 0.8
    assert np.isnan(batched_r2(np.ma.array([1, 2], mask=[0, 1]), [1, 2]))  # one sample is left


def compute_exact_scores(y, prediction, weight, centre=None):
    """Return R² and SST, computed with fractions and rounded to floats."""
    y, prediction, weight = (list(map(Fraction, values)) for values in (y, prediction, weight))
    if centre is None:
        centre = sum(w * a for w, a in zip(weight, y)) / sum(weight)
    sst = sum(w * (a - Fraction(centre)) ** 2 for w, a in zip(weight, y))
    ssr = sum(w * (a - b) ** 2 for w, a, b in zip(weight, y, prediction))
    return float(1 - ssr / sst), float(sst) if sst < MAX_FLOAT else np.inf


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put], ids=["numpy", "jax"])
@pytest.mark.parametrize("weight_scale", [None, 1, MAX_FLOAT, 1e-305])
@pytest.mark.parametrize("scale", [1, MAX_FLOAT, 1e-200])
def test_extreme_scales_match_exact_sums(scale, weight_scale, convert):
    y = scale * np.array([-1, 1, 0.9, 1, -0.5, 0.8])
    prediction = scale * np.array([1, 0.9, -1, 1, -0.4, 0.7])
    weight = np.ones(6) if weight_scale is None else weight_scale * np.array([1, 1, 1, 0.5, 0.1, 1])
    sample_weight = None if weight_scale is None else weight
    with jax.enable_x64(True):
        sums = sums_of_squares(y, convert(prediction), sample_weight=sample_weight)
        accumulator = R2Accumulator()
        for rows in slice(3), slice(3, 6):
            batch_weight = None if sample_weight is None else sample_weight[rows]
            accumulator.update(y[rows], convert(prediction[rows]), sample_weight=batch_weight)
        merged, shifted = accumulator.result(), accumulator.result(baseline=-scale * 1.0)
    for actual in sums, merged:
        assert_allclose(
            (actual.r2, actual.sst), compute_exact_scores(y, prediction, weight), rtol=1e-13
        )
        assert not np.isnan(actual).any()
    assert_allclose(shifted.r2, compute_exact_scores(y, prediction, weight, -scale)[0], rtol=1e-13)


def test_huge_output_weights_do_not_overflow():
    y, prediction = np.tile(Y, (3, 1)).T, PREDICTIONS.T
    assert_allclose(r2_score(y, prediction, multioutput=[MAX_FLOAT] * 3), r2_score(y, prediction))


def test_many_models_ignore_nan_under_shared_weights():
    predictions = np.tile(np.append(np.float32(np.nan), PREDICTIONS[0, 1:]), (7000, 1))
    score = jax.jit(lambda weight: batched_r2(Y, predictions, sample_weight=weight))
    assert_allclose(score(np.arange(40) > 0), r2_score(Y[1:], PREDICTIONS[0, 1:]), 1e-6)
    assert np.isnan(score(np.ones(40, bool))).all()


def test_huge_predictions_give_infinite_sums():
    sums = sums_of_squares([1, 2, 3], [MAX_FLOAT] * 3, baseline=2)
    assert sums == (2, -np.inf, np.inf, -np.inf, np.inf)
