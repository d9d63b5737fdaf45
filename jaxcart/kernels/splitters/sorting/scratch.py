"""The scratch buffers that a scan of one column writes to, and where they come from.

A backend that scans one column at a time reuses the workspace's buffers. One that scans many
columns at once needs a separate copy for each. `ScratchPolicy` hides that difference.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.backends import Backend, Segment
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import PyTree, tree_zeros_like
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.categorical.ordering import CategoryGroups
from jaxcart.kernels.splitters.sorting.state import SortingWorkspace


class ScanScratch(NamedTuple):
    """The buffers for ordering and scoring one column. A plain presorted scan needs none."""

    keys: Array | None  # for sorting rows or reordering categories
    evaluator: PyTree  # see `SortingWorkspace.evaluator_scratch`
    groups: CategoryGroups | None


class ScratchPolicy(ABC):
    """A way to provide the `ScanScratch` of a kernel."""

    @abstractmethod
    def acquire_scratch(self, workspace: SortingWorkspace, n_keys: int) -> ScanScratch:
        """Return scratch buffers that can hold at least `n_keys` keys."""

    @abstractmethod
    def release_scratch(
        self, workspace: SortingWorkspace, scratch: ScanScratch
    ) -> SortingWorkspace:
        """Return `workspace` with any buffers that `scratch` has borrowed from it."""

    @abstractmethod
    def get_column_keys(self, columns: SortedColumns, scratch: ScanScratch) -> Array:
        """Return the latest version of `columns.keys`. Reading an older one makes XLA copy it."""

    @abstractmethod
    def stage_column(
        self, segment: Segment, columns: SortedColumns, offset: Array, keys: Array, capacity: int
    ) -> tuple[Array, Array, Array]:
        """Make the `segment` of the column at `offset` available in the scratch buffer `keys`.

        Returns that buffer, the column's offset in it, and the offset of a spare column.
        `capacity` is the row capacity.
        """


class SharedScratchPolicy(ScratchPolicy):
    """The scratch buffers are the workspace's own, and `keys` is the buffer of its columns."""

    def acquire_scratch(self, workspace: SortingWorkspace, n_keys: int) -> ScanScratch:
        return ScanScratch(workspace.columns.keys, workspace.evaluator_scratch, workspace.groups)

    def release_scratch(
        self, workspace: SortingWorkspace, scratch: ScanScratch
    ) -> SortingWorkspace:
        columns = workspace.columns._replace(keys=self.get_column_keys(workspace.columns, scratch))
        return workspace._replace(
            columns=columns, evaluator_scratch=scratch.evaluator, groups=scratch.groups
        )

    def get_column_keys(self, columns: SortedColumns, scratch: ScanScratch) -> Array:
        return columns.keys if scratch.keys is None else scratch.keys

    def stage_column(
        self, segment: Segment, columns: SortedColumns, offset: Array, keys: Array, capacity: int
    ) -> tuple[Array, Array, Array]:
        return keys, offset, columns.get_offset(columns.n_columns)


class PrivateScratchPolicy(ScratchPolicy):
    """The scratch buffers are temporary, and the backend copies them for each column."""

    def acquire_scratch(self, workspace: SortingWorkspace, n_keys: int) -> ScanScratch:
        keys = jnp.zeros(n_keys, np.uint64)
        return ScanScratch(keys, workspace.evaluator_scratch, tree_zeros_like(workspace.groups))

    def release_scratch(
        self, workspace: SortingWorkspace, scratch: ScanScratch
    ) -> SortingWorkspace:
        return workspace

    def get_column_keys(self, columns: SortedColumns, scratch: ScanScratch) -> Array:
        return columns.keys

    def stage_column(
        self, segment: Segment, columns: SortedColumns, offset: Array, keys: Array, capacity: int
    ) -> tuple[Array, Array, Array]:
        keys = segment.write_entries(
            keys, lambda position: (position, read_element(columns.keys, offset + position))
        )
        return keys, jnp.int64(0), jnp.int64(capacity)


def get_scratch_policy(backend: Backend) -> ScratchPolicy:
    """Return the policy that `backend` requires."""
    return SharedScratchPolicy() if backend.shares_scratch else PrivateScratchPolicy()
