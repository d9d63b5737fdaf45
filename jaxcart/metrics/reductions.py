"""Reductions over the samples (the last axis) that never store all their terms at once.

Each has two implementations. On JAX arrays, XLA fuses the terms into the reduction. NumPy arrays
are reduced in tiles on threads, since copying one to JAX takes longer than reducing it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.metrics.terms import Terms
from jaxcart.metrics.tiles import TILE_SIZE, CombineFunction, compute_dot, reduce_tiles
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace


def compute_weighted_sums(
    compute_terms: Callable[..., Terms],
    weight: AnyArray | None,
    weight_scale: AnyArray | None,
    first_array: AnyArray,
    *other_arrays: AnyArray | None,
) -> list[AnyArray]:
    """Return Σ weight · weight_scale · valuesᵖ for each term (values, p).

    The terms are `compute_terms(first_array, *other_arrays)`, which must be elementwise. `weight`
    and `weight_scale` are 1 if None. A value with zero weight adds 0, even if it is not finite.
    That needs an extra selection (`mask_nonfinite`), which is skipped where possible.
    """
    xp, arrays = get_array_namespace(first_array), (first_array, *other_arrays)

    def iterate_factors(
        weight: AnyArray | None,
        scale: AnyArray | None,
        *operands: AnyArray | None,
        mask_nonfinite: bool,
    ) -> Iterator[tuple[AnyArray, AnyArray | None]]:
        """Yield each term's weighted values, and its second factor if the power is 2."""
        scaled_weight = weight if weight is None or scale is None else weight * scale
        for values, power in compute_terms(*operands):
            if weight is not None and mask_nonfinite:
                values = xp.where((weight == 0) & ~xp.isfinite(values), 0, values)
            weighted = values if scaled_weight is None else scaled_weight * values
            yield weighted, values if power == 2 else None

    def sum_tile(*tiles: AnyArray | None, mask_nonfinite: bool = False) -> list[AnyArray]:
        factors = iterate_factors(*tiles, mask_nonfinite=mask_nonfinite)
        sums: list[AnyArray] = [
            a.sum(axis=-1) if b is None else compute_dot(a, b) for a, b in factors
        ]
        if mask_nonfinite or weight is None or not any(xp.isnan(total).any() for total in sums):
            return sums
        return sum_tile(*tiles, mask_nonfinite=True)

    def sum_fused(mask_nonfinite: bool) -> list[AnyArray]:
        factors = iterate_factors(weight, weight_scale, *arrays, mask_nonfinite=mask_nonfinite)
        products = jnp.broadcast_arrays(*(a if b is None else a * b for a, b in factors))
        # On a CPU, XLA passes a single sum to a library routine. That is twice as fast as its own
        # loop but cannot select, so XLA would store the masked values. A duplicate prevents that.
        is_duplicated = mask_nonfinite and len(products) == 1
        sums = _sum_fused(list(products) * (1 + is_duplicated))
        return [sums[0] / 2 + sums[1] / 2] if is_duplicated else sums

    if xp is np:
        return reduce_tiles(sum_tile, _combine_pairwise(np.add), weight, weight_scale, *arrays)
    if weight is None or not weight.size <= TILE_SIZE < first_array.size:
        return sum_fused(weight is not None)
    # Many models share few weights, so on a CPU it is faster to check them for zeros first.
    sum_unmasked, sum_masked = partial(sum_fused, False), partial(sum_fused, True)
    return lax.platform_dependent(
        cpu=lambda: lax.cond((weight == 0).any(), sum_masked, sum_unmasked), default=sum_masked
    )


def compute_max(compute_term: Callable[..., AnyArray], *arrays: AnyArray | None) -> AnyArray:
    """Return the maximum of the elementwise `compute_term(*arrays)` over the last axis."""

    def reduce_tile(*tiles: AnyArray | None) -> list[AnyArray]:
        return [compute_term(*tiles).max(axis=-1)]

    if get_array_namespace(arrays[0]) is np:
        return reduce_tiles(reduce_tile, _combine_pairwise(np.maximum), *arrays)[0]
    term = lax.stop_gradient(compute_term(*arrays))
    return _reduce_fused([term], _combine_pairwise(jnp.maximum), _get_min_value)[0]


def find_weighted_maxima(y: AnyArray, weight: AnyArray) -> list[AnyArray]:
    """Return three maxima over the last axis, computed in one pass.

    They are the largest `weight`, the largest `y` that has that weight, and the largest |`y`| that
    has nonzero weight.
    """
    xp = get_array_namespace(y)

    def mask_magnitudes(y: AnyArray, weight: AnyArray) -> AnyArray:
        return xp.where(weight != 0, compute_magnitude(y), 0)

    def reduce_tile(y: NumpyArray, weight: NumpyArray) -> list[AnyArray]:
        max_weight = weight.max(axis=-1)
        targets = np.where(weight == max_weight[..., None], y, _get_min_value(y.dtype))
        return [max_weight, targets.max(axis=-1), mask_magnitudes(y, weight).max(axis=-1)]

    def combine_maxima(a: Sequence[AnyArray], b: Sequence[AnyArray]) -> list[AnyArray]:
        target = xp.where(a[0] > b[0], a[1], xp.where(a[0] < b[0], b[1], xp.maximum(a[1], b[1])))
        return [xp.maximum(a[0], b[0]), target, xp.maximum(a[2], b[2])]

    if xp is np:
        return reduce_tiles(reduce_tile, combine_maxima, y, weight)
    # XLA does not allow floats of different widths in one reduction.
    targets = y.astype(float) if jnp.issubdtype(y.dtype, jnp.floating) else y
    terms = list(jnp.broadcast_arrays(weight.astype(float), targets, mask_magnitudes(y, weight)))
    return _reduce_fused(lax.stop_gradient(terms), combine_maxima, _get_min_value)


def compute_magnitude(values: AnyArray) -> AnyArray:
    """Return the absolute `values` as float64."""
    return get_array_namespace(values).abs(values.astype(np.float64, copy=False))


def _get_min_value(dtype: np.dtype) -> NumpyArray:
    """Return the smallest value of `dtype`, which is the identity element of a maximum."""
    if dtype.kind == "b":
        return np.asarray(False)
    return np.asarray(np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf, dtype)


def _combine_pairwise(combine: Callable[..., AnyArray]) -> CombineFunction:
    """Return a function that applies `combine` to the corresponding elements of two lists."""
    return lambda a, b: list(map(combine, a, b))


def _reduce_fused(
    terms: Sequence[AnyArray],
    combine: CombineFunction,
    get_identity: Callable[[np.dtype], NumpyArray],
) -> list[AnyArray]:
    """Reduce all `terms` in one `lax.reduce`, which XLA fuses with the code that computes them.

    With separate reductions, XLA would store their common subexpressions. With a single operand,
    it may store that operand for a library routine, so a single term is duplicated.
    """
    operands = list(terms) * (1 if len(terms) > 1 else 2)
    identities = [get_identity(operand.dtype) for operand in operands]
    return lax.reduce(operands, identities, combine, [terms[0].ndim - 1])[: len(terms)]


@jax.custom_jvp
def _sum_fused(terms: list[Array]) -> list[AnyArray]:
    """Return the sum of each of `terms` over the last axis, from one reduction."""
    return _reduce_fused(terms, _combine_pairwise(jnp.add), partial(np.zeros, ()))


@_sum_fused.defjvp
def _differentiate_fused_sum(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[list[AnyArray], list[AnyArray]]:
    """Return `_sum_fused` of `primals`, and plain sums of `tangents`, which JAX can transpose."""
    return _sum_fused(*primals), [tangent.sum(axis=-1) for tangent in tangents[0]]
