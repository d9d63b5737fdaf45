"""Reducing NumPy arrays over their last axis in cache-sized tiles, on threads."""

from collections.abc import Callable, Sequence
from itertools import product
from math import inf, prod

import numpy as np

from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.threads import map_threads, resolve_thread_count

# Merges two lists of partial reductions, element by element.
type CombineFunction = Callable[[Sequence[AnyArray], Sequence[AnyArray]], list[AnyArray]]

# Elements in a tile. On 2,000 × 10,000 elements, half of this took 10% longer and a quarter 40%.
TILE_SIZE = 2**18
MIN_TILE_SAMPLES = 64  # so that combining the tiles' results costs little beside reducing them
MIN_INNER_AXIS_LENGTH = 8  # NumPy is slow on a shorter innermost axis, so those are split first
MAX_BLAS_LENGTH = 10_000  # above this, OpenBLAS starts threads that compete with the pool's


def compute_dot(a: AnyArray, b: AnyArray) -> NumpyArray:
    """Return the dot product of the NumPy arrays `a` and `b` along their last axis."""
    a, b = np.asarray(a), np.asarray(b)
    if a.shape[-1] <= MAX_BLAS_LENGTH and a.strides[-1] == b.strides[-1] == a.itemsize:
        return np.vecdot(a, b)  # uses BLAS, which saves a third of the time of `batched_r2`
    return np.einsum("...i,...i->...", a, b)


def reduce_tiles(
    reduce: Callable[..., list[AnyArray]], combine: CombineFunction, *arrays: AnyArray | None
) -> list[AnyArray]:
    """Return `reduce(*arrays)`, computed one tile at a time.

    `arrays` are None or NumPy arrays that broadcast to (*models, samples), and each result has the
    shape `models`. `combine` merges the results of two ranges of samples. One thread merges all the
    ranges of a model in order, so the result does not depend on the thread count.
    """
    operands = [array for array in arrays if array is not None]
    shape = np.broadcast(*operands).shape
    if prod(shape) <= TILE_SIZE:
        return reduce(*arrays)
    *model_slices, sample_slices = _choose_tile_slices(shape, max(operands, key=np.size))
    model_groups = list(product(*model_slices))

    def reduce_group(models: tuple[slice, ...]) -> list[AnyArray]:
        totals: list[AnyArray] = []
        with np.errstate(all="ignore"):  # this is thread-local; the caller reports NaN
            for samples in sample_slices:
                partials = reduce(*(_slice_tile(array, (*models, samples)) for array in arrays))
                totals = combine(totals, partials) if totals else partials
        return totals

    # glibc retains free memory up to twice the largest block that has been freed. Without this
    # allocation, each tile's temporaries page-fault, and `sums_of_squares` takes 3 times as long.
    np.empty(8 * TILE_SIZE)
    group_totals = map_threads(reduce_group, model_groups, resolve_thread_count(None))
    results = [np.empty(shape[:-1], total.dtype) for total in group_totals[0]]
    for models, totals in zip(model_groups, group_totals):
        for result, total in zip(results, totals):
            result[models] = total
    return list(results)


def _choose_tile_slices(shape: tuple[int, ...], largest: AnyArray) -> list[list[slice]]:
    """Return the slices of each axis of `shape`, so that a tile of `largest` is compact in memory.

    The tile is extended along one axis after another, smallest stride first, up to `TILE_SIZE`.
    """
    tile_shape = [1] * (len(shape) - 1) + [min(shape[-1], MIN_TILE_SAMPLES)]
    strides = np.broadcast_to(largest, shape).strides
    axes = sorted(range(len(shape)), key=lambda axis: abs(strides[axis]) or inf)
    limits = *shape[:-1], min(shape[-1], MAX_BLAS_LENGTH)
    extensions = [(axis, limits[axis]) for axis in axes if shape[axis] >= MIN_INNER_AXIS_LENGTH]
    extensions += [(-1, shape[-1]), *enumerate(shape)]  # if the tile is still below `TILE_SIZE`
    for axis, limit in extensions:
        tile_shape[axis] = min(limit, tile_shape[axis] * (TILE_SIZE // prod(tile_shape)))
    return [
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(shape, tile_shape)
    ]


def _slice_tile(array: AnyArray | None, index: tuple[slice, ...]) -> AnyArray | None:
    """Return `array[index]`, without slicing the axes along which `array` is broadcast."""
    if array is None:
        return None
    axes = zip(index[-array.ndim :], array.shape)
    return array[tuple(part if length > 1 else slice(None) for part, length in axes)]
