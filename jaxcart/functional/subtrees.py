"""Finding the nodes that cost-complexity pruning keeps, for either backend.

A branch's *net gain* is the largest decrease in R(T) + α|T| that any of its subtrees achieves. It
is the split's own gain plus the children's net gains, or else 0. A split stays if that is positive.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import compile_native, fori_loop, read_element, write_element


class PruningProblem(NamedTuple):
    """Grown trees in slots, and the settings to prune each of them to."""

    right: Array  # (tree, slot): as in `NodeFields.links`
    subtree_ends: Array  # (tree, slot): one past the last descendant
    decreases: Array  # (tree, slot): the impurity decrease, less the tolerance for ties
    is_split: Array  # (tree, setting, slot): the splits that the other limits allow
    alphas: Array  # (tree, setting)
    is_pruned: Array  # (tree, setting): False if alpha is 0, which keeps splits of no gain too


class Subtrees(NamedTuple):
    """The pruned trees. Entries beyond a tree's node count are arbitrary slots."""

    sources: Array  # (tree, setting, slot): each node's slot in the grown tree
    right: Array  # (tree, setting, slot): the new slot of its right child, or its own in a leaf
    n_nodes: Array  # (tree, setting)


# The net gain and the pruned size of each branch of one tree, and the flattened result.
type _Buffers = tuple[tuple[Array, Array], Subtrees]


def find_subtrees_sequentially(problem: PruningProblem, n_slots: int) -> Subtrees:
    """Solve `problem` by native loops, in which only the slots that hold a node take time."""
    n_trees, n_settings, n_grown_slots = problem.is_split.shape
    n_models = n_trees * n_settings

    def prune_models(flat: PruningProblem, buffers: _Buffers) -> _Buffers:
        def prune_model(model: Array, buffers: _Buffers) -> _Buffers:
            (branches, result), root = buffers, lax.div(model, n_settings) * n_grown_slots
            alpha, is_pruned = read_element((flat.alphas, flat.is_pruned), model)
            n_grown_nodes = read_element(flat.subtree_ends, root)

            def measure_branch(step: Array, branches: tuple[Array, Array]) -> tuple[Array, Array]:
                node = n_grown_nodes - 1 - step  # children before their parent
                right, decrease = read_element((flat.right, flat.decreases), root + node)
                left_gain, left_size = read_element(branches, node + 1)
                right_gain, right_size = read_element(branches, right)
                gain = decrease - alpha + left_gain + right_gain
                is_split = read_element(flat.is_split, model * n_grown_slots + node)
                is_split &= (gain > 0) | ~is_pruned
                size = jnp.where(is_split, 1 + left_size + right_size, 1)
                return write_element(branches, node, (jnp.where(is_split, gain, 0), size))

            branches = fori_loop(0, n_grown_nodes, measure_branch, branches)
            _, sizes = branches

            def add_node(
                slot: Array, carry: tuple[Array, list[Array]]
            ) -> tuple[Array, list[Array]]:
                node, arrays = carry
                is_split = read_element(sizes, node) > 1
                right = jnp.where(is_split, slot + 1 + read_element(sizes, node + 1), slot)
                end = read_element(flat.subtree_ends, root + node)
                arrays = write_element(arrays, model * n_slots + slot, [node, right])
                return jnp.where(is_split, node + 1, end), arrays

            n_nodes = read_element(sizes, 0)
            carry = jnp.zeros((), np.int64), [result.sources, result.right]
            _, (sources, right) = fori_loop(0, n_nodes, add_node, carry)
            return branches, Subtrees(sources, right, write_element(result.n_nodes, model, n_nodes))

        return fori_loop(0, n_models, prune_model, buffers)

    # Each buffer has its own fill value, since XLA would merge equal ones and then copy them.
    branches = jnp.zeros(n_grown_slots), jnp.full(n_grown_slots, 2, np.int32)
    sources, right = (jnp.full(n_models * n_slots, value, np.int32) for value in (0, 1))
    buffers = branches, Subtrees(sources, right, jnp.full(n_models, 3, np.int32))
    _, result = compile_native(prune_models)(jax.tree.map(jnp.ravel, problem), buffers)
    shape = n_trees, n_settings, n_slots
    return Subtrees(
        result.sources.reshape(shape),
        result.right.reshape(shape),
        result.n_nodes.reshape(shape[:2]),
    )


def find_subtrees_in_parallel(problem: PruningProblem, n_slots: int, max_depth: Array) -> Subtrees:
    """Solve `problem` by whole-array steps, one for each level up to the trees' `max_depth`."""
    right, subtree_ends, decreases, is_split, alphas, is_pruned = problem
    own_gains = jnp.where(is_split, decreases[:, None] - alphas[..., None], -np.inf)

    def add_level(_: Array, net_gains: Array) -> Array:
        right_gains = jnp.take_along_axis(net_gains, right[:, None], 2)
        gains = own_gains + jnp.roll(net_gains, -1, 2) + right_gains
        return jnp.where(gains > 0, gains, 0)

    n_levels = jnp.where(is_pruned.any(), max_depth, 0)
    net_gains = lax.fori_loop(0, n_levels, add_level, jnp.zeros_like(own_gains))
    is_split &= (net_gains > 0) | ~is_pruned[..., None]
    slots, new_slots = (jnp.arange(size, dtype=np.int32) for size in (right.shape[1], n_slots))

    def list_nodes(right: Array, subtree_ends: Array, is_split: Array) -> Subtrees:
        # A node is removed if an earlier leaf had a subtree that extends beyond it.
        removed_until = jnp.roll(lax.cummax(jnp.where(is_split, 0, subtree_ends)), 1).at[0].set(0)
        is_kept = (removed_until <= slots) & (slots < subtree_ends[0])
        targets = is_kept.cumsum(dtype=np.int32) - 1
        indices = jnp.where(is_kept, targets, n_slots)
        sources = jnp.zeros_like(new_slots).at[indices].set(slots, mode="drop")
        new_right = jnp.where(is_split[sources], targets[right[sources]], new_slots)
        return Subtrees(sources, new_right, targets[-1] + 1)

    return jax.vmap(jax.vmap(list_nodes, (None, None, 0)))(right, subtree_ends, is_split)
