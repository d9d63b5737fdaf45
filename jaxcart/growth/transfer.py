"""Transfers from a device to the host that copy only the used part of a buffer."""

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcart.cache import cached_jit
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.devices import is_accelerator
from jaxcart.runtime.matrices import AnyMatrix, read_elements


def fetch_prefix[T](buffers: T, count: int) -> T:
    """Return the first `count` entries of each array in the pytree `buffers`, as NumPy arrays.

    On a CPU the results are views. Release them before the next kernel call, which can update a
    buffer in place only if nothing else refers to it.
    """
    arrays, structure = jax.tree.flatten(buffers)
    if is_accelerator(arrays[0].device):
        arrays = jax.device_get(_slice_prefix(arrays, _round_up_size(count)))
    return jax.tree.unflatten(structure, [np.asarray(array)[:count] for array in arrays])


def fetch_elements(X: AnyMatrix, rows: NumpyArray, features: NumpyArray) -> NDArray[np.float64]:
    """Return `X[rows, features]` on the host, in float64."""
    if not isinstance(X, jax.Array):
        return read_elements(X, rows, features).astype(np.float64, copy=False)
    padding = 0, _round_up_size(len(rows)) - len(rows)
    elements = _gather_elements(X, np.pad([rows, features], [(0, 0), padding]))
    return np.asarray(elements)[: len(rows)].astype(np.float64)


@cached_jit
def _gather_elements(X: jax.Array, indices: jax.Array) -> jax.Array:
    """Return the elements of `X` at `indices`, whose two rows are row and feature indices."""
    return X[indices[0], indices[1]]


@cached_jit(static_argnums=1)
def _slice_prefix[T](buffers: T, count: int) -> T:
    """Return the first `count` entries of each array in the pytree `buffers`, on its device."""
    return jax.tree.map(lambda buffer: buffer[:count], buffers)


def _round_up_size(count: int) -> int:
    """Round `count` up to a size class, since each distinct size costs a compilation."""
    return round_up_capacity(count, 1, 2**16)
