"""Grouping the stored entries of one node's rows by feature, with a counting sort on a CPU.

This takes time for the node's own entries only. Reading a column of the whole matrix also takes
time for the entries of all other nodes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element

if TYPE_CHECKING:
    from jaxtyping import Int32, Int64

ABSENT_ENTRY = -1  # the index of a buffer's spare last element, which can stand for zero
_LOW_HALF = 2**32 - 1


class SparseRows(NamedTuple):
    """The positions of the nonzero entries of a matrix, by row, as in SciPy's CSR format."""

    row_starts: Int64[Array, " row"]
    features: Int32[Array, " entry"]  # ascending within each row

    def get_entry_range(self, origin: Array) -> tuple[Array, Array]:
        """Return the start and the stop of the entries of the matrix's row `origin`."""
        return read_element(self.row_starts, origin), read_element(self.row_starts, origin + 1)

    def find_entry(self, origin: Array, feature: Array) -> Array:
        """Return the index of the entry for the row `origin` and `feature`, or `ABSENT_ENTRY`."""

        def halve_range(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            start, length = bounds
            middle = start + (length >> 1)
            start = lax.select(read_element(self.features, middle) <= feature, middle, start)
            return start, length - (length >> 1)

        start, stop = self.get_entry_range(origin)
        entry, _ = lax.while_loop(lambda bounds: bounds[1] > 1, halve_range, (start, stop - start))
        is_stored = (start < stop) & (read_element(self.features, entry) == feature)
        return jnp.where(is_stored, entry, ABSENT_ENTRY)


class NodeColumns(NamedTuple):
    """The entries of one node, grouped by feature. The same buffers serve node after node."""

    items: Int64[Array, " entry"]  # `entry << 32 | index of the row in the node`
    ranges: Int64[Array, " feature"]  # in `items`: `start << 32 | count`, or 0 for no entries
    features: Int32[Array, " feature"]  # those that have entries, in no particular order
    n_features: Int64[Array, ""]

    @classmethod
    def allocate(cls, entry_capacity: int, feature_capacity: int) -> NodeColumns:
        """Return buffers for `entry_capacity` entries and under `feature_capacity` features."""
        return cls(
            jnp.zeros(entry_capacity, np.int64),
            jnp.zeros(feature_capacity, np.int64),
            jnp.zeros(feature_capacity, np.int32),
            jnp.int64(0),
        )

    def get_item_range(self, feature: Array) -> tuple[Array, Array]:
        """Return the index in `items` of the first entry of `feature`, and its entry count."""
        item_range = read_element(self.ranges, feature)
        return item_range >> 32, item_range & _LOW_HALF


def transpose_rows(
    matrix: SparseRows, segment: Segment, origins: Array, columns: NodeColumns
) -> NodeColumns:
    """Return `columns` refilled with the entries of the rows in `segment`, which must fit there.

    `origins` maps a position of `segment` to its row of `matrix`.
    """

    def for_each_entry[Carry](visit: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
        def visit_row(row: Array, carry: Carry) -> Carry:
            start, stop = matrix.get_entry_range(read_element(origins, segment.start + row))
            return fori_loop(start, stop, lambda entry, carry: visit(row, entry, carry), carry)

        return fori_loop(0, segment.size, visit_row, carry)

    def clear_range(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        ranges, features = carry
        return write_element(ranges, read_element(features, index), 0), features

    def count_entry(
        _: Array, entry: Array, carry: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        (ranges, features, n_features), feature = carry, read_element(matrix.features, entry)
        count = read_element(ranges, feature)
        features = write_element(features, n_features, feature)
        return write_element(ranges, feature, count + 1), features, n_features + (count == 0)

    def reserve_range(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Set the range's start to its stop, from which `store_entry` counts down."""
        (ranges, stop), feature = carry, read_element(features, index)
        count = read_element(ranges, feature)
        return write_element(ranges, feature, stop + count << 32 | count), stop + count

    def store_entry(row: Array, entry: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (ranges, items), feature = carry, read_element(matrix.features, entry)
        item_range = read_element(ranges, feature) - 2**32
        items = write_element(items, item_range >> 32, entry << 32 | row)
        return write_element(ranges, feature, item_range), items

    zero, buffers = jnp.int64(0), (columns.ranges, columns.features)
    buffers = fori_loop(0, columns.n_features, clear_range, buffers)
    ranges, features, n_features = for_each_entry(count_entry, (*buffers, zero))
    ranges, _ = fori_loop(0, n_features, reserve_range, (ranges, zero))
    ranges, items = for_each_entry(store_entry, (ranges, columns.items))
    return NodeColumns(items, ranges, features, n_features)
