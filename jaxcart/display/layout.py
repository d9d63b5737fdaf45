"""The layout of a tree's boxes: each parent midway above its children, and no overlaps.

This is the Reingold-Tilford algorithm. A subtree's *contour* is its left and right extent at each
depth. From the leaves up, two sibling subtrees are moved as close together as their contours allow.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.tree.structure import Tree


class TreeLayout(NamedTuple):
    """The positions of a tree's boxes, with x to the right and y down from the top left corner."""

    centres: NDArray[np.float64]  # shape (n_boxes, 2)
    extent: NDArray[np.float64]  # the width and the height of the whole layout


class _Contour(NamedTuple):
    """The x of a subtree's edges at each of its depths, relative to the centre of its root."""

    left: NDArray[np.float64]
    right: NDArray[np.float64]


def compute_layout(tree: Tree, nodes: list[int], sizes: NDArray[np.float64]) -> TreeLayout:
    """Return the layout of `nodes`, which are all the nodes of `tree` down to some depth, in order.

    `sizes`, of shape (len(nodes), 2), has the width and the height of each box with its margins.
    """
    box_by_node = {node: box for box, node in enumerate(nodes)}
    x = np.zeros(len(nodes))  # relative to the parent, until the second loop
    contours: list[_Contour] = []  # a stack, of the subtrees whose parents are still to come
    for box, node in reversed(list(enumerate(nodes))):
        left_edges = right_edges = np.empty(0)
        if (right_box := box_by_node.get(tree.children_right.item(node))) is not None:
            left_child, right_child = contours.pop(), contours.pop()
            n_shared = min(len(left_child.right), len(right_child.left))
            shift = (left_child.right[:n_shared] - right_child.left[:n_shared]).max() / 2
            x[box + 1], x[right_box] = -shift, shift
            # Below the shallower child, both edges are those of the deeper one.
            left_edges = np.append(left_child.left - shift, right_child.left[n_shared:] + shift)
            right_edges = np.append(right_child.right + shift, left_child.right[n_shared:] - shift)
        half_width = sizes[box, 0] / 2
        contours.append(
            _Contour(np.append(-half_width, left_edges), np.append(half_width, right_edges))
        )

    contour = contours.pop()
    x[0] = -contour.left.min()
    for box, node in enumerate(nodes[1:], 1):
        x[box] += x[box_by_node[tree.parent.item(node)]]
    depths, level_heights = tree.depth[nodes], np.zeros(len(contour.left))
    np.maximum.at(level_heights, depths, sizes[:, 1])
    y = (level_heights.cumsum() - level_heights / 2)[depths]
    extent = np.array([contour.right.max() - contour.left.min(), level_heights.sum()])
    return TreeLayout(np.stack([x, y], 1), extent)
