"""NumPy arrays, lists and JAX arrays as features."""

import datetime as dt
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxcart.inputs.features import read_features

NAN = np.nan
GRID = np.array([[0, 1, 1], [1, 0, 1], [0, 0, 1], [1, 1, 0]])


def encode_features(X, categorical_features="from_dtype"):
    """Return `X` encoded for fit, after checking that `Schema.encode` gives the same matrix."""
    schema, matrix = read_features(X, categorical_features)
    assert matrix.dtype in (np.float32, np.float64)
    assert_array_equal(schema.encode(X), matrix)
    return matrix


def make_column(values, dtype=object):
    return np.array(values, dtype=dtype).reshape(-1, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_array_is_not_copied(dtype):
    base = np.arange(24, dtype=dtype).reshape(4, 6)
    for X in (base, base.T, base[::-1, ::2], jnp.asarray(base, dtype=np.float32)):
        schema, matrix = read_features(X)
        assert matrix is X
        assert schema.encode(X) is X


def test_memory_map_is_not_copied(tmp_path):
    np.save(tmp_path / "X.npy", GRID.astype(float))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert np.shares_memory(encode_features(X), X)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u2", "i4", "i8", "u8", "f2", ">f8", ">i4", "g", "O", jnp.bfloat16]
)
def test_numeric_dtype_keeps_values(dtype):
    assert_array_equal(encode_features(GRID.astype(dtype)), GRID)


@pytest.mark.parametrize("maximum", [np.int16(2**15 - 1), np.int32(2**31 - 1), np.int64(2**53)])
def test_integers_are_exact(maximum):
    assert encode_features(make_column([maximum - 1, maximum], maximum.dtype))[:, 0].tolist() == [
        int(maximum) - 1,
        int(maximum),
    ]


@pytest.mark.parametrize(
    "X",
    [
        make_column([2**53, 2**53 + 1], np.int64),
        make_column([-(2**53), -(2**53) - 1], np.int64),
        make_column([2**64 - 1, 2**64 - 2], np.uint64),
        make_column([2**80, None, 2**80 + 1]),
        make_column([Decimal("0.1"), Decimal("0.10000000000000000000001")]),
        make_column([1_700_000_000_000_000_000, 1_700_000_000_000_000_001], "M8[ns]"),
        np.ma.array(make_column([2**60, 0, 2**60 + 1], np.int64), mask=[0, 1, 0]),
        [[2**53, 0.5], [2**53 + 1, 0.5]],
    ],
)
def test_values_colliding_in_float64_raise(X):
    with pytest.raises(ValueError, match=r"Column 0 of X holds .* the same number in float64"):
        read_features(X)


def test_huge_values_that_stay_distinct_are_accepted():
    assert_array_equal(
        encode_features(make_column([2**60, 2**61, 2**60], np.int64)), [[2**60], [2**61], [2**60]]
    )


@pytest.mark.parametrize("number", [np.int64, int, Decimal])
def test_huge_integers_are_exact_as_categories(number):
    X = [[number(2**60 + step)] for step in (1, 0, 2)]
    assert_array_equal(encode_features(X, [0]), [[1], [0], [2]])


@pytest.mark.parametrize(
    "X", [[[0.5], [Decimal("0.500000000000000000001")]], make_column([2**60, 2**60 + 1], "m8[ns]")]
)
def test_non_integer_categories_colliding_in_float64_raise(X):
    with pytest.raises(ValueError, match="the same number in float64"):
        read_features(X, [0])


@given(st.integers(-(2**42), 2**42), st.sampled_from("Mm"))
def test_time_in_any_unit_gives_same_seconds(milliseconds, kind):
    times = make_column([milliseconds], f"{kind}8[ms]")
    seconds = encode_features(times).item()
    assert seconds == pytest.approx(milliseconds / 1000, rel=1e-15)
    for unit in ("us", "ns"):
        assert encode_features(times.astype(f"{kind}8[{unit}]")).item() == seconds


def test_month_unit_and_nat_convert_to_seconds():
    assert_array_equal(
        encode_features(make_column(["1970-02", "NaT"], "M8[M]")), [[31 * 86400], [NAN]]
    )


def test_objects_are_read_by_type():
    seoul = dt.timezone(dt.timedelta(hours=9))
    rows = [
        [1, "b", dt.datetime(1970, 1, 1, 9, 0, 5, tzinfo=seoul), dt.timedelta(minutes=1)],
        [None, NAN, dt.datetime(1970, 1, 2, tzinfo=dt.UTC), None],
        [Decimal("2.5"), "10", None, dt.time(0, 0, 3)],
    ]
    schema, _ = read_features(rows)
    assert schema.kinds == ("number", "text", "datetime", "duration")
    assert schema.levels == (None, ("10", "b"), None, None)
    assert_array_equal(
        encode_features(rows), [[1, 1, 5, 60], [NAN, NAN, 86400, NAN], [2.5, 0, NAN, 3]]
    )


def test_mixed_list_keeps_numbers():
    assert_array_equal(encode_features([[10, "a"], [9.5, "b"]]), [[10, 0], [9.5, 1]])
    assert_array_equal(encode_features([[3, np.timedelta64(1, "m")]]), [[3, 60]])


@pytest.mark.parametrize("dtype", ["U", "S", "T", "O"])
def test_numeric_looking_strings_are_categories(dtype):
    schema, matrix = read_features(make_column(["2", "10", "nan"], dtype))
    assert schema.levels == (("10", "2", "nan"),)
    assert_array_equal(matrix, [[1], [0], [2]])


@pytest.mark.parametrize("dtype", [float, int, object])
def test_masked_entries_are_missing(dtype):
    X = np.ma.array(GRID.astype(dtype), mask=np.eye(4, 3))
    assert_array_equal(encode_features(X), np.where(np.eye(4, 3), NAN, GRID))
    assert_array_equal(X.data, GRID)


def test_structured_array_gives_column_names():
    X = np.array([(1.5, "b"), (2.5, "a")], dtype=[("size", "f4"), ("sort", "U1")])
    assert read_features(X)[0].names == ("size", "sort")
    assert_array_equal(encode_features(X), [[1.5, 1], [2.5, 0]])


@pytest.mark.parametrize("dtype", [bool, jnp.int32, jnp.bfloat16])
@pytest.mark.parametrize("categorical_features", [None, [1]])
def test_jax_array_stays_on_device(dtype, categorical_features):
    X = jax.device_put(GRID.astype(dtype), jax.devices()[-1])
    matrix = encode_features(X, categorical_features)
    assert matrix.devices() == X.devices()
    assert_array_equal(matrix, GRID)


def test_jax_integers_are_exact_with_x64_off():
    matrix = encode_features(jnp.array([[2**24], [2**24 + 1]], dtype=jnp.int32))
    assert matrix.tolist() == [[2**24], [2**24 + 1]]


def test_traced_array_error_mentions_to_jax():
    with pytest.raises(TypeError, match="to_jax"):
        jax.eval_shape(read_features, jnp.ones((2, 2)))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        ([1.0, 2.0], ValueError, "Reshape your data"),
        (np.ones((2, 2, 2)), ValueError, "must be 2D"),
        (None, ValueError, "NoneType"),
        (np.ones((0, 2)), ValueError, "0 sample"),
        (np.ones((2, 0)), ValueError, "0 feature"),
        ([[1, 2], [3]], ValueError, "equal lengths"),
        (np.ones((2, 2), complex), ValueError, "Complex"),
        ([[1, 1j], [None, 2]], TypeError, "Column 1 .* complex"),
        ([[1, {}]], TypeError, "Column 1 .* must be a string"),
        ([[1], [dt.date(2000, 1, 1)]], TypeError, "mixes datetime and number"),
        ([[dt.date.max], [np.datetime64(1, "ns")]], ValueError, "Column 0 .* beyond the range"),
        ([[10**400]], ValueError, "Column 0 .* too large"),
    ],
)
def test_invalid_array_raises(X, error, message):
    with pytest.raises(error, match=message):
        read_features(X)
