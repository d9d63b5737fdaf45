"""Converting trees to the layout of `jaxcart.kernels.predict.sibling_table`, in NumPy."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.predict.sibling_table import (
    FEATURE_SHIFT,
    LEAF_TEST,
    MISSING_LEFT_SHIFT,
    SLOTS_PER_PAIR,
    TEST_OFFSET,
    SiblingTable,
)
from jaxcart.kernels.traverse import TraversalArrays
from jaxcart.runtime.arrays import NumpyArray, allocate_aligned_zeros
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.node_arrays import (
    TreeNodes,
    build_padded_arrays,
    build_traversal_arrays,
    pad_to_size_class,
)

BATCH_NODES = 2**15  # converted together, so that the temporary arrays stay in the cache


def build_sibling_table(
    trees: Sequence[TreeNodes], first_steps: NumpyArray, n_threads: int
) -> SiblingTable:
    """Return the padded table of `trees`, whose first passes descend `first_steps` levels."""
    node_counts = np.array([tree.node_count for tree in trees])
    roots = node_counts.cumsum() - node_counts
    step_fields = first_steps.astype(np.int64) << 32
    if any(len(tree.category_codes) or tree.routing_surrogates for tree in trees):
        words = pad_to_size_class((roots + step_fields).view(np.uint64), len(trees))
        return SiblingTable._make((words, build_padded_arrays(trees, float)))
    tree_sizes = SLOTS_PER_PAIR * (node_counts // 2 + 1)  # a root has a pair to itself
    stops = tree_sizes.cumsum() + SLOTS_PER_PAIR * -(-len(trees) // SLOTS_PER_PAIR)
    words = allocate_aligned_zeros(round_up_capacity(int(stops[-1]), 2**15, 2**23), np.uint64)
    root_slots = stops - tree_sizes
    words[: len(trees)] = root_slots + step_fields

    def write_batch(ends: tuple[int, int]) -> None:
        batch = slice(*ends)
        arrays = build_traversal_arrays(trees[batch], float)
        _write_nodes(words, arrays, node_counts[batch], roots[batch], root_slots[batch])

    starts = np.flatnonzero(np.diff(roots // BATCH_NODES, prepend=-1)).tolist()
    if len(starts) == 1:
        write_batch((0, len(trees)))
    else:
        map_threads(write_batch, pairwise([*starts, len(trees)]), n_threads)
    return SiblingTable._make((words, None))


def _write_nodes(
    words: NumpyArray,
    arrays: TraversalArrays,
    node_counts: NDArray[np.intp],
    roots: NDArray[np.intp],
    root_slots: NDArray[np.intp],
) -> None:
    """Write consecutive trees, which `arrays` holds, to the table `words`.

    `roots` are their node indices among all trees.
    """
    feature_and_flag, right_child = np.asarray(arrays.links).T
    nodes = np.arange(len(right_child))
    splits = np.flatnonzero(right_child != nodes)
    pairs = np.arange(len(splits)) + np.repeat(np.arange(1, len(roots) + 1), node_counts // 2)
    left_slots = root_slots[0] + SLOTS_PER_PAIR * pairs
    slots = np.empty_like(nodes)
    slots[roots - roots[0]], slots[splits + 1] = root_slots, left_slots
    slots[right_child[splits].astype(np.intp)] = left_slots + 1

    # Every node starts as a leaf, and the splits are then overwritten.
    links, tests = words, words[TEST_OFFSET:]
    links[slots] = slots.view(np.uint64) | np.uint64(1 << MISSING_LEFT_SHIFT)
    tests[slots] = nodes.view(np.uint64) + (LEAF_TEST + np.uint64(roots[0]))

    split_slots, fields = slots.take(splits), feature_and_flag[splits].astype(np.uint64)
    flags = fields & 1
    split_links = fields >> 1 << FEATURE_SHIFT | flags << MISSING_LEFT_SHIFT
    links[split_slots] = split_links | left_slots.view(np.uint64)
    tests[split_slots] = np.take(arrays.threshold, splits) + flags
