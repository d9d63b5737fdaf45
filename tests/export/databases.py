"""Evaluation of a SQL expression on every row of a data frame, in each database."""

import pandas as pd
import pyarrow as pa

POSTGRES_TYPES = {
    "bool": "BOOLEAN",
    "int64": "BIGINT",
    "float": "REAL",
    "double": "DOUBLE PRECISION",
    "string": "TEXT",
    "large_string": "TEXT",
    "binary": "BYTEA",
    "date32": "DATE",
    "time64": "TIME",
    "duration": "INTERVAL",
    "timestamp": "TIMESTAMP",
}


def evaluate_sql(dialect, connection, expression, X):
    """Return the value of `expression` for each row of `X`."""
    LOADERS[dialect](connection, X)
    return [value for (value,) in connection.execute(f"SELECT {expression} FROM x").fetchall()]


def quote_identifier(name):
    """Return `name` as a quoted identifier."""
    return '"' + name.replace('"', '""') + '"'


def convert_to_arrow(X):
    """Return `X` as an Arrow table, in which NaN in a column of float64 stays NaN."""
    return pa.table({name: pa.array(X[name], from_pandas=X[name].dtype != float) for name in X})


def load_sqlite(connection, X):
    """Store `X` as the table x, with times as ISO 8601 text and durations as seconds."""

    def convert_value(value):
        if isinstance(value, pd.Timedelta):
            return value / pd.Timedelta(seconds=1)
        return value.isoformat() if hasattr(value, "isoformat") else value

    rows = [
        [None if pd.isna(v) else convert_value(v) for v in row] for row in X.astype(object).values
    ]
    connection.execute("DROP TABLE IF EXISTS x")
    connection.execute(f"CREATE TABLE x ({', '.join(map(quote_identifier, X))})")
    connection.executemany(f"INSERT INTO x VALUES ({', '.join('?' * X.shape[1])})", rows)


def load_duckdb(connection, X):
    """Register `X` as the table x. If it has a column "enum", categoricals become ENUMs."""
    connection.register("x", X if "enum" in X else convert_to_arrow(X))


def load_postgres(connection, X):
    """Store `X` as the table x. A column named "enum" gets an ENUM type."""
    table, definitions = convert_to_arrow(X), []
    connection.execute("DROP TABLE IF EXISTS x; DROP TYPE IF EXISTS category")
    for field in table.schema:
        dtype = getattr(field.type, "value_type", field.type)
        type_name = POSTGRES_TYPES[str(dtype).split("[")[0]]
        if field.name == "enum":
            labels = ", ".join(map(repr, X["enum"].cat.categories))
            connection.execute(f"CREATE TYPE {(type_name := 'category')} AS ENUM ({labels})")
        suffix = " WITH TIME ZONE" if getattr(dtype, "tz", None) else ""
        definitions.append(f"{quote_identifier(field.name)} {type_name}{suffix}")
    connection.execute(f"CREATE TABLE x ({', '.join(definitions)})")
    rows = zip(*(column.to_pylist() for column in table.columns))
    connection.cursor().executemany(
        f"INSERT INTO x VALUES ({', '.join(['%s'] * X.shape[1])})", rows
    )


LOADERS = {"sqlite": load_sqlite, "duckdb": load_duckdb, "postgres": load_postgres}
