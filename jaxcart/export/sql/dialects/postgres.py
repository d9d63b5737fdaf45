"""The PostgreSQL dialect, for any server encoding.

A text key is the text's UTF-8 bytes in the "escape" format, which is ASCII. So no category needs a
character that the encoding lacks, and no function depends on how the encoding splits bytes.

The planner evaluates a cast of a constant even in a CASE branch that is never taken, so a cast that
can fail is put around its CASE. To fail a query on purpose, an error message is cast to a number:
PostgreSQL's own error then quotes the message.
"""

import re
from collections.abc import Mapping

from sqlglot import exp

from jaxcart.export.sql.dialects.base import (
    Dialect,
    Expression,
    check_text,
    create_column,
    describe_datetime_mismatch,
)

MAX_NAME_BYTES = 63

# The accepted types, by whether the feature had a time zone in fit. None is unknown.
_DATETIME_TYPES = {
    False: ("date", "timestamp"),
    True: ("timestamptz",),
    None: ("date", "timestamp", "timestamptz"),
}
_SECONDS = """CASE WHEN ISFINITE(:x)
    THEN CAST(TRUNC(:seconds) AS DOUBLE PRECISION) + CAST(MOD(:seconds, 1) AS DOUBLE PRECISION)
    ELSE CAST(EXTRACT(EPOCH FROM :x) AS DOUBLE PRECISION) END"""


class PostgreSQL(Dialect):
    """Expressions for PostgreSQL."""

    syntax = "postgres"
    has_nanoseconds = False
    name_rule = f"truncates names to {MAX_NAME_BYTES} bytes"

    def normalize_name(self, name: str) -> bytes:
        """Return `name` truncated to the whole characters within `MAX_NAME_BYTES` bytes."""
        return name.encode(errors="surrogatepass")[:MAX_NAME_BYTES].decode(errors="ignore").encode()

    def _create_character(self, character: str) -> Expression:
        """Return an expression for `character`.

        A non-ASCII character is decoded from UTF-8, since CHR takes a code of the server's
        encoding.
        """
        if character.isascii():
            return super()._create_character(character)
        digits = exp.Literal.string(character.encode().hex())
        return self.fill_template("CONVERT_FROM(DECODE(:digits, 'hex'), 'UTF8')", digits=digits)

    def read_boolean(self, name: str) -> Expression:
        """Return the numeric or boolean column `name` as float64, with NULL for NaN.

        PostgreSQL has no cast from boolean to float. So 0 and 1 are found by comparison with
        untyped literals, and other values are converted through text. For floats that is exact only
        if `extra_float_digits` is positive, and the query fails otherwise.
        """
        text = self.fill_template(
            """CASE WHEN :is_float AND CAST(CURRENT_SETTING('extra_float_digits') AS INT) < 1
                THEN :message ELSE CAST(:x AS TEXT) END""",
            x=create_column(name),
            is_float=self._create_type_test(name, "float4", "float8"),
            message=self._describe_value(name, "needs SET extra_float_digits = 1"),
        )
        return self.fill_template(
            """CASE WHEN :x = '1' THEN 1 WHEN :x = '0' THEN 0 ELSE NULLIF(COALESCE(
                CAST(CAST(CASE WHEN :is_float32 THEN :text END AS REAL) AS DOUBLE PRECISION),
                CAST(:text AS DOUBLE PRECISION)), 'NaN') END""",
            x=create_column(name),
            is_float32=self.create_float32_test(name),
            text=text,
        )

    def create_float32_test(self, name: str) -> Expression:
        """Return a test that the column `name` has the type REAL."""
        return self._create_type_test(name, "float4")

    def read_datetime(self, name: str, is_zoned: bool | None, unit: str | None) -> Expression:
        """Return the date or timestamp column `name` as seconds since 1970."""
        return self.fill_template(
            f"CASE WHEN :is_valid THEN {_SECONDS} ELSE CAST(:message AS DOUBLE PRECISION) END",
            x=create_column(name),
            is_valid=self._create_type_test(name, *_DATETIME_TYPES[is_zoned]),
            seconds=self.fill_template("EXTRACT(EPOCH FROM :x)", x=create_column(name)),
            message=self._describe_value(name, describe_datetime_mismatch(is_zoned)),
        )

    def read_duration(self, name: str, unit: str | None) -> Expression:
        """Return the interval or time-of-day column `name` as seconds.

        `predict` counts a year as 12 months of 30 days. EPOCH counts 365.25 days, which is 453,600
        seconds more.
        """
        interval = self.fill_template("CAST(:x AS INTERVAL)", x=create_column(name))
        seconds = self.fill_template(
            "EXTRACT(EPOCH FROM :x) - 453600 * EXTRACT(YEAR FROM :x)", x=interval
        )
        return self.fill_template(_SECONDS, x=interval, seconds=seconds)

    def read_text(self, name: str) -> Expression:
        """Return the column `name` as a text key.

        Two types need special handling: a cast to text writes bytea in hexadecimal, and appends a
        netmask to an inet address.
        """
        return self.fill_template(
            '''ENCODE(COALESCE(CAST(CASE WHEN :is_bytes THEN CAST(:x AS TEXT) END AS BYTEA),
                CONVERT_TO(CASE WHEN :is_address THEN NULLIF(CONCAT(:x), '')
                ELSE CAST(:x AS TEXT) END, 'UTF8')), 'escape') COLLATE "C"''',
            x=create_column(name),
            is_bytes=self._create_type_test(name, "bytea"),
            is_address=self._create_type_test(name, "inet"),
        )

    def create_text_key(self, value: str) -> Expression:
        """Return the literal of the escaped UTF-8 bytes of `value`."""
        check_text(value)
        return _create_ascii_literal(_escape_bytes(value))

    def strip_text(self, key: Expression, spaces: str) -> Expression:
        """Remove the escaped characters of `spaces` from both ends of the text `key`.

        The end is stripped on the reversed text, since a pattern is slow unless it is anchored at
        the start.
        """
        for step in 1, -1:
            choices = (_escape_bytes(space)[::step].replace("\\", "\\\\") for space in spaces)
            pattern = _create_ascii_literal(f"^(?:{'|'.join(choices)})+")
            key = self.fill_template(
                "REVERSE(REGEXP_REPLACE(:x, :pattern, ''))", x=key, pattern=pattern
            )
        return key

    def fold_case(self, key: Expression, folds: Mapping[str, str]) -> Expression:
        """Apply `folds` to `key`: LOWER for ASCII, and a REPLACE for each other character."""
        others = {old: new for old, new in folds.items() if not old.isascii()}
        return self._replace_all(exp.Lower(this=key), others)

    def _create_type_test(self, name: str, *type_names: str) -> Expression:
        """Return a test that the column `name` has one of `type_names`, or a domain over one."""
        types = ", ".join(f"CAST('{type_name}' AS REGTYPE)" for type_name in type_names)
        return self.fill_template(
            f"PG_TYPEOF(COALESCE(:x, NULL)) IN ({types})", x=create_column(name)
        )

    def _prevent_inlining(self, select: exp.Select) -> exp.Select:
        """Return `select` with OFFSET 0, or the planner would copy each field into its uses."""
        return select.offset(0, copy=False)


def _escape_bytes(text: str) -> str:
    """Return what ``ENCODE(CONVERT_TO(text, 'UTF8'), 'escape')`` does."""
    encoded = text.replace("\\", "\\\\").encode()
    return "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in encoded)


def _create_ascii_literal(text: str) -> Expression:
    """Return a literal of the ASCII `text` that does not depend on standard_conforming_strings."""
    if text.isprintable() and "\\" not in text:
        return exp.Literal.string(text)
    escaped = text.replace("\\", "\\\\").replace("'", "''")
    escaped = re.sub(r"[^ -~]", lambda match: f"\\{ord(match[0]):03o}", escaped)
    return exp.Var(this=f"E'{escaped}'")
