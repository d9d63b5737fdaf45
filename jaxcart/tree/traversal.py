"""Traversing trees on any device, and passing a matrix to an accelerator's kernel in chunks."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from jaxcart.kernels.predict.parallel_traversal import find_leaves_parallel
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.devices import Device, is_accelerator, resolve_devices
from jaxcart.runtime.matrices import AnyMatrix, to_dense_matrix, to_host_matrix
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.sharding import gather_to_device
from jaxcart.tree.cpu_traversal import CpuTraverser
from jaxcart.tree.node_arrays import TreeNodes, build_padded_arrays, get_root_indices

DEVICE_CHUNK_SIZE = 2**26  # in array elements

# Maps the (tree, row) leaves of one chunk to its (..., row) result. Leaves are indices into the
# concatenated nodes of all the trees.
type LeafFunction = Callable[[AnyArray], AnyArray]


class DeviceTraverser:
    """Traverses trees on one accelerator, for rows of one float dtype."""

    @use_kernel_settings()
    def __init__(self, trees: Sequence[TreeNodes], dtype: DTypeLike, device: Device) -> None:
        max_depth = np.int32(max(tree.max_depth for tree in trees))
        host_arrays = build_padded_arrays(trees, dtype), get_root_indices(trees), max_depth
        self._arrays, self._roots, self._max_depth = jax.device_put(host_arrays, device)
        self._device, self._n_search_steps = device, 0
        if self._arrays.subsets is not None and self._arrays.next_tests is None:
            max_categories = max(np.diff(tree.category_offsets).max() for tree in trees)
            # Rounded up to a multiple of 4, so that trees share a compilation.
            self._n_search_steps = 4 * math.ceil(math.log2(max_categories) / 4)

    @use_kernel_settings()
    def map_leaves(self, X: AnyMatrix, function: LeafFunction, values_per_leaf: int) -> AnyArray:
        """Return what `Traverser.map_leaves` does: a JAX array if `X` is one, and else NumPy.

        `function` may create `values_per_leaf` values for each leaf, which limits the chunk size.
        """

        def process_chunk(rows: AnyArray) -> AnyArray:
            rows = jax.device_put(rows, self._device)
            arguments = self._arrays, self._roots, rows, self._max_depth, self._n_search_steps
            return function(find_leaves_parallel(*arguments))

        is_on_host = not isinstance(X, jax.Array)
        X = gather_to_device(X) if isinstance(X, jax.Array) else X
        row_size = max(X.shape[1] * is_on_host, len(self._roots) * values_per_leaf)
        step = max(1, DEVICE_CHUNK_SIZE // row_size)
        chunks = (to_dense_matrix(X[start : start + step]) for start in range(0, X.shape[0], step))
        if not is_on_host:
            return jnp.concatenate([process_chunk(chunk) for chunk in chunks], axis=-1)
        results = []
        for chunk in chunks:  # padded, so that similar row counts share a compilation
            n_padding_rows = min(round_up_capacity(len(chunk), 1, 2**10), step) - len(chunk)
            result = process_chunk(np.pad(chunk, [(0, n_padding_rows), (0, 0)]))
            results.append(np.asarray(result)[..., : len(chunk)])
        return np.concatenate(results, axis=-1)


class Traverser:
    """Traverses trees on any device. It converts them for each device on first use.

    In each method, the work runs on `device`, with up to `n_threads` threads if that is a CPU.
    """

    def __init__(self, trees: Sequence[TreeNodes]) -> None:
        self._trees = trees
        self._device_traversers: dict[tuple[Device, np.dtype], DeviceTraverser] = {}

    @cached_property
    def cpu_traverser(self) -> CpuTraverser:
        """The trees, converted for a CPU."""
        return CpuTraverser(self._trees)

    def get_device_traverser(self, device: Device, dtype: np.dtype) -> DeviceTraverser:
        """Return the trees, converted for the accelerator `device` and for rows of `dtype`."""
        if (device, dtype) not in self._device_traversers:
            self._device_traversers[device, dtype] = DeviceTraverser(self._trees, dtype, device)
        return self._device_traversers[device, dtype]

    def find_leaves(
        self, X: AnyMatrix, device: Device, n_threads: int, trees: int | slice = slice(None)
    ) -> AnyArray:
        """Return `leaves[trees]`, for the (tree, row) leaves of `X`.

        They are `intp`, or on the device of a JAX `X`, where a later indexing would compile.
        """
        leaves: AnyArray
        if is_accelerator(device):
            roots = get_root_indices(self._trees)[:, None]
            is_one_tree = len(roots) == 1  # whose root is 0
            leaves = self.map_leaves(
                X, lambda nodes: (nodes if is_one_tree else nodes - roots)[trees], device, n_threads
            )
        else:
            leaves = self.cpu_traverser.find_leaves(to_host_matrix(X), device, n_threads)[trees]
        if isinstance(X, np.ndarray | sparse.csr_array):
            return np.asarray(leaves, np.intp)
        return jax.device_put(leaves.astype(np.int32, copy=False), resolve_devices(None, X)[0])

    def map_leaves(
        self, X: AnyMatrix, function: LeafFunction, device: Device, n_threads: int
    ) -> AnyArray:
        """Return the concatenated results of `function` on the leaves of each chunk of `X`."""
        if is_accelerator(device):
            return self.get_device_traverser(device, X.dtype).map_leaves(X, function, 1)
        return self.cpu_traverser.map_leaves(to_host_matrix(X), function, device, n_threads)
