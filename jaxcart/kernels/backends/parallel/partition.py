"""The stable partition of many columns of keys at once.

Each key gets its new row index, which also tells its side: rows of left children are numbered below
`n_left`, and dropped rows get `DISCARD_INDEX`. A running count of each side's keys then gives every
key its new position, and one scatter moves them all.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.parallel.lanes import (
    compute_running_count,
    gather_entries,
    run_static_loop,
    scatter_entries,
)
from jaxcart.kernels.primitives.loops import DISCARD_INDEX
from jaxcart.kernels.primitives.sort_keys import (
    RowPermutation,
    SortedColumns,
    get_key_rank,
    get_key_row,
    pack_key,
)


def partition_in_batches(
    columns: SortedColumns,
    permutation: RowPermutation,
    n_lanes: int,
    n_batches: int,
    batch_size: int,
) -> SortedColumns:
    """Return `columns` with the rows renumbered by `permutation`, and grouped by child node.

    Each of the `n_batches` iterations works on arrays of shape (batch_size, n_lanes). Together they
    must cover `columns.n_columns` columns, and `n_lanes` must cover a column's keys.
    """
    rotated = columns.rotate_slots()
    index_dtype = np.int32 if len(columns.keys) < 2**31 else np.int64
    positions = jnp.arange(n_lanes, dtype=index_dtype)

    def get_column_layout(column: Array) -> Array:
        """Return the vector (source offset, key count, target offset, left key count)."""
        n_keys = jnp.where(column < columns.n_columns, permutation.n_before, 0)
        fields = columns.get_offset(column), n_keys, rotated.get_offset(column), permutation.n_left
        return lax.select_n(jnp.arange(4), *(jnp.full(4, field, index_dtype) for field in fields))

    def partition_batch(batch_index: Array, keys: Array) -> Array:
        batch_columns = batch_index * batch_size + jnp.arange(batch_size)
        layouts = lax.optimization_barrier(jax.vmap(get_column_layout)(batch_columns))
        source, n_keys, target, n_left = jnp.split(layouts, 4, axis=1)
        old_keys = gather_entries(keys, source + positions)
        rows = jnp.where(
            positions < n_keys,
            gather_entries(permutation.destination, get_key_row(old_keys)),
            DISCARD_INDEX,
        )
        new_keys = lax.optimization_barrier(
            pack_key(get_key_rank(old_keys), rows.astype(np.uint32))
        )
        rows = new_keys.astype(np.int32)
        is_left, is_right = (rows != DISCARD_INDEX) & (rows < n_left), rows >= n_left
        left_counts, right_counts = compute_running_count(jnp.stack([is_left, is_right]))
        indices = target + jnp.where(is_left, left_counts, n_left + right_counts) - 1
        indices = jnp.where(rows != DISCARD_INDEX, indices, DISCARD_INDEX)
        return scatter_entries(indices, keys, new_keys)

    return rotated._replace(keys=run_static_loop(n_batches, partition_batch, columns.keys))
