"""The checks of one split: its limits, its gain, the tie rule and how it is stored."""

from fractions import Fraction

import numpy as np

from jaxcart.testing.oracle.exact import compute_midpoint
from jaxcart.testing.oracle.nodes import ExactSplit
from jaxcart.testing.oracle.search import ExhaustiveSearch
from jaxcart.testing.report import CheckLog

INCOMPLETE_SEARCH_NOTE = (
    "subsets of many categories: only the prefixes of their order by mean target are searched"
)


def check_split(log: CheckLog, node_index: int, split: ExactSplit) -> None:
    """Check `split`, which the audited tree has at `node_index`, and record the result in `log`."""
    node, dataset = split.node, split.node.dataset
    limit = _find_violated_limit(split)
    log.record_check(node_index, "limits", not limit, lambda: f"its split violates {limit}")
    if dataset.params.random_splitter:
        log.record_unchecked("that each split is the best of those drawn: splitter='random'")
    elif not node.is_pure:
        _check_optimality(log, node_index, split)
    if (
        dataset.case.is_categorical[split.feature]
        or node_index in dataset.case.nodes.category_subsets
    ):
        _check_categories(log, node_index, split)
    else:
        _check_threshold(log, node_index, split)
    if dataset.conventions.has_exact_rules:
        _check_missing_direction(log, node_index, split)


def _find_violated_limit(split: ExactSplit) -> str | None:
    """Return a limit on growth that certainly forbids `split`, or None."""
    node, dataset = split.node, split.node.dataset
    if limit := node.find_stopping_limit():
        return limit
    if node.is_pure and dataset.conventions.has_exact_rules:
        return "the rule that a pure node is a leaf"
    if dataset.min_gain and split.gain + 2 * node.margin < dataset.min_gain:
        return f"min_impurity_decrease={dataset.params.min_impurity_decrease}"
    return split.find_violated_limit(dataset.max_slack)


def _check_optimality(log: CheckLog, node_index: int, split: ExactSplit) -> None:
    """Check that no candidate has a greater gain than `split`, or ties with it and precedes it.

    With `max_features`, only the split's own feature is known to have been sampled.
    """
    dataset, margin, search = split.node.dataset, split.node.margin, ExhaustiveSearch(split.node)
    max_features = dataset.params.max_features
    is_sampled = True if max_features is None else search.feature == split.feature
    best = search.find_best_split(split.gain + margin / 4, is_sampled) or split
    if search.is_incomplete:
        log.record_unchecked(INCOMPLETE_SEARCH_NOTE)
    is_optimal = best.gain <= split.gain + margin * Fraction(3, 2)
    log.record_check(
        node_index,
        "best split",
        is_optimal,
        lambda: (
            f"its split is {split.format_with_decrease()}, but {best.format_with_decrease()} is "
            "better"
        ),
    )
    if not is_optimal:
        return
    if max_features is not None:
        log.record_unchecked("which features were drawn at each node: max_features")
        log.record_check(
            node_index,
            "best split",
            search.can_sample_miss_gain(split.gain + 2 * margin, max_features),
            lambda: (
                f"its split is {split.format_with_decrease()}, but every sample of "
                f"max_features={max_features} features has a better one"
            ),
        )
    if not dataset.has_tie_rule:
        log.record_unchecked("the tie rule: any of the tied splits is accepted")
        return
    is_earlier = search.find_earlier_thresholds(split)
    if dataset.params.shuffle_ties:
        log.record_unchecked("ties between features: a forest breaks them in a seeded order")
    elif max_features is None:
        is_earlier |= search.feature < split.feature
    earlier_split = next(search.iterate_splits(best.gain - margin / 2, is_earlier), None)
    log.record_check(
        node_index,
        "tie rule",
        earlier_split is None,
        lambda: f"its split is {split}, but {earlier_split} ties with it and comes first",
    )


def _check_categories(log: CheckLog, node_index: int, split: ExactSplit) -> None:
    """Check that `split` lists exactly the node's categories, or none for a numeric feature."""
    case = split.node.dataset.case
    x = case.read_feature(split.feature, split.node.rows)
    subset = case.nodes.category_subsets.get(node_index)
    actual = None if subset is None else subset.codes.tolist()
    expected = np.unique(x[~np.isnan(x)]).tolist() if case.is_categorical[split.feature] else None
    log.record_check(
        node_index,
        "threshold",
        actual == expected,
        lambda: f"it lists the categories {actual}, but its rows have {expected}",
    )


def _check_threshold(log: CheckLog, node_index: int, split: ExactSplit) -> None:
    """Check the threshold of the numeric `split` against the nearest value on each side."""
    case, nodes = split.node.dataset.case, split.node.dataset.case.nodes
    x, threshold = case.read_feature(split.feature, split.node.rows), nodes.threshold[node_index]
    # Either is NaN if that side has only missing values.
    low = float(np.fmax.reduce(x[split.goes_left]))
    high = float(np.fmin.reduce(x[~split.goes_left]))
    if nodes.neighbours is not None:
        neighbours = nodes.neighbours[node_index]
        log.record_check(
            node_index,
            "threshold",
            ((neighbours == [low, high]) | np.isnan(neighbours)).all(),
            lambda: f"neighbours is {neighbours.tolist()}, but its rows give [{low}, {high}]",
        )
    if case.conventions.has_midpoint_thresholds and not case.params.random_splitter:
        expected = np.inf if np.isnan([low, high]).any() else compute_midpoint(low, high)
        log.record_check(
            node_index,
            "threshold",
            float(threshold) == expected,
            lambda: f"threshold is {threshold}, but the midpoint is {expected}",
        )
    if nodes.float32_threshold is not None:
        with np.errstate(over="ignore", under="ignore"):
            low32, high32 = np.float32(low), np.float32(high)
        threshold32 = nodes.float32_threshold[node_index]
        is_outside = threshold32 < low32 or threshold32 >= high32 or np.isnan(threshold32)
        log.record_check(
            node_index,
            "threshold",
            low32 == high32 or not is_outside,
            lambda: f"the float32 threshold {threshold32} does not separate {low32} from {high32}",
        )


def _check_missing_direction(log: CheckLog, node_index: int, split: ExactSplit) -> None:
    """Check that missing values go to the heavier child, if the rows of `split` have none."""
    dataset, nodes = split.node.dataset, split.node.dataset.case.nodes
    if np.isnan(dataset.case.columns[split.feature, split.node.rows]).any():
        if nodes.saw_missing is not None:
            log.record_check(
                node_index,
                "missing values",
                nodes.saw_missing[node_index],
                lambda: f"saw_missing is False, but feature {split.feature} has missing values",
            )
        return
    if nodes.missing_go_to_left is None:
        return
    left_excess = split.left.weight / split.right.weight - 1
    goes_left = bool(nodes.missing_go_to_left[node_index])
    log.record_check(
        node_index,
        "missing values",
        left_excess > dataset.min_slack if goes_left else left_excess <= dataset.max_slack,
        lambda: (
            f"missing_go_to_left is {goes_left}, but its rows have no missing values and the left "
            f"child is {'not ' * goes_left}the heavier one"
        ),
    )
