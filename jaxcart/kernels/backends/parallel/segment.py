"""A node's rows in the data-parallel backend, where each operation covers all nodes at once.

The code here runs inside `map_lanes`, and sees a single lane: `self.lane` is its position, and
`self.start` and `self.size` are those of its segment. A callback is called once, for `self.lane`.
Lanes that lie outside their segment, or in an inactive one, compute too, but are masked out of
every sum, maximum and write.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.kernels.backends.interface import (
    GroupedSum,
    MedianQuery,
    ScanResult,
    Segment,
    Sums,
    Write,
)
from jaxcart.kernels.backends.parallel.grouped_sums import (
    MAX_TILED_GROUPS,
    sum_earlier_by_sorting,
    sum_earlier_by_tiles,
)
from jaxcart.kernels.backends.parallel.lanes import (
    argsort_segments,
    compute_prefix_sums,
    gather_lanes,
    map_with_lanes_innermost,
    run_static_loop,
    scatter_entries,
    sum_range,
)
from jaxcart.kernels.backends.parallel.medians import compute_range_medians
from jaxcart.kernels.backends.parallel.segment_max import compute_segment_max, mask_for_max
from jaxcart.kernels.primitives.loops import DISCARD_INDEX, read_element
from jaxcart.kernels.primitives.pytrees import PyTree, tree_where, zero_unless
from jaxcart.kernels.primitives.sort_keys import get_key_rank, pack_key

# From this many buffers on, one scatter of indices and a fused gather take fewer launches than a
# scatter for each buffer.
MIN_BUFFERS_FOR_SHARED_SCATTER = 4
SHORT_BUFFER_SIZE = 2**16  # rewriting a whole buffer of this size takes about as long as a launch


class LaneLayout(Protocol):
    """The static sizes that a segment needs from its `ParallelBackend`."""

    @property
    def n_lanes(self) -> int:
        """The number of lanes."""

    @property
    def n_candidates(self) -> int:
        """An upper bound on the number of columns that a node searches."""

    def choose_batches(self, n_columns: int, needs_sorting: bool = False) -> tuple[int, int]:
        """Return the count and the size of batches that cover `n_columns` and fit in memory."""


@dataclass(frozen=True)
class ParallelSegment(Segment):
    """One lane's view of its segment. `Segment` documents each method."""

    lane: Array
    is_active: Array  # false past the last segment, and under a false `run_if` condition
    layout: LaneLayout

    @property
    def _is_lane_inside(self) -> Array:
        """Whether this lane is one of the positions of an active segment."""
        return self.is_active & (self.start <= self.lane) & (self.lane < self.stop)

    @property
    def _is_first_lane(self) -> Array:
        """Whether this is the first lane of an active segment, which acts for the whole segment."""
        return self.is_active & (self.lane == self.start)

    def _run_scan[Total, Maximum](
        self,
        get_term: Callable[..., Total],
        grouped_sums: Sequence[GroupedSum[Sums]],
        maximize: Callable[[Array, Total], Maximum],
        write: Callable[[Array, Total], Sequence[Write]],
        buffers: Sequence[PyTree],
        should_stop: Callable[[Maximum], Array] | None,
    ) -> ScanResult[Total, Maximum]:
        """Scan all lanes at once, and subtract the prefix sum at each segment's start."""
        earlier_totals = [self._sum_earlier_in_group(grouped_sum) for grouped_sum in grouped_sums]
        term = zero_unless(self._is_lane_inside, get_term(self.lane, *earlier_totals))
        prefix_sums = compute_prefix_sums(term, concatenate_leaves=bool(buffers))
        sums = sum_range(prefix_sums, self.start, self.lane + 1)
        entries = write(self.lane, sums)
        lane_values = mask_for_max(maximize(self.lane, sums), self._is_lane_inside)
        return ScanResult(
            total=self._get_total(prefix_sums),
            maximum=compute_segment_max(lane_values, self.index),
            buffers=tuple(
                self._write_masked(target, self._is_lane_inside, index, values)
                for target, (index, values) in zip(buffers, entries)
            ),
            lane_values=lane_values,
        )

    def compute_sum[Total](self, get_term: Callable[[Array], Total]) -> Total:
        """Sum `get_term(position)` by one scan that all leaves share."""
        term = zero_unless(self._is_lane_inside, get_term(self.lane))
        return self._get_total(compute_prefix_sums(term, concatenate_leaves=True))

    def _get_total[Total](self, prefix_sums: Total) -> Total:
        """Return the segment's total from `prefix_sums`. A negative size counts as empty."""
        return sum_range(prefix_sums, self.start, jnp.maximum(self.start, self.stop))

    def _argsort_lanes(self, rank: Array) -> Array:
        """Return the lanes, of shape (n_lanes,), with each segment's stably sorted by `rank`."""
        key = jnp.where(self._is_lane_inside, pack_key(self.start, rank), pack_key(self.lane, 0))
        return argsort_segments(gather_lanes(key))

    def _sum_earlier_in_group[Amount](self, grouped_sum: GroupedSum[Amount]) -> Amount:
        """Return the total of `grouped_sum` over the earlier lanes of this segment and group."""
        n_groups, (group, amount) = grouped_sum.n_groups, grouped_sum.get_item(self.lane)

        def sum_for_output(group: Array) -> Amount:
            return self._sum_earlier_in_group(GroupedSum(n_groups, lambda _: (group, amount)))

        if group.ndim:
            return jax.vmap(sum_for_output)(group)
        if n_groups <= MAX_TILED_GROUPS:
            masked_amount = zero_unless(self._is_lane_inside, amount)
            return sum_earlier_by_tiles(self.lane, self.start, n_groups, group, masked_amount)
        order = self._argsort_lanes(group)
        return sum_earlier_by_sorting(self.lane, self.start, order, group, amount)

    def _write_masked[Buffers](
        self, buffers: Buffers, is_enabled: Array, index: ArrayLike, values: PyTree
    ) -> Buffers:
        """Return `buffers` with `values` at `index`, from every lane where `is_enabled` is true."""
        values = jax.tree.map(lambda buffer, x: jnp.asarray(x, buffer.dtype), buffers, values)
        indices, entries = gather_lanes((jnp.where(is_enabled, index, DISCARD_INDEX), values))
        n_lanes, sizes = len(indices), [len(buffer) for buffer in jax.tree.leaves(buffers)]
        if index is self.lane and min(sizes, default=0) >= n_lanes:
            # Every lane writes its own element, which needs no scatter.
            return jax.tree.map(partial(_update_prefix, indices != DISCARD_INDEX), entries, buffers)
        if (
            len(sizes) >= MIN_BUFFERS_FOR_SHARED_SCATTER
            and len(set(sizes)) == 1
            and sizes[0] <= max(4 * n_lanes, SHORT_BUFFER_SIZE)
        ):
            # Find which lane writes each element, and let every buffer gather from that lane.
            source_lanes = scatter_entries(
                indices, jnp.full(sizes[0], -1, np.int32), jnp.arange(n_lanes, dtype=np.int32)
            )
            entries = jax.tree.map(lambda field: field[source_lanes], entries)
            return jax.tree.map(partial(_update_prefix, source_lanes >= 0), entries, buffers)
        return jax.tree.map(partial(scatter_entries, indices), buffers, entries)

    def copy_entries(
        self, buffer: Array, offset: Array, get_entry: Callable[[Array, Array], Write]
    ) -> Array:
        """Read `buffer` in all lanes, and then write to it in all lanes."""
        is_inside = self._is_lane_inside
        index, value = get_entry(read_element(buffer, offset + self.lane), self.lane)
        return self._write_masked(buffer, is_inside, index, value)

    def sort_by_rank(self, buffer: Array, get_key: Callable[[Array, Array], Array]) -> Array:
        """Sort all segments by a single `lax.sort`, whose first key is the segment's start."""
        key = get_key(self.lane, read_element(buffer, self.lane))
        source_lane = read_element(self._argsort_lanes(get_key_rank(key)), self.lane)
        return self._write_masked(
            buffer, self._is_lane_inside, self.lane, read_element(gather_lanes(key), source_lane)
        )

    def compute_medians[Result](
        self, query: MedianQuery[Result], scratch: PyTree
    ) -> tuple[Callable[[Array], Result], PyTree]:
        """Answer `query` for every position, with a wavelet matrix. `scratch` is not used."""
        sides = [(self.start, self.lane + 1), (self.lane + 1, self.stop)]
        rank, sums = query.get_item(self.lane)
        left, right = compute_range_medians(self.lane, rank, sums, sides, query.use_upper)
        results = gather_lanes(query.compute_result(left, right))
        return lambda position: read_element(results, position), scratch

    def write_record[Buffers](self, buffers: Buffers, index: ArrayLike, values: PyTree) -> Buffers:
        """Write `values` from the segment's first lane."""
        return self._write_masked(buffers, self._is_first_lane, index, values)

    def reserve_indices(self, counter: Array, count: Array) -> tuple[Array, Array]:
        """Take a prefix sum of every segment's `count`, and advance `counter` by their total."""
        prefix_sums = compute_prefix_sums(jnp.where(self._is_first_lane, count, 0))
        return counter + read_element(prefix_sums, self.start), counter + prefix_sums[-1]

    def run_if[Buffers, Result](
        self,
        condition: Array,
        body_fun: Callable[[Self, Buffers], tuple[Buffers, Result]],
        buffers: Buffers,
        default: Result,
    ) -> tuple[Buffers, Result]:
        """Always run `body_fun`, masked by `condition`: a branch would wait for the host."""
        can_write = bool(jax.tree.leaves(buffers))
        segment = replace(self, is_active=self.is_active & condition) if can_write else self
        buffers, result = body_fun(segment, buffers)
        return buffers, tree_where(condition, result, default)

    def fill_gain_table[Scratch, Table: (Array, None)](
        self,
        count: Array,
        compute_entry: Callable[[Array, Scratch], tuple[Scratch, Array]],
        scratch: Scratch,
        table: Table,
        indices: Array | None = None,
    ) -> tuple[Scratch, Table, Array]:
        """Compute the entries in batches, each entry with its own copy of `scratch`.

        `table` is laid out as (entry, lane), so it holds the gain at every position.
        """
        n_entries = self.layout.n_candidates if indices is None else len(indices)
        n_batches, batch_size = self.layout.choose_batches(
            n_entries, needs_sorting=bool(jax.tree.leaves(scratch))
        )

        def fill_batch(batch_index: Array, carry: tuple[Table, Array]) -> tuple[Table, Array]:
            table, maximum = carry
            # The last batch may overlap the previous one, and entries past `count` repeat the last.
            start = jnp.minimum(batch_index * batch_size, n_entries - batch_size)
            batch = start + jnp.arange(batch_size)
            batch = jnp.minimum(batch, count - 1) if indices is None else indices[batch]
            gains = map_with_lanes_innermost(lambda index: compute_entry(index, scratch)[1], batch)
            if table is not None:
                matrix, new_rows = table.reshape(-1, self.layout.n_lanes), gather_lanes(gains).T
                if indices is None:
                    table = lax.dynamic_update_slice_in_dim(matrix, new_rows, start, 0).ravel()
                else:
                    table = matrix.at[batch].set(new_rows).ravel()
            return table, jnp.maximum(maximum, gains.max())

        table, maximum = run_static_loop(n_batches, fill_batch, (table, jnp.float64(-np.inf)))
        return scratch, table, self.reduce_max(maximum)

    def read_gain_table(self, table: Array, count: Array, index: Array) -> Array:
        """Return this lane's gain in entry `index` of `table`, which is a partial maximum."""
        return read_element(table, index * self.layout.n_lanes + self.lane)

    def get_cached_gain(self, table: Array, count: Array, index: Array, gain: Array) -> Array:
        """Return this lane's gain from `table`. XLA then removes the computation of `gain`."""
        return self.read_gain_table(table, count, index)

    def record_segment_ids(self, segment_ids: Array | None, next_index: Array) -> Array:
        """Return the `next_index` of every lane, which replaces all of `segment_ids`."""
        return gather_lanes(next_index)

    def reduce_max(self, partial_maximum: Array) -> Array:
        """Return the maximum of `partial_maximum` over the segment's lanes."""
        return self.compute_max(lambda _: partial_maximum)


def _update_prefix(mask: Array, entries: Array, buffer: Array) -> Array:
    """Return `buffer` with `entries[i]` at each index `i < len(mask)` where `mask[i]` is true."""
    prefix = jax.vmap(jnp.where)(mask, entries, buffer[: len(mask)])
    return lax.dynamic_update_slice_in_dim(buffer, prefix, 0, 0)
