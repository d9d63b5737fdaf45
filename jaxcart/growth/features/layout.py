"""The division of the features into blocks, each of which one thread or device searches."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.primitives.sort_keys import PARTITION_CHUNK_SIZE, SortedColumns
from jaxcart.kernels.state import FeatureBlock
from jaxcart.runtime.capacities import get_key_capacity
from jaxcart.runtime.devices import Device


class PreparedBlock(NamedTuple):
    """One block's features as the kernels read them: sorted, ranked or binned."""

    device: Device
    columns: SortedColumns | None  # only for the presorted splitter
    features: FeatureBlock


@dataclass(frozen=True)
class BlockLayout:
    """The features of each block, and the sizes of a block's buffers.

    A block's buffer holds one *column* of `n_rows` keys or ranks for each feature. If the columns
    are presorted, a feature with missing values also has a *missing-first column*. Its first column
    lists those values last, so that scanning both tries them on each side of every threshold.
    """

    n_rows: int
    has_missing_values: NDArray[np.bool_]  # by feature
    boundaries: list[int]  # block b has the features boundaries[b]:boundaries[b + 1]
    is_presorted: bool

    @classmethod
    def create(
        cls, n_rows: int, has_missing_values: NDArray[np.bool_], n_blocks: int, is_presorted: bool
    ) -> "BlockLayout":
        """Divide the features into at most `n_blocks` blocks of about equal column counts."""
        n_features, cumulative_columns = len(has_missing_values), np.cumsum(1 + has_missing_values)
        n_blocks, boundaries = min(n_blocks, n_features), [0]
        for block_index in range(1, n_blocks):
            n_columns_before = block_index * cumulative_columns[-1] / n_blocks
            balanced = int(cumulative_columns.searchsorted(n_columns_before, "right"))
            # Every block needs at least one feature.
            earliest, latest = boundaries[-1] + 1, n_features - (n_blocks - block_index)
            boundaries.append(min(max(balanced, earliest), latest))
        return cls(n_rows, has_missing_values, [*boundaries, n_features], is_presorted)

    @property
    def n_features(self) -> int:
        """The number of features in all the blocks."""
        return len(self.has_missing_values)

    @property
    def n_blocks(self) -> int:
        """The number of blocks."""
        return len(self.boundaries) - 1

    @property
    def feature_ranges(self) -> list[slice]:
        """The features of each block."""
        return [slice(*ends) for ends in pairwise(self.boundaries)]

    @property
    def stride(self) -> int:
        """The distance from one column to the next, with the padding that a partition overruns."""
        return self.n_rows + PARTITION_CHUNK_SIZE

    @property
    def max_block_features(self) -> int:
        """The largest number of features in a block."""
        return max(stop - start for start, stop in pairwise(self.boundaries))

    @cached_property
    def max_block_columns(self) -> int:
        """The largest number of columns in a block."""
        return max(
            features.stop - features.start + len(self.get_missing_first_features(features))
            for features in self.feature_ranges
        )

    @cached_property
    def buffer_capacity(self) -> int:
        """The length of a block's buffer of keys or ranks."""
        return self.get_batch_capacity(1)

    def get_batch_capacity(self, n_trees: int) -> int:
        """Return the length of a buffer that holds a block's keys once for each of `n_trees`."""
        n_slots = self.max_block_columns + 1  # a partition needs one spare column
        return get_key_capacity(n_slots * (n_trees * self.n_rows + PARTITION_CHUNK_SIZE))

    def get_missing_first_features(self, features: slice) -> NDArray[np.intp]:
        """Return the indices within the block `features` that have a missing-first column.

        Those columns follow the first columns of all the block's features, in this order.
        """
        return np.flatnonzero(self.has_missing_values[features] & self.is_presorted)
