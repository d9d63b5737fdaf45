"""The data-parallel backend: a node's code runs under `vmap`, with one lane for each position.

An accelerator waits for the host at every loop or branch that depends on the data. So all sizes
here are static, conditions are masks, and nothing loops over rows or nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.interface import Backend, Segment, SegmentList, WeightedSums
from jaxcart.kernels.backends.parallel.lanes import compute_running_sum, map_lanes, scatter_entries
from jaxcart.kernels.backends.parallel.partition import partition_in_batches
from jaxcart.kernels.backends.parallel.segment import ParallelSegment
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import RowPermutation, SortedColumns
from jaxcart.runtime.capacities import get_row_capacity

# A column that the search itself sorts, or orders by category, takes this many times the memory.
SORT_MEMORY_FACTOR = 4
MIN_LANES = 2**14  # a level with fewer lanes takes no less time
SHRINK_FACTOR = 4  # each smaller size has this many times fewer lanes, and costs a compilation
MAX_ROOT_LANE_FRACTION = 0.8  # to save fewer lanes is not worth a pass over the columns


@dataclass(frozen=True)
class ParallelBackend(Backend):
    """The backend for accelerators. `Backend` documents each method."""

    n_lanes: int  # more than the number of active rows
    n_columns: int  # at least the number of columns in a feature block
    n_candidates: int  # at least the number of columns that a node searches
    max_elements: int  # how many (column, lane) pairs fit in memory at once
    can_shrink: bool = True

    shares_scratch: ClassVar[bool] = False

    @property
    def shrink_threshold(self) -> int:
        """The most rows that fit the next smaller size, or 0 if there is no such size."""
        has_smaller_size = self.can_shrink and self.n_lanes >= SHRINK_FACTOR * MIN_LANES
        return self.n_lanes // SHRINK_FACTOR - 1 if has_smaller_size else 0

    def shrink_to_fit(self, n_rows: int) -> Self:
        """Divide the lanes by `SHRINK_FACTOR` for as long as they outnumber `n_rows`."""
        if not 0 < n_rows <= self.shrink_threshold:
            return self
        return replace(self, n_lanes=self.n_lanes // SHRINK_FACTOR).shrink_to_fit(n_rows)

    def fit_to_roots(self, n_rows: int) -> Self:
        """Take the row capacity of `n_rows` as the lanes, if that saves enough of them."""
        n_lanes = max(MIN_LANES, get_row_capacity(n_rows))
        is_cheaper = self.shrink_threshold and n_lanes <= MAX_ROOT_LANE_FRACTION * self.n_lanes
        return replace(self, n_lanes=n_lanes) if is_cheaper else self

    def choose_batches(self, n_columns: int, needs_sorting: bool = False) -> tuple[int, int]:
        """Return the count and the size of equal batches that cover `n_columns` and fit in memory.

        `needs_sorting` says that each column takes `SORT_MEMORY_FACTOR` times the memory.
        """
        memory_factor = SORT_MEMORY_FACTOR if needs_sorting else 1
        max_batch_size = max(1, self.max_elements // self.n_lanes // memory_factor)
        n_batches = -(-n_columns // max_batch_size)
        return n_batches, -(-n_columns // n_batches)

    def allocate_segment_ids(self, capacity: int) -> Array:
        """Return a buffer for the segment index of each of `capacity` lanes."""
        return jnp.zeros(capacity, np.int64)

    def run_step_if[Buffers](
        self, is_needed: Array, run_step: Callable[[Buffers], Buffers], buffers: Buffers
    ) -> Buffers:
        """Branch on `is_needed`, since `run_step` costs as much with no nodes as with many."""
        return lax.cond(is_needed, run_step, lambda buffers: buffers, buffers)

    def get_pass_size(self, is_needed: Array, size: Array) -> Array:
        """Return `size`, since every pass runs on all lanes anyway."""
        return size

    def wrap_kernel[**Parameters, Result](
        self, function: Callable[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        """Return `function` unchanged."""
        return function

    def for_each_segment[Buffers](
        self,
        segments: SegmentList,
        body_fun: Callable[[Segment, Buffers], Buffers],
        buffers: Buffers,
    ) -> Buffers:
        """Run `body_fun` once in every lane, for the segment that the lane belongs to."""
        n_lanes, segment_ids = segments.capacity, segments.segment_ids
        if segment_ids is None:
            # Put a 1 at the start of every segment but the first, and count the 1s up to each lane.
            indices = jnp.arange(1, n_lanes)
            starts = jnp.where(
                indices < segments.n_segments, jax.vmap(segments.get_bounds)(indices)[0], -1
            )
            is_start = scatter_entries(starts, jnp.zeros(n_lanes, np.int32), jnp.int32(1))
            segment_ids = compute_running_sum(is_start)

        def run_lane(lane: Array, index: Array) -> Buffers:
            index = index.astype(np.int64)
            bounds, is_active = segments.get_bounds(index), index < segments.n_segments
            return body_fun(ParallelSegment(index, *bounds, lane, is_active, self), buffers)

        return map_lanes(run_lane, n_lanes, segment_ids)

    def run_on_range[Result](
        self, size: Array, capacity: int, body_fun: Callable[[Segment], Result]
    ) -> Result:
        """Run `body_fun` in `capacity` lanes, of which the first `size` are in the segment."""
        zero, is_active = jnp.int64(0), jnp.bool_(True)

        def run_lane(lane: Array) -> Result:
            return body_fun(ParallelSegment(zero, zero, size, lane, is_active, self))

        return map_lanes(run_lane, capacity)

    def assign_rows[Buffers](self, buffers: Buffers, values: PyTree, size: Array) -> Buffers:
        """Replace all elements of `buffers` by `values`, whatever `size` is."""
        return jax.tree.map(jnp.full_like, buffers, values)

    def partition_columns(
        self,
        columns: SortedColumns,
        permutation: RowPermutation,
        is_needed: Array,
        max_columns: int = 0,
    ) -> SortedColumns:
        """Partition `columns` even if not `is_needed`: a branch costs more than it rarely saves."""
        n_batches, batch_size = self.choose_batches(max_columns or self.n_columns)
        return partition_in_batches(columns, permutation, self.n_lanes, n_batches, batch_size)

    def allocate_median_scratch(self, capacity: int, sums: WeightedSums, result: PyTree) -> PyTree:
        """Return an empty pytree, since the wavelet matrix keeps nothing between calls."""
        return ()
