"""Array types, and NumPy buffers that JAX reads without copying."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

type NumpyArray = NDArray[Any]  # of any dtype
type AnyArray = jax.Array | NumpyArray

# On a CPU, JAX uses a NumPy array's memory directly if its address is a multiple of this.
ALIGNMENT_BYTES = 64


def get_array_namespace(array: object) -> ModuleType:
    """Return `jax.numpy` if `array` is a JAX array or tracer, and `numpy` otherwise."""
    return jnp if isinstance(array, jax.Array) else np


def view_numpy_arrays[T](arrays: T) -> T:
    """Replace each NumPy array in the pytree `arrays` with a new view of it.

    JAX caches the conversion of a NumPy array by object identity, whatever `jax_enable_x64` is.
    If the caller and jaxcart both passed the same object to JAX, one of them would receive the
    other's precision.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, arrays)


def allocate_aligned_zeros(size: int, dtype: DTypeLike) -> NumpyArray:
    """Return a flat array of `size` zeros that JAX passes to a CPU kernel without copying.

    Pages that are never written use no physical memory.
    """
    return _allocate_aligned(np.zeros, size, dtype)


def allocate_aligned_empty(size: int, dtype: DTypeLike) -> NumpyArray:
    """Return an uninitialized array that is aligned like those of `allocate_aligned_zeros`."""
    return _allocate_aligned(np.empty, size, dtype)


def pad_to_capacity(
    values: AnyArray | Sequence[int], capacity: int, dtype: DTypeLike
) -> NumpyArray:
    """Return the one-dimensional `values`, zero-padded to `capacity`, in an aligned array."""
    buffer = allocate_aligned_empty(capacity, dtype)
    buffer[: len(values)], buffer[len(values) :] = values, 0
    return buffer


def count_bytes_to_alignment(array: NumpyArray) -> int:
    """Return the distance from the start of `array` to the first address that is aligned."""
    return -array.__array_interface__["data"][0] % ALIGNMENT_BYTES


def _allocate_aligned(
    allocate: Callable[[int, DTypeLike], NumpyArray], size: int, dtype: DTypeLike
) -> NumpyArray:
    """Over-allocate with `allocate`, and return a view of `size` elements at an aligned address."""
    n_bytes = size * np.dtype(dtype).itemsize
    buffer = allocate(n_bytes + ALIGNMENT_BYTES, np.uint8)
    start = count_bytes_to_alignment(buffer)
    return buffer[start : start + n_bytes].view(dtype)


def make_attributes_read_only(instance: object) -> None:
    """Replace each NumPy attribute of `instance`, which may be frozen, by a read-only view."""
    state = vars(instance)
    for name, value in state.items():
        if isinstance(value, np.ndarray):
            state[name] = make_read_only(value)


def make_read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return a read-only view of `array`, or `array` itself if it is already read-only."""
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array
