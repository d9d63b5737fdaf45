"""Running the TreeSHAP kernels on blocks of rows of bounded size, on a CPU or an accelerator.

A kernel call has fixed shapes, so the work is divided four ways: rows into blocks, splits into
chunks, outputs into groups, and quadrature points into parts.
"""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxcart.explain.split_table import Floats, SplitTable, allocate_zeros
from jaxcart.kernels.predict.shapley import Quadrature, ShapSplits
from jaxcart.kernels.predict.shapley_traversal import (
    add_shap_values_parallel,
    add_shap_values_sequential,
)
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.devices import Device, put_on_device
from jaxcart.tree.node_arrays import pad_to_size_class

# One traversal handles one of these numbers of quadrature points, and at most `MAX_OUTPUTS`. More
# take further traversals, which keeps the stacks within a CPU's cache and the compilations few.
POINT_COUNTS = 2, 4, 6, 8, 12, 16
MAX_OUTPUTS = 4

# Rows that a CPU processes together. At 8 points, a split takes 7 ns per row; 13 ns with 32 rows.
TILE_ROWS = 64
MAX_UNTILED_ROWS = 8  # up to this many rows are processed one at a time, at 50 ns per split
CHUNK_SPLITS = 2**13  # per CPU call: 0.4 ms for one row, of which a sixth is the call's overhead
# Work is measured in splits × rows.
BLOCK_WORK = 2**26  # between two progress updates: about half a second
MIN_WORK_PER_THREAD = 2**15  # less takes less time than starting a thread's task

LANE_SPLITS = 2**8  # per lane of an accelerator, which bounds the iterations of a call
MAX_DEVICE_ROWS = 2**12
MAX_DEVICE_ELEMENTS = 2**27  # 1 GiB, for the stacks of all the lanes


class ShapExecutor(ABC):
    """Computes the SHAP values of the splits in `table` on `device`.

    `output_groups` holds slices of equal size that cover the outputs; the last may be padded.
    """

    def __init__(self, table: SplitTable, device: Device) -> None:
        self.features, self._n_splits, self._device = table.features, len(table), device
        n_outputs = len(table.base_value)
        n_groups = -(-n_outputs // MAX_OUTPUTS)
        self._group_size = size = -(-n_outputs // n_groups)
        self.output_groups = [slice(start, start + size) for start in range(0, n_outputs, size)]
        self._quadratures = put_on_device(_create_quadratures(table.max_path_features), device)
        entries = table.entries
        self._entries = put_on_device(
            None if entries is None else pad_to_size_class(entries, len(entries)), device
        )
        self._chunks: list[list[ShapSplits[AnyArray]]] = []  # by output group, then by kernel call

    def _put_chunks_on_device(self, chunks: ShapSplits[NumpyArray]) -> None:
        """Fill `_chunks` from `chunks`, whose first axis is the kernel calls.

        The output groups share every field but the last, `value`.
        """
        shared = put_on_device(list(zip(*chunks[:-1])), self._device)
        for group in self.output_groups:
            group_values = chunks.value[..., group]
            padded_values = allocate_zeros((*chunks.value.shape[:-1], self._group_size))
            padded_values[..., : group_values.shape[-1]] = group_values
            values = put_on_device(list(padded_values), self._device)
            self._chunks.append(
                [ShapSplits._make((*fields, value)) for fields, value in zip(shared, values)]
            )

    @abstractmethod
    def choose_block_size(self, n_rows: int, n_threads: int) -> int:
        """Return the number of rows per block, for `n_rows` rows in all and `n_threads` threads."""

    @abstractmethod
    def explain_block(self, rows: NumpyArray, group_index: int, n_rows: int) -> Floats:
        """Return the (row, feature, output) SHAP values of `output_groups[group_index]`.

        `rows` is one block of the `n_rows` rows, with only the columns in `features`.
        """


class CpuShapExecutor(ShapExecutor):
    """Runs the sequential kernel, once for each chunk of splits."""

    def __init__(self, table: SplitTable, device: Device) -> None:
        super().__init__(table, device)
        # Two slots for each level of nodes, and two for the padding splits to write to.
        self._n_slots = round_up_capacity(2 * table.max_depth + 4, 2**7, 2**9)
        self._block_capacity = round_up_capacity(
            len(self.features), 2**9, 2**13
        )  # tiles × features
        capacity = max(CHUNK_SPLITS, self._n_slots)
        n_chunks = table.count_chunks(capacity)
        self._put_chunks_on_device(table.split_into_chunks(n_chunks, capacity, self._n_slots))

    def choose_block_size(self, n_rows: int, n_threads: int) -> int:
        """Return a whole number of tiles: few enough to use all threads and to report progress."""
        tile_rows, work = _choose_tile_rows(n_rows), n_rows * self._n_splits
        n_blocks = max(-(-work // BLOCK_WORK), min(n_threads, work // MIN_WORK_PER_THREAD), 1)
        max_tiles = self._block_capacity // len(self.features)
        return tile_rows * min(-(-n_rows // (tile_rows * n_blocks)), max_tiles)

    def explain_block(self, rows: NumpyArray, group_index: int, n_rows: int) -> Floats:
        """Transpose `rows` into tiles, and add up the kernel's results over the chunks."""
        tile_rows, n_features = _choose_tile_rows(n_rows), len(self.features)
        n_tiles = -(-len(rows) // tile_rows)
        X, used = allocate_zeros((self._block_capacity, tile_rows)), slice(n_tiles * n_features)
        tiles = np.resize(rows, (n_tiles, tile_rows, n_features))  # pads by repeating rows
        X[used].reshape(n_tiles, n_features, tile_rows)[:] = tiles.transpose(0, 2, 1)
        values = np.zeros((self._block_capacity, self._group_size, tile_rows))
        values, X, sizes = put_on_device((values, X, np.array([n_tiles, n_features])), self._device)
        for chunk in self._chunks[group_index]:
            for quadrature in self._quadratures:
                values = add_shap_values_sequential(
                    self._n_slots, values, chunk, self._entries, quadrature, X, sizes
                )
        tiled = np.asarray(values)[used].reshape(n_tiles, n_features, self._group_size, tile_rows)
        return tiled.transpose(0, 3, 1, 2).reshape(-1, n_features, self._group_size)[: len(rows)]


class DeviceShapExecutor(ShapExecutor):
    """Runs the data-parallel kernel, with one chunk of splits in each lane."""

    def __init__(self, table: SplitTable, device: Device) -> None:
        super().__init__(table, device)
        self._n_slots = round_up_capacity(2 * table.max_depth + 4, 2**5, 0)
        self._feature_capacity = round_up_capacity(len(self.features), 2**4, 2**10)
        capacity, n_points = max(LANE_SPLITS, self._n_slots), len(self._quadratures[0].points)
        # Each (lane, row) pair has its own `ShapStacks`.
        stack_size = self._n_slots * (1 + n_points * (1 + self._group_size))
        pair_size = stack_size + self._feature_capacity * self._group_size
        max_pairs = _round_down_to_power_of_two(MAX_DEVICE_ELEMENTS // pair_size)
        n_chunks = table.count_chunks(capacity)
        n_lanes = min(round_up_capacity(n_chunks, 1, 2**20), max(1, max_pairs // TILE_ROWS))
        self._max_rows = min(MAX_DEVICE_ROWS, max_pairs // n_lanes)
        chunks = table.split_into_chunks(-(-n_chunks // n_lanes) * n_lanes, capacity, self._n_slots)
        self._put_chunks_on_device(
            ShapSplits(*(array.reshape(-1, n_lanes, *array.shape[1:]) for array in chunks))
        )

    def choose_block_size(self, n_rows: int, n_threads: int) -> int:
        """Return the capacity for `n_rows`, limited by the memory of the stacks."""
        return min(self._max_rows, round_up_capacity(n_rows, TILE_ROWS, MAX_DEVICE_ROWS))

    def explain_block(self, rows: NumpyArray, group_index: int, n_rows: int) -> Floats:
        """Pad and transpose `rows`, and add up the kernel's results over the sets of lanes."""
        host_X = np.zeros((self._feature_capacity, self.choose_block_size(n_rows, 1)))
        host_X[: len(self.features), : len(rows)] = rows.T
        X = jax.device_put(host_X, self._device)
        values = jnp.zeros((len(X), self._group_size, X.shape[1]), device=self._device)
        for lanes in self._chunks[group_index]:
            for quadrature in self._quadratures:
                values = add_shap_values_parallel(
                    self._n_slots, values, lanes, self._entries, quadrature, X
                )
        return np.asarray(values)[: len(self.features), :, : len(rows)].transpose(2, 0, 1)


def _choose_tile_rows(n_rows: int) -> int:
    """Return the number of rows in a CPU's tile, for `n_rows` rows in all."""
    return 1 if n_rows <= MAX_UNTILED_ROWS else TILE_ROWS


def _round_down_to_power_of_two(limit: int) -> int:
    """Return the largest power of two that is at most `limit`, or 1 if `limit` is 0."""
    return 1 << max(limit.bit_length() - 1, 0)


def _create_quadratures(n_features: int) -> list[Quadrature]:
    """Return a Gauss-Legendre rule on [0, 1], exact below degree `n_features`, in equal parts.

    Each part takes one traversal.
    """
    n_parts = -(-n_features // (2 * POINT_COUNTS[-1]))
    n_points = next(count for count in POINT_COUNTS if 2 * count * n_parts >= n_features)
    points, weights = scipy.special.roots_legendre(n_parts * n_points)  # on [-1, 1]
    parts = zip(np.split((1 + points) / 2, n_parts), np.split(weights / 2, n_parts))
    return list(map(Quadrature._make, parts))
