"""`Tree.float32_sides`: where the training values go that float32 cannot tell from a threshold.

An export for float32 rows must send all the values that round to the same float32 as a threshold
to one child. A tree that grew on all rows knows from its `neighbours` which child that is. One that
grew on a sample does not, since any other row may hold such a value. So `fit` records the answer,
while it still has the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.runtime.matrices import AnyMatrix, HostMatrix, to_host_matrix
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.structure import Tree

# Bit flags. A side whose flag is clear has no such value. One whose flag is set may have one.
LEFT_SIDE, RIGHT_SIDE = 1, 2
BOTH_SIDES = LEFT_SIDE | RIGHT_SIDE

_HASH_MULTIPLIER = np.uint32(0x9E3779B1)  # a prime near 2**32 over the golden ratio
_MAX_HASH_BITS = 24
_MIN_ELEMENTS_PER_THREAD = 2**18  # of the matrix and the node arrays


def create_unknown_sides(node_count: int) -> NDArray[np.int8]:
    """Return the `float32_sides` of a sampled tree whose other training rows were not examined."""
    return np.full(node_count, BOTH_SIDES, np.int8)


@np.errstate(all="ignore")
def record_float32_sides(trees: Sequence[Tree], X: AnyMatrix, n_threads: int) -> list[Tree]:
    """Return copies of `trees` with the `float32_sides` of all the rows of `X`."""
    # In a feature of float32 values, the only candidate is the rounded threshold itself.
    parts = [
        LEFT_SIDE + (tree.threshold.astype(np.float32) > tree.threshold).view(np.int8)
        for tree in trees
    ]
    if trees and X.dtype != np.float32 and _has_rounded_values(matrix := to_host_matrix(X)):
        sides, features = np.concatenate(parts), np.concatenate([tree.feature for tree in trees])
        thresholds = np.concatenate([tree.threshold for tree in trees])
        _update_float64_features(sides, features, thresholds, matrix, n_threads)
        parts = np.split(sides, np.cumsum([tree.node_count for tree in trees]))
    return [replace(tree, float32_sides=part) for tree, part in zip(trees, parts)]


def _has_rounded_values(X: HostMatrix) -> bool:
    """Return whether float32 changes a value of `X`. This stops at the first block that has one."""
    values = X.data if isinstance(X, sparse.csr_array) else X
    n_blocks = 1 + values.size // _MIN_ELEMENTS_PER_THREAD
    return any(
        ((block.astype(np.float32) != block) & (block == block)).any()
        for block in np.array_split(values, n_blocks)
    )


def _update_float64_features(
    sides: NDArray[np.int8],
    features: NDArray[np.intp],
    thresholds: NDArray[np.float64],
    X: HostMatrix,
    n_threads: int,
) -> None:
    """Set `sides` at each node whose entry of `features` has values in `X` that float32 rounds."""
    split_nodes = np.flatnonzero(features >= 0)
    split_features = features[split_nodes].astype(np.min_scalar_type(X.shape[1]))
    # For 8-bit and 16-bit integers, NumPy's stable sort is a radix sort.
    split_nodes = split_nodes[split_features.argsort(kind="stable")]
    counts = np.bincount(split_features)
    ends, read_values = counts.cumsum(), _create_value_reader(X)

    @np.errstate(all="ignore")  # the setting is thread-local
    def update_feature(feature: int) -> None:
        values = read_values(feature)
        if _has_rounded_values(values):
            nodes = split_nodes[ends[feature] - counts[feature] : ends[feature]]
            sides[nodes] = _find_sides(thresholds[nodes], values)

    n_threads = min(n_threads, 1 + (X.size + len(features)) // _MIN_ELEMENTS_PER_THREAD)
    map_threads(update_feature, np.flatnonzero(counts).tolist(), n_threads)


def _create_value_reader(X: HostMatrix) -> Callable[[int], NDArray[np.float64]]:
    """Return a function from a feature index to a contiguous array with its values in `X`."""
    if not isinstance(X, sparse.csr_array):
        return lambda feature: np.ascontiguousarray(X[:, feature])
    columns = X.tocsc()

    def read_values(feature: int) -> NDArray[np.float64]:
        stored = columns.data[slice(*columns.indptr[feature : feature + 2])]
        return stored if len(stored) == columns.shape[0] else np.append(stored, 0)

    return read_values


def _find_sides(thresholds: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.int8]:
    """Return for each of `thresholds` the sides of the `values` that equal it in float32."""
    sides, rounded = np.zeros(len(thresholds), np.int8), thresholds.astype(np.float32)
    # In a continuous feature few values are near a threshold, so both are filtered before sorting.
    values = np.sort(values[_find_possible_members(values.astype(np.float32), rounded)])
    rounded_values = values.astype(np.float32)
    indices = np.flatnonzero(_find_possible_members(rounded, rounded_values))
    # Only the nearest value on each side can decide, since rounding is monotonic.
    first_right = values.searchsorted(thresholds[indices], "right")
    padded = np.append(rounded_values, np.float32(np.nan))
    has_left, has_right = (padded[first_right + step] == rounded[indices] for step in (-1, 0))
    sides[indices] = LEFT_SIDE * has_left + RIGHT_SIDE * has_right
    return sides


def _find_possible_members(
    queries: NDArray[np.float32], members: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Return a mask of the `queries` that are in `members`, and of a few that share their hash."""
    n_bits = min(len(members).bit_length() + 4, _MAX_HASH_BITS)

    def hash_values(values: NDArray[np.float32]) -> NDArray[np.uint32]:
        return (values + 0).view(np.uint32) * _HASH_MULTIPLIER >> 32 - n_bits  # -0.0 + 0 is 0.0

    table = np.zeros(2**n_bits, bool)
    table[hash_values(members)] = True
    return table.take(hash_values(queries))
