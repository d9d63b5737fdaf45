"""The check that no leaf of an unpruned tree should have been split.

Under `max_leaf_nodes`, a leaf may have a good split that best-first growth never reached. A node's
*best-first bound* is the gain at which it would certainly have been split before some node that
was. It is -inf if the tree has not reached `max_leaf_nodes`, and inf if no gain would suffice.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxcart.testing.checks.splits import INCOMPLETE_SEARCH_NOTE
from jaxcart.testing.oracle.nodes import Bound, ExactDataset, ExactNode
from jaxcart.testing.oracle.search import ExhaustiveSearch
from jaxcart.testing.report import CheckLog

# A leaf of a random splitter is correct if any candidate that it may have drawn is rejected by a
# limit. This many candidates are tested for that, in ascending order of their upper bounds.
MAX_RANDOM_CANDIDATES = 1000


class VerifiedSplit(NamedTuple):
    """A split of the audited tree that passed its checks."""

    gain: Fraction
    margin: Fraction
    children: tuple[int, int]  # node indices


def compute_required_gain(
    dataset: ExactDataset, margin: Fraction, best_first_bound: Bound
) -> Bound:
    """Return the gain at which a node with this `margin` and `best_first_bound` must be split."""
    gain = dataset.min_gain + (-margin / 2 if dataset.has_tie_rule else 2 * margin)
    if best_first_bound > 0:  # a gain within the margin counts as zero
        return max(gain, best_first_bound, 2 * margin)
    return gain


def compute_best_first_bounds(
    splits: dict[int, VerifiedSplit], dataset: ExactDataset
) -> dict[int, Bound]:
    """Return each node's best-first bound. `splits` lists parents before their children.

    Take the two subtrees of a split. Before growth takes the weakest split of one, it takes every
    split of the other whose whole path from their common parent has greater gains. On a tie, the
    left subtree goes first.
    """
    min_subtree_gains: dict[int, Bound] = {}
    for node_index, split in reversed(splits.items()):
        child_gains = (min_subtree_gains.get(child, math.inf) for child in split.children)
        min_subtree_gains[node_index] = min(split.gain, *child_gains)
    bounds: dict[int, Bound] = {dataset.case.nodes.root: math.inf}
    max_error = 2 * max((split.margin for split in splits.values()), default=0)
    for node_index, split in splits.items():
        # An ancestor's bound applies to the children only if this split reaches it too.
        is_required = split.gain >= compute_required_gain(dataset, split.margin, bounds[node_index])
        inherited_bound = bounds[node_index] if is_required else math.inf
        for child, sibling in split.children, split.children[::-1]:
            bounds[child] = inherited_bound
            if sibling in min_subtree_gains:
                wins_ties = dataset.has_tie_rule and child == split.children[0]
                sibling_gain = min_subtree_gains[sibling] + (0 if wins_ties else max_error)
                bounds[child] = min(inherited_bound, sibling_gain)
    return bounds


def check_leaf(log: CheckLog, node_index: int, leaf: ExactNode, best_first_bound: Bound) -> None:
    """Check that `leaf`, in a tree that is not pruned, has no split that growth had to take."""
    is_final = leaf.must_be_leaf or best_first_bound == math.inf
    missed = None if is_final else _describe_missed_split(log, leaf, best_first_bound)
    log.record_check(node_index, "leaf", not missed, lambda: f"it should have been split: {missed}")


def _describe_missed_split(log: CheckLog, leaf: ExactNode, best_first_bound: Bound) -> str | None:
    """Return a split of `leaf` in words, or None if some draw of the splitter gives a leaf."""
    dataset, params, search = leaf.dataset, leaf.dataset.params, ExhaustiveSearch(leaf)
    min_gain = compute_required_gain(dataset, leaf.margin, best_first_bound)
    best = search.find_best_split(min_gain)
    if dataset.allows_every_split and min_gain <= 0 and search.is_varying.any():
        # Every candidate is acceptable, whichever features and thresholds were drawn.
        if best is None:
            return f"feature {search.is_varying.argmax()} is not constant"
        return best.format_with_decrease()
    if search.is_incomplete:
        log.record_unchecked(INCOMPLETE_SEARCH_NOTE)
    if best is None:
        return None
    if params.random_splitter:
        if _can_draw_unlisted_split(leaf):
            return None
        slack = min(dataset.min_slack, Fraction(0))
        splits = map(search.create_split, search.upper_bound.argsort()[:MAX_RANDOM_CANDIDATES])
        if any(split.find_violated_limit(slack) or split.gain < min_gain for split in splits):
            return None
    elif params.max_features and search.can_sample_miss_gain(min_gain, params.max_features):
        return None
    return best.format_with_decrease()


def _can_draw_unlisted_split(leaf: ExactNode) -> bool:
    """Return whether a random splitter can draw a split of `leaf` that the oracle does not list.

    That is a subset of many categories. In scikit-learn it is also a draw that sends a feature's
    only value and its missing values to the same side.
    """
    case = leaf.dataset.case
    for feature in case.list_candidate_features(leaf.rows).tolist():
        values = np.unique(case.columns[feature, leaf.rows])
        is_categorical = case.is_categorical[feature]
        if is_categorical and len(values) > case.conventions.max_exhaustive_categories:
            return True
        if not case.conventions.has_exact_rules and len(values) == 2 and np.isnan(values[1]):
            return True
    return False
