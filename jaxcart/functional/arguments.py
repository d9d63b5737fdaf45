"""Validation of the arguments of `fit_trees`, whose arrays may be tracers with unknown values."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcart.estimators.parameters import (
    CLASSIFIER_CRITERION,
    CRITERION_ALIASES,
    REGRESSOR_CRITERION,
    resolve_max_features,
)
from jaxcart.functional.limits import Limits
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.targets import WeightStatistics
from jaxcart.inputs.constraints import NONE, TREE_CONSTRAINTS, allow_integer
from jaxcart.inputs.features import read_features
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.kernels.criteria import Criterion, WeightProperties
from jaxcart.runtime.arrays import AnyArray, get_array_namespace
from jaxcart.runtime.capacities import check_size_limits
from jaxcart.runtime.devices import get_first_device, is_accelerator
from jaxcart.runtime.matrices import to_dense_matrix
from jaxcart.runtime.settings import use_kernel_settings


class FitOptions(NamedTuple):
    """The static arguments of a fit: all that is known before the arrays have values."""

    # Its limits only bound the size of the trees. The kernels read the limits from `Limits`.
    params: Hyperparameters
    n_classes: int | None  # None for regression
    float_dtype: np.dtype[np.generic]  # of the results: JAX's default in the caller
    label_dtype: np.dtype[np.generic]
    has_leaf_limit: bool  # whether `max_leaf_nodes` may remove splits
    has_alpha: bool  # whether `ccp_alpha` may


def is_traced(array: object) -> bool:
    """Return whether `array` is a tracer of a JAX transformation."""
    return isinstance(array, jax.core.Tracer)


def read_static_argument[T](name: str, value: T) -> T:
    """Return the argument `name`, which selects the program, with a scalar array as its value."""
    if is_traced(value):
        raise TypeError(
            f"{name} selects the compiled program, so it cannot be traced; got {value!r}. Close "
            "over it, or list it in the static_argnames of jit."
        )
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    if value.ndim:
        raise TypeError(
            f"{name} must be one value for the whole stack; got an array of shape {value.shape}."
        )
    return cast(T, value.item())


def read_options(
    shape: tuple[int, ...],
    y: AnyArray,
    limits: Limits,
    *,
    n_classes: int | None,
    criterion: str | Criterion | None,
    splitter: str,
    max_features: float | str | None,
) -> FitOptions:
    """Validate the keyword arguments, and return the options for an `X` of `shape`.

    The loosest value of each concrete one of `limits` bounds the size of the trees.
    """
    n_rows, n_features = shape
    check_size_limits(n_rows, n_features)
    n_classes = read_static_argument("n_classes", n_classes)
    max_features = read_static_argument("max_features", max_features)
    (NONE | allow_integer(1)).check("n_classes", n_classes, "fit_trees")
    TREE_CONSTRAINTS["max_features"].check("max_features", max_features, "fit_trees")
    TREE_CONSTRAINTS["splitter"].check("splitter", splitter, "fit_trees")
    if criterion is None:
        criterion = "squared_error" if n_classes is None else "gini"
    constraint = REGRESSOR_CRITERION if n_classes is None else CLASSIFIER_CRITERION
    constraint.check("criterion", criterion, "fit_trees")
    if isinstance(criterion, str):
        criterion = CRITERION_ALIASES.get(criterion, criterion)

    def get_upper_bound(limit: AnyArray) -> int | None:
        return None if is_traced(limit) or limit.max() > n_rows else int(limit.max())

    n_sampled_features = resolve_max_features(max_features, n_features)
    min_leaf = 1 if is_traced(limits.min_samples_leaf) else int(limits.min_samples_leaf.min())
    params = Hyperparameters(
        criterion,
        random_splitter=splitter == "random",
        max_depth=get_upper_bound(limits.max_depth),
        min_samples_leaf=min(max(1, min_leaf), n_rows + 1),
        max_features=n_sampled_features if n_sampled_features < n_features else None,
        max_leaf_nodes=get_upper_bound(limits.max_leaf_nodes),
    )
    float_dtype = jax.dtypes.canonicalize_dtype(float)
    has_float_labels = n_classes and jnp.issubdtype(y.dtype, np.floating)
    max_leaves, alpha = limits.max_leaf_nodes, limits.ccp_alpha
    return FitOptions(
        params,
        n_classes and int(n_classes),
        float_dtype,
        label_dtype=float_dtype if has_float_labels else np.dtype(np.int32),
        has_leaf_limit=is_traced(max_leaves) or bool(max_leaves.min() < n_rows),
        has_alpha=is_traced(alpha) or bool(alpha.any()),
    )


def draw_seeds(options: FitOptions, key: Array | None, shape: tuple[int, ...]) -> AnyArray:
    """Return seeds of `shape` drawn from `key`, or 0 if `options` make no random choice."""
    if key is not None:
        _check_key(key)
    if not (options.params.random_splitter or options.params.max_features):
        return np.zeros((), np.uint32)
    if key is None:
        raise ValueError(
            "max_features and splitter='random' need a key, such as jax.random.key(0); got None."
        )
    with use_kernel_settings():
        return jax.random.bits(key, (math.prod(shape),), np.uint32).reshape(shape)


def _check_key(key: Array) -> None:
    """Raise unless `key` is a single JAX random key, either typed or as its uint32 words."""
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", ())
    is_raw = dtype == np.uint32 and shape[-1:] in ((2,), (4,))
    if not (is_raw or jnp.issubdtype(dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}.")
    if key_shape := shape[:-1] if is_raw else shape:
        raise ValueError(
            f"key must be a single key, from which each tree draws its own choices; got an array "
            f"of keys of shape {key_shape}. To fit a model for each key, use jax.vmap."
        )


def read_matrix(X: MatrixLike) -> tuple[Schema, AnyArray]:
    """Return the schema and the dense numeric matrix of `X`, read as the estimators read it."""
    if isinstance(X, jax.core.Tracer):
        if X.ndim != 2 or not X.size:
            raise ValueError(
                f"X must have shape (rows, features), with at least one of each; got {X.shape}. "
                "To give each tree its own X, use vmap."
            )
        if any(map(jax.export.is_symbolic_dim, X.shape)):
            raise ValueError(f"X must have a fixed shape to be fitted on; got {X.shape}.")
        _check_real("X", X)
        return Schema.create_numeric(X.shape[1]), X
    with jax.core.eval_context():
        schema, matrix = read_features(X)
    for feature, categories in enumerate(schema.levels):
        if categories is not None:
            raise ValueError(
                f"Feature {schema.get_feature_name(feature)!r} is categorical, and fit_trees takes "
                "only numbers and times. Encode it, or fit an estimator and call to_jax()."
            )
    return schema, to_dense_matrix(matrix)


def read_row_array(name: str, values: ArrayLike, n_rows: int) -> AnyArray:
    """Return the argument `name` as an array, checking that `values` has shape (..., `n_rows`)."""
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Give those rows a sample_weight of 0.")
    has_tracers = any(map(is_traced, jax.tree.leaves(values)))
    if isinstance(values, jax.Array):
        array: AnyArray = values
    else:
        array = jnp.asarray(values) if has_tracers else np.asarray(values)
    if array.shape[-1:] != (n_rows,) or not array.size:
        raise ValueError(
            f"{name} must have the {n_rows} rows of X along its last axis, and at least one model "
            f"along any other; got shape {array.shape}."
        )
    _check_real(name, array)
    return array


def _check_real(name: str, array: AnyArray) -> None:
    """Raise TypeError unless the argument `name` is an `array` of booleans or real numbers."""
    if not (array.dtype == bool or jnp.isdtype(array.dtype, ("integral", "real floating"))):
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}.")


@np.errstate(all="ignore")
def find_invalid_inputs(
    options: FitOptions, y: AnyArray, weight: AnyArray | None
) -> dict[str, AnyArray]:
    """Return each rule on values, with a mask of the trees that break it.

    `y` and `weight` are float64 arrays of shape (tree, row). The result consists of masks, and
    nothing is raised, because the arrays may be tracers.
    """
    xp, violations = get_array_namespace(y), {}
    if weight is not None:
        violations["sample_weight must be finite"] = ~xp.isfinite(weight).all(1)
        violations["sample_weight must not be negative"] = (weight < 0).any(1)
        violations["sample_weight must not be zero in every row"] = ~(weight > 0).any(1)
        y = xp.where(weight > 0, y, 0)
    violations["y must be finite"] = ~xp.isfinite(y).all(1)
    if options.n_classes is not None:
        is_code = (y >= 0) & (y < options.n_classes) & (y == xp.floor(y))
        violations[f"y must hold class codes from 0 to {options.n_classes - 1}"] = ~is_code.all(1)
    else:
        max_magnitude, limits = xp.abs(y).max(1), jnp.finfo(options.float_dtype)
        is_nonzero = (y.view(np.int64) << 1 != 0).any(1)  # XLA compares a subnormal as 0
        remedy = ", unless x64 is on" if options.float_dtype == np.float32 else ""
        rule = f"The largest y must be within the normal range of {options.float_dtype}{remedy}"
        violations[rule] = (max_magnitude > limits.max) | is_nonzero & (max_magnitude < limits.tiny)
    if options.params.criterion == "poisson":
        violations["criterion='poisson' requires non-negative y"] = (y < 0).any(1)
        violations["criterion='poisson' requires a positive sum of y"] = ~(y > 0).any(1)
    return violations


def fetch_from_cpu(array: AnyArray) -> AnyArray:
    """Return `array` in NumPy unless it is on an accelerator: `XLA_FLAGS` reach JAX's eager ops."""
    if isinstance(array, jax.Array) and not is_accelerator(get_first_device(array)):
        return np.asarray(array)
    return array


def compute_weight_properties(weight: AnyArray | None) -> WeightProperties | None:
    """Return properties that hold for every tree of the (..., row) `weight`, or None if binary."""
    if weight is None:
        return None
    weight = fetch_from_cpu(weight)
    with jax.core.eval_context(), use_kernel_settings(), np.errstate(invalid="ignore"):
        per_tree = weight.reshape(-1, weight.shape[-1]).astype(float)
        statistics = jax.device_get(WeightStatistics.from_weights(per_tree))
    if statistics.is_binary.all():
        return None
    max_ratio = np.fmax.reduce(statistics.total_to_min_ratio, initial=1)
    return WeightProperties(max_ratio, statistics.is_integer.all(), statistics.is_bootstrap.all())
