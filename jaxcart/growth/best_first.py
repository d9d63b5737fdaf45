"""Best-first growth for `max_leaf_nodes`, computed from a tree that grows a level at a time.

Best-first growth repeatedly applies the available split with the largest impurity decrease. A split
becomes available only after its ancestors, so splits enter the tree in descending order of their
*priority*: the minimum impurity decrease on the path from the root to the split.

A tree of `max_leaves` leaves has `max_leaves - 1` splits. Once that many are known, a split whose
decrease is below the lowest of their priorities cannot enter the tree, and the kernels skip it.
After growth, `select_best_splits` removes the splits that were grown but did not enter.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import Tree


class BestFirstGainBound:
    """For each tree of a batch, the least impurity decrease that can still enter the tree."""

    def __init__(self, max_leaves: int, n_trees: int) -> None:
        self._max_splits, self._n_trees = max_leaves - 1, n_trees
        self._priorities = np.zeros(0)  # by node; -inf for a leaf
        self._tree_indices = np.arange(n_trees)  # by node; the first level holds the roots

    def add_level(
        self, parent: NDArray[np.int32], n_left: NDArray[np.int32], decrease: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Record the newest level, and return each tree's bound.

        `parent`, `n_left` and `decrease` have an entry for every node so far, in level order.
        `n_left` is the row count of the left child, and is 0 for a leaf.
        """
        level, parent_priorities = slice(len(self._priorities), None), np.array(np.inf)
        if len(self._priorities):
            parent_priorities = self._priorities[parent[level]]
            self._tree_indices = np.append(self._tree_indices, self._tree_indices[parent[level]])
        priorities = np.minimum(decrease[level], parent_priorities)
        priorities = np.where(n_left[level] > 0, priorities, -np.inf)
        self._priorities = np.append(self._priorities, priorities)

        descending = self._priorities[np.lexsort((-self._priorities, self._tree_indices))]
        node_counts = np.bincount(self._tree_indices, minlength=self._n_trees)
        tree_starts = node_counts.cumsum() - node_counts
        min_priorities = descending.take(tree_starts + self._max_splits - 1, mode="clip")
        # The margin keeps the splits that tie with the last one.
        return np.where(node_counts < self._max_splits, 0.0, min_priorities * (1 - 2 * TOLERANCE))


def select_best_splits(tree: Tree, max_leaves: int) -> Tree:
    """Return the part of `tree` that best-first growth to `max_leaves` leaves would create.

    Of splits whose impurity decreases tie within `TOLERANCE`, the leftmost is applied first.
    """
    if tree.n_leaves <= max_leaves:
        return tree
    order = np.argsort(-tree.impurity_decrease)
    descending = tree.impurity_decrease[order]
    rank_array = np.zeros(tree.node_count, np.intp)  # tied decreases share a rank
    rank_array[order[1:]] = np.cumsum(descending[1:] < descending[:-1] * (1 - TOLERANCE))
    ranks, right_children = rank_array.tolist(), tree.children_right.tolist()
    is_collapsed, heap = np.ones(tree.node_count, bool), [(ranks[0], 0)]
    for _ in range(max_leaves - 1):
        _, node = heapq.heappop(heap)
        is_collapsed[node] = False
        for child in node + 1, right_children[node]:  # the nodes are in depth-first order
            if right_children[child] > 0:
                heapq.heappush(heap, (ranks[child], child))
    return tree.collapse(is_collapsed)
