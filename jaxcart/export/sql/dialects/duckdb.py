"""The DuckDB dialect.

DuckDB type-checks every branch of a CASE, so each branch must be valid for every type that the
column may have.
"""

import math
from collections.abc import Mapping

from sqlglot import exp

from jaxcart.export.sql.dialects.base import (
    Dialect,
    Expression,
    create_column,
    create_number,
    describe_datetime_mismatch,
    quote_name,
)

_NAIVE_TYPES = "'DATE', 'TIMESTAMP', 'TIMESTAMP_S', 'TIMESTAMP_MS', 'TIMESTAMP_NS'"
_ZONED_TYPES = "'TIMESTAMP WITH TIME ZONE', 'TIMESTAMPTZ_NS'"
# The accepted types, by whether the feature had a time zone in fit. None is unknown.
_DATETIME_TYPES = {
    False: _NAIVE_TYPES,
    True: _ZONED_TYPES,
    None: f"{_NAIVE_TYPES}, {_ZONED_TYPES}",
}
# Conversions to seconds, which are tried from the finest to the coarsest. The first is NULL for an
# infinite time, and for one that is 292 years or more from 1970.
_FROM_NANOSECONDS = "TRY(EPOCH_NS(:x) // 1000000000 + EPOCH_NS(:x) % 1000000000 / 1e9)"
_FROM_MICROSECONDS = "TRY(:count // 1000000 + :count % 1000000 / 1e6)"
# EPOCH_US and ISINF do not bind for TIMESTAMPTZ_NS.
_MICROSECONDS = f"""CASE WHEN TYPEOF(:x) IN ({_ZONED_TYPES}) THEN EPOCH_US(CAST(:x AS TIMESTAMPTZ))
    ELSE EPOCH_US(CAST(:x AS TIMESTAMP)) END"""
_FROM_INFINITY = "TRY_CAST(CAST(:x AS TEXT) AS DOUBLE)"


class DuckDB(Dialect):
    """Expressions for DuckDB."""

    syntax = "duckdb"

    def create_float(self, value: float) -> Expression:
        """Return a literal of `value` with an exponent.

        Without one it would be a DECIMAL, which DuckDB may round to another float.
        """
        if math.isinf(value) or "e" in repr(value):
            return super().create_float(value)
        return create_number(f"{value!r}e0")

    def create_float32_test(self, name: str) -> Expression:
        """Return a test that the column `name` has the type FLOAT."""
        return self.fill_template("TYPEOF(:x) = 'FLOAT'", x=create_column(name))

    def read_datetime(self, name: str, is_zoned: bool | None, unit: str | None) -> Expression:
        """Return the date or timestamp column `name` as seconds since 1970."""
        return self.fill_template(
            f"""CASE WHEN TYPEOF(:x) IN ({_DATETIME_TYPES[is_zoned]}) THEN
                COALESCE({_FROM_NANOSECONDS}, {_FROM_MICROSECONDS}, EPOCH(:x), {_FROM_INFINITY})
                ELSE ERROR(:message) END""",
            x=create_column(name),
            count=self.fill_template(_MICROSECONDS, x=create_column(name)),
            message=self._describe_value(name, describe_datetime_mismatch(is_zoned)),
        )

    def read_duration(self, name: str, unit: str | None) -> Expression:
        """Return the interval or time-of-day column `name` as seconds."""
        return self.fill_template(
            f"""CASE WHEN TYPEOF(:x) IN ('INTERVAL', 'TIME', 'TIME_NS') THEN
                COALESCE({_FROM_NANOSECONDS}, {_FROM_MICROSECONDS}, EPOCH(:x))
                ELSE ERROR(:message) END""",
            x=create_column(name),
            count=self.fill_template("EPOCH_US(:x)", x=create_column(name)),
            message=self._describe_value(name, "is not a duration"),
        )

    def read_text(self, name: str) -> Expression:
        """Return the column `name` as text with a binary collation.

        A BLOB is decoded, since a cast would escape its bytes. One that is not UTF-8 becomes NULL,
        which is correct because no exported category is such a byte string.
        """
        return self.fill_template(
            '''CASE WHEN TYPEOF(:x) = 'BLOB' THEN TRY(DECODE(CAST(CAST(:x AS TEXT) AS BLOB)))
                ELSE CAST(:x AS TEXT) END COLLATE "C"''',
            x=create_column(name),
        )

    def fold_case(self, key: Expression, folds: Mapping[str, str]) -> Expression:
        """Apply `folds` to `key`: with one TRANSLATE, and a REPLACE for each longer result."""
        single_character_folds = {old: new for old, new in folds.items() if len(new) == 1}
        if single_character_folds:
            old, new = (
                self.create_string("".join(side))
                for side in (single_character_folds, single_character_folds.values())
            )
            key = exp.Anonymous(this="TRANSLATE", expressions=[key, old, new])
        return self._replace_all(
            key, {k: v for k, v in folds.items() if k not in single_character_folds}
        )

    def bind_fields(
        self, alias: str, fields: Mapping[str, Expression], body: Expression
    ) -> Expression:
        """Bind `fields` to `alias` in `body` by mapping a lambda over a list of one struct.

        DuckDB would turn a subquery into a join, which may reorder the rows.
        """
        pairs = [exp.PropertyEQ(this=quote_name(key), expression=v) for key, v in fields.items()]
        function = exp.Lambda(this=body, expressions=[exp.to_identifier(alias)], colon=True)
        rows = exp.Array(expressions=[exp.Struct(expressions=pairs)])
        results = exp.Transform(this=rows, expression=function)
        return exp.Anonymous(this="LIST_EXTRACT", expressions=[results, create_number("1")])

    def get_field(self, alias: str, key: str) -> Expression:
        """Return ``alias['key']``.

        With a dot, DuckDB would prefer the column of any table in the query that is called `alias`.
        """
        return exp.Bracket(this=exp.Var(this=alias), expressions=[exp.Literal.string(key)])
