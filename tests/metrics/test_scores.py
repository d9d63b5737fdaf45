import doctest
import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import UndefinedMetricWarning

from jaxcart import batched_r2, r2_score, sums_of_squares
from jaxcart.metrics import accumulator, scores, tiles


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def compute_exact_r2(y, prediction):
    y, prediction = ([Fraction(v) for v in values.tolist()] for values in (y, prediction))
    mean = sum(y) / len(y)
    ssr = sum((a - b) ** 2 for a, b in zip(y, prediction))
    return float(1 - ssr / sum((a - mean) ** 2 for a in y))


def compute_reference_sums(y, prediction, weight, centre=None):
    y, prediction, weight = np.broadcast_arrays(y, prediction, weight)
    if centre is None:
        centre = np.average(y, -1, weight, keepdims=True)
    sst, ssr, direct = (
        (weight * deviation**2).sum(-1)
        for deviation in (y - centre, y - prediction, prediction - centre)
    )
    return sst, sst - ssr, ssr, 1 - ssr / sst, direct


@pytest.mark.parametrize("module", [scores, accumulator])
def test_docstring_examples_pass(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_sums_match_reference_values():
    random = np.random.RandomState(0)
    y = random.normal(0, 1, 30)
    prediction = y + random.normal(0, 0.2, 30)
    sums = sums_of_squares(y, prediction)
    assert sums._fields == ("sst", "sse", "ssr", "r2", "sse_direct")
    expected = 35.11095611622026, 34.04080345131499, 1.0701526649052637, 0.9695208338570169
    assert_allclose(sums, (*expected, 33.69593602459062), rtol=1e-14)
    assert all(type(value) is np.float64 for value in sums)
    assert r2_score(y, prediction) == batched_r2(y, prediction) == sums.r2


@pytest.mark.parametrize("tile_size", [70, 500, tiles.TILE_SIZE])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "shapes",
    [
        [(150,), (150,), (150,)],
        [(150,), (7, 150), (150,)],
        [(3, 1, 150), (5, 150), (150,)],
        [(4, 150), (150,), (2, 1, 150)],
    ],
)
def test_model_axes_broadcast_under_any_tiling(rng, monkeypatch, shapes, order, tile_size):
    monkeypatch.setattr(tiles, "TILE_SIZE", tile_size)
    y, prediction, weight = (np.asarray(rng.random(shape), order=order) for shape in shapes)
    sums = sums_of_squares(y, prediction, sample_weight=weight)
    assert_allclose(sums, compute_reference_sums(y, prediction, weight), rtol=1e-12)


def test_axis_selects_sample_axis(rng):
    y, prediction, weight = rng.random(9), rng.random((2, 9, 4)), rng.random(9)
    expected = batched_r2(y, prediction.swapaxes(1, 2), sample_weight=weight)
    for axis in (1, -2):
        assert_allclose(batched_r2(y, prediction, sample_weight=weight, axis=axis), expected)


def test_baseline_replaces_mean(rng):
    y, prediction, weight, baseline = (rng.random(shape) for shape in (9, (3, 9), 9, 3))
    sums = sums_of_squares(y, prediction, sample_weight=weight, baseline=baseline)
    assert_allclose(
        sums, compute_reference_sums(y, prediction, weight, baseline[:, None]), rtol=1e-12
    )
    assert batched_r2([4], [3], baseline=2) == 0.75


def test_adjusted_r2_counts_only_weighted_samples():
    y, prediction, weight = [1, 2, 3, 4, 50], [1, 2, 3, 5, 0], [2, 2, 2, 2, 0]
    adjusted = batched_r2(y, prediction, sample_weight=weight, n_features=[0, 1, 2])
    assert_allclose(adjusted, [0.8, 1 - 0.2 * 3 / 2, 1 - 0.2 * 3])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "multioutput", ["raw_values", "uniform_average", "variance_weighted", [1, 0, 3], None]
)
def test_r2_score_matches_scikit_learn(rng, multioutput, weighted):
    y = rng.random((20, 3)) * [1, 5, 0]
    prediction = y + rng.normal(0, 0.1, y.shape)
    options = {"multioutput": multioutput, "sample_weight": rng.random(20) if weighted else None}
    actual = r2_score(y, prediction, **options)
    expected = sklearn.metrics.r2_score(y, prediction, **options)
    assert type(actual) is type(expected)
    assert_allclose(actual, expected, rtol=1e-13)


def test_constant_targets_are_detected_exactly(rng):
    weight = np.append(0, rng.random(6))
    y = np.append(9, np.full(6, 0.1))
    assert_array_equal(batched_r2(y, [y, y + 1e-16], sample_weight=weight), [1, 0])
    assert np.isnan(r2_score(y, y, sample_weight=weight, force_finite=False))
    assert r2_score(y, y + 1, sample_weight=weight, force_finite=False) == -np.inf
    flat = np.ones((3, 2))
    assert r2_score(flat, flat * [1, 2], multioutput="variance_weighted") == 0.5


def test_single_sample_gives_nan():
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(r2_score([1.0], [2.0]))
    assert np.isnan(batched_r2([1.0], [[1.0], [2.0]])).all()


@pytest.mark.parametrize(
    ("dtype", "shift", "scale"),
    [
        (np.float16, 1000, 40),
        (np.float32, 2**23, 1),
        (np.float64, 2**52, 1),
        (np.float64, 0, 1e-250),
        (np.float64, 0, 1e250),
        (np.uint8, 0, 25),
        (np.int8, -128, 25),
        (np.int64, -(2**63), 1),
        (np.int64, -4, 2**59),
        (np.uint64, 2**64 - 11, 1),
    ],
)
def test_edge_case_values_are_scored_exactly(dtype, shift, scale):
    y, prediction = (
        np.array([shift + scale * v for v in values], dtype)
        for values in ([0, 3, 9, 4, 10, 1, 2], [1, 2, 10, 4, 7, 0, 5])
    )
    expected = compute_exact_r2(y, prediction)
    assert_allclose(r2_score(y, prediction), expected, rtol=1e-14)
    assert_allclose(r2_score(y, prediction, multioutput="variance_weighted"), expected, rtol=1e-14)
    assert_allclose(batched_r2(y, prediction, sample_weight=np.full(7, 0.3)), expected, rtol=1e-14)


def test_huge_value_with_zero_weight_is_ignored():
    assert batched_r2([1e300, 1, 2, 3, 4], [0, 1, 2, 3, 5], sample_weight=[0, 1, 1, 1, 1]) == 0.8


def test_column_is_never_broadcast_against_row():
    column, flat = np.array([[1], [2], [3], [4]]), np.array([1, 2, 3, 5])
    assert r2_score(column, flat) == 0.8
    assert_array_equal(batched_r2(column, flat, axis=0), [0.8], strict=True)
    with pytest.raises(ValueError, match=r"y_true \(4, 1\), y_pred \(4,\)"):
        batched_r2(column, flat)


@pytest.mark.parametrize("frames", [pd, pl])
def test_data_frames_are_accepted(frames):
    predictions = frames.DataFrame({"a": [1, 2, 3, 5], "b": [4.0, 3, 2, 1]})
    assert_array_equal(batched_r2(frames.Series([1, 2, 3, 4]), predictions, axis=0), [0.8, -3])


INVALID_ARGUMENTS = [
    ({"y_true": [1, np.nan, 3]}, "y_true contains NaN"),
    ({"y_true": [1, None, 3]}, "y_true contains NaN"),
    ({"y_pred": [1, np.inf, 3]}, "y_pred contains NaN or infinity"),
    (
        {"y_true": [1, np.nan, 3], "y_pred": [np.nan, 2, 3], "sample_weight": [1, 0, 1]},
        "y_pred con",
    ),
    ({"y_pred": np.ma.array([1, 2, np.nan], mask=[0, 1, 0])}, "y_pred contains NaN"),
    ({"y_pred": np.ma.array([1, 2, 3], mask=True)}, "all the samples of a model masked"),
    ({"y_pred": np.ma.array([1, 2], mask=[0, 1])}, r"y_true \(3,\), y_pred \(2,\)\.$"),
    ({"y_true": [], "y_pred": []}, "y_true is empty"),
    ({"y_pred": [1]}, "numbers of samples"),
    ({"y_pred": 1}, "y_pred"),
    ({"y_pred": None}, "y_pred must be"),
    ({"y_pred": [[1], [2, 3]]}, "y_pred must be"),
    ({"y_pred": ["1", "2", "3"]}, "y_pred must hold real"),
    ({"y_true": [1j, 2, 3]}, "y_true must hold real"),
    ({"sample_weight": [1, 1]}, r"sample_weight \(2,\)"),
    ({"sample_weight": [1, -1, 1]}, "sample_weight must not be negative"),
    ({"sample_weight": [1, np.inf, 1]}, "sample_weight contains"),
    ({"sample_weight": [0, 0, 0]}, "sample_weight must not be all zero"),
]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        *((function, *case) for function in (r2_score, batched_r2) for case in INVALID_ARGUMENTS),
        (batched_r2, {"y_true": np.eye(2, 3), "y_pred": np.eye(3)}, "do not broadcast"),
        (batched_r2, {"y_pred": np.eye(3), "axis": 2}, "y_pred has no axis 2"),
        (batched_r2, {"axis": None}, "axis must be an integer"),
        (batched_r2, {"y_pred": np.eye(3), "baseline": [1, 2]}, r"baseline \(2,\)"),
        (batched_r2, {"baseline": np.nan}, "baseline"),
        (batched_r2, {"baseline": np.ma.array([1], mask=True)}, "baseline has masked"),
        (batched_r2, {"n_features": 2}, r"n_features must be in \[0, 1\] for 3 samples.*got 2\.$"),
        (
            batched_r2,
            {"sample_weight": [[1, 1, 1], [1, 1, 0]], "n_features": [0, 1]},
            r"in \[0, 0\] for 2 samples.*got 1\.$",
        ),
        (batched_r2, {"n_features": -1}, "n_features"),
        (r2_score, {"y_pred": np.eye(3)}, "numbers of outputs"),
        (r2_score, {"sample_weight": np.eye(3)}, "sample_weight must have one axis"),
        (r2_score, {"multioutput": "mean"}, "multioutput must be"),
        (r2_score, {"multioutput": [1, 2]}, r"multioutput must have shape \(1,\)"),
        (r2_score, {"multioutput": [0]}, "multioutput must not be all zero"),
        (r2_score, {"force_finite": "no"}, "force_finite"),
    ],
)
def test_invalid_input_raises_with_argument_name(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{"y_true": [1, 2, 3], "y_pred": [1, 2, 4], **arguments})


@pytest.mark.parametrize(
    ("shape", "axis"), [((200, 10_000), -1), ((100, 20_000), 0), ((2_000_000,), -1)]
)
def test_memory_mapped_input_is_not_copied(rng, tmp_path, monkeypatch, shape, axis):
    monkeypatch.setattr(tiles, "TILE_SIZE", 2**12)
    monkeypatch.setattr(tiles, "resolve_thread_count", lambda n_jobs: 2)

    def create_memory_map(name, shape):
        np.save(tmp_path / name, rng.random(shape, np.float32))
        return np.load(tmp_path / name, mmap_mode="r")

    y, prediction = (
        create_memory_map("y.npy", shape[axis]),
        create_memory_map("prediction.npy", shape),
    )
    weight = create_memory_map("weight.npy", shape)
    tracemalloc.start()
    sums = sums_of_squares(y, prediction, sample_weight=weight, axis=axis)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < prediction.nbytes / 2
    in_memory = (np.moveaxis(a, axis, -1).astype(float) for a in (y, prediction, weight))
    assert_allclose(sums, compute_reference_sums(*in_memory), rtol=1e-10)
