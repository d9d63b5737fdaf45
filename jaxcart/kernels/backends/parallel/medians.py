"""Weighted medians of many ranges of lanes at once, by a wavelet matrix.

Each lane holds an item with a rank, and asks for the median of some ranges of lanes. The medians'
ranks are found one bit at a time, from the most significant bit down. For each bit:

1. A prefix sum gives the weight of the items in each range whose rank has a 0 in that bit.
2. If those items still lie below the median, the median's bit is 1. Otherwise it is 0.
3. All items are stably partitioned by the bit, zeros first. The items of a range that share the
   median's bit are then contiguous, and become the range for the next bit.

That takes log2(n_lanes) iterations of whole-array operations, however many ranges there are.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.backends.interface import WeightedMedian, WeightedSums, is_below_median
from jaxcart.kernels.backends.parallel.lanes import compute_prefix_sums, gather_lanes, sum_range
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import tree_add, tree_where, tree_zeros_like, zero_unless

# The search in one range: the start and stop of the items that may still be the median, the bits
# of the median's rank so far, and the sums of the items that are known to lie below it.
type _Search = tuple[Array, Array, Array, WeightedSums]
type _Carry = tuple[tuple[Array, WeightedSums], list[_Search]]  # the lane's item, and its searches


def compute_range_medians(
    lane: Array,
    rank: Array,
    sums: WeightedSums,
    ranges: list[tuple[Array, Array]],
    use_upper: bool,
) -> list[WeightedMedian]:
    """Return the weighted median of each of this lane's `ranges`, given as (start, stop).

    Call this inside `map_lanes`. `rank` and `sums` describe the item of `lane`. `use_upper` selects
    the upper median if exactly half the weight lies below an item.
    """
    n_lanes = len(gather_lanes(lane))
    n_bits = (n_lanes - 1).bit_length()
    prefix_sums = compute_prefix_sums(sums)
    totals = [sum_range(prefix_sums, *bounds) for bounds in ranges]

    def resolve_bit(iteration: Array, carry: _Carry) -> _Carry:
        (rank, sums), searches = carry
        bit = 1 << (n_bits - 1 - iteration)
        is_zero = rank & bit == 0
        zero_counts, zero_sums = compute_prefix_sums(
            (is_zero.astype(int), zero_unless(is_zero, sums))
        )

        def partition_index(index: Array, is_among_zeros: Array) -> Array:
            """Return where `index` lies among the zeros or the ones, after the partition."""
            return jnp.where(
                is_among_zeros,
                read_element(zero_counts, index),
                zero_counts[-1] + index - read_element(zero_counts, index),
            )

        def advance_search(search: _Search, total: WeightedSums) -> _Search:
            start, stop, median_rank, below = search
            with_zeros = tree_add(below, sum_range(zero_sums, start, stop))
            is_one = is_below_median(with_zeros[0], total[0], use_upper)
            start, stop = partition_index(start, ~is_one), partition_index(stop, ~is_one)
            return start, stop, median_rank + bit * is_one, tree_where(is_one, with_zeros, below)

        targets = gather_lanes(partition_index(lane, is_zero))
        partitioned = jax.tree.map(
            lambda items: items.at[targets].set(items, unique_indices=True),
            gather_lanes((rank, sums)),
        )
        return read_element(partitioned, lane), list(map(advance_search, searches, totals))

    searches = [(start, stop, jnp.int64(0), tree_zeros_like(sums)) for start, stop in ranges]
    _, searches = lax.fori_loop(0, n_bits, resolve_bit, ((rank, sums), searches))
    return [
        WeightedMedian(median_rank, below, total)
        for (_, _, median_rank, below), total in zip(searches, totals)
    ]
