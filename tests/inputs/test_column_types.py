"""Each type of value is read by its type or rejected, and matches its other representations."""

import datetime as dt
import ipaddress
import pickle
from dataclasses import dataclass, replace
from enum import Enum, Flag
from pathlib import Path, PurePosixPath

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil.relativedelta import relativedelta
from numpy.testing import assert_array_equal
from pyarrow import compute

from jaxcart import DecisionTreeRegressor, load, save
from jaxcart.inputs.features import read_features
from tests.inputs.objects import UUIDS, Colour, Size, make_format_2_frame

NAN, DAY = np.nan, 86400
Access = Flag("Access", "READ WRITE")


@dataclass(frozen=True)
class Point:
    x: int = 0


def make_frame(values, dtype=None):
    return pd.DataFrame({"x": pd.Series(values, dtype=dtype)})


def list_object_inputs(values):
    objects = np.fromiter(values, object)
    structured = np.empty(len(objects), [("x", object)])
    structured["x"] = objects
    return make_frame(objects, object), structured


def list_arrow_frames(values, with_polars=True):
    table = pa.table({"x": values})
    tables = [table, table.to_pandas(types_mapper=pd.ArrowDtype)]
    return [*tables, pl.from_arrow(table)] if with_polars else tables


def encode_after_fit(training, X_test, categorical_features="from_dtype"):
    return read_features(training, categorical_features)[0].encode(X_test)[:, 0]


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (pa.MonthDayNano([1, 2, 500_000_000]), "duration", 32 * DAY + 0.5),
        (relativedelta(years=1, weeks=1, hours=-1), "duration", 367 * DAY - 3600),
        (2 * pd.DateOffset(months=1, milliseconds=250), "duration", 60 * DAY + 0.5),
        (pd.offsets.Day(2), "duration", 2 * DAY),
        (pd.offsets.Week(2), "duration", 14 * DAY),
        (pd.offsets.Nano(5), "duration", 5e-9),
        (dt.datetime.min.replace(tzinfo=dt.timezone.max), "datetime", -62135596800 - DAY + 60),
        (np.array(1.5), "number", 1.5),
        (jnp.bfloat16.dtype.type(1.5), "number", 1.5),
        (pa.scalar(7), "number", 7),
        (UUIDS[0], "text", "00000000-0000-0000-0000-000000000001"),
        (Size.SMALL, "text", "SMALL"),
        (Colour.RED, "text", "red"),
        (Access.READ | Access.WRITE, "text", "READ|WRITE"),
        (Access(0), "text", "0"),
        (PurePosixPath("a/b"), "text", "a/b"),
        (ipaddress.ip_address("192.0.2.1"), "text", "192.0.2.1"),
        (bytearray(b"a"), "text", "a"),
        (memoryview(b"a"), "text", "a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_object_is_read_by_type(value, kind, expected):
    for X in list_object_inputs([value, None, pd.NA, np.ma.masked]):
        schema, matrix = read_features(X)
        assert schema.kinds == (kind,)
        assert (schema.levels[0][0] if kind == "text" else matrix[0, 0]) == expected
        assert np.isnan(matrix[:, 0]).tolist() == [False, True, True, True]
        assert_array_equal(schema.encode(X), matrix)


@pytest.mark.parametrize(
    "value",
    [
        *((1, 2), frozenset("ab"), range(2), [1], np.arange(2), object(), Point(), len),
        *(pd.offsets.MonthEnd(), pd.offsets.BusinessDay(), pd.offsets.Week(weekday=0)),
        *(pd.DateOffset(day=1), relativedelta(weekday=0), relativedelta(hour=0)),
        *(dt.time(1, tzinfo=dt.UTC), dt.timedelta.max),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_object_raises_with_column_name(value):
    text_schema = read_features(make_frame(["a"]))[0]
    for X in list_object_inputs([value, None]):
        for read in read_features, text_schema.encode:
            with pytest.raises(TypeError, match="Column 'x' of X cannot be read"):
                read(X)


@pytest.mark.parametrize("field", [("x", "f8", (2,)), ("x", [("y", "f8")])])
def test_nested_structured_field_raises(field):
    with pytest.raises(TypeError, match="Column 'x' of X has the nested dtype"):
        read_features(np.zeros(2, [field]))


def test_distinct_objects_stay_distinct_or_raise():
    assert len(read_features(make_frame([b"\xff", b"\\xff"]))[0].levels[0]) == 2
    with pytest.raises(ValueError, match=r"Column 'x' .* both be the category 'SMALL'"):
        read_features(make_frame([Size.SMALL, Enum("Town", "SMALL").SMALL]))


def test_arrow_intervals_are_durations():
    values = pa.array([pa.MonthDayNano([1, 2, 0]), None, pa.MonthDayNano([0, -1, 1000])])
    for X in *list_arrow_frames(values, with_polars=False), pa.table({"x": values}).to_pandas():
        encoded = encode_after_fit(make_frame(pd.to_timedelta([1], "D")), X)
        assert_array_equal(encoded, [32 * DAY, NAN, -86399.999999])


@pytest.mark.parametrize(
    ("training", "values"),
    [
        (UUIDS, pa.array([UUIDS[1].bytes, None], pa.uuid())),
        ([False, True], pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2, None], pa.int8()))),
        (pd.interval_range(0, 2), pa.array(pd.array([pd.Interval(1, 2), None]))),
        (pd.cut([1, 7], [0, 5, 9]), pa.table(make_frame(pd.cut([7, 20], [0, 5, 9])))["x"]),
        (pd.to_datetime(["2020", "2021"]), pa.array(pd.array(["2021", None], "period[Y]"))),
        ([b"a", b"b"], pa.array([b"b", None], pa.binary_view()).dictionary_encode()),
    ],
    ids=["uuid", "bool8", "interval", "cut", "period", "binary_view"],
)
def test_arrow_type_matches_pandas_values(training, values):
    training = make_frame(training)
    for X in list_arrow_frames(values):
        assert_array_equal(encode_after_fit(training, X, ["x"]), [1, NAN])
        assert_array_equal(encode_after_fit(X, training, ["x"]), [NAN, 0])


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["{}"], pa.json_()),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2))),
        pa.ExtensionArray.from_storage(pa.opaque(pa.binary(), "shape", "maker"), pa.array([b"a"])),
    ],
    ids=lambda values: values.type.extension_name,
)
def test_unknown_extension_type_raises(values):
    for X in list_arrow_frames(values):
        with pytest.raises(TypeError, match=r"Column 'x' of X has the extension type 'arrow\."):
            read_features(X)


def test_run_end_encoded_column_keeps_type():
    integers = compute.run_end_encode(pa.array([2**60, 2**60 + 1, 2**60 + 1, None]))
    assert_array_equal(read_features(pa.table({"x": integers}), ["x"])[1][:, 0], [0, 1, 1, NAN])
    times = compute.run_end_encode(pa.array([1], pa.timestamp("s", "UTC")))
    assert read_features(pa.table({"x": times}))[0].zoned == (0,)


FLOATS = np.array([-0.1, 1 / 3, 123_456_789.0, 1e20])
FLOAT_FRAME_FACTORIES = {
    "pandas": make_frame,
    "categorical": lambda values: make_frame(values).astype("category"),
    "nullable": lambda values: make_frame(pd.array(values)),
    "objects": lambda values: make_frame(np.fromiter(values, object)),
    "polars": lambda values: pl.DataFrame({"x": values}),
    "dictionary": lambda values: pa.table({"x": pa.array(values).dictionary_encode()}),
}


@pytest.mark.parametrize("make_input", FLOAT_FRAME_FACTORIES.values(), ids=FLOAT_FRAME_FACTORIES)
@pytest.mark.parametrize(("training_dtype", "dtype"), [("f8", "f4"), ("f4", "f8")])
def test_float_categories_match_across_widths(make_input, training_dtype, dtype):
    training, X_test = FLOATS.astype(training_dtype), np.r_[FLOATS, 0.3333, NAN].astype(dtype)
    encoded = encode_after_fit(make_input(training), make_input(X_test), ["x"])
    assert_array_equal(encoded, [0, 1, 2, 3, NAN, NAN])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_categories_match_float64(dtype):
    X = np.array([[0.1], [0.2], [100.1]])
    for training, X_test in (X, X.astype(dtype)), (X.astype(dtype), X):
        assert_array_equal(encode_after_fit(training, X_test, [0]), [0, 1, 2])


def test_widened_float32_matches_categories_and_near_values_do_not():
    training = make_frame([0.1, 0.5, 20_000_001.0], "category")
    X_test = make_frame([float(np.float32(0.1)), 0.1 + 1e-12, 0.5 + 1e-12, 20_000_000.0])
    assert_array_equal(encode_after_fit(training, X_test), [0, NAN, NAN, NAN])
    durations = [make_frame(pd.to_timedelta([count], "ns")) for count in (500_000_001, 500_000_000)]
    assert_array_equal(encode_after_fit(*durations, ["x"]), [NAN])


def test_float32_value_of_two_categories_raises():
    with pytest.raises(ValueError, match=r"Column 'x' of X is float32.* 0\.3 and 0\.30+4"):
        encode_after_fit(make_frame([0.3, 0.1 + 0.2], "category"), make_frame([0.3], "f4"))


TOKYO = pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo")


@pytest.mark.parametrize(
    "make_input",
    [
        make_frame,
        lambda times: make_frame(times, object),
        lambda times: make_frame(times, "category"),
        lambda times: pl.from_pandas(make_frame(times)),
        lambda times: pa.table({"x": times}),
    ],
)
def test_time_zone_mismatch_raises_with_column_name(make_input):
    zoned, naive = make_input(TOKYO), make_input(TOKYO.tz_localize(None))
    with pytest.raises(ValueError, match="Column 'x' of X has no time zone, but had one"):
        encode_after_fit(zoned, naive)
    with pytest.raises(ValueError, match="Column 'x' of X has a time zone, but had none"):
        encode_after_fit(naive, zoned)
    in_utc = make_input(TOKYO.tz_convert("UTC"))
    assert_array_equal(encode_after_fit(zoned, in_utc, ["x"]), [0, 1])
    assert np.isnan(encode_after_fit(zoned, make_frame([None], "M8[s]"))).all()


@pytest.mark.parametrize("naive", [dt.datetime(2024, 1, 1), dt.date(2024, 1, 1)])
def test_zoned_and_naive_datetimes_in_one_column_raise(naive):
    for values in [naive, TOKYO[0]], [TOKYO[0], naive]:
        for X in list_object_inputs(values):
            with pytest.raises(TypeError, match="'x' of X mixes datetimes with and without"):
                read_features(X)


@pytest.mark.parametrize(
    "training",
    [
        *(make_frame([None] * 2, dtype) for dtype in (float, "Int64", "M8[s]", "m8[s]", object)),
        *(make_frame([None] * 2, dtype) for dtype in ("M8[s, UTC]", "string", "category")),
        *(pl.DataFrame({"x": [None]}, {"x": t}) for t in (pl.Null, pl.Boolean, pl.List(pl.Int8))),
        *(pa.table({"x": pa.nulls(2, dtype)}) for dtype in (pa.null(), pa.json_())),
    ],
)
def test_all_missing_column_accepts_any_values(training):
    schema = read_features(training)[0]
    for values in ["a"], [1.5], TOKYO[:1], [dt.date.min], [[1, 2]], [1j], [object()]:
        assert schema.encode(make_frame(values)).shape == (1, 1)


@pytest.mark.parametrize("row", [0, 1, 8, 9, 9999])
def test_column_with_one_value_rejects_other_kind(row):
    values = np.where(np.arange(10_000) == row, 1.0, NAN)
    with pytest.raises(ValueError, match="holds text values"):
        encode_after_fit(make_frame(values), make_frame(["a"]))


def test_saved_model_keeps_column_properties(tmp_path):
    X = pd.DataFrame({"dose": pd.Categorical(np.float32([0.1, 0.2, 0.3])), "note": NAN})
    model = DecisionTreeRegressor().fit(X, [10, 20, 30])
    save(model, tmp_path / "model")
    X_test = pd.DataFrame({"dose": [0.1, 0.2, 0.3], "note": "new"})
    for restored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(restored.predict(X_test), [10, 20, 30])


@pytest.mark.parametrize(
    "fields", [{"all_missing": (1,)}, {"level_dtypes": ("int8",)}, {"level_dtypes": ()}]
)
def test_invalid_schema_field_raises(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        replace(read_features([[1.0]])[0], **fields)


def test_released_model_reads_custom_objects_as_before(tmp_path):
    model, X = load(Path(__file__).with_name("saved") / "objects.jaxcart"), make_format_2_frame()
    save(model, tmp_path / "model")
    for restored in model, load(tmp_path / "model"):
        assert_array_equal(restored.schema_.encode(X).T, [[0, 1, NAN]] * X.shape[1])
        assert_array_equal(restored.predict(X), [0, 1, 5])
