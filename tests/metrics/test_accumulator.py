import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcart import R2Accumulator, sums_of_squares

rng = np.random.default_rng(1)
Y = np.sort(rng.integers(0, 50, 60)).astype(float)  # sorted, so that the batches' means differ
PREDICTIONS = Y + rng.integers(-4, 5, (3, 60))
WEIGHT = np.append(np.zeros(10), rng.random(50))
BATCHES = [slice(0, 4), slice(4, 10), slice(10, 11), slice(11, 35), slice(35, 60)]


def accumulate_batches(y, predictions, batches=BATCHES):
    accumulator = R2Accumulator()
    for rows in batches:
        accumulator.update(y[rows], predictions[..., rows], sample_weight=WEIGHT[rows])
    return accumulator


@pytest.mark.parametrize("options", [{}, {"baseline": 20}, {"n_features": [1, 2, 3]}])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (2**50, 1), (0, 1e-120), (0, 1e120)])
def test_batches_match_single_call(shift, scale, options):
    y, predictions = shift + scale * Y, shift + scale * PREDICTIONS
    expected = sums_of_squares(y, predictions, sample_weight=WEIGHT, **options)
    assert_allclose(accumulate_batches(y, predictions).result(**options), expected, rtol=1e-12)


def test_integers_beyond_float64_are_exact():
    y, predictions = (values.astype(np.int64) + 2**62 for values in (Y, PREDICTIONS))
    expected = sums_of_squares(Y, PREDICTIONS, sample_weight=WEIGHT)
    assert_allclose(accumulate_batches(y, predictions).result(), expected, rtol=1e-12)


def test_constant_targets_have_zero_sst():
    y = np.where(WEIGHT > 0, 0.1, 7)
    sums = accumulate_batches(y, np.stack([y, y + 1])).result()
    assert sums.sst.tolist() == [0, 0]
    assert sums.r2.tolist() == [1, 0]


def test_pickled_accumulators_merge_without_changing():
    parts = [accumulate_batches(Y, PREDICTIONS, [rows]) for rows in reversed(BATCHES)]
    parts = pickle.loads(pickle.dumps([*parts, R2Accumulator()]))
    before = parts[0].result()
    total = R2Accumulator()
    for part in parts:
        total.merge(part)
    assert_allclose(total.result(), accumulate_batches(Y, PREDICTIONS).result(), rtol=1e-12)
    assert_allclose(parts[0].result(), before, rtol=0)


def test_jax_batches_are_accumulated_in_float64():
    y, predictions = Y + 2**23, PREDICTIONS.T + 2**23
    accumulator = R2Accumulator(axis=0)
    for rows in (slice(0, 30), slice(30, 60)):
        accumulator.update(jnp.asarray(y[rows]), jnp.asarray(predictions[rows]))
    expected = sums_of_squares(Y, PREDICTIONS)
    assert isinstance(accumulator.result().r2, jax.Array)
    assert_allclose(accumulator.result(), expected, rtol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(accumulator)).result(), expected, rtol=1e-12)


def test_rejected_batch_leaves_state_unchanged():
    accumulator = R2Accumulator()
    with pytest.raises(ValueError, match="empty"):
        accumulator.result()
    with pytest.raises(ValueError, match="all zero"):
        accumulator.update([8, 9], [0, 0], sample_weight=[0, 0]).result()
    accumulator.update([1, 2, 3, 4], [1, 2, 3, 5])
    with pytest.raises(ValueError, match="y_pred contains NaN"):
        accumulator.update([1, 2], [1, np.nan])
    with pytest.raises(ValueError, match="models of shape"):
        accumulator.update([1, 2], [[1, 2], [3, 4]])
    with pytest.raises(TypeError, match="other must be"):
        accumulator.merge(accumulator.result())
    assert accumulator.result().r2 == 0.8


def test_pickle_from_earlier_release_continues_accumulating():
    """jaxcart 0.2.0 pickled this after `update([1, 2], [1, 2], sample_weight=[1, 2])`."""
    path = Path(__file__).parent / "saved" / "accumulator-0.2.0.pickle"
    accumulator = pickle.loads(path.read_bytes()).update([3, 4], [3, 5])
    expected = sums_of_squares([1, 2, 3, 4], [1, 2, 3, 5], sample_weight=[1, 2, 1, 1])
    assert_allclose(accumulator.result(), expected, rtol=1e-14)
