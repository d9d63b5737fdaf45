"""`fit_trees` on arrays with values: invalid inputs raise, and threads share the batches."""

from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxcart.export.jax_model import JaxModel, Signature
from jaxcart.functional.arguments import FitOptions, compute_weight_properties, find_invalid_inputs
from jaxcart.functional.batches import finish_batch, grow_batch, plan_batches
from jaxcart.functional.float32_rows import SortedValues, has_moved_rows
from jaxcart.functional.models import create_model_fields
from jaxcart.functional.packing import TreeArrays, count_slots, get_result_shapes
from jaxcart.functional.stack import StackInputs, StackLayout
from jaxcart.functional.subnormals import MIN_NORMAL, normalize_weights
from jaxcart.growth.features.sorting import sort_features
from jaxcart.growth.profile import DatasetProfile, find_missing_features
from jaxcart.growth.strategy import get_overrides
from jaxcart.growth.targets import RESOLUTION_RULE
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.state import FeatureBlock
from jaxcart.runtime.arrays import AnyArray, allocate_aligned_empty
from jaxcart.runtime.cancellation import CancellationToken
from jaxcart.runtime.devices import Device, is_accelerator, put_on_device, resolve_devices
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.sharding import gather_to_device
from jaxcart.runtime.threads import map_threads, resolve_thread_count

# The size classes of trees, as depths: one program serves all limits that allow 2**depth leaves.
CAPACITY_DEPTHS = 8, 12, 16


def fit_eagerly(
    options: FitOptions,
    signature: Signature,
    inputs: StackInputs,
    sorted_values: SortedValues | None,
) -> JaxModel:
    """Return the model with `signature` for `inputs`, on the device of the first JAX array.

    Its float32 thresholds suit all of `sorted_values`, if given. If a row would still reach another
    leaf in float32, the model rejects such rows.
    """
    data = inputs.X, inputs.y, inputs.weight
    jax_input = next((array for array in data if isinstance(array, jax.Array)), None)
    (device,), layout = resolve_devices(None, jax_input), StackLayout.from_inputs(inputs)
    shapes = get_result_shapes(options, layout.flat_shape, inputs.X.shape)
    result_bytes = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(shapes))
    require_memory(2 * result_bytes, f"holding {shapes.has_failed.size:,} trees", device)
    with jax.core.eval_context(), use_kernel_settings():
        X, y, weight = jax.tree.map(lambda array: _move_to_device(array, device), data)
        y, weight = jax.tree.map(lambda array: array.astype(float), (y, weight))
        seeds = np.asarray(inputs.seeds, np.int64)
        inputs = layout.flatten_inputs(StackInputs(X, y, weight, seeds, inputs.limits))
        weight = inputs.weight
        if weight is not None and weight.min(where=weight > 0, initial=1) < MIN_NORMAL:
            inputs = inputs._replace(weight=normalize_weights(weight))
        _raise_violations(
            find_invalid_inputs(options, inputs.y, inputs.weight), layout.growth_shape
        )
        trees, inseparable_features = _fit_batches(options, inputs, sorted_values, shapes, device)
        rule = f"criterion must give a finite impurity, at least 0, and {RESOLUTION_RULE}"
        _raise_violations({rule: trees.has_failed[:, 0]}, layout.growth_shape)

        fields = layout.unflatten_arrays(create_model_fields(options, trees, inputs.limits))
        model = JaxModel(**fields, subsets=None, signature=signature)
        model = jax.device_put(model, None if jax_input is None else device)
        if inseparable_features.any() and has_moved_rows(model, X, inseparable_features):
            features = tuple(np.flatnonzero(inseparable_features).tolist())
            return replace(model, signature=replace(signature, needs_float64=features))
        return model


def _move_to_device(array: AnyArray, device: Device) -> AnyArray:
    """Return `array` unsharded on `device` if that is an accelerator, and otherwise in NumPy."""
    if isinstance(array, jax.Array) and (is_accelerator(device) or not array.is_fully_addressable):
        array = gather_to_device(array)
    return put_on_device(array, device) if is_accelerator(device) else np.asarray(array)


def _round_up_depth(n_leaves: int, n_rows: int, device: Device) -> int | None:
    """Return the first of `CAPACITY_DEPTHS` that holds `n_leaves`, or None for the largest class.

    On a CPU, a class that saves less than three quarters of the slots is not worth a compilation.
    """
    max_leaves = 2 ** CAPACITY_DEPTHS[1] if is_accelerator(device) else 0
    max_leaves = max(max_leaves, n_rows // 4)
    return next((depth for depth in CAPACITY_DEPTHS if n_leaves <= 2**depth <= max_leaves), None)


def _fit_batches(
    options: FitOptions,
    inputs: StackInputs,
    sorted_values: SortedValues | None,
    shapes: TreeArrays,
    device: Device,
) -> tuple[TreeArrays, NDArray[np.bool_]]:
    """Return the models for the valid and flattened `inputs`, which have `shapes`, from `device`.

    Also returns the mask of features from `adjust_float32_thresholds`.
    """
    X, (n_rows, n_features), n_trees = inputs.X, inputs.X.shape, len(inputs.y)
    n_slots = shapes.nodes.links.shape[2]
    growth_params, pruned_params = (
        replace(
            options.params,
            max_depth=_round_up_depth(n_leaves, n_rows, device),
            min_samples_leaf=1,
            max_leaf_nodes=None,
        )
        for n_leaves in (options.params.get_max_grown_leaves(n_rows), n_slots // 2)
    )
    options, n_pruned_slots = (
        options._replace(params=growth_params),
        count_slots(pruned_params, n_rows),
    )
    profile = DatasetProfile(n_rows, find_missing_features(X))
    n_threads = 1 if is_accelerator(device) else resolve_thread_count(None)
    weight_properties = compute_weight_properties(inputs.weight)
    plan = plan_batches(options, profile, n_trees, weight_properties, device, get_overrides())
    (block,) = sort_features(
        X,
        plan.layout,
        [device],
        is_parallel=plan.is_parallel,
        with_values=options.params.random_splitter,
        n_threads=n_threads,
    )
    cancellation = CancellationToken()
    flags = None if plan.is_parallel else cast(jax.Array, cancellation.flags)
    host_data = X, block.columns, block.features._replace(cancellation_flags=flags)
    depths = inputs.limits.max_depth
    has_one_depth = bool(depths.min() == depths.max())
    # On a CPU, each thread copies its batches to arrays that JAX then uses in place.
    host_trees = None if isinstance(X, jax.Array) else jax.tree.map(_allocate_array, shapes)
    inseparable_features = np.zeros(n_features, bool)

    def run_batch(
        data: tuple[AnyArray, SortedColumns | None, FeatureBlock],
        sorted_values: SortedValues | None,
        indices: NDArray[np.intp],
    ) -> TreeArrays | None:
        arrays = jax.tree.map(lambda array: array[indices], inputs[1:])
        grown = jax.block_until_ready(grow_batch(plan.config, data, *arrays))
        cancellation.raise_if_cancelled()
        trees, features = finish_batch(
            options,
            n_pruned_slots,
            grown,
            arrays[-1],
            sorted_values,
            has_one_depth,
            plan.is_parallel,
        )
        if features is not None:
            inseparable_features[np.asarray(features)] = True
        trees = trees if host_trees is None else jax.tree.map(np.asarray, trees)
        trees = trees._replace(nodes=jax.tree.map(lambda array: array[:, :, :n_slots], trees.nodes))
        if host_trees is None:
            return jax.block_until_ready(trees)
        for target, array in zip(jax.tree.leaves(host_trees), jax.tree.leaves(trees)):
            rows = target[indices[0] : indices[-1] + 1]
            rows[:] = array[: len(rows)]
        return None

    def run_batches() -> list[TreeArrays | None]:
        # The arrays are placed here, since JAX's default device is thread-local.
        arguments = put_on_device((host_data, sorted_values), device)
        return map_threads(partial(run_batch, *arguments), plan.tree_indices, n_threads)

    batches = cancellation.run_interruptibly(run_batches)
    trees = host_trees or jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[:n_trees], *batches)
    return trees, inseparable_features


def _allocate_array(shape: jax.ShapeDtypeStruct) -> AnyArray:
    """Return an uninitialized NumPy array like `shape`, which JAX can use without a copy."""
    return allocate_aligned_empty(shape.size, shape.dtype).reshape(shape.shape)


def _raise_violations(violations: dict[str, AnyArray], stack_shape: tuple[int, ...]) -> None:
    """Raise ValueError for the first rule in `violations` whose mask of trees has a True entry."""
    for rule, is_violated in jax.device_get(violations).items():
        if is_violated.any():
            index = tuple(map(int, np.unravel_index(is_violated.argmax(), stack_shape)))
            suffix = f", which fails for model {index}" if stack_shape else ""
            raise ValueError(f"{rule}{suffix}.")
