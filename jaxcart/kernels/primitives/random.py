"""Random numbers as hashes of a node's seed, with no generator state.

Each number is a pure function of `(seed, stream, index)`. The seed is the node's, the stream says
what the number is for, and the index tells apart the numbers of one stream, such as one for each
feature. A tree is therefore the same on any device, and in whatever order its nodes are grown.
"""

import math
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.runtime.arrays import AnyArray

CHILD_STREAM = 1  # the seeds of a node's children
FEATURE_ORDER_STREAM = 2  # the order in which a node samples features
TIE_ORDER_STREAM = 3  # the priority of features whose gains tie
THRESHOLD_STREAM = 4  # a random threshold
MISSING_SIDE_STREAM = 5  # the side of the missing values in a random split
CATEGORY_ORDER_STREAM = 6  # the sides of the categories in a random split
_MAX_STREAMS = 8

SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # between consecutive states of SplitMix64


def hash_seed(seed: Array, stream: int, index: ArrayLike) -> Array:
    """Return the random uint64 number `index` of `stream`, by SplitMix64 started at `seed`."""
    counter = lax.convert_element_type(index, np.uint64) * np.uint64(_MAX_STREAMS)
    return mix_bits(seed + (counter + np.uint64(stream)) * SPLITMIX_INCREMENT)


def mix_bits[Bits: AnyArray](bits: Bits) -> Bits:
    """Return SplitMix64's output for the uint64 state `bits`. The function is a bijection."""
    state = cast(Array, bits)  # a NumPy array has the same operators
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return cast(Bits, state ^ (state >> np.uint64(31)))


def sample_uniform(seed: Array, stream: int, index: ArrayLike) -> Array:
    """Return a uniform float64 in `[0, 1)`, from `hash_seed(seed, stream, index)`."""
    return (hash_seed(seed, stream, index) >> np.uint64(11)).astype(np.int64) * 2.0**-53


def sample_integer(limit: ArrayLike, seed: Array, stream: int, index: ArrayLike) -> Array:
    """Return a uniform int64 in `[0, limit)`, from `hash_seed`. `limit` must be under 2**31."""
    return (hash_seed(seed, stream, index) >> np.uint64(32)).astype(np.int64) * limit >> 32


def compute_max_feistel_steps(n_features: int) -> int:
    """Return the most steps that `sample_feature` can need for `n_features` features.

    That is one more than the number of indices in its square that are not features.
    """
    return (math.isqrt(n_features - 1) + 1) ** 2 - n_features + 1


def sample_feature(
    seed: Array, draw_index: Array, n_features: Array, n_steps: int | None = None
) -> Array:
    """Return entry `draw_index` of a random permutation of `range(n_features)`, given by `seed`.

    The permutation is never stored, so sampling without replacement needs no memory:

    1. A four-round Feistel network permutes `range(side**2)`, the smallest square that holds
       `n_features` indices.
    2. The network is applied again while the result is not a feature ("cycle walking"), which
       permutes `range(n_features)`.
    3. A random rotation makes every feature equally likely at every draw.

    If `n_steps` is `compute_max_feistel_steps(n_features)`, step 2 is unrolled. The program then
    has no data-dependent loop, for which an accelerator would wait on the host.
    """
    side = jnp.ceil(jnp.sqrt(n_features)).astype(np.int64)

    def permute_index(index: Array) -> Array:
        high = lax.div(index.astype(np.uint32), side.astype(np.uint32)).astype(np.int64)
        low = index - high * side
        for round_index in range(4):
            hash_index = 4 * low + round_index + 1  # index 0 is for the rotation
            total = high + sample_integer(side, seed, FEATURE_ORDER_STREAM, hash_index)
            high, low = low, jnp.where(total < side, total, total - side)
        return high * side + low

    def walk_cycle(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index = permute_index(carry[0])
        return index, index >= n_features

    start = jnp.minimum(draw_index, n_features - 1)
    if n_steps is None:
        feature, _ = lax.while_loop(lambda carry: carry[1], walk_cycle, (start, jnp.bool_(True)))
    else:
        feature = permute_index(start)
        for _ in range(n_steps - 1):
            feature = jnp.where(feature < n_features, feature, permute_index(feature))
    rotated = feature + sample_integer(n_features, seed, FEATURE_ORDER_STREAM, 0)
    return jnp.where(rotated < n_features, rotated, rotated - n_features)
