"""Validation of a `Tree` from a file.

The prediction kernels do no bounds checks, so every index that they follow is checked here. Each
check may rely on those before it. A violation raises ValueError, naming the field and the index.
"""

import numpy as np

from jaxcart.files.field_checks import check_array, check_elements, check_field, raise_field_error
from jaxcart.inputs.loss_matrix import read_loss_matrix
from jaxcart.inputs.schema import Schema
from jaxcart.tree.leaf_targets import LeafTargets
from jaxcart.tree.structure import LEAF, UNDEFINED, Tree
from jaxcart.tree.surrogates import Surrogates

_PROBABILITY_TOLERANCE = 1e-6


def check_tree(tree: Tree, schema: Schema, is_classifier: bool) -> None:
    """Raise ValueError unless `tree` is a well-formed tree over the features of `schema`."""
    check_field(
        "n_features",
        tree.n_features,
        type(tree.n_features) is int and tree.n_features == schema.n_features,
        f"{schema.n_features}, as in the schema",
    )
    _check_shapes(tree)
    _check_children(tree)
    _check_splits(tree)
    _check_categorical_splits(tree, schema)
    _check_statistics(tree)
    _check_values(tree, is_classifier)
    if tree.surrogates is not None:
        _check_surrogates(tree.surrogates, tree, schema)
    if (sides := tree.float32_sides) is not None:
        check_array("float32_sides", sides, np.int8, (tree.node_count,))
        check_elements("float32_sides", sides, (sides >= 0) & (sides <= 3), "in [0, 3]")
    if tree.loss_matrix is not None:
        is_valid = is_classifier and tree.n_outputs == 1
        check_field("loss_matrix", tree.loss_matrix, is_valid, "None without one output of classes")
        check_array("loss_matrix", tree.loss_matrix, np.float64, (tree.max_n_classes,) * 2)
        read_loss_matrix(tree.loss_matrix, [np.arange(tree.max_n_classes)])


def check_leaf_targets(name: str, targets: LeafTargets, tree: Tree) -> None:
    """Raise ValueError unless `targets`, the field `name`, describes each leaf of `tree`."""
    offsets, values, cdf = targets.offsets, targets.values, targets.cdf
    check_array(f"{name}.offsets", offsets, np.intp, (tree.n_leaves + 1,))
    check_field(f"{name}.offsets[0]", offsets[0], offsets[0] == 0, "0")
    check_elements(f"{name}.offsets", offsets, offsets[:-1] < offsets[1:], "less than the next")
    check_array(f"{name}.values", values, np.float64, (int(offsets[-1]),))
    check_array(f"{name}.cdf", cdf, np.float64, values.shape)
    is_last = np.zeros(len(values), bool)
    is_last[offsets[1:] - 1] = True
    check_elements(f"{name}.values", values, np.isfinite(values), "finite")
    is_ascending = is_last[:-1] | (values[:-1] < values[1:])
    check_elements(f"{name}.values", values, is_ascending, "less than the next in its leaf")
    check_elements(f"{name}.cdf", cdf, ~is_last | (cdf == 1), "1 at the end of a leaf")
    is_ascending = is_last[:-1] | ((cdf[:-1] >= 0) & (cdf[:-1] <= cdf[1:]))
    check_elements(f"{name}.cdf", cdf, is_ascending, "between 0 and the next in its leaf")


def _check_shapes(tree: Tree) -> None:
    """Check the dtype and the shape of each array of `tree`."""
    for name, vector in ("n_classes", tree.n_classes), ("feature", tree.feature):
        check_array(name, vector, np.intp, (None,))
        check_field(name, vector, len(vector) > 0, "non-empty")
    n_nodes, n_entries = tree.node_count, np.size(tree.category_codes)
    value_shape = n_nodes, len(tree.n_classes), max(1, int(tree.n_classes.max()))
    check_array("children_left", tree.children_left, np.intp, (n_nodes,))
    check_array("children_right", tree.children_right, np.intp, (n_nodes,))
    check_array("threshold", tree.threshold, np.float64, (n_nodes,))
    check_array("missing_go_to_left", tree.missing_go_to_left, np.uint8, (n_nodes,))
    check_array("saw_missing", tree.saw_missing, np.bool_, (n_nodes,))
    check_array("impurity", tree.impurity, np.float64, (n_nodes,))
    check_array("impurity_decrease", tree.impurity_decrease, np.float64, (n_nodes,))
    check_array("n_node_samples", tree.n_node_samples, np.intp, (n_nodes,))
    check_array("weighted_n_node_samples", tree.weighted_n_node_samples, np.float64, (n_nodes,))
    check_array("value", tree.value, np.float64, value_shape)
    check_array("neighbours", tree.neighbours, np.float64, (n_nodes, 2))
    check_array("category_offsets", tree.category_offsets, np.intp, (n_nodes + 1,))
    check_array("category_codes", tree.category_codes, np.int32, (n_entries,))
    check_array("category_left", tree.category_left, np.bool_, (n_entries,))


def _check_children(tree: Tree) -> None:
    """Check that the nodes form one binary tree, numbered in depth-first order.

    Child indices that increase cannot form a cycle, and adjacent subtrees share no node.
    """
    left, right, is_leaf = tree.children_left, tree.children_right, tree.is_leaf
    n_nodes = tree.node_count
    check_elements(
        "children_left",
        left,
        is_leaf | (left == np.arange(1, n_nodes + 1)),
        lambda node: f"{node + 1}, the next node, or {LEAF} at a leaf",
    )
    check_elements("children_right", right, ~is_leaf | (right == LEAF), f"{LEAF} at a leaf")
    check_elements("children_right", right, right < n_nodes, f"less than node_count={n_nodes}")
    check_elements(
        "children_right",
        right,
        is_leaf | (right > left),
        lambda node: f"greater than children_left[{node}]={left[node]}",
    )
    subtree_end = tree.subtree_end
    check_elements(
        "children_right",
        right,
        is_leaf | (right == subtree_end[left]),
        lambda node: f"{subtree_end[left[node]]}, the first node after the left subtree",
    )
    size = subtree_end[0]
    check_field("node_count", n_nodes, n_nodes == size, f"{size}, the size of the root's subtree")


def _check_splits(tree: Tree) -> None:
    """Check each node's feature index, its missing-value flag, and a threshold's neighbours."""
    feature, threshold, is_leaf = tree.feature, tree.threshold, tree.is_leaf
    is_in_range = (feature >= 0) & (feature < tree.n_features)
    check_elements("feature", feature, is_leaf | is_in_range, f"in [0, {tree.n_features})")
    check_elements("feature", feature, ~is_leaf | (feature == UNDEFINED), f"{UNDEFINED} at a leaf")
    flags = tree.missing_go_to_left
    check_elements("missing_go_to_left", flags, flags <= 1, "0 or 1")
    low, high = tree.neighbours.T
    check_elements(
        "threshold",
        threshold,
        ~((low > threshold) | (high <= threshold)),  # NaN neighbours are unknown, and so pass
        lambda node: f"in [{low[node]}, {high[node]}), between its neighbours",
    )


def _check_categorical_splits(splits: Tree | Surrogates, schema: Schema) -> None:
    """Check that exactly the splits on categorical features list categories, and valid ones."""
    offsets, codes = splits.category_offsets, splits.category_codes
    check_field("category_offsets[0]", offsets[0], offsets[0] == 0, "0")
    check_field(
        f"category_offsets[{len(splits.feature)}]",
        offsets[-1],
        offsets[-1] == len(codes),
        f"len(category_codes)={len(codes)}",
    )
    check_elements(
        "category_offsets",
        offsets,
        offsets[:-1] <= offsets[1:],
        lambda node: f"at most category_offsets[{node + 1}]={offsets[node + 1]}",
    )
    entry_counts = np.diff(offsets)
    category_counts = np.array([-1 if levels is None else len(levels) for levels in schema.levels])
    category_counts[list(schema.ordered)] = -1
    is_categorical = (splits.feature >= 0) & (category_counts[splits.feature.clip(0)] >= 0)
    check_elements(
        "threshold",
        splits.threshold,
        np.isnan(splits.threshold) == is_categorical,
        lambda node: "NaN at a categorical split" if is_categorical[node] else "a number",
    )
    check_elements(
        "diff(category_offsets)",
        entry_counts,
        (entry_counts > 0) == is_categorical,
        lambda node: "positive at a categorical split" if is_categorical[node] else "0",
    )
    entry_nodes = np.repeat(np.arange(len(splits.feature)), entry_counts)
    code_limits = category_counts[splits.feature[entry_nodes]]
    check_elements(
        "category_codes",
        codes,
        (codes >= 0) & (codes < code_limits),
        lambda entry: f"in [0, {code_limits[entry]})",
    )
    check_elements(
        "category_codes",
        codes,
        (np.diff(codes) > 0) | (np.diff(entry_nodes) > 0),
        lambda entry: f"less than the split's next code, {codes[entry + 1]}",
    )


def _check_surrogates(surrogates: object, tree: Tree, schema: Schema) -> None:
    """Check that `surrogates` is a table of valid splits for the split nodes of `tree`."""
    if not isinstance(surrogates, Surrogates):
        raise_field_error("surrogates", surrogates, "a table of surrogate splits or None")
    count, n_entries = np.size(surrogates.node), np.size(surrogates.category_codes)
    layouts: dict[str, tuple[type, tuple[int, ...]]] = {
        "node": (np.intp, (count,)),
        "feature": (np.intp, (count,)),
        "threshold": (np.float64, (count,)),
        "is_reversed": (np.bool_, (count,)),
        "agreement": (np.float64, (count,)),
        "adjusted_agreement": (np.float64, (count,)),
        "neighbours": (np.float64, (count, 2)),
        "category_offsets": (np.intp, (count + 1,)),
        "category_codes": (np.int32, (n_entries,)),
        "category_left": (np.bool_, (n_entries,)),
    }
    for name, layout in layouts.items():
        check_array(f"surrogates.{name}", getattr(surrogates, name), *layout)
    node, feature = surrogates.node, surrogates.feature
    is_split = np.isin(node, np.flatnonzero(~tree.is_leaf))
    check_elements("surrogates.node", node, is_split, "the index of a split")
    check_elements("surrogates.node", node, np.diff(node) >= 0, "at most the next one")
    is_in_range = (feature >= 0) & (feature < tree.n_features)
    check_elements("surrogates.feature", feature, is_in_range, f"in [0, {tree.n_features})")
    for name in "agreement", "adjusted_agreement":
        array = getattr(surrogates, name)
        check_elements(f"surrogates.{name}", array, (array > 0) & (array <= 1), "in (0, 1]")
    is_valid = ~(surrogates.is_reversed & np.isnan(surrogates.threshold))
    check_elements("surrogates.is_reversed", surrogates.is_reversed, is_valid, "False for a subset")
    try:
        _check_categorical_splits(surrogates, schema)
    except ValueError as error:
        raise ValueError(f"surrogates: {error}") from None


def _check_statistics(tree: Tree) -> None:
    """Check that row counts add up, and that weights and impurities are not negative or NaN."""
    row_counts = tree.n_node_samples
    check_elements("n_node_samples", row_counts, row_counts > 0, "positive")
    child_sums = row_counts[tree.children_left] + row_counts[tree.children_right]
    check_elements(
        "n_node_samples",
        row_counts,
        tree.is_leaf | (row_counts == child_sums),
        lambda node: f"{child_sums[node]}, the sum over its children",
    )
    for name, array in (
        ("impurity", tree.impurity),
        ("impurity_decrease", tree.impurity_decrease),
        ("weighted_n_node_samples", tree.weighted_n_node_samples),
    ):
        check_elements(name, array, array >= 0, "non-negative")


def _check_values(tree: Tree, is_classifier: bool) -> None:
    """Check that `tree.value` is finite and, if `is_classifier`, holds probabilities."""
    value = tree.value
    check_elements("value", value, np.isfinite(value), "finite")
    if not is_classifier:
        check_elements("n_classes", tree.n_classes, tree.n_classes == 1, "1 in a regressor")
        return
    is_class = np.arange(tree.max_n_classes) < tree.n_classes[:, None]
    is_probability = (value >= 0) & (value <= is_class * (1 + _PROBABILITY_TOLERANCE))
    check_elements("value", value, is_probability, "in [0, 1], and 0 beyond n_classes")
    sums = value.sum(axis=2)
    check_elements("value.sum(axis=2)", sums, np.abs(sums - 1) < _PROBABILITY_TOLERANCE, "1")
