"""Running sums for each group, across lanes.

Each lane has a group, such as its row's class, and an amount. Both functions here return the total
amount of the earlier lanes that are in the same segment and the same group. Call them inside
`map_lanes`, with the `lane` and the `start` of its segment.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.parallel.lanes import (
    compute_prefix_sums,
    compute_running_sum,
    gather_lanes,
    split_into_tiles,
    sum_range,
)
from jaxcart.kernels.primitives.loops import read_element

TILE_SIZE = 32
# So that an array of shape (n_tiles, n_groups) has at most two elements for each lane.
MAX_TILED_GROUPS = 2 * TILE_SIZE


def sum_earlier_by_tiles[Amount](
    lane: Array, start: Array, n_groups: int, group: Array, amount: Amount
) -> Amount:
    """Return the earlier total of `group`, for at most `MAX_TILED_GROUPS` groups.

    The lanes within a tile are compared in pairs. Earlier tiles contribute through prefix sums of
    shape (n_tiles, n_groups). `amount` must be zero in a lane outside its segment.
    """
    groups, starts = (
        split_into_tiles(gather_lanes(x.astype(np.int32)), TILE_SIZE) for x in (group, start)
    )
    tile_size = groups.shape[1]
    # Shape (n_tiles, lane, other lane): the other lane is earlier, in the same group and segment.
    pair_mask = (groups[:, :, None] == groups[:, None]) & (starts[:, :, None] == starts[:, None])
    pair_mask &= jnp.tri(tile_size, k=-1, dtype=bool)
    # Shape (n_tiles, n_groups, lane). Only the last segment of a tile continues into later tiles.
    continuing_groups = jnp.where(starts == starts[:, -1:], groups, -1)
    group_mask = jnp.arange(n_groups, dtype=np.int32)[:, None] == continuing_groups[:, None]

    def sum_earlier(amounts: Array) -> Array:
        amounts = split_into_tiles(amounts, TILE_SIZE)[:, None]
        in_tile_sums, tile_totals = (
            jnp.where(mask, amounts, 0).sum(2) for mask in (pair_mask, group_mask)
        )
        prefix_sums = (compute_running_sum(tile_totals) - tile_totals).ravel()
        start_index, lane_index = (
            lax.div(position, tile_size) * n_groups + group for position in (start, lane)
        )
        in_tile_sum = read_element(in_tile_sums.ravel(), lane)
        return in_tile_sum + sum_range(prefix_sums, start_index, lane_index)

    return jax.tree.map(sum_earlier, gather_lanes(amount))


def sum_earlier_by_sorting[Amount](
    lane: Array, start: Array, order: Array, group: Array, amount: Amount
) -> Amount:
    """Return the earlier total of `group`, for any number of groups.

    `order`, of shape (n_lanes,), lists each segment's lanes stably sorted by group. In that order a
    group is a run of lanes, so one prefix sum gives all totals, which are then scattered back.
    """
    source_lane = read_element(order, lane)
    groups, amounts = gather_lanes((group, amount))
    is_run_start = (lane == start) | (read_element(groups, source_lane) != groups[order[lane - 1]])
    run_start = read_element(lax.cummax(gather_lanes(jnp.where(is_run_start, lane, 0))), lane)
    prefix_sums = compute_prefix_sums(read_element(amounts, source_lane))
    sorted_totals = gather_lanes(sum_range(prefix_sums, run_start, lane))
    totals = jax.tree.map(lambda x: x.at[order].set(x, unique_indices=True), sorted_totals)
    return read_element(totals, lane)
