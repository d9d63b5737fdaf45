"""The audit of one tree: send the training rows down it, and check each node that they reach."""

import math

from jaxcart.testing.audit_case import OTHER_DATA_NOTE
from jaxcart.testing.checks import pruning, statistics
from jaxcart.testing.checks.leaves import VerifiedSplit, check_leaf, compute_best_first_bounds
from jaxcart.testing.checks.splits import check_split
from jaxcart.testing.checks.structure import check_structure
from jaxcart.testing.checks.surrogates import check_surrogates
from jaxcart.testing.oracle import exact
from jaxcart.testing.oracle.nodes import ExactDataset, ExactNode, ExactSplit
from jaxcart.testing.report import CheckLog, Report


def check_tree(dataset: ExactDataset, report: Report) -> None:
    """Add the checks of `dataset.case` to `report`, and raise AssertionError if any fails."""
    case = dataset.case
    if case.may_have_other_data and _has_other_data(dataset):
        report.unchecked.add(OTHER_DATA_NOTE)
        return
    run_checks(log := CheckLog(report), dataset)
    log.raise_violations(case.tree_name, case.conventions.failure_hint)


def _has_other_data(dataset: ExactDataset) -> bool:
    """Return whether some node's row count, weight or impurity is not that of its rows."""
    nodes, log = dataset.case.nodes, CheckLog(Report())
    if check_structure(log, nodes, len(dataset.case.columns)) is None:
        return False  # no data explain an invalid structure
    stack = [(nodes.root, dataset.root)]
    while stack and not log.violations:
        node_index, node = stack.pop()
        statistics.check_statistics(log, node_index, node)
        if not nodes.is_leaf(node_index) and (split := _read_split(log, node_index, node)):
            stack += zip(nodes.get_children(node_index), split.children)
    return bool(log.violations)


def run_checks(log: CheckLog, dataset: ExactDataset) -> None:
    """Run every check of `dataset.case`, and record the results in `log`."""
    case = dataset.case
    log.report.n_trees += 1
    log.report.unchecked.update(case.unchecked)
    for invariant, is_satisfied, message in case.model_checks:
        log.record_check(None, invariant, is_satisfied, message.__str__)
    if check_structure(log, case.nodes, len(case.columns)) is None:
        return
    splits, leaves, are_splits_correct = _check_nodes(log, dataset)
    if are_splits_correct:
        _check_leaves(log, dataset, splits, leaves)
    is_least_squares = dataset.cost_function is exact.compute_squared_error_cost
    if is_least_squares and not (case.get_leaf_value or dataset.monotonic_cst or log.violations):
        statistics.check_sums_of_squares(log, leaves, dataset.root)


def _check_nodes(
    log: CheckLog, dataset: ExactDataset
) -> tuple[dict[int, VerifiedSplit], dict[int, ExactNode], bool]:
    """Check each node's statistics and split, depth first.

    Returns the correct splits, parents first; the leaves; and whether every split is correct. The
    subtree of an incorrect split is skipped, since the wrong rows would reach it.
    """
    nodes, are_splits_correct = dataset.case.nodes, True
    splits: dict[int, VerifiedSplit] = {}
    leaves: dict[int, ExactNode] = {}
    stack = [(nodes.root, dataset.root)]
    while stack:
        node_index, node = stack.pop()
        statistics.check_statistics(log, node_index, node)
        statistics.check_value(log, node_index, node)
        if nodes.is_leaf(node_index):
            statistics.check_impurity_decrease(log, node_index, node, None)
            leaves[node_index] = node
            continue
        violation_count = len(log.violations)
        if split := _read_split(log, node_index, node):
            check_split(log, node_index, split)
        if split is None or len(log.violations) > violation_count:
            are_splits_correct = False
            continue
        statistics.check_impurity_decrease(log, node_index, node, split)
        if dataset.case.surrogates:
            check_surrogates(log, node_index, split, dataset.case.surrogates)
        children = nodes.get_children(node_index)
        if all(map(nodes.is_leaf, children)):
            pruning.check_split_significance(log, node_index, split)
        splits[node_index] = VerifiedSplit(split.gain, node.margin, children)
        stack += reversed(list(zip(children, split.children)))
    return splits, leaves, are_splits_correct


def _read_split(log: CheckLog, node_index: int, node: ExactNode) -> ExactSplit | None:
    """Return the tree's split of `node`, or record a violation if a child receives no rows."""
    case = node.dataset.case
    feature = int(case.nodes.feature[node_index])
    goes_left = case.nodes.compute_left_mask(node_index, case.read_feature(feature, node.rows))
    has_two_sides = goes_left.any() and not goes_left.all()
    log.record_check(
        node_index,
        "structure",
        has_two_sides,
        lambda: (
            f"its split on feature {feature}, with threshold {case.nodes.threshold[node_index]}, "
            f"sends every row {'left' if goes_left.all() else 'right'}"
        ),
    )
    return ExactSplit(node, feature, goes_left) if has_two_sides else None


def _check_leaves(
    log: CheckLog,
    dataset: ExactDataset,
    splits: dict[int, VerifiedSplit],
    leaves: dict[int, ExactNode],
) -> None:
    """Check that the tree has `leaves` exactly where its limits or its pruning require them."""
    case, max_leaf_nodes = dataset.case, dataset.params.max_leaf_nodes or math.inf
    log.record_check(
        None,
        "limits",
        len(leaves) <= max_leaf_nodes,
        lambda: f"it has {len(leaves)} leaves, but max_leaf_nodes={max_leaf_nodes}",
    )
    is_pruned = case.ccp_alpha > 0 or case.chi2_alpha is not None
    max_grown_leaves = len(dataset.root.rows) - 1 if is_pruned else 0
    may_have_reached_limit = max(len(leaves), max_grown_leaves) >= max_leaf_nodes
    bounds = compute_best_first_bounds(splits, dataset) if may_have_reached_limit else {}
    if case.ccp_alpha:
        pruning.check_kept_branches(log, splits, dataset)
    check = pruning.check_pruned_leaf if is_pruned else check_leaf
    for node_index, leaf in leaves.items():
        check(log, node_index, leaf, bounds.get(node_index, -math.inf))
