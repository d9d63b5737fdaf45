"""The buffers of the splitters that scan sorted rows.

A *column* is an array of sort keys, each of which packs a row's rank in one feature with the row's
index. Within each node's segment, the keys are sorted by rank.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import PARTITION_CHUNK_SIZE, SortedColumns
from jaxcart.kernels.splitters.categorical.ordering import CategoryGroups
from jaxcart.kernels.state import GrowthLimits

if TYPE_CHECKING:
    from jaxtyping import Float64, Int32


class SortingTables(Protocol):
    """The part of `FeatureBlock.tables` that both sorting splitters have."""

    @property
    def stride(self) -> Array:
        """The distance between two features in a flat (feature, row of X) table."""

    @property
    def values(self) -> Array | None:
        """Such a table of the float64 feature values, only with random thresholds."""


class SortingWorkspace(NamedTuple):
    """The mutable buffers of one feature block."""

    columns: SortedColumns  # with `NodeSortSplitter`, only a buffer to sort in
    # The best gain of each frontier node and candidate column: see `Segment.fill_gain_table`.
    gains: Float64[Array, " gain"]
    evaluator_scratch: PyTree  # the `SplitEvaluator` defines its type
    groups: CategoryGroups | None  # only with categorical features


class BestGain(NamedTuple):
    """The result of searching one feature block."""

    gain: Float64[Array, " frontier"]
    # With feature sampling, the result of `NodeSearch.find_first_varying_draw`.
    first_draw: Int32[Array, " frontier"] | None


def tile_columns(
    columns: SortedColumns, limits: GrowthLimits, n_keys: int, *, is_per_tree: bool
) -> SortedColumns:
    """Return columns for a batch of trees, in a buffer of `n_keys` keys.

    Each result column has `limits.n_rows` keys for each tree, whose row indices are shifted to that
    tree's rows. All trees get the same `columns`, unless `is_per_tree`: the buffer then holds
    `columns.n_columns` columns for each tree in turn.
    """
    stride = limits.n_rows * limits.n_trees + PARTITION_CHUNK_SIZE
    indices = lax.iota(np.uint32 if n_keys < 2**32 else np.uint64, n_keys)
    column, position = jnp.divmod(indices, stride.astype(indices.dtype))
    tree, position_in_tree = jnp.divmod(position, limits.n_rows.astype(indices.dtype))
    source_column = column + is_per_tree * tree * columns.n_columns
    keys = columns.keys.at[source_column * columns.stride + position_in_tree].get(mode="clip")
    return columns._replace(keys=keys + (position - position_in_tree), stride=stride)
