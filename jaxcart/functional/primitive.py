"""The fit of a flattened stack on tracers, on one device.

The kernels differ by platform, and the platform is known only when the caller's program is lowered.
Growth is therefore a JAX primitive, whose lowering rule traces the kernels.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from jaxcart.functional.arguments import FitOptions, find_invalid_inputs
from jaxcart.functional.batches import finish_batch, grow_batch, plan_batches
from jaxcart.functional.float32_rows import SortedValues
from jaxcart.functional.limits import replace_invalid_limits
from jaxcart.functional.packing import (
    TreeArrays,
    clear_failed_trees,
    count_slots,
    get_result_shapes,
)
from jaxcart.functional.stack import StackInputs
from jaxcart.functional.subnormals import normalize_weights, to_float64
from jaxcart.growth.features.sorting import sort_traced_features
from jaxcart.growth.profile import DatasetProfile
from jaxcart.growth.targets import WeightStatistics
from jaxcart.kernels.criteria import WeightProperties
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import Device, resolve_devices

# The weight properties to compile a program for. A batch runs the first that covers its weights.
type WeightBranches = tuple[WeightProperties | None, ...]

TWO_LIMB_WEIGHTS = WeightProperties(2.0**53)  # the widest range that two fixed-point limbs hold

_grow_p = Primitive("fit_trees")
_grow_p.multiple_results = True


def list_weight_branches(weight: AnyArray) -> WeightBranches:
    """Return branches that cover any `weight` of this dtype and shape, whose values are unknown."""
    if weight.dtype == bool:
        return (None,)
    is_integer = weight.dtype.kind in "iu"
    max_total = np.iinfo(weight.dtype).max * weight.shape[-1] if is_integer else math.inf
    if max_total <= TWO_LIMB_WEIGHTS.total_to_min_ratio:
        return (TWO_LIMB_WEIGHTS,)
    return TWO_LIMB_WEIGHTS, WeightProperties(math.inf)  # the second program is slower


class TracedConfig(NamedTuple):
    """What is known of a traced fit, by which its program is specialized."""

    options: FitOptions
    has_missing_values: tuple[bool, ...] | None  # by feature; None if that is unknown
    weight_branches: WeightBranches


def fit_flat_stack(
    config: TracedConfig,
    inputs: StackInputs,
    sorted_values: SortedValues | None,
    has_one_depth: bool,
) -> TreeArrays:
    """Return the models for `inputs`, a result of `StackLayout.flatten_inputs`.

    `sorted_values` and `has_one_depth` are passed to `finish_batch`.
    """
    operands, structure = jax.tree.flatten((inputs, sorted_values))
    results = _grow_p.bind(
        *operands, config=config, structure=structure, has_one_depth=has_one_depth
    )
    return jax.tree.unflatten(jax.tree.structure(_get_shapes(config, inputs)), results)


def _get_shapes(config: TracedConfig, inputs: StackInputs) -> TreeArrays:
    """Return the shapes and dtypes of the results for the flattened `inputs`."""
    return get_result_shapes(config.options, inputs.limits.max_depth.shape, inputs.X.shape)


def _grow_on_device(
    device: Device,
    *operands: Array,
    config: TracedConfig,
    structure: PyTreeDef,
    has_one_depth: bool,
) -> list[Array]:
    """Implement the primitive for `device`. `operands` are the leaves of `structure`.

    A model with invalid inputs is fitted on harmless ones, and then cleared.
    """
    options, has_missing_values, weight_branches = config
    # The barrier keeps XLA from folding constants.
    inputs, sorted_values = structure.unflatten(lax.optimization_barrier(operands))
    X, y, weight, seeds, limits = inputs
    X, y = X if X.dtype == np.float32 else X.astype(float), to_float64(y)
    weight = None if weight is None else normalize_weights(to_float64(weight))
    is_invalid = reduce(jnp.logical_or, find_invalid_inputs(options, y, weight).values())[:, None]
    y, weight_ratios = jnp.where(is_invalid, 0, y), jnp.zeros(len(y))
    if weight is not None:
        weight = jnp.where(is_invalid, 1, weight)
        weight_ratios = jnp.asarray(WeightStatistics.from_weights(weight).total_to_min_ratio)
    is_invalid = reduce(jnp.logical_or, map(jnp.isnan, limits), is_invalid)
    per_tree = y, weight, seeds.astype(int), replace_invalid_limits(limits)

    (n_rows, n_features), n_trees = X.shape, len(y)
    profile = DatasetProfile(n_rows, np.array(has_missing_values or [True] * n_features))
    plans = [
        plan_batches(options, profile, n_trees, properties, device, overrides={})
        for properties in weight_branches
    ]
    columns, features = sort_traced_features(
        X,
        plans[0].layout,
        is_parallel=plans[0].is_parallel,
        with_values=options.params.random_splitter,
    )
    if has_missing_values is None and columns is not None:
        # The missing-first columns come last, and are searched only if some value is missing.
        columns = columns._replace(n_columns=n_features * (1 + jnp.isnan(X).any().astype(int)))

    def run_batch(indices: Array) -> TreeArrays:
        arrays = jax.tree.map(lambda array: array[indices], per_tree)
        branches = [
            partial(grow_batch, plan.config, (X, columns, features), *arrays) for plan in plans
        ]
        if len(branches) == 1:
            grown = branches[0]()
        else:
            fits_two_limbs = weight_ratios[indices].max() <= TWO_LIMB_WEIGHTS.total_to_min_ratio
            grown = lax.cond(fits_two_limbs, *branches)
        n_slots = count_slots(options.params, n_rows)
        return finish_batch(
            options, n_slots, grown, arrays[-1], sorted_values, has_one_depth, plans[0].is_parallel
        )[0]

    trees = lax.map(run_batch, jnp.asarray(plans[0].tree_indices))
    trees = jax.tree.map(lambda array: lax.collapse(array, 0, 2)[:n_trees], trees)
    trees = clear_failed_trees(trees._replace(has_failed=trees.has_failed | is_invalid))
    return jax.tree.leaves(trees)


@_grow_p.def_abstract_eval
def _infer_shapes(
    *operands: ShapedArray, config: TracedConfig, structure: PyTreeDef, **_: object
) -> list[ShapedArray]:
    """Return the shapes and dtypes of the primitive's results."""
    shapes = _get_shapes(config, structure.unflatten(operands)[0])
    return [ShapedArray(array.shape, array.dtype) for array in jax.tree.leaves(shapes)]


def _lower_primitive(
    context: mlir.LoweringRuleContext, *operands: Any, **parameters: Any
) -> Sequence[Any]:
    """Lower the primitive for the platform of `context`, by tracing `_grow_on_device`."""
    platform = (context.platforms or context.module_context.platforms)[0]
    # A program can be lowered for a platform that this process lacks. A stub then stands for it.
    device: Any = SimpleNamespace(platform=platform, memory_stats=lambda: None)
    if jax.default_backend() in (platform, "gpu"):
        device = platform
    function = partial(_grow_on_device, *resolve_devices(device), **parameters)
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


mlir.register_lowering(_grow_p, _lower_primitive)
