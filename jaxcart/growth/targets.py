"""Conversion of targets and sample weights to the form that the kernels read.

Each tree's targets and weights are multiplied by a power of two, which is exact, so that the
kernels' sums neither overflow nor underflow. `TargetBatch.unscale_tree` undoes that.

Here `y` has shape (tree, row, output) and `weight` has shape (tree, row). The functions accept
NumPy arrays and JAX arrays, which stay on their device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxcart.cache import cached_jit
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.kernels.criteria import SplitEvaluator, WeightProperties, create_split_evaluator
from jaxcart.kernels.primitives.fixed_point import MAX_LIMBS, MIN_RELATIVE_WEIGHT
from jaxcart.runtime.arrays import AnyArray, get_array_namespace, pad_to_capacity
from jaxcart.runtime.capacities import get_row_capacity
from jaxcart.tree.structure import Tree

# Targets are scaled so that the largest is near 2**400. Sums of their squares then cannot overflow,
# and differences down to 2**-850 of the largest do not underflow when squared.
TARGET_EXPONENT = 400
MIN_IMPURITY = 2.0**-900  # of scaled targets: the square of 2**-850 of the largest
MIN_SCALED_WEIGHT = 2.0**-1000  # relative to the largest; XLA flushes much smaller values to zero

RESOLUTION_RULE = (
    "some of a node's impurity must come from rows with over 1e-57 of its largest sample_weight, "
    "and from differences in y over 1e-255 of the largest |y|"
)


class WeightStatistics(NamedTuple):
    """The properties of each tree's weights that select its split evaluator. Shapes are (tree,)."""

    is_binary: AnyArray  # every weight is 0 or 1, so the tree needs no weighted sums
    total_to_min_ratio: AnyArray  # the total over the smallest nonzero weight
    is_integer: AnyArray  # the weights are integers, and their total is below the row capacity
    is_bootstrap: AnyArray  # the total is at most the row count, as for bootstrap counts

    @classmethod
    @np.errstate(over="ignore", under="ignore")
    def from_weights(cls, weight: AnyArray) -> "WeightStatistics":
        """Compute the statistics of the (tree, row) array `weight`."""
        xp, is_nonzero = get_array_namespace(weight), weight > 0
        is_binary, total, n_rows = (weight == is_nonzero).all(1), weight.sum(1), weight.shape[1]
        if isinstance(weight, np.ndarray) and is_binary.all():  # as for cross-validation folds
            return cls(is_binary, total, is_binary, is_binary)
        min_weight = xp.where(is_nonzero, weight, np.inf).min(1, keepdims=True)
        is_integer = (total < get_row_capacity(n_rows)) & (weight == xp.floor(weight)).all(1)
        return cls(is_binary, (weight / min_weight).sum(1), is_integer, total <= n_rows)

    def to_properties(self) -> list[WeightProperties | None]:
        """Return each tree's statistics as Python values, or None if its weights are binary."""
        per_tree = zip(*(array.tolist() for array in self))
        return [None if is_binary else WeightProperties(*rest) for is_binary, *rest in per_tree]


class ScaledTargets(NamedTuple):
    """The kernels' targets. Per-row arrays list tree after tree, padded to the row capacity."""

    y: Any  # a pytree: the result of `SplitEvaluator.convert_targets`
    weight: AnyArray | None  # None if all weights are 0 or 1
    has_nonzero_weight: AnyArray  # by row
    n_nonzero_weight_rows: AnyArray  # by tree
    y_exponent: AnyArray  # by tree: y was multiplied by 2**y_exponent
    weight_exponent: AnyArray  # likewise


@dataclass(frozen=True)
class TargetBatch:
    """The scaled targets of a batch of trees that share `evaluator`."""

    evaluator: SplitEvaluator
    scaled: ScaledTargets

    @classmethod
    def concatenate_batches(cls, batches: Sequence["TargetBatch"]) -> "TargetBatch":
        """Return one batch with the trees of all `batches`, which are results of `drop_rows`."""
        per_tree = map(np.concatenate, zip(*(batch.scaled[3:] for batch in batches)))
        return cls(batches[0].evaluator, ScaledTargets._make((None, None, None, *per_tree)))

    def drop_rows(self) -> "TargetBatch":
        """Return a copy without the per-row arrays. It can still unscale trees."""
        return TargetBatch(
            self.evaluator, ScaledTargets._make((None, None, None, *self.scaled[3:]))
        )

    def replace_y(self, y: NDArray[np.float64]) -> "TargetBatch":
        """Return a copy with other (row, 1) targets `y`, for one regression tree."""
        scaled, values = self.scaled, y[:, 0]
        if scaled.n_nonzero_weight_rows[0] < len(y):  # `np.where` would mispredict its branches
            values = (values.view(np.int64) * scaled.has_nonzero_weight[: len(y)]).view(np.float64)
        y_exponent = _choose_y_exponent(values[None, :, None])
        scaled_y = pad_rows(ldexp(values, y_exponent))
        return TargetBatch(self.evaluator, scaled._replace(y=scaled_y, y_exponent=y_exponent))

    @np.errstate(over="ignore", under="ignore")
    def scale_impurity(self, impurity: AnyArray | float) -> AnyArray:
        """Return `impurity` in the scaled units of each tree, with shape (tree,)."""
        scaled = self.scaled.y_exponent * 0.0 + impurity
        for _ in range(self.evaluator.degree or 0):
            scaled = ldexp(scaled, self.scaled.y_exponent)
        return scaled

    @np.errstate(over="ignore", under="ignore")
    def unscale_impurity(self, scaled: NDArray[np.float64], tree_index: int) -> NDArray[np.float64]:
        """Return the `scaled` impurities of tree `tree_index` in the caller's units."""
        return ldexp(scaled, -self.scaled.y_exponent[tree_index] * (self.evaluator.degree or 0))

    @np.errstate(over="ignore", under="ignore")
    def unscale_tree(self, tree: Tree, tree_index: int) -> Tree:
        """Return `tree`, which has `tree_index` in the batch, in the caller's units."""
        y_exponent = self.scaled.y_exponent[tree_index]
        weight_exponent = self.scaled.weight_exponent[tree_index]
        if not (y_exponent or weight_exponent):
            return tree
        return replace(
            tree,
            impurity=self.unscale_impurity(tree.impurity, tree_index),
            impurity_decrease=self.unscale_impurity(tree.impurity_decrease, tree_index),
            weighted_n_node_samples=ldexp(tree.weighted_n_node_samples, -weight_exponent),
            value=ldexp(tree.value, -y_exponent),
        )

    def is_unresolved(self, impurity: AnyArray, is_split: AnyArray) -> AnyArray:
        """Return a mask of the nodes that break `RESOLUTION_RULE`, given their scaled `impurity`.

        The kernels raise a weight to `MIN_RELATIVE_WEIGHT` of the largest in its node. That is far
        below the tie tolerance unless the node's impurity is itself nearly as small. The squares of
        very small differences in y underflow, which leaves a node that `is_split` with no impurity.
        """
        degree, weight = self.evaluator.degree, self.scaled.weight
        mask = is_split & (impurity < MIN_IMPURITY) & (degree is not None)
        if weight is None or self.evaluator.n_limbs < MAX_LIMBS:
            return mask
        has_raised_weights = ((weight > 0) & (weight < MIN_RELATIVE_WEIGHT)).any()
        max_impurity = 2.0 ** (TARGET_EXPONENT * (degree or 0))
        is_tiny = (impurity > 0) & (impurity < MIN_RELATIVE_WEIGHT * 2.0**50 * max_impurity)
        return mask | has_raised_weights & is_tiny


class TargetGroup(NamedTuple):
    """The unscaled targets of the trees of a batch that need the same split evaluator."""

    tree_indices: list[int]
    evaluator: SplitEvaluator
    is_weighted: bool  # some weight is neither 0 nor 1
    y: AnyArray
    weight: AnyArray | None

    def scale_targets(self) -> TargetBatch:
        """Return the scaled targets, with the per-tree fields on the host."""
        arguments = self.evaluator, self.is_weighted, self.y, self.weight
        if not isinstance(self.y, jax.Array):
            return TargetBatch(self.evaluator, scale_targets(*arguments))
        y, weight, has_nonzero_weight, *per_tree = _scale_on_device(*arguments)
        scaled = ScaledTargets(y, weight, has_nonzero_weight, *jax.device_get(per_tree))
        return TargetBatch(self.evaluator, scaled)


def group_targets(
    targets: Sequence[AnyArray],
    weights: Sequence[AnyArray | None],
    params: Hyperparameters,
    n_classes: Sequence[int] | None,
) -> list[TargetGroup]:
    """Group a batch of trees so that each gets the split evaluator that it would get alone.

    `targets` holds a (row, output) array for each tree. `weights` holds a (row,) array for each, or
    None for all. `n_classes` has an entry for each output, and is None for regression.
    """
    weight_arrays = [weight for weight in weights if weight is not None]
    if isinstance(targets[0], jax.Array):
        y, weight, statistics = _stack_on_device(list(targets), weight_arrays)
        statistics = jax.device_get(statistics)
    else:
        y, weight = _stack_on_host(targets), None
        if weight_arrays:
            weight = _stack_on_host(weight_arrays)
        statistics = None if weight is None else WeightStatistics.from_weights(weight)

    groups: dict[tuple[SplitEvaluator, bool], list[int]] = {}
    all_properties = [None] * len(y) if statistics is None else statistics.to_properties()
    for tree_index, properties in enumerate(all_properties):
        evaluator = create_split_evaluator(
            params.criterion, n_classes, y.shape[2], params.monotonic_cst is not None, properties
        )
        groups.setdefault((evaluator, properties is not None), []).append(tree_index)
    if len(groups) == 1:
        return [TargetGroup(indices, *key, y, weight) for key, indices in groups.items()]
    return [
        TargetGroup(indices, *key, y[np.array(indices)], weight[np.array(indices)])
        for key, indices in groups.items()
    ]


def scale_targets(
    evaluator: SplitEvaluator, is_weighted: bool, y: AnyArray, weight: AnyArray | None
) -> ScaledTargets:
    """Scale, flatten and pad `y` and `weight` for `evaluator`.

    Unless `is_weighted`, `weight` only says which rows take part.
    """
    xp, (n_trees, n_rows, n_outputs) = get_array_namespace(y), y.shape
    y_exponent = xp.zeros(n_trees, np.int32)
    if evaluator.degree is not None:  # the impurity scales as a known power of y
        y = y if weight is None else xp.where(weight[..., None] > 0, y, 0)
        y_exponent = _choose_y_exponent(y)
        y = ldexp(y, y_exponent[:, None, None])
    scaled_y = jax.tree.map(pad_rows, evaluator.convert_targets(y.reshape(-1, n_outputs)))
    if weight is not None:
        scaled = scale_weights(evaluator, is_weighted, weight)
        return scaled._replace(y=scaled_y, y_exponent=y_exponent)
    is_included, n_included = pad_rows(xp.ones(n_trees * n_rows, bool)), xp.full(n_trees, n_rows)
    zeros = xp.zeros(n_trees, np.int32)
    return ScaledTargets(scaled_y, None, is_included, n_included, y_exponent, zeros)


def scale_weights(evaluator: SplitEvaluator, is_weighted: bool, weight: AnyArray) -> ScaledTargets:
    """Return the result of `scale_targets` for `weight`, with no `y` and a `y_exponent` of 0."""
    xp, is_nonzero, flat_weight = get_array_namespace(weight), weight > 0, None
    zeros = exponent = xp.zeros(len(weight), np.int32)
    if is_weighted:
        if evaluator.weight_dtype == np.float64:
            exponent = -xp.frexp(weight.max(1))[1]
            weight = xp.maximum(ldexp(weight, exponent[:, None]), MIN_SCALED_WEIGHT * is_nonzero)
        flat_weight = pad_rows(xp.ravel(weight).astype(evaluator.weight_dtype, copy=False))
    has_nonzero_weight = pad_rows(is_nonzero.ravel())
    return ScaledTargets(None, flat_weight, has_nonzero_weight, is_nonzero.sum(1), zeros, exponent)


_scale_on_device = cached_jit(scale_targets, static_argnums=(0, 1))


def ldexp[T: AnyArray](values: T, exponent: AnyArray) -> T:
    """Return `values * 2**exponent`, by exact multiplications.

    In NumPy one multiplication is ten times as fast as `np.ldexp`, where the factor is a float64.
    """

    def to_power_of_two(exponent: AnyArray) -> Any:
        return (exponent.astype(np.int64) + 1023 << 52).view(np.float64)

    if isinstance(values, jax.Array):  # in two steps, so that both factors are normal numbers
        return values * to_power_of_two(exponent >> 1) * to_power_of_two(exponent - (exponent >> 1))
    exponent = np.asarray(exponent)
    if exponent.size == 1 and exponent.ndim <= np.ndim(values) and abs(exponent.item()) < 1000:
        factor: Any = np.float64(2.0 ** exponent.item())  # saves six NumPy calls for a single tree
        return values * factor
    if np.abs(exponent).max() < 1000:
        return values * to_power_of_two(exponent)
    return get_array_namespace(values).ldexp(values, exponent)


def _choose_y_exponent(y: AnyArray) -> AnyArray:
    """Return for each tree the power of two that brings its largest |y| to `TARGET_EXPONENT`."""
    xp = get_array_namespace(y)
    return TARGET_EXPONENT - xp.frexp(xp.maximum(y.max((1, 2)), -y.min((1, 2))))[1]


@cached_jit
def _stack_on_device(
    targets: list[jax.Array], weights: list[jax.Array]
) -> tuple[jax.Array, jax.Array | None, WeightStatistics | None]:
    """Return the stacked `targets`, and the stacked `weights` with their statistics, if any."""
    if not weights:
        return jnp.stack(targets), None, None
    weight = jnp.stack(weights)
    return jnp.stack(targets), weight, WeightStatistics.from_weights(weight)


def _stack_on_host(arrays: Sequence[AnyArray]) -> AnyArray:
    """Stack `arrays` along a new first axis, without copying a single one."""
    return np.stack(arrays) if len(arrays) > 1 else arrays[0][None]


def pad_rows(rows: AnyArray, capacity: int | None = None) -> AnyArray:
    """Pad the first axis of `rows` with zeros to `capacity`, by default their row capacity."""
    capacity = capacity or get_row_capacity(len(rows))
    if isinstance(rows, jax.Array):
        return jnp.pad(rows, [(0, capacity - len(rows))] + [(0, 0)] * (rows.ndim - 1))
    elements = pad_to_capacity(rows.reshape(-1), capacity * rows[0].size, rows.dtype)
    return elements.reshape(capacity, *rows.shape[1:])
