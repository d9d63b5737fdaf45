"""The interface that lets each kernel be written once, and run on CPUs and on accelerators.

The rows of a node are a range of *positions*, the same range in every sorted column. That range is
a `Segment`. A kernel is written for a single node, as scalar code that calls the segment's methods
for anything that involves all its rows. The methods take callbacks from a position to a value:

    def write_node_weight(segment, node_weights):
        weight = segment.compute_sum(lambda position: read_element(row_weights, position))
        return segment.write_record(node_weights, segment.index, weight)

    node_weights = backend.for_each_segment(nodes, write_node_weight, node_weights)

A `Backend` decides how that code runs:

- `SequentialBackend`, for CPUs, loops over the nodes, and each method loops over the positions.
- `ParallelBackend`, for accelerators, runs the code once under `vmap`, with one *lane* for each
  position. All lanes of a node repeat its scalar code, and each method is a segmented operation
  across the lanes, such as one `cumsum` for all nodes.

All sums are of integers (see `primitives/fixed_point.py`), so both give the same results. For code
to run in both, it must follow three rules:

1. It writes to buffers only through the segment's methods.
2. The last element of each buffer is spare, for writes to `DISCARD_INDEX`.
3. A loop that carries buffers has the same bounds in all segments.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcart.kernels.primitives.fixed_point import Limbs, decode_limbs
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import PyTree, tree_subtract
from jaxcart.kernels.primitives.sort_keys import RowPermutation, SortedColumns
from jaxcart.runtime.floats import TOLERANCE

type Sums = PyTree  # nested tuples of int64 arrays, whose structure the criterion chooses
type WeightedSums = tuple[Limbs, Sums]  # a weight, and any other sums over the same rows
type Write = tuple[ArrayLike, PyTree]  # an index into some buffers, and the values to write there

RADIX_BUCKET_COUNT = 2**11


class SegmentList(NamedTuple):
    """Disjoint ranges of positions, in ascending order, within `[0, capacity)`."""

    n_segments: Array
    get_bounds: Callable[[Array], tuple[Array, Array]]  # segment index -> start, size
    capacity: int
    segment_ids: Array | None = None  # shape (capacity,), from `Segment.record_segment_ids`


class ScanResult[Total, Maximum](NamedTuple):
    """The result of `Segment.scan_prefix_sums`."""

    total: Total  # the sum of the terms
    maximum: Maximum  # of the `maximize` callback, over the positions
    buffers: tuple[PyTree, ...]  # after the writes
    lane_values: Maximum | None = None  # parallel backend: the values that `maximum` reduces

    @property
    def partial_maximum(self) -> Maximum:
        """`maximum` before the reduction across lanes, which `Segment.reduce_max` then performs.

        That reduction is expensive. To maximize over several scans, take the maximum of their
        partial maxima and reduce it once. In the sequential backend this is `maximum` itself.
        """
        return self.maximum if self.lane_values is None else self.lane_values


class GroupedSum[Amount](NamedTuple):
    """A request for a separate running sum for each group, such as the weight of each class.

    `get_item(position)` returns the position's group, in `[0, n_groups)`, and the amount to add to
    it. A vector of groups, one for each output, stands for that many independent grouped sums of
    the same amount.
    """

    n_groups: int
    get_item: Callable[[Array], tuple[Array, Amount]]


class WeightedMedian(NamedTuple):
    """The weighted median of the items on one side of a split candidate."""

    rank: Array  # of the median item
    below: WeightedSums  # over the side's items of lower rank
    total: WeightedSums  # over all the side's items


class MedianQuery[Result](NamedTuple):
    """A request for the weighted medians on both sides of each split candidate of a segment.

    Each position holds an item. The items have distinct *ranks* in `[0, size)`, which give their
    order by target value. The candidate at a position puts it and all earlier positions left.
    """

    get_item: Callable[[Array], tuple[Array, WeightedSums]]  # position -> rank, the item's sums
    get_cumulative_sums: Callable[[Array], WeightedSums]  # rank -> sums over all ranks up to it
    is_candidate: Callable[[Array], Array]  # position -> whether its result will be read
    compute_result: Callable[[WeightedMedian, WeightedMedian], Result]  # from left and right
    use_upper: bool  # which median to take if exactly half the weight lies below an item


@dataclass(frozen=True)
class Segment(ABC):
    """The positions `[start, start + size)`, which hold the rows of one node.

    `index` is the segment's index in its `SegmentList`. All three fields are int64 scalars.
    Positions are absolute: the first is `start`, not 0.
    """

    index: Array
    start: Array
    size: Array

    @property
    def stop(self) -> Array:
        """The position after the last one."""
        return self.start + self.size

    def take_prefix(self, size: Array) -> Self:
        """Return the segment of the first `size` positions."""
        return replace(self, size=size)

    def compute_sum_and_max[Total, Maximum](
        self, get_term: Callable[[Array], Total], get_value: Callable[[Array], Maximum]
    ) -> tuple[Total, Maximum]:
        """Return `compute_sum(get_term)` and `compute_max(get_value)`, from one pass."""
        scan = self.scan_prefix_sums(get_term, maximize=lambda position, _: get_value(position))
        return scan.total, scan.maximum

    def compute_sum[Total](self, get_term: Callable[[Array], Total]) -> Total:
        """Return the sum of `get_term(position)`, a pytree of int64 arrays, over the positions."""
        return self.compute_sum_and_max(get_term, lambda position: ())[0]

    def compute_max[Maximum](self, get_value: Callable[[Array], Maximum]) -> Maximum:
        """Return the maximum of each leaf of `get_value(position)`, ignoring NaN."""
        return self.compute_sum_and_max(lambda position: (), get_value)[1]

    def sum_by_group[Amount](self, grouped_sum: GroupedSum[Amount]) -> Amount:
        """Return the total of each group of `grouped_sum`, with the groups along a last axis."""

        def encode_one_hot(position: Array) -> Amount:
            group, amount = grouped_sum.get_item(position)
            is_member = group[..., None] == jnp.arange(grouped_sum.n_groups)
            return jax.tree.map(lambda limb: jnp.where(is_member, limb, 0), amount)

        return self.compute_sum(encode_one_hot)

    def write_entries[Buffers](
        self, buffers: Buffers, get_entry: Callable[[Array], Write]
    ) -> Buffers:
        """Return `buffers` after writing `get_entry(position)` to them, for every position."""
        return self.scan_prefix_sums(
            lambda position: (), write=lambda position, _: [get_entry(position)], buffers=[buffers]
        ).buffers[0]

    @overload
    def scan_prefix_sums[Total](
        self,
        get_term: Callable[..., Total],
        *,
        grouped_sums: Sequence[GroupedSum[Sums]] = ...,
        write: Callable[[Array, Total], Sequence[Write]] = ...,
        buffers: Sequence[PyTree] = ...,
    ) -> ScanResult[Total, tuple[()]]: ...

    @overload
    def scan_prefix_sums[Total, Maximum](
        self,
        get_term: Callable[..., Total],
        *,
        grouped_sums: Sequence[GroupedSum[Sums]] = ...,
        maximize: Callable[[Array, Total], Maximum],
        write: Callable[[Array, Total], Sequence[Write]] = ...,
        buffers: Sequence[PyTree] = ...,
        should_stop: Callable[[Maximum], Array] | None = ...,
    ) -> ScanResult[Total, Maximum]: ...

    def scan_prefix_sums(
        self,
        get_term: Callable[..., Sums],
        *,
        grouped_sums: Sequence[GroupedSum[Sums]] = (),
        maximize: Callable[[Array, Sums], PyTree] = lambda position, sums: (),
        write: Callable[[Array, Sums], Sequence[Write]] = lambda position, sums: (),
        buffers: Sequence[PyTree] = (),
        should_stop: Callable[[PyTree], Array] | None = None,
    ) -> ScanResult[Sums, PyTree]:
        """Compute the prefix sum at every position, and pass it to `maximize` and to `write`.

        One such pass over a sorted column evaluates every threshold of a feature. It does this:

            for position in range(start, stop):
                sums += get_term(position, *earlier_group_totals)
                maximum = max(maximum, maximize(position, sums))  # for each leaf, ignoring NaN
                for target, (index, values) in zip(buffers, write(position, sums)):
                    target[index] = values

        `earlier_group_totals` has an entry for each of the `grouped_sums`: the total amount of the
        earlier positions in this position's group. A backend may end the pass once
        `should_stop(maximum)` is true, and the total and the buffers are then incomplete.

        Returns the last `sums`, the `maximum` and the updated `buffers`.
        """
        return self._run_scan(get_term, grouped_sums, maximize, write, buffers, should_stop)

    @abstractmethod
    def _run_scan[Total, Maximum](
        self,
        get_term: Callable[..., Total],
        grouped_sums: Sequence[GroupedSum[Sums]],
        maximize: Callable[[Array, Total], Maximum],
        write: Callable[[Array, Total], Sequence[Write]],
        buffers: Sequence[PyTree],
        should_stop: Callable[[Maximum], Array] | None,
    ) -> ScanResult[Total, Maximum]:
        """Implement `scan_prefix_sums`."""

    @abstractmethod
    def copy_entries(
        self, buffer: Array, offset: Array, get_entry: Callable[[Array, Array], Write]
    ) -> Array:
        """Return `buffer` after writing `get_entry(buffer[offset + position], position)` to it.

        No position may write to an element that another position reads.
        """

    @abstractmethod
    def sort_by_rank(self, buffer: Array, get_key: Callable[[Array, Array], Array]) -> Array:
        """Return `buffer` with the segment's range replaced by keys that are stably sorted by rank.

        The keys are `get_key(position, buffer[position])`. `buffer` is a uint64 array of
        `get_sort_buffer_size(capacity)` elements, of which those past `capacity` are overwritten.
        """

    @abstractmethod
    def compute_medians[Result](
        self, query: MedianQuery[Result], scratch: PyTree
    ) -> tuple[Callable[[Array], Result], PyTree]:
        """Return a function from a position to its result for `query`, and the updated `scratch`.

        `scratch` comes from `Backend.allocate_median_scratch`.
        """

    @abstractmethod
    def write_record[Buffers](self, buffers: Buffers, index: ArrayLike, values: PyTree) -> Buffers:
        """Return `buffers` with `values` at `index`: a single write for the whole segment."""

    @abstractmethod
    def reserve_indices(self, counter: Array, count: Array) -> tuple[Array, Array]:
        """Reserve `count` consecutive indices from `counter`, after those of earlier segments.

        Returns the first reserved index and the updated counter.
        """

    @abstractmethod
    def run_if[Buffers, Result](
        self,
        condition: Array,
        body_fun: Callable[[Self, Buffers], tuple[Buffers, Result]],
        buffers: Buffers,
        default: Result,
    ) -> tuple[Buffers, Result]:
        """Return `body_fun(segment, buffers)` if `condition` holds, else `(buffers, default)`.

        `body_fun` must write through the segment that it is passed, which may be masked.
        """

    @abstractmethod
    def fill_gain_table[Scratch, Table: (Array, None)](
        self,
        count: Array,
        compute_entry: Callable[[Array, Scratch], tuple[Scratch, Array]],
        scratch: Scratch,
        table: Table,
        indices: Array | None = None,
    ) -> tuple[Scratch, Table, Array]:
        """Compute this segment's `count` entries of `table`, one for each candidate column.

        `compute_entry(index, scratch)` returns the scratch and a float64 partial maximum (see
        `ScanResult.partial_maximum`). It may overwrite the scratch, but must not depend on what
        another entry left there. `table` is a flat float64 array whose layout is the backend's, or
        None if only the maximum is needed. `indices` lists the entries to compute, if not all.

        Returns the scratch, the table, and the fully reduced maximum of the computed entries.
        """

    def read_gain_table(self, table: Array, count: Array, index: Array) -> Array:
        """Return entry `index` of the `count` that `fill_gain_table` wrote to `table`."""
        return read_element(table, self.index * count + index)

    def get_cached_gain(self, table: Array, count: Array, index: Array, gain: Array) -> Array:
        """Return the current position's gain in column `index`, from `table` if it is there.

        The parallel backend's table holds a gain for every position. The sequential backend's holds
        only each column's maximum, so it returns `gain`, which the caller has recomputed.
        """
        return gain

    def record_segment_ids(self, segment_ids: Array | None, next_index: Array) -> Array | None:
        """Return `segment_ids` with `next_index` at this segment's positions.

        `next_index` is this segment's index in a later `SegmentList` or, if that omits it, the
        index of the next segment that it includes. The result saves `Backend.for_each_segment` from
        computing each position's segment. `segment_ids` comes from `Backend.allocate_segment_ids`.
        """
        return segment_ids

    def reduce_max(self, partial_maximum: Array) -> Array:
        """Return the segment's maximum, given a `ScanResult.partial_maximum`."""
        return partial_maximum


@dataclass(frozen=True)
class Backend(ABC):
    """A way to run kernels. It is hashable, and a static argument under `jit`."""

    # True if columns are searched one after another, so that they can share one scratch buffer.
    shares_scratch: ClassVar[bool] = True

    @property
    def shrink_threshold(self) -> int:
        """The number of active rows at or below which `shrink_to_fit` gives a cheaper backend."""
        return 0

    def shrink_to_fit(self, n_rows: int) -> Self:
        """Return the cheapest backend of this kind that can hold `n_rows` active rows."""
        return self

    def fit_to_roots(self, n_rows: int) -> Self:
        """Return a cheaper backend if only `n_rows` rows have a nonzero weight, or else `self`."""
        return self

    def allocate_segment_ids(self, capacity: int) -> Array | None:
        """Return the buffer for `Segment.record_segment_ids`, or None if it is not needed."""
        return None

    def run_step_if[Buffers](
        self, is_needed: Array, run_step: Callable[[Buffers], Buffers], buffers: Buffers
    ) -> Buffers:
        """Return `run_step(buffers)`, which must change nothing unless `is_needed` is true.

        A backend skips the step if a branch is cheaper than running it with no effect.
        """
        return run_step(buffers)

    def get_pass_size(self, is_needed: Array, size: Array) -> Array:
        """Return the size for a pass over `size` rows that changes nothing unless `is_needed`.

        The result is 0 if the pass is not needed and a shorter pass is cheaper, and else `size`.
        """
        return size * is_needed

    @abstractmethod
    def wrap_kernel[**Parameters, Result](
        self, function: Callable[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        """Prepare `function`, the outermost one that uses this backend, for compilation."""

    @abstractmethod
    def for_each_segment[Buffers](
        self,
        segments: SegmentList,
        body_fun: Callable[[Segment, Buffers], Buffers],
        buffers: Buffers,
    ) -> Buffers:
        """Run `buffers = body_fun(segment, buffers)` for each of `segments`; return the buffers."""

    @abstractmethod
    def run_on_range[Result](
        self, size: Array, capacity: int, body_fun: Callable[[Segment], Result]
    ) -> Result:
        """Return `body_fun(segment)` for the one segment `[0, size)`, within `[0, capacity)`."""

    @abstractmethod
    def assign_rows[Buffers](self, buffers: Buffers, values: PyTree, size: Array) -> Buffers:
        """Return `buffers` with at least the first `size` elements set from `values`.

        Each buffer has shape (row capacity, ...). Its value has that shape too, or is a scalar.
        """

    @abstractmethod
    def partition_columns(
        self,
        columns: SortedColumns,
        permutation: RowPermutation,
        is_needed: Array,
        max_columns: int = 0,
    ) -> SortedColumns:
        """Return `columns` with the rows renumbered by `permutation`, and grouped by child node.

        The partition is stable, so each child's keys stay sorted. A backend may skip it if
        `is_needed` is false. `max_columns` is a static bound on `columns.n_columns`; 0 stands for
        the size of a feature block.
        """

    @abstractmethod
    def allocate_median_scratch(self, capacity: int, sums: WeightedSums, result: PyTree) -> PyTree:
        """Return the scratch of `Segment.compute_medians`, for `capacity` positions.

        `sums` and `result` are examples of an item's sums and of a position's result.
        """


def get_sort_buffer_size(capacity: int) -> int:
    """Return the length of a buffer in which `Segment.sort_by_rank` can sort `capacity` keys.

    It holds two copies of the keys, then the buckets of a radix sort, then the spare element.
    """
    return 2 * capacity + RADIX_BUCKET_COUNT + 1


def is_below_median(weight_below: Limbs, total_weight: Limbs, use_upper: bool) -> Array:
    """Return whether the lowest items, which weigh `weight_below`, all lie below the median.

    If they hold half of `total_weight`, within `TOLERANCE`, the lower median is the last of them
    and the upper median is the next item. The result is then `use_upper`.
    """
    below = decode_limbs(weight_below)
    above = decode_limbs(tree_subtract(total_weight, weight_below))
    return below <= above * (1 + TOLERANCE) if use_upper else below < above * (1 - TOLERANCE)
