"""Checks and adjustments for the members of an ensemble, which are fitted tree estimators."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxcart.inputs.matrix import Matrix
from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import Model, TreeModel, is_model
from jaxcart.tree.float32_sides import record_float32_sides
from jaxcart.tree.structure import Tree
from jaxcart.validation import create_model_type_error


def check_members_compatible(
    ensemble: Model, members: Sequence[TreeModel], *, compare_classes: bool
) -> None:
    """Raise unless all `members` encode features and labels as `ensemble` does.

    Users may assign trees of another model to `estimators_`. Such a tree would silently predict
    wrong values if, for example, its category codes stood for other categories.
    `compare_classes` is False if the members are regressors, as in a boosted classifier.
    """
    if not members:
        raise ValueError("estimators_ must hold at least one tree; got none.")
    expected = _get_encoding(ensemble, members[0].tree_)
    if not compare_classes:
        expected["classes"] = []
    for index, member in enumerate(members):
        tree = member.tree_
        if not is_model(member):
            raise create_model_type_error(member, f"a jaxcart tree as tree {index} of estimators_")
        if tree.loss_matrix is not None or tree.surrogates:
            raise ValueError(
                f"Tree {index} of estimators_ has a loss_matrix or surrogate splits, which an "
                "ensemble does not follow."
            )
        for name, actual in _get_encoding(member, tree).items():
            if actual is not expected[name] and actual != expected[name]:
                raise ValueError(
                    f"Tree {index} of estimators_ has other {name} than this "
                    f"{type(ensemble).__name__}. To add trees that are grown on other data, "
                    "fit with warm_start=True."
                )


def _get_encoding(model: Model, tree: Tree) -> dict[str, object]:
    """Return what `model` and its `tree` assume of `X` and `y`, keyed by a description."""
    return {
        "column names": model.schema_.display_names,
        "kinds of column": model.schema_.kinds,
        "levels": model.schema_.levels,
        "outputs": tree.n_outputs,
        "classes": [labels.tolist() for labels in get_classes_per_output(model)],
    }


def mark_missing_features(tree: Tree, has_missing_values: NDArray[np.bool_] | None) -> Tree:
    """Return `tree` with `saw_missing` set at each split on a feature that has missing values.

    A tree that grew on a sample did not see the other training rows, which may bring missing
    values to any of its splits. `has_missing_values` has shape (n_features,) and covers all the
    training rows. It is None if the tree grew on all of them, so that nothing needs to change.
    """
    if has_missing_values is None or not has_missing_values.any():
        return tree
    saw_missing = has_missing_values.take(tree.feature, mode="clip") & ~tree.is_leaf
    return replace(tree, saw_missing=saw_missing)


def record_out_of_sample_rows(members: Sequence[TreeModel], X: Matrix, n_threads: int) -> None:
    """Set `tree_.float32_sides` in the new `members`, which grew on samples of the rows `X`."""
    trees = record_float32_sides([member.tree_ for member in members], X, n_threads)
    for member, tree in zip(members, trees):
        member.tree_ = tree


def has_matching_leaf_sizes(
    tree: Tree, leaves: NDArray[np.integer], is_in_bag: NDArray[np.bool_]
) -> bool:
    """Return whether the in-bag rows reach the leaves of `tree` in the counts that it recorded.

    `leaves` holds each row's leaf index. False shows that the tree was grown on other rows.
    `is_in_bag` is longer than `leaves` if the tree was sampled from more rows than there are now.
    """
    if len(is_in_bag) > len(leaves):
        return False
    sizes = np.bincount(leaves[is_in_bag], minlength=tree.node_count)
    return np.array_equal(sizes[tree.is_leaf], tree.n_node_samples[tree.is_leaf])
