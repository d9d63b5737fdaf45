"""SHAP values: each feature's contribution to each prediction of a tree or an ensemble."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from tqdm import tqdm

from jaxcart.explain.executors import CpuShapExecutor, DeviceShapExecutor, ShapExecutor
from jaxcart.explain.split_table import Floats, Indices, SplitTable
from jaxcart.export.surrogate_limits import check_surrogates_unused
from jaxcart.export.tree_sum import TreeSum, get_tree_sum
from jaxcart.inputs.constraints import BOOLEAN
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.outputs import convert_output
from jaxcart.protocols import Model, encode_features
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import Device, is_accelerator, resolve_devices
from jaxcart.runtime.matrices import HostMatrix, create_block_reader, to_host_matrix
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.settings import suspend_placement_rules, use_kernel_settings
from jaxcart.runtime.threads import map_threads, resolve_thread_count

PROGRESS_DELAY_SECONDS = 3.0  # before a progress bar appears


class ShapValues(NamedTuple):
    """The result of :func:`shap_values`. ``shap.Explanation(*result)`` accepts it directly.

    Attributes
    ----------
    values : array of shape (rows, features) or (rows, features, classes or outputs)
        Each feature's contribution to the difference between a prediction and the base value.
    base_values : array of shape (rows,) or (rows, classes or outputs)
        The mean prediction over the training rows, by their weights. It is the same in every row.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor, shap_values
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [2, 6])
    >>> shap_values(model, [[1]]).base_values
    array([4.])
    """

    values: AnyArray | list[AnyArray]
    base_values: AnyArray | list[AnyArray]


@suspend_placement_rules()
def shap_values(model: Model, X: MatrixLike, *, progress: bool = True) -> ShapValues:
    """Return the exact path-dependent TreeSHAP values of ``model`` for the rows of ``X``.

    A row's values and its base value add up to ``predict`` for a regressor, ``predict_proba`` for
    a tree or forest classifier, and ``decision_function`` for a boosted classifier. Under the
    "poisson" or "gamma" loss of boosting, they add up to the logarithm of ``predict``. The
    computation uses the model's ``device`` and ``n_jobs``.

    Parameters
    ----------
    model : fitted jaxcart estimator
        A tree, a CV estimator, a forest, or a boosted model without an ``init`` estimator.
    X : array, sparse matrix or data frame of shape (rows, features)
        Anything that ``model.predict`` accepts.
    progress : bool
        Show a progress bar once the work has taken three seconds.

    Returns
    -------
    ShapValues
        ``values`` and ``base_values``. For a classifier of several outputs each is a list by
        output, as ``predict_proba`` is.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor, shap_values
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> model = DecisionTreeRegressor().fit(X, [0, 2, 6, 8])
    >>> values, base_values = shap_values(model, [[1, 0]])
    >>> values.round(9), base_values
    (array([[ 3., -1.]]), array([4.]))
    """
    BOOLEAN.check("progress", progress, "shap_values")
    tree_sum, matrix = get_tree_sum(model), encode_features(model, X)
    check_surrogates_unused(tree_sum.trees[0], matrix, "shap_values")
    device = resolve_devices(model.device, matrix)[0]
    n_classes = tree_sum.trees[0].n_classes
    n_columns = len(tree_sum.baseline) * int(n_classes.sum())
    shape = *matrix.shape, n_columns
    require_memory(8 * math.prod(shape), f"a result of shape {shape}")
    explainer = _explainers.get(model)
    if explainer is None or explainer.key != _get_explainer_key(tree_sum, device):
        explainer = _explainers[model] = _Explainer(tree_sum, device)
    n_threads = 1 if is_accelerator(device) else resolve_thread_count(model.n_jobs)
    values = explainer.compute_values(to_host_matrix(matrix), n_threads, progress)
    base_values = np.tile(explainer.base_value, (len(values), 1))
    if tree_sum.link != "shares":
        columns = 0 if n_columns == 1 else slice(None)
        return ShapValues(*(convert_output(X, a[..., columns]) for a in (values, base_values)))

    # The columns are class probabilities. Each output's sum to 1, which gives its first class.
    boundaries = np.cumsum(n_classes)[:-1]
    values_by_output = np.split(values, boundaries, axis=-1)
    base_values_by_output = np.split(base_values, boundaries, axis=-1)
    for output_values, output_base_values in zip(values_by_output, base_values_by_output):
        output_values[..., 0] -= output_values[..., 1:].sum(axis=-1)
        output_base_values[..., 0] = 1 - output_base_values[..., 1:].sum(axis=-1)
    results = (
        [convert_output(X, array) for array in arrays]
        for arrays in (values_by_output, base_values_by_output)
    )
    return ShapValues(*(arrays if len(n_classes) > 1 else arrays[0] for arrays in results))


class _ShapTask(NamedTuple):
    """One block of rows for one group of an executor's outputs."""

    executor: ShapExecutor
    read_block: Callable[[slice], Floats]  # returns rows of `X`, with the executor's features
    rows: slice
    group_index: int
    columns: Indices  # of the result, for the outputs in the group


class _Explainer:
    """The trees of `tree_sum`, prepared for the TreeSHAP kernels on `device`.

    The result has a column for each raw score of a boosted model, each output of a regressor, or
    each class of each output of a classifier. In the last case the first class of each output is
    left at 0, since the others determine it.
    """

    @use_kernel_settings()
    def __init__(self, tree_sum: TreeSum, device: Device) -> None:
        self.key = _get_explainer_key(tree_sum, device)
        first_tree, n_scores = tree_sum.trees[0], len(tree_sum.baseline)
        class_index = np.arange(first_tree.max_n_classes)
        is_column = class_index < first_tree.n_classes[:, None]  # (output, class)
        is_computed = is_column & (class_index >= (tree_sum.link == "shares"))
        self.base_value = np.repeat(tree_sum.baseline, is_column.sum())
        self._executors: list[tuple[ShapExecutor, Indices]] = []  # each with its columns
        executor_type = DeviceShapExecutor if is_accelerator(device) else CpuShapExecutor
        scale = tree_sum.rate / tree_sum.divisor
        for score in range(n_scores):
            trees = tree_sum.trees[score::n_scores]
            table = SplitTable(trees, [tree.value[:, is_computed] * scale for tree in trees])
            columns = score + np.flatnonzero(is_computed[is_column])
            self.base_value[columns] += table.base_value
            if len(table) and len(columns):
                self._executors.append((executor_type(table, device), columns))

    def compute_values(self, X: HostMatrix, n_threads: int, show_progress: bool) -> Floats:
        """Return the (row, feature, column) SHAP values of `X`, using up to `n_threads` threads."""
        values, tasks = np.zeros((*X.shape, len(self.base_value))), []
        n_rows = X.shape[0]
        for executor, columns in self._executors:
            read_block = create_block_reader(X, executor.features)
            block_size = executor.choose_block_size(n_rows, n_threads)
            starts, groups = range(0, n_rows, block_size), enumerate(executor.output_groups)
            tasks += [
                _ShapTask(
                    executor,
                    read_block,
                    slice(start, start + block_size),
                    group_index,
                    columns[group],
                )
                for start, (group_index, group) in product(starts, groups)
            ]
        with _track_progress(len(tasks), show_progress) as report_task:

            def run_task(task: _ShapTask) -> None:  # tasks write to disjoint parts of `values`
                executor, read_block, rows, group_index, columns = task
                block = executor.explain_block(read_block(rows), group_index, n_rows)
                values[rows, executor.features[:, None], columns] = block[..., : len(columns)]
                report_task()

            map_threads(run_task, tasks, n_threads)
        return values


_explainers: WeakKeyDictionary[Model, _Explainer] = WeakKeyDictionary()


def _get_explainer_key(tree_sum: TreeSum, device: Device) -> tuple[object, ...]:
    """Return everything that an `_Explainer` depends on, to detect that a model was refitted."""
    baseline = tree_sum.baseline.tobytes()
    return tree_sum.trees, baseline, tree_sum.rate, device, is_accelerator(device)


@contextmanager
def _track_progress(n_tasks: int, is_enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a thread-safe function to call after each of `n_tasks` tasks.

    It updates a progress bar if `is_enabled`. A single task gets none, since creating a bar takes
    as long as a small task.
    """
    if not is_enabled or n_tasks < 2:
        yield lambda: None
        return
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc="SHAP", total=n_tasks, bar_format=layout, delay=PROGRESS_DELAY_SECONDS) as bar:

        def report_task() -> None:
            with bar.get_lock():
                bar.update()

        yield report_task
