"""Loops over a node's rows, for the steps that look up each row's codes or rank.

Those lookups miss the CPU's caches. In a loop that also writes to addresses that depend on them,
few can overlap, and the loop has more values than registers. So the lookups of a *chunk* of rows
run first, as one whole-array operation, and a short scalar loop then reads their results. A bitmap
has a bit for each row of a chunk, which lets that loop skip rows without a branch.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.primitives.bitmaps import WORD_SHIFT
from jaxcart.kernels.primitives.loops import fori_loop, fuse_reads, mask_index, prevent_fusion

CHUNK_SIZE = 2**WORD_SHIFT  # divides every row capacity, so a chunk is within the row buffers


class RowChunk(NamedTuple):
    """`CHUNK_SIZE` aligned rows, of which the *lanes* `[start, stop)` belong to the node."""

    first_row: Array
    start: Array
    stop: Array

    def read_rows(self, buffer: Array) -> Array:
        """Return the chunk's elements of `buffer`, which is a field of `TrainingRows`."""

        def read_slice(buffer: Array, first_row: Array) -> Array:
            return lax.dynamic_slice_in_dim(buffer, mask_index(buffer, first_row), CHUNK_SIZE)

        return prevent_fusion(read_slice)(buffer, self.first_row)

    @property
    def mask(self) -> Array:
        """Whether each lane is one of the node's."""
        lanes = lax.iota(np.int64, CHUNK_SIZE)
        return (lanes >= self.start) & (lanes < self.stop)

    @property
    def bitmap(self) -> Array:
        """The bitmap of the node's lanes."""
        return (-1 << (self.start & CHUNK_SIZE - 1)) & ~(-2 << (self.stop - 1 & CHUNK_SIZE - 1))


def map_origins(get_value: Callable[[Array], Array], origins: Array) -> Array:
    """Return `get_value(origin)` for each of a chunk's `origins`."""

    def get_lane_value(origin: Array) -> Array:
        return get_value(origin.astype(np.uint32).astype(np.int64))

    return fuse_reads(jax.vmap(get_lane_value))(origins)


@prevent_fusion
def pack_signs(values: Array) -> Array:
    """Return the bitmap of the negative lanes in a chunk's int64 `values`."""
    return ((values >> 63 & 1) << lax.iota(np.int64, CHUNK_SIZE)).sum()


def for_each_chunk[Carry](
    rows: Segment, body_fun: Callable[[RowChunk, Carry], Carry], carry: Carry
) -> Carry:
    """Run `carry = body_fun(chunk, carry)` for each chunk that has some of `rows`."""

    def visit_chunk(index: Array, carry: Carry) -> Carry:
        first_row = index << WORD_SHIFT
        start, stop = jnp.maximum(rows.start - first_row, 0), rows.stop - first_row
        return body_fun(RowChunk(first_row, start, jnp.minimum(stop, CHUNK_SIZE)), carry)

    stop_index = (rows.stop + CHUNK_SIZE - 1 >> WORD_SHIFT) * (rows.size > 0)
    return fori_loop(rows.start >> WORD_SHIFT, stop_index, visit_chunk, carry)
