"""The check of a split's surrogates, by a search of every feature in exact arithmetic."""

from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jaxcart.testing.audit_case import Floats, Mask, SurrogateCase
from jaxcart.testing.oracle.exact import compute_midpoint
from jaxcart.testing.oracle.nodes import ExactSplit
from jaxcart.testing.report import CheckLog
from jaxcart.tree.surrogates import Surrogates

# A threshold and whether it is reversed, or each category's code and whether it goes left.
type _Rule = tuple[float, bool] | dict[float, bool]


class _Candidate(NamedTuple):
    """The best split of one feature, and the weight that it sends the same way as the node."""

    feature: int
    rule: _Rule
    weight: Fraction


class _Votes(NamedTuple):
    """The rows of a node that have the feature of its split."""

    weights: list[Fraction]
    goes_left: Mask
    margin: Fraction  # weights that differ by at most this are tied
    is_majority_left: bool
    min_rows: int  # on each side of a surrogate


def check_surrogates(
    log: CheckLog, node_index: int, split: ExactSplit, stored: SurrogateCase
) -> None:
    """Check that `stored` has exactly the best surrogates of `split`, which is at `node_index`."""
    case, rows = split.node.dataset.case, split.node.rows
    is_present = ~np.isnan(case.columns[split.feature, rows])
    rows, goes_left = rows[is_present], split.goes_left[is_present]
    weights = list(map(Fraction, stored.weight[rows].tolist()))
    total = sum(weights, Fraction(0))
    left = sum((weight for weight, side in zip(weights, goes_left) if side), Fraction(0))
    majority, margin = max(left, total - left), total * case.conventions.tolerance
    min_rows = min(2, case.params.min_samples_leaf)
    votes = _Votes(weights, goes_left, margin, 2 * left - total > margin, min_rows)
    features = set(range(len(case.columns))) - {split.feature} if stored.max_surrogates else ()
    searches = (
        _search_feature(k, case.columns[k, rows], bool(case.is_categorical[k]), votes)
        for k in sorted(features)
    )
    candidates = [found for found in searches if found and found.weight > majority + margin]
    expected: list[_Candidate] = []
    while candidates and len(expected) < stored.max_surrogates:
        expected.append(_select_first_best(candidates, margin))
        candidates.remove(expected[-1])

    table = stored.table
    indices = table.get_indices(node_index) if table else range(0)
    actual = [(table.feature.item(i), _read_rule(table, i)) for i in indices if table]
    expected_rules = [(feature, rule) for feature, rule, _ in expected]
    log.record_check(
        node_index,
        "surrogates",
        actual == expected_rules,
        lambda: f"its (feature, rule) pairs are {actual}, but its rows give {expected_rules}",
    )
    if not table or actual != expected_rules:
        return
    for index, (_, _, weight) in zip(indices, expected):
        agreements = table.agreement.item(index), table.adjusted_agreement.item(index)
        exact = float(weight / total), float((weight - majority) / (total - majority))
        tolerances = float(margin / total), float(margin / (total - majority))
        is_close = (np.abs(np.subtract(agreements, exact)) <= tolerances).all()
        message = f"agreement and adjusted_agreement are {agreements}, but its rows give {exact}"
        log.record_check(node_index, "surrogate agreement", is_close, message.__str__)


def _read_rule(table: Surrogates, index: int) -> _Rule:
    """Return the rule of the surrogate `index` of `table`."""
    if not np.isnan(table.threshold[index]):
        return table.threshold.item(index), table.is_reversed.item(index)
    entries = slice(*table.category_offsets[index : index + 2])
    goes_left = table.category_left[entries] ^ table.is_reversed[index]
    return dict(zip(table.category_codes[entries].tolist(), goes_left.tolist()))


def _select_first_best(candidates: list[_Candidate], margin: Fraction) -> _Candidate:
    """Return the first of `candidates` whose weight is within `margin` of the greatest."""
    min_weight = max(candidate.weight for candidate in candidates) - margin
    return next(candidate for candidate in candidates if candidate.weight >= min_weight)


def _search_feature(
    feature: int, x: Floats, is_categorical: bool, votes: _Votes
) -> _Candidate | None:
    """Return the split of `feature`, whose values are `x`, that agrees most with `votes`."""
    distinct, counts = (array.tolist() for array in np.unique(x[x == x], return_counts=True))
    left, right = dict.fromkeys(distinct, Fraction(0)), dict.fromkeys(distinct, Fraction(0))
    for value, weight, goes_left in zip(x.tolist(), votes.weights, votes.goes_left):
        if value == value:
            (left if goes_left else right)[value] += weight
    n_rows = sum(counts)
    if is_categorical:
        sides = {
            code: left[code] > right[code]
            if abs(left[code] - right[code]) > votes.margin
            else votes.is_majority_left
            for code in distinct
        }
        n_left = sum(count for count, side in zip(counts, sides.values()) if side)
        weight = sum(((left if side else right)[code] for code, side in sides.items()), Fraction(0))
        is_allowed = min(n_left, n_rows - n_left) >= votes.min_rows
        return _Candidate(feature, sides, weight) if is_allowed else None
    total_left, total_right = sum(left.values()), sum(right.values())
    prefixes = accumulate(left.values()), accumulate(right.values()), accumulate(counts)
    candidates = [
        _Candidate(feature, (compute_midpoint(low, high), is_reversed), weight)
        for low, high, low_left, low_right, n_low in zip(distinct, distinct[1:], *prefixes)
        if min(n_low, n_rows - n_low) >= votes.min_rows
        for is_reversed, weight in (
            (False, low_left + total_right - low_right),
            (True, low_right + total_left - low_left),
        )
    ]
    return _select_first_best(candidates, votes.margin) if candidates else None
