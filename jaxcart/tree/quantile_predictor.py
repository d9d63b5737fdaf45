"""Quantiles of the training targets that share a row's leaves, as in a quantile regression forest.

Each tree gives a row the distribution of its leaf, and the forest gives it the mean of those
distributions (Meinshausen, 2006). Weights are fixed-point integers, so the result depends on
neither the order of the trees nor the method that the kernel chooses.
"""

from collections import defaultdict
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.predict.quantiles import LeafTable, Scratch, Windows, find_quantile_ranks
from jaxcart.kernels.primitives.bitmaps import WORD_SHIFT
from jaxcart.runtime.arrays import (
    AnyArray,
    allocate_aligned_empty,
    allocate_aligned_zeros,
    pad_to_capacity,
)
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.devices import Device, resolve_devices
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.matrices import AnyMatrix
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.tree.cpu_traversal import ENSEMBLE_RESULT_BYTES
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.leaf_targets import LeafTargets
from jaxcart.tree.structure import Tree

LEAF_CAPACITY = max(ENSEMBLE_RESULT_BYTES) // 4  # as many as a traversal kernel returns
RANK_CAPACITY = 2**16  # the most (row, quantile) results per kernel call, unless one row has more
BISECTION_STEP_COST = 7  # the time of one bisection step in one leaf, in histogram entries
BYTES_PER_RESULT = 24  # two int32 ranks while chunks are joined, an index and the float64 value
BYTES_PER_ENTRY = 16  # in the table, or in two copies of the targets while it is built


class QuantilePredictor:
    """Predicts quantiles with `trees`. `leaf_targets[i]` has tree i's targets for each output."""

    def __init__(
        self, trees: Sequence[Tree], leaf_targets: Sequence[tuple[LeafTargets, ...]]
    ) -> None:
        self.leaf_targets = tuple(leaf_targets)
        n_entries = sum(len(targets.values) for outputs in leaf_targets for targets in outputs)
        require_memory(BYTES_PER_ENTRY * n_entries, f"ranking {n_entries:,} stored targets")
        self._selectors = [_RankSelector(trees, targets) for targets in zip(*leaf_targets)]

    def predict_quantiles(
        self,
        predictor: EnsemblePredictor,
        X: AnyMatrix,
        quantiles: NDArray[np.float64],
        *,
        device: Device,
        n_threads: int = 1,
    ) -> NDArray[np.float64]:
        """Return the `quantiles` for `X`, of shape (row, output, quantile).

        `predictor` holds the same trees, and traverses them on `device`, with up to `n_threads`
        threads if that is a CPU. The quantiles of each chunk of rows are then selected on a CPU.
        """
        shape = X.shape[0], len(self._selectors), len(quantiles)
        require_memory(BYTES_PER_RESULT * np.prod(shape, dtype=float), f"a result of shape {shape}")
        ascending, columns = np.unique(quantiles, return_inverse=True)
        cpu = device if device.platform == "cpu" else resolve_devices("cpu")[0]

        def select_chunk(leaves: AnyArray) -> AnyArray:
            leaves = np.asarray(leaves)
            return np.stack([s.find_ranks(leaves, ascending, cpu).T for s in self._selectors])

        ranks = np.asarray(
            predictor.map_leaves(X, select_chunk, device=device, n_threads=n_threads)
        )
        result = np.empty(shape)
        for output, selector in enumerate(self._selectors):
            result[:, output] = selector.values[ranks[output, columns]].T
        return result


class _RankSelector:
    """Runs the kernel on the `leaf_targets` of one output, which has one item for each of `trees`.

    `values` holds the distinct targets of all the trees, in ascending order, so that a rank is an
    index into it.
    """

    def __init__(self, trees: Sequence[Tree], leaf_targets: Sequence[LeafTargets]) -> None:
        # Adding 0.0 turns -0.0 into 0.0, so that the order of the trees does not decide the sign.
        self.values = np.unique(np.concatenate([targets.values for targets in leaf_targets])) + 0.0
        self._n_trees = len(trees)
        # A leaf's weight must fit in an int64 beside a rank, and so must its sum over the trees.
        leaf_weight = 2 ** (62 - max(len(self.values), len(trees)).bit_length())
        self._table = _build_table(trees, leaf_targets, self.values, leaf_weight)
        self._total_weight = len(trees) * leaf_weight
        # Reused, since zeroing a histogram can take far longer than a call on a few rows.
        self._idle_scratch: defaultdict[Device, list[Scratch]] = defaultdict(list)

    @use_kernel_settings()
    def find_ranks(
        self, leaves: NDArray[np.integer], quantiles: NDArray[np.float64], device: Device
    ) -> NDArray[np.int32]:
        """Return the (row, quantile) ranks for the (tree, row) `leaves`, found on the CPU `device`.

        `quantiles` must be in ascending order.
        """
        (n_trees, n_rows), n_quantiles = leaves.shape, len(quantiles)
        leaf_capacity = round_up_capacity(n_trees, LEAF_CAPACITY, 0)
        leaf_buffer = allocate_aligned_empty(leaf_capacity, np.int32)
        thresholds = self._compute_thresholds(quantiles)
        capacity = max(RANK_CAPACITY, len(thresholds))
        step = min(leaf_capacity // n_trees, capacity // n_quantiles)
        # Rows that are close in one tree share leaves in the others, which then stay in the CPU
        # cache. This order takes under half the time of a random one.
        row_order = leaves[0].argsort()
        result, scratch = np.empty((n_rows, n_quantiles), np.int32), self._acquire_scratch(device)
        for start in range(0, n_rows, step):
            rows = row_order[start : start + step]
            chunk = leaf_buffer[: n_trees * len(rows)].reshape(n_trees, -1)
            leaves.take(rows, axis=1, out=chunk, mode="clip")
            sizes = np.array([*chunk.shape, n_quantiles, BISECTION_STEP_COST], np.int64)
            arguments = self._table, leaf_buffer, thresholds, sizes, scratch, capacity
            ranks, scratch = find_quantile_ranks(*arguments)
            result[rows] = np.asarray(ranks)[: len(rows) * n_quantiles].reshape(-1, n_quantiles)
        self._idle_scratch[device].append(scratch)
        return result

    def _compute_thresholds(self, quantiles: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return the cumulative weight that each of `quantiles` needs, a sentinel, and padding.

        The tolerance lets 5 of 100 equal weights reach 0.05, whose float64 is just above 1 / 20.
        """
        fractions = np.where(quantiles < 1, quantiles * (1 - TOLERANCE), 1)
        weights = np.ceil(fractions * self._total_weight).astype(np.int64).clip(min=1)
        weights = np.append(weights, np.iinfo(np.int64).max)
        return pad_to_capacity(weights, _get_capacity(len(weights), 2**10), np.int64)

    def _acquire_scratch(self, device: Device) -> Scratch:
        """Return zeroed buffers on `device` that no other thread is using."""

        def allocate_zeros(size: int) -> jax.Array:
            return jax.device_put(np.zeros(size, np.int64), device, may_alias=False)

        try:
            return self._idle_scratch[device].pop()
        except IndexError:
            n_bins = _get_capacity(len(self.values), 2**16)
            n_words = n_bins >> WORD_SHIFT
            histogram_buffers = map(allocate_zeros, (n_bins, n_words, n_words >> WORD_SHIFT))
            windows = map(allocate_zeros, [_get_capacity(self._n_trees, 2**12)] * 4)
            return Scratch._make([*histogram_buffers, Windows._make(windows)])


def _get_capacity(size: int, min_capacity: int) -> int:
    """Return the size class for `size` elements, so that similar forests share a compilation."""
    return round_up_capacity(size, min_capacity, 2**22)


def _build_table(
    trees: Sequence[Tree],
    leaf_targets: Sequence[LeafTargets],
    values: NDArray[np.float64],
    leaf_weight: int,
) -> LeafTable:
    """Return the kernel's table of `leaf_targets`, with ranks that are indices into `values`."""
    n_entries = sum(len(targets.values) for targets in leaf_targets)
    n_nodes = sum(tree.node_count for tree in trees)
    # One capacity for both, to save compilations. Pages that are never written use no memory.
    capacity = _get_capacity(max(n_entries, n_nodes + 1), 2**16)
    offsets = allocate_aligned_zeros(capacity, np.uint32 if n_entries < 2**32 else np.int64)
    entries, rank_shift = allocate_aligned_zeros(capacity, np.int64), leaf_weight.bit_length()
    first_node = first_entry = 0
    for tree, targets in zip(trees, leaf_targets):
        last_node, last_entry = first_node + tree.node_count, first_entry + len(targets.values)
        offsets[first_node + 1 : last_node + 1] = (
            first_entry + targets.offsets[tree.is_leaf.cumsum()]
        )
        order = targets.values.argsort()  # a search in ascending order stays in the CPU cache
        entries[first_entry + order] = values.searchsorted(targets.values[order]) << rank_shift
        # The lowest and the highest target keep a nonzero weight: they are the quantiles 0 and 1.
        cdf = np.ceil(targets.cdf * leaf_weight).astype(np.int64).clip(1, leaf_weight - 1)
        cdf[targets.offsets[1:] - 1] = leaf_weight
        entries[first_entry:last_entry] |= cdf
        first_node, first_entry = last_node, last_entry
    return LeafTable(offsets, entries, np.int64(rank_shift))  # type: ignore[arg-type]
