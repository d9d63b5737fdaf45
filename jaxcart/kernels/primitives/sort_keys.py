"""Sort keys, and the buffer that holds a sorted column of them for each feature.

A *key* is a uint64 with the *rank* of a feature value in its high 32 bits and the value's row in
its low 32 bits. Ranks are integers that order and equate exactly as the float64 values do, so the
split search never reads the values. A *position* is an index into a column of keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.runtime.capacities import MAX_ROWS

if TYPE_CHECKING:
    from jaxtyping import Int32, Int64, UInt64

RANK_BITS = 32

# The ranks of a missing value. A feature with missing values has two columns: one with them last,
# and one with them first. Splitting the former sends them right and splitting the latter sends them
# left, so both directions are searched and no criterion needs to handle missing values.
MISSING_FIRST_RANK = 0
MISSING_LAST_RANK = 2**RANK_BITS - 1

# The bits of a row, a position, or a count of rows. The splitters pack one into the low bits of an
# int64, below a difference of two ranks or a 32-bit sum, so both must fit beside the sign bit.
ROW_BITS = MAX_ROWS.bit_length()
ROW_MASK = 2**ROW_BITS - 1
assert ROW_BITS + RANK_BITS < 63, "MAX_ROWS is too large to pack a row beside a rank"

# The sequential partition reads this many keys at once, so each column has as many spare elements.
# Four at a time take 2.5 ns per key, and one takes 4.6 ns. Sixteen would add 0.3 s of compilation.
PARTITION_CHUNK_SIZE = 4

_RANK_SHIFT = np.uint64(64 - RANK_BITS)


def pack_key(rank: ArrayLike, row: ArrayLike) -> Array:
    """Return the uint64 key of `rank` and `row`, which must both be in `[0, 2**32)`."""
    high, low = (lax.convert_element_type(half, np.uint64) for half in (rank, row))
    return lax.bitwise_or(lax.shift_left(high, _RANK_SHIFT), low)


def get_key_rank(key: Array) -> Array:
    """Return the rank of `key`, as an int64."""
    return lax.convert_element_type(lax.shift_right_logical(key, _RANK_SHIFT), np.int64)


def get_key_row(key: Array) -> Array:
    """Return the row of `key`, as an int64."""
    return lax.convert_element_type(lax.convert_element_type(key, np.uint32), np.int64)


def move_missing_first(rank: Array, condition: ArrayLike) -> Array:
    """Return `rank`, or MISSING_FIRST_RANK if it is MISSING_LAST_RANK and `condition` holds."""
    return jnp.where((rank == MISSING_LAST_RANK) & condition, MISSING_FIRST_RANK, rank)


def to_sortable_bits(values: Array) -> Array:
    """Return unsigned integers that order as the float `values` do, with NaN as the maximum.

    XLA flushes subnormal floats to zero before it compares them. These integers keep them distinct.
    """
    unsigned = np.dtype(f"u{values.dtype.itemsize}").type
    sign_bit = unsigned(1 << 8 * values.dtype.itemsize - 1)
    bits = lax.bitcast_convert_type(values, unsigned)
    sortable = lax.select(bits < sign_bit, bits + sign_bit, -bits)  # 0.0 and -0.0 give `sign_bit`
    return lax.select(values == values, sortable, lax.full_like(bits, ~unsigned(0)))


class SortedColumns(NamedTuple):
    """Columns of keys in one flat buffer. Each is grouped by node, and sorted within each node.

    `keys` is a ring of `n_columns + 1` slots of `stride` elements, and column 0 is in slot
    `first_slot`. A partition moves each column into the slot before it, which the previous column
    has just left. It therefore needs one spare slot, not a second buffer.
    """

    keys: UInt64[Array, " _"]
    stride: Int64[Array, ""]
    n_columns: Int64[Array, ""]
    first_slot: Int64[Array, ""]

    def get_offset(self, column: ArrayLike) -> Array:
        """Return the index in `keys` where `column` starts. Column `n_columns` is the spare."""
        slot = self.first_slot + column
        return lax.select(slot > self.n_columns, slot - self.n_columns - 1, slot) * self.stride

    def rotate_slots(self) -> SortedColumns:
        """Return the layout after a partition, with every column one slot earlier. No key moves."""
        first_slot = lax.select(self.first_slot == 0, self.n_columns, self.first_slot - 1)
        return self._replace(first_slot=first_slot)


class RowPermutation(NamedTuple):
    """How the rows are renumbered after the splits of one level.

    The rows of all left children come first, then those of all right children, each in their
    previous order. Rows in leaves are dropped. A node's rows thus have the same range of indices as
    its positions in every column, which keeps the gathers of a small node within the CPU's cache.
    """

    # The new index of each old row. `DISCARD_INDEX` for a dropped row, and in the last element.
    destination: Int32[Array, " row"]
    n_before: Int64[Array, ""]  # the number of rows before the level's splits
    n_left: Int64[Array, ""]  # the number of rows in left children
    n_after: Int64[Array, ""]  # the number of rows in all children
