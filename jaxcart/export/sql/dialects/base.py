"""The interface of a SQL dialect, and the expressions that all dialects share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import ClassVar

import sqlglot
from sqlglot import exp
from sqlglot.dialects.dialect import DialectType

type Expression = exp.Expr  # a node of sqlglot's syntax tree

# SQLite and DuckDB reject an expression 1,000 operators deep, and SQLite a call with 128 arguments.
MAX_GROUP_SIZE = 100


class Dialect(ABC):
    """Creates the expressions that differ between databases.

    Most are written as templates in the database's own syntax, in which ``:x`` is a placeholder,
    usually for the column. A time is converted to seconds as `to_float64` does it, with the whole
    seconds and the fraction converted separately, so that both round alike.
    """

    syntax: ClassVar[DialectType]  # sqlglot's dialect, which parses templates and writes SQL
    has_nanoseconds: ClassVar[bool] = True  # False if times have microsecond resolution
    has_time_types: ClassVar[bool] = True  # False if times are stored as text or numbers
    name_rule: ClassVar[str] = "ignores letter case"  # describes `normalize_name` in messages

    def to_sql(self, expression: Expression) -> str:
        """Return `expression` as SQL text. This may modify `expression`."""
        return expression.sql(self.syntax, copy=False)

    def fill_template(self, template: str, **arguments: Expression) -> Expression:
        """Return `template`, parsed, with each placeholder replaced by its value in `arguments`."""
        return exp.replace_placeholders(_parse_template(template, self.syntax), **arguments)

    def normalize_name(self, name: str) -> bytes:
        """Return a key that is equal for all the names that the database resolves as `name`."""
        return name.encode(errors="surrogatepass").lower()

    def create_float(self, value: float) -> Expression:
        """Return a literal that the database reads as exactly the float64 `value`."""
        if math.isinf(value):
            return exp.cast(exp.Literal.string(str(value)), "DOUBLE")
        return create_number(repr(value))

    def create_string(self, value: str) -> Expression:
        """Return an expression for the string `value`.

        Backslashes, which some servers treat as escapes, and unprintable characters are written by
        their code point.
        """
        check_text(value)
        parts: list[Expression] = []
        for is_plain, run in groupby(value, lambda c: c.isprintable() and c != "\\"):
            if is_plain:
                parts.append(exp.Literal.string("".join(run)))
            else:
                parts += map(self._create_character, run)
        return join_terms(exp.DPipe, parts or [exp.Literal.string("")])

    def _create_character(self, character: str) -> Expression:
        """Return an expression for `character` that spells it by its code point."""
        return exp.Chr(expressions=[create_number(str(ord(character)))])

    def read_number(self, name: str) -> Expression:
        """Return the column `name` as float64, with NULL for NaN."""
        return self.fill_template(
            "NULLIF(CAST(:x AS DOUBLE), CAST('NaN' AS DOUBLE))", x=create_column(name)
        )

    def read_boolean(self, name: str) -> Expression:
        """Return what `read_number` does, for a column that may be boolean."""
        return self.read_number(name)

    @abstractmethod
    def create_float32_test(self, name: str) -> Expression | None:
        """Return a test that the column `name` is float32, or None if no such type exists."""

    @abstractmethod
    def read_datetime(self, name: str, is_zoned: bool | None, unit: str | None) -> Expression:
        """Return the column `name` as seconds since 1970.

        The query fails if a value has a time zone and `is_zoned` is False, or the reverse. `unit`
        is that of a stored number, where `has_time_types` is False.
        """

    @abstractmethod
    def read_duration(self, name: str, unit: str | None) -> Expression:
        """Return the column `name` as seconds. `unit` is as in `read_datetime`."""

    @abstractmethod
    def read_text(self, name: str) -> Expression:
        """Return the column `name` as a text key, which compares byte by byte."""

    def create_text_key(self, value: str) -> Expression:
        """Return the literal that `read_text` gives for `value`."""
        return self.create_string(value)

    def strip_text(self, key: Expression, spaces: str) -> Expression:
        """Return the text `key` without leading or trailing characters of `spaces`."""
        return self.fill_template("TRIM(:x, :spaces)", x=key, spaces=self.create_string(spaces))

    @abstractmethod
    def fold_case(self, key: Expression, folds: Mapping[str, str]) -> Expression:
        """Return the text `key` with each character in `folds` replaced by its folded form."""

    def _replace_all(self, key: Expression, replacements: Mapping[str, str]) -> Expression:
        """Return the text `key` with each of `replacements` applied by a nested REPLACE call.

        The calls are written as text, since sqlglot would recurse once for each.
        """
        arguments = (
            ", ".join(self.to_sql(self.create_text_key(side)) for side in pair)
            for pair in replacements.items()
        )
        closings = "".join(f", {pair})" for pair in arguments)
        return exp.Var(this="REPLACE(" * len(replacements) + self.to_sql(key) + closings)

    def _describe_value(self, name: str, problem: str) -> Expression:
        """Return an expression for the message "Column `name` holds <value>, which `problem`".

        It is NULL if the value is NULL.
        """
        return self.fill_template(
            "(:subject || CAST(:x AS TEXT) || :problem)",
            subject=self.create_string(f"Column {name} holds "),
            x=create_column(name),
            problem=self.create_string(f", which {problem}"),
        )

    def bind_fields(
        self, alias: str, fields: Mapping[str, Expression], body: Expression
    ) -> Expression:
        """Return `body`, evaluated with the record `alias` in scope, like a let expression.

        Each of the record's `fields` is computed once per row. `body` reads them with `get_field`.
        """
        columns = [exp.Alias(this=value, alias=quote_name(key)) for key, value in fields.items()]
        row = exp.Subquery(this=self._prevent_inlining(exp.Select(expressions=columns)))
        row.set("alias", exp.TableAlias(this=exp.to_identifier(alias)))
        return exp.Subquery(this=exp.Select(expressions=[body]).from_(row, copy=False))

    def get_field(self, alias: str, key: str) -> Expression:
        """Return the field `key` of the record that `bind_fields` named `alias`."""
        return exp.Column(this=quote_name(key), table=exp.Identifier(this=alias))

    def _prevent_inlining(self, select: exp.Select) -> exp.Select:
        """Return the subquery `select` in a form that the planner does not copy into each use."""
        return select


def describe_datetime_mismatch(is_zoned: bool | None) -> str:
    """Return the end of the error message for a value that is not the expected datetime.

    `is_zoned` is whether the feature had a time zone in fit, or None if that is unknown.
    """
    if is_zoned is None:
        return "is not a datetime"
    return f"is not a datetime {'with' if is_zoned else 'without'} a time zone, as in fit"


def check_text(value: str) -> None:
    """Raise ValueError if no SQL text can hold `value`."""
    if "\0" in value or any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError(
            f"SQL cannot hold {value!r}: it has a NUL character, or is not valid UTF-8."
        )


def create_column(name: str) -> Expression:
    """Return a reference to the column `name`."""
    return exp.Column(this=quote_name(name))


def join_terms(operator: type[exp.Binary], terms: Sequence[Expression]) -> Expression:
    """Return `terms` joined by the associative `operator`, in parentheses if there are several."""

    def join_group(group: Sequence[Expression]) -> Expression:
        joined = group[0]
        for term in group[1:]:
            joined = operator(this=joined, expression=term)
        return exp.Paren(this=joined) if len(group) > 1 else joined

    return reduce_in_groups(join_group, terms)


def reduce_in_groups(
    reduce: Callable[[Sequence[Expression]], Expression], terms: Sequence[Expression]
) -> Expression:
    """Return `terms` combined by `reduce`, which gets at most `MAX_GROUP_SIZE` terms per call."""
    while len(terms) > MAX_GROUP_SIZE:
        terms = [
            reduce(terms[start : start + MAX_GROUP_SIZE])
            for start in range(0, len(terms), MAX_GROUP_SIZE)
        ]
    return reduce(terms)


def quote_name(name: str) -> Expression:
    """Return `name` as a quoted identifier."""
    return exp.Identifier(this=name, quoted=True)


def create_number(digits: str) -> Expression:
    """Return the numeric literal with the text `digits`."""
    return exp.Literal(this=digits, is_string=False)


@cache
def _parse_template(template: str, syntax: DialectType) -> Expression:
    """Return the syntax tree of `template`, which is shared and must not be modified."""
    return sqlglot.parse_one(template, dialect=syntax)
