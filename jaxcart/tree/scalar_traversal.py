"""Finding the leaves of a few rows in one tree in Python, which saves the cost of a kernel call."""

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import NumpyArray
from jaxcart.tree.node_arrays import TreeNodes

MAX_STEPS = 160  # in a balanced tree; more take longer than a kernel call


def should_traverse_in_python(tree: TreeNodes, n_rows: int) -> bool:
    """Return whether `find_leaves_in_python` should be the fastest for `n_rows` rows."""
    return n_rows * tree.node_count.bit_length() <= MAX_STEPS


def find_leaves_in_python(tree: TreeNodes, X: NumpyArray) -> NDArray[np.intp]:
    """Return the leaves of the float matrix `X` in `tree`, which has only numeric splits."""
    get_right_child, get_feature = tree.children_right.item, tree.feature.item
    get_threshold, is_missing_left = tree.threshold.item, tree.missing_go_to_left.item
    leaves = []
    for row in X:
        node = 0
        while (right_child := get_right_child(node)) > 0:
            value = row.item(get_feature(node))
            goes_left = value <= get_threshold(node) if value == value else is_missing_left(node)
            node = node + 1 if goes_left else right_child
        leaves.append(node)
    return np.array(leaves, np.intp)
