"""The maximum over each segment's lanes, by one scatter with little contention.

A scatter of maxima is an atomic operation on a GPU, and is slow if many lanes update the same
element, as in a large node. So a tile of lanes that lies within one segment is reduced first, and
enters the scatter as a single value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxcart.kernels.backends.parallel.lanes import gather_lanes, split_into_tiles
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import fill_min_like

TILE_SIZE = 256


def mask_for_max[Tree](values: Tree, is_included: Array) -> Tree:
    """Return this lane's `values`, with the identity of `max` for NaN or if not `is_included`."""
    return jax.tree.map(lambda x: lax.select(is_included & (x == x), x, fill_min_like(x)), values)


def compute_segment_max[Tree](values: Tree, segment_index: Array) -> Tree:
    """Return the maximum of each leaf of `values` over the lanes with the same `segment_index`.

    Call this inside `map_lanes`. `segment_index` must not decrease from lane to lane. Floats are
    compared as integers, for which a GPU has an atomic maximum that needs no retries.
    """
    if not jax.tree.leaves(values):
        return values

    def encode_leaf(value: Array) -> Array:
        return _flip_negative_bits(value.view(np.int64)) if value.dtype.kind == "f" else value

    def decode_leaf(bits: Array, original: Array) -> Array:
        is_float = original.dtype.kind == "f"
        return _flip_negative_bits(bits).view(original.dtype) if is_float else bits

    lane_vector, unravel = ravel_pytree(jax.tree.map(encode_leaf, values))
    entries = gather_lanes(lane_vector)  # (n_lanes, n_values)
    segment_ids = split_into_tiles(gather_lanes(segment_index.astype(np.int32)), TILE_SIZE)
    first_id, last_id, out_of_bounds = segment_ids[:, :1], segment_ids[:, -1:], len(entries)
    # A tile enters as its lanes or as its maximum. The other gets an index that the scatter drops.
    lane_targets = jnp.where(first_id == last_id, out_of_bounds, segment_ids)
    tile_targets = first_id + lax.sign(last_id - first_id) * out_of_bounds
    maxima = (
        fill_min_like(entries)
        .at[jnp.concatenate([lane_targets.ravel(), tile_targets.ravel()])]
        .max(
            jnp.concatenate([entries, split_into_tiles(entries, TILE_SIZE).max(1)]),
            mode="drop",
            wrap_negative_indices=False,
        )
    )
    return jax.tree.map(decode_leaf, unravel(read_element(maxima, segment_index)), values)


def _flip_negative_bits(bits: Array) -> Array:
    """Make the int64 `bits` of floats order as the floats do. The function is its own inverse."""
    return jnp.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
