"""Matching a column's values with a feature's categories in SQL.

The rules are those of `CategoryCodes`, which `predict` uses.
"""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

from sqlglot import exp

from jaxcart.export.sql.dialects.base import Dialect, Expression
from jaxcart.inputs.columns import Category, CategoryCodes, normalize_category
from jaxcart.inputs.floats import find_rounding_ranges

# DuckDB exports an infinite time as the largest int32 count of days, or the largest int64 count of
# seconds, milliseconds, microseconds or nanoseconds. These are those values in seconds.
_INFINITE_SECONDS = {86_400.0 * (2**31 - 1)} | {
    (2**63 - 1) // rate + (2**63 - 1) % rate / rate for rate in (1, 10**3, 10**6, 10**9)
}


def match_text(
    name: str, categories: Sequence[str], dialect: Dialect
) -> tuple[Expression, list[Expression]]:
    """Return an expression over the column `name`, and its value for each of `categories`.

    The expression is the text, case-folded and without surrounding whitespace. Categories that are
    equal in that form must match exactly. They keep their spelling, and get a leading space that no
    stripped text has.
    """
    normalized = list(map(normalize_category, categories))
    counts, all_keys = Counter(normalized), " ".join(normalized)
    spaces, folds = _list_spaces_and_folds()
    stripped = dialect.strip_text(dialect.read_text(name), spaces)
    expression = dialect.fold_case(stripped, {old: new for old, new in folds if new in all_keys})
    if ambiguous := [category for category, key in zip(categories, normalized) if counts[key] > 1]:
        literals = list(map(dialect.create_text_key, ambiguous))
        is_ambiguous = exp.In(this=dialect.read_text(name), expressions=literals)
        prefixed = exp.DPipe(this=dialect.create_string(" "), expression=dialect.read_text(name))
        expression = exp.Case(ifs=[exp.If(this=is_ambiguous, true=prefixed)], default=expression)
    keys = [
        f" {category}" if counts[key] > 1 else key for category, key in zip(categories, normalized)
    ]
    return expression, list(map(dialect.create_text_key, keys))


def match_number(
    name: str, number: Expression, codes: CategoryCodes, dialect: Dialect
) -> Expression:
    """Return `number`, the value of the column `name`, mapped to the category that it matches.

    A value that is not itself in `codes` matches a category in three cases: it is the category
    rounded to float32 and converted back; it rounds to the category in the feature's training
    dtype; or the column is float32 and the value is the rounding of just one category. Any other
    value is returned unchanged.
    """
    get_value = partial(dialect.get_field, "c", "value")
    fields = {"value": number}

    def create_branch(condition: Expression, category: Category) -> Expression:
        return exp.If(this=condition, true=dialect.create_float(float(category)))

    def create_equality(alias: float) -> Expression:
        return exp.EQ(this=get_value(), expression=dialect.create_float(alias))

    branches = [
        create_branch(create_equality(alias), category)
        for alias, category in codes.float32_aliases.items()
    ]
    if codes.dtype is not None:
        categories = [float(category) for category in codes]
        for category, (low, high) in zip(categories, find_rounding_ranges(categories, codes.dtype)):
            is_within = exp.Between(
                this=get_value(), low=dialect.create_float(low), high=dialect.create_float(high)
            )
            branches.append(create_branch(is_within, category))
    float32_branches = [
        create_branch(create_equality(alias), group[0])
        for alias, group in codes.group_rounded_categories("float32").items()
        if len(group) == 1 and math.isnan(codes[alias])
    ]
    if float32_branches and (is_float32 := dialect.create_float32_test(name)):
        fields["is_float32"] = is_float32
        float32_case = exp.Case(ifs=float32_branches, default=get_value())
        branches.append(exp.If(this=dialect.get_field("c", "is_float32"), true=float32_case))
    if not branches:
        return number
    is_category = exp.In(
        this=get_value(), expressions=[dialect.create_float(float(category)) for category in codes]
    )
    body = exp.Case(
        ifs=[exp.If(this=is_category, true=get_value()), *branches], default=get_value()
    )
    return dialect.bind_fields("c", fields, body)


def match_time(seconds: Expression, categories: Sequence[float], dialect: Dialect) -> Expression:
    """Return `seconds`, with an infinite time mapped to its finite value in `categories`."""
    branches = [
        exp.If(
            this=dialect.create_float(math.copysign(math.inf, category)),
            true=dialect.create_float(category),
        )
        for category in categories
        if abs(category) in _INFINITE_SECONDS
    ]
    return exp.Case(this=seconds, ifs=branches, default=seconds.copy()) if branches else seconds


@cache
def _list_spaces_and_folds() -> tuple[str, list[tuple[str, str]]]:
    """Return the characters that `normalize_category` strips, and the (old, new) pairs it folds.

    They are spelled out because no database's own TRIM and LOWER agree with Python's.
    """
    characters = list(map(chr, range(sys.maxunicode + 1)))
    folds = [(c, c.casefold()) for c in characters if c != c.casefold()]
    return "".join(filter(str.isspace, characters)), folds
