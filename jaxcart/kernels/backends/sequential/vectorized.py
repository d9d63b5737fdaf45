"""Sums and maxima over a large node in SIMD instructions, for the sequential backend.

The rows are read in chunks, and a scalar loop takes the rows after the last chunk. All the integer
sums of a chunk are one reduction, which XLA fuses into one loop. LLVM does not vectorize a
reduction of floats, so a maximum has an accumulator for each lane, and combines them at the end.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.interface import GroupedSum
from jaxcart.kernels.backends.sequential.backend import SequentialSegment, update_maximum
from jaxcart.kernels.primitives.loops import (
    LaneIndex,
    fori_loop,
    prevent_fusion,
    read_element,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import fill_min_like, tree_add, tree_zeros_like

VECTOR_CHUNK_SIZE = 2**8  # LLVM unrolls a much shorter loop, and then no longer vectorizes it
SUM_CHUNK_SIZE = 2**7
MIN_VECTOR_CHUNKS = 3  # fewer do not pay for combining the accumulators


@dataclass(frozen=True)
class VectorizedSegment(SequentialSegment):
    """A sequential segment whose sums and maxima take a third of the time.

    Their callbacks may use the position only as the index of `read_element`, since it may be a
    `LaneIndex`.
    """

    def compute_sum[Total](self, get_term: Callable[[Array], Total]) -> Total:
        """Return the sum of `get_term(position)` over the positions."""
        return self.sum_and_store(get_term, None)[0]

    def sum_and_store[Total, Buffers](
        self, get_term: Callable[[Array], Total], buffers: Buffers
    ) -> tuple[Total, Buffers]:
        """Return the sum of `get_term(position)`, and `buffers` with the terms stored in them.

        `buffers` is None, or has the structure of a term. The term of `start` goes to index 0.
        """

        def add_chunk(chunk_index: Array, carry: tuple[Total, Buffers]) -> tuple[Total, Buffers]:
            total, buffers = carry
            if not buffers:
                return tree_add(total, prevent_fusion(sum_chunk)(chunk_index)), buffers
            terms = self._map_chunk(get_term, chunk_index, SUM_CHUNK_SIZE)
            write_chunk = partial(_write_chunk, chunk_index * SUM_CHUNK_SIZE)
            return tree_add(total, _sum_lanes(terms)), jax.tree.map(write_chunk, buffers, terms)

        def sum_chunk(chunk_index: Array) -> Total:
            return _sum_lanes(self._map_chunk(get_term, chunk_index, SUM_CHUNK_SIZE, True))

        def add_row(position: Array, carry: tuple[Total, Buffers]) -> tuple[Total, Buffers]:
            (total, buffers), term = carry, get_term(position)
            if buffers:
                buffers = write_element(buffers, position - self.start, term)
            return tree_add(total, term), buffers

        zeros = tree_zeros_like(jax.eval_shape(get_term, self.start))
        n_chunks = lax.div(self.size, np.int64(SUM_CHUNK_SIZE))
        carry = fori_loop(0, n_chunks, add_chunk, (zeros, buffers))
        return fori_loop(self.start + n_chunks * SUM_CHUNK_SIZE, self.stop, add_row, carry)

    def compute_max[Maximum](self, get_value: Callable[[Array], Maximum]) -> Maximum:
        """Return the maximum of each leaf of `get_value(position)`, ignoring NaN."""

        def update_maxima(values: Maximum, maxima: Maximum) -> Maximum:
            return jax.tree.map(update_maximum, values, maxima)

        def visit_chunk(chunk_index: Array, accumulators: Maximum) -> Maximum:
            values = self._map_chunk(get_value, chunk_index, VECTOR_CHUNK_SIZE)
            return update_maxima(values, accumulators)

        def visit_all_chunks() -> Maximum:
            accumulators = jax.tree.map(lambda x: lax.broadcast(x, [VECTOR_CHUNK_SIZE]), identity)
            accumulators = fori_loop(0, n_chunks, visit_chunk, accumulators)

            def visit_lane(lane: Array, maxima: Maximum) -> Maximum:
                return update_maxima(read_element(accumulators, lane), maxima)

            return fori_loop(0, VECTOR_CHUNK_SIZE, visit_lane, identity)

        def visit_row(position: Array, maxima: Maximum) -> Maximum:
            return update_maxima(get_value(position), maxima)

        identity = fill_min_like(jax.eval_shape(get_value, self.start))
        n_chunks = lax.div(self.size, np.int64(VECTOR_CHUNK_SIZE))
        n_chunks *= n_chunks >= MIN_VECTOR_CHUNKS
        maxima = lax.cond(n_chunks > 0, visit_all_chunks, lambda: identity)
        return fori_loop(self.start + n_chunks * VECTOR_CHUNK_SIZE, self.stop, visit_row, maxima)

    def sum_by_group[Amount](self, grouped_sum: GroupedSum[Amount]) -> Amount:
        """Return the total of each group of `grouped_sum`, by a scalar loop."""
        return SequentialSegment(self.index, self.start, self.size).sum_by_group(grouped_sum)

    def _map_chunk[Value](
        self,
        get_value: Callable[[Array], Value],
        chunk_index: Array,
        chunk_size: int,
        is_fusible: bool = False,
    ) -> Value:
        """Return `get_value` of the `chunk_size` positions of chunk `chunk_index`, stacked."""
        start = self.start + chunk_index * chunk_size
        return map_positions(get_value, start, chunk_size, is_fusible=is_fusible)


def map_positions[Value](
    get_value: Callable[[Array], Value],
    start: Array,
    n_lanes: int,
    *,
    lane_axis: int = 0,
    is_fusible: bool = False,
) -> Value:
    """Return `get_value` of the `n_lanes` positions from `start`, stacked along `lane_axis`.

    Each position is passed as a `LaneIndex`, which has `is_fusible`.
    """

    def get_lane_value(lane: Array) -> Value:
        return get_value(cast(Array, LaneIndex(start, lane, n_lanes, is_fusible)))

    return jax.vmap(get_lane_value, out_axes=lane_axis)(lax.iota(int, n_lanes))


def _sum_lanes[Terms](terms: Terms) -> Terms:
    """Return the sum of each leaf of `terms` over its first axis, in one reduction per shape."""
    leaves, structure = jax.tree.flatten(terms)
    leaves_by_shape: dict[tuple[int, ...], dict[int, Array]] = defaultdict(dict)
    for index, leaf in enumerate(leaves):
        leaves_by_shape[leaf.shape][index] = leaf
    sums: dict[int, Array] = {}
    for group in leaves_by_shape.values():
        zeros = {index: np.zeros((), leaf.dtype) for index, leaf in group.items()}
        sums |= lax.reduce(group, zeros, tree_add, [0])
    return jax.tree.unflatten(structure, [sums[index] for index in range(len(leaves))])


@prevent_fusion
def _write_chunk(start: Array, buffer: Array, values: Array) -> Array:
    """Return `buffer` with `values`, of shape (chunk size, ...), written from `start` on."""
    return lax.dynamic_update_slice_in_dim(buffer, values, start.astype(np.uint64), 0)
