"""Passing a matrix to the CPU's traversal kernels, in chunks of rows on several threads."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.kernels.predict.dense_traversal import TILE_ROWS, traverse_dense_rows
from jaxcart.kernels.predict.leaf_results import Sizes
from jaxcart.kernels.predict.sibling_table import SiblingTable
from jaxcart.kernels.predict.sparse_traversal import traverse_sparse_rows
from jaxcart.kernels.traverse import TraversalArrays
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.devices import Device, put_on_device
from jaxcart.runtime.matrices import HostMatrix
from jaxcart.runtime.threads import divide_range, map_threads
from jaxcart.tree.node_arrays import (
    TreeNodes,
    build_padded_arrays,
    get_root_indices,
    pad_to_size_class,
)
from jaxcart.tree.row_chunks import iterate_dense_chunks, iterate_sparse_chunks
from jaxcart.tree.sibling_table import build_sibling_table

# The bytes of a kernel call's result, which XLA clears: a small size, and one for larger calls.
TREE_RESULT_BYTES, ENSEMBLE_RESULT_BYTES = (2**13, 2**17), (2**17, 2**21)
CACHE_BYTES = 2**17  # of a block of rows or of trees, which stays in a core's own cache
MIN_BLOCK_ROWS = 32  # enough for their cache misses to overlap
MIN_BLOCK_TO_TREE_RATIO = 16  # of their bytes, since each block of rows loads each tree again
BYTES_PER_NODE = 16
MAX_FIRST_STEPS = 8  # in a tree's first pass, during which rows in shallow leaves waste steps
# Costs in steps, each of which takes one row down one level.
ENCODING_COST = 3  # steps that repay converting a feature's value to sortable bits
ELEMENTS_PER_STEP = 4  # that are copied or loaded in the time of a step
MIN_STEPS_PER_THREAD = 2**17  # fewer take less time than starting tasks on threads

# Receives a range of rows, and their (group, row, ...) result, which a kernel has just returned.
type _Consumer = Callable[[slice, NumpyArray], object]


class CpuTraverser:
    """Traverses trees on CPU threads. The kernels read their NumPy arrays without copying.

    In each method, the work runs on the CPU `device`, with up to `n_threads` threads.
    """

    def __init__(self, trees: Sequence[TreeNodes]) -> None:
        self._trees, self._roots = trees, get_root_indices(trees)
        node_counts = np.array([tree.node_count for tree in trees])
        self._tree_bytes = BYTES_PER_NODE * int(node_counts.mean())
        # The depths of balanced trees, which are known without a pass over the nodes.
        self._depths = np.frexp(node_counts // 2)[1]
        self._steps_per_row = int(self._depths.sum())
        self._sibling_table: SiblingTable | None = None

    @cached_property
    def _sparse_arguments(self) -> tuple[TraversalArrays, NumpyArray]:
        """The `arrays` and `roots` of `traverse_sparse_rows`."""
        roots = pad_to_size_class(self._roots.view(np.uint32), len(self._roots))
        return build_padded_arrays(self._trees, float), roots

    def _get_sibling_table(self, n_threads: int) -> SiblingTable:
        """Return the result of `build_sibling_table`, which the first call computes."""
        if self._sibling_table is None:
            first_steps = np.minimum(self._depths, MAX_FIRST_STEPS)
            self._sibling_table = build_sibling_table(self._trees, first_steps, n_threads)
        return self._sibling_table

    def find_leaves(self, X: HostMatrix, device: Device, n_threads: int) -> NDArray[np.intp]:
        """Return the (tree, row) leaves of `X`, each as an index into its own tree."""
        roots = self._roots[:, None]
        leaves = np.empty((len(roots), X.shape[0]), np.intp)

        def store_leaves(rows: slice, nodes: NumpyArray) -> None:
            if len(roots) == 1:  # its root is 0, and for few rows assigning is faster
                leaves[:, rows] = nodes
            else:
                np.subtract(nodes, roots, out=leaves[:, rows])

        self._traverse_rows(X, None, len(roots), store_leaves, device, n_threads)
        return leaves

    def map_leaves(
        self,
        X: HostMatrix,
        function: Callable[[AnyArray], AnyArray],
        device: Device,
        n_threads: int,
    ) -> NumpyArray:
        """Return what `Traverser.map_leaves` does."""
        results = {}

        def store_result(rows: slice, nodes: NumpyArray) -> None:
            results[rows.start] = function(nodes)

        self._traverse_rows(X, None, len(self._roots), store_result, device, n_threads)
        return np.concatenate([results[start] for start in sorted(results)], axis=-1)

    def sum_leaf_values(
        self, X: HostMatrix, values: NumpyArray, n_sums: int, device: Device, n_threads: int
    ) -> NDArray[np.float64]:
        """Return the (sum, row, value) totals of the padded (node, value) table `values` for `X`.

        Tree i is added to sum `i % n_sums`, in order.
        """
        totals = np.empty((n_sums, X.shape[0], values.shape[1]))

        def store_sums(rows: slice, sums: NumpyArray) -> None:
            totals[:, rows] = sums

        self._traverse_rows(X, values, n_sums, store_sums, device, n_threads)
        return totals

    def _traverse_rows(
        self,
        X: HostMatrix,
        values: NumpyArray | None,
        n_groups: int,
        consume: _Consumer,
        device: Device,
        n_threads: int,
    ) -> None:
        """Call `consume` for each chunk of `X`, with the result that `leaf_results` describes."""
        (n_rows, n_features), n_trees = X.shape, len(self._roots)
        if not n_rows:
            return
        n_steps = n_rows * self._steps_per_row + X.size // ELEMENTS_PER_STEP
        n_tasks = min(n_threads, 1 + n_steps // MIN_STEPS_PER_THREAD, n_rows)
        capacity = self._choose_capacity(values, n_groups, n_rows)
        max_rows, block_size = capacity // n_groups, self._choose_block_size(X)
        if isinstance(X, sparse.csr_array):
            kernel = partial(traverse_sparse_rows, *self._sparse_arguments)
            iterate_chunks = partial(iterate_sparse_chunks, X, max_rows)
        else:
            table = self._get_sibling_table(n_threads)
            kernel = partial(traverse_dense_rows, table)
            is_numeric = table.arrays is None
            as_sortable_bits = is_numeric and n_features * ENCODING_COST <= self._steps_per_row
            iterate_chunks = partial(iterate_dense_chunks, X, max_rows, as_sortable_bits)

        def traverse_range(task_rows: range) -> None:
            for rows, buffers, first_element in iterate_chunks(task_rows):
                sizes = Sizes(n_trees, n_groups, len(rows), n_features, first_element, block_size)
                with jax.enable_x64(True):
                    size_array = put_on_device(np.array(sizes), device)
                    result = np.asarray(kernel(values, buffers, size_array, capacity))
                shape = n_groups, len(rows), *result.shape[1:]
                consume(slice(rows.start, rows.stop), result[: n_groups * len(rows)].reshape(shape))

        if n_tasks == 1:
            traverse_range(range(n_rows))
        else:
            map_threads(traverse_range, divide_range(n_rows, n_tasks), n_tasks)

    def _choose_capacity(self, values: NumpyArray | None, n_groups: int, n_rows: int) -> int:
        """Return the number of leaves or sums in a call's result, which is a power of two."""
        item_bytes = 4 if values is None else round_up_capacity(values[0].nbytes, 8, 0)
        small, large = TREE_RESULT_BYTES if len(self._roots) == 1 else ENSEMBLE_RESULT_BYTES
        capacity = (small if item_bytes * n_groups * n_rows <= small else large) // item_bytes
        return 1 << (max(capacity, n_groups) - 1).bit_length()

    def _choose_block_size(self, X: HostMatrix) -> int:
        """Return `Sizes.block_size` for `X`."""
        n_rows, n_features = X.shape
        if isinstance(X, sparse.csr_array):
            # Each block clears a table by feature and records the entries, and must repay that.
            n_steps = n_rows * max(self._steps_per_row, 1)
            min_trees = (n_features + X.nnz) * len(self._roots) // n_steps
            return 1 + max(min_trees, CACHE_BYTES // self._tree_bytes)
        block_bytes = max(CACHE_BYTES, MIN_BLOCK_TO_TREE_RATIO * self._tree_bytes)
        size = max(block_bytes // (8 * n_features), MIN_BLOCK_ROWS)
        return size if size < TILE_ROWS else size - size % TILE_ROWS
