"""Stopping `sklearn.tree.export_graphviz` from drawing a tree wrongly.

Unlike scikit-learn's other drawings, it accepts any estimator. It writes every split as
``x <= tree_.threshold`` and every class as the argmax of ``tree_.value``, and reads nothing that
other users of `tree_` do not. Its only call into the estimator is `__sklearn_is_fitted__`, so that
method has to recognize it on the stack.
"""

import sys
from types import FrameType

from jaxcart.inputs.schema import Schema
from jaxcart.outputs import find_majority_class, get_predicted_classes
from jaxcart.tree.structure import Tree


def is_called_by_export_graphviz() -> bool:
    """Return whether scikit-learn's `export_graphviz` called the caller, through its own code."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("sklearn."):
        if frame.f_code.co_name == "export_graphviz":
            return True
        frame = frame.f_back
    return False


def check_drawable(tree: Tree, schema: Schema) -> None:
    """Raise ValueError if `export_graphviz` would misstate a split or a class of `tree`."""
    advice = "which sklearn.tree.export_graphviz cannot draw. Use jaxcart.export_graphviz."
    for feature in tree.feature[~tree.is_leaf].tolist():
        if schema.levels[feature] is not None:
            name = schema.get_feature_name(feature)
            raise ValueError(f"The tree splits on the categories of feature {name!r}, {advice}")
    if (
        tree.loss_matrix is not None
        and (get_predicted_classes(tree) != find_majority_class(tree.value)).any()
    ):
        raise ValueError(f"loss_matrix makes a node predict a less probable class, {advice}")
