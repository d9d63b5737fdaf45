"""Loops over a node's rows, `N_LANES` at a time.

A *chunk* is `N_LANES` consecutive rows, and a *lane* is one row of a chunk. A node's last chunk may
reach past its rows, so that no loop needs a scalar remainder, and a small node takes one iteration.
Every per-row buffer therefore has `N_LANES` spare elements.

An operation on a whole chunk is a SIMD instruction if the kernel calls `vectorize_short_loops`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import SequentialSegment, update_maximum
from jaxcart.kernels.backends.sequential.vectorized import map_positions
from jaxcart.kernels.primitives.loops import fori_loop, mask_index, prevent_fusion
from jaxcart.kernels.primitives.pytrees import fill_min_like, tree_zeros_like

_LANE_BITS = 2
N_LANES = 2**_LANE_BITS  # the 64-bit values in an AVX2 register


def for_each_chunk[Carry](
    n_rows: Array, body_fun: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """Run `carry = body_fun(chunk, carry)` for the index of each chunk of `n_rows` rows."""
    return fori_loop(0, n_rows + N_LANES - 1 >> _LANE_BITS, body_fun, carry)


def get_lane_mask(chunk: Array, n_rows: Array) -> Array:
    """Return whether each lane of `chunk` is one of the `n_rows` rows."""
    return lax.iota(np.int64, N_LANES) < n_rows - chunk * N_LANES


class Lane(NamedTuple):
    """The index `chunk * N_LANES + lane`. A constant `lane` becomes part of the instruction."""

    chunk: Array
    lane: Array | int

    @classmethod
    def from_index(cls, index: Array) -> Self:
        """Return the chunk and the lane of `index`."""
        return cls(index >> _LANE_BITS, index & N_LANES - 1)

    def read_inline(self, buffer: Array) -> Array:
        """Return the element of `buffer` at this index, fused with the operation that uses it."""
        return lax.dynamic_index_in_dim(
            read_chunk_inline(buffer, self.chunk), jnp.asarray(self.lane, np.uint64), 0, False
        )

    def read_buffer(self, buffer: Array) -> Array:
        """Return the element of `buffer` at this index, by a separate call."""
        return prevent_fusion(lambda buffer: self.read_inline(buffer))(buffer)


def list_lanes(chunk: Array) -> list[Lane]:
    """Return the indices in `chunk`."""
    return [Lane(chunk, lane) for lane in range(N_LANES)]


def read_chunk_inline(buffer: Array, chunk: Array) -> Array:
    """Return the elements of `chunk` in `buffer`, fused with the operation that uses them."""
    chunks = buffer.reshape(-1, N_LANES, *buffer.shape[1:])
    return lax.dynamic_index_in_dim(chunks, mask_index(chunks, chunk), 0, False)


@prevent_fusion
def write_chunk(buffer: Array, chunk: Array, values: Array) -> Array:
    """Return `buffer` with `values`, whose last axis has the lanes, as the elements of `chunk`."""
    start = mask_index(buffer, chunk * N_LANES)
    return lax.dynamic_update_slice_in_dim(buffer, jnp.moveaxis(values, -1, 0), start, 0)


def reduce_lanes(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Reduce the last axis of `values`, which has the lanes, with `combine`."""
    return reduce(combine, (values[..., lane] for lane in range(N_LANES)))


def broadcast_to_lanes[Tree](values: Tree) -> Tree:
    """Return the pytree `values` with a last axis of lanes."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x[..., None], (*x.shape, N_LANES)), values)


@dataclass(frozen=True)
class ChunkedSegment(SequentialSegment):
    """A sequential segment whose sums and maxima take a chunk in each step.

    Their callbacks may use the position only as the index of `read_element` or `read_vector`.
    """

    def map_lanes[Value](self, get_value: Callable[[Array], Value], chunk: Array) -> Value:
        """Return `get_value(position)` for the rows of `chunk`, with the lanes on a last axis."""
        return map_positions(get_value, self.start + chunk * N_LANES, N_LANES, lane_axis=-1)

    def compute_sum_and_max[Total, Maximum](
        self, get_term: Callable[[Array], Total], get_value: Callable[[Array], Maximum]
    ) -> tuple[Total, Maximum]:
        """Keep a sum and a maximum for each lane, and combine the lanes at the end."""

        def get_both(position: Array) -> tuple[Total, Maximum]:
            return get_term(position), get_value(position)

        def add_chunk(chunk: Array, carry: tuple[Total, Maximum]) -> tuple[Total, Maximum]:
            terms, values = self.map_lanes(get_both, chunk)
            is_row = get_lane_mask(chunk, self.size)
            return (
                jax.tree.map(lambda x, total: total + jnp.where(is_row, x, 0), terms, carry[0]),
                jax.tree.map(
                    lambda x, maximum: lax.select(is_row & (x > maximum), x, maximum),
                    values,
                    carry[1],
                ),
            )

        term, value = jax.eval_shape(get_both, self.start)
        initial = broadcast_to_lanes((tree_zeros_like(term), fill_min_like(value)))
        totals, maxima = for_each_chunk(self.size, add_chunk, initial)
        return (
            jax.tree.map(lambda x: reduce_lanes(lax.add, x), totals),
            jax.tree.map(lambda x: reduce_lanes(update_maximum, x), maxima),
        )
