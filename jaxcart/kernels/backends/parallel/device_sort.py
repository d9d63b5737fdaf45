"""The initial sort of the features in XLA, for an accelerator or inside a traced function."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.backends.parallel.lanes import compute_running_count, sort_with_indices
from jaxcart.kernels.primitives.sort_keys import (
    MISSING_FIRST_RANK,
    MISSING_LAST_RANK,
    PARTITION_CHUNK_SIZE,
    get_key_rank,
    get_key_row,
    pack_key,
    to_sortable_bits,
)


@cached_jit(static_argnames=["capacity", "batch_size", "by_row"])
def sort_on_device(
    X: Array,
    features: Array,
    is_missing_first: Array,
    *,
    capacity: int,
    batch_size: int,
    by_row: bool,
) -> Array:
    """Sort columns of `X`, of shape (n_rows, n_features), and return them in one flat buffer.

    Column i holds feature `features[i]`, with its missing values first if `is_missing_first[i]` and
    else last. It has `n_rows + PARTITION_CHUNK_SIZE` elements: the uint64 keys in sorted order or,
    if `by_row` is true, the uint32 rank of each row. The buffer is padded to `capacity` elements.
    `batch_size` columns are sorted at a time, which limits the memory.
    """

    def sort_column(column: tuple[Array, Array]) -> Array:
        feature, is_missing_first = column
        # NaN has the maximum bits, so adding 1 wraps it to 0 and keeps the order of the rest.
        bits = to_sortable_bits(X[:, feature]) + is_missing_first.astype(np.uint8)
        bits, rows = sort_with_indices(bits)
        # Leading NaNs are not counted, so a value has the same rank in both of a feature's columns.
        is_new_value = (bits != jnp.roll(bits, 1)) & (bits != 0)
        ranks = compute_running_count(is_new_value).astype(np.uint32) + 1
        ranks = jnp.where(~bits == 0, np.uint32(MISSING_LAST_RANK), ranks)
        keys = pack_key(jnp.where(bits == 0, np.uint32(MISSING_FIRST_RANK), ranks), rows)
        if by_row:
            row_ranks = jnp.zeros(len(X) + PARTITION_CHUNK_SIZE, np.uint32)
            return row_ranks.at[get_key_row(keys)].set(get_key_rank(keys).astype(np.uint32))
        return jnp.pad(keys, (0, PARTITION_CHUNK_SIZE))

    buffer = lax.map(sort_column, (features, is_missing_first), batch_size=batch_size).ravel()
    return jnp.pad(buffer, (0, capacity - len(buffer)))
