"""The host code that calls the level-wise growth kernels.

- `LevelwiseDriver` keeps the trees' buffers on the devices between calls, so that the host can act
  after any level. It supports every option.
- `steps.grow_tree` runs all the levels in one call, which saves passing some 200 buffers in and
  out. That is a fifth of a boosting iteration on 60,000 rows and four features. `fetch_tables`
  reads its result.
"""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.growth.transfer import fetch_prefix
from jaxcart.kernels.growth import allocation, steps
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.splitters.interface import (
    BestSplit,
    BlockWorkspace,
    KernelConfig,
    WorkspaceSizes,
)
from jaxcart.kernels.state import CategoryTable, NodeTable
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import put_on_device
from jaxcart.runtime.threads import map_threads


class HostCounts(NamedTuple):
    """The kernels' `GrowthCounts`, copied to the host."""

    depth: int  # of the next level
    n_nodes: int
    n_frontier_nodes: int  # the nodes of the newest level that may be split
    n_categories: int


def fetch_tables(tables: steps.GrownTables) -> tuple[NodeTable, CategoryTable | None]:
    """Wait for the kernel call that returned `tables`, and return their used parts on the host."""
    nodes = fetch_prefix(tables.nodes, int(np.asarray(tables.n_nodes)))
    if tables.categories is None:
        return nodes, None
    return nodes, fetch_prefix(tables.categories[0], int(np.asarray(tables.categories[1])))


class LevelwiseDriver:
    """A batch of trees in the middle of growth, with a workspace for each of the feature `blocks`.

    The kernels update `state` and the workspaces in place: each call consumes its arguments.
    """

    def __init__(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        inputs: GrowthInputs,
        blocks: list[PreparedBlock],
    ) -> None:
        self.config, self.blocks = config, blocks
        self.counts = HostCounts(0, 0, 1, 0)  # no node exists yet, but the roots are to be split
        self._is_multi_device = len({block.device for block in blocks}) > 1
        self._categories: list[CategoryTable] = []
        root_config = config.fit_to_roots(int(np.sum(inputs.n_included)))
        inputs = put_on_device(inputs, blocks[0].device)
        self.state, *first_buffers = allocation.initialize_growth(
            config, sizes, inputs, blocks[0].columns
        )
        other_buffers = [
            allocation.allocate_workspace(
                config, sizes, self._copy_to_block(block, self.state), block.columns
            )
            for block in blocks[1:]
        ]
        self._workspaces, self._best_splits = map(list, zip(first_buffers, *other_buffers))
        if root_config != config:
            self._drop_zero_weight_rows()
            self._shrink_buffers(root_config)

    @property
    def n_active_rows(self) -> int:
        """The number of rows in the newest level, or 0 if growth has ended."""
        return int(self.state.permutation.n_after) if self.counts.n_frontier_nodes else 0

    def add_levels(self, n_levels: int, min_decrease: AnyArray) -> None:
        """Add at least one level and at most `n_levels`, and update `counts`.

        A node is split only if that decreases the scaled impurity by `min_decrease`.
        """
        if len(self.blocks) == 1:
            max_levels = np.int64(self.config.splitter.count_levels(*self.counts[:2]) + n_levels)
            self.state, self._workspaces[0], self._best_splits[0] = steps.grow_levels(
                self.config,
                (self.blocks[0].features, min_decrease, max_levels),
                (self.state, self._workspaces[0], self._best_splits[0]),
            )
        else:
            self._add_multi_block_level(min_decrease)
        self.counts = HostCounts(*map(int, map(np.asarray, self.state.counts)))
        shrink_threshold = self.config.backend.shrink_threshold
        if shrink_threshold and 0 < self.n_active_rows <= shrink_threshold:
            self._shrink_buffers(self.config.shrink_to_fit(self.n_active_rows))
        if self.counts.n_categories >= self.state.max_categories:
            self._drain_categories()

    def fetch_splits(self) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
        """Return each node's parent, left child's row count and impurity decrease."""
        location, split = self.state.nodes.location, self.state.nodes.split
        fields = location.parent, split.n_left, split.impurity_decrease
        return fetch_prefix(fields, self.counts.n_nodes)

    def compute_root_decreases(self) -> NDArray[np.float64]:
        """Return the impurity decrease of each split of the root, after exactly one level.

        The shape is (feature, position in the sorted column), with -inf where no split is valid.
        """
        gains = []
        for block, workspace in zip(self.blocks, self._workspaces):
            state, first = self._copy_to_block(block, self.state), int(block.features.first_feature)
            for feature in range(first, first + int(block.features.n_features)):
                arguments = state, block.features, workspace, feature
                buffer = np.full(state.capacity, -np.inf)
                gains.append(steps.compute_root_gains(self.config, arguments, buffer))
        return np.stack(gains) * np.asarray(fetch_prefix(self.state.frontier.weight_fraction, 1))

    def release_workspaces(self) -> None:
        """Free the buffers that only further levels would need."""
        self._workspaces.clear()

    def fetch_result(self) -> tuple[NodeTable, CategoryTable | None]:
        """Return the nodes and the splits' categories on the host."""
        categories = None
        if self.state.categories is not None:
            self._drain_categories()
            categories = CategoryTable._make(map(np.concatenate, zip(*self._categories)))
        return fetch_prefix(self.state.nodes, self.counts.n_nodes), categories

    def _copy_to_block[T](self, block: PreparedBlock, arrays: T) -> T:
        """Return the pytree `arrays` on the device of `block`."""
        return jax.device_put(arrays, block.device) if self._is_multi_device else arrays

    def _add_multi_block_level(self, min_decrease: AnyArray) -> None:
        """Add one level: search the blocks concurrently, then let each apply the splits it won."""
        config, blocks = self.config, self.blocks
        state = steps.compute_node_statistics(
            config,
            (blocks[0].features.monotonic, min_decrease),
            self._copy_to_block(blocks[0], self.state),
        )

        def search_block(index: int) -> tuple[BlockWorkspace, BestSplit]:
            workspace, best_split = steps.find_best_splits(
                config,
                (self._copy_to_block(blocks[index], state), blocks[index].features),
                (self._workspaces[index], self._best_splits[index]),
            )
            # Wait, so that this thread counts as busy for as long as its kernel runs.
            best_split.gain.block_until_ready()
            return workspace, best_split

        if int(state.counts.n_frontier_nodes):
            results = map_threads(search_block, range(len(blocks)), len(blocks))
            self._workspaces, self._best_splits = map(list, zip(*results))
            for index, block in enumerate(blocks):
                best_splits = self._best_splits[index:] + self._best_splits[:index]  # its own first
                state, self._workspaces[index] = steps.apply_splits(
                    config,
                    (block.features, self._copy_to_block(block, best_splits), min_decrease),
                    (self._copy_to_block(block, state), self._workspaces[index]),
                )
        self.state = state

    def _drop_zero_weight_rows(self) -> None:
        """Remove the rows that are in no root, such as those outside a bootstrap sample."""
        state = self.state
        for index, (block, workspace) in enumerate(zip(self.blocks, self._workspaces)):
            block_state = self._copy_to_block(block, state)
            changes, columns = steps.drop_zero_weight_rows(
                self.config, block_state, workspace.columns
            )
            self.state = block_state._replace(**changes)
            self._workspaces[index] = workspace._replace(columns=columns)

    def _shrink_buffers(self, config: KernelConfig) -> None:
        """Move to the smaller buffers of `config`, since idle lanes cost as much as busy ones."""
        self.config, state = config, self.state
        for index, (block, old_workspace) in enumerate(zip(self.blocks, self._workspaces)):
            self.state, workspace, self._best_splits[index] = allocation.shrink_buffers(
                self.config, self._copy_to_block(block, state)
            )
            self._workspaces[index] = self.config.splitter.restore_columns(workspace, old_workspace)

    def _drain_categories(self) -> None:
        """Move the categories of the splits so far to the host, and empty the device's table."""
        categories = fetch_prefix(self.state.categories, self.counts.n_categories)
        self._categories.append(jax.tree.map(np.copy, categories))
        counts = self.state.counts
        zero = put_on_device(np.int64(0), counts.n_categories.device)
        self.state = self.state._replace(counts=counts._replace(n_categories=zero))
