"""The audit of a tree that was fitted with `loss_matrix`."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import TreeModel, predict_leaves
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.testing.audit_case import AuditCase, CheckResult, Floats


def apply_loss_matrix(case: AuditCase, model: TreeModel, loss_matrix: Floats) -> AuditCase:
    """Return `case`, the tree of `model`, with the priors that `loss_matrix` alters.

    Each class's weight and stored fraction are multiplied by its row sum. The fractions are thus
    correct exactly if the altered ones are.
    """
    factors = loss_matrix.sum(axis=1) if loss_matrix.any() else np.ones(1)
    value = case.nodes.value
    assert value is not None
    altered = value * factors
    mean_factor = altered.sum(axis=2, keepdims=True) / value.sum(axis=2, keepdims=True)
    # A value that monotonic bounds have clipped does not give the node's altered weight.
    is_weight_known = case.params.monotonic_cst is None
    node_weights = model.tree_.weighted_n_node_samples * mean_factor[:, 0, 0]
    nodes = replace(
        case.nodes,
        value=altered / mean_factor,
        weighted_n_node_samples=node_weights if is_weight_known else None,
    )
    note = "weighted_n_node_samples: loss_matrix with monotonic_cst"
    return replace(
        case,
        nodes=nodes,
        weight=case.weight * factors[case.y[:, 0]],
        class_factors=factors,
        model_checks=[*case.model_checks, *_check_predicted_classes(model, loss_matrix)],
        unchecked=[*case.unchecked, *([] if is_weight_known else [note])],
    )


def _check_predicted_classes(model: TreeModel, loss_matrix: Floats) -> Iterator[CheckResult]:
    """Yield for each leaf of `model` whether it predicts its first class of least expected loss."""
    tree, labels = model.tree_, get_classes_per_output(model)[0].tolist()
    leaves = np.flatnonzero(tree.is_leaf)
    to_fractions = np.vectorize(Fraction, otypes=[object])
    leaf_losses = to_fractions(tree.value[leaves, 0]) @ to_fractions(loss_matrix)
    for leaf, losses, actual in zip(leaves, leaf_losses, predict_leaves(model, leaves).tolist()):
        expected = labels[np.argmax(losses * (1 - Fraction(TOLERANCE)) <= losses.min())]
        message = f"node {leaf} predicts {actual!r}, but {expected!r} has the least expected loss"
        yield CheckResult("least loss", actual == expected, message)
