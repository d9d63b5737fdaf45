"""SQL over column types, encodings and settings that differ between databases."""

import datetime as dt
import ipaddress
import sqlite3
import sys
from uuid import UUID

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest

from jaxcart import DecisionTreeRegressor, export_sql
from tests.export.databases import evaluate_sql
from tests.export.models import get_fitted_model, make_dataset

DATABASE_ERRORS = sqlite3.Error, duckdb.Error, psycopg.Error
DAYS = pd.to_datetime(["2020-01-01", "2020-01-02", "2030-01-01"])

only_sqlite = pytest.mark.parametrize("dialect", ["sqlite"])
only_postgres = pytest.mark.parametrize("dialect", ["postgres"])
with_time_types = pytest.mark.parametrize("dialect", ["duckdb", "postgres"])


def fit_index_model(values, **options):
    """Return a tree that predicts the index of each of `values`, in a column named x."""
    X = values if isinstance(values, pa.Table) else pd.DataFrame({"x": values})
    return DecisionTreeRegressor(**options).fit(X, np.arange(len(X)))


@pytest.fixture
def query_literals(dialect, connection):
    def query_literals(model, literals, type_name=None, **options):
        """Return the predictions for `literals`, each a constant and then all in one table."""
        expression = export_sql(model, dialect, **options)
        values = [f"CAST('{text}' AS {type_name})" if type_name else text for text in literals]
        selects = [f"SELECT {value} AS x" for value in values]
        results = [
            connection.execute(f"SELECT {expression} FROM ({select}) AS t").fetchall()
            for select in [*selects, " UNION ALL ".join(selects)]
        ]
        assert [rows[0] for rows in results[:-1]] == results[-1]
        return [value for (value,) in results[-1]]

    return query_literals


@pytest.mark.parametrize(
    ("dialect", "type_name", "zone"),
    [
        *(("duckdb", f"TIMESTAMP{unit}", None) for unit in ("", "_S", "_MS", "_NS")),
        *(("duckdb", f"TIMESTAMPTZ{unit}", "UTC") for unit in ("", "_NS")),
        *((dialect, "DATE", None) for dialect in ("duckdb", "postgres")),
        *(("postgres", "TIMESTAMP", None), ("postgres", "TIMESTAMPTZ", "UTC")),
        *(("sqlite", "TEXT", None), ("sqlite", "TEXT", "UTC")),
    ],
)
def test_infinite_timestamps_reach_outermost_leaves(query_literals, type_name, zone):
    literals = ["-infinity", "2020-01-02 00:00:00" + ("+00:00" if zone else ""), "infinity"]
    for days in DAYS, DAYS - pd.to_timedelta([4000, 0, 3000], "D"):  # missing goes either way
        assert query_literals(fit_index_model(days.tz_localize(zone)), literals, type_name) == [
            0,
            1,
            2,
        ]


@pytest.mark.parametrize("dialect", ["duckdb"])
@pytest.mark.parametrize("type_name", ["DATE", "TIMESTAMP", "TIMESTAMP_NS"])
def test_infinite_timestamps_match_training_categories(query_literals, connection, type_name):
    literals = ["-infinity", "2020-01-01", "infinity"]
    X = connection.sql(f"SELECT UNNEST({literals})::{type_name} AS x").to_arrow_table()
    assert query_literals(fit_index_model(X, categorical_features=["x"]), literals, type_name) == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("dialect", ["sqlite", "duckdb"])
@pytest.mark.parametrize(("zone", "type_name"), [("", "TIMESTAMP_NS"), ("Z", "TIMESTAMPTZ_NS")])
def test_nanosecond_timestamps_keep_leaves(query_literals, dialect, zone, type_name):
    literals = [f"2024-01-01 00:00:00.{count:09}{zone}" for count in (0, 400, 800, 1200)]
    model = fit_index_model(pd.to_datetime(literals))
    assert query_literals(model, literals, "TEXT" if dialect == "sqlite" else type_name) == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("categorical_features", [None, ["x"]])
@pytest.mark.parametrize("start", [pd.Timestamp("2024-01-01"), pd.Timedelta(0)])
def test_postgres_rejects_splits_within_microsecond(start, categorical_features):
    times = start + pd.to_timedelta([0, 400, 5000], "ns")
    with pytest.raises(ValueError, match=r"stores microseconds.*'x'"):
        export_sql(fit_index_model(times, categorical_features=categorical_features), "postgres")


@only_postgres
def test_postgres_accepts_nanoseconds_far_from_splits(query_literals):
    literals = [f"2024-01-01 00:00:00.{count:09}" for count in (400, 5700, 999_999_999)]
    assert query_literals(fit_index_model(pd.to_datetime(literals)), literals, "TIMESTAMP") == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("zone", ["", "+00:00"])
def test_distant_and_negative_timestamps_match_categories(query_literals, dialect, zone):
    literals = [
        f"{time}{zone}"
        for time in ("0001-01-02 00:00:00.1", "1969-12-31 23:59:59.9", "9999-12-30 23:59:59.999985")
    ]
    times = pd.Series(map(dt.datetime.fromisoformat, literals), dtype=object)
    type_name = "TEXT" if dialect == "sqlite" else "TIMESTAMPTZ" if zone else "TIMESTAMP"
    assert query_literals(
        fit_index_model(times, categorical_features=["x"]), literals, type_name
    ) == [0, 1, 2]


@pytest.mark.parametrize(("zone", "other_zone"), [("Asia/Tokyo", None), (None, "UTC")])
def test_time_zone_mismatch_fails_query(dialect, connection, zone, other_zone):
    expression = export_sql(fit_index_model(DAYS.tz_localize(zone)), dialect)
    with pytest.raises(DATABASE_ERRORS, match=r"Column x holds 2020.* a time zone, as in fit"):
        evaluate_sql(
            dialect, connection, expression, pd.DataFrame({"x": DAYS.tz_localize(other_zone)})
        )


@with_time_types
def test_other_kind_of_time_fails_query(query_literals):
    with pytest.raises(DATABASE_ERRORS, match="is not a datetime"):
        query_literals(fit_index_model(DAYS), ["1 day"], "INTERVAL")
    for literal, type_name in ("2020-01-01", "TIMESTAMP"), ("12:00:00+05", "TIMETZ"):
        with pytest.raises(DATABASE_ERRORS, match=r"is not a duration|cannot cast"):
            query_literals(fit_index_model(DAYS - DAYS[0]), [literal], type_name)


@with_time_types
def test_calendar_intervals_match_arrow_intervals(query_literals):
    intervals = {"-13 months": (-13, 0, 0), "1 month 2 days": (1, 2, 0), "1 year": (12, 0, 0)}
    intervals |= {"400 years 0.25 seconds": (4800, 0, 250_000_000)}
    X = pa.table({"x": list(map(pa.MonthDayNano, intervals.values()))})
    model = fit_index_model(X, categorical_features=["x"])
    assert query_literals(model, intervals, "INTERVAL") == [0, 1, 2, 3]


@only_sqlite
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("kind", ["M8", "m8"])
def test_sqlite_time_unit_converts_numbers(query_literals, kind, unit):
    counts = [-1100, 3, 1_700_000_000_123, -(2**63)]  # the last is NaT
    model = fit_index_model(np.array(counts).view(f"{kind}[{unit}]"), categorical_features=["x"])
    assert query_literals(model, counts, time_unit=unit) == [0, 1, 2, 3]
    assert query_literals(model, map(float, counts[:3]), time_unit={"x": unit}) == [0, 1, 2]


@only_sqlite
@pytest.mark.parametrize("number", [0, 31_536_000_000, 1704067200, 1704067200.5, 2460310.5])
def test_sqlite_datetime_number_without_unit_fails_query(query_literals, number):
    with pytest.raises(sqlite3.OperationalError, match=rf"Column x holds {number}.*time_unit"):
        query_literals(fit_index_model(DAYS), [number])


@pytest.mark.parametrize(
    ("dialect", "time_unit", "message"),
    [
        ("sqlite", "seconds", "'ms' or 'ns' or 's' or 'us'"),
        ("sqlite", {"x": None}, "Got None"),
        ("sqlite", {"y": "s"}, r"\['x'\]; got \['y'\]"),
        ("duckdb", "s", "only for SQLite"),
    ],
)
def test_invalid_time_unit_raises(dialect, time_unit, message):
    with pytest.raises(ValueError, match=message):
        export_sql(fit_index_model(DAYS), dialect, time_unit=time_unit)


@pytest.mark.slow
def test_booleans_under_random_thresholds_match_predict(dialect, connection):
    X, y = make_dataset(True)
    X = X.assign(a=X["a"] > 0, b=(X["b"] > 0).astype("boolean").mask(X["b"].isna()))
    model = get_fitted_model("ExtraTreesRegressor").__sklearn_clone__().fit(X, y)
    thresholds = np.concatenate([tree.tree_.threshold[tree.tree_.feature == 0] for tree in model])
    assert len(set(thresholds) - {0.5}) > 0
    near = np.resize([*thresholds, *np.nextafter(thresholds, 1), np.nan, -np.inf], len(X))
    for rows in X, X.astype({"a": int}), X.assign(a=near), X.assign(a=near.astype("f4")):
        actual = evaluate_sql(dialect, connection, export_sql(model, dialect), rows)
        np.testing.assert_allclose(actual, model.predict(rows), rtol=1e-13)


@only_postgres
def test_postgres_rounded_float_output_fails_query(query_literals, connection):
    model = fit_index_model([False, True])
    assert query_literals(model, ["1e300", "0.5"], "FLOAT8") == [1, 0]
    with connection.transaction(force_rollback=True):
        connection.execute("SET extra_float_digits = 0")
        assert query_literals(model, ["0", "1"], "FLOAT8") == [0, 1]
        with pytest.raises(psycopg.DataError, match="SET extra_float_digits = 1"):
            query_literals(model, ["0.5000000000000001"], "FLOAT8")


@pytest.mark.parametrize("training_dtype", ["f2", "f4", "f8"])
def test_float_categories_match_across_widths(dialect, connection, training_dtype):
    values = np.array([-0.1, 0.0, 1 / 3, 60001.0 if training_dtype == "f2" else 123_456_789.0])
    training = values.astype(training_dtype)
    model = fit_index_model(
        np.append(training, training.dtype.type("nan")), categorical_features=[0]
    )
    neighbours = [np.nextafter(training, training.dtype.type(limit)) for limit in ("-inf", "inf")]
    ties = np.concatenate([(training.astype("f8") + other) / 2 for other in neighbours])
    others = np.concatenate([values, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    columns = [others, values.astype("f4").astype("f8")]
    for column in columns if dialect == "sqlite" else [*columns, values.astype("f4")]:
        X = pd.DataFrame({"x": column})
        actual = evaluate_sql(dialect, connection, export_sql(model, dialect), X)
        assert actual == model.predict(X).tolist()
        assert actual[:3] == [0, 1, 2]


@pytest.mark.parametrize("name", ["c", "value", "is_float32"])
def test_column_named_as_internal_alias_matches_categories(dialect, connection, name):
    X = pd.DataFrame({name: np.float32([0.1, 0.2, 0.3])})
    model = fit_index_model([0.1, 0.2, 0.3], categorical_features=[0])
    expression = export_sql(model, dialect, feature_names=[name])
    assert evaluate_sql(dialect, connection, expression, X) == [0, 1, 2]


def test_binary_columns_match_categories(dialect, connection):
    X = pd.DataFrame({"x": [b"a\\b", "Köln".encode(), b"", None]})
    expression = export_sql(fit_index_model(X["x"]), dialect)
    assert evaluate_sql(dialect, connection, expression, X) == [0, 1, 2, 3]
    assert evaluate_sql(dialect, connection, expression, pd.DataFrame({"x": [b"\xff"]})) == [3]
    with pytest.raises(ValueError, match="not valid UTF-8"):
        export_sql(fit_index_model([b"\xff", b"a"]), dialect)


@pytest.mark.parametrize(
    ("dialect", "type_name", "values"),
    [
        *(
            (dialect, "UUID", [UUID(int=10), UUID(int=2**127)])
            for dialect in ("duckdb", "postgres")
        ),
        ("postgres", "INET", list(map(ipaddress.ip_address, ["192.0.2.1", "2001:db8::1"]))),
    ],
)
def test_identifier_types_match_categories(query_literals, type_name, values):
    assert query_literals(fit_index_model([*values, None]), values, type_name) == [0, 1]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("LATIN1", ["Köln", "KÖLN\xa0", "STRASSE", "straße", "Koln"]),
        ("WIN1252", ["Köln", "ŠKODA ", "…Köln", "…"]),
        ("WIN1251", ["МОСКВА", "\xa0москва", "Мос"]),
        ("EUC_KR", ["서울", "\u3000서울", "МОСКВА"]),
        ("SQL_ASCII", ["KÖLN\u2003", "서울", "МОСКВА", "straẞe", "à", "\u212aöln"]),
    ],
)
def test_postgres_categories_match_in_any_encoding(connect_postgres, encoding, texts):
    categories = ["Köln", "Straße", "škoda", "Москва", "서울", "a\\b", "…", "à", "À", None]
    model = fit_index_model(categories)
    X = pd.DataFrame({"x": [*texts, "A\\B\t", "K\\303\\266ln", None]})
    actual = evaluate_sql("postgres", connect_postgres(encoding), export_sql(model, "postgres"), X)
    assert actual == model.predict(X).tolist()
    assert len(set(actual)) > 2


def test_postgres_labels_keep_characters_in_any_encoding(connect_postgres):
    X, labels = pd.DataFrame({"x": [0.0, 1.0]}), ["a\xa0b", "€\\"]
    model = get_fitted_model("DecisionTreeClassifier").__sklearn_clone__().fit(X, labels)
    for encoding in "WIN1252", "SQL_ASCII":
        expression = export_sql(model, "postgres")
        assert evaluate_sql("postgres", connect_postgres(encoding), expression, X) == labels


def test_category_with_every_cased_letter_matches(dialect, connection):
    letters = "".join(c for c in map(chr, range(sys.maxunicode + 1)) if c != c.casefold())
    expression = export_sql(fit_index_model([letters.casefold(), None]), dialect)
    assert evaluate_sql(dialect, connection, expression, pd.DataFrame({"x": [letters, "a"]})) == [
        0,
        1,
    ]


def test_long_names_match_columns(dialect, connection):
    X, _ = make_dataset(True)
    names = [f"{name} {'é' * 40}" for name in X]
    model, rows = get_fitted_model("DecisionTreeRegressor"), X.set_axis(names, axis=1)
    actual = evaluate_sql(
        dialect, connection, export_sql(model, dialect, feature_names=names), rows
    )
    assert actual == model.predict(X).tolist()


@pytest.mark.parametrize(
    ("dialect", "names"),
    [
        ("postgres", ["a" * 63 + "1", "a" * 63 + "2"]),
        ("postgres", ["a" * 62, "a" * 62 + "é"]),
        ("duckdb", ["a", "A"]),
    ],
)
@pytest.mark.parametrize("first_column", [[0, 0, 0], [0, 0, 1]], ids=["unused", "used"])
def test_colliding_names_raise(dialect, names, first_column):
    model = DecisionTreeRegressor().fit(np.c_[first_column, [0, 1, 1]], [0, 1, 5])
    with pytest.raises(
        ValueError, match=r"cannot distinguish .* (63 bytes|letter case).*feature_names"
    ):
        export_sql(model, dialect, feature_names=names)
