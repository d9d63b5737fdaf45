"""Finding the leaves of a matrix in small trees, by comparing whole columns in NumPy.

For a small tree, evaluating each split on a contiguous column is faster than calling the traversal
kernel. Boosting gains the most, since it needs the leaves of the same rows in every iteration.
"""

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import NumpyArray
from jaxcart.tree.node_arrays import TreeNodes

BLOCK_ROWS = 2**16  # so that the intermediate results stay in cache
MAX_NODES = 2**8  # so that a node index is one byte
# Costs in nanoseconds.
SPLIT_COST = 0.35  # here, per row and split
TRAVERSAL_STEP_COST = 3.0  # in the traversal kernel, per row and level
TRAVERSAL_COPY_COST = 0.6  # in the traversal kernel, per element of the matrix
TRAVERSAL_SETUP_COST = 300_000  # in the traversal kernel, per tree
TRAVERSAL_CALL_COST, TRAVERSAL_ROW_COST = 100_000, 10  # the same, once the tree is converted
SPLIT_CALL_COST = 4000  # here, per split
GATHER_COST = 2.0  # here, per row and used column, unless the columns are contiguous
MIN_THREADED_ROWS = 2**15  # with fewer, the kernel gains little from threads


def should_traverse_by_columns(tree: TreeNodes, X: NumpyArray, n_threads: int) -> bool:
    """Return whether `find_leaves_by_columns` should beat the kernel on `n_threads`."""
    (n_rows, n_features), n_splits = X.shape, tree.n_leaves - 1
    if tree.node_count > MAX_NODES:
        return False
    is_column_major = X.strides[0] == X.itemsize
    gather_cost = 0 if is_column_major else GATHER_COST * min(n_splits, n_features)
    cost = n_splits * SPLIT_CALL_COST + n_rows * (n_splits * SPLIT_COST + gather_cost)
    copy_cost = TRAVERSAL_COPY_COST * n_features * (1 + is_column_major)
    row_cost = TRAVERSAL_ROW_COST + TRAVERSAL_STEP_COST * n_splits.bit_length() + copy_cost
    n_tasks = min(n_threads, 1 + n_rows // MIN_THREADED_ROWS)
    return cost < TRAVERSAL_CALL_COST + n_rows * row_cost / n_tasks


def find_leaves_by_columns(tree: TreeNodes, X: NumpyArray) -> NDArray[np.intp]:
    """Return the leaves of `X` in one `tree`, copying columns for one block of rows at a time."""
    leaves = np.empty(len(X), np.intp)
    for start in range(0, len(X), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        leaves[rows] = ColumnwiseTraverser(X[rows]).find_leaves(tree)
    return leaves


class ColumnwiseTraverser:
    """Finds leaves for the rows of `X`. It caches a contiguous copy of each column that it uses."""

    def __init__(self, X: NumpyArray) -> None:
        self._X = X
        self._columns: dict[int, NumpyArray] = {}

    def is_faster_than_traversal(self, tree: TreeNodes, n_threads: int) -> bool:
        """Return whether `tree` is supported, and estimated slower in the kernel on `n_threads`."""
        n_rows, n_features = self._X.shape

        # A lower bound on the depth usually decides, and saves computing it.
        def is_faster(depth: int) -> bool:
            row_cost = TRAVERSAL_STEP_COST * depth + TRAVERSAL_COPY_COST * n_features
            return SPLIT_COST * tree.n_leaves < row_cost / n_threads + TRAVERSAL_SETUP_COST / n_rows

        min_depth = (tree.n_leaves - 1).bit_length()
        return tree.node_count <= MAX_NODES and (is_faster(min_depth) or is_faster(tree.max_depth))

    def find_leaves(self, tree: TreeNodes) -> NDArray[np.intp]:
        """Return the index of the leaf of `tree` that each row reaches."""
        result, children_right = np.empty(len(self._X), np.intp), tree.children_right.tolist()
        for start in range(0, len(result), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            # For each finished subtree, the leaf that each row would reach from its root. In
            # reverse depth-first order, a split finds its two children on top of this stack.
            stack: list[np.uint8 | NDArray[np.uint8]] = []
            for node in reversed(range(tree.node_count)):
                if children_right[node] < 0:
                    stack.append(np.uint8(node))
                    continue
                left, right = stack.pop(), stack.pop()
                # np.where(goes_left, left, right), in place and without branches.
                leaves = self._evaluate_split(tree, node, rows).view(np.uint8)
                leaves *= left ^ right
                leaves ^= right
                stack.append(leaves)
            result[rows] = stack[0]
        return result

    def _evaluate_split(self, tree: TreeNodes, node: int, rows: slice) -> NDArray[np.bool_]:
        """Return whether each of `rows` goes left at `node` of `tree`."""
        feature, threshold = int(tree.feature[node]), tree.threshold[node]
        missing_go_to_left, is_categorical = tree.missing_go_to_left[node], np.isnan(threshold)
        if (column := self._columns.get(feature)) is None:
            column = np.ascontiguousarray(self._X[:, feature])
            if is_categorical:  # store code + 1, and 0 for a missing value
                column = np.where(column >= 0, column, -1).astype(np.intp) + 1
            self._columns[feature] = column
        if not is_categorical:
            return ~(column[rows] > threshold) if missing_go_to_left else column[rows] <= threshold
        entries = slice(*tree.category_offsets[node : node + 2])
        codes = tree.category_codes[entries]
        # The first element is for missing values, and larger codes are clipped to the last.
        goes_left = np.full(codes[-1] + 3, missing_go_to_left, bool)
        goes_left[codes + 1] = tree.category_left[entries]
        return goes_left.take(column[rows], mode="clip")
