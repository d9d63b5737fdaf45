"""The stable partition of one column of keys, in a native loop.

One pass reads the keys in order and gives each its new row index. That index also tells the side:
rows of left children are numbered below `n_left`, and dropped rows get `DISCARD_INDEX`. The key is
then appended at the left or at the right *cursor*, so each side keeps its order.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import (
    fori_loop,
    mask_index,
    prevent_fusion,
    write_element_inline,
)
from jaxcart.kernels.primitives.sort_keys import (
    PARTITION_CHUNK_SIZE,
    RowPermutation,
    get_key_rank,
    get_key_row,
    pack_key,
)

type _Carry = tuple[Array, Array, Array]  # the keys, the left cursor and the right cursor


def partition_column(
    keys: Array, source: Array, target: Array, permutation: RowPermutation
) -> Array:
    """Return `keys` with the column at offset `source` partitioned into the slot at `target`.

    `keys` is the flat buffer of a `SortedColumns`, and `permutation` renumbers its rows.
    """

    def partition_chunk(chunk_index: Array, carry: _Carry) -> _Carry:
        start = source + chunk_index * PARTITION_CHUNK_SIZE
        chunk = _read_renumbered_chunk(carry[0], permutation.destination, start)
        # Each key gets a separate call. Fused together, they take 1.5 times as many instructions.
        for index in range(PARTITION_CHUNK_SIZE):
            carry = prevent_fusion(partial(_append_key, index))(carry, chunk, permutation.n_left)
        return carry

    stop = source + permutation.n_before
    keys = _pad_last_chunk(keys, stop, jnp.int64(len(permutation.destination) - 1))
    n_chunks = lax.div(
        permutation.n_before + PARTITION_CHUNK_SIZE - 1, np.int64(PARTITION_CHUNK_SIZE)
    )
    return fori_loop(0, n_chunks, partition_chunk, (keys, target, target + permutation.n_left))[0]


@prevent_fusion
def _pad_last_chunk(keys: Array, stop: Array, spare_row: Array) -> Array:
    """Return `keys` padded from a column's `stop` on with keys of `spare_row`, which is dropped."""
    padding = jnp.full(PARTITION_CHUNK_SIZE - 1, pack_key(0, spare_row))
    return lax.dynamic_update_slice_in_dim(keys, padding, stop, 0)


@prevent_fusion
def _read_renumbered_chunk(keys: Array, destination: Array, start: Array) -> Array:
    """Return the chunk of `keys` at `start`, with each row replaced by `destination[row]`."""
    chunk = lax.dynamic_slice_in_dim(keys, start.astype(np.uint64), PARTITION_CHUNK_SIZE)
    # Slices, not a gather: under a caller's `jit`, XLA may give a gather to its thread pool and
    # then fail to link the native function.
    new_rows = jnp.concatenate(
        [
            lax.dynamic_slice(destination, [row], [1], allow_negative_indices=False)
            for row in mask_index(destination, get_key_row(chunk))
        ]
    )
    return pack_key(get_key_rank(chunk), new_rows.astype(np.uint32))


def _append_key(index: int, carry: _Carry, chunk: Array, n_left: Array) -> _Carry:
    """Write `chunk[index]` at the cursor of its side, and advance that cursor.

    A dropped key has the row -1, which is neither left as an unsigned integer nor right as a signed
    one. It is written at the right cursor, which does not advance. So the loop has no branch for
    the processor to mispredict.
    """
    (keys, left_cursor, right_cursor), key = carry, chunk[index]
    is_left = key.astype(np.uint32) < n_left.astype(np.uint32)
    is_right = key.astype(np.int32) >= n_left.astype(np.int32)
    keys = write_element_inline(keys, lax.select(is_left, left_cursor, right_cursor), key)
    return keys, left_cursor + is_left, right_cursor + is_right
