"""Asynchronous growth of a sequence of regression trees on one matrix.

The next boosting iteration needs only each row's leaf and the leaves' values, and the kernel gives
both. Boosting therefore starts the next tree first, and assembles earlier ones on the host while
that kernel runs. Assembling a small tree is mostly the overhead of NumPy calls, so it assembles
many at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.assemble import get_depth_first_order
from jaxcart.growth.assembler import TreeAssembler
from jaxcart.growth.features.deduplication import has_many_duplicates
from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.job import GrowthJob
from jaxcart.growth.targets import TargetBatch, TargetGroup, group_targets, ldexp, scale_weights
from jaxcart.growth.transfer import fetch_elements, fetch_prefix
from jaxcart.kernels.growth import steps
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.growth.leaf_means import TargetFunction
from jaxcart.kernels.growth.packed_nodes import PackedNodes
from jaxcart.kernels.splitters import HistogramSplitter
from jaxcart.kernels.state import CategoryTable
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.capacities import get_async_node_capacity
from jaxcart.runtime.devices import get_default_device
from jaxcart.tree.structure import Tree


class NodeValues(NamedTuple):
    """What boosting needs of a tree to continue: an entry for each node, in any fixed order."""

    value: NDArray[np.float64]
    weight: NDArray[np.float64]
    is_leaf: NDArray[np.bool_]
    leaf_mean: AnyArray | None = None  # of the driver's `leaf_function`, if it has one


class UnassembledTree(NamedTuple):
    """A grown tree's tables on the host, in level order and in the scaled units of `targets`."""

    nodes: PackedNodes
    categories: CategoryTable | None
    targets: TargetBatch  # without its row-sized arrays

    @np.errstate(over="ignore", under="ignore")
    def get_node_values(self) -> NodeValues:
        """Return each node's mean target and weight in the caller's units, and which are leaves."""
        (_, statistics, split, _), scaled = self.nodes.to_table(), self.targets.scaled
        return NodeValues(
            ldexp(np.asarray(statistics.value)[:, 0, 0], -scaled.y_exponent[0]),
            ldexp(np.asarray(statistics.weight), -scaled.weight_exponent[0]),
            np.asarray(split.n_left) == 0,
            self.nodes.leaf_means,
        )


class PendingTree(NamedTuple):
    """A tree that may still be growing."""

    result: steps.PackedTree
    targets: TargetBatch
    n_rows: int

    def fetch_tree(self) -> tuple[UnassembledTree, NDArray[np.int64]]:
        """Wait for the tree, and return it with each row's leaf, unspecified at zero weights."""
        nodes, categories = self.result.nodes.fetch_nodes(), None
        if self.result.categories is not None:
            table, n_categories = self.result.categories
            categories = jax.tree.map(np.copy, fetch_prefix(table, int(np.asarray(n_categories))))
        leaves = np.asarray(self.result.leaves)[: self.n_rows].view(np.int64)
        return UnassembledTree(nodes, categories, self.targets), leaves


def assemble_trees(
    trees: Sequence[UnassembledTree], X: NumpyArray, params: Hyperparameters
) -> list[tuple[Tree, NDArray[np.intp]]]:
    """Return each of `trees` as a depth-first `Tree`, with the level-order index of its nodes.

    They grew on `X` with `params`. `len(trees) * len(X)` must be below 2**31.
    """
    node_counts = [tree.nodes.floats.shape[1] for tree in trees]
    roots = np.cumsum([0, *node_counts]).tolist()
    concatenate = partial(np.concatenate, axis=-1)
    nodes = PackedNodes(*map(concatenate, zip(*(tree.nodes for tree in trees)))).to_table()
    offsets = np.asarray(nodes.location.offset)
    offsets += np.repeat(np.arange(len(trees)) * len(X), node_counts)  # as in a batch of trees
    categories = None
    if tables := [tree.categories for tree in trees if tree.categories is not None]:
        tables = [table._replace(node=table.node + root) for table, root in zip(tables, roots)]
        categories = CategoryTable._make(map(concatenate, zip(*tables)))
    targets = TargetBatch.concatenate_batches([tree.targets for tree in trees])
    assembler = TreeAssembler(X.shape, np.ones(1, np.intp), targets, params)
    assembled = assembler.assemble_batch(nodes, categories, partial(fetch_elements, X), 1)
    order = get_depth_first_order(offsets, range(len(trees) * len(X)))
    return [
        (tree, order[root:stop] - root) for tree, root, stop in zip(assembled, roots, roots[1:])
    ]


class _PreparedWeight(NamedTuple):
    """The kernel's inputs for one array of weights. Each tree replaces their targets and seed."""

    weight: AnyArray | None
    targets: TargetBatch
    inputs: GrowthInputs


class AsyncDriver:
    """Starts regression trees like the one of `job` and `group`.

    `job` must follow an "async" strategy. `weight` is the tree's own array of weights, or None. If
    `sample_hashes` from `hash_row_sample` are given, the driver declines targets that are better
    deduplicated. With a `leaf_function` of the targets, each tree also has its mean in each leaf.
    """

    def __init__(
        self,
        job: GrowthJob,
        group: TargetGroup,
        weight: AnyArray | None,
        block: PreparedBlock,
        sample_hashes: NDArray[np.uint64] | None,
        leaf_function: TargetFunction | None,
    ) -> None:
        self._n_rows, self._job, self._sample_hashes = job.layout.n_rows, job, sample_hashes
        self._leaf_function = leaf_function
        max_leaves = job.params.get_max_grown_leaves(self._n_rows, job.is_best_first)
        node_capacity = get_async_node_capacity(job.config.node_capacity, max_leaves)
        self._config = replace(job.config, node_capacity=node_capacity)
        self._device = None if block.device is get_default_device() else block.device
        # A call takes 8 µs for each NumPy argument, and there are some forty: convert them once.
        targets = group.scale_targets()
        inputs, self._features = jax.device_put(
            (self._create_inputs(targets), block.features), self._device
        )
        self._prepared = [_PreparedWeight(weight, targets, inputs)]
        # The kernel's largest buffer, by thread index and by whether the rows are weighted.
        self._histograms: dict[tuple[int, bool], jax.Array] = {}

    def prepare_weight(self, weight: AnyArray | None) -> _PreparedWeight | None:
        """Return the inputs for `weight`, or None if it needs another split evaluator.

        The results for the last two arrays are kept, so a caller can prepare the next while it
        waits for a tree.
        """
        for prepared in self._prepared:
            if prepared.weight is weight:
                return prepared
        last = self._prepared[-1]
        (group,) = group_targets([np.zeros((1, 1))], [weight], self._job.params, None)
        if group.weight is None or group.evaluator != last.targets.evaluator:
            return None
        scaled = scale_weights(group.evaluator, group.is_weighted, group.weight)
        targets, last_scaled = TargetBatch(group.evaluator, scaled), last.targets.scaled
        has_same_limits = group.is_weighted == (last_scaled.weight is not None) and (
            scaled.n_nonzero_weight_rows[0] == last_scaled.n_nonzero_weight_rows[0]
        )
        inputs = last.inputs if has_same_limits else self._create_inputs(targets)
        per_row: dict[str, Any] = {
            "weight": scaled.weight,
            "is_included": scaled.has_nonzero_weight,
        }
        inputs = inputs._replace(**per_row)
        prepared = _PreparedWeight(weight, targets, inputs)
        self._prepared = [last, prepared]
        return prepared

    def start_tree(
        self,
        y: AnyArray,
        weight: AnyArray | None,
        params: Hyperparameters,
        seed: int,
        thread_index: int = 0,
    ) -> PendingTree | None:
        """Start growing the tree of `TreeSpec(y, weight, params, seed)`, and do not wait for it.

        `params` may differ from the job's only in `l2_fraction`. Concurrent calls must differ in
        `thread_index`. Returns None if `weight` needs another split evaluator, or if deduplication
        would be faster for `y`. That is rare, so it is checked while the kernel is already running.
        """
        if (prepared := self.prepare_weight(weight)) is None:
            return None
        y = np.asarray(y)
        targets, inputs = prepared.targets.replace_y(y), prepared.inputs
        inputs = inputs._replace(y=targets.scaled.y, seed=cast(jax.Array, np.int64(seed)))
        if params is not self._job.params:
            l2_fraction = cast(jax.Array, np.float64(params.l2_fraction))
            inputs = inputs._replace(limits=inputs.limits._replace(l2_fraction=l2_fraction or None))
        min_decrease = params.min_impurity_decrease
        min_decrease = min_decrease and float(targets.scale_impurity(min_decrease)[0])
        key = thread_index, inputs.weight is not None
        histograms = self._histograms.pop(key, None)
        result, self._histograms[key] = steps.grow_tree_with_leaf_indices(
            self._config,
            self._job.workspace_sizes,
            self._leaf_function,
            inputs,
            self._features,
            np.array([min_decrease, math.ldexp(1, -int(targets.scaled.y_exponent[0]))]),
            self._allocate_histograms(key[1]) if histograms is None else histograms,
        )
        if has_many_duplicates(self._sample_hashes, y):
            return None
        return PendingTree(result, targets.drop_rows(), self._n_rows)

    def _create_inputs(self, targets: TargetBatch) -> GrowthInputs:
        """Return the kernel's inputs for `targets`, with a seed of 0."""
        return self._job.create_inputs(targets, np.zeros(1, np.int64), None, range(self._n_rows))

    def _allocate_histograms(self, is_weighted: bool) -> jax.Array:
        """Return a histogram buffer for the kernel, on rows that have weights if `is_weighted`."""
        splitter, job = cast(HistogramSplitter, self._config.splitter), self._job
        shape = splitter.get_histogram_shape(
            self._config, job.workspace_sizes, job.row_capacity, is_weighted
        )
        return jax.device_put(np.zeros(shape, np.int64), self._device, may_alias=False)
