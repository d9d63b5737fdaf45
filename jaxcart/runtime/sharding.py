"""Handling arrays that are sharded over several devices."""

from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.settings import suspend_placement_rules, use_kernel_settings


def gather_to_device(array: jax.Array) -> jax.Array:
    """Return `array` on one device that can run the kernels, with no mesh in its type."""
    (device,) = resolve_devices(None, array)
    has_mesh = (
        isinstance(array.sharding, NamedSharding) or not jax.typeof(array).sharding.mesh.empty
    )
    if not has_mesh and array.devices() == {device}:
        return array
    if not array.is_fully_addressable:
        raise ValueError(
            "The array is sharded over several processes, and jaxcart works within one. Gather it "
            "with jax.experimental.multihost_utils.process_allgather."
        )
    with use_kernel_settings():
        # The type of this copy still names the mesh, so a new array is built from its buffer.
        copy = jax.device_put(array, device)
        return jax.make_array_from_single_device_arrays(copy.shape, copy.sharding, [copy])


def shard_like(X: jax.Array, result: AnyArray) -> jax.Array:
    """Return `result`, whose first axis is the rows of `X`, sharded as those rows are."""
    sharding = X.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    elif isinstance(result, jax.Array) and result.sharding == sharding:
        return result
    with suspend_placement_rules():
        return jax.device_put(result, sharding)


def replicate_like[T](X: jax.Array, arrays: T) -> T:
    """Return the pytree `arrays`, with each single-device array replicated over the mesh of `X`."""
    if isinstance(X, jax.core.Tracer) or not isinstance(X.sharding, NamedSharding):
        return arrays
    mesh = X.sharding.mesh

    def replicate_array(array: AnyArray) -> AnyArray:
        if isinstance(array, jax.core.Tracer) or len(getattr(array, "devices", set)()) > 1:
            return array
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(replicate_array, arrays)


def call_with_auto_sharding[Result](
    function: Callable[..., Result], *arguments: object, result_axes: tuple[object, ...] = ()
) -> Result:
    """Return `function(*arguments)`, traced as if the arguments' mesh had no explicit axes.

    On an explicit mesh axis, JAX requires an output sharding for each gather, slice and reduction.
    Here the compiler chooses them. `result_axes` names the mesh axis of each leading axis of the
    results.
    """
    for leaf in jax.tree.leaves(arguments):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                auto_sharded_function = jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=PartitionSpec(*result_axes)
                )
                return auto_sharded_function(*arguments)
    return function(*arguments)
