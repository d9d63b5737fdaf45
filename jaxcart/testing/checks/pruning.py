"""The checks that a pruned tree keeps the branches that its alphas require, and no others.

A branch's *net gain* is the largest decrease in R(T) + α|T| that any of its subtrees achieves,
times the total weight. The smallest minimiser keeps exactly the branches of positive net gain. The
branches that pruning removed are not in the model, so the oracle grows them again.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from jaxcart.testing.checks.leaves import VerifiedSplit, compute_required_gain
from jaxcart.testing.oracle.exact import to_float
from jaxcart.testing.oracle.nodes import Bound, ExactDataset, ExactNode, ExactSplit
from jaxcart.testing.oracle.search import ExhaustiveSearch
from jaxcart.testing.report import CheckLog

P_VALUE_TOLERANCE = 1e-6  # a p-value this close to chi2_alpha, relatively, may fall on either side


class _RegrownSplit(NamedTuple):
    """A split that the tree certainly had before it was pruned."""

    parent_position: int  # in the list of regrown splits, counted from 1; 0 for the first split
    min_gain: Fraction  # a lower bound
    is_significant: bool  # whether it certainly passes the chi-square test, if there is one


def _compute_leaf_penalty(dataset: ExactDataset) -> Fraction:
    """Return the cost that `ccp_alpha` charges for each leaf."""
    alpha, root = dataset.case.ccp_alpha, dataset.root
    # No branch gains more than the root's cost, so twice that acts as infinity.
    return 2 * root.cost if math.isinf(alpha) else Fraction(alpha) * root.weight


def check_kept_branches(
    log: CheckLog, splits: dict[int, VerifiedSplit], dataset: ExactDataset
) -> None:
    """Check that each branch has a positive net gain. `splits` lists parents first."""
    penalty = _compute_leaf_penalty(dataset) * (1 + dataset.min_slack)
    net_gains: dict[int, Fraction] = {}
    for node_index, split in reversed(splits.items()):
        child_gain = sum(max(net_gains.get(child, 0), 0) for child in split.children)
        rounding_error = split.margin / 100 if dataset.has_tie_rule else split.margin
        net_gains[node_index] = split.gain + rounding_error - penalty + child_gain
    message = f"its branch does not decrease R(T) + α|T| at ccp_alpha={dataset.case.ccp_alpha}"
    for node_index in splits:
        log.record_check(node_index, "pruning", net_gains[node_index] > 0, lambda: message)


def check_split_significance(log: CheckLog, node_index: int, split: ExactSplit) -> None:
    """Check that `split`, whose children are leaves, passes the chi-square test.

    With `ccp_alpha` too, the split may have been kept for a descendant that was pruned afterwards.
    """
    case = split.node.dataset.case
    if case.chi2_alpha is not None and not case.ccp_alpha:
        p_value = compute_p_value(split, min_tail=0.0)
        log.record_check(
            node_index,
            "pruning",
            p_value <= case.chi2_alpha * (1 + P_VALUE_TOLERANCE),
            lambda: f"its split has p = {p_value}, above chi2_alpha={case.chi2_alpha}",
        )


def check_pruned_leaf(
    log: CheckLog, node_index: int, leaf: ExactNode, best_first_bound: Bound
) -> None:
    """Check that pruning had to remove the whole branch that grew from `leaf`."""
    dataset, params, chi2_alpha = leaf.dataset, leaf.dataset.params, leaf.dataset.case.chi2_alpha
    if params.random_splitter or params.max_features is not None:
        log.record_unchecked("over-pruning: the removed branches depend on random draws")
        return
    if params.max_leaf_nodes is not None:
        log.record_unchecked("over-pruning of splits that max_leaf_nodes may have prevented")
    penalty = _compute_leaf_penalty(dataset) * (1 + dataset.max_slack)
    min_cost = penalty if chi2_alpha is None else Fraction(0)
    splits, first_split = _regrow_branch(log, leaf, best_first_bound, min_cost)
    # By position in `splits`, counted from 1. Position 0 receives the first split's results.
    child_gains, has_kept_child = [Fraction(0)] * (len(splits) + 1), [False] * (len(splits) + 1)
    for position, (parent, gain, is_significant) in reversed(list(enumerate(splits, 1))):
        if is_significant or has_kept_child[position]:
            has_kept_child[parent] = True
            child_gains[parent] += max(gain - penalty + child_gains[position], Fraction(0))
    log.record_check(
        node_index,
        "pruning",
        not (child_gains[0] > 0 if penalty else has_kept_child[0]),
        lambda: f"it is over-pruned: the branch that starts with {first_split} should be kept",
    )


def _regrow_branch(
    log: CheckLog, leaf: ExactNode, best_first_bound: Bound, min_cost: Fraction
) -> tuple[list[_RegrownSplit], str]:
    """Return the splits that certainly grew from `leaf`, parents first, and the first in words.

    A node whose cost is `min_cost` or less is not split, since it would be pruned again.
    """
    dataset, chi2_alpha = leaf.dataset, leaf.dataset.case.chi2_alpha
    splits: list[_RegrownSplit] = []
    stack, first_split = [(0, leaf)], ""
    while stack:
        parent_position, node = stack.pop()
        if node.must_be_leaf or best_first_bound == math.inf or node.cost <= min_cost:
            continue
        search = ExhaustiveSearch(node)
        best = search.find_best_split(compute_required_gain(dataset, node.margin, best_first_bound))
        if best is None:
            continue
        split = search.find_required_split(best)
        is_significant = chi2_alpha is None or (
            split is not None
            and compute_p_value(split, min_tail=1e-300) < chi2_alpha * (1 - P_VALUE_TOLERANCE)
        )
        splits.append(_RegrownSplit(parent_position, best.gain - 2 * node.margin, is_significant))
        first_split = first_split or (split or best).format_with_decrease()
        if split:
            stack += [(len(splits), child) for child in split.children]
        else:
            log.record_unchecked("over-pruning below a tie between splits that no rule decides")
    return splits, first_split


def _get_unaltered_fractions(node: ExactNode, output: int) -> tuple[Fraction, dict[int, Fraction]]:
    """Return the weight of `node` and its class fractions in `output`, without a loss matrix."""
    if (factors := node.dataset.case.class_factors) is None:
        return node.weight, node.means[output]
    unaltered = {k: fraction / Fraction(factors[k]) for k, fraction in node.means[output].items()}
    total = sum(unaltered.values(), Fraction(0))
    return node.weight * total, {k: fraction / total for k, fraction in unaltered.items()}


def compute_p_value(split: ExactSplit, min_tail: float) -> float:
    """Return the p-value of Pearson's test that the classes are independent of the side of `split`.

    It is the least over the outputs, times the number of tests. A tail probability below
    `min_tail`, which may have underflowed, counts as `min_tail`.
    """
    node, case = split.node, split.node.dataset.case
    tails = []
    for output in range(len(node.means)):
        weight, fractions = _get_unaltered_fractions(node, output)
        children = [_get_unaltered_fractions(child, output) for child in split.children]
        statistic = len(node.rows) * sum(
            child_weight / weight * (child_fractions.get(k, 0) - fraction) ** 2 / fraction
            for child_weight, child_fractions in children
            for k, fraction in fractions.items()
        )
        if len(fractions) > 1:
            tails.append(chdtrc(len(fractions) - 1, to_float(statistic)))
    test_count = max(len(tails), 1)
    if case.chi2_bonferroni:
        x = case.columns[split.feature, node.rows]
        subset_count = 2 ** len(np.unique(x[~np.isnan(x)])) - 1
        candidate_count = subset_count if case.is_categorical[split.feature] else 2 * len(x) - 3
        test_count *= len(case.columns) * candidate_count
    tail = Fraction(max(min(tails, default=1.0), min_tail))
    return min(to_float(tail * test_count), 1.0)
