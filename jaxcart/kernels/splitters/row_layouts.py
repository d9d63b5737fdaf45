"""The two ways to keep each node's rows contiguous in `GrowthState.rows` as nodes are split."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.backends import Backend
from jaxcart.kernels.backends.interface import Write
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import tree_zeros_like
from jaxcart.kernels.primitives.sort_keys import RowPermutation
from jaxcart.kernels.state import DROPPED, LEFT, RIGHT, GrowthState


class RowLayout(ABC):
    """A rule for where the rows of a node's children are stored, and when they are moved."""

    @abstractmethod
    def allocate_rows(self, state: GrowthState) -> GrowthState:
        """Return the initial `state` with the buffers that this layout needs."""

    @abstractmethod
    def get_child_start(
        self,
        state: GrowthState,
        frontier_index: Array,
        offset_in_parent: Array,
        n_preceding_rows: Array,
    ) -> Array:
        """Return the index of the first row of a child of the node at `frontier_index`.

        `offset_in_parent` is 0 for a left child, and the left child's size for a right child.
        `n_preceding_rows` counts the rows of all earlier nodes in the child's level.
        """

    @abstractmethod
    def move_rows(
        self,
        backend: Backend,
        state: GrowthState,
        n_splits: Array,
        n_new_nodes: Array,
        n_child_rows: Array,
    ) -> GrowthState:
        """Return `state` with each row in the segment of its node in the new level.

        The node table already has the locations of the `n_new_nodes` nodes, after the first
        `state.counts.n_nodes` entries. For the roots, `n_splits` and `n_child_rows` are 0.
        """


class CompactRowLayout(RowLayout):
    """One stable partition of all rows per level, for either backend.

    `Splitter.apply_splits` only sets `GrowthState.side`. The rows of all left children then move to
    the front, those of all right children follow, and those of leaves are dropped.
    `GrowthState.permutation` records the move, so that sorted columns can repeat it.
    """

    def allocate_rows(self, state: GrowthState) -> GrowthState:
        return state._replace(moved_rows=tree_zeros_like(state.rows))

    def get_child_start(
        self,
        state: GrowthState,
        frontier_index: Array,
        offset_in_parent: Array,
        n_preceding_rows: Array,
    ) -> Array:
        return n_preceding_rows

    def move_rows(
        self,
        backend: Backend,
        state: GrowthState,
        n_splits: Array,
        n_new_nodes: Array,
        n_child_rows: Array,
    ) -> GrowthState:
        first_node, location = state.counts.n_nodes, state.nodes.location
        n_before = state.permutation.n_after
        last_node = lax.max(first_node + n_new_nodes - 1, first_node)
        last_start, last_size = read_element((location.start, location.size), last_node)
        n_after = lax.sign(n_new_nodes) * (last_start + last_size)
        first_right_start = read_element(location.start, first_node + n_splits)
        n_left = lax.select(n_splits > 0, first_right_start, n_after)

        def count_sides(row: Array) -> tuple[Array, Array]:
            side = read_element(state.side, row)
            return side & LEFT, (side & RIGHT) >> 1

        def write_row(row: Array, counts: tuple[Array, Array]) -> list[Write]:
            side = read_element(state.side, row)
            # A dropped row has side 0, and so gets destination -1, which is DISCARD_INDEX.
            destination = jnp.where(side == RIGHT, n_left + counts[1], side * counts[0]) - 1
            return [(destination, read_element(state.rows, row)), (row, destination)]

        n_scanned = backend.get_pass_size(n_left < n_before, n_before)
        buffers = [state.moved_rows, state.permutation.destination]
        scan = backend.run_on_range(
            n_scanned,
            state.capacity,
            lambda segment: segment.scan_prefix_sums(count_sides, write=write_row, buffers=buffers),
        )
        moved_rows, destination = scan.buffers
        # This equals n_after. Depending on the scan's result makes XLA clear `side` after the scan
        # has read it, instead of copying it.
        n_cleared = lax.max(scan.total[0], n_after)
        return state._replace(
            rows=backend.assign_rows(state.rows, moved_rows, lax.min(n_scanned, n_after)),
            moved_rows=moved_rows,
            side=backend.assign_rows(state.side, jnp.int8(DROPPED), n_cleared),
            permutation=RowPermutation(destination, n_before, n_left, n_after),
        )


class DoubleBufferedRowLayout(RowLayout):
    """A partition of each node's rows when it is split, for the sequential backend.

    The row buffers have two halves. `Splitter.apply_splits` copies a node's rows to the same range
    of the other half, those of the left child first. The rows of a leaf are never overwritten.
    """

    def allocate_rows(self, state: GrowthState) -> GrowthState:
        rows = jax.tree.map(lambda half: jnp.concatenate([half, half]), state.rows)
        rows = rows._replace(origin=state.limits.create_row_origins(2 * state.capacity))
        permutation = state.permutation._replace(destination=None)  # type: ignore[arg-type]
        return state._replace(rows=rows, permutation=permutation)

    def get_child_start(
        self,
        state: GrowthState,
        frontier_index: Array,
        offset_in_parent: Array,
        n_preceding_rows: Array,
    ) -> Array:
        parent_start = read_element(state.frontier.start, frontier_index)
        return get_index_in_other_half(state.capacity, parent_start) + offset_in_parent

    def move_rows(
        self,
        backend: Backend,
        state: GrowthState,
        n_splits: Array,
        n_new_nodes: Array,
        n_child_rows: Array,
    ) -> GrowthState:
        """Drop the zero-weight rows of the roots. In other levels, the rows are already moved."""

        def keep_if_included(
            row: Array, carry: tuple[TrainingRows, Array]
        ) -> tuple[TrainingRows, Array]:
            rows, n_kept = carry
            rows = write_element(rows, n_kept, read_element(rows, row))
            return rows, n_kept + read_element(state.side, row)  # LEFT is 1, and DROPPED is 0

        is_root_level, location = state.counts.depth == 0, state.nodes.location
        last_root = state.limits.n_trees - 1
        last_start, last_size = read_element((location.start, location.size), last_root)
        n_included, n_before = last_start + last_size, state.permutation.n_before
        n_scanned = n_before * (is_root_level & (n_included < n_before))
        rows, _ = fori_loop(0, n_scanned, keep_if_included, (state.rows, jnp.int64(0)))
        n_after = jnp.where(is_root_level, n_included, n_child_rows)
        return state._replace(rows=rows, permutation=state.permutation._replace(n_after=n_after))


def get_index_in_other_half(capacity: int, row: Array) -> Array:
    """Return the index that corresponds to `row` in the other half of 2 × `capacity` rows."""
    return row + jnp.where(row < capacity, capacity, -capacity)
