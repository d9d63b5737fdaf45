"""Conversion of the kernels' node tables, which are in level order, to depth-first `Tree` objects.

The kernels give each node an *offset*: the number of rows that end in leaves to its left. A left
child has its parent's offset, and a right child's is larger by the left child's row count. Sorting
the nodes by offset, and then by depth, therefore gives the depth-first order.

A subtree task covers a range of offsets, so its nodes are a contiguous range of that order. So are
the nodes of each tree of a batch, since the offsets of tree `t` start at `t * n_rows`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.targets import RESOLUTION_RULE, TargetBatch
from jaxcart.kernels.criteria import Criterion
from jaxcart.kernels.state import DROPPED, LEFT, RIGHT, CategoryTable, NodeTable
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import LEAF, UNDEFINED, Tree

# The kernels name a feature value by a row that has it or, in depth-first growth, by its code. This
# returns the values for such names and their features.
type ValueReader = Callable[[NumpyArray, NumpyArray], NDArray[np.float64]]


class Subtree(NamedTuple):
    """The nodes of one range of offsets, in depth-first order and without child indices."""

    offset: NDArray[np.int32]
    n_left: NDArray[np.int32]  # the left child's row count; 0 for a leaf
    feature: NDArray[np.intp]
    threshold: NDArray[np.float64]
    neighbours: NDArray[np.float64]  # (node, 2): the training values on each side of the threshold
    missing_side: NDArray[np.int8]  # LEFT, RIGHT, or DROPPED if the node had no missing values
    impurity: NDArray[np.float64]
    impurity_decrease: NDArray[np.float64]
    n_rows: NDArray[np.intp]
    weight: NDArray[np.float64]
    value: NDArray[np.float64]  # (node, output, class)
    n_categories: NDArray[np.intp]  # the node's number of entries in the next two arrays
    category_codes: NDArray[np.int32]
    category_left: NDArray[np.bool_]


@np.errstate(all="ignore")
def compute_threshold[T: AnyArray](low: T, high: T, random_threshold: T | None = None) -> T:
    """Return the thresholds between the adjacent training values `low` and `high`.

    That is the midpoint, or `random_threshold` if given. It becomes `low` where rounding would
    break `low <= threshold < high`, and +inf where `high` is missing.
    """
    xp = get_array_namespace(low)
    threshold = (low + high) / 2 if random_threshold is None else random_threshold
    threshold = xp.where(xp.isinf(threshold), low / 2 + high / 2, threshold)
    threshold = xp.where((low <= threshold) & (threshold < high), threshold, low)
    return xp.where(xp.isnan(high), np.inf, threshold)


def should_send_missing_left(
    missing_side: AnyArray, left_weight: AnyArray, right_weight: AnyArray
) -> AnyArray:
    """Return whether each split sends missing values left.

    It follows `missing_side`. If the node had no missing values, they go to the heavier child.
    """
    is_left_heavier = left_weight > right_weight * (1 + TOLERANCE)
    return (missing_side == LEFT) | (missing_side == DROPPED) & is_left_heavier


def get_depth_first_order(node_offsets: AnyArray, offset_range: range) -> NDArray[np.intp]:
    """Return the indices of the nodes whose `node_offsets` are in `offset_range`, depth first."""
    offsets = np.asarray(node_offsets)
    indices = np.flatnonzero((offsets >= offset_range.start) & (offsets < offset_range.stop))
    if (offsets[1:] >= offsets[:-1]).all():  # as after depth-first growth
        return indices
    keys = offsets[indices].astype(np.int64) << 32 | indices
    keys.sort()
    return keys & 2**32 - 1


def extract_subtree(
    nodes: NodeTable,
    categories: CategoryTable | None,
    read_values: ValueReader,
    offset_range: range,
    n_values: int,
) -> Subtree:
    """Return the nodes whose offsets are in `offset_range`, with thresholds from `read_values`.

    `nodes` and `categories` hold NumPy arrays. The class axis of the values, which the kernels pad,
    is truncated to `n_values`.
    """
    location, statistics, split, bounds = cast(Any, nodes)  # declared as JAX arrays
    order = get_depth_first_order(location.offset, offset_range)

    n_left = split.n_left[order]
    internal_nodes = np.flatnonzero(n_left > 0)
    split_indices = order[internal_nodes]
    split_features = split.feature[split_indices].astype(np.intp)
    low = read_values(split.low_row[split_indices], split_features)
    high = read_values(split.high_row[split_indices], split_features)
    random_threshold = split.random_threshold
    feature, threshold = np.full(len(order), UNDEFINED), np.full(len(order), float(UNDEFINED))
    feature[internal_nodes] = split_features
    threshold[internal_nodes] = compute_threshold(
        low, high, None if random_threshold is None else random_threshold[split_indices]
    )
    neighbours = np.full((len(order), 2), np.nan)
    neighbours[internal_nodes, 0], neighbours[internal_nodes, 1] = low, high

    value = np.ascontiguousarray(statistics.value.take(order, axis=0)[..., :n_values])
    if bounds is not None:  # monotonic constraints bound the prediction, or class 1's probability
        clipped = value[:, 0, -1].clip(*(bound[order] for bound in bounds))
        is_clipped = clipped != value[:, 0, -1]
        value[is_clipped, 0, 0] = 1 - clipped[is_clipped]  # class 0; a regressor's is overwritten
        value[:, 0, -1] = clipped

    subtree = Subtree(
        offset=location.offset[order],
        n_left=n_left,
        feature=feature,
        threshold=threshold,
        neighbours=neighbours,
        missing_side=split.missing_side[order],
        impurity=statistics.impurity[order],
        impurity_decrease=split.impurity_decrease[order],
        n_rows=location.size[order].astype(np.intp),
        weight=statistics.weight[order],
        value=value,
        n_categories=np.zeros(len(order), np.intp),
        category_codes=np.zeros(0, np.int32),
        category_left=np.zeros(0, bool),
    )
    if categories is None:
        return subtree
    subtree_indices = np.full(len(location.offset), -1)
    subtree_indices[order] = np.arange(len(order))
    return _add_categories(subtree, subtree_indices, categories, read_values)


def _add_categories(
    subtree: Subtree,
    subtree_indices: NDArray[np.intp],
    categories: CategoryTable,
    read_values: ValueReader,
) -> Subtree:
    """Return `subtree` with category subsets, and no thresholds, in its categorical splits.

    `categories` names each category as `read_values` takes it. `subtree_indices` maps the level
    order to the nodes of `subtree`, with -1 for the nodes of other subtrees.
    """
    is_in_subtree = subtree_indices[categories.node] >= 0
    nodes, rows, goes_left = (np.asarray(array)[is_in_subtree] for array in categories)
    nodes = subtree_indices[nodes]
    codes = read_values(rows, subtree.feature[nodes])
    is_missing = np.isnan(codes)
    subtree.threshold[nodes] = subtree.neighbours[nodes] = np.nan
    subtree.missing_side[nodes] = DROPPED
    subtree.missing_side[nodes[is_missing]] = np.where(goes_left[is_missing], LEFT, RIGHT)
    order = np.lexsort((codes, nodes))
    order = order[~is_missing[order]]
    return subtree._replace(
        n_categories=np.bincount(nodes[order], minlength=len(subtree.feature)),
        category_codes=codes[order].astype(np.int32),
        category_left=goes_left[order],
    )


def check_impurities(subtree: Subtree, targets: TargetBatch, params: Hyperparameters) -> None:
    """Raise ValueError if the impurities of `subtree` show that its splits may be wrong."""
    if (subtree.impurity == -np.inf).any():  # the kernels' marker for a negative impurity
        raise ValueError("criterion gave a negative impurity on these targets, beyond rounding.")
    if isinstance(params.criterion, Criterion) and not np.isfinite(subtree.impurity).all():
        raise ValueError("criterion gave a NaN or infinite impurity on these targets.")
    if targets.is_unresolved(subtree.impurity, subtree.n_left > 0).any():
        raise ValueError(
            f"To find exact splits in float64, {RESOLUTION_RULE}. Set smaller weights to 0, "
            "or narrow the range of y."
        )


def assemble_trees(
    subtrees: list[Subtree],
    shape: tuple[int, ...],
    n_classes: NDArray[np.intp],
    tree_indices: range,
) -> list[Tree]:
    """Link `subtrees`, which cover their offsets in order, into the trees with `tree_indices`.

    `shape` is that of the feature matrix, and `n_classes` has an entry for each output.
    """
    n_rows, n_features = shape
    nodes = subtrees[0] if len(subtrees) == 1 else Subtree(*map(np.concatenate, zip(*subtrees)))
    # The kernels find a node's best gain, and then search for the split that has it. They store NaN
    # if the second search fails.
    if np.isnan(nodes.impurity_decrease).any():
        raise RuntimeError(
            "The compiler gave two copies of one formula different results, so a node's best "
            "split could not be found again. Please report this, with the versions of JAX."
        )
    internal_nodes = np.flatnonzero(nodes.n_left > 0)
    left_nodes = internal_nodes + 1
    right_nodes = nodes.offset.searchsorted((nodes.offset + nodes.n_left)[internal_nodes])
    missing_go_to_left = np.zeros(len(nodes.offset), bool)
    missing_go_to_left[internal_nodes] = should_send_missing_left(
        nodes.missing_side[internal_nodes], nodes.weight[left_nodes], nodes.weight[right_nodes]
    )
    root_offsets = np.arange(tree_indices.start, tree_indices.stop + 1, dtype=np.int32) * n_rows
    roots = nodes.offset.searchsorted(root_offsets)
    # The child indices are relative to each tree's root.
    node_roots = roots[:-1].repeat(np.diff(internal_nodes.searchsorted(roots)))
    left, right = np.full((2, len(nodes.offset)), LEAF)
    left[internal_nodes], right[internal_nodes] = left_nodes - node_roots, right_nodes - node_roots
    node_arrays: dict[str, Any] = {
        "children_left": left,
        "children_right": right,
        "feature": nodes.feature,
        "threshold": nodes.threshold,
        "missing_go_to_left": missing_go_to_left.view(np.uint8),
        "impurity": nodes.impurity,
        "impurity_decrease": nodes.impurity_decrease,
        "n_node_samples": nodes.n_rows,
        "weighted_n_node_samples": nodes.weight,
        "value": nodes.value,
        "neighbours": nodes.neighbours,
        "saw_missing": (nodes.missing_side != DROPPED) & (nodes.n_left > 0),
    }
    category_offsets = np.zeros(len(left) + 1, np.intp)  # which use no memory until written
    if len(nodes.category_codes):
        nodes.n_categories.cumsum(out=category_offsets[1:])

    def get_category_offsets(start: int, stop: int) -> NDArray[np.intp]:
        offsets = category_offsets[start : stop + 1]
        return offsets - offsets[0] if offsets[0] else offsets

    return [
        Tree(
            n_features=n_features,
            n_classes=n_classes,
            category_offsets=get_category_offsets(start, stop),
            category_codes=nodes.category_codes[category_offsets[start] : category_offsets[stop]],
            category_left=nodes.category_left[category_offsets[start] : category_offsets[stop]],
            **{name: array[start:stop] for name, array in node_arrays.items()},
        )
        for start, stop in pairwise(roots.tolist())
    ]
