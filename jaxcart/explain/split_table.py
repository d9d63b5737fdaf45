"""Converting a sum of trees to the table of splits that the TreeSHAP kernels read."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxcart.kernels.predict.shapley import PADDING_SLOT, ROOT_SLOT, ShapSplits
from jaxcart.runtime.arrays import NumpyArray, allocate_aligned_zeros
from jaxcart.tree.node_arrays import build_traversal_arrays
from jaxcart.tree.structure import Tree

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]


class SplitTable:
    """The splits of `trees`, concatenated. `values` holds each tree's (node, output) values.

    Attributes
    ----------
    splits : ShapSplits
        Here `postorder` holds each split's rank in that order, which `split_into_chunks` inverts.
    entries : ndarray or None
        The categories of the categorical splits, as in `Subsets`.
    features : ndarray
        The features that the trees use. `splits.feature` holds indices into this array.
    base_value : ndarray of shape (outputs,)
        The mean prediction over the training rows.
    max_path_features : int
        The largest number of distinct features on a path from a root to a leaf.
    max_depth : int
        The largest number of splits on such a path.
    """

    def __init__(self, trees: Sequence[Tree], values: Sequence[Floats]) -> None:
        arrays = build_traversal_arrays(trees, float)
        feature_and_flag, right_child = np.asarray(arrays.links).T.astype(np.intp)
        is_split = right_child != np.arange(len(right_child))
        nodes = np.flatnonzero(is_split)  # the node index of each split
        n_splits = len(nodes)
        split_index = np.append(0, np.cumsum(is_split))  # by node: the number of earlier splits
        children = np.stack([nodes + 1, right_child[nodes]], axis=1)
        self._children = np.where(is_split[children], split_index[children], -1)
        # These two have a spare last element, which the writes for leaves (-1) go to.
        self._parent, side = np.full(n_splits + 1, -1), np.zeros(n_splits + 1, np.intp)
        self._parent[self._children], side[self._children] = np.arange(n_splits)[:, None], (0, 1)

        depth = np.concatenate([tree.depth for tree in trees])[nodes]
        sizes = np.concatenate([tree.subtree_end - np.arange(tree.node_count) for tree in trees])
        subtree_end = split_index[nodes + sizes[nodes]]
        weights = np.concatenate([tree.weighted_n_node_samples for tree in trees])
        fractions = weights[children] / weights[nodes, None]
        self.features, feature = np.unique(feature_and_flag[nodes] >> 1, return_inverse=True)

        previous = _find_same_feature_ancestors(feature, subtree_end)
        is_first_use = previous < 0
        previous_side = (nodes >= children[previous, 1]).astype(np.intp)
        previous_slot = np.where(is_first_use, ROOT_SLOT, 2 * depth[previous] + 2 + previous_side)
        previous_fraction = np.where(is_first_use, 1, fractions[previous, previous_side])
        # A feature joins the path at its first use, and drops out at the end of that subtree.
        n_dropped = np.bincount(subtree_end[is_first_use], minlength=n_splits + 1)[:-1]
        self.max_path_features = int(np.cumsum(is_first_use - n_dropped).max(initial=0))
        self.max_depth = int(depth.max(initial=-1)) + 1

        # A constant does not change Shapley values, and subtracting it first avoids cancellation.
        means = list(map(_compute_leaf_mean, trees, values))
        self.base_value: Floats = np.sum(means, axis=0)
        centred_values = np.concatenate([value - mean for value, mean in zip(values, means)])
        if arrays.subsets is None:
            offsets, self.entries = np.zeros(len(is_split) + 1, np.uint32), None
        else:
            offsets, self.entries = np.asarray(arrays.subsets.offsets), arrays.subsets.entries
        self.splits: ShapSplits[NumpyArray] = ShapSplits(
            feature=feature.astype(np.int32),
            threshold=np.asarray(arrays.threshold)[nodes],
            missing_go_to_left=feature_and_flag[nodes] & 1 == 1,
            entry_start=offsets[nodes],
            entry_stop=offsets[nodes + 1],
            slot=(2 * depth + side[:-1]).astype(np.int32),
            left_slot=(2 * depth + 2).astype(np.int32),
            previous_slot=previous_slot.astype(np.int32),
            cover=_multiply_along_chains(previous_fraction, previous),
            left_fraction=fractions[:, 0],
            right_fraction=fractions[:, 1],
            is_child_split=is_split[children],
            postorder=(subtree_end - depth - 1).astype(np.int32),
            value=np.where(is_split[children, None], 0, centred_values[children]),
        )

    def __len__(self) -> int:
        return len(self._children)

    def count_chunks(self, capacity: int) -> int:
        """Return how many chunks of `capacity` splits `split_into_chunks` needs."""
        return -(-len(self) // (capacity - self.max_depth))

    def split_into_chunks(
        self, n_chunks: int, capacity: int, n_slots: int
    ) -> ShapSplits[NumpyArray]:
        """Return the splits in arrays of shape (`n_chunks`, `capacity`, ...).

        A chunk holds a range of the splits, preceded by the ancestors of the first. Leaves that
        belong to other chunks count as 0. Shapley values are linear in the leaf values, so those of
        the chunks add up. Padding splits write to the last two of the `n_slots` stack slots.
        """
        chunks = ShapSplits(
            *(allocate_zeros((n_chunks, capacity, *a.shape[1:]), a.dtype) for a in self.splits)
        )
        chunks.slot[:], chunks.left_slot[:] = PADDING_SLOT, n_slots - 2
        step = -(-len(self) // n_chunks)
        for chunk_index, start in enumerate(range(0, len(self), step)):
            path = [start]
            while (parent := self._parent[path[-1]]) >= 0:
                path.append(parent)
            indices = np.append(path[::-1], np.arange(start + 1, min(start + step, len(self))))
            chunk = ShapSplits(*(array[indices] for array in self.splits))
            chunk.value[: len(path) - 1] = 0
            chunk = chunk._replace(
                is_child_split=np.isin(self._children[indices], indices),
                postorder=chunk.postorder.argsort(),
            )
            for destination, source in zip(chunks, chunk):
                destination[chunk_index, : len(indices)] = source
        return chunks


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NumpyArray:
    """Return zeros of `shape` and `dtype` that a CPU kernel reads without copying."""
    return allocate_aligned_zeros(math.prod(shape), dtype).reshape(shape)


def _compute_leaf_mean(tree: Tree, values: Floats) -> Floats:
    """Return the mean of the (node, output) `values` over the leaves of `tree`, by training weight.

    The root's value cannot be used instead: it may be a median, or a mean gradient in boosting.
    """
    weights = tree.weighted_n_node_samples[tree.is_leaf]
    return (weights / weights.sum()) @ values[tree.is_leaf]


def _find_same_feature_ancestors(feature: Indices, subtree_end: Indices) -> Indices:
    """Return each split's nearest ancestor with the same `feature`, or -1 if it has none.

    The subtree of split i is the range `i:subtree_end[i]`. With the splits sorted by feature, the
    subtrees of one feature nest like parentheses. The ancestor of a split is then the last earlier
    split whose nesting depth is one less.
    """
    n_splits = len(feature)
    order, rank = _argsort_stably(feature), np.arange(n_splits)
    feature_offset = feature[order] * (n_splits + 1)  # separates the features' ranges
    sorted_ends = np.sort(feature_offset + subtree_end[order])
    nesting_depth = rank - np.searchsorted(sorted_ends, feature_offset + order, "right")
    nesting_order = _argsort_stably(nesting_depth)
    keys = (nesting_depth * n_splits + rank)[nesting_order]
    enclosing = nesting_order[np.searchsorted(keys, keys - n_splits) - 1]
    ancestors = np.empty(n_splits, np.intp)
    ancestors[order[nesting_order]] = np.where(keys >= n_splits, order[enclosing], -1)
    return ancestors


def _argsort_stably(values: Indices) -> Indices:
    """Return the stable order of the non-negative `values`.

    They are cast to the smallest dtype first, since NumPy uses radix sort for up to 16 bits.
    """
    return values.astype(np.min_scalar_type(values.max(initial=0))).argsort(kind="stable")


def _multiply_along_chains(factors: Floats, previous: Indices) -> Floats:
    """Return the product of `factors` over each chain i, previous[i], ..., which ends at -1.

    This uses pointer jumping: each iteration doubles the length that a product covers.
    """
    products, previous = factors.copy(), previous.copy()
    active = np.flatnonzero(previous >= 0)
    while len(active):
        products[active] *= products[previous[active]]
        previous[active] = previous[previous[active]]
        active = active[previous[active] >= 0]
    return products
