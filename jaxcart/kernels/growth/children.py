"""Creating the nodes of the next level from the splits of the frontier."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment, SegmentList
from jaxcart.kernels.backends.interface import Write
from jaxcart.kernels.primitives import random
from jaxcart.kernels.primitives.loops import DISCARD_INDEX, read_element
from jaxcart.kernels.splitters.interface import KernelConfig, SearchConfig
from jaxcart.kernels.state import GrowthState, NodeLocation


def create_children(config: KernelConfig, state: GrowthState) -> tuple[NodeLocation, Array, Array]:
    """Append the locations of the children of all frontier nodes that were split.

    The left children come first, in the order of their parents, and then the right ones. Returns
    the updated `state.nodes.location`, the number of splits, and the number of rows in children.
    """
    nodes, frontier = state.nodes, state.frontier
    first_node, n_parents = state.counts.n_nodes, state.counts.n_frontier_nodes

    # A prefix sum runs over 2 × n_parents potential children, and numbers those that exist.
    def find_parent(child_index: Array) -> tuple[Array, Array]:
        """Return the parent's index in the frontier, and 1 for a right child or else 0."""
        is_right = (child_index >= n_parents).astype(np.int64)
        return child_index - is_right * n_parents, is_right

    def count_child(child_index: Array) -> tuple[Array, Array]:
        """Return 1 and the child's size, or two zeros if its parent was not split."""
        frontier_index, is_right = find_parent(child_index)
        parent, parent_size = read_element((frontier.node, frontier.size), frontier_index)
        size = get_size(parent_size, read_element(nodes.split.n_left, parent), is_right)
        return lax.sign(size), size

    def get_size(parent_size: Array, n_left: Array, is_right: Array) -> Array:
        return jnp.where((is_right == 0) | (n_left == 0), n_left, parent_size - n_left)

    def write_child(child_index: Array, cumulative: tuple[Array, Array]) -> list[Write]:
        n_children, n_rows = cumulative  # both include this child
        frontier_index, is_right = find_parent(child_index)
        fields = frontier.node, frontier.size, frontier.offset, frontier.seed
        parent, parent_size, offset, seed = read_element(fields, frontier_index)
        n_left = read_element(nodes.split.n_left, parent)
        size = get_size(parent_size, n_left, is_right)
        seed = random.hash_seed(seed, random.CHILD_STREAM, is_right)
        offset_in_parent = is_right * n_left
        start = config.splitter.row_layout.get_child_start(
            state, frontier_index, offset_in_parent, n_rows - size
        )
        node = jnp.where(size > 0, first_node + n_children - 1, DISCARD_INDEX)
        return [(node, NodeLocation(parent, start, size, offset + offset_in_parent, seed))]

    def write_children(segment: Segment) -> tuple[NodeLocation, Array, Array]:
        scan = segment.scan_prefix_sums(count_child, write=write_child, buffers=[nodes.location])
        n_children, n_rows = scan.total
        return scan.buffers[0], n_children >> 1, n_rows

    return config.backend.run_on_range(2 * n_parents, 2 * len(frontier.node), write_children)


def set_children_bounds(
    config: SearchConfig, state: GrowthState, first_node: Array, n_splits: Array, monotonic: Array
) -> tuple[Array, Array]:
    """Return `state.nodes.bounds` with entries for the 2 × `n_splits` nodes from `first_node` on.

    Children inherit their parent's bounds on the prediction. If the split's feature has a
    constraint in `monotonic`, shape (n_features,), the midpoint of the two children's predictions
    becomes the upper bound of one child and the lower bound of the other.
    """
    nodes = state.nodes
    assert nodes.bounds is not None

    def bound_siblings(segment: Segment, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = first_node + segment.index, first_node + n_splits + segment.index
        parent = read_element(nodes.location.parent, left)
        constraint = read_element(monotonic, read_element(nodes.split.feature, parent))
        values = [read_element(nodes.statistics.value, child) for child in (left, right)]
        children_bounds = divide_bounds(read_element(bounds, parent), values, constraint)
        for child, child_bounds in zip((left, right), children_bounds):
            bounds = segment.write_record(bounds, child, child_bounds)
        return bounds

    splits = SegmentList(n_splits, lambda index: (index, jnp.int64(1)), len(state.frontier.node))
    return config.backend.for_each_segment(splits, bound_siblings, nodes.bounds)


def divide_bounds(
    bounds: tuple[Array, Array], values: list[Array], constraint: Array
) -> list[tuple[Array, Array]]:
    """Return the bounds of two children that predict `values`, given their parent's `bounds`."""
    # A binary classifier's prediction is the probability of its last class.
    (lower, upper), (left_value, right_value) = bounds, (value.ravel()[-1] for value in values)
    midpoint = jnp.clip(left_value / 2 + right_value / 2, lower, upper)
    return [
        (jnp.where(direction > 0, midpoint, lower), jnp.where(direction < 0, midpoint, upper))
        for direction in (-constraint, constraint)
    ]
