"""Conversion of a `Tree` to scikit-learn's compiled tree class, through its pickle state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from jaxcart.export.tree_sum import round_preserving_argmax
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import Tree

type SklearnTree = Any  # `sklearn.tree._tree.Tree`, which is private and untyped

_NO_THRESHOLD_MESSAGE = (
    "The tree has categorical splits, which have no threshold. Pass the model that it was "
    "converted from to that library's shap_values, export_onnx, export_text or plot_tree."
)


def convert_tree(tree: Tree, placeholder: SklearnTree, is_classifier: bool) -> SklearnTree:
    """Return `tree` in the class and the node layout of scikit-learn's tree `placeholder`."""
    tree_class, (n_features, _, _, *category_counts), state = placeholder.__reduce__()
    nodes = np.zeros(tree.node_count, state["nodes"].dtype)
    nodes["left_child"], nodes["right_child"] = tree.children_left, tree.children_right
    nodes["feature"], nodes["threshold"] = tree.feature, tree.threshold
    nodes["missing_go_to_left"], nodes["impurity"] = tree.missing_go_to_left, tree.impurity
    nodes["n_node_samples"] = tree.n_node_samples
    nodes["weighted_n_node_samples"] = tree.weighted_n_node_samples
    if "split_kind" in state["nodes"].dtype.names:  # this scikit-learn has categorical splits
        _set_categorical_splits(nodes, tree)
    if len(tree.category_codes):
        tree_class = _create_categorical_tree_class(tree_class)
    values = round_preserving_argmax(tree.value, np.float64) if is_classifier else tree.value
    converted = tree_class(n_features, tree.n_classes, tree.n_outputs, *category_counts)
    sizes = {"max_depth": tree.max_depth, "node_count": tree.node_count}
    converted.__setstate__({**sizes, "nodes": nodes, "values": np.ascontiguousarray(values)})
    return converted


def break_class_ties(trees: Sequence[Tree]) -> tuple[Tree, ...]:
    """Return a forest's `trees`, changed so that an argmax of their mean picks the first of a tie.

    `predict` allows for rounding errors in the mean, and scikit-learn does not. So the probability
    of each later class is reduced by a few more ulps. That is skipped if all probabilities are
    multiples of 2**-20, since their sums are then exact.
    """
    n_classes = trees[0].max_n_classes
    if n_classes == 1 or not any((tree.value[tree.is_leaf] % 2.0**-20).any() for tree in trees):
        return tuple(trees)
    factors = 1 - min(2.0**-47, TOLERANCE / n_classes) * np.arange(n_classes)
    return tuple(replace(tree, value=tree.value * factors) for tree in trees)


@cache
def _create_categorical_tree_class(tree_class: Any) -> type:
    """Return a subclass of `tree_class` whose `threshold` attribute raises ValueError.

    SHAP, skl2onnx and scikit-learn's own plots read that array, and would silently treat every
    split as numeric. Prediction does not read it.
    """

    class CategoricalTree(tree_class):
        @property
        def threshold(self) -> NoReturn:
            raise ValueError(_NO_THRESHOLD_MESSAGE)

        def __deepcopy__(self, memo: dict[int, object]) -> SklearnTree:
            return self._copy_as(type(self))

        def __reduce__(self) -> tuple[type, tuple[()], dict[str, object]]:
            return SimpleNamespace, (), _get_proxy_attributes(self._copy_as(tree_class))

        def _copy_as(self, target_class: type) -> SklearnTree:
            _, arguments, state = tree_class.__reduce__(self)
            copied = target_class(*arguments)
            copied.__setstate__(state)
            return copied

    return CategoricalTree


def _get_proxy_attributes(tree: SklearnTree) -> dict[str, object]:
    """Return the public attributes and bound methods of `tree`, with a `threshold` that raises.

    A pickle must load without jaxcart, so it cannot name `CategoricalTree`. It holds a namespace
    of these attributes instead. Indexing its `threshold` raises ValueError with the same message.
    """
    names = [name for name in dir(tree) if not name.startswith("_") and name != "threshold"]
    threshold: defaultdict[int, float] = defaultdict(partial(float, _NO_THRESHOLD_MESSAGE))
    # SHAP rejects the namespace with its `repr`, which begins with the first attribute.
    guards = {"note": _NO_THRESHOLD_MESSAGE, "threshold": threshold}
    return guards | {name: getattr(tree, name) for name in names}


def _set_categorical_splits(nodes: NDArray[np.void], tree: Tree) -> None:
    """Write the categorical splits of `tree` into scikit-learn's node records `nodes`.

    A bitset has a 1 for each category that goes left. A category that the split does not list goes
    to the same side as missing values.
    """
    entry_counts = np.diff(tree.category_offsets)
    split_nodes = np.flatnonzero(entry_counts)
    nodes["split_kind"] = tree.split_kind
    nodes["threshold"][split_nodes] = -np.inf
    bitsets = nodes["left_cat_bitset"]
    goes_left = np.repeat(tree.missing_go_to_left[split_nodes, None], 32 * bitsets.shape[1], axis=1)
    split_indices = np.repeat(np.arange(len(split_nodes)), entry_counts[split_nodes])
    goes_left[split_indices, tree.category_codes] = tree.category_left
    bitsets[split_nodes] = np.packbits(goes_left, axis=1, bitorder="little").view("<u4")
