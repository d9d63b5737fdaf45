"""Keep a tree monotonic after its leaves get the steps of the loss.

A tree is monotonic if, at each split on a constrained feature, no leaf of the lower subtree exceeds
a leaf of the upper one. Growth orders only the mean gradients of such a split's two children. The
steps then get the full order by moving towards zero. A leaf's loss is convex, so a step that does
not increase it can be shortened freely.

A single tree instead bounds both subtrees by the midpoint of the two means. That forbids many good
splits, and could lengthen a step.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxcart.ensembles.base import Floats
from jaxcart.tree.structure import Tree


def constrain_leaf_values(tree: Tree, monotonic_cst: Sequence[int], values: Floats) -> Floats:
    """Return `values` with each leaf of `tree` moved towards 0 as far as `monotonic_cst` requires.

    `values` has an entry for each node, and may be padded. Only the leaves' entries are read or
    changed. The result is selected from them and 0, so the order holds without rounding errors.
    """
    features, right_children = tree.feature.tolist(), tree.children_right.tolist()
    splits = np.flatnonzero(~tree.is_leaf).tolist()  # depth first: the left child is `node + 1`
    subtree_min, subtree_max = values.tolist(), values.tolist()
    for node in reversed(splits):
        subtree_min[node] = min(subtree_min[node + 1], subtree_min[right_children[node]])
        subtree_max[node] = max(subtree_max[node + 1], subtree_max[right_children[node]])

    lower, upper = [-math.inf] * len(values), [math.inf] * len(values)
    for node in splits:
        children = node + 1, right_children[node]
        for child in children:
            lower[child], upper[child] = lower[node], upper[node]
        if sign := monotonic_cst[features[node]]:
            low_child, high_child = children[::sign]
            upper[low_child] = min(upper[node], max(subtree_min[high_child], 0.0))
            lower[high_child] = max(lower[node], min(subtree_max[low_child], 0.0))
        lower[node], upper[node] = -math.inf, math.inf
    return values.clip(lower, upper)


def is_monotonic(tree: Tree, monotonic_cst: Sequence[int]) -> bool:
    """Return whether the leaf values of `tree` have the order that `monotonic_cst` requires."""
    values = tree.value[:, 0, 0]
    return np.array_equal(constrain_leaf_values(tree, monotonic_cst, values), values)
