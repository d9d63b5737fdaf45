"""The SQLite dialect. A column may hold values of any type, and there are no time types."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from sqlglot import exp
from sqlglot.dialects import SQLite as SQLiteSyntax

from jaxcart.export.sql.dialects.base import (
    Dialect,
    Expression,
    create_column,
    create_number,
    describe_datetime_mismatch,
    join_terms,
)
from jaxcart.inputs.floats import count_ticks_per_second

# Before 3.46, SQLite's parser allows about 25 nested calls in all.
MAX_NESTED_CALLS = 8

# STRFTIME would round the fraction of a second, so the fraction is removed first.
_WHOLE_SECONDS = """CAST(STRFTIME('%s', SUBSTR(:x, 1, 19) || LTRIM(SUBSTR(:x, 20), '.0123456789'))
    AS INTEGER)"""
_NANOSECONDS = "ROUND(CAST('0' || SUBSTR(:x, 20) AS REAL) * 1e9)"
_HAS_ZONE = "SUBSTR(:x, 11) GLOB '*[-+Zz]*'"
_IS_VALID_ZONE = {True: _HAS_ZONE, False: f"NOT {_HAS_ZONE}", None: "1"}
# `to_float64` gives the fraction of a time before 1970 a negative sign.
_FROM_DATETIME_TEXT = f"""CASE WHEN {_WHOLE_SECONDS} < 0
    THEN {_WHOLE_SECONDS} + 1 + ({_NANOSECONDS} - 1e9) / 1e9
    ELSE {_WHOLE_SECONDS} + {_NANOSECONDS} / 1e9 END"""
_FROM_CLOCK_TEXT = """CASE WHEN :x LIKE '__:__%' AND NOT :x GLOB '*[^0-9:.]*'
    THEN STRFTIME('%s', '1970-01-01 ' || SUBSTR(:x, 1, 8))
    + ROUND(CAST('0' || SUBSTR(:x, 9) AS REAL) * 1e9) / 1e9 END"""
# The minimum int64 is NaT, which pandas writes for a missing time.
_FROM_TICKS = """CASE WHEN :x <> -9223372036854775808 THEN CAST(:x AS INTEGER) / :rate
    + (CAST(:x AS INTEGER) % :rate + (:x - CAST(:x AS INTEGER))) / CAST(:rate AS REAL) END"""
# Step n replaces character n of :old by entry n of :new, whose entries are padded to 3 characters.
_REPLACE_ITERATIVELY = """(WITH RECURSIVE steps(n, s) AS (SELECT 0, :x UNION ALL
    SELECT n + 1, REPLACE(s, SUBSTR(:old, n + 1, 1), RTRIM(SUBSTR(:new, 3 * n + 1, 3)))
    FROM steps WHERE n < :count) SELECT s FROM steps WHERE n = :count)"""


class _BacktickSyntax(SQLiteSyntax):
    """SQLite's syntax, with identifiers in backticks.

    SQLite reads a name in double quotes as a string literal if the table has no such column.
    """

    class Tokenizer(SQLiteSyntax.Tokenizer):
        IDENTIFIERS: ClassVar[list[Any]] = ["`"]


class SQLite(Dialect):
    """Expressions for SQLite."""

    syntax = _BacktickSyntax
    has_time_types = False

    def create_float(self, value: float) -> Expression:
        """Return a literal of `value` with 17 significant digits.

        SQLite may parse the shortest representation as an adjacent float.
        """
        if math.isinf(value):
            return create_number("9e999" if value > 0 else "-9e999")
        if 0 < abs(value) < 2.0**-900:  # SQLite parses such small numbers less accurately
            return join_terms(
                exp.Mul, [self.create_float(value * 2.0**200), self.create_float(2.0**-200)]
            )
        digits = f"{value:.17g}"
        return create_number(digits if "." in digits or "e" in digits else f"{digits}.0")

    def read_number(self, name: str) -> Expression:
        """Return the column `name` as float64. The query fails on text that is not a number.

        CAST would read such text as 0, and the comparison with the original detects it. SQLite
        already stores NaN as NULL.
        """
        return self.fill_template(
            "CASE WHEN CAST(:x AS NUMERIC) <> :x THEN :error ELSE CAST(:x AS REAL) END",
            x=create_column(name),
            error=self._create_error(name, "is not a number"),
        )

    def create_float32_test(self, name: str) -> None:
        """Return None, since SQLite stores all floats as float64."""
        return None

    def read_datetime(self, name: str, is_zoned: bool | None, unit: str | None) -> Expression:
        """Return the column `name`, ISO 8601 text or a count of `unit`, as seconds since 1970."""
        problem = f"{describe_datetime_mismatch(is_zoned)}, in ISO 8601 format"
        return self.fill_template(
            f"""CASE WHEN :x IN (9e999, 'infinity') THEN 9e999
                WHEN :x IN (-9e999, '-infinity') THEN -9e999
                WHEN TYPEOF(:x) IN ('integer', 'real') THEN :number
                ELSE COALESCE(CASE WHEN :x LIKE '____-__-__%' AND {_IS_VALID_ZONE[is_zoned]}
                    THEN {_FROM_DATETIME_TEXT} END, :error) END""",
            x=create_column(name),
            number=self._read_ticks(name, unit),
            error=self._create_error(name, problem),
        )

    def read_duration(self, name: str, unit: str | None) -> Expression:
        """Return the column `name`, HH:MM:SS text or a count of `unit`, as seconds.

        Without `unit`, a REAL is in seconds and an INTEGER fails the query.
        """
        return self.fill_template(
            f"""CASE TYPEOF(:x) WHEN 'real' THEN :real WHEN 'integer' THEN :number
                ELSE COALESCE({_FROM_CLOCK_TEXT}, :error) END""",
            x=create_column(name),
            real=self._read_ticks(name, unit) if unit else create_column(name),
            number=self._read_ticks(name, unit),
            error=self._create_error(name, "is not a number or HH:MM:SS text"),
        )

    def _read_ticks(self, name: str, unit: str | None) -> Expression:
        """Return the number in the column `name`, which counts `unit`, as seconds."""
        if unit is None:
            return self._create_error(name, "has an unknown unit. Pass time_unit to export_sql")
        rate = create_number(str(count_ticks_per_second(unit)))
        return self.fill_template(_FROM_TICKS, x=create_column(name), rate=rate)

    def read_text(self, name: str) -> Expression:
        """Return the column `name` as text with a binary collation."""
        return self.fill_template("CAST(:x AS TEXT) COLLATE BINARY", x=create_column(name))

    def fold_case(self, key: Expression, folds: Mapping[str, str]) -> Expression:
        """Apply `folds` to `key`: LOWER for A to Z, and REPLACE for each other character.

        SQLite has no TRANSLATE. Beyond `MAX_NESTED_CALLS` characters, a recursive query loops over
        them.
        """
        key = exp.Lower(this=key)
        others = {old: new for old, new in folds.items() if not old.isascii()}
        if len(others) <= MAX_NESTED_CALLS:
            return self._replace_all(key, others)
        old, new = "".join(others), "".join(new.ljust(3) for new in others.values())
        count = create_number(str(len(others)))
        return self.fill_template(
            _REPLACE_ITERATIVELY,
            x=key,
            old=self.create_string(old),
            new=self.create_string(new),
            count=count,
        )

    def _create_error(self, name: str, problem: str) -> Expression:
        """Return an expression that fails the query, unless the column `name` is NULL.

        RAISE is only for triggers, but the error of a bad JSON path quotes the path.
        """
        return self.fill_template(
            "JSON_EXTRACT('0', :path)", path=self._describe_value(name, problem)
        )
