"""The check that a tree's arrays form one binary tree, which needs no training data."""

from jaxcart.testing.audit_case import NodeArrays
from jaxcart.testing.report import CheckLog


def check_structure(log: CheckLog, nodes: NodeArrays, feature_count: int) -> dict[int, int] | None:
    """Check that one path from the root leads to each node, and that each split is valid.

    A valid split has two children, and a feature below `feature_count`. Returns the depth of each
    node, by node index, or None after a violation.
    """
    depths, stack = {nodes.root: 0}, [nodes.root]
    while stack:
        node_index = stack.pop()
        if nodes.is_leaf(node_index):
            continue
        error = _describe_invalid_split(nodes, node_index, feature_count, depths)
        log.record_check(node_index, "structure", not error, error.__str__)
        if error:
            return None
        for child in reversed(nodes.get_children(node_index)):
            depths[child] = depths[node_index] + 1
            stack.append(child)
    unreachable = min(set(range(len(nodes.feature))) - depths.keys(), default=None)
    log.record_check(
        unreachable, "structure", unreachable is None, lambda: "no path from the root leads to it"
    )
    return depths if unreachable is None else None


def _describe_invalid_split(
    nodes: NodeArrays, node_index: int, feature_count: int, visited: dict[int, int]
) -> str | None:
    """Return a message if the split at `node_index` is invalid, given the `visited` nodes."""
    node_count, (left, right) = len(nodes.feature), nodes.get_children(node_index)
    for name, child in ("children_left", left), ("children_right", right):
        if not 0 <= child < node_count:
            return f"{name} must be in [0, {node_count - 1}], or both must be -1; got {child}"
        if child in visited:
            return f"{name} is {child}, which forms a cycle or gives that node a second parent"
    if left == right:
        return f"children_left and children_right must differ; both are {left}"
    if not 0 <= nodes.feature[node_index] < feature_count:
        return f"feature must be in [0, {feature_count - 1}]; got {nodes.feature[node_index]}"
    return None
