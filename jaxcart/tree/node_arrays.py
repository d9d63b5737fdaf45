"""Converting trees to the `TraversalArrays` that the prediction kernels read, in NumPy."""

import math
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxcart.kernels.traverse import OTHER_CATEGORY_BIT, Subsets, TraversalArrays
from jaxcart.runtime.arrays import AnyArray, NumpyArray, allocate_aligned_zeros
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.floats import to_sortable_bits_in_place
from jaxcart.tree.surrogates import Surrogates


class TreeNodes(Protocol):
    """The members of `Tree` that traversal reads. `Tree` imports these modules for its methods."""

    @property
    def node_count(self) -> int: ...
    @property
    def n_leaves(self) -> int: ...
    @property
    def max_depth(self) -> int: ...
    @property
    def children_right(self) -> NDArray[np.intp]: ...
    @property
    def feature(self) -> NDArray[np.intp]: ...
    @property
    def threshold(self) -> NDArray[np.float64]: ...
    @property
    def missing_go_to_left(self) -> NDArray[np.uint8]: ...
    @property
    def category_offsets(self) -> NDArray[np.intp]: ...
    @property
    def category_codes(self) -> NDArray[np.int32]: ...
    @property
    def category_left(self) -> NDArray[np.bool_]: ...
    @property
    def parent(self) -> NDArray[np.intp]: ...
    @property
    def depth(self) -> NDArray[np.intp]: ...
    @property
    def routing_surrogates(self) -> Surrogates | None: ...


def get_root_indices(trees: Sequence[TreeNodes]) -> NDArray[np.int32]:
    """Return the index of each root when the nodes of `trees` are concatenated."""
    return np.cumsum([0, *(tree.node_count for tree in trees[:-1])], dtype=np.int32)


def build_traversal_arrays(trees: Sequence[TreeNodes], dtype: DTypeLike) -> TraversalArrays:
    """Return the concatenated splits of `trees` as NumPy arrays, for rows of the float `dtype`.

    Thresholds are rounded down to `dtype`, so `value <= threshold` is unchanged for its values.
    """
    exact_threshold = np.concatenate([tree.threshold for tree in trees])
    feature = np.concatenate([tree.feature for tree in trees])
    children_right = np.concatenate([tree.children_right for tree in trees])
    missing_go_to_left = np.concatenate([tree.missing_go_to_left for tree in trees])
    is_split = children_right >= 0
    threshold = _encode_thresholds(exact_threshold, is_split, dtype)

    root = np.repeat(get_root_indices(trees), [tree.node_count for tree in trees])
    links = np.empty((len(feature), 2), np.uint32)
    links[:, 0] = (2 * feature + missing_go_to_left) * is_split
    links[:, 1] = np.where(is_split, root + children_right, np.arange(len(feature)))
    return TraversalArrays._make((threshold, links, _build_subsets(trees), None, None))


def build_surrogate_traversal_arrays(
    trees: Sequence[TreeNodes], dtype: DTypeLike
) -> TraversalArrays:
    """Return `build_traversal_arrays(trees, dtype)`, followed by any surrogates that route rows."""
    arrays = build_traversal_arrays(trees, dtype)
    tables = [tree.routing_surrogates for tree in trees]
    surrogates = [table for table in tables if table]
    if not surrogates:
        return arrays
    roots, n_nodes = get_root_indices(trees), len(arrays.links)
    nodes = np.concatenate([root + table.node for root, table in zip(roots, tables) if table])
    tests = n_nodes + np.arange(len(nodes))
    is_first = np.diff(nodes, prepend=-1) > 0
    next_tests = np.zeros(n_nodes + len(nodes), np.uint32)
    next_tests[np.where(is_first, nodes, tests - 1)] = tests
    flagged_features = np.concatenate(
        [2 * table.feature + table.is_reversed for table in surrogates]
    )
    links = np.concatenate([arrays.links, np.column_stack([flagged_features, tests])])
    exact_threshold = np.concatenate([table.threshold for table in surrogates])
    threshold = _encode_thresholds(exact_threshold, np.ones(len(nodes), bool), dtype)
    threshold, subsets = (
        np.append(arrays.threshold, threshold),
        _build_subsets([*trees, *surrogates]),
    )
    return TraversalArrays._make((threshold, links.astype(np.uint32), subsets, None, next_tests))


def _encode_thresholds(
    exact_threshold: NDArray[np.float64], is_split: NDArray[np.bool_], dtype: DTypeLike
) -> NumpyArray:
    """Return `exact_threshold` as sortable bits of `dtype`; 0 for NaN and outside `is_split`."""
    with np.errstate(over="ignore", under="ignore"):
        threshold = exact_threshold.astype(dtype)
        if threshold.dtype != exact_threshold.dtype:
            np.nextafter(threshold, -np.inf, out=threshold, where=threshold > exact_threshold)
    has_no_threshold = ~is_split | np.isnan(threshold)
    return to_sortable_bits_in_place(threshold, has_no_threshold) * ~has_no_threshold


def _build_subsets(trees: Sequence[TreeNodes | Surrogates]) -> Subsets | None:
    """Return the concatenated categorical splits of `trees`, or None if there are none."""
    codes = np.concatenate([tree.category_codes for tree in trees])
    if not len(codes):
        return None
    n_categories = [np.diff(tree.category_offsets) for tree in trees]
    offsets = np.concatenate([[0], *n_categories]).cumsum().astype(np.uint32)
    entries = 2 * codes.astype(np.uint32) + np.concatenate([tree.category_left for tree in trees])
    return Subsets._make((offsets, entries))


def pad_to_size_class(array: AnyArray, size: int) -> NumpyArray:
    """Return `array` zero-padded to the capacity for `size`, so that trees share a compilation."""
    padded = allocate_size_class(size, array.shape[1:], array.dtype)
    padded[: len(array)] = array
    return padded


def allocate_size_class(size: int, item_shape: tuple[int, ...], dtype: DTypeLike) -> NumpyArray:
    """Return aligned zeros for at least `size` items of `item_shape`."""
    capacity = round_up_capacity(size, 2**12, 2**20)
    return allocate_aligned_zeros(capacity * math.prod(item_shape), dtype).reshape(-1, *item_shape)


def build_padded_arrays(trees: Sequence[TreeNodes], dtype: DTypeLike) -> TraversalArrays:
    """Return the traversal arrays of `trees` for rows of `dtype`, all padded to one length."""
    arrays = convert_subsets_to_masks(build_surrogate_traversal_arrays(trees, dtype))
    size = max(map(len, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda array: pad_to_size_class(array, size + 1), arrays)


def convert_subsets_to_masks(arrays: TraversalArrays) -> TraversalArrays:
    """Return `arrays` with `masks` in place of `subsets`, if every category code has a bit."""
    if arrays.subsets is None or arrays.subsets.entries.max() >> 1 >= OTHER_CATEGORY_BIT:
        return arrays
    if arrays.next_tests is not None:  # a mask does not tell which categories are unlisted
        return arrays
    offsets, entries = (np.asarray(array, np.int64) for array in arrays.subsets)
    masks = np.full(len(arrays.links), -1)
    node = np.repeat(np.arange(len(masks)), np.diff(offsets))  # of each entry
    missing_go_to_left = np.asarray(arrays.links[node, 0] & 1, np.int64)
    # Send every category where missing values go, then flip the listed ones that go the other way.
    masks[node] = np.where(missing_go_to_left, 0, 2**63 - 1)
    np.bitwise_xor.at(masks, node, (entries & 1 ^ missing_go_to_left) << (entries >> 1))
    return TraversalArrays._make((arrays.threshold, arrays.links, None, masks, None))
