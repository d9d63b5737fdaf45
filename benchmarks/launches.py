"""Count the kernel launches, host syncs and memory traffic of workloads on an H100, without a GPU.

Run `python -m benchmarks.launches [pattern]`, with `jax[cuda13]` installed. Each workload calls the
public API. Every compiled function that it calls is also compiled for the GPU, and counted by
`benchmarks.schedules`. Nothing is timed. The trees are grown on the CPU, to find the number of
active rows in each level. A loop within a level counts as one iteration: with continuous features,
the only such loop finds a node's first sampled feature that is not constant.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

import jaxcart
from benchmarks.datasets import make_float32_friedman
from benchmarks.schedules import SYNC, Cost, GpuProgram, to_gpu_shapes
from jaxcart.cache import CachedKernel
from jaxcart.growth import grower, memory_budget
from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.kernels.backends.parallel import device_sort
from jaxcart.kernels.growth import allocation, steps
from jaxcart.kernels.predict.parallel_traversal import STEPS_PER_PASS
from jaxcart.kernels.splitters.interface import KernelConfig, WorkspaceSizes
from jaxcart.runtime import devices
from jaxcart.runtime.arrays import allocate_aligned_zeros
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.tree.structure import Tree

N_ROWS, N_FEATURES, MAX_DEPTH = 1_000_000, 64, 12
FREE_BYTES = 60 * 2**30  # the three quarters of the GPU's memory that JAX reserves


class Measurement(NamedTuple):
    """One row of the report."""

    cost: Cost  # launches, host syncs and bytes moved
    temporary_bytes: int
    note: str = ""


class CostRecorder:
    """Adds up the GPU cost of the kernels that are called within `record_calls`."""

    def __init__(self) -> None:
        self.total_cost, self.max_temporary_bytes = np.zeros(3, int), 0
        self.first_level = self.sort = Measurement(np.zeros(3, int), 0)
        self.level_bytes = 0  # moved by all levels
        self.ideal_level_bytes = 0.0  # if each level's bytes were proportional to its active rows
        self._programs: dict[str, GpuProgram] = {}

    @contextmanager
    def record_calls(
        self, n_traversal_passes: int = 1, first_level_only: bool = False
    ) -> Iterator[None]:
        """Treat the CPU as a GPU within the context, and record the cost of each kernel call.

        `n_traversal_passes` is the iteration count of the prediction loop. With `first_level_only`,
        a fit ends once the cost of its first level is known.
        """
        call_kernel, grow_batch = CachedKernel.__call__, grower.TreeGrower._grow_batch

        def record_call(kernel: CachedKernel, *args: Any, **kwargs: Any) -> Any:
            is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
            if is_nested or devices.SEQUENTIAL_PLATFORMS:
                return call_kernel(kernel, *args, **kwargs)
            program = self._compile_program(kernel, *args, **kwargs)
            self.total_cost += program.count_call_cost(n_traversal_passes)
            if kernel is not device_sort.sort_on_device:
                return call_kernel(kernel, *args, **kwargs)
            # The sorted keys are never read, so the slow sort on the CPU is skipped.
            self.sort = Measurement(program.count_call_cost(), program.temporary)
            dtype = np.uint32 if kwargs["by_row"] else np.uint64
            return allocate_aligned_zeros(kwargs["capacity"], dtype)

        def record_growth(
            tree_grower: grower.TreeGrower, specs: Any, n_classes: Any, progress: Any
        ) -> list[Tree]:
            if devices.SEQUENTIAL_PLATFORMS:
                return grow_batch(tree_grower, specs, n_classes, progress)
            driver = mock.Mock(side_effect=InterruptedError)
            with mock.patch.object(grower, "LevelwiseDriver", driver), suppress(InterruptedError):
                grow_batch(tree_grower, specs, n_classes, progress)
            if first_level_only:
                self._add_growth_cost(*driver.call_args.args, [1 << 30] * 2)
                raise InterruptedError
            with mock.patch.object(devices, "SEQUENTIAL_PLATFORMS", ("cpu",)):
                on_cpu = grower.TreeGrower(tree_grower.X, devices=tree_grower.devices, n_threads=2)
                trees = on_cpu.grow_trees(jax.device_get(specs), n_classes=n_classes)
            depths = np.concatenate([tree.depth for tree in trees])
            sizes = np.concatenate([tree.n_node_samples for tree in trees])
            self._add_growth_cost(*driver.call_args.args, np.bincount(depths, sizes))
            return trees

        with (
            mock.patch.object(devices, "SEQUENTIAL_PLATFORMS", ()),
            mock.patch.object(memory_budget, "get_free_memory", return_value=FREE_BYTES),
            mock.patch.object(CachedKernel, "__call__", record_call),
            mock.patch.object(grower.TreeGrower, "_grow_batch", record_growth),
            suppress(InterruptedError),
        ):
            yield

    def _compile_program(self, kernel: CachedKernel, *args: Any, **kwargs: Any) -> GpuProgram:
        """Return `kernel` compiled for the GPU, reusing the program for equal shapes."""
        key = repr((kernel, to_gpu_shapes(args), kwargs))
        if key not in self._programs:
            self._programs[key] = GpuProgram(kernel, *args, **kwargs)
        self.max_temporary_bytes = max(self.max_temporary_bytes, self._programs[key].temporary)
        return self._programs[key]

    @use_kernel_settings()
    def _add_growth_cost(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        inputs: allocation.GrowthInputs,
        blocks: list[PreparedBlock],
        active_row_counts: Sequence[int],
    ) -> None:
        """Add the cost of a `LevelwiseDriver` with these arguments.

        `active_row_counts` has the number of rows at each depth.
        """
        args = config, sizes, inputs, blocks[0].columns
        initialization = self._compile_program(allocation.initialize_growth, *args)
        self.total_cost += initialization.count_call_cost()
        buffers = allocation.initialize_growth.trace(*args).out_info
        level_inputs = blocks[0].features, np.zeros(inputs.seed.shape), np.int64(0)

        def shrink_buffers(config: KernelConfig, buffers: Any) -> Any:
            state, previous_workspace, _ = buffers
            shrinking = self._compile_program(allocation.shrink_buffers, config, state)
            self.total_cost += shrinking.count_call_cost() + SYNC
            state, workspace, best = allocation.shrink_buffers.trace(config, state).out_info
            return state, config.splitter.restore_columns(workspace, previous_workspace), best

        if config != (root_config := config.fit_to_roots(int(np.sum(inputs.n_included)))):
            state, columns = buffers[0], buffers[1].columns
            dropping = self._compile_program(steps.drop_zero_weight_rows, config, state, columns)
            self.total_cost += dropping.count_call_cost()
            config, buffers = root_config, shrink_buffers(root_config, buffers)
        for depth, n_rows in enumerate(active_row_counts):
            program = self._compile_program(steps.grow_levels, config, level_inputs, buffers)
            # The last level has no frontier, and takes the cheaper branch.
            cost = program.count_iteration_cost(max if depth + 1 < len(active_row_counts) else min)
            if depth == 0:
                self.first_level = Measurement(cost, program.temporary)
            self.total_cost += cost + program.count_condition_cost()
            self.level_bytes += cost[2]
            self.ideal_level_bytes += self.first_level.cost[2] * (n_rows / active_row_counts[0])
            if config != (config := config.shrink_to_fit(n_rows)):
                buffers = shrink_buffers(config, buffers)


def make_dataset(
    n_rows: int = N_ROWS, n_features: int = N_FEATURES, n_classes: int = 0
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return float32 features and their targets, which are class labels if `n_classes` is not 0."""
    return make_float32_friedman(n_rows, n_features, n_classes)


def measure_level(n_classes: int = 0, variant: str = "", **parameters: Any) -> Measurement:
    """Measure the first level of a tree. `variant` adds "weights", "missing" or "categories"."""
    (X, y), weight = make_dataset(n_classes=n_classes), None
    if variant == "weights":
        weight = np.linspace(1, 2, len(y))
    elif variant == "missing":
        X[::10, :8] = np.nan
    elif variant == "categories":
        X[:, :4], parameters["categorical_features"] = (8 * X[:, :4]).round(), [0, 1, 2, 3]
    estimator = jaxcart.DecisionTreeClassifier if n_classes else jaxcart.DecisionTreeRegressor
    recorder = CostRecorder()
    with recorder.record_calls(first_level_only=True):
        estimator(max_depth=MAX_DEPTH, **parameters).fit(X, y, weight)
    return recorder.first_level


def measure_sort() -> Measurement:
    """Measure the initial sort of all features."""
    recorder = CostRecorder()
    with recorder.record_calls(first_level_only=True):
        jaxcart.DecisionTreeRegressor(max_depth=MAX_DEPTH).fit(*make_dataset())
    return recorder.sort


def measure_fit(model: BaseEstimator, *shape: int) -> Measurement:
    """Measure a whole fit of `model` on `make_dataset(*shape)`."""
    recorder = CostRecorder()
    with recorder.record_calls():
        model.fit(*make_dataset(*shape))
    ratio = recorder.level_bytes / recorder.ideal_level_bytes
    note = f"levels move {ratio:.2f}× the bytes that their active rows need"
    return Measurement(recorder.total_cost, recorder.max_temporary_bytes, note)


def measure_boosting_round() -> Measurement:
    """Measure the second round, as the difference between fits of two rounds and of one."""
    cumulative_costs, recorder = [], CostRecorder()
    for n_rounds in 1, 2:
        model = jaxcart.GradientBoostingRegressor(n_estimators=n_rounds, max_depth=6)
        with recorder.record_calls(n_traversal_passes=-(-6 // STEPS_PER_PASS)):
            model.fit(*make_dataset())
        cumulative_costs.append(recorder.total_cost.copy())
    return Measurement(cumulative_costs[1] - 2 * cumulative_costs[0], recorder.max_temporary_bytes)


def measure_prediction() -> Measurement:
    """Measure a forest's prediction for rows that are already on the device."""
    X, y = make_dataset(500_000, 32)
    forest = jaxcart.RandomForestRegressor(100, max_depth=16, random_state=0)
    forest.fit(X[:5000], y[:5000])
    recorder = CostRecorder()
    with recorder.record_calls(n_traversal_passes=16 // STEPS_PER_PASS):
        forest.predict(jax.device_put(X))
    return Measurement(recorder.total_cost, recorder.max_temporary_bytes)


def measure_batched_r2() -> Measurement:
    """Measure `batched_r2` for 2,000 models."""
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(100_000,), (2000, 100_000)])
    program = GpuProgram(jax.jit(jaxcart.batched_r2), *shapes)
    return Measurement(program.count_call_cost(), program.temporary)


WORKLOADS: dict[str, Callable[[], Measurement]] = {
    "a level, regression": measure_level,
    "a level, 2 classes": partial(measure_level, 2),
    "a level, 10 classes": partial(measure_level, 10),
    "a level, 10 classes, entropy": partial(measure_level, 10, criterion="entropy"),
    "a level, absolute error": partial(measure_level, criterion="absolute_error"),
    "a level, weights": partial(measure_level, variant="weights"),
    "a level, missing values in 8 columns": partial(measure_level, variant="missing"),
    "a level, 4 categorical columns": partial(measure_level, variant="categories"),
    "the sort, once": measure_sort,
    "a tree, depth 12": partial(measure_fit, jaxcart.DecisionTreeRegressor(max_depth=MAX_DEPTH)),
    "a tree, full depth": partial(measure_fit, jaxcart.DecisionTreeRegressor()),
    "a forest of 100, 50,000 × 32, 2 classes": partial(
        measure_fit, jaxcart.RandomForestClassifier(random_state=0), 50_000, 32, 2
    ),
    "a forest of 100, 50,000 × 32, regression": partial(
        measure_fit, jaxcart.RandomForestRegressor(random_state=0), 50_000, 32
    ),
    "a boosting round, depth 6": measure_boosting_round,
    "predicting 500,000 × 32 with 100 trees of depth 16": measure_prediction,
    "R² of 2,000 models × 100,000": measure_batched_r2,
}


def main(pattern: str = "") -> None:
    """Print a Markdown table of the workloads whose title matches the regex `pattern`."""
    jax.config.update("jax_platforms", "cpu")
    print(f"{N_ROWS:,} × {N_FEATURES} float32, depth {MAX_DEPTH}, JAX {jax.__version__}\n")
    print("| Work | Launches | Host syncs | GB moved | Temporary MiB |\n" + "| --- " * 5 + "|")
    notes = [""]
    for title, measure_workload in WORKLOADS.items():
        if not re.search(pattern, title):
            continue
        (n_launches, n_syncs, n_bytes), temporary_bytes, note = measure_workload()
        gigabytes, mebibytes = f"{n_bytes / 1e9:.1f}", f"{temporary_bytes / 2**20:.0f}"
        print(f"| {title} | {n_launches} | {n_syncs} | {gigabytes} | {mebibytes} |", flush=True)
        if note:
            notes.append(f"For {title}, {note}.")
    print("\n".join(notes))


if __name__ == "__main__":
    main(*sys.argv[1:])
