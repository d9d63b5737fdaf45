"""Converting shallow trees for `jaxcart.kernels.predict.complete_trees`, and running that kernel.

The kernel evaluates every split of every tree for every row. On a CPU, that is faster than
traversal if the trees are shallow and the rows many.
"""

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.predict.complete_trees import SIGN_BIT, CompleteTrees, sum_complete_trees
from jaxcart.kernels.traverse import OTHER_CATEGORY_BIT
from jaxcart.runtime.arrays import allocate_aligned_zeros
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.devices import Device
from jaxcart.runtime.matrices import HostMatrix, create_block_reader
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.node_arrays import (
    build_traversal_arrays,
    convert_subsets_to_masks,
    get_root_indices,
)
from jaxcart.tree.structure import Tree

CHUNK_ROWS = 2**10  # per call; with half as many, XLA's loop over the trees adds 50% to the time
MAX_DEPTH = 6  # each level doubles the compilation time, which is 0.3 s at this depth
# Nanoseconds per row, measured on 100 boosted trees.
COMPARISON_COST = 0.12  # to evaluate one split
FEATURE_COST = 2.5  # to compute one feature's keys
TRAVERSAL_STEP_COST = 2.2  # to descend one level by traversal
# In comparisons of `CHUNK_ROWS` rows each. Fewer take less time than starting a thread's task.
MIN_COMPARISONS_PER_THREAD = 2**12


def _find_supported_depth(trees: Sequence[Tree]) -> int:
    """Return the depth of the deepest of `trees`, or 0 if the kernel does not support them."""
    if max(tree.n_leaves for tree in trees) > 2**MAX_DEPTH:
        return 0
    if np.concatenate([tree.category_codes for tree in trees]).max(initial=0) >= OTHER_CATEGORY_BIT:
        return 0
    # All trees descend together, since `Tree.max_depth` takes 50 µs for each.
    children_right = np.concatenate([tree.children_right for tree in trees])
    nodes = roots = get_root_indices(trees).astype(np.intp)
    for depth in range(MAX_DEPTH + 1):
        is_split = children_right[nodes] >= 0
        if not is_split.any():
            return depth
        nodes, roots = nodes[is_split], roots[is_split]
        nodes, roots = np.append(nodes + 1, roots + children_right[nodes]), np.tile(roots, 2)
    return 0


class CompleteTreePredictor:
    """Sums `trees` that have one value per node. `values` holds those of all the trees."""

    def __init__(self, trees: Sequence[Tree], values: NDArray[np.float64]) -> None:
        self._trees, self._values = trees, values
        self._device_trees: dict[Device, CompleteTrees] = {}
        self._depth = _find_supported_depth(trees)
        if self._depth:
            self._n_comparisons = 2**self._depth * len(trees)  # per row
            features = np.concatenate([tree.feature for tree in trees])
            self._used_features = np.flatnonzero(np.bincount(features[features >= 0]))
            self._feature_capacity = round_up_capacity(len(self._used_features), 16, 1)
            n_steps = sum(tree.n_leaves.bit_length() for tree in trees)
            self._traversal_cost = TRAVERSAL_STEP_COST * n_steps

    def is_faster_than_traversal(self, n_rows: int) -> bool:
        """Return whether the kernel supports the trees, and should be faster on `n_rows` rows."""
        if not self._depth:
            return False
        # Comparisons slow down as the features' keys outgrow the cache.
        comparison_cost = COMPARISON_COST * min(1 + len(self._used_features) / 16, 2.25)
        row_cost = comparison_cost * self._n_comparisons + FEATURE_COST * self._feature_capacity
        return row_cost * CHUNK_ROWS * -(-n_rows // CHUNK_ROWS) < self._traversal_cost * n_rows

    def sum_leaf_values(
        self, X: HostMatrix, n_sums: int, device: Device, n_threads: int
    ) -> NDArray[np.float64]:
        """Return the (sum, row) totals for `X`, where tree i is added to sum `i % n_sums`.

        The work runs on the CPU `device`, with up to `n_threads` threads.
        """
        if device not in self._device_trees:
            with use_kernel_settings():
                self._device_trees[device] = jax.device_put(self._build_complete_trees(), device)
        trees, features = self._device_trees[device], self._used_features
        totals, read_block = np.empty((n_sums, X.shape[0])), create_block_reader(X, features)

        def process_chunks(starts: NDArray[np.intp]) -> None:
            buffer = allocate_aligned_zeros(self._feature_capacity * CHUNK_ROWS, np.float64)
            chunk = buffer.reshape(self._feature_capacity, CHUNK_ROWS)
            for start in starts.tolist():
                rows = read_block(slice(start, start + CHUNK_ROWS))
                chunk[: len(features), : len(rows)] = rows.T
                chunk_totals = np.asarray(sum_complete_trees(trees, chunk, n_sums))
                totals[:, start : start + CHUNK_ROWS] = chunk_totals[:, : len(rows)]

        starts = np.arange(0, X.shape[0], CHUNK_ROWS)
        max_tasks = 1 + len(starts) * self._n_comparisons // MIN_COMPARISONS_PER_THREAD
        n_tasks = min(n_threads, len(starts), max_tasks)
        map_threads(process_chunks, np.array_split(starts, n_tasks), n_tasks)
        return totals

    def _build_complete_trees(self) -> CompleteTrees:
        """Return the trees padded to equal depth, in NumPy arrays.

        A leaf above the last level becomes a split that has the leaf as both of its children.
        """
        arrays = convert_subsets_to_masks(build_traversal_arrays(self._trees, np.float64))
        feature_and_flag, right_child = np.asarray(arrays.links).T.astype(np.intp)
        node = np.arange(len(right_child))
        children = np.stack([node + (right_child != node), right_child], axis=1)
        roots = np.zeros(round_up_capacity(len(self._trees), 2**7, 2**20), np.intp)
        roots[: len(self._trees)] = get_root_indices(self._trees)
        levels = [roots[:, None]]  # the (tree, position) nodes at each depth
        for _ in range(self._depth):
            levels.append(children[levels[-1]].reshape(len(roots), -1))
        splits, leaves = np.hstack(levels[:-1]), levels[-1]

        feature_index = self._used_features.searchsorted(feature_and_flag >> 1)
        threshold, mask = (np.asarray(arrays.threshold) ^ SIGN_BIT).view(np.int64), None
        is_categorical = np.zeros(self._feature_capacity, bool)
        if arrays.masks is not None:
            has_mask, mask = arrays.masks >= 0, arrays.masks[splits]
            threshold[has_mask], is_categorical[feature_index[has_mask]] = 0, True
        column = (feature_index + self._feature_capacity * (feature_and_flag & 1)).astype(np.uint32)
        node_fields = column[splits], threshold[splits], mask, self._values[leaves]
        return CompleteTrees._make((*node_fields, is_categorical, np.int64(len(self._trees))))
