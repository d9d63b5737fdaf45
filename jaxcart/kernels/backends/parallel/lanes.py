"""Running code with one lane for each position, and sharing values between the lanes.

`map_lanes` is a `vmap` with a named axis. Code inside it sees one lane's scalars, and calls
`gather_lanes` to see those of all lanes as an array. An operation on such an array, a prefix sum
for instance, is not batched, so it runs once for all lanes.

On a GPU, the number of kernel launches dominates the time of a small level. The launch counts in
this package's comments are from `python -m benchmarks.launches`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import tree_subtract
from jaxcart.kernels.primitives.sort_keys import pack_key

_LANE_AXIS = "lanes"

# XLA computes the prefix sums of rows this long in one launch. Rows of 2**20 elements take seven.
SCAN_TILE_SIZE = 2**14
# Up to this many tiles, one masked reduction gives every tile the total of the earlier ones.
MAX_MASKED_TILES = 2**11
# From this size on, XLA sorts a single array by radix. A batch of arrays takes 21 passes or more.
MIN_RADIX_SORT_SIZE = 2**18


def map_lanes[Result](body_fun: Callable[..., Result], n_lanes: int, *arrays: Array) -> Result:
    """Run `body_fun(lane, *elements)` in `n_lanes` lanes, and return their common result.

    Each of the `arrays` has shape (n_lanes, ...), and gives every lane one of its `elements`. The
    result must not vary by lane.
    """
    return jax.vmap(body_fun, axis_name=_LANE_AXIS, out_axes=None)(jnp.arange(n_lanes), *arrays)


def gather_lanes[Tree](values: Tree) -> Tree:
    """Return the `values` of all lanes, of shape (n_lanes, ...). Under `vmap`, no data moves."""
    return lax.all_gather(values, _LANE_AXIS)


def map_with_lanes_innermost(function: Callable[[Array], Array], items: Array) -> Array:
    """Return `vmap(function)(items)` in each lane, computed on arrays of shape (n_items, n_lanes).

    `items`, of shape (n_items,), is the same in all lanes. `function` maps a scalar to a scalar,
    and must depend on the lane: otherwise JAX never calls the batching rule that evaluates it.

    A plain `vmap` would give arrays of shape (n_lanes, n_items). If the items are columns, adjacent
    GPU threads would then read keys that are a whole column apart. So `function` is traced to a
    jaxpr, which is batched over the lanes first and over the items second.
    """
    traced, result_type = jax.make_jaxpr(function, return_shape=True)(items[0])

    @custom_vmap
    def map_items(items: Array, constants: list[Array]) -> Array:
        return jnp.zeros(len(items), result_type.dtype)  # gives the shape; only the rule below runs

    @map_items.def_vmap
    def batch_over_lanes(
        n_lanes: int, is_batched: tuple[bool, list[bool]], items: Array, constants: list[Array]
    ) -> tuple[Array, bool]:
        def evaluate_lane(item: Array, *constants: Array) -> Array:
            return jax.core.eval_jaxpr(traced.jaxpr, constants, item)[0]

        in_axes = None, *(0 if varies_by_lane else None for varies_by_lane in is_batched[1])
        evaluate_item = jax.vmap(evaluate_lane, in_axes, axis_name=_LANE_AXIS, axis_size=n_lanes)
        return jax.vmap(lambda item: evaluate_item(item, *constants), out_axes=1)(items), True

    return map_items(items, list(traced.consts))


def split_into_tiles(values: Array, max_tile_size: int) -> Array:
    """Reshape `values` from (n, ...) to (n_tiles, tile_size, ...).

    `tile_size` is the largest divisor of `max_tile_size` that also divides `n`.
    """
    return values.reshape(-1, math.gcd(len(values), max_tile_size), *values.shape[1:])


@custom_vmap
def _cumsum_rows(values: Array) -> Array:
    """Return the `cumsum` of `values` along the last axis, computed on a 2-D array."""
    sums = lax.cumsum(values.reshape(-1, values.shape[-1]), 1)
    return lax.optimization_barrier(sums).reshape(values.shape)


@_cumsum_rows.def_vmap
def _batch_as_more_rows(size: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
    """Treat a batch of `values` as more rows.

    XLA would make the batch axis the innermost one, and then has no single kernel for the sums.
    """
    return _cumsum_rows(values), True


def _sum_earlier_tiles(tile_totals: Array) -> Array:
    """Return the exclusive prefix sums of `tile_totals`, of shape (..., n_tiles)."""
    if tile_totals.shape[-1] > MAX_MASKED_TILES:
        return _cumsum_rows(tile_totals) - tile_totals
    shape = *tile_totals.shape, tile_totals.shape[-1]
    tile, other_tile = (lax.broadcasted_iota(np.int32, shape, len(shape) - axis) for axis in (2, 1))
    earlier_totals = jnp.where(other_tile < tile, tile_totals[..., None, :], 0)
    return lax.optimization_barrier(earlier_totals.sum(-1, dtype=tile_totals.dtype))


def _cumsum_by_tiles(values: Array) -> Array:
    """Return the `cumsum` of the integer `values` along the last axis, in few launches.

    Each tile is summed separately, and then gets the total of the earlier tiles added. That last
    addition has no barrier, so XLA can fuse it with whatever reads the result.
    """
    size = values.shape[-1]
    tile_size = size if size <= SCAN_TILE_SIZE else math.gcd(size, SCAN_TILE_SIZE)
    sums = _cumsum_rows(values.reshape(*values.shape[:-1], -1, tile_size))
    if sums.shape[-2] > 1:
        sums += _sum_earlier_tiles(sums[..., -1])[..., None]
    return sums.reshape(values.shape)


def compute_running_sum(values: Array) -> Array:
    """Return the `cumsum` of the integer `values` along the first axis."""
    return jnp.moveaxis(_cumsum_by_tiles(jnp.moveaxis(values, 0, -1)), -1, 0)


def compute_running_count(flags: Array) -> Array:
    """Return the int32 `cumsum` of the boolean `flags` along the last axis.

    The flags are packed into 32-bit words, and only the words' population counts are scanned. A
    flag's count is that of all words up to its own, minus the set bits above it in its word.
    """
    size = flags.shape[-1]
    n_padding = -size % (1 << max(5, size.bit_length() - 4))  # so that long tiles divide the size
    flags = jnp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, n_padding)])
    bit = jnp.arange(32, dtype=np.uint32)
    words = flags.reshape(*flags.shape[:-1], -1, 32).astype(np.uint32) << bit
    words = lax.optimization_barrier(words.sum(-1, dtype=np.uint32))
    word_counts = _cumsum_by_tiles(lax.population_count(words))
    counts = word_counts[..., None] - lax.population_count(words[..., None] >> bit >> 1)
    return counts.astype(np.int32).reshape(flags.shape)[..., :size]


def compute_prefix_sums[Tree](terms: Tree, concatenate_leaves: bool = False) -> Tree:
    """Return the exclusive prefix sums of each lane's `terms`, of shape (n_lanes + 1, ...).

    Entry i is the int64 sum of the lanes before i, across all segments. It may wrap around, but the
    differences that `sum_range` takes are still exact.

    If `concatenate_leaves` is true, all leaves share one scan. That is faster if they all vary by
    lane and by column.
    """
    leaves, structure = jax.tree.flatten(gather_lanes(terms))
    matrices = [leaf.reshape(len(leaf), -1).T.astype(np.int64) for leaf in leaves]
    if concatenate_leaves and matrices:
        split_points = np.cumsum([len(matrix) for matrix in matrices[:-1]], dtype=int)
        all_sums = jnp.split(_cumsum_by_tiles(jnp.concatenate(matrices)), split_points)
    else:
        all_sums = list(map(_cumsum_by_tiles, matrices))
    prefix_sums = (
        jnp.pad(sums, [(0, 0), (1, 0)]).T.reshape(-1, *leaf.shape[1:])
        for sums, leaf in zip(all_sums, leaves)
    )
    return jax.tree.unflatten(structure, prefix_sums)


def sum_range[Tree](prefix_sums: Tree, start: Array, stop: Array) -> Tree:
    """Return the sum of the terms in `[start, stop)`, given their exclusive `prefix_sums`."""
    return tree_subtract(read_element(prefix_sums, stop), read_element(prefix_sums, start))


def sort_with_indices(keys: Array) -> tuple[Array, Array]:
    """Return the 1-D `keys` stably sorted, and the int32 index that each came from.

    Under `vmap`, long arrays are sorted one after another, so that XLA uses its radix sort.
    """

    def sort_keys(keys: Array) -> tuple[Array, Array]:
        return lax.sort_key_val(keys, jnp.arange(len(keys), dtype=np.int32))

    return (sequential_vmap(sort_keys) if len(keys) >= MIN_RADIX_SORT_SIZE else sort_keys)(keys)


@custom_vmap
def argsort_segments(keys: Array) -> Array:
    """Return the int32 stable `argsort` of the 1-D uint64 `keys`.

    The high 32 bits of a key identify its segment, and must be less than `len(keys)`.
    """
    return lax.sort_key_val(keys, jnp.arange(len(keys), dtype=np.int32))[1]


@argsort_segments.def_vmap
def _batch_as_more_segments(size: int, is_batched: list[bool], keys: Array) -> tuple[Array, bool]:
    """Sort a batch of `keys` as more segments of one array: XLA's radix sort needs a flat one."""
    offsets = jnp.arange(size, dtype=np.int32)[:, None] * keys.shape[1]
    order = argsort_segments((keys + pack_key(offsets, 0)).ravel())
    return order.reshape(keys.shape) - offsets, True


def run_static_loop[Carry](
    n_iterations: int, body_fun: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """Run `carry = body_fun(index, carry)` `n_iterations` times, and return the carry.

    XLA knows the length of the loop, so the device does not wait for the host to test a condition.
    """
    if n_iterations == 1:
        return body_fun(jnp.int64(0), carry)
    return lax.fori_loop(0, n_iterations, body_fun, carry)


def gather_entries(buffer: Array, indices: Array) -> Array:
    """Return `buffer[indices]`. Indices that are negative or too large are clipped."""
    return buffer.at[indices].get(mode="clip", wrap_negative_indices=False)


def scatter_entries(indices: Array, buffer: Array, entries: Array) -> Array:
    """Return `buffer` with `entries` at `indices`, except those that are negative or too large."""
    return buffer.at[indices].set(entries, mode="drop", wrap_negative_indices=False)
