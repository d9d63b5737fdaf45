"""A stable sort of keys by rank, in native loops.

XLA's own sort takes 90 ns or more per key on the CPU, and cannot be part of a native function.
Here a short range is sorted by insertion, and a long one by a least-significant-digit radix sort.

Everything is in one uint64 buffer, whose length is `get_sort_buffer_size(capacity)`:

    [ keys: capacity | copy of the keys: capacity | buckets: RADIX_BUCKET_COUNT | spare: 1 ]
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.interface import RADIX_BUCKET_COUNT
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.sort_keys import get_key_rank

# Up to this many keys, insertion is faster than clearing and summing the buckets.
MAX_INSERTION_SORT_SIZE = 40


def sort_range(
    buffer: Array, start: Array, stop: Array, get_key: Callable[[Array, Array], Array]
) -> Array:
    """Return `buffer` with `[start, stop)` replaced by keys that are stably sorted by rank.

    The keys are `get_key(position, buffer[position])`.
    """

    def write_key(position: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        buffer, rank_or, rank_and = carry
        key = get_key(position, read_element(buffer, position))
        buffer = write_element(buffer, position, key)
        return buffer, rank_or | get_key_rank(key), rank_and & get_key_rank(key)

    carry = buffer, jnp.int64(0), jnp.int64(-1)
    buffer, rank_or, rank_and = fori_loop(start, stop, write_key, carry)
    # Both sorts are always called. The one that is not needed runs no iterations.
    is_short = stop - start <= MAX_INSERTION_SORT_SIZE
    insert_key = partial(_insert_key, start)
    buffer = fori_loop(start + 1, jnp.where(is_short, stop, start), insert_key, buffer)
    return _sort_by_digits(buffer, start, stop, jnp.where(is_short, 0, rank_or ^ rank_and))


def _get_bit_length(value: Array) -> Array:
    """Return `int.bit_length` of the non-negative int64 `value`."""
    return 64 - lax.clz(value)


def _insert_key(start: Array, position: Array, buffer: Array) -> Array:
    """Return `buffer` with the key at `position` inserted into the sorted `[start, position)`."""

    def shift_key(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        buffer, target, previous_key = carry
        buffer = write_element(buffer, target, previous_key)
        return buffer, target - 1, read_element(buffer, target - 2)

    def should_shift(carry: tuple[Array, Array, Array]) -> Array:
        _, target, previous_key = carry
        return (target > start) & (get_key_rank(previous_key) > get_key_rank(key))

    key = read_element(buffer, position)
    buffer = write_element(buffer, position, key)  # orders that read before the writes below
    carry = buffer, position, read_element(buffer, position - 1)
    buffer, target, _ = lax.while_loop(should_shift, shift_key, carry)
    return write_element(buffer, target, key)


def _sort_by_digits(buffer: Array, start: Array, stop: Array, varying_bits: Array) -> Array:
    """Return `buffer` with `[start, stop)` sorted by one counting sort for each digit of the rank.

    `varying_bits` has a 1 in each bit where two of the ranks differ. The digits cover only the
    range from its lowest to its highest 1, so 0 sorts nothing. The passes move the keys back and
    forth between their two copies.
    """
    buckets_start = len(buffer) - RADIX_BUCKET_COUNT - 1
    capacity = buckets_start // 2
    lowest_bit = _get_bit_length(varying_bits & -varying_bits) - 1
    n_bits = jnp.where(varying_bits == 0, 0, _get_bit_length(varying_bits) - lowest_bit)
    # Every pass clears and sums all buckets, so they should not far outnumber the keys.
    max_digit_bits = jnp.clip(
        _get_bit_length(stop - start) + 1, 1, RADIX_BUCKET_COUNT.bit_length() - 1
    )
    n_passes = lax.div(n_bits + max_digit_bits - 1, max_digit_bits)
    digit_bits = lax.div(n_bits + n_passes - 1, jnp.maximum(n_passes, 1))
    buckets_stop = buckets_start + (1 << digit_bits)

    def sort_by_digit(pass_index: Array, buffer: Array) -> Array:
        source = (pass_index & 1) * capacity

        def get_bucket(key: Array) -> Array:
            shifted_rank = get_key_rank(key) >> (lowest_bit + pass_index * digit_bits)
            return buckets_start + (shifted_rank & ((1 << digit_bits) - 1))

        def clear_bucket(bucket: Array, buffer: Array) -> Array:
            return write_element(buffer, bucket, 0)

        def count_key(index: Array, buffer: Array) -> Array:
            bucket = get_bucket(read_element(buffer, index))
            return write_element(buffer, bucket, read_element(buffer, bucket) + 1)

        def accumulate_count(bucket: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Replace the bucket's count by the index at which its keys will end."""
            buffer, cursor = carry
            cursor = cursor + read_element(buffer, bucket)
            return write_element(buffer, bucket, cursor), cursor

        def move_key(n_moved: Array, buffer: Array) -> Array:
            """Move the last remaining key to the end of its bucket, which keeps the sort stable."""
            key = read_element(buffer, source + stop - 1 - n_moved)
            target = read_element(buffer, get_bucket(key)) - 1
            return write_element(write_element(buffer, get_bucket(key), target), target, key)

        buffer = fori_loop(buckets_start, buckets_stop, clear_bucket, buffer)
        buffer = fori_loop(source + start, source + stop, count_key, buffer)
        target_start = (capacity - source + start).astype(np.uint64)
        buffer, _ = fori_loop(buckets_start, buckets_stop, accumulate_count, (buffer, target_start))
        return fori_loop(0, stop - start, move_key, buffer)

    def copy_back(position: Array, buffer: Array) -> Array:
        return write_element(buffer, position, read_element(buffer, capacity + position))

    buffer = fori_loop(0, n_passes, sort_by_digit, buffer)
    return fori_loop(start, jnp.where(n_passes & 1, stop, start), copy_back, buffer)
