"""The order that monotonic constraints require of a boosted tree's leaves."""

from collections.abc import Sequence

import numpy as np

from jaxcart.testing.audit_case import Floats, Indices, NodeArrays

# The leaves on the two sides of a constrained split. None of the first may exceed a second one.
type OrderedLeaves = list[tuple[Indices, Indices]]


def list_ordered_leaves(nodes: NodeArrays, monotonic_cst: Sequence[int]) -> OrderedLeaves:
    """Return the lower and the upper leaves of each split of `nodes` on a constrained feature."""
    leaves: dict[int, Indices] = {}
    ordered_leaves = []
    for node_index in reversed(range(len(nodes.feature))):  # children follow their parents
        if nodes.is_leaf(node_index):
            leaves[node_index] = np.array([node_index])
            continue
        left, right = (leaves.pop(child) for child in nodes.get_children(node_index))
        leaves[node_index] = np.concatenate([left, right])
        if sign := monotonic_cst[nodes.feature[node_index]]:
            ordered_leaves.append((left, right) if sign > 0 else (right, left))
    return ordered_leaves


def is_ordered(ordered_leaves: OrderedLeaves, values: Floats) -> bool:
    """Return whether the (node,) `values` have the order of `ordered_leaves`."""
    return all(values[lower].max() <= values[upper].min() for lower, upper in ordered_leaves)


def shrink_to_order(ordered_leaves: OrderedLeaves, values: Floats) -> Floats:
    """Return the values farthest from 0, between 0 and `values`, that satisfy `is_ordered`."""
    positive, negative = values.clip(min=0), values.clip(max=0)
    for lower, upper in ordered_leaves:
        positive[lower] = positive[lower].clip(max=positive[upper].min())
        negative[upper] = negative[upper].clip(min=negative[lower].max())
    return positive + negative
