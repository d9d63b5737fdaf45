"""Weighted means and quantiles of groups of rows, bit-identical in NumPy and in JAX.

Boosting uses them for leaf values, where a group is a tree node, and for mean losses, where all
rows form one group. Two things would otherwise make a CPU and an accelerator disagree:

- Float addition depends on the order of the terms. So each term is scaled by a power of two and
  converted to int64, whose sums are exact in any order. See `kernels.primitives.fixed_point`.
- XLA rounds `a * b + c` once where NumPy rounds twice, and may multiply by the inverse of a
  divisor that all elements share. So a product is added here only if it is exact, and such a
  divisor is always a power of two.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcart.kernels.primitives.fixed_point import FIRST_LIMB_BITS, FixedPointScale, decode_limbs
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.floats import TOLERANCE

# The most accumulators of a scatter on a device. A GPU serializes the updates of one element, so
# each group gets several accumulators.
MAX_ACCUMULATORS = 2**16

# An array of the reducer's own kind: NumPy on the host, JAX on a device. The kind is chosen at run
# time, and the operations below are valid for either but not for a mixture.
type _Array = Any


class RowGroups(NamedTuple):
    """An assignment of rows to groups."""

    indices: _Array  # (n_rows,) the group of each row
    weights: _Array  # (n_groups,) the total weight of each group


class GroupedReducer(ABC):
    """Reduces arrays of shape (n_rows,) to one value per group, of shape (n_groups,).

    If `groups` is None, all rows form one group and the results are scalars. Rows of zero `weight`
    affect no result, even if their values are not finite. An empty group's result is unspecified.
    """

    _xp: ModuleType

    def __init__(self, n_rows: int, weight: _Array | None, groups: RowGroups | None) -> None:
        self._n_rows, self._weight, self._groups = n_rows, weight, groups
        # The bits of each fixed-point term, such that the sum of all rows cannot overflow int64.
        self._term_bits = FIRST_LIMB_BITS - n_rows.bit_length()

    def compute_mean(
        self, values: AnyArray, *, n_limbs: int = 2, total_weight: AnyArray | None = None
    ) -> AnyArray:
        """Return the weighted mean of `values` in each group.

        `n_limbs` is 1 or 2. One limb resolves about `2**-62 * n_rows` of a group's largest term,
        and two limbs resolve the square of that fraction. Without groups, a known `total_weight`
        saves a sum.
        """
        values = self._exclude_zero_weight_rows(values)
        if self._weight is None:
            count = float(self._n_rows) if self._groups is None else self._groups.weights
            return self._compute_sum(values, n_limbs, 1 / count)
        weight = self._nonzero_weight
        totals: _Array = total_weight if self._groups is None else self._groups.weights
        if totals is None:
            totals = self.compute_total_weight()
        # A power of two that brings each total below 1, so that `values * weight` stays finite.
        weight_scale = self._choose_scale(totals) * 2.0**-self._term_bits
        terms = values * (weight * self._broadcast_to_rows(weight_scale))
        mean = self._compute_sum(terms, n_limbs, 1 / (totals * weight_scale))
        return self._xp.where(totals > 0, mean, np.nan)

    def compute_total_weight(self) -> AnyArray:
        """Return the sum of the weights, which must not be None, in each group."""
        return self._compute_sum(self._nonzero_weight, 2, 1.0)

    def compute_quantile(self, values: AnyArray, alpha: float) -> AnyArray:
        """Return the weighted `alpha` quantile of `values` in each group.

        That is the smallest value at which the cumulative weight reaches `alpha` of the total. If
        it equals that fraction, within `TOLERANCE`, the result is the midpoint to the next value.
        """
        integer_weight = None
        if self._weight is not None:
            weight = self._nonzero_weight
            scale = self._broadcast_to_rows(self._choose_scale(self._reduce_max(weight)))
            integer_weight = self._xp.rint(weight * scale).astype(np.int64)
        fractions = alpha * np.array([1 - TOLERANCE, 1 + TOLERANCE])
        values = self._exclude_zero_weight_rows(values)
        low, high = self._invert_cdf(values, integer_weight, fractions)
        return self._xp.where(low == high, low, low / 2 + high / 2)

    def _compute_sum(self, terms: _Array, n_limbs: int, factor: _Array) -> _Array:
        """Return `factor` times the fixed-point sum of `terms` in each group.

        `factor` is applied before the scale is removed, so that a mean is finite even if the sum
        is not. A group with a term that is not finite gets infinity or NaN.
        """
        max_magnitude = self._reduce_max(abs(terms))
        scale = self._choose_scale(max_magnitude)
        scaled = terms * self._broadcast_to_rows(scale)
        high_limb = (self._xp.rint(scaled) if n_limbs == 1 else scaled).astype(np.int64)
        limb_sums = [self._reduce_sum(high_limb)]
        if n_limbs == 2:  # NumPy updates `scaled` in place, which saves two temporary arrays
            scaled -= high_limb
            scaled *= 2.0**self._term_bits
            limb_sums.append(self._reduce_sum(scaled.astype(np.int64)))
        total = decode_limbs(tuple(limb_sums), limb_bits=self._term_bits)
        return self._xp.where(
            self._xp.isfinite(max_magnitude), total * factor / scale, max_magnitude
        )

    def _choose_scale(self, bound: _Array) -> _Array:
        """Return the largest power of two whose product with `bound` is below `2**_term_bits`."""
        return FixedPointScale.from_bound(
            bound, n_bits=self._term_bits, min_exponent=FIRST_LIMB_BITS + 1
        ).inverse_unit

    def _broadcast_to_rows(self, group_values: _Array) -> _Array:
        """Return the entry of `group_values` for each row that is not excluded."""
        if self._groups is None:
            return group_values
        return group_values.take(self._nonzero_weight_groups, mode="clip")  # NumPy's fastest mode

    @cached_property
    def _nonzero_weight(self) -> _Array:
        """The weight of each row that is not excluded."""
        return self._exclude_zero_weight_rows(self._weight)

    @cached_property
    def _nonzero_weight_groups(self) -> _Array:
        """The group of each row that is not excluded."""
        assert self._groups is not None
        return self._exclude_zero_weight_rows(self._groups.indices)

    @abstractmethod
    def _exclude_zero_weight_rows(self, values: _Array) -> _Array:
        """Return `values` with the entries of zero-weight rows removed, or set to zero."""

    @abstractmethod
    def _reduce_max(self, magnitudes: _Array) -> _Array:
        """Return the maximum of the non-negative float64 `magnitudes` in each group."""

    @abstractmethod
    def _reduce_sum(self, limbs: _Array) -> _Array:
        """Return the sum of the int64 `limbs` in each group."""

    @abstractmethod
    def _invert_cdf(self, values: _Array, weight: _Array | None, fractions: _Array) -> _Array:
        """Return the smallest of `values` at which the cumulative `weight` reaches `fractions`.

        `weight` is int64, or None for equal weights. The shape is (n_fractions, n_groups).
        """


class _HostReducer(GroupedReducer):
    """The NumPy implementation. It removes zero-weight rows."""

    _xp = np

    @cached_property
    def _nonzero_weight_rows(self) -> _Array | None:
        """The indices of the rows with nonzero weight, or None if those are all the rows."""
        if self._weight is None or (is_nonzero := self._weight > 0).all():
            return None
        return np.flatnonzero(is_nonzero)

    def _exclude_zero_weight_rows(self, values: _Array) -> _Array:
        rows = self._nonzero_weight_rows
        return values if rows is None else values.take(rows)

    def _reduce_max(self, magnitudes: _Array) -> _Array:
        if self._groups is None:
            return magnitudes.max(initial=0)
        # Non-negative floats have the same order as their bits, which compare faster.
        return self._scatter_reduce(np.maximum, magnitudes.view(np.int64)).view(np.float64)

    def _reduce_sum(self, limbs: _Array) -> _Array:
        return limbs.sum() if self._groups is None else self._scatter_reduce(np.add, limbs)

    def _scatter_reduce(self, operation: np.ufunc, terms: _Array) -> _Array:
        """Return the int64 `terms` of each group, reduced with `operation` from zero."""
        assert self._groups is not None
        result = np.zeros(len(self._groups.weights), np.int64)
        operation.at(result, self._nonzero_weight_groups, terms)
        return result

    def _invert_cdf(self, values: _Array, weight: _Array | None, fractions: _Array) -> _Array:
        def invert_group_cdf(rows: _Array | slice) -> _Array:
            group_values = values[rows]
            if weight is None:
                positions = np.ceil(fractions * len(group_values)).astype(np.intp) - 1
                return np.sort(group_values)[np.minimum(positions, len(group_values) - 1)]
            order = np.argsort(group_values)
            cumulative = weight[rows][order].cumsum().astype(np.float64)
            return group_values[order[cumulative[:-1].searchsorted(fractions * cumulative[-1])]]

        if self._groups is None:
            return invert_group_cdf(slice(None))
        indices, n_groups = self._nonzero_weight_groups, len(self._groups.weights)
        # For 8-bit and 16-bit integers, NumPy's stable sort is a radix sort.
        rows_by_group = np.argsort(indices.astype(np.min_scalar_type(n_groups)), kind="stable")
        sizes = np.bincount(indices)
        nonempty_groups = np.flatnonzero(sizes)
        segments = np.split(rows_by_group, sizes[nonempty_groups].cumsum()[:-1])
        result = np.zeros((n_groups, len(fractions)))
        result[nonempty_groups] = list(map(invert_group_cdf, segments))
        return result.T


class _DeviceReducer(GroupedReducer):
    """The JAX implementation. Shapes are static, so it masks zero-weight rows."""

    _xp = jnp

    def _exclude_zero_weight_rows(self, values: _Array) -> _Array:
        return values if self._weight is None else jnp.where(self._weight > 0, values, 0)

    def _reduce_max(self, magnitudes: _Array) -> _Array:
        if self._groups is None:
            return magnitudes.max()
        maxima = self._select_accumulators().max(magnitudes.view(np.int64))
        return maxima.max(axis=0).view(np.float64)

    def _reduce_sum(self, limbs: _Array) -> _Array:
        if self._groups is None:
            return limbs.sum()
        return self._select_accumulators().add(limbs).sum(axis=0)

    def _select_accumulators(self) -> Any:
        """Return the `.at[...]` of each row's element in an (n_copies, n_groups) array of zeros."""
        assert self._groups is not None
        n_groups = len(self._groups.weights)
        n_copies = max(1, min(self._n_rows, MAX_ACCUMULATORS) // n_groups)
        copy_indices = jnp.arange(self._n_rows) % n_copies
        return jnp.zeros((n_copies, n_groups), np.int64).at[copy_indices, self._groups.indices]

    def _invert_cdf(self, values: _Array, weight: _Array | None, fractions: _Array) -> _Array:
        # Sort the rows by (group, value), so that each group is one segment [first, last].
        n_groups = 1 if self._groups is None else len(self._groups.weights)
        indices = jnp.zeros(len(values), np.int32) if self._groups is None else self._groups.indices
        if self._weight is not None:
            indices = jnp.where(self._weight > 0, indices, n_groups)  # zero-weight rows sort last
        weight = jnp.ones(len(values), np.int64) if weight is None else weight
        indices, values, weight = lax.sort((indices, values, weight), num_keys=2)
        offsets = jnp.searchsorted(indices, jnp.arange(n_groups + 1), method="scan_unrolled")
        prefix_sums = jnp.append(0, weight.cumsum())
        first, last = offsets[:-1], offsets[1:] - 1
        group_weights = (prefix_sums[last + 1] - prefix_sums[first]).astype(np.float64)
        targets = fractions[:, None] * group_weights

        # Binary search in all segments at once. It is unrolled, so a GPU never waits for the host.
        low, high = jnp.broadcast_arrays(first, last, targets.astype(first.dtype))[:2]
        for _ in range(len(values).bit_length()):
            middle = (low + high) >> 1
            is_below = (prefix_sums[middle + 1] - prefix_sums[first]).astype(np.float64) < targets
            low, high = (
                jnp.where(is_below, jnp.minimum(middle + 1, high), low),
                jnp.where(is_below, high, middle),
            )
        return values[low[:, 0] if self._groups is None else low]


def create_reducer(
    prototype: AnyArray, weight: AnyArray | None, groups: RowGroups | None = None
) -> GroupedReducer:
    """Return a reducer for arrays of the same kind (NumPy or JAX) and length as `prototype`.

    `weight` has shape (n_rows,), or is None for weights of 1. By default there is one group.
    """
    reducer_type = _DeviceReducer if isinstance(prototype, jax.Array) else _HostReducer
    return reducer_type(prototype.shape[-1], weight, groups)
