"""The structure of the compiled growth kernels, on which the speed of both backends depends."""

import math
import re
from unittest.mock import patch

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.growth import depth_first, grower
from jaxcart.growth.strategy import override_strategy
from jaxcart.kernels import traverse
from jaxcart.kernels.backends.parallel import device_sort
from jaxcart.kernels.depth_first.chunks import N_LANES
from jaxcart.kernels.growth import steps
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.tree.node_arrays import build_traversal_arrays

N_ROWS = 40_000  # enough for XLA to treat the row buffers as large
MIN_LARGE_SIZE = 2**15  # elements


def make_dataset():
    """Return features, class labels and floats in [0, 1)."""
    rng = np.random.default_rng(0)
    X = rng.integers(10, size=(N_ROWS, 8)).astype(float)
    return X, rng.integers(3, size=N_ROWS), rng.random(N_ROWS)


def fit_regressor():
    X, _, y = make_dataset()
    DecisionTreeRegressor(n_jobs=1).fit(X, y)


def fit_weighted_regressor():
    X, _, y = make_dataset()
    DecisionTreeRegressor(n_jobs=1).fit(X, y, 1 + y)


def fit_best_first_regressor():
    X, _, y = make_dataset()
    DecisionTreeRegressor(max_leaf_nodes=9, categorical_features=[0], n_jobs=1).fit(X, y)


def fit_categorical_classifier():
    X, labels, weight = make_dataset()
    X[::7, :2] = np.nan
    model = DecisionTreeClassifier(criterion="entropy", categorical_features=[0], n_jobs=1)
    model.fit(X, labels, weight)


def fit_random_median_regressor():
    X, _, y = make_dataset()
    options = {"splitter": "random", "max_features": 1, "monotonic_cst": [1] + [0] * 7}
    DecisionTreeRegressor(criterion="absolute_error", n_jobs=1, **options).fit(X, y)


def fit_sparse_median_regressor():
    X, _, y = make_dataset()
    X[::7, :2] = np.nan
    model = DecisionTreeRegressor(criterion="absolute_error", categorical_features=[0], n_jobs=1)
    model.fit(sparse.csr_array(X), y)


# The flags of `KernelConfig` that each fit is meant to cover.
CONFIG_FLAGS = {
    fit_regressor: set(),
    fit_best_first_regressor: {"has_categorical_features"},
    fit_categorical_classifier: {"has_missing_values", "has_categorical_features"},
    fit_sparse_median_regressor: {"has_missing_values", "has_categorical_features"},
    fit_random_median_regressor: {
        "samples_features",
        "has_random_thresholds",
        "has_monotonic_constraints",
        "has_value_bounds",
    },
}


def capture_kernel_arguments(fit, splitter):
    """Return the arguments that `fit` passes to `grow_levels` under `splitter`."""
    with (
        override_strategy(splitter=splitter, driver="levelwise") as strategies,
        patch.object(grower, "precompile_kernels"),
        patch.object(steps, "grow_levels", side_effect=InterruptedError) as grow_levels,
        pytest.raises(InterruptedError),
    ):
        fit()
    arguments = grow_levels.call_args.args
    assert strategies[-1].splitter == splitter
    flags = {name for name, value in vars(arguments[0]).items() if value is True}
    assert flags == CONFIG_FLAGS.get(fit, set())
    return arguments


def has_large_shape(hlo_text):
    shapes = re.findall(r"\[([\d,]+)\]", hlo_text)
    return any(math.prod(map(int, shape.split(","))) >= MIN_LARGE_SIZE for shape in shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "splitter"),
    [
        (fit_regressor, "presorted"),
        (fit_weighted_regressor, "histogram"),
        (fit_best_first_regressor, "histogram"),
        (fit_random_median_regressor, "node_sort"),
        (fit_sparse_median_regressor, "sparse_sort"),
        pytest.param(fit_categorical_classifier, "presorted", marks=pytest.mark.slow),
        pytest.param(fit_categorical_classifier, "histogram", marks=pytest.mark.slow),
    ],
)
def test_sequential_backend_compiles_to_native_in_place_code(fit, splitter):
    if jax.default_backend() != "cpu":
        pytest.skip("tests the CPU compiler")
    arguments = capture_kernel_arguments(fit, splitter)
    with use_kernel_settings():
        text = steps.grow_levels.lower(*arguments).compile().as_text()
    # Each step of a level is a call. The scatter is that of `vectorize_short_loops`.
    assert_native_in_place(text, 3, scatter_count=int(fit is fit_weighted_regressor))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "n_classes", "options"),
    [
        (np.asarray, 0, {"max_features": 2, "max_leaf_nodes": 9, "categorical_features": [0]}),
        (np.asarray, 0, {"splitter": "random", "monotonic_cst": [1] * 8}),
        (np.asarray, 3, {"splitter": "random", "max_features": 2, "categorical_features": [0]}),
        (sparse.csr_array, 0, {}),
        (sparse.csr_array, 2, {"splitter": "random"}),
    ],
)
def test_depth_first_kernel_compiles_to_native_in_place_code(convert, n_classes, options):
    X, _, y = make_dataset()
    estimator = DecisionTreeRegressor
    if n_classes:
        estimator, y = DecisionTreeClassifier, (y * n_classes).astype(int)
    X[0, 1] = np.nan
    with (
        override_strategy(splitter="rank_histogram"),
        patch.object(depth_first, "grow_nodes", side_effect=InterruptedError) as kernel,
        pytest.raises(InterruptedError),
    ):
        estimator(device="cpu", **options).fit(convert(X), y)
    with use_kernel_settings():
        text = depth_first.grow_nodes.lower(*kernel.call_args.args).compile().as_text()
    assert_native_in_place(text, native_call_count=1, scatter_count=1)  # `vectorize_short_loops`
    copy_sizes = re.findall(r"= \w+\[(\d+)\]\S* copy\(", text)
    assert max(map(int, copy_sizes), default=0) <= N_LANES, "a bitmap or a queue is copied"


def assert_native_in_place(text, native_call_count, scatter_count=0):
    assert len(re.findall(r" call\(.*xla_cpu_small_call", text)) == native_call_count
    assert not re.search(r" (sort|custom-call)\(", text)
    assert text.count(" scatter(") <= scatter_count
    assert not [shape for shape in re.findall(r"= (\S+) copy\(", text) if has_large_shape(shape)]

    computations = {body.split()[0]: body for body in text.split("\n\n") if body.strip()}

    def count_large_fusions(body):
        names = re.findall(r" fusion\(.*calls=(%[\w.-]+)", body)
        return sum(has_large_shape(computations[name].splitlines()[0]) for name in names)

    max_count = max(map(count_large_fusions, computations.values()))
    assert max_count == 1, "XLA would run the fusions that access large buffers concurrently"


@pytest.mark.parametrize(
    ("fit", "splitter"),
    [
        (fit_regressor, "presorted"),
        pytest.param(fit_categorical_classifier, "presorted", marks=pytest.mark.slow),
        pytest.param(fit_random_median_regressor, "node_sort", marks=pytest.mark.slow),
    ],
)
def test_parallel_backend_lowers_for_cuda_without_row_loops(fit, splitter):
    with override_strategy(backend="parallel"):
        arguments = capture_kernel_arguments(fit, splitter)
    with use_kernel_settings():
        exported = jax.export.export(steps.grow_levels, platforms=["cuda"])(*arguments)
        # This is the GPU compiler's input. The exported module expands each prefix sum to a loop.
        text = steps.grow_levels.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert exported.platforms == ("cuda",)
    assert "stablehlo.scatter" in text
    # A loop over rows would write one element at a time.
    assert not re.search(r"dynamic_update_slice.*: \(tensor<\w+>, tensor<1x[a-z]", text)
    if fit is fit_regressor:
        # The host decides only whether there is another level, and whether it has a frontier.
        assert (text.count("stablehlo.while"), text.count("stablehlo.case")) == (1, 1)
    assert "callback" not in text


@pytest.mark.parametrize(
    "criterion",
    [
        "absolute_error",
        pytest.param("poisson", marks=pytest.mark.slow),
        pytest.param("entropy", marks=pytest.mark.slow),
    ],
)
def test_program_size_is_independent_of_output_count(criterion):
    def count_lines(n_outputs):
        estimator = DecisionTreeClassifier if criterion == "entropy" else DecisionTreeRegressor
        y = np.random.default_rng(0).integers(1, 4, (30, n_outputs))
        arguments = capture_kernel_arguments(
            lambda: estimator(criterion=criterion).fit(y[:, :2], y), "presorted"
        )
        with use_kernel_settings():
            return steps.grow_levels.lower(*arguments).as_text().count("\n")

    assert count_lines(1000) < 1.1 * count_lines(20)


def test_sorting_and_prediction_lower_for_cuda():
    X = np.random.default_rng(0).random((50, 3))
    arrays = build_traversal_arrays([DecisionTreeRegressor().fit(X, X[:, 0]).tree_], np.float64)
    with use_kernel_settings():
        sort = jax.export.export(device_sort.sort_on_device, platforms=["cuda"])(
            X, np.arange(3), np.zeros(3, bool), capacity=256, batch_size=2, by_row=False
        )
        find_leaves = jax.jit(jax.vmap(traverse.find_leaf, (None, 0)))
        predict = jax.export.export(find_leaves, platforms=["cuda"])(arrays, X)
    assert "stablehlo.sort" in sort.mlir_module()
    assert predict.out_avals[0].shape == (50,)
