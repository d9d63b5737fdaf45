"""Reading and replacing the arrays of a `JaxModel`: its splits, its values, and models of a stack.

The functions take JAX arrays, or the NumPy arrays that `jax.device_get` leaves in a model.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.cache import cached_jit
from jaxcart.kernels.traverse import Subsets
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.sharding import call_with_auto_sharding
from jaxcart.tree.structure import LEAF, UNDEFINED


class Splits(NamedTuple):
    """The splits of a model as in `Tree`, in arrays of shape (..., n_nodes)."""

    children_left: Array
    children_right: Array
    feature: Array
    threshold: Array
    missing_go_to_left: Array


def read_splits(links: Array, thresholds: Array, subsets: Subsets | None) -> Splits:
    """Decode the fields `links` and `subsets` of a `JaxModel`, and one set of its `thresholds`.

    The decoded thresholds are float32 if `thresholds` has one word, and float64 if it has two.
    """
    xp, n_bytes = get_array_namespace(links), 4 * thresholds.shape[-1]
    with use_kernel_settings():
        test, right = (links[..., column].astype(np.int32) for column in range(2))
        nodes = xp.arange(links.shape[-2], dtype=np.int32)
        is_leaf = right == nodes
        # The sortable bits are the sign bit plus or minus the bits of the magnitude.
        bits = xp.array(thresholds).view(f"u{n_bytes}")[..., 0]
        sign_bit = bits.dtype.type(1 << 8 * n_bytes - 1)
        threshold = xp.where(bits >= sign_bit, bits - sign_bit, -bits).view(f"f{n_bytes}")
        if subsets is not None:
            is_categorical = subsets.offsets[..., :-1] < subsets.offsets[..., 1:]
            threshold = xp.where(is_categorical, np.nan, threshold)
        return Splits(
            children_left=xp.where(is_leaf, LEAF, nodes + 1),
            children_right=xp.where(is_leaf, LEAF, right),
            feature=xp.where(is_leaf, UNDEFINED, test >> 1),
            threshold=xp.where(is_leaf, UNDEFINED, threshold),
            missing_go_to_left=~is_leaf & (test & 1 == 1),  # a surrogate's entry has a flag too
        )


@use_kernel_settings()
def count_leaves(roots: Array, links: Array) -> Array:
    """Return each model's number of leaves, given its fields `roots` and `links`.

    A tree has one more leaf than splits. A padding tree has the last node as its root.
    """
    xp, n_nodes = get_array_namespace(links), links.shape[-2]
    is_split = links[..., 1] != xp.arange(n_nodes, dtype=np.uint32)
    return is_split.sum(-1, dtype=np.int32) + (roots != n_nodes - 1).sum(-1, dtype=np.int32)


@np.errstate(all="ignore")
def compute_residual(array: NumpyArray) -> NumpyArray:
    """Return ``array - float32(array)`` for a float64 `array`, with a last axis of uint32 words."""
    rounded = array.astype(np.float32)
    rounded[np.abs(rounded) < np.finfo(np.float32).tiny] = 0  # XLA flushes subnormals to zero
    return (array - rounded)[..., None].view(np.uint32)


def select_models[T](arrays: T, stack_shape: tuple[int, ...], index: object) -> T:
    """Return the pytree `arrays`, whose leading axes are `stack_shape`, at `index` along those."""
    n_models, leaves = math.prod(stack_shape), jax.tree.leaves(arrays)
    if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(index)):
        indices: AnyArray = jnp.arange(n_models, dtype=np.int32).reshape(stack_shape)[index]
    else:
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(part) if isinstance(part, jax.Array) else part for part in parts)
        indices = np.asarray(np.arange(n_models, dtype=np.int32).reshape(stack_shape)[parts])
    if not any(isinstance(leaf, jax.Array) for leaf in (*leaves, indices)):
        selected = _take_entries(len(stack_shape), leaves, indices)
    else:
        with use_kernel_settings():
            selected = _take_device_entries(len(stack_shape), leaves, indices)
    return jax.tree.unflatten(jax.tree.structure(arrays), selected)


def _take_entries(n_axes: int, leaves: list[AnyArray], indices: AnyArray) -> list[AnyArray]:
    """Return the entries of `leaves` at `indices`, which count along their first `n_axes`."""
    return [
        leaf.reshape(math.prod(leaf.shape[:n_axes]), *leaf.shape[n_axes:])[indices, ...]
        for leaf in leaves
    ]


@cached_jit(static_argnums=0)
def _take_device_entries(n_axes: int, leaves: list[Array], indices: Array) -> list[AnyArray]:
    """Apply `_take_entries` to `leaves` that may be sharded. The results are replicated."""
    return call_with_auto_sharding(lambda *args: _take_entries(n_axes, *args), leaves, indices)
