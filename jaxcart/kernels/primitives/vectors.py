"""Reading short vectors in a native loop, such as a row's targets for several outputs.

`read_element` stores a vector result to memory element by element, and the vector load that
follows stalls the processor for about 10 ns. The functions here read a short vector as separate
scalars instead, which stay in registers: a search over two outputs takes a third of the time.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import LaneIndex, is_tracing_native, read_element
from jaxcart.kernels.primitives.pytrees import tree_stack

# The longest vectors that are read as scalars. The work on longer ones outweighs the stall.
MAX_UNROLLED_GATHER = 8
MAX_UNROLLED_ROW = 16  # higher, since squared error does little work for each element of a row

MAX_PLAIN_SUM = 32  # XLA pads a longer sum into windows, whose loops are several times as slow
_REGISTER_WIDTH = 4  # float64 values in an AVX2 register


def split_into_short_vectors(values: Array) -> list[Array]:
    """Return `values` in pieces that stay in registers, if it has 9 to 16 elements.

    A shorter vector stays in registers anyway, and a longer one cannot: each is returned whole.
    """
    if not MAX_UNROLLED_GATHER < values.size <= MAX_UNROLLED_ROW:
        return [values]
    starts = range(0, len(values), _REGISTER_WIDTH)
    return [values[start : start + _REGISTER_WIDTH] for start in starts]


def stack_by_masks(scalars: Sequence[Array], length: int) -> Array:
    """Return a vector of `length` that has the int64 `scalars`, and then zeros.

    A concatenation would have branches, which keep LLVM from computing it as one SIMD vector.
    """
    vector = jnp.zeros(length, np.int64)
    for index, scalar in enumerate(scalars):
        vector = jnp.where(jnp.arange(length) == index, scalar, vector)
    return vector


def _should_unroll(values: Array) -> bool:
    """Return whether to reduce the last axis of `values` element by element, and not by a loop.

    LLVM unrolls no loop in a native function that calls `vectorize_short_loops`.
    """
    return is_tracing_native() and values.shape[-1] <= MAX_UNROLLED_ROW


def sum_last_axis(values: Array) -> Array:
    """Return the sum of the int64 `values` over their last axis."""
    length = values.shape[-1]
    if _should_unroll(values):
        return reduce(lax.add, (values[..., index] for index in range(length)))
    if not is_tracing_native() or not MAX_PLAIN_SUM < length <= MAX_PLAIN_SUM**2:
        return values.sum(-1)
    starts = range(0, length, MAX_PLAIN_SUM)
    *blocks, rest = (values[..., start : start + MAX_PLAIN_SUM] for start in starts)
    return reduce(lax.add, blocks).sum(-1) + rest.sum(-1)


def argmax_last_axis(values: Array) -> Array:
    """Return the int64 index of the first maximum in the last axis of `values`, which lack NaN."""
    if not _should_unroll(values):
        return lax.argmax(values, values.ndim - 1, np.int64)
    maximum, result = values[..., 0], jnp.zeros(values.shape[:-1], np.int64)
    for index in range(1, values.shape[-1]):
        candidate = values[..., index]
        is_higher = candidate > maximum
        maximum, result = (
            jnp.where(is_higher, candidate, maximum),
            jnp.where(is_higher, index, result),
        )
    return result


def read_vector[Tree](buffers: Tree, row: Array) -> Tree:
    """Return `read_element(buffers, row)`, for `buffers` that may have shape (n_rows, width)."""

    def read_row(buffer: Array) -> Array:
        width = buffer.shape[-1]
        if buffer.ndim != 2 or width > MAX_UNROLLED_ROW or isinstance(row, LaneIndex):
            return read_element(buffer, row)
        flat, start = buffer.ravel(), row * width
        return tree_stack(read_element(flat, start + column) for column in range(width))

    return jax.tree.map(read_row, buffers)


def gather_elements[Tree](buffers: Tree, indices: Array) -> Tree:
    """Return `buffer[indices]` for each of the 1-D `buffers`. `indices` may have any shape."""
    if indices.ndim == 1 and len(indices) <= MAX_UNROLLED_GATHER:
        return tree_stack(read_element(buffers, index) for index in indices)
    read = partial(read_element, buffers)
    for _ in indices.shape:
        read = jax.vmap(read)
    return read(indices)
