"""Size limits, and the size classes of the kernels' buffers.

A compiled kernel has fixed array shapes, so each new buffer size costs a compilation. Sizes are
therefore rounded up to a few capacities, which are far apart for small buffers, where padding is
cheap, and closer together for large ones.
"""

# Twice as many nodes must have 32-bit indices, and a fixed-point limb holds a sum of 2**31 terms.
MAX_ROWS = 2**29
MAX_FEATURES = 2**26  # a feature index and a second index must fit in the 53 bits of a float64
MAX_SPARSE_ENTRIES = 2**31 - 1  # twice as many codes must have unsigned 32-bit indices
SMALL_NODE_CAPACITY = 2**14  # for trees whose limits guarantee at most this many nodes


def check_size_limits(n_rows: int, n_features: int, n_entries: int = 0) -> None:
    """Raise `ValueError` if `n_rows`, `n_features` or a sparse X's `n_entries` is too large."""
    for size, limit, axis in [
        (n_rows, MAX_ROWS, "rows"),
        (n_features, MAX_FEATURES, "features"),
        (n_entries, MAX_SPARSE_ENTRIES, "stored entries"),
    ]:
        if size > limit:
            raise ValueError(f"X has {size:,} {axis}, and the limit is {limit:,}.")


def round_up_capacity(size: int, min_capacity: int, coarse_until: int) -> int:
    """Return the smallest capacity that holds `size` elements.

    Capacities start at `min_capacity`. They grow by a factor of 4 up to `coarse_until`, by 2 up to
    16 times that, and then by at most 1.25. Unused capacity is allocated and cleared once, but a
    CPU kernel never scans it.
    """
    capacity = min_capacity
    while capacity < size:
        capacity *= 4 if capacity < coarse_until else 2
    step = capacity // 8 if capacity > 16 * coarse_until else capacity
    return max(min_capacity, -(-size // step) * step)


def get_row_capacity(n_rows: int) -> int:
    """Return the length of a per-row buffer for `n_rows` rows and one spare element.

    Up to 2**12 rows, the padding takes less time than the Python overhead of a fit.
    """
    return 2**8 if n_rows < 2**8 else round_up_capacity(n_rows + 1, 2**12, 2**14)


def get_key_capacity(n_keys: int) -> int:
    """Return the length of a buffer for `n_keys` sort keys, one for each row of each column.

    Small capacities grow by a factor of 4, like the row capacity, so the two tend to change
    together, which saves compilations.
    """
    if n_keys <= 2**20:
        return 2**13 if n_keys <= 2**13 else round_up_capacity(n_keys, 2**16, 2**20)
    return round_up_capacity(n_keys, 2**20, 2**19)


def get_feature_capacity(n_features: int) -> int:
    """Return the length of a per-feature buffer for `n_features` features."""
    return round_up_capacity(n_features, 2**9, 2**15)


def get_node_capacity(row_capacity: int, max_leaves: int) -> int:
    """Return the length of a per-node buffer, given `row_capacity` and the bound `max_leaves`."""
    # For a smaller `row_capacity`, the saving does not justify another compilation.
    is_small = 2 * max_leaves <= SMALL_NODE_CAPACITY < row_capacity
    return SMALL_NODE_CAPACITY if is_small else 2 * row_capacity


def get_async_node_capacity(node_capacity: int, max_leaves: int) -> int:
    """Return the capacity that replaces `node_capacity` when boosting grows trees asynchronously.

    Boosting clears the node buffers in every iteration, so a smaller size class is worth its
    compilation if `max_leaves` allows it.
    """
    return 2**10 if max_leaves <= 2**8 else node_capacity


def get_histogram_capacity(n_features: int) -> int:
    """Return the size of one node's histograms, as a number of features with 8-bit bin codes.

    The features with 16-bit codes together take the space of 32 beyond `n_features`.
    """
    return round_up_capacity(n_features + 2**5, 2**6, 2**6)


def get_histogram_pool_capacity(histogram_capacity: int, row_capacity: int) -> int:
    """Return the size of the pool that keeps several nodes' histograms, for subtraction.

    The unit is that of `histogram_capacity`. The pool holds at least two nodes, and grows with
    `row_capacity`.
    """
    return max(2 * histogram_capacity, min(2**12, 1 << (row_capacity - 1).bit_length() - 7))
