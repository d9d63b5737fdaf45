"""Best-first growth with histograms, which applies only the splits that `max_leaf_nodes` keeps.

Here a *level* is the two children of one node. They are created and searched as usual, and then
join a queue. The queued split with the largest impurity decrease is applied, and its node becomes
the frontier from which the next level is created. Of decreases that tie within `TOLERANCE`, the
leftmost is applied first, as in `growth.best_first.select_best_splits`.

After an approximate search, a split's exact decrease is known only once the node's rows are
partitioned. So a node enters the queue with an upper bound, and is partitioned when that bound ties
with the largest. A split is applied when it and all that tie with it are exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import SequentialSegment, update_maximum
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.primitives.loops import fori_loop, read_element, run_if, write_element
from jaxcart.kernels.primitives.pytrees import allocate_buffers
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.histogram.partition import SplitRecords, partition_node, record_split
from jaxcart.kernels.splitters.histogram.pool import retain_slots
from jaxcart.kernels.splitters.histogram.splitter import HistogramSplitter
from jaxcart.kernels.splitters.histogram.state import (
    BestBinnedSplit,
    BinnedFeatures,
    HistogramWorkspace,
    QueuedNode,
    SplitQueue,
)
from jaxcart.kernels.splitters.interface import KernelConfig, WorkspaceSizes
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.state import FeatureBlock, FrontierNode, GrowthState
from jaxcart.runtime.floats import TOLERANCE

# Each split scans the queue, which takes a tenth of the time of the searches at this leaf count.
MAX_BEST_FIRST_LEAVES = 2**9
QUEUE_CAPACITY = 2 * MAX_BEST_FIRST_LEAVES
NO_NODE = QUEUE_CAPACITY - 1  # a tree has at most this many nodes, so the entry is never queued


@dataclass(frozen=True)
class BestFirstSplitter(HistogramSplitter):
    """Grows one tree of up to `MAX_BEST_FIRST_LEAVES` leaves, by one split per level."""

    def count_levels[Count: (Array, int)](self, depth: Count, n_nodes: Count) -> Count:
        """Count the root, and each pair of children."""
        return (n_nodes + 1) >> 1

    def get_pool_capacity(self, n_histograms: int, row_capacity: int) -> int:
        """Leave room for the histograms of the queued nodes of all depths."""
        return 2 * super().get_pool_capacity(n_histograms, row_capacity)

    def allocate_workspace(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        state: GrowthState,
        columns: SortedColumns | None,
    ) -> tuple[HistogramWorkspace, BestBinnedSplit]:
        workspace, best = super().allocate_workspace(config, sizes, state, columns)
        node = QueuedNode(read_element(state.frontier, 0), best, jnp.int32(0))
        nodes, splits = allocate_buffers(QUEUE_CAPACITY, (node, read_element(state.nodes.split, 0)))
        queue = SplitQueue(nodes, splits, jnp.full(QUEUE_CAPACITY, -np.inf, np.float64))
        return workspace._replace(queue=queue), best

    def apply_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        workspace: HistogramWorkspace,
        features: FeatureBlock[BinnedFeatures],
        block_results: Sequence[BestBinnedSplit],
        min_decrease: Array,
    ) -> tuple[GrowthState, HistogramWorkspace]:
        """Queue the frontier's nodes, apply the best queued split, and make its node the frontier.

        The frontier is left empty if the tree is complete.
        """
        assert workspace.queue is not None
        tree = _BestFirstTree(config, state, features, min_decrease)
        queue = tree.queue_frontier(workspace.queue, block_results[0])
        node, queue, rows = tree.find_next_node(queue)

        (frontier_node, best, depth), split = read_element((queue.nodes, queue.splits), node)
        record = partial(record_split, tree.create_search(frontier_node), best, split, rows)
        records = run_if(node != NO_NODE, record, SplitRecords.from_state(state))
        queue = queue._replace(decreases=write_element(queue.decreases, node, -np.inf))
        pool = workspace.pool and retain_slots(workspace.pool, *tree.get_parent_segment(), depth)
        state = records.store_in_state(state._replace(rows=rows))

        # The children of the last split need no search.
        max_depth = state.limits.max_depth * (tree.n_remaining_splits > 1)
        has_split = node != NO_NODE
        counts = state.counts._replace(
            depth=jnp.where(has_split, depth, state.counts.depth),
            n_frontier_nodes=has_split.astype(np.int64),
        )
        state = state._replace(
            limits=state.limits._replace(max_depth=max_depth),
            counts=counts,
            frontier=write_element(state.frontier, jnp.int64(0), frontier_node),
        )
        return state, workspace._replace(pool=pool, queue=queue)


@dataclass(frozen=True)
class _BestFirstTree:
    """A tree whose newest level has been searched. Splits must reach `min_decrease`."""

    config: KernelConfig
    state: GrowthState
    features: FeatureBlock[BinnedFeatures]
    min_decrease: Array

    @property
    def n_remaining_splits(self) -> Array:
        """The number of further splits that `max_leaf_nodes` allows."""
        assert self.state.limits.max_leaves is not None
        return self.state.limits.max_leaves - ((self.state.counts.n_nodes + 1) >> 1)

    def create_search(self, node: FrontierNode) -> NodeSearch[BinnedFeatures]:
        """Return the search of `node`, which need not be in the frontier."""
        segment = SequentialSegment(node.node, node.start, node.size)
        return NodeSearch(self.config, self.state, self.features, segment, node)

    def get_parent_segment(self) -> tuple[Array, Array]:
        """Return the start and size of the newest level's parent. For the root, the size is 0."""
        location, last_node = self.state.nodes.location, self.state.counts.n_nodes - 1
        parent = read_element(location.parent, last_node)
        start, size = read_element((location.start, location.size), parent)
        return start, size * (last_node > 0)

    def queue_frontier(self, queue: SplitQueue, results: BestBinnedSplit) -> SplitQueue:
        """Return `queue` with the frontier's nodes, whose searches gave `results`."""

        def queue_node(index: Array, queue: SplitQueue) -> SplitQueue:
            node, best = read_element((self.state.frontier, results), index)
            max_gain = jnp.where(best.gain == np.inf, best.selected.gain, best.gain)
            search = self.create_search(node)
            decrease, is_sufficient = search.compute_impurity_decrease(max_gain, self.min_decrease)
            entry = QueuedNode(node, best, self.state.counts.depth)
            nodes, decreases = write_element(
                (queue.nodes, queue.decreases),
                node.node,
                (entry, jnp.where(is_sufficient, decrease, -np.inf)),
            )
            return queue._replace(nodes=nodes, decreases=decreases)

        return fori_loop(0, self.state.counts.n_frontier_nodes, queue_node, queue)

    def find_next_node(self, queue: SplitQueue) -> tuple[Array, SplitQueue, TrainingRows]:
        """Return the node to split, or `NO_NODE`, and the updated `queue` and rows.

        The node's rows are partitioned, and `queue.splits` has its record.
        """

        def is_inexact(carry: tuple[Array, SplitQueue, TrainingRows]) -> Array:
            node, queue, _ = carry
            return (node != NO_NODE) & (read_element(queue.splits.n_left, node) == 0)

        def compute_exact_decrease(
            carry: tuple[Array, SplitQueue, TrainingRows],
        ) -> tuple[Array, SplitQueue, TrainingRows]:
            node, queue, rows = carry
            frontier_node, best, _ = read_element(queue.nodes, node)
            search = self.create_search(frontier_node)
            rows, split, is_sufficient = partition_node(search, best, self.min_decrease, rows)
            decrease = jnp.where(is_sufficient, split.impurity_decrease, -np.inf)
            splits, decreases = write_element(
                (queue.splits, queue.decreases), node, (split, decrease)
            )
            queue = queue._replace(splits=splits, decreases=decreases)
            return self._select_node(queue), queue, rows

        initial = self._select_node(queue), queue, self.state.rows
        return lax.while_loop(is_inexact, compute_exact_decrease, initial)

    def _select_node(self, queue: SplitQueue) -> Array:
        """Return the leftmost node of `queue` that ties with the best, or else `NO_NODE`.

        Nodes whose decrease is only an upper bound come first.
        """

        def update_max_decrease(node: Array, max_decrease: Array) -> Array:
            return update_maximum(read_element(queue.decreases, node), max_decrease)

        def update_min_key(node: Array, min_key: Array) -> Array:
            decrease, n_left, offset = read_element(
                (queue.decreases, queue.splits.n_left, queue.nodes.frontier_node.offset), node
            )
            key = ((lax.sign(n_left) << 32) + offset) * QUEUE_CAPACITY + node
            is_tied = decrease >= max_decrease * (1 - TOLERANCE)
            return jnp.where(is_tied, lax.min(key, min_key), min_key)

        n_nodes = self.state.counts.n_nodes * (self.n_remaining_splits > 0)
        max_decrease = fori_loop(0, n_nodes, update_max_decrease, jnp.float64(0))
        no_key = jnp.int64(np.iinfo(np.int64).max)  # whose low bits are `NO_NODE`
        return fori_loop(0, n_nodes, update_min_key, no_key) & QUEUE_CAPACITY - 1
