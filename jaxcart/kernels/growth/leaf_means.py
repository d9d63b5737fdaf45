"""The weighted mean of a function of the targets in each leaf, such as boosting's hessian.

After growth by `HistogramSplitter`, a leaf's rows are contiguous, so this takes a tenth of the time
that the host would need. It rounds as boosting's `GroupedReducer.compute_mean` does with one limb,
and gives the same bits for any mean above 1e-150.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import SequentialSegment
from jaxcart.kernels.primitives.fixed_point import FIRST_LIMB_BITS, FixedPointScale
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.splitters.histogram.row_chunks import RowChunk, for_each_chunk
from jaxcart.kernels.state import GrowthState
from jaxcart.runtime.arrays import AnyArray

# Maps a target to a finite, non-negative value. It is static, so it must not hold data.
type TargetFunction = Callable[[Array], AnyArray]


def compute_leaf_means(function: TargetFunction, state: GrowthState, y_unit: Array) -> Array:
    """Return the mean of `function(y_unit * y)` by node of the finished tree in `state`.

    The entries of internal nodes are 0.
    """
    rows, (location, statistics, split, _) = state.rows, state.nodes
    n_bits = FIRST_LIMB_BITS - (64 - lax.clz(state.limits.n_rows))

    def compute_terms(chunk: RowChunk) -> Array:
        terms = jnp.asarray(function(chunk.read_rows(rows.y) * y_unit))
        if rows.weight is not None:
            terms *= chunk.read_rows(rows.weight)
        return jnp.where(chunk.mask, terms, 0.0)

    def update_maximum(chunk: RowChunk, maximum: Array) -> Array:
        # Non-negative floats have the same order as their bits, whose maximum LLVM vectorizes.
        return lax.max(maximum, compute_terms(chunk).view(np.int64).max())

    def write_mean(node: Array, means: Array) -> Array:
        def add_chunk(chunk: RowChunk, total: Array) -> Array:
            return total + scale.encode(compute_terms(chunk), 1)[0].sum()

        fields = location.start, location.size, split.n_left, statistics.weight
        start, size, n_left, weight = read_element(fields, node)
        leaf = SequentialSegment(node, start, size * (n_left == 0))
        maximum = for_each_chunk(leaf, update_maximum, jnp.int64(0))
        scale = FixedPointScale.from_bound(maximum.view(np.float64), n_bits)
        total = for_each_chunk(leaf, add_chunk, jnp.int64(0))
        return write_element(means, node, scale.unit * (total * (1 / weight)))

    return fori_loop(0, state.counts.n_nodes, write_mean, jnp.zeros_like(statistics.weight))
