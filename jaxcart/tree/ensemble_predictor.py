"""Prediction with many trees in one pass over the rows: their leaves, and sums of leaf values."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.predict import parallel_traversal
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import Device, is_accelerator
from jaxcart.runtime.matrices import AnyMatrix, to_host_matrix
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.tree.complete_trees import CompleteTreePredictor
from jaxcart.tree.node_arrays import allocate_size_class, get_root_indices
from jaxcart.tree.structure import Tree
from jaxcart.tree.traversal import LeafFunction, Traverser

MAX_BATCH_LEAVES = 2**23  # the most leaf indices that `iterate_leaves` holds at once
_MAX_FLOAT = np.finfo(np.float64).max


def choose_sum_scale(max_magnitude: float, n_terms: int) -> float:
    """Return a power of two to divide `n_terms` terms of up to `max_magnitude` by before summing.

    The sum then cannot overflow, and XLA does not flush it to zero as a subnormal. The scale is 1
    for all but extreme terms.
    """
    headroom = 2.0 ** (n_terms.bit_length() + 1)
    if max_magnitude > _MAX_FLOAT / headroom:
        return headroom
    return 2.0**-200 if 0 < max_magnitude < 2.0**-800 else 1.0


def compute_scaled_mean(
    scaled_sums: NDArray[np.float64], count: int | NumpyArray, scale: float
) -> NDArray[np.float64]:
    """Return the means of `count` terms, given `scaled_sums`, their sums divided by `scale`."""
    means = scaled_sums / count
    if scale > 1:  # rounding may take the mean of huge terms past the largest float
        means = means.clip(-_MAX_FLOAT / scale, _MAX_FLOAT / scale)
    return means if scale == 1 else means * scale


class EnsemblePredictor:
    """Predicts with all of `trees` on a float matrix.

    `sum_leaf_values` multiplies the values of tree i by `factors[i]`, which is 1 by default. In
    each method, the work runs on `device`, with up to `n_threads` threads if that is a CPU.
    """

    def __init__(self, trees: Sequence[Tree], factors: NDArray[np.float64] | None = None) -> None:
        self.trees = tuple(trees)
        self.factors = np.ones(len(trees)) if factors is None else factors
        self._roots = get_root_indices(trees)
        self._n_nodes = sum(tree.node_count for tree in trees)
        self._traverser = Traverser(self.trees)
        self._device_values: dict[Device, jax.Array] = {}

    def find_leaves(self, X: AnyMatrix, *, device: Device, n_threads: int = 1) -> AnyArray:
        """Return the (tree, row) leaves of `X`. A JAX `X` gives a JAX result, on its own device."""
        return self._traverser.find_leaves(X, device, n_threads)

    def map_leaves(
        self, X: AnyMatrix, function: LeafFunction, *, device: Device, n_threads: int = 1
    ) -> AnyArray:
        """Return the concatenated results of `function` on the leaves of each chunk of `X`."""
        return self._traverser.map_leaves(X, function, device, n_threads)

    def iterate_leaves(
        self, X: AnyMatrix, *, device: Device, n_threads: int = 1
    ) -> Iterator[NumpyArray]:
        """Yield the leaves of `X` in each tree, found in batches that bound the memory."""
        batch_size = max(1, MAX_BATCH_LEAVES // X.shape[0])
        for start in range(0, len(self.trees), batch_size):
            trees = self.trees[start : start + batch_size]
            predictor = self if len(trees) == len(self.trees) else EnsemblePredictor(trees)
            yield from np.asarray(predictor.find_leaves(X, device=device, n_threads=n_threads))

    def sum_leaf_values(
        self, X: AnyMatrix, n_sums: int = 1, *, device: Device, n_threads: int = 1
    ) -> NDArray[np.float64]:
        """Return the sums of the leaf values for `X`, of shape (row, sum, output, class).

        Tree i is added to sum `i % n_sums`. Trees are always added in order, so every device and
        method gives the same bits. The result is divided by `sum_scale`.
        """
        if is_accelerator(device):
            totals = self._sum_on_accelerator(X, n_sums, device)
        elif self._values.shape[1] == 1 and self._complete_trees.is_faster_than_traversal(
            X.shape[0]
        ):
            totals = self._complete_trees.sum_leaf_values(
                to_host_matrix(X), n_sums, device, n_threads
            )
        else:
            totals = self._traverser.cpu_traverser.sum_leaf_values(
                to_host_matrix(X), self._values, n_sums, device, n_threads
            )
        return totals.reshape(n_sums, -1, *self.trees[0].value.shape[1:]).swapaxes(0, 1)

    @cached_property
    def sum_scale(self) -> float:
        """The power of two by which the leaf values are divided: see `choose_sum_scale`."""
        max_magnitude = max(np.abs(tree.value).max() for tree in self.trees)
        return choose_sum_scale(max_magnitude, len(self.trees) * math.ceil(self.factors.max()))

    def get_scaled_values(self) -> list[NDArray[np.float64]]:
        """Return each tree's (node, output × class) values, as `sum_leaf_values` adds them."""
        starts = self._roots.tolist()
        return [self._values[start:stop] for start, stop in pairwise([*starts, self._n_nodes])]

    @cached_property
    def _values(self) -> NDArray[np.float64]:
        """The trees' padded (node, output × class) values, times `factors` over `sum_scale`."""
        padded = allocate_size_class(self._n_nodes, self.trees[0].value.shape[1:], np.float64)
        values = np.concatenate([tree.value for tree in self.trees], out=padded[: self._n_nodes])
        if ((factors := self.factors / self.sum_scale) != 1).any():
            values *= np.repeat(factors, np.diff(self._roots, append=self._n_nodes))[:, None, None]
        return padded.reshape(len(padded), -1)

    @cached_property
    def _complete_trees(self) -> CompleteTreePredictor:
        """The alternative to traversal for shallow trees with one value per node."""
        return CompleteTreePredictor(self.trees, self._values.ravel())

    def _sum_on_accelerator(self, X: AnyMatrix, n_sums: int, device: Device) -> NumpyArray:
        """Return the (sum, row, output × class) sums for `X`, computed on `device`."""
        if device not in self._device_values:
            with use_kernel_settings():
                self._device_values[device] = jax.device_put(self._values, device)
        values = self._device_values[device]

        def sum_chunk(leaves: AnyArray) -> AnyArray:
            groups = leaves.reshape(-1, n_sums, leaves.shape[1])
            return parallel_traversal.sum_leaf_values(values, groups).swapaxes(1, 2)

        traverser = self._traverser.get_device_traverser(device, X.dtype)
        sums = np.asarray(traverser.map_leaves(X, sum_chunk, values.shape[1]))
        return np.ascontiguousarray(sums.swapaxes(1, 2))
