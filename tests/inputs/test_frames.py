"""pandas, polars and pyarrow give the same features for the same values."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxcart.inputs.features import read_features
from jaxcart.inputs.frames.from_polars import MAX_ROWS_FOR_PYTHON_HASHING

NAN = np.nan
NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
NULLABLE |= {pa.float64(): pd.Float64Dtype(), pa.uint64(): pd.UInt64Dtype()}
FROM_ARROW = {
    "pyarrow": lambda table: table,
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(integer_object_nulls=True),
    "pandas-nullable": lambda table: table.to_pandas(types_mapper=NULLABLE.get),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.fixture(params=FROM_ARROW)
def make_frame(request):
    return lambda **columns: FROM_ARROW[request.param](pa.table(columns))


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (pa.array([1.5, None, -np.inf]), "number", [1.5, NAN, -np.inf]),
        (pa.array([1.5, None, 2], pa.float32()), "number", [1.5, NAN, 2]),
        (pa.array([3, None, 2**40 + 1]), "number", [3, NAN, 2**40 + 1]),
        (pa.array([3, None, 2**63], pa.uint64()), "number", [3, NAN, 2.0**63]),
        (pa.array([True, None, False]), "number", [1, NAN, 0]),
        (pa.array([True, True, False]), "number", [1, 1, 0]),
        (pa.array([Decimal("1.25"), None, Decimal(3)]), "number", [1.25, NAN, 3]),
        (pa.nulls(3, pa.string()), "text", [NAN] * 3),
        (pa.array([1500, None, -1], pa.timestamp("ms")), "datetime", [1.5, NAN, -0.001]),
        (pa.array([10**9, None, 1], pa.timestamp("ns", "Asia/Seoul")), "datetime", [1, NAN, 1e-9]),
        (pa.array([dt.date(1970, 1, 2), None, None]), "datetime", [86400, NAN, NAN]),
        (pa.array([1500, None, -2], pa.duration("us")), "duration", [0.0015, NAN, -2e-6]),
        (pa.array([dt.time(1), None, dt.time(0)]), "duration", [3600, NAN, 0]),
        (pa.array(["b", None, ""]), "text", [1, NAN, 0]),
        (pa.array([b"b", None, b"a"]), "text", [1, NAN, 0]),
        (pa.array(["b", None, "a"]).dictionary_encode(), "text", [1, NAN, 0]),
        (pa.chunked_array([["b"], [None, "a"]]).dictionary_encode(), "text", [1, NAN, 0]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_dtype_with_nulls_encodes_as_expected(make_frame, values, kind, expected):
    X = make_frame(x=values, other=[7, 8, 9])
    schema, matrix = read_features(X)
    assert schema.names == ("x", "other")
    assert schema.kinds == (kind, "number")
    assert_array_equal(matrix, np.column_stack([expected, [7, 8, 9]]))
    assert_array_equal(schema.encode(X), matrix)


def test_untyped_null_column_is_missing(make_frame):
    assert np.isnan(read_features(make_frame(x=pa.nulls(3)))[1]).all()


def test_integers_and_bools_keep_values(make_frame):
    for columns in ({"a": [1, 2]}, {"a": [True, False]}, {"a": [1, 2], "b": [True, False]}):
        assert_array_equal(read_features(make_frame(**columns))[1].T, list(columns.values()))


def test_integers_beside_float32_stay_exact(make_frame):
    X = make_frame(a=pa.array([0.5], pa.float32()), b=pa.array([2**24 + 1], pa.int32()))
    assert read_features(X)[1].tolist() == [[0.5, 2**24 + 1]]


@pytest.mark.parametrize("dtype", [pa.int64(), pa.uint64(), pa.timestamp("ns")], ids=str)
@pytest.mark.parametrize("third", [0, None])
def test_float64_collision_raises_with_column_name(make_frame, dtype, third):
    X = make_frame(size=[0.5, 1.5, 2.5], id=pa.array([2**60, 2**60 + 1, third], dtype))
    with pytest.raises(ValueError, match=r"Column 'id' .* same number in float64"):
        read_features(X)


def test_categories_match_by_value_across_libraries_and_dtypes(make_frame):
    training = pd.DataFrame({"x": pd.Categorical(["z", "m", "a"], ["z", "unused", "m", "a"])})
    schema, _ = read_features(training)
    assert schema.levels == (("a", "m", "z"),)
    X_test = pa.array(["m", "new", "z", None, "unused"])
    for X in (
        make_frame(x=X_test),
        make_frame(x=X_test.dictionary_encode()),
        pl.DataFrame({"x": X_test}).cast(pl.Enum(["unused", "z", "new", "m"])),
    ):
        assert_array_equal(schema.encode(X)[:, 0], [1, NAN, 2, NAN, NAN])


@pytest.mark.parametrize("dtype", [pa.null(), pa.float64(), pa.string()], ids=str)
def test_null_column_matches_any_kind(make_frame, dtype):
    schema, _ = read_features(make_frame(text=["a"], time=[dt.datetime(2000, 1, 1)], number=[1]))
    nulls = pa.nulls(2, dtype)
    assert np.isnan(schema.encode(make_frame(text=nulls, time=nulls, number=nulls))).all()


def test_nested_column_raises(make_frame):
    with pytest.raises(TypeError, match="Column 'tags'"):
        read_features(make_frame(tags=[[1], [2, 3]]))


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"x": pd.Categorical([30, 10, None])}),
        pa.table({"x": pa.array([30, 10, None]).dictionary_encode()}),
    ],
)
def test_numeric_categories_match_by_value(X):
    schema, matrix = read_features(X)
    assert schema.levels == ((10, 30),)
    assert_array_equal(matrix[:, 0], [1, 0, NAN])
    assert_array_equal(schema.encode(pl.DataFrame({"x": [10.0, 0.0]}))[:, 0], [0, NAN])
    assert_array_equal(read_features(X, None)[1][:, 0], [30, 10, NAN])


def test_every_pandas_missing_object_is_missing():
    missing_values = [None, NAN, pd.NA, pd.NaT]
    X = pd.DataFrame(
        {
            "text": ["a", *missing_values],
            "number": [2, *missing_values],
            "time": [pd.Timestamp(1), *missing_values],
        },
        dtype=object,
    )
    assert_array_equal(read_features(X)[1], [[0, 2, 1e-9], *[[NAN] * 3] * 4])


def test_column_of_text_and_numbers_is_categorical():
    schema, matrix = read_features(pd.DataFrame({"doors": ["5+", 2] * 100 + [4, "2"]}))
    assert schema.levels == ((2, 4, "2", "5+"),)
    assert_array_equal(matrix[-4:, 0], [3, 0, 1, 2])
    assert_array_equal(schema.encode(pd.DataFrame({"doors": [4]})), [[1]])


def test_intervals_match_by_text():
    schema, matrix = read_features(pd.DataFrame({"x": pd.cut([7, 1], [0, 5, 9])}))
    assert schema.levels == (("(0, 5]", "(5, 9]"),)
    assert_array_equal(matrix, [[1], [0]])


def test_pandas_index_is_ignored():
    X = pd.DataFrame({"a": pd.array([1, None, 3]), "b": list("zyx")}, index=[5, 5, 0])
    assert_array_equal(read_features(X)[1], [[1, 2], [NAN, 1], [3, 0]])


def test_float_frame_is_not_copied():
    values = np.ones((3, 2))
    assert np.shares_memory(read_features(pd.DataFrame(values, copy=False))[1], values)


def test_numbered_columns_have_no_names():
    schema, matrix = read_features(pd.DataFrame({1: ["b", "a"], 0: [5, 6]}))
    assert schema.names is None
    assert_array_equal(matrix, [[1, 5], [0, 6]])


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (pd.DataFrame({"a": [1], 0: [2]}), TypeError, "strings"),
        (pd.DataFrame([[1, 2]], columns=["duplicate", "duplicate"]), ValueError, "duplicate"),
        (pd.DataFrame({"z": [1j]}), ValueError, "Column 'z' .* complex"),
        (pd.DataFrame({"x": ["a"] * 200 + [{}]}, dtype=object), TypeError, "Column 'x'"),
        (pd.Series([1.0, 2.0]), ValueError, "Reshape"),
        (pl.LazyFrame({"a": [1]}), ValueError, "LazyFrame"),
    ],
)
def test_invalid_frame_raises(X, error, message):
    with pytest.raises(error, match=message):
        read_features(X)


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas-arrow"])
def test_time_of_day_keeps_nanoseconds(library):
    X = FROM_ARROW[library](pa.table({"x": pa.array([1, None, 2500], pa.time64("ns"))}))
    assert_array_equal(read_features(X)[1][:, 0], [1e-9, NAN, 2.5e-6])


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas-arrow"])
@pytest.mark.parametrize("encode", [lambda views: views, pa.Array.dictionary_encode])
def test_string_views_are_categories(library, encode):
    X = FROM_ARROW[library](pa.table({"x": encode(pa.array(["b", None, "a"], pa.string_view()))}))
    assert_array_equal(read_features(X)[1][:, 0], [1, NAN, 0])


def test_record_batch_has_column_names():
    schema, _ = read_features(pa.record_batch({"a": [1], "b": [2]}))
    assert schema.names == ("a", "b")
    with pytest.raises(ValueError, match="same order"):
        schema.encode(pa.record_batch({"b": [2], "a": [1]}))


def test_chunks_with_separate_dictionaries_share_categories():
    parts = ([2, None, 0], ["b", "unused", "c"]), ([0, 1, 2], ["a", None, "b"])
    chunks = [pa.DictionaryArray.from_arrays(pa.array(codes, pa.uint8()), d) for codes, d in parts]
    schema, matrix = read_features(pa.table({"x": pa.chunked_array(chunks)}))
    assert schema.levels == (("a", "b", "c"),)
    assert_array_equal(matrix[:, 0], [2, NAN, 1, 0, NAN, 1])


@pytest.mark.parametrize("encode", [lambda strings: strings, pa.Array.dictionary_encode])
@pytest.mark.parametrize(
    ("values", "codes"), [(["b", None, "a"], [1, NAN, 0]), ([None] * 3, [NAN] * 3)]
)
def test_long_string_column_gives_same_codes(make_frame, encode, values, codes):
    X = make_frame(x=encode(pa.array(values * MAX_ROWS_FOR_PYTHON_HASHING, pa.string())))
    assert_array_equal(read_features(X)[1][:, 0], codes * MAX_ROWS_FOR_PYTHON_HASHING)


@pytest.mark.parametrize(
    ("n_digits", "scale"), [(5, 0), (6, 2), (14, 7), (14, 22), (17, 3), (9, 30)]
)
def test_decimal_converts_to_nearest_float(make_frame, n_digits, scale):
    digits = np.random.default_rng(0).integers(-(10**n_digits), 10**n_digits, 300)
    decimals = [Decimal(integer).scaleb(-scale) for integer in digits.tolist()]
    X = make_frame(x=pa.array(decimals, pa.decimal128(38, scale)))
    assert read_features(X)[1][:, 0].tolist() == list(map(float, decimals))


def test_decimals_colliding_in_float64_raise(make_frame):
    X = make_frame(x=[Decimal("0.10000000000000000001"), Decimal(7), Decimal("0.1")])
    with pytest.raises(ValueError, match=r"Column 'x' of X holds 0.10* and 0.10*1,"):
        read_features(X)
