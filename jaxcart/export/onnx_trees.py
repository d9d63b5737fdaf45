"""Trees as the attributes of ONNX's `TreeEnsemble` operator.

The operator lists the leaves and the split nodes, here called tests, separately. A test has a true
child and a false child.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxcart.export.onnx_graph import GraphBuilder
from jaxcart.tree.node_arrays import get_root_indices
from jaxcart.tree.structure import SPLIT_CATEGORICAL, Tree

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6  # node modes: x <= threshold, and x in a set


def add_tree_ensemble(
    graph: GraphBuilder,
    trees: Sequence[Tree],
    rows: str,
    column_indices: NDArray[np.intp],
    leaf_weights: NDArray[np.float64],
    n_targets: int,
) -> str:
    """Add the operator that sums `leaf_weights` over `trees`, and return the name of its result.

    The result has shape (n_rows, n_targets), and tree `i` contributes to target ``i % n_targets``.
    Feature `k` is column ``column_indices[k]`` of the tensor `rows`. `leaf_weights` has one element
    for each leaf, in node order.
    """
    roots = get_root_indices(trees)
    is_leaf = np.concatenate([tree.is_leaf for tree in trees])
    is_test = ~is_leaf
    is_test[roots] = True  # a tree without splits is a test with its one leaf on both sides
    # A child is referred to by its index among the leaves if it is one, and else among the tests.
    test_indices = is_test.cumsum() - 1
    child_indices = np.where(is_leaf, is_leaf.cumsum() - 1, test_indices)
    tests = [_get_test_arrays(tree, root) for tree, root in zip(trees, roots)]
    children, feature, threshold, is_missing_true, is_subset = (
        np.concatenate(arrays, axis=-1)[..., is_test] for arrays in zip(*tests)
    )
    members = np.concatenate(list(map(_list_members, trees)))
    return graph.add_operator(
        "TreeEnsemble",
        rows,
        domain="ai.onnx.ml",
        n_targets=n_targets,
        tree_roots=test_indices[roots],
        nodes_modes=graph.create_tensor(
            np.where(is_subset, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8)
        ),
        nodes_featureids=column_indices[feature],
        nodes_splits=graph.create_tensor(np.where(is_subset, 0, threshold)),
        nodes_missing_value_tracks_true=is_missing_true,
        nodes_truenodeids=child_indices[children[0]],
        nodes_trueleafs=is_leaf[children[0]],
        nodes_falsenodeids=child_indices[children[1]],
        nodes_falseleafs=is_leaf[children[1]],
        leaf_targetids=np.repeat(np.arange(len(trees)) % n_targets, [t.n_leaves for t in trees]),
        leaf_weights=graph.create_tensor(leaf_weights),
        membership_values=graph.create_tensor(members) if len(members) else None,
    )


def estimate_ensemble_bytes(trees: Sequence[Tree], n_columns: int, n_targets: int) -> int:
    """Return an upper bound on the bytes that `add_tree_ensemble` adds for `trees`."""
    n_leaves = sum(tree.n_leaves for tree in trees)  # there are no more tests than leaves
    n_members = sum(len(_list_members(tree)) for tree in trees)
    # The feature, the target, two children and three flags.
    integer_limits = n_columns, n_targets, n_leaves, n_leaves, 1, 1, 1
    # An integer attribute takes a tag byte, and a byte for every 7 bits.
    integer_bytes = sum(1 + -(-limit.bit_length() // 7) for limit in integer_limits)
    tensor_bytes = 1 + 8 + 8  # mode, threshold and leaf weight
    return n_leaves * (integer_bytes + tensor_bytes) + 8 * n_members + 6 * len(trees)


def _get_test_arrays(tree: Tree, root: int) -> tuple[NDArray[np.generic], ...]:
    """Return five arrays that describe each node of `tree` as a test.

    They are the true and false children, offset by `root`, of shape (2, n_nodes); the feature; the
    threshold; whether a missing value passes the test; and whether it is a subset test. A subset
    holds the categories that do not go where missing values go, so unlisted categories fail the
    test, as missing values do.
    """
    children = np.stack([tree.children_left, tree.children_right]).clip(0) + root
    is_subset = tree.split_kind == SPLIT_CATEGORICAL
    missing_go_to_left = tree.missing_go_to_left.astype(bool)
    children = np.where(is_subset & missing_go_to_left, children[::-1], children)
    return (
        children,
        tree.feature.clip(0),
        tree.threshold,
        missing_go_to_left & ~is_subset,
        is_subset,
    )


def _list_members(tree: Tree) -> NDArray[np.float64]:
    """Return the category codes of each subset test of `tree`, with NaN after each subset."""
    if not len(tree.category_codes):
        return np.empty(0)
    entry_counts = np.diff(tree.category_offsets)
    is_member = tree.category_left != np.repeat(tree.missing_go_to_left, entry_counts)
    ends = is_member.cumsum()[tree.category_offsets[1:][entry_counts > 0] - 1]
    return np.insert(tree.category_codes[is_member].astype(np.float64), ends, np.nan)
