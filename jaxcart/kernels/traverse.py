"""The array layout of fitted trees, and the step that takes a row from a node to its child.

The kernels in `jaxcart.kernels.predict` build on these. This module is outside that package because
pickles name it as the module of `Subsets`.

Thresholds are compared as integers (`to_sortable_bits`), which is exact even where XLA flushes
subnormal floats to zero. Indices are 32-bit, so `find_leaf` also runs with x64 off.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.sort_keys import to_sortable_bits

# In a category mask, the bit that stands for missing values and for every code from this one on.
OTHER_CATEGORY_BIT = 62


class Subsets(NamedTuple):
    """The categorical splits, as lists. Node i has `entries[offsets[i]:offsets[i + 1]]`."""

    offsets: Array  # (node + 1,) uint32
    entries: Array  # uint32: 2 × category code + whether it goes left; ascending within a node


class TraversalArrays(NamedTuple):
    """The splits of a tree, or of several concatenated trees.

    A left child directly follows its parent. A leaf is its own right child and sends every row
    right, so a step from a leaf stays there and the kernels need no branch for it.
    """

    # (node,): `to_sortable_bits` of the threshold; or (node, word), split into 32-bit words. Leaves
    # and categorical splits have 0, which is below the bits of every value.
    threshold: Array
    links: Array  # (node, 2) uint32: 2 × feature + whether missing values go left; the right child
    subsets: Subsets | None
    # (node,) int64, an alternative to `subsets` that needs no search. A bit is set for each
    # category that goes right. Numeric splits and leaves have -1.
    masks: Array | None = None
    # (node,) uint32, if there are surrogate splits: the entry to try if a row's value is missing or
    # unlisted, or 0 for none. The surrogates are further entries of the arrays above, after all the
    # nodes. Each is its own right child, and its flag in `links` says whether it is reversed.
    next_tests: Array | None = None


def join_words(words: Array) -> Array:
    """Return the integers whose one or two 32-bit words are the last axis of `words`."""
    return words[..., 0] if words.shape[-1] == 1 else lax.bitcast_convert_type(words, np.uint64)


def is_left_of_threshold(value: Array, threshold: Array, missing_go_to_left: Array) -> Array:
    """Return whether the scalar `value` goes left of `threshold`, given as `to_sortable_bits`."""
    return lax.select(value == value, to_sortable_bits(value) <= threshold, missing_go_to_left)


def is_in_left_subset(
    value: Array,
    entries: Array,
    start: Array,
    stop: Array,
    missing_go_to_left: Array,
    n_search_steps: int | None = None,
) -> Array:
    """Return whether the scalar category code `value` goes left, by binary search.

    The split lists `entries[start:stop]`, as in `Subsets`, and an unlisted code goes where missing
    values do. If `n_search_steps` is given, that many steps are unrolled in place of a loop, and
    must suffice for the list.
    """
    is_listed, goes_left = _find_category(value, entries, start, stop, n_search_steps)
    return lax.select(is_listed, goes_left, missing_go_to_left)


def _find_category(
    value: Array, entries: Array, start: Array, stop: Array, n_search_steps: int | None = None
) -> tuple[Array, Array]:
    """Return whether `entries[start:stop]` lists the code `value`, and if so whether as left."""
    # NaN and negative values become a code that no split lists, and that float32 can represent.
    code = jnp.where(value >= 0, value, 2.0**31 - 2**8).astype(np.uint32)

    def halve_range(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        is_upper_half = read_element(entries, middle) >> 1 <= code
        return lax.select(is_upper_half, middle, low), lax.select(is_upper_half, high, middle)

    bounds = start, stop
    if n_search_steps is None:
        bounds = lax.while_loop(lambda bounds: bounds[0] + 1 < bounds[1], halve_range, bounds)
    for _ in range(n_search_steps or 0):
        bounds = halve_range(bounds)
    entry = read_element(entries, bounds[0])
    return entry >> 1 == code, entry & 1 == 1


def get_category_bit(value: Array) -> Array:
    """Return the index of the bit for each category code in `value`, within a category mask."""
    # Selections of floats, which LLVM does not turn into branches. NaN fails the comparison.
    code, other = value.astype(np.float64), np.float64(OTHER_CATEGORY_BIT)
    code = jnp.where(code < other, code, other)
    code = jnp.where(code >= 0, code, other)
    offset = np.float64(2**52)  # adding this leaves a small integer in the low bits
    return lax.bitcast_convert_type(code + offset, np.int64) & 63


def get_child_node(
    arrays: TraversalArrays,
    node: Array,
    read_feature: Callable[[Array], Array],
    n_search_steps: int | None = None,
) -> Array:
    """Return the child of the scalar `node` that one row goes to, or `node` if it is a leaf.

    `read_feature` maps a feature index to the row's value. `n_search_steps` is as in
    `is_in_left_subset`.
    """
    if arrays.next_tests is not None:
        return _follow_surrogates(arrays, arrays.next_tests, node, read_feature)
    feature_and_flag, right_child = read_element(arrays.links, node)
    value, missing_go_to_left = read_feature(feature_and_flag >> 1), feature_and_flag & 1 == 1
    goes_left = is_left_of_threshold(value, _read_threshold(arrays, node), missing_go_to_left)
    if arrays.masks is not None:
        goes_left |= read_element(arrays.masks, node) >> get_category_bit(value) & 1 == 0
    if arrays.subsets is not None:
        offsets, entries = arrays.subsets
        start, stop = read_element(offsets, node), read_element(offsets, node + 1)
        in_subset = is_in_left_subset(
            value, entries, start, stop, missing_go_to_left, n_search_steps
        )
        goes_left = lax.select(start < stop, in_subset, goes_left)
    return right_child + (node + 1 - right_child) * goes_left.astype(np.uint32)  # without a branch


def _read_threshold(arrays: TraversalArrays, node: Array) -> Array:
    """Return the threshold of the scalar `node`, as one integer."""
    threshold = read_element(arrays.threshold, node)
    return join_words(threshold) if threshold.ndim else threshold


def _follow_surrogates(
    arrays: TraversalArrays, next_tests: Array, node: Array, read_feature: Callable[[Array], Array]
) -> Array:
    """Return what `get_child_node` does, by the first of the split and its surrogates that applies.

    A test applies unless its value is missing or is an unlisted category.
    """
    feature_and_flag, right_child = read_element(arrays.links, node)

    def apply_test(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        test, default_left, _ = carry
        link = read_element(arrays.links, test)[0]
        value = read_feature(link >> 1)
        applies, goes_left = (
            value == value,
            to_sortable_bits(value) <= _read_threshold(arrays, test),
        )
        if arrays.subsets is not None:
            offsets, entries = arrays.subsets
            start, stop = read_element(offsets, test), read_element(offsets, test + 1)
            is_listed, in_subset = _find_category(value, entries, start, stop)
            applies = lax.select(start < stop, is_listed, applies)
            goes_left = lax.select(start < stop, in_subset, goes_left)
        goes_left ^= (link & 1 == 1) & (test != node)
        next_test = read_element(next_tests, test)
        return next_test, lax.select(applies, goes_left, default_left), ~applies & (next_test > 0)

    # The carry is (test, whether the row goes left, whether to apply the test).
    carry = node, feature_and_flag & 1 == 1, right_child != node
    _, goes_left, _ = lax.while_loop(lambda carry: carry[2], apply_test, carry)
    return lax.select(goes_left, node + 1, right_child)


def find_leaf(arrays: TraversalArrays, row: Array, root: ArrayLike = 0) -> Array:
    """Return the leaf that `row`, of shape (feature,), reaches from `root`. It suits `vmap`."""

    def body_fun(nodes: tuple[Array, Array]) -> tuple[Array, Array]:
        _, current = nodes
        return current, get_child_node(arrays, current, partial(read_element, row))

    # The carry is (previous node, current node). They are equal once the row is in a leaf.
    start = jnp.asarray(root, np.uint32)
    return lax.while_loop(lambda nodes: nodes[0] != nodes[1], body_fun, (start + 1, start))[0]
