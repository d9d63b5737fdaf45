"""Chi-square pruning: remove splits whose children could differ in class by chance alone."""

from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from jaxcart.tree.structure import Tree


class ChiSquareTests(NamedTuple):
    """Pearson's test of independence of child and class at each node; NaN, 0 and NaN at leaves."""

    statistic: NDArray[np.float64]
    dof: NDArray[np.intp]
    p_value: NDArray[np.float64]


def compute_chi_square_tests(tree: Tree, bonferroni: bool = False) -> ChiSquareTests:
    """Return the test of every split of the classification `tree`, without Yates's correction.

    Classes that are absent from a node are dropped, and its weighted counts are rescaled to sum to
    its row count. With several outputs a node reports its most significant one, and the p-value is
    multiplied by the number of outputs that have more than one class in the node.

    `bonferroni` multiplies each p-value by a bound on the number of splits searched: the number of
    features, times the number of candidate splits of the chosen feature. That is 2n - 3 for a
    numeric feature in a node of n rows, and 2^L - 1 for a categorical one with L categories in the
    node; both allow for missing values going either way. In effect each feature gets an equal
    fraction of the significance level, and divides it among its own candidates.
    """
    split_nodes = np.flatnonzero(~tree.is_leaf)
    statistic, dof = _compute_pearson_statistics(tree, split_nodes)
    log_p = _compute_log_p_values(statistic, dof)
    best_output = np.arange(len(split_nodes)), log_p.argmin(axis=1)
    log_p = log_p[best_output] + np.log(np.count_nonzero(dof, axis=1).clip(1))
    if bonferroni:
        log_p += _compute_log_candidate_counts(tree, split_nodes)

    n_nodes = tree.node_count
    tests = ChiSquareTests(
        np.full(n_nodes, np.nan), np.zeros(n_nodes, np.intp), np.full(n_nodes, np.nan)
    )
    tests.statistic[split_nodes] = statistic[best_output]
    tests.dof[split_nodes] = dof[best_output]
    tests.p_value[split_nodes] = np.exp(np.minimum(log_p, 0))
    return tests


def prune_chi_square(tree: Tree, alpha: float, bonferroni: bool = False) -> Tree:
    """Return `tree` without the subtrees in which every split has a p-value above `alpha`.

    This equals repeatedly collapsing each node with two leaf children and such a p-value.
    `bonferroni` is as in `compute_chi_square_tests`.
    """
    is_significant = compute_chi_square_tests(tree, bonferroni).p_value <= alpha
    n_significant_before = np.append(0, np.cumsum(is_significant))
    # In depth-first order, the subtree of node i is the range i:subtree_end[i].
    return tree.collapse(n_significant_before[tree.subtree_end] == n_significant_before[:-1])


def _compute_pearson_statistics(
    tree: Tree, split_nodes: NDArray[np.intp]
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return χ² and its degrees of freedom at `split_nodes`, each of shape (n_splits, n_outputs).

    For n rows, children with fractions a and b of the weight, and class fractions l and r in them,
    Σ (observed - expected)² / expected = n a b Σ_k (l_k - r_k)² / (a l_k + b r_k).
    """
    left, right = tree.children_left[split_nodes], tree.children_right[split_nodes]
    weight = tree.weighted_n_node_samples[:, None]
    left_fraction, right_fraction = (
        weight[left] / weight[split_nodes],
        weight[right] / weight[split_nodes],
    )
    pooled = (
        left_fraction[..., None] * tree.value[left] + right_fraction[..., None] * tree.value[right]
    )
    is_nonempty_class = pooled > 0
    distance = (tree.value[left] - tree.value[right]) ** 2 / np.where(is_nonempty_class, pooled, 1)
    statistic = (
        tree.n_node_samples[split_nodes, None]
        * left_fraction
        * right_fraction
        * distance.sum(axis=2)
    )
    return statistic, is_nonempty_class.sum(axis=2) - 1


def _compute_log_p_values(
    statistic: NDArray[np.float64], dof: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return log P(χ² ≥ `statistic`) with `dof` degrees of freedom, or 0 where `dof` is 0.

    Where P underflows, the Chernoff bound on it is used. With thousands of categories, the
    Bonferroni factor is large enough to make even such a value insignificant.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        log_p = np.log(scipy.special.chdtrc(dof, statistic))
        chernoff = (dof - statistic + dof * np.log(statistic / dof)) / 2
    return np.select([dof == 0, np.isneginf(log_p)], [0, chernoff], log_p)


def _compute_log_candidate_counts(tree: Tree, split_nodes: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the logarithm of the Bonferroni factor at each of the `split_nodes` of `tree`."""
    n_categories = np.diff(tree.category_offsets)[split_nodes]
    log_subsets = n_categories * np.log(2) + np.log1p(-(0.5 ** n_categories.clip(1)))
    log_thresholds = np.log(2 * tree.n_node_samples[split_nodes] - 3)
    return np.log(tree.n_features) + np.where(n_categories > 0, log_subsets, log_thresholds)
