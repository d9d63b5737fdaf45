"""Bitmaps of int64 words inside native functions, which list the nonempty bins of a histogram."""

from collections.abc import Callable, Sequence
from functools import partial

from jax import Array, lax

from jaxcart.kernels.primitives.loops import prevent_fusion, read_element, write_element_inline

WORD_SHIFT = 6  # a bit's index shifted right by this is the index of its word


def mark_bit(bitmaps: Sequence[Array], index: Array) -> list[Array]:
    """Return the levels `bitmaps` with bit `index` set in the first, and its word in the next."""

    def set_bit(level: int, bitmap: Array, index: Array) -> Array:
        bit = index >> level * WORD_SHIFT
        word = read_element(bitmap, bit >> WORD_SHIFT) | 1 << (bit & 63)
        return write_element_inline(bitmap, bit >> WORD_SHIFT, word)

    # Each call is traced anew, since XLA copies the bitmap between calls that share one trace.
    return [
        prevent_fusion(partial(set_bit, level))(bitmap, index)
        for level, bitmap in enumerate(bitmaps)
    ]


def for_each_set_bit[Carry](
    word: Array, body_fun: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """Run `carry = body_fun(bit, carry)` for the index of each set bit of `word`, ascending."""

    def visit_lowest_bit(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        word, carry = state
        return word & (word - 1), body_fun(lax.population_count(~word & (word - 1)), carry)

    return lax.while_loop(lambda state: state[0].astype(bool), visit_lowest_bit, (word, carry))[1]
