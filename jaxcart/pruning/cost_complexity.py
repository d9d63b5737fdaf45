"""Minimal cost-complexity pruning: the subtrees T that minimise R(T) + α|T|.

R(T) is the weighted mean impurity of the leaves and |T| their number. The link strength of t is

    g(t) = (R(t) - R(T_t)) / (|T_t| - 1),

the mean impurity decrease of the splits in its branch T_t. CART repeatedly collapses the node with
the weakest link. Here one bottom-up pass finds the alpha at which each split is removed, and the
path and every pruned tree are derived from those alphas.
"""

from heapq import heapify, heappop, heappush

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import Tree


def compute_pruning_path(tree: Tree) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the alphas at which `tree` shrinks, strictly increasing from 0, and R(T) at each."""
    alphas, step = np.unique(compute_collapse_alphas(tree), return_inverse=True)
    leaf_fractions = tree.weighted_n_node_samples[tree.is_leaf] / tree.weighted_n_node_samples[0]
    unpruned_impurity = np.sum(leaf_fractions * tree.impurity[tree.is_leaf])
    if tree.loss_matrix is not None and unpruned_impurity:  # the altered weights are not stored
        unpruned_impurity = max(0.0, tree.impurity[0] - tree.impurity_decrease.sum())
    return alphas, unpruned_impurity + np.cumsum(np.bincount(step, tree.impurity_decrease))


def compute_cv_alphas(path_alphas: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the alpha that represents each step of `path_alphas` in cross-validation.

    A step's subtree is optimal from its alpha up to the next one. Breiman et al. represent that
    interval by its geometric mean. The last interval is unbounded, so its alpha is infinite.
    """
    roots = np.sqrt(path_alphas)  # the product of two alphas can overflow or underflow
    return np.append(roots[:-1] * roots[1:], np.inf)


def prune_cost_complexity(tree: Tree, alpha: float) -> Tree:
    """Return the smallest subtree of `tree` that minimises R(T) + `alpha`·|T|. 0 prunes nothing."""
    if alpha == 0:
        return tree
    return tree.collapse(find_first_leaf_steps(tree, np.array([float(alpha)])) == 0)


def count_leaves(tree: Tree, alphas: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the number of leaves that `tree` keeps at each of the ascending `alphas`."""
    n_collapsed = np.bincount(
        find_first_leaf_steps(tree, alphas)[~tree.is_leaf], minlength=len(alphas)
    )
    return tree.n_leaves - n_collapsed[: len(alphas)].cumsum()


def find_alpha_for_leaf_count(tree: Tree, max_leaves: int) -> float:
    """Return the smallest alpha that prunes `tree` to at most `max_leaves` leaves."""
    if tree.n_leaves <= max_leaves:
        return 0.0
    alpha = np.sort(compute_collapse_alphas(tree)[~tree.is_leaf])[-max_leaves]
    # Alpha 0 prunes nothing. The smallest positive alpha removes only the zero-gain branches.
    return float(max(alpha, np.finfo(np.float64).tiny))


def find_first_leaf_steps(tree: Tree, alphas: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return, for each node, the index of the first of the ascending `alphas` that collapses it.

    That is 0 for a leaf, and `len(alphas)` for a split that none of them removes. A node is a leaf
    of the pruned tree from its own step until just before its parent's.
    """
    step = np.searchsorted(alphas, _get_min_tied_alpha(compute_collapse_alphas(tree)))
    first_positive = np.searchsorted(alphas, 0, side="right")
    return np.where(tree.is_leaf, 0, np.maximum(step, first_positive))


def compute_collapse_alphas(tree: Tree) -> NDArray[np.float64]:
    """Return the alpha at which each node of `tree` is collapsed; 0 if its branch has no gain."""
    alpha = _compute_link_strengths(tree)
    ancestor = np.maximum(tree.parent, 0)
    # A split is also removed with any ancestor: take the minimum over ancestors by pointer jumping.
    for _ in range(tree.max_depth.bit_length()):
        alpha, ancestor = np.minimum(alpha, alpha[ancestor]), ancestor[ancestor]

    # Alphas that tie within the tolerance form one step, which has the largest of them.
    distinct, rank = np.unique(alpha, return_inverse=True)
    ends_step = np.append(_get_min_tied_alpha(distinct[1:]) > distinct[:-1], True)
    step = np.cumsum(ends_step) - ends_step
    return distinct[ends_step][step[rank]]


def _get_min_tied_alpha(alpha: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the smallest value that ties with `alpha` within the tolerance."""
    return alpha * (1 - TOLERANCE)


def _compute_link_strengths(tree: Tree) -> NDArray[np.float64]:
    """Return g(t) for each node t of `tree`, after all the weaker links below t are collapsed.

    A block is a node together with the splits below it that are stronger, and so are removed only
    when it is. Its strength is their mean impurity decrease. Bottom up, each node merges the
    strongest block adjacent to its own into it, until no adjacent block is stronger than its own.
    The adjacent blocks are kept in a max-heap, and the smaller of two heaps is merged into the
    larger, which gives O(n log² n). The left child of node i is node i + 1.
    """
    right = tree.children_right.tolist()
    decrease = tree.impurity_decrease.tolist()
    strength = decrease.copy()
    n_splits = [1] * tree.node_count
    heap_by_block: dict[int, list[tuple[float, int]]] = {}

    def create_child_heap(node: int) -> list[tuple[float, int]]:
        heap = [(-strength[node + 1], node + 1), (-strength[right[node]], right[node])]
        heapify(heap)
        return heap

    for node in np.flatnonzero(~tree.is_leaf)[::-1].tolist():
        if strength[node + 1] <= strength[node] >= strength[right[node]]:
            continue
        heap = create_child_heap(node)
        while -heap[0][0] > strength[node]:  # leaves, of strength 0, stay in the heap
            _, block = heappop(heap)
            decrease[node] += decrease[block]
            n_splits[node] += n_splits[block]
            strength[node] = decrease[node] / n_splits[node]
            other_heap = heap_by_block.pop(block, None) or create_child_heap(block)
            if len(other_heap) > len(heap):
                heap, other_heap = other_heap, heap
            for entry in other_heap:
                heappush(heap, entry)
        heap_by_block[node] = heap
    return np.array(strength, dtype=np.float64)
