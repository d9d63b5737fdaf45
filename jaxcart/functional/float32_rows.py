"""Keeping the rows of a float64 matrix in their leaves when JAX rounds them to float32.

With x64 off, a `JaxModel` compares JAX rows with a second set of thresholds, in float32. Each lies
between its node's two nearest training values, which settles the rows that the tree was grown on.
Two problems remain:

- A row of weight 0, such as an out-of-bag row, may round across the threshold. So the threshold is
  moved between the nearest values of the whole column.
- The nearest values may be *merged*: distinct, but equal in float32. No threshold separates them,
  so the model must reject float32 rows if a training row would reach another leaf.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxcart.cache import cached_jit
from jaxcart.export.jax_model import JaxModel
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.floats import to_sortable_bits_in_place


class SortedValues(NamedTuple):
    """Each feature's values in ascending order, as unsigned integers that compare as they do.

    The shapes are (feature, 1 + row + 1): a minimum and a maximum enclose each feature's values.
    Missing values equal that maximum.
    """

    float64_bits: AnyArray
    float32_bits: AnyArray  # of the same values, rounded


@np.errstate(over="ignore", under="ignore")
def sort_inexact_values(X: AnyArray) -> SortedValues | None:
    """Return the sorted values of `X`, or None if rounding to float32 changes none of them."""
    if X.dtype == np.float32:
        return None
    matrix = np.asarray(X)
    if np.array_equal(matrix.astype(np.float32), matrix, equal_nan=True):
        return None
    values = np.array(matrix.T, np.float64, order="C")
    values.sort()

    def to_padded_bits(values: NumpyArray) -> NumpyArray:
        bits = to_sortable_bits_in_place(values, np.isnan(values))
        padded = np.pad(bits, [(0, 0), (1, 1)])
        padded[:, -1] = np.iinfo(bits.dtype).max
        return padded

    rounded = values.astype(np.float32)
    return SortedValues(to_padded_bits(values), to_padded_bits(rounded))


def find_merged_features(values: SortedValues) -> NDArray[np.bool_]:
    """Return a mask of the features that have two of `values` which only float64 tells apart."""
    exact, rounded = map(np.asarray, values)
    return ((exact[:, 1:] > exact[:, :-1]) & (rounded[:, 1:] == rounded[:, :-1])).any(1)


@cached_jit
def adjust_float32_thresholds(
    links: Array, float32_thresholds: Array, float64_thresholds: Array, values: SortedValues
) -> tuple[Array, Array]:
    """Move `float32_thresholds` so that each divides `values` as its float64 threshold does.

    The arrays are those of `NodeFields`. Returns the new thresholds, and a mask of the features for
    which that is impossible at some node. Such a node keeps its threshold.
    """
    (n_features, length), nodes = values.float64_bits.shape, jnp.arange(links.shape[-2])
    feature, is_split = links[..., 0] >> 1, links[..., 1] != nodes
    threshold = lax.bitcast_convert_type(float64_thresholds, np.uint64)
    exact, rounded = map(jnp.asarray, values)

    def halve_interval(step: Array, index: Array) -> Array:
        candidate = jnp.minimum(index + (1 << n_steps - 1 - step), length - 1)
        return jnp.where(exact[feature, candidate] <= threshold, candidate, index)

    n_steps = length.bit_length()
    last_left = lax.fori_loop(0, n_steps, halve_interval, jnp.zeros_like(feature, np.int64))
    left, right = rounded[feature, last_left], rounded[feature, last_left + 1]
    current = float32_thresholds[..., 0]
    adjusted = jnp.where(is_split & (left < right), jnp.clip(current, left, right - 1), current)
    is_inseparable = is_split & (left == right)
    return adjusted[..., None], jnp.zeros(n_features, bool).at[feature].max(is_inseparable)


@np.errstate(over="ignore", under="ignore")
def has_moved_rows(model: JaxModel, X: AnyArray, features: NDArray[np.bool_]) -> bool:
    """Return whether float32 sends a row of `X` to another leaf of some tree of `model`.

    Only the mask of `features` can have that effect, and only where it has merged values.
    """
    matrix = np.asarray(X)
    is_candidate = np.zeros(len(matrix), bool)
    for column in matrix.T[features]:
        rounded = column.astype(np.float32)
        distinct = np.unique(column).astype(np.float32)
        is_candidate |= np.isin(rounded, distinct[1:][distinct[1:] == distinct[:-1]])
    rows = matrix[is_candidate]
    return not np.array_equal(model.apply(rows), model.apply(jax.device_put(np.float32(rows))))
