"""`TreeGrower`, which prepares a feature matrix once and grows any number of trees on it."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.growth import assemble
from jaxcart.growth.assembler import TreeAssembler
from jaxcart.growth.async_driver import AsyncDriver
from jaxcart.growth.batching import assign_batches
from jaxcart.growth.best_first import BestFirstGainBound
from jaxcart.growth.depth_first import DepthFirstDriver
from jaxcart.growth.divided_search import DividedSearchDriver
from jaxcart.growth.drivers import LevelwiseDriver, fetch_tables
from jaxcart.growth.feature_cache import FeatureCache
from jaxcart.growth.features import deduplication
from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.growth.features.sorting import sort_targets
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.job import GrowthJob
from jaxcart.growth.precompile import precompile_kernels
from jaxcart.growth.profile import DatasetProfile, find_missing_features
from jaxcart.growth.root_splits import evaluate_root_splits
from jaxcart.growth.strategy import (
    GrowthStrategy,
    Workload,
    can_batch_depth_first,
    can_grow_async,
    choose_backend,
    choose_batch_size,
    choose_strategy,
    get_overrides,
    record_strategy,
)
from jaxcart.growth.targets import TargetBatch, TargetGroup, group_targets
from jaxcart.growth.transfer import fetch_elements
from jaxcart.kernels.criteria import Criterion, create_split_evaluator
from jaxcart.kernels.growth import steps
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.growth.leaf_means import TargetFunction
from jaxcart.kernels.state import CategoryTable, NodeTable
from jaxcart.runtime.arrays import AnyArray, get_array_namespace
from jaxcart.runtime.cancellation import CancellationToken
from jaxcart.runtime.capacities import check_size_limits
from jaxcart.runtime.devices import Device, is_accelerator, put_on_device
from jaxcart.runtime.matrices import to_dense_matrix
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.structure import Tree

# Receives the depth of each finished level, and the fraction of the rows that are in leaves.
type ProgressCallback = Callable[[int, float], None]


class TreeSpec(NamedTuple):
    """One tree to grow. Its arrays may be on the grower's device."""

    y: AnyArray  # (row, output): targets, or class indices
    weight: AnyArray | None  # (row,); rows of weight 0 take no part
    params: Hyperparameters
    seed: int = 0


class TreeGrower:
    """Grows trees on the float32 or float64 matrix `X`. Its methods are thread-safe.

    A sparse `X` stays sparse on a CPU, and then uses only the first of `devices`.
    The features marked in `categorical` hold category codes. A single tree uses all of `devices`
    and up to `n_threads` threads. `is_reused` says that many trees will share the cost of preparing
    `X`, and `is_deduplicated` that its duplicate rows have been merged already. A grower that
    works for another shares its `cancellation` token.

    In each method, `n_classes` has an entry for each output, and is None for regression.
    """

    def __init__(
        self,
        X: AnyArray | sparse.csr_array,
        categorical: NDArray[np.bool_] | None = None,
        *,
        devices: Sequence[Device],
        n_threads: int = 1,
        is_reused: bool = False,
        is_deduplicated: bool = False,
        cancellation: CancellationToken | None = None,
    ) -> None:
        n_entries = X.nnz if isinstance(X, sparse.csr_array) else 0
        check_size_limits(X.shape[0], X.shape[1], n_entries)
        if categorical is not None and not categorical.any():
            categorical = None
        if choose_backend(devices, get_overrides()) == "parallel":
            X = to_dense_matrix(X)
        is_sparse = isinstance(X, sparse.csr_array)
        devices = devices[:1] if is_sparse else devices
        host_matrix = None if is_sparse or is_accelerator(devices[0]) else np.asarray(X)
        self.X, self.devices = X if host_matrix is None else host_matrix, tuple(devices)
        self.cancellation = cancellation or CancellationToken()
        self._n_threads, self._is_reused = n_threads, is_reused
        with use_kernel_settings():
            has_missing_values = find_missing_features(self.X)
        if categorical is not None:
            has_missing_values = has_missing_values & ~categorical
        self._profile = DatasetProfile(
            X.shape[0],
            has_missing_values,
            categorical,
            host_matrix,
            is_deduplicated,
            is_sparse,
            n_entries,
        )
        self._features = FeatureCache(
            self.X, categorical, self.devices, n_threads, self.cancellation
        )
        self._depth_first = DepthFirstDriver(
            self.X, categorical, self.devices[0], n_threads, self.cancellation
        )
        self._compilation_lock = threading.Lock()
        self._device_lock = threading.Lock()  # one batch may fill an accelerator's memory

    def grow_tree(
        self,
        y: AnyArray,
        weight: AnyArray | None,
        params: Hyperparameters,
        *,
        n_classes: Sequence[int] | None = None,
        seed: int = 0,
        progress: ProgressCallback | None = None,
    ) -> Tree:
        """Return the tree for `TreeSpec(y, weight, params, seed)`, and report to `progress`."""
        return self._grow_batch([TreeSpec(y, weight, params, seed)], n_classes, progress)[0]

    def grow_trees(
        self, specs: Sequence[TreeSpec], *, n_classes: Sequence[int] | None = None
    ) -> list[Tree]:
        """Return the tree that `grow_tree` gives for each of `specs`, growing them in batches."""
        keys = [(spec.params, spec.weight is None) for spec in specs]
        is_depth_first = self._can_batch_depth_first(specs[0], n_classes)
        # The caller has decided already whether a few trees justify a compilation.
        n_trees = None if is_depth_first else len(specs)
        overrides, params = get_overrides(), specs[0].params
        max_size = choose_batch_size(
            self._profile, params, self.devices, overrides, n_trees, is_depth_first
        )
        batches_few = is_depth_first or choose_backend(self.devices, overrides) == "parallel"
        trees: dict[int, Tree] = {}
        for indices in assign_batches(keys, max_size, batches_few):
            if len(indices) == 1:
                y, weight, params, seed = specs[indices[0]]
                batch = [self.grow_tree(y, weight, params, n_classes=n_classes, seed=seed)]
            else:
                batch = self._grow_batch([specs[index] for index in indices], n_classes, None)
            trees.update(zip(indices, batch))
        return [trees[index] for index in range(len(specs))]

    def choose_batch_size(
        self, spec: TreeSpec, n_trees: int, n_classes: Sequence[int] | None = None
    ) -> int:
        """Return how many of `n_trees` trees like `spec` to pass to `grow_trees` at a time."""
        is_depth_first = self._can_batch_depth_first(spec, n_classes)
        return choose_batch_size(
            self._profile, spec.params, self.devices, get_overrides(), n_trees, is_depth_first
        )

    @use_kernel_settings()
    def estimate_memory(
        self, spec: TreeSpec, n_classes: Sequence[int] | None = None
    ) -> tuple[float, float]:
        """Return the bytes that all trees like `spec` share, and the bytes that each one needs."""
        (group,) = group_targets([spec.y], [spec.weight], spec.params, n_classes)
        strategy = self._choose_strategy(spec.params, self._create_workload(group))
        job = self._create_job(spec.params, group, strategy)
        if strategy.driver == "depth_first":
            return self._depth_first.estimate_memory(job)
        return job.estimate_memory(len(self.devices))

    @use_kernel_settings()
    def create_async_driver(
        self,
        spec: TreeSpec,
        n_trees: int = 1,
        max_trees: int = 1,
        leaf_function: TargetFunction | None = None,
    ) -> AsyncDriver | None:
        """Return a driver for regression trees like `spec`, or None if the strategy is synchronous.

        The caller will start `n_trees` trees at a time, and up to `max_trees` in all. `AsyncDriver`
        explains `leaf_function`.
        """
        params = spec.params
        if not can_grow_async(params, choose_backend(self.devices, get_overrides())):
            return None
        (group,) = group_targets([spec.y], [spec.weight], params, None)
        workload = self._create_workload(group)._replace(
            n_async_trees=n_trees, max_async_trees=max_trees
        )
        strategy = self._choose_strategy(params, workload)
        if strategy.driver != "async":
            return None
        record_strategy(strategy, self._profile)
        job = self._create_job(params, group, strategy)
        (block,) = self._features.get_blocks(job, strategy)
        sample_hashes = self._profile.row_sample_hashes if strategy.rechecks_duplicates else None
        return AsyncDriver(job, group, spec.weight, block, sample_hashes, leaf_function)

    @use_kernel_settings()
    def compute_split_impurities(
        self,
        y: AnyArray,
        weight: NDArray[np.float64] | None,
        criterion: str | Criterion,
        n_classes: Sequence[int] | None,
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the result of `evaluate_root_splits` for `y` and `weight` under `criterion`.

        `X` must be dense, as the result is.
        """
        params = Hyperparameters(criterion)
        (group,) = group_targets([y], [weight], params, n_classes)
        workload = Workload(group.evaluator, is_weighted=group.is_weighted, needs_root_gains=True)
        strategy = self._choose_strategy(params, workload)
        record_strategy(strategy, self._profile)
        job, targets = self._create_job(params, group, strategy), group.scale_targets()
        blocks, tasks = self._prepare_tasks(job, strategy, targets, [TreeSpec(y, weight, params)])
        ((_, inputs),) = tasks
        driver = LevelwiseDriver(job.config, job.workspace_sizes, inputs, blocks)
        return evaluate_root_splits(self.X, weight, targets, driver)

    @use_kernel_settings()
    def _can_batch_depth_first(self, spec: TreeSpec, n_classes: Sequence[int] | None) -> bool:
        """Return `can_batch_depth_first` for a tree like `spec`, whatever its weights."""
        if self._n_threads > 1:  # they divide a single tree, but not a batch
            return False
        params, n_outputs = spec.params, spec.y.shape[1]
        evaluator = create_split_evaluator(params.criterion, n_classes, n_outputs, False, None)
        workload = Workload(evaluator, is_reused=self._is_reused)
        return can_batch_depth_first(self._profile, params, workload, self.devices, get_overrides())

    def _create_workload(self, group: TargetGroup) -> Workload:
        """Return the workload of growing the trees of `group` synchronously."""
        n_trees = len(group.tree_indices)
        has_many_duplicates = (
            n_trees == 1
            and not group.is_weighted
            and isinstance(group.y, np.ndarray)
            and deduplication.has_many_duplicates(self._profile.row_sample_hashes, group.y[0])
        )
        return Workload(
            group.evaluator, n_trees, group.is_weighted, has_many_duplicates, self._is_reused
        )

    def _choose_strategy(self, params: Hyperparameters, workload: Workload) -> GrowthStrategy:
        """Return the strategy for `params` and `workload` on this grower's data and hardware."""
        return choose_strategy(
            self._profile, params, workload, self.devices, self._n_threads, get_overrides()
        )

    def _create_job(
        self, params: Hyperparameters, group: TargetGroup, strategy: GrowthStrategy
    ) -> GrowthJob:
        """Return the job that grows the trees of `group` with `params` by `strategy`."""
        return GrowthJob.create(self._profile, params, group.evaluator, strategy, self.devices[0])

    @use_kernel_settings()
    def _grow_batch(
        self,
        specs: list[TreeSpec],
        n_classes: Sequence[int] | None,
        progress: ProgressCallback | None,
    ) -> list[Tree]:
        """Return the trees of `specs`, which have equal `params`, and all have weights or none."""
        params, trees = specs[0].params, dict[int, Tree]()
        targets, weights = [spec.y for spec in specs], [spec.weight for spec in specs]
        for group in group_targets(targets, weights, params, n_classes):
            workload = self._create_workload(group)._replace(reports_progress=progress is not None)
            strategy = self._choose_strategy(params, workload)
            record_strategy(strategy, self._profile)
            group_specs = [specs[index] for index in group.tree_indices]
            group_trees = None
            if strategy.deduplicate:
                group_trees = self._grow_deduplicated(group_specs[0], strategy, n_classes, progress)
            if group_trees is None:
                group_trees = self._grow_group(group_specs, group, strategy, n_classes, progress)
            trees.update(zip(group.tree_indices, group_trees))
        return [trees[index] for index in range(len(specs))]

    def _grow_deduplicated(
        self,
        spec: TreeSpec,
        strategy: GrowthStrategy,
        n_classes: Sequence[int] | None,
        progress: ProgressCallback | None,
    ) -> list[Tree] | None:
        """Return a list of the tree of `spec`, grown on its unique rows, unless too many are."""
        unique = deduplication.deduplicate_rows(
            np.asarray(self.X),
            np.asarray(spec.y),
            None if spec.weight is None else np.asarray(spec.weight),
            strategy.max_unique_fraction,
            self._n_threads,
        )
        if unique is None:
            return None
        grower = TreeGrower(
            unique.X,
            self._profile.categorical,
            devices=self.devices,
            n_threads=self._n_threads,
            is_deduplicated=True,
            cancellation=self.cancellation,
        )
        params = deduplication.convert_row_limits(spec.params, unique.counts.sum())
        unique_spec = TreeSpec(unique.y, unique.counts, params, spec.seed)
        (tree,) = grower._grow_batch([unique_spec], n_classes, progress)
        return [deduplication.restore_row_counts(tree, spec.params)]

    def _grow_group(
        self,
        specs: list[TreeSpec],
        group: TargetGroup,
        strategy: GrowthStrategy,
        n_classes: Sequence[int] | None,
        progress: ProgressCallback | None,
    ) -> list[Tree]:
        """Return the trees of `specs`, whose targets are `group`, grown together by `strategy`."""
        params, targets = specs[0].params, group.scale_targets()
        class_counts = np.array([1] * group.y.shape[2] if n_classes is None else n_classes, np.intp)
        assembler = TreeAssembler(self.X.shape, class_counts, targets, params)
        read_values = partial(fetch_elements, self.X)

        def grow_on_accelerator() -> list[Tree]:
            with self._device_lock:  # other threads meanwhile prepare or assemble their batches
                job = self._create_job(params, group, strategy)
                blocks, ((_, inputs),) = self._prepare_tasks(job, strategy, targets, specs)
                fetch_result = self._grow_nodes(job, strategy, targets, inputs, blocks, progress)
            return assembler.assemble_batch(*fetch_result(), read_values, self._n_threads)

        if is_accelerator(self.devices[0]) and strategy.n_subtree_tasks == 1:
            return self.cancellation.run_interruptibly(grow_on_accelerator)
        job = self._create_job(params, group, strategy)

        def run_depth_first_task(offset_range: range) -> assemble.Subtree:
            inputs = job.create_inputs(
                targets, np.array([spec.seed for spec in specs]), None, offset_range
            )
            min_decrease = job.pad_tree_values(targets.scale_impurity(params.min_impurity_decrease))
            extract = partial(assembler.extract_subtree, offset_range)
            return self._depth_first.grow_subtree(job, inputs, min_decrease, extract)

        def run_tasks() -> list[assemble.Subtree]:
            if strategy.driver == "depth_first":
                self._depth_first.prepare_features(job)
                ranges = job.get_offset_ranges(targets)
                return map_threads(run_depth_first_task, ranges, len(ranges))
            blocks, tasks = self._prepare_tasks(job, strategy, targets, specs)

            def run_task(task: tuple[range, GrowthInputs]) -> assemble.Subtree:
                offset_range, inputs = task
                tables = self._grow_nodes(job, strategy, targets, inputs, blocks, progress)()
                return assembler.extract_subtree(offset_range, *tables, read_values)

            return map_threads(run_task, tasks, len(tasks))

        subtrees = run_tasks() if job.is_short else self.cancellation.run_interruptibly(run_tasks)
        trees = assembler.link_subtrees(subtrees, range(len(specs)))
        if progress and strategy.driver == "depth_first":
            progress(trees[0].max_depth, 1.0)
        return trees

    def _prepare_tasks(
        self, job: GrowthJob, strategy: GrowthStrategy, targets: TargetBatch, specs: list[TreeSpec]
    ) -> tuple[list[PreparedBlock], list[tuple[range, GrowthInputs]]]:
        """Return the feature blocks of `job`, and each subtree task's offsets and inputs.

        This also compiles the kernels, so that concurrent tasks do not each compile them.
        """
        blocks, sorted_y = self._features.get_blocks(job, strategy), None
        if job.config.evaluator.sorts_targets:
            y = get_array_namespace(specs[0].y).concatenate([spec.y for spec in specs], axis=1)
            sorted_y = sort_targets(y, self.devices[0], is_parallel=strategy.backend == "parallel")
        seeds = np.array([spec.seed for spec in specs], np.int64)
        tasks = [
            (offset_range, job.create_inputs(targets, seeds, sorted_y, offset_range))
            for offset_range in job.get_offset_ranges(targets)
        ]
        is_single_call = strategy.driver == "single_call"
        with self._compilation_lock:
            precompile_kernels(job, tasks[0][1], blocks[0], is_single_call, self._n_threads)
        return blocks, tasks

    def _grow_nodes(
        self,
        job: GrowthJob,
        strategy: GrowthStrategy,
        targets: TargetBatch,
        inputs: GrowthInputs,
        blocks: list[PreparedBlock],
        progress: ProgressCallback | None,
    ) -> Callable[[], tuple[NodeTable, CategoryTable | None]]:
        """Grow one task's `inputs` by `strategy`, and return a function that fetches the tables."""
        config, sizes, max_leaves = job.config, job.workspace_sizes, job.params.max_leaf_nodes
        min_decrease = targets.scale_impurity(job.params.min_impurity_decrease)
        if strategy.driver == "single_call":
            (block,) = blocks
            inputs, min_decrease = (
                put_on_device(inputs, block.device),
                job.pad_tree_values(min_decrease),
            )
            tables = fetch_tables(
                steps.grow_tree(config, sizes, inputs, block.columns, block.features, min_decrease)
            )
            self.cancellation.raise_if_cancelled()
            return lambda: tables

        driver: LevelwiseDriver
        if job.n_search_threads > 1:
            driver = DividedSearchDriver(config, sizes, inputs, blocks[0], job.n_search_threads)
        else:
            driver = LevelwiseDriver(config, sizes, inputs, blocks)
        gain_bound = None
        if max_leaves and not strategy.is_best_first:
            gain_bound = BestFirstGainBound(max_leaves, job.n_trees)
        while driver.counts.n_frontier_nodes:
            driver.add_levels(strategy.levels_per_call, job.pad_tree_values(min_decrease))
            self.cancellation.raise_if_cancelled()
            if gain_bound:
                min_decrease = np.maximum(
                    min_decrease, gain_bound.add_level(*driver.fetch_splits())
                )
            if progress:
                n_rows = int(targets.scaled.n_nonzero_weight_rows.sum())
                progress(driver.counts.depth - 1, 1 - driver.n_active_rows / n_rows)
        driver.release_workspaces()
        return driver.fetch_result
