"""Irregular columns and labels: unusual types, unparsed text and variant spellings."""

from datetime import UTC, datetime
from enum import Enum
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, export_text, stack_models
from jaxcart.inputs.features import read_features
from jaxcart.inputs.targets import read_labels


def make_labelled_frame(labels):
    return pd.DataFrame([[0.0, 1.0], [2.0, 3.0]], columns=labels)


@pytest.mark.parametrize(
    "labels",
    [
        [2021, 2022],
        pd.RangeIndex(2),
        [1, 0],
        [0.5, np.nan],
        [True, False],
        pd.date_range("2024", periods=2),
        pd.MultiIndex.from_tuples([("price", 1), ("price", 2)]),
    ],
    ids=repr,
)
def test_column_labels_of_any_type_are_checked(labels):
    X = make_labelled_frame(labels)
    schema, matrix = read_features(X)
    assert schema.names is None
    for equivalent in X.copy(), X.to_numpy():
        assert_array_equal(schema.encode(equivalent), matrix)
    with pytest.raises(ValueError, match="same order"):
        schema.encode(X.iloc[:, ::-1])
    with pytest.raises(ValueError, match=r"unseen at fit time:\n- 7"):
        schema.encode(make_labelled_frame([7, 8]))


def test_column_labels_match_across_types():
    for fitted, equivalent in ([1, 2], [1.0, 2.0]), ([1, 2], ["1", "2"]), (["0", "1"], [0, 1]):
        schema = read_features(make_labelled_frame(fitted))[0]
        schema.encode(make_labelled_frame(equivalent))
        with pytest.raises(ValueError, match="same order"):
            schema.encode(make_labelled_frame(equivalent[::-1]))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        read_features(make_labelled_frame(["a", "b"]))[0].encode(make_labelled_frame([0, 1]))
    model = DecisionTreeRegressor().fit(make_labelled_frame([2021, 2022]), [0, 1])
    assert export_text(model).startswith("|--- 2021 <=")


@pytest.mark.parametrize("frequency", ["Y", "Q-MAR", "M", "W", "D", "h", "ms"])
def test_periods_are_read_as_start_times(frequency):
    periods = pd.Series(pd.period_range("2025-01-06", periods=3, freq=frequency)).reindex(range(4))
    X, starts = periods.to_frame("t"), read_features(periods.dt.start_time.to_frame("t"))
    for variant in X, X.astype(object), pa.Table.from_pandas(X, preserve_index=False):
        schema, matrix = read_features(variant)
        assert schema == starts[0]
        assert_array_equal(matrix, starts[1])
    assert_array_equal(starts[0].encode(X.astype("category")), starts[1])


def test_repeated_daylight_saving_hour_stays_distinct():
    zone = ZoneInfo("Europe/Berlin")
    rows = [[datetime(2024, 10, 27, 2, 30, tzinfo=zone, fold=fold)] for fold in (0, 1)]
    for X in rows, pd.DataFrame(np.array(rows), dtype=object):
        assert_array_equal(read_features(X)[1], [[row[0].timestamp()] for row in rows])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_category_matches_across_case_and_whitespace(frame):
    schema = read_features(frame({"x": ["AB", "Straße", "ab", "yes "]}))[0]
    values = ["YES", "\tyes", "STRASSE", "ab", "AB", "Ab", "y es"]
    assert_array_equal(schema.encode(frame({"x": values}))[:, 0], [3, 3, 1, 2, 0, np.nan, np.nan])


def test_stacked_models_match_categories_like_single_models():
    frames = [pd.DataFrame({"x": ["no", "no", word]}) for word in ("yes", "Yes")]
    stack = stack_models(DecisionTreeRegressor().fit(X, [0, 0, 7]) for X in frames)
    assert_array_equal(stack(stack.encode(frames[0])), [[0, 0, 7]] * 2)


DAYS = pd.date_range("2024-01-01 09:30", periods=40, freq="35D")
FORMATS = "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ", "%b %d, %Y", "%Y-%m"


@pytest.mark.parametrize(
    "values",
    [
        *(
            [template.format(k * 37.5) for k in range(40)]
            for template in ("{}", " {:.0f}", "${:,.2f}")
        ),
        *([template.format(k / 7) for k in range(40)] for template in ("{:.1%}", "-{:e}")),
        [f"{k},5" for k in range(40)],
        list(range(40)),
        *(list(DAYS.strftime(template)) for template in (*FORMATS, "%d%b%Y", "%a, %d %B %Y")),
        *(
            list(DAYS.strftime(template))
            for template in ("%Y%m%dT%H%M%S", "%d%b%Y:%H:%M", "%F %T CEST")
        ),
        [day.ctime() for day in DAYS],
        *([str(day - DAYS[9]) for day in DAYS], [(day - DAYS[0]).isoformat() for day in DAYS]),
        [f"{k * 9}:30:00" for k in range(40)],
    ],
    ids=lambda values: str(values[-1]),
)
def test_unparsed_numbers_and_dates_raise_unless_declared(values):
    X = pd.DataFrame({"hp": [*values, "?", None]})
    with pytest.raises(ValueError, match=r"'hp'.*look like (numbers|dates).*except for '\?'"):
        read_features(X)
    assert len(read_features(X, ["hp"])[0].levels[0]) == 41
    assert len(read_features(X.astype("category"))[0].levels[0]) == 41


@pytest.mark.parametrize("template", ["A{}", "{}th Street", "{0}-{0}9", "Market {}", "{}"])
def test_codes_and_few_numbers_are_categories(template):
    values = [template.format(k) for k in range(31 if template == "{}" else 60)]
    assert len(read_features(pd.DataFrame({"x": values}))[0].levels[0]) == len(values)


class Answer(str, Enum):  # noqa: UP042, since NumPy misreads only this kind of enum
    NO, YES = "no", "yes"


BIG, ZONED = 2**53, [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2)]
DATES = [time.date() for time in ZONED]


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (pd.DataFrame({"id": [BIG, BIG + 1], "z": [0.0, 1.0]}), [[BIG, 0], [BIG + 1, 1]]),
        (pl.DataFrame({"id": [BIG, BIG + 1], "z": [0.0, 1.0]}), [[BIG, 0], [BIG + 1, 1]]),
        (pa.table({"id": [BIG, BIG + 1], "z": [0.0, 1.0]}), [[BIG, 0], [BIG + 1, 1]]),
        (np.array([BIG + 1, 1.0], object), [BIG + 1, 1]),
        (pl.Series(ZONED), ZONED),
        (pl.DataFrame({"on": DATES, "n": [1, 2]}), [[DATES[0], 1], [DATES[1], 2]]),
        *((y, y) for y in ([BIG + 1, 1.0], [2**63 + 1, -1], [[1, "a"], [2, "b"]], ["a\0", "a"])),
        (list(Answer), list(Answer)),
    ],
)
def test_labels_round_trip_through_predict(y, expected):
    assert DecisionTreeClassifier().fit([[0], [1]], y).predict([[0], [1]]).tolist() == expected


@pytest.mark.parametrize("y", [[1, "a"], [b"a", "a"], [BIG + 1, 0.5]])
def test_labels_without_common_type_raise(y):
    with pytest.raises(ValueError, match="Unknown label type"):
        read_labels(y, 2)


@pytest.mark.parametrize(("y", "key"), [([0, 1], "1"), (["no", "yes"], "Yes")])
def test_class_weight_with_misspelled_label_raises(y, key):
    with pytest.raises(ValueError, match=f"names '{key}', where y holds"):
        DecisionTreeClassifier(class_weight={key: 5}).fit([[0], [1]], y)
