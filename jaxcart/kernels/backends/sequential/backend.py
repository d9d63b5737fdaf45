"""The sequential backend: nested native loops, whose lengths depend on the data.

A kernel visits the nodes one after another, and each segment operation is a scalar loop over the
node's positions. Rows that have reached a leaf, and unused capacity, cost nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.kernels.backends.interface import (
    Backend,
    GroupedSum,
    MedianQuery,
    ScanResult,
    Segment,
    SegmentList,
    Sums,
    WeightedSums,
    Write,
)
from jaxcart.kernels.backends.sequential.grouped_sums import (
    MAX_ONE_HOT_GROUPS,
    add_to_counters,
    allocate_counters,
    sum_with_counters,
)
from jaxcart.kernels.backends.sequential.medians import compute_running_medians
from jaxcart.kernels.backends.sequential.partition import partition_column
from jaxcart.kernels.backends.sequential.radix_sort import sort_range
from jaxcart.kernels.primitives.loops import (
    compile_native,
    fori_loop,
    prevent_fusion,
    read_element,
    run_if,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import (
    PyTree,
    allocate_buffers,
    fill_min_like,
    tree_add,
    tree_zeros_like,
)
from jaxcart.kernels.primitives.sort_keys import RowPermutation, SortedColumns

# The elements that `assign_rows` copies per iteration, as vectors. It divides every row capacity.
COPY_CHUNK_SIZE = 2**8


@prevent_fusion
def _assign_chunk(start: Array, buffer: Array, source: Array) -> Array:
    """Return `buffer` with the chunk at `start` set from `source`, an array or a scalar."""
    if source.ndim:
        chunk = lax.dynamic_slice_in_dim(source, start, COPY_CHUNK_SIZE)
    else:
        chunk = lax.broadcast(source, [COPY_CHUNK_SIZE])
    return lax.dynamic_update_slice_in_dim(buffer, chunk, start, 0)


def update_maximum(value: Array, maximum: Array) -> Array:
    """Return the larger of `value` and the running `maximum`, ignoring a `value` of NaN.

    This takes one instruction. `lax.max` takes more, since it propagates NaN.
    """
    return lax.select(lax.gt(value, maximum), value, maximum)


@dataclass(frozen=True)
class SequentialSegment(Segment):
    """A segment whose operations are scalar loops. `Segment` documents each method."""

    def _run_scan[Total, Maximum](
        self,
        get_term: Callable[..., Total],
        grouped_sums: Sequence[GroupedSum[Sums]],
        maximize: Callable[[Array, Total], Maximum],
        write: Callable[[Array, Total], Sequence[Write]],
        buffers: Sequence[PyTree],
        should_stop: Callable[[Maximum], Array] | None,
    ) -> ScanResult[Total, Maximum]:
        """Scan in one loop, which carries the result so far and each grouped sum's counters."""
        # `jit` caches the traces, which are needed twice: for their shapes, and in the loop.
        jitted_term = jax.jit(get_term, inline=True)
        jitted_maximize = jax.jit(maximize, inline=True)
        allocated = [allocate_counters(grouped_sum, self.start) for grouped_sum in grouped_sums]
        zero_sums = tree_zeros_like(
            jitted_term.eval_shape(self.start, *(zero_total for _, zero_total in allocated))
        )
        min_values = fill_min_like(jitted_maximize.eval_shape(self.start, zero_sums))

        def visit_position(
            position: Array, carry: tuple[ScanResult[Total, Maximum], list[Sums]]
        ) -> tuple[ScanResult[Total, Maximum], list[Sums]]:
            result, all_counters = carry
            updates = [
                add_to_counters(grouped_sum, counters, position)
                for grouped_sum, counters in zip(grouped_sums, all_counters)
            ]
            term = jitted_term(position, *(earlier_total for _, earlier_total in updates))
            sums = tree_add(result.total, term)
            maximum = jax.tree.map(update_maximum, jitted_maximize(position, sums), result.maximum)
            written = tuple(
                write_element(target, index, values)
                for target, (index, values) in zip(result.buffers, write(position, sums))
            )
            return ScanResult(sums, maximum, written), [counters for counters, _ in updates]

        carry = (
            ScanResult(zero_sums, min_values, tuple(buffers)),
            [counters for counters, _ in allocated],
        )
        is_done = None if should_stop is None else lambda carry: should_stop(carry[0].maximum)
        return fori_loop(self.start, self.stop, visit_position, carry, is_done)[0]

    def sum_by_group[Amount](self, grouped_sum: GroupedSum[Amount]) -> Amount:
        """Sum one-hot vectors if `grouped_sum` has few groups, and else update counters."""
        if grouped_sum.n_groups <= MAX_ONE_HOT_GROUPS:
            return super().sum_by_group(grouped_sum)
        return sum_with_counters(grouped_sum, self.start, self.stop)

    def copy_entries(
        self, buffer: Array, offset: Array, get_entry: Callable[[Array, Array], Write]
    ) -> Array:
        """Read and write one element of `buffer` per iteration, in place."""

        def copy_entry(position: Array, buffer: Array) -> Array:
            index, value = get_entry(read_element(buffer, offset + position), position)
            return write_element(buffer, index, value)

        return fori_loop(self.start, self.stop, copy_entry, buffer)

    def sort_by_rank(self, buffer: Array, get_key: Callable[[Array, Array], Array]) -> Array:
        """Sort the segment's range of `buffer` by insertion or by radix."""
        return sort_range(buffer, self.start, self.stop, get_key)

    def compute_medians[Result](
        self, query: MedianQuery[Result], scratch: PyTree
    ) -> tuple[Callable[[Array], Result], PyTree]:
        """Answer `query` with a Fenwick tree. `scratch` holds that tree and the results."""
        tree, results = compute_running_medians(query, self.start, self.size, *scratch)
        return lambda position: read_element(results, position), (tree, results)

    def write_record[Buffers](self, buffers: Buffers, index: ArrayLike, values: PyTree) -> Buffers:
        """Write `values` to `buffers` at `index`, in place."""
        return write_element(buffers, index, values)

    def reserve_indices(self, counter: Array, count: Array) -> tuple[Array, Array]:
        """Advance `counter` by `count`. Earlier segments have already advanced it."""
        return counter, counter + count

    def run_if[Buffers, Result](
        self,
        condition: Array,
        body_fun: Callable[[Self, Buffers], tuple[Buffers, Result]],
        buffers: Buffers,
        default: Result,
    ) -> tuple[Buffers, Result]:
        """Branch on `condition`, so that `body_fun` costs nothing if it is false."""
        if not jax.tree.leaves(buffers):
            return lax.cond(condition, lambda: body_fun(self, buffers), lambda: (buffers, default))
        return run_if(condition, lambda carry: body_fun(self, carry[0]), (buffers, default))

    def fill_gain_table[Scratch, Table: (Array, None)](
        self,
        count: Array,
        compute_entry: Callable[[Array, Scratch], tuple[Scratch, Array]],
        scratch: Scratch,
        table: Table,
        indices: Array | None = None,
    ) -> tuple[Scratch, Table, Array]:
        """Compute the entries one by one. `table` is laid out as (segment, entry)."""

        def fill_entry(
            iteration: Array, carry: tuple[Scratch, Table, Array]
        ) -> tuple[Scratch, Table, Array]:
            scratch, table, maximum = carry
            index = iteration if indices is None else read_element(indices, iteration)
            scratch, gain = compute_entry(index, scratch)
            if table is not None:
                table = write_element(table, self.index * count + index, gain)
            return scratch, table, update_maximum(gain, maximum)

        carry = scratch, table, lax.full((), -np.inf, np.float64)
        return fori_loop(0, count if indices is None else len(indices), fill_entry, carry)


@dataclass(frozen=True)
class PartlyScannedSegment(SequentialSegment):
    """A node for `SplitEvaluator.create_scan_spec`, whose scan ends after `n_scanned` positions.

    The other rows count as the right side of every split, and take no time.
    """

    n_scanned: Array

    def copy_entries(
        self, buffer: Array, offset: Array, get_entry: Callable[[Array, Array], Write]
    ) -> Array:
        """Copy the entries of only the scanned positions."""
        scanned = SequentialSegment(self.index, self.start, self.n_scanned)
        return scanned.copy_entries(buffer, offset, get_entry)

    def compute_medians[Result](
        self, query: MedianQuery[Result], scratch: PyTree
    ) -> tuple[Callable[[Array], Result], PyTree]:
        """Answer `query` for only the scanned positions."""
        tree, results = scratch
        tree, results = compute_running_medians(
            query, self.start, self.size, tree, results, self.n_scanned
        )
        return lambda position: read_element(results, position), (tree, results)


@dataclass(frozen=True)
class SequentialBackend(Backend):
    """The backend for CPUs. `Backend` documents each method."""

    def wrap_kernel[**Parameters, Result](
        self, function: Callable[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        """Compile `function` to a single native function."""
        return compile_native(function)

    def for_each_segment[Buffers](
        self,
        segments: SegmentList,
        body_fun: Callable[[Segment, Buffers], Buffers],
        buffers: Buffers,
    ) -> Buffers:
        """Loop over `segments`, in order."""

        def visit_segment(index: Array, buffers: Buffers) -> Buffers:
            return body_fun(SequentialSegment(index, *segments.get_bounds(index)), buffers)

        return fori_loop(0, segments.n_segments, visit_segment, buffers)

    def run_on_range[Result](
        self, size: Array, capacity: int, body_fun: Callable[[Segment], Result]
    ) -> Result:
        """Call `body_fun` directly. The cost depends on `size`, and not on `capacity`."""
        zero = lax.full((), 0, np.int64)
        return body_fun(SequentialSegment(zero, zero, size))

    def assign_rows[Buffers](self, buffers: Buffers, values: PyTree, size: Array) -> Buffers:
        """Copy `values` in as many whole chunks as cover `size` elements."""

        def assign_chunks(chunk_index: Array, buffers: Buffers) -> Buffers:
            start = chunk_index * COPY_CHUNK_SIZE
            return jax.tree.map(partial(_assign_chunk, start), buffers, values)

        n_chunks = lax.div(size + COPY_CHUNK_SIZE - 1, np.int64(COPY_CHUNK_SIZE))
        return fori_loop(0, n_chunks, assign_chunks, buffers)

    def partition_columns(
        self,
        columns: SortedColumns,
        permutation: RowPermutation,
        is_needed: Array,
        max_columns: int = 0,
    ) -> SortedColumns:
        """Partition the `columns` one by one, or leave them as they are unless `is_needed`."""
        rotated = columns.rotate_slots()

        def move_column(column: Array, keys: Array) -> Array:
            source, target = columns.get_offset(column), rotated.get_offset(column)
            return partition_column(keys, source, target, permutation)

        keys = fori_loop(0, columns.n_columns * is_needed, move_column, columns.keys)
        first_slot = lax.select(is_needed, rotated.first_slot, columns.first_slot)
        return columns._replace(keys=keys, first_slot=first_slot)

    def allocate_median_scratch(self, capacity: int, sums: WeightedSums, result: PyTree) -> PyTree:
        """Return a Fenwick tree of `sums` and a buffer of `result`, for `capacity` positions."""
        return allocate_buffers(capacity, (sums, result))
