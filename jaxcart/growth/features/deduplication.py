"""Merging duplicate rows, as surveys and logs have, into one weighted row each.

Rows are duplicates if their features and their targets are all equal. The tree on the unique rows,
weighted by their counts, is the tree on all rows, provided that the limits on row counts are
converted to limits on weight (`convert_row_limits`) and back (`restore_row_counts`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.structure import Tree

MIN_ROWS = 2**14  # a smaller fit takes no longer than its deduplication would
# Weighted rows cost more than unweighted ones, so at most this fraction of the rows may remain.
MAX_UNIQUE_FRACTION = 1 / 3
# If deduplication is worthwhile, the sample is expected to hold 250 or more duplicates.
MIN_SAMPLE_DUPLICATES = 150
CHUNK_ROWS = 2**17  # rows that one thread deduplicates at a time
HASH_TABLE_BITS = 19  # a chunk's hash table has 2**19 buckets
TILE_ELEMENTS = 2**16  # passes over this many elements stay in the cache, and take half the time


class UniqueRows(NamedTuple):
    """The distinct rows of a dataset, and the number of occurrences of each."""

    X: NDArray[np.float64]
    y: NumpyArray
    counts: NDArray[np.float64]


def can_deduplicate(params: Hyperparameters, is_weighted: bool) -> bool:
    """Return whether the row limits of `params` can be enforced through the counts of merged rows.

    If the rows are weighted, a node's weight is not its row count. `min_samples_split` is applied
    after growth, which is too late if splits compete for `max_leaf_nodes`.
    """
    return not (is_weighted or (params.max_leaf_nodes is not None and params.min_samples_split > 2))


def hash_row_sample(X: NumpyArray) -> NDArray[np.uint64] | None:
    """Hash a fixed random sample of 16 * sqrt(n_rows) rows of `X`.

    Returns None if `X` has fewer than `MIN_ROWS` rows or the sample has too few duplicate hashes,
    since deduplication would then cost more time than it saves.
    """
    if len(X) < MIN_ROWS:
        return None
    hashes = _hash_rows(_to_bits(X[_get_sample_indices(len(X))]))
    return hashes if _count_duplicates(hashes) >= MIN_SAMPLE_DUPLICATES else None


def has_many_duplicates(sample_hashes: NDArray[np.uint64] | None, y: NumpyArray) -> bool:
    """Return whether the rows of `hash_row_sample` still repeat often with their targets `y`."""
    if sample_hashes is None:
        return False
    hashes = _hash_rows(sample_hashes[:, None], _to_bits(y[_get_sample_indices(len(y))]))
    return _count_duplicates(hashes) >= MIN_SAMPLE_DUPLICATES


def deduplicate_rows(
    X: NumpyArray,
    y: NumpyArray,
    weight: NumpyArray | None,
    max_unique_fraction: float,
    n_threads: int,
) -> UniqueRows | None:
    """Return the distinct rows of `X` and `y` together, without those whose binary `weight` is 0.

    Each chunk of rows is deduplicated on its own first. Returns None if that leaves more than
    `max_unique_fraction` of the rows.
    """

    def get_leading_bits(hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        return (hashes >> np.uint64(64 - HASH_TABLE_BITS)).view(np.intp)

    def rank_hashes(hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        return np.unique(hashes, return_inverse=True)[1]

    def deduplicate_chunk(start: int) -> UniqueRows:
        rows = slice(start, start + CHUNK_ROWS)
        chunk_weight = None if weight is None else weight[rows]
        return _merge_buckets(X[rows], y[rows], chunk_weight, get_leading_bits)

    chunks = map_threads(deduplicate_chunk, range(0, len(X), CHUNK_ROWS), n_threads)
    if sum(len(chunk.y) for chunk in chunks) > max_unique_fraction * len(X):
        return None
    if len(chunks) == 1:
        return chunks[0]
    chunk_rows = UniqueRows(*map(np.concatenate, zip(*chunks)))
    return _merge_buckets(*chunk_rows, rank_hashes)


def convert_row_limits(params: Hyperparameters, n_rows: float) -> Hyperparameters:
    """Return `params` for unique rows whose counts add up to `n_rows`.

    `min_samples_leaf` becomes a weight fraction. `restore_row_counts` applies `min_samples_split`.
    """
    min_row_fraction = params.min_samples_leaf / n_rows if params.min_samples_leaf > 1 else 0.0
    return replace(
        params,
        min_samples_split=2,
        min_samples_leaf=1,
        min_weight_fraction_leaf=max(min_row_fraction, params.min_weight_fraction_leaf),
    )


def restore_row_counts(tree: Tree, params: Hyperparameters) -> Tree:
    """Convert `tree`, grown on unique rows, to the tree that `params` gives on all the rows."""
    row_counts = tree.weighted_n_node_samples.round().astype(np.intp)
    tree = replace(tree, n_node_samples=row_counts)
    if params.min_samples_split > 2:
        return tree.collapse(row_counts < params.min_samples_split)
    return tree


def _merge_buckets(
    X: NumpyArray,
    y: NumpyArray,
    weight: NumpyArray | None,
    get_buckets: Callable[[NDArray[np.uint64]], NDArray[np.intp]],
) -> UniqueRows:
    """Merge each row into the last row of its bucket, which `get_buckets` derives from its hash.

    Rows are compared in full, and one that differs from that last row is kept. A hash collision can
    thus leave duplicates, but never merges distinct rows.
    """
    matrices = _to_bits(X), _to_bits(y)
    buckets = get_buckets(_hash_rows(*matrices))
    last_rows = np.empty(max(2**HASH_TABLE_BITS, len(X)), np.int32)
    last_rows[buckets] = np.arange(len(X), dtype=np.int32)
    representatives = last_rows.take(buckets).astype(np.intp)
    for bits in matrices:
        for tile in _split_into_tiles(bits):
            mismatches = np.flatnonzero(bits.take(representatives[tile], axis=0) != bits[tile])
            colliding_rows = tile.start + mismatches // bits.shape[1]
            representatives[colliding_rows] = colliding_rows
    counts = np.bincount(representatives, weight)
    rows = np.flatnonzero(counts > 0)
    return UniqueRows(matrices[0][rows].view(np.float64), y[rows], counts[rows].astype(np.float64))


def _to_bits(matrix: NumpyArray) -> NDArray[np.uint64]:
    """Return the float64 bit patterns of `matrix`, under which NaN equals NaN."""
    return np.ascontiguousarray(matrix, np.float64).view(np.uint64)


def _split_into_tiles(matrix: NumpyArray) -> list[slice]:
    """Return row ranges of `matrix` with about `TILE_ELEMENTS` elements each."""
    step = max(1, TILE_ELEMENTS // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _hash_rows(*matrices: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a hash of each row across `matrices`: its dot product with random odd multipliers."""
    hashes = np.zeros(len(matrices[0]), np.uint64)
    for seed, bits in enumerate(matrices):
        multipliers = _get_multipliers(seed, bits.shape[1])
        for tile in _split_into_tiles(bits):
            # An integer-valued float has only high bits, and a product spreads bits upward only.
            hashes[tile] += (bits[tile] ^ bits[tile] >> np.uint64(32)) @ multipliers
    return hashes


@lru_cache(4)
def _get_multipliers(seed: int, n_columns: int) -> NDArray[np.uint64]:
    """Return `n_columns` random odd integers that depend only on `seed`."""
    return 2 * np.random.default_rng(seed).integers(2**63, size=n_columns, dtype=np.uint64) + 1


@lru_cache(4)
def _get_sample_indices(n_rows: int) -> NDArray[np.intp]:
    """Return the ascending indices of a fixed random sample of 16 * sqrt(`n_rows`) rows."""
    return np.sort(np.random.default_rng(0).choice(n_rows, int(16 * n_rows**0.5), replace=False))


def _count_duplicates(hashes: NDArray[np.uint64]) -> int:
    """Return how many of `hashes` equal an earlier one."""
    ascending = np.sort(hashes)
    return int(np.count_nonzero(ascending[1:] == ascending[:-1]))
