"""The host side of depth-first growth: its coded features, its reusable buffers, and its calls."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.growth import assemble
from jaxcart.growth.batching import get_max_depth_first_batch_size
from jaxcart.growth.features.coding import CodedMatrix, code_dense_matrix, code_sparse_matrix
from jaxcart.growth.job import GrowthJob
from jaxcart.growth.splitter_selection import MAX_DEPTH_FIRST_SUMS
from jaxcart.growth.strategy import MAX_CPU_CALL_ELEMENTS
from jaxcart.growth.targets import pad_rows
from jaxcart.growth.transfer import fetch_prefix
from jaxcart.kernels.depth_first.allocation import allocate_state
from jaxcart.kernels.depth_first.chunks import N_LANES
from jaxcart.kernels.depth_first.grow import grow_nodes
from jaxcart.kernels.depth_first.state import DepthFirstConfig, DepthFirstCounts, DepthFirstState
from jaxcart.kernels.depth_first.visit import DepthFirstArguments
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.state import CategoryTable, FeatureBlock
from jaxcart.runtime.arrays import AnyArray, NumpyArray, pad_to_capacity
from jaxcart.runtime.cancellation import CancellationToken
from jaxcart.runtime.capacities import get_feature_capacity, get_node_capacity, get_row_capacity
from jaxcart.runtime.devices import Device, put_on_device
from jaxcart.runtime.memory import require_memory

# Bins with at most this many sums are allocated for 2**16 ranks, so that most matrices of one row
# capacity share a compilation.
MAX_CHEAP_BIN_SUMS = 8


def _count_sums(job: GrowthJob) -> int:
    """Return about how many int64 sums a bin of `job` holds."""
    evaluator = job.search_config.evaluator
    return evaluator.n_limbs * math.prod(evaluator.value_shape)


def _get_row_capacity(job: GrowthJob) -> int:
    """Return the length of the buffers that hold the rows of one tree of `job`."""
    return get_row_capacity(job.layout.n_rows + N_LANES - 1)


def _count_tree_slots(job: GrowthJob) -> int:
    """Return the number of trees to allocate for, so that a fit's batches share one compilation."""
    if job.n_trees > 1 or (
        job.params.is_forest_member and _count_sums(job) <= MAX_DEPTH_FIRST_SUMS
    ):
        return max(job.n_trees, get_max_depth_first_batch_size(job.layout.n_rows))
    return 1


def _get_node_capacity(job: GrowthJob) -> int:
    """Return the length of the node table for `job`."""
    n_trees, n_rows = _count_tree_slots(job), job.layout.n_rows
    max_leaves = n_trees * job.params.get_max_grown_leaves(n_rows)
    return get_node_capacity(get_row_capacity(n_trees * n_rows), max_leaves)


def _pad_batch(
    job: GrowthJob, inputs: GrowthInputs, min_decrease: AnyArray
) -> tuple[GrowthInputs, AnyArray]:
    """Return `inputs` and `min_decrease` in the shapes of a full batch, if `job` may be one."""
    if (n_slots := _count_tree_slots(job)) == 1:
        return inputs, min_decrease

    def pad_trees(values: AnyArray) -> NumpyArray:
        values = np.atleast_1d(values)[: job.n_trees]
        return pad_to_capacity(values, get_feature_capacity(n_slots), values.dtype)

    capacity, limits = get_row_capacity(n_slots * job.layout.n_rows), inputs.limits
    per_row = {name: getattr(inputs, name) for name in ("y", "weight", "is_included")}
    if len(inputs.is_included) < capacity:
        inputs = inputs._replace(**jax.tree.map(partial(pad_rows, capacity=capacity), per_row))
    per_tree = {
        "min_samples_split": limits.min_samples_split,
        "min_samples_leaf": limits.min_samples_leaf,
    }
    per_root = {"n_included": inputs.n_included, "seed": inputs.seed}
    limits = limits._replace(**jax.tree.map(pad_trees, per_tree))
    inputs = inputs._replace(limits=limits, **jax.tree.map(pad_trees, per_root))
    return inputs, pad_trees(min_decrease)


def _get_code_capacity(job: GrowthJob, max_ranks: int) -> int:
    """Return the number of bins for `job`, on features of at most `max_ranks` ranks."""
    is_cheap = max_ranks and _count_sums(job) <= MAX_CHEAP_BIN_SUMS
    n_codes = max(max_ranks + 1, min(2**16, _get_row_capacity(job)) if is_cheap else 2**8)
    return 1 << (n_codes - 1).bit_length()


class DepthFirstDriver:
    """Grows trees on the dense or sparse `X`, on the CPU `device`. Its methods are thread-safe.

    It codes the features once, and keeps each finished batch's buffers for the next one. Allocating
    and clearing them would take as long as growing a small tree.
    """

    def __init__(
        self,
        X: NumpyArray | sparse.csr_array,
        categorical: NDArray[np.bool_] | None,
        device: Device,
        n_threads: int,
        cancellation: CancellationToken,
    ) -> None:
        self._X, self._categorical, self._device = X, categorical, device
        self._n_threads, self._cancellation = n_threads, cancellation
        self._matrices: dict[bool, CodedMatrix] = {}  # by `has_random_thresholds`
        self._free_states: dict[object, list[DepthFirstState]] = defaultdict(list)
        self._lock = threading.Lock()

    def estimate_memory(self, job: GrowthJob) -> tuple[float, float]:
        """Return the bytes of the coded features with their temporaries, and of growing `job`.

        The bins are counted in full only after `prepare_features`.
        """
        X, config, evaluator = self._X, job.search_config, job.search_config.evaluator
        code_bytes = 8 if config.has_random_thresholds else 12  # a rank, and at most one value
        n_codes = X.shape[0] * (X.shape[1] + (N_LANES - 1) * config.has_random_thresholds)
        feature_bytes = 60 * X.nnz if isinstance(X, sparse.sparray) else code_bytes * n_codes
        matrix, n_sums = self._matrices.get(config.has_random_thresholds), _count_sums(job)
        n_bins = _get_code_capacity(job, matrix.max_ranks if matrix else 0)
        bin_bytes = (16 + 32 * config.has_categorical_features) * (n_sums + 3)
        is_one_class_output = evaluator.n_classes is not None and evaluator.n_outputs == 1
        row_bytes = 140 + 16 * evaluator.n_outputs + 8 * (1 if is_one_class_output else n_sums)
        node_bytes = 150 + 16 * math.prod(evaluator.value_shape)
        row_capacity, node_capacity = _get_row_capacity(job), _get_node_capacity(job)
        task_bytes = (
            n_bins * bin_bytes
            + row_capacity * row_bytes
            + node_capacity * node_bytes
            + (3 * X.nnz if isinstance(X, sparse.sparray) else 0)
        )
        return feature_bytes, job.n_subtree_tasks * task_bytes

    def prepare_features(self, job: GrowthJob) -> None:
        """Code the features for `job` unless that is done. Raise MemoryError if it cannot fit."""
        is_random, (n_rows, n_features) = job.search_config.has_random_thresholds, self._X.shape
        task = f"growing a tree on {n_rows:,} rows and {n_features:,} features"
        with self._lock:
            self._cancellation.raise_if_cancelled()
            if is_random in self._matrices:
                return
            require_memory(sum(self.estimate_memory(job)), task, self._device)
            is_ranked = np.full(n_features, not is_random)
            is_ranked |= self._categorical is not None and self._categorical
            if isinstance(self._X, sparse.sparray):
                matrix = code_sparse_matrix(self._X, is_ranked)
            else:
                samples_features = job.search_config.samples_features
                matrix = code_dense_matrix(self._X, is_ranked, samples_features, self._n_threads)
            self._matrices[is_random] = matrix
            require_memory(self.estimate_memory(job)[1], task, self._device)

    def grow_subtree(
        self,
        job: GrowthJob,
        inputs: GrowthInputs,
        min_decrease: AnyArray,
        extract_subtree: Callable[..., assemble.Subtree],
    ) -> assemble.Subtree:
        """Grow the nodes of one of the tasks of `job`, after `prepare_features`.

        Returns `extract_subtree(nodes, categories, read_values)`, which must copy what it keeps.
        Splits must decrease the scaled impurity by `min_decrease`.
        """
        matrix, params = self._matrices[job.search_config.has_random_thresholds], job.params
        config, n_features = self._create_config(job, matrix), self._X.shape[1]
        inputs, min_decrease = _pad_batch(job, inputs, min_decrease)
        flags = (
            None if flags is None else pad_to_capacity(flags, config.feature_capacity, np.int8)
            for flags in (self._categorical, params.monotonic_cst)
        )
        arguments = DepthFirstArguments._make(
            (
                inputs,
                FeatureBlock._make((*np.array([0, n_features]), matrix.features, *flags, None)),
                min_decrease,
                np.int64((params.max_leaf_nodes or 1) - 1),
                np.True_,
                np.int64(MAX_CPU_CALL_ELEMENTS // (1 + _count_sums(job) // MAX_CHEAP_BIN_SUMS)),
            )
        )
        arguments = put_on_device(arguments, self._device)
        with self._lock:
            free_states = self._free_states[config, inputs.weight is None]
            state = free_states.pop() if free_states else None
        if state is None:
            state = allocate_state(config, arguments.inputs)

        category_parts = []
        while True:
            state = grow_nodes(config, arguments, state)
            counts = DepthFirstCounts._make(np.asarray(count).item() for count in state.counts)
            n_nodes, n_categories = int(counts.n_nodes), int(counts.n_categories)
            has_nodes = int(np.asarray(state.pending.size)) > 0
            self._cancellation.raise_if_cancelled()
            if state.categories is not None:
                category_parts.append(
                    jax.tree.map(np.copy, fetch_prefix(state.categories, n_categories))
                )
            if counts.tree == job.n_trees - 1 and not has_nodes:
                break
            arguments = arguments._replace(is_new_batch=put_on_device(np.False_, self._device))

        categories = None
        if category_parts:
            categories = CategoryTable._make(map(np.concatenate, zip(*category_parts)))
        nodes = fetch_prefix(state.nodes, n_nodes)
        subtree = extract_subtree(nodes, categories, matrix.decode_values)
        del nodes  # a view would stop the next call from updating the buffers in place
        free_states.append(state)
        return subtree

    def _create_config(self, job: GrowthJob, matrix: CodedMatrix) -> DepthFirstConfig:
        """Return the static argument of the kernels for `job` on `matrix`."""
        search_config = replace(job.search_config, node_capacity=_get_node_capacity(job))
        return DepthFirstConfig(
            **vars(search_config),
            row_capacity=_get_row_capacity(job),
            code_capacity=_get_code_capacity(job, matrix.max_ranks),
            feature_capacity=get_feature_capacity(self._X.shape[1] + 1),
            float_code_dtype=matrix.float_code_dtype,
            is_sparse=isinstance(self._X, sparse.sparray),
            entry_capacity=matrix.entry_capacity,
            is_best_first=job.params.max_leaf_nodes is not None,
        )
