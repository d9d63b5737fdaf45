"""`fit_trees` on tracers: the rule for `vmap`, and the division of the stack over a mesh."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.core import remove_explicit_mesh_axis_names
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, PartitionSpec, get_abstract_mesh

from jaxcart.cache import cached_jit
from jaxcart.functional.float32_rows import SortedValues
from jaxcart.functional.limits import Limits, convert_traced_limit
from jaxcart.functional.models import ModelFields, create_model_fields
from jaxcart.functional.primitive import TracedConfig, fit_flat_stack
from jaxcart.functional.stack import StackInputs, StackLayout
from jaxcart.kernels.primitives.loops import COMPILER_OPTIONS
from jaxcart.runtime.sharding import call_with_auto_sharding


@cached_jit(static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def fit_traced(
    config: TracedConfig,
    traced_limits: tuple[str, ...],
    inputs: StackInputs,
    sorted_values: SortedValues | None,
) -> ModelFields:
    """Return the arrays of the stack of models for `inputs`.

    `traced_limits` names the limits that have yet to be validated and converted to float64.
    `sorted_values`, if given, are passed to `adjust_float32_thresholds`.
    """

    @custom_vmap
    def fit_stack(inputs: StackInputs, sorted_values: SortedValues | None) -> ModelFields:
        return _fit_on_mesh(config, inputs, sorted_values)

    @fit_stack.def_vmap
    def fit_mapped_stack(
        _: int,
        is_mapped: tuple[StackInputs, object],
        inputs: StackInputs,
        sorted_values: SortedValues | None,
    ) -> tuple[ModelFields, ModelFields]:
        # The mapped axis is one more axis of the stack, so its models can share a grown tree too.
        inputs = jax.tree.map(
            lambda array, has_axis: array if has_axis else array[None], inputs, is_mapped[0]
        )
        fields = fit_stack(inputs, sorted_values)
        return fields, jax.tree.map(lambda _: True, fields)

    n_axes = len(StackLayout.from_inputs(inputs).shape)

    def add_axes(array: Array, n_own_axes: int = 0) -> Array:
        return lax.expand_dims(array, range(n_axes + n_own_axes - array.ndim))

    X, y, weight, seeds, limits = jax.tree.map(jnp.asarray, inputs)
    limits = Limits._make(
        add_axes(convert_traced_limit(name, array) if name in traced_limits else array)
        for name, array in limits._asdict().items()
    )
    weight = None if weight is None else add_axes(weight, 1)
    inputs = StackInputs(add_axes(X, 2), add_axes(y, 1), weight, add_axes(seeds), limits)
    return fit_stack(inputs, sorted_values)


def _fit_on_mesh(
    config: TracedConfig, inputs: StackInputs, sorted_values: SortedValues | None
) -> ModelFields:
    """Fit the stack of `inputs`. On a mesh, each device fits its own part, on all the rows."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(inputs))
    mesh = next((mesh for mesh in meshes if mesh.auto_axes or mesh.explicit_axes), None)
    if mesh is None:
        return _fit_on_device(config, inputs, sorted_values)
    stack_axes = _assign_mesh_axes(mesh, inputs)

    def get_input_spec(array: Array) -> PartitionSpec:
        sizes = zip(stack_axes, array.shape)
        return PartitionSpec(*(axes if size > 1 else None for axes, size in sizes))

    def fit_shards(inputs: StackInputs, sorted_values: SortedValues | None) -> ModelFields:
        return jax.shard_map(
            partial(_fit_on_device, config),
            mesh=get_abstract_mesh() if mesh.explicit_axes else mesh,
            in_specs=(jax.tree.map(get_input_spec, inputs), PartitionSpec()),
            out_specs=PartitionSpec(*stack_axes),
            axis_names={*mesh.auto_axes, *mesh.explicit_axes},
            check_vma=False,
        )(inputs, sorted_values)

    result_axes = tuple(
        tuple(name for name in names or () if name in mesh.explicit_axes) or None
        for names in stack_axes
    )
    # `vmap` over an explicit axis bars it from `shard_map`, but the rule above has unmapped it.
    # JAX has no public interface that lifts the restriction.
    with remove_explicit_mesh_axis_names(mesh.explicit_axes):
        return call_with_auto_sharding(fit_shards, inputs, sorted_values, result_axes=result_axes)


def _assign_mesh_axes(mesh: AbstractMesh, inputs: StackInputs) -> list[tuple[str, ...] | None]:
    """Return the names of the axes of `mesh` that divide each axis of the stack of `inputs`.

    An explicit mesh axis divides what it divides in the inputs. The inputs' types do not show an
    automatic one, so it goes to the first axis that it can divide, preferring that of the grown
    trees. If the inputs are sharded otherwise, XLA reshards them.
    """
    layout = StackLayout.from_inputs(inputs)
    assigned: list[tuple[str, ...]] = [() for _ in layout.shape]
    for array in jax.tree.leaves(inputs):
        for axis, entry in zip(range(len(assigned)), jax.typeof(array).sharding.spec):
            names = tuple(jax.tree.leaves(entry))
            if not assigned[axis] and set(names).isdisjoint(sum(assigned, ())):
                assigned[axis] = names
    for name in mesh.auto_axes:
        for axis in layout.axis_order:
            names = *assigned[axis], name
            if layout.shape[axis] % math.prod(mesh.shape[name] for name in names) == 0:
                assigned[axis] = names
                break
    return [names or None for names in assigned]


def _fit_on_device(
    config: TracedConfig, inputs: StackInputs, sorted_values: SortedValues | None
) -> ModelFields:
    """Fit the stack of `inputs`, all of which have as many stack axes as it has."""
    axis = next((axis for axis, size in enumerate(inputs.X.shape[:-2]) if size > 1), None)
    if axis is None:
        layout, has_one_depth = StackLayout.from_inputs(inputs), inputs.limits.max_depth.size == 1
        inputs = layout.flatten_inputs(inputs)
        trees = fit_flat_stack(config, inputs, sorted_values, has_one_depth)
        return layout.unflatten_arrays(create_model_fields(config.options, trees, inputs.limits))

    def fit_matrix(index: Array) -> ModelFields:  # each matrix needs its own sort
        def select_entry(array: Array) -> Array:  # an index beyond an axis of length 1 is clamped
            return lax.dynamic_index_in_dim(array, index, axis, keepdims=False)

        return _fit_on_device(config, jax.tree.map(select_entry, inputs), sorted_values)

    fields = lax.map(fit_matrix, jnp.arange(inputs.X.shape[axis]))
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, axis), fields)
