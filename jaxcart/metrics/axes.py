"""Computing moments along any axis, for arguments of any broadcastable shapes."""

from functools import reduce
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.metrics.moments import Moments, compute_moments, merge_moments
from jaxcart.metrics.tiles import TILE_SIZE
from jaxcart.runtime.arrays import AnyArray, get_array_namespace

type NamedArrays = dict[str, AnyArray]  # by parameter name; optional arguments may be absent

# XLA stores up to four float64 arrays of a block's size, which totals one byte per prediction.
N_BLOCKS = 32


def compute_moments_along_axis(samples: NamedArrays, axis: int, with_sse_direct: bool) -> Moments:
    """Return the moments along `axis` of `samples`.

    `samples` holds "y_true", "y_pred", and optionally "sample_weight" and "mask". On a CPU, XLA
    fuses the whole computation only if the predictions alone are large and need no transposition.
    Other large JAX arrays are processed there in blocks of samples, which bounds the temporaries.
    """
    moved = move_samples_last(samples, axis)
    unfused = [a for name, a in moved.items() if name != "y_pred" or a is not samples["y_pred"]]
    unfused_size = prod(np.broadcast_shapes(*(array.shape for array in unfused)))
    if get_array_namespace(samples["y_true"]) is np or unfused_size <= TILE_SIZE:
        return _compute_masked_moments(samples, axis, with_sse_direct)

    def compute_directly(samples: NamedArrays) -> Moments:
        """Return moments whose fields have one shape and dtype, as `lax.scan` requires."""
        moments = _compute_masked_moments(samples, axis, with_sse_direct)
        return Moments._make(jnp.broadcast_to(m, moments.ssr.shape).astype(float) for m in moments)

    def compute_blockwise(samples: NamedArrays) -> Moments:
        def compute_block(start: AnyArray | int, size: int) -> Moments:
            def slice_block(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(array, start, size, _get_sample_axis(array, axis))

            return compute_directly(jax.tree.map(slice_block, samples))

        def merge_block(moments: Moments, start: AnyArray) -> tuple[Moments, None]:
            return merge_moments(moments, compute_block(start, block_size)), None

        n_samples = moved["y_true"].shape[-1]
        block_size = -(-n_samples // N_BLOCKS)
        first_size = n_samples % block_size or block_size
        starts = np.arange(first_size, n_samples, block_size)
        return lax.scan(merge_block, compute_block(0, first_size), starts)[0]

    return lax.platform_dependent(samples, cpu=compute_blockwise, default=compute_directly)


def _compute_masked_moments(samples: NamedArrays, axis: int, with_sse_direct: bool) -> Moments:
    """Return the moments along `axis` of the `samples` that are not masked."""
    samples = move_samples_last(samples, axis)
    weight = get_effective_weight(samples)
    moments = compute_moments(
        samples["y_true"], samples["y_pred"], weight, with_sse_direct=with_sse_direct
    )
    if (mask := samples.get("mask")) is None:
        return moments
    return moments._replace(n_samples=moments.n_samples - mask.sum(axis=-1))


def get_effective_weight(samples: NamedArrays) -> AnyArray | None:
    """Return the weights of `samples` (sample axis last), 0 where masked. None if all are 1."""
    weight, mask = samples.get("sample_weight"), samples.get("mask")
    if mask is None:
        return weight
    if weight is None:
        return ~mask
    return get_array_namespace(weight).where(mask, weight.dtype.type(0), weight)


def combine_masks(masks: NamedArrays, axis: int) -> AnyArray:
    """Return the union of `masks`, with the samples along `axis`."""
    mask = np.asarray(reduce(np.logical_or, move_samples_last(masks, axis).values()))
    return np.moveaxis(mask, -1, _get_sample_axis(mask, axis))


def check_model_shapes(**shapes: tuple[int, ...]) -> None:
    """Raise `ValueError` unless `shapes`, which exclude the sample axis, broadcast together."""
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"The axes other than the samples do not broadcast: {listing}.") from None


def _get_sample_axis(array: AnyArray, axis: int) -> int:
    """Return `axis` as a non-negative axis of `array`. A one-dimensional array is all samples."""
    return 0 if array.ndim == 1 else axis % array.ndim


def move_samples_last(arrays: NamedArrays, axis: int) -> NamedArrays:
    """Return views of `arrays` with `axis` last. Raise unless they then broadcast together."""
    if not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be an integer; got {axis!r}.")
    moved = {}
    for name, array in arrays.items():
        if array.ndim != 1 and not -array.ndim <= axis < array.ndim:
            raise ValueError(f"{name} has no axis {axis}: its shape is {array.shape}.")
        is_last = _get_sample_axis(array, axis) == array.ndim - 1
        moved[name] = array if is_last else get_array_namespace(array).moveaxis(array, axis, -1)
    if len({array.shape[-1] for array in moved.values()}) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"The numbers of samples along axis {axis} differ: {shapes}.")
    check_model_shapes(**{name: array.shape[:-1] for name, array in moved.items()})
    return moved
