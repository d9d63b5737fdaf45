"""The public function `fit_trees`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcart.docstrings import inherit_docstring
from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.export.jax_model import JaxModel, Signature
from jaxcart.functional import float32_rows
from jaxcart.functional.arguments import (
    FitOptions,
    compute_weight_properties,
    draw_seeds,
    fetch_from_cpu,
    is_traced,
    read_matrix,
    read_options,
    read_row_array,
)
from jaxcart.functional.eager import fit_eagerly
from jaxcart.functional.limits import Limits, read_limit
from jaxcart.functional.models import create_estimator
from jaxcart.functional.primitive import TracedConfig, list_weight_branches
from jaxcart.functional.stack import StackInputs, StackLayout, broadcast_named_shapes
from jaxcart.functional.traced import fit_traced
from jaxcart.growth.profile import find_missing_features
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.kernels.criteria.snapshot import snapshot_criterion
from jaxcart.runtime.settings import suspend_placement_rules, use_kernel_settings


@inherit_docstring(BaseDecisionTree)
@suspend_placement_rules()
def fit_trees(
    X: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    n_classes: int | None = None,
    criterion: str | Criterion | None = None,
    splitter: str = "best",
    max_depth: ArrayLike | None = None,
    min_samples_split: ArrayLike = 2,
    min_samples_leaf: ArrayLike = 1,
    min_weight_fraction_leaf: ArrayLike = 0.0,
    max_features: float | str | None = None,
    max_leaf_nodes: ArrayLike | None = None,
    min_impurity_decrease: ArrayLike = 0.0,
    ccp_alpha: ArrayLike = 0.0,
    key: Array | None = None,
) -> JaxModel:
    """Fit one tree or a stack of them, as a pure function that works under ``jit`` and ``vmap``.

    Each tree is the one that the estimator with the same parameters fits. ``max_depth``,
    ``max_leaf_nodes``, ``ccp_alpha`` and the ``min_`` limits may be arrays or tracers, whose axes
    broadcast with the stack's. Invalid values raise ValueError, except in a tracer, where they make
    the affected model predict NaN.

    Parameters
    ----------
    X : array or data frame of shape (n_rows, n_features)
        Numbers or times. NaN is a missing value.
    y : array of shape (..., n_rows)
        Targets, or with ``n_classes``, class codes from 0.
    sample_weight : array of shape (..., n_rows), optional
        A row of weight 0 is ignored. The leading axes of ``y`` and ``sample_weight`` broadcast, and
        are those of the stack.
    n_classes : int, optional
        The number of classes. None means regression.
    criterion : str or Criterion, optional
        "squared_error" by default, or with ``n_classes``, "gini".
    key : JAX random key, optional
        Required if ``max_features`` or ``splitter`` makes random choices. Each grown tree draws its
        own choices from it.

    Returns
    -------
    JaxModel

    Examples
    --------
    >>> import numpy as np
    >>> from jaxcart import fit_trees
    >>> X, y = np.arange(4.0)[:, None], np.array([1.0, 1.0, 5.0, 7.0])
    >>> stumps = fit_trees(X, y, sample_weight=[[1, 1, 1, 1], [1, 1, 1, 0]], max_depth=1)
    >>> stumps(X).tolist()
    [[1.0, 1.0, 6.0, 6.0], [1.0, 1.0, 5.0, 5.0]]
    >>> fit_trees(X, y, ccp_alpha=[0.0, 1.0, 10.0]).n_leaves.tolist()
    [3, 2, 1]
    """
    schema, matrix = read_matrix(X)
    y = read_row_array("y", y, len(matrix))
    weight, shapes = None, {"y": y.shape[:-1]}
    if sample_weight is not None:
        weight = read_row_array("sample_weight", sample_weight, len(matrix))
        shapes["sample_weight"] = weight.shape[:-1]
    arguments = {
        "min_samples_split": min_samples_split,
        "min_samples_leaf": min_samples_leaf,
        "min_weight_fraction_leaf": min_weight_fraction_leaf,
        "min_impurity_decrease": min_impurity_decrease,
        "max_depth": max_depth,
        "max_leaf_nodes": max_leaf_nodes,
        "ccp_alpha": ccp_alpha,
    }
    limits = Limits(**{name: read_limit(name, value) for name, value in arguments.items()})
    broadcast_named_shapes(shapes | {name: array.shape for name, array in zip(arguments, limits)})
    options = read_options(
        matrix.shape,
        y,
        limits,
        n_classes=n_classes,
        criterion=criterion,
        splitter=splitter,
        max_features=max_features,
    )
    inputs = StackInputs(matrix, y, weight, np.zeros(()), limits)
    growth_shape = StackLayout.from_inputs(inputs).growth_shape
    inputs = inputs._replace(seeds=draw_seeds(options, key, growth_shape))

    class_counts = () if options.n_classes is None else (options.n_classes,)
    signature = Signature(
        schema,
        "shares" if class_counts else "value",
        class_counts,
        params=options.params,
        estimator_factory=create_estimator,
    )
    if isinstance(criterion, Criterion):
        snapshot = snapshot_criterion(criterion, class_counts or None)
        options = options._replace(params=replace(options.params, criterion=snapshot))

    # See `float32_rows`. A traced X has no values to check.
    values = None if is_traced(matrix) else float32_rows.sort_inexact_values(matrix)
    merged_features = (
        np.zeros(0, bool) if values is None else float32_rows.find_merged_features(values)
    )
    if weight is None and not merged_features.any():
        values = None  # each tree has seen every row, so its float32 thresholds are right already

    if not any(map(is_traced, jax.tree.leaves(inputs))):
        return fit_eagerly(options, signature, inputs, values)
    # The splits are unknown, so any of them may lie between two merged values.
    signature = replace(signature, needs_float64=tuple(np.flatnonzero(merged_features).tolist()))
    return _fit_on_tracers(options, signature, inputs, values)


@use_kernel_settings()
def _fit_on_tracers(
    options: FitOptions,
    signature: Signature,
    inputs: StackInputs,
    sorted_values: float32_rows.SortedValues | None,
) -> JaxModel:
    """Call `fit_traced`, specialized on whatever is known of `inputs`."""
    X, weight, has_missing_values = inputs.X, inputs.weight, None
    if not is_traced(X):
        with jax.core.eval_context():
            has_missing_values = tuple(find_missing_features(fetch_from_cpu(X)).tolist())
    elif not jnp.issubdtype(X.dtype, np.floating):
        has_missing_values = (False,) * X.shape[1]
    if weight is not None and is_traced(weight):
        weight_branches = list_weight_branches(weight)
    else:
        weight_branches = (compute_weight_properties(weight),)
    config = TracedConfig(options, has_missing_values, weight_branches)
    traced_limits = tuple(
        name for name in Limits._fields if is_traced(getattr(inputs.limits, name))
    )
    inputs = jax.tree.map(
        lambda array: jax.lax.stop_gradient(array) if is_traced(array) else array, inputs
    )
    fields = fit_traced(config, traced_limits, inputs, sorted_values)
    return JaxModel(**fields, subsets=None, signature=signature)
