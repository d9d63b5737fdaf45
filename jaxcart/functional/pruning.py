"""The limits that apply after growth, on the device: depth, leaf count, and cost complexity.

Each removes splits from a grown tree, in that order, so that one growth serves all their values.
`packing` describes the slots that hold a tree's nodes.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.functional.limits import Limits
from jaxcart.functional.packing import NodeFields, TreeArrays, compute_importances, zero_slots
from jaxcart.functional.subtrees import (
    PruningProblem,
    Subtrees,
    find_subtrees_in_parallel,
    find_subtrees_sequentially,
)
from jaxcart.kernels.primitives.loops import COMPILER_OPTIONS
from jaxcart.runtime.floats import TOLERANCE


@cached_jit(static_argnums=(0, 1, 2), compiler_options=COMPILER_OPTIONS)
def prune_batch(
    n_slots: int,
    has_leaf_limit: bool,
    is_parallel: bool,
    trees: TreeArrays,
    gains: Array,
    limits: Limits,
) -> TreeArrays:
    """Return the (tree, 1) `trees` pruned to each of the (tree, setting) `limits`, in `n_slots`.

    `gains` holds the (tree, slot) impurity decreases in scaled units. `max_leaf_nodes` applies only
    if `has_leaf_limit`. `is_parallel` says whether the backend is.
    """
    nodes = jax.tree.map(lambda array: array[:, 0], trees.nodes)
    right = nodes.links[..., 1].astype(np.int32)
    is_grown_split = right != jnp.arange(right.shape[1])
    subtree_ends = _find_subtree_ends(right)
    depths = jax.vmap(_compute_depths)(is_grown_split, subtree_ends)
    is_split = is_grown_split[:, None] & (depths[:, None] < limits.max_depth[..., None])
    if has_leaf_limit:
        is_split = _select_best_splits(is_split, right, gains, jnp.asarray(limits.max_leaf_nodes))
    decreases = lax.bitcast_convert_type(nodes.records.impurity_decrease, np.float64)
    is_pruned = lax.bitcast_convert_type(limits.ccp_alpha, np.int64) > 0  # true of a subnormal too
    problem = PruningProblem(
        right,
        subtree_ends,
        decreases * (1 - TOLERANCE),
        is_split,
        jnp.asarray(limits.ccp_alpha),
        is_pruned,
    )
    if is_parallel:
        subtrees = find_subtrees_in_parallel(problem, n_slots, depths.max())
    else:
        subtrees = find_subtrees_sequentially(problem, n_slots)
    extract_subtree = partial(_extract_subtree, trees.importances.shape[-1])
    nodes, importances = jax.vmap(jax.vmap(extract_subtree, (None, None, 0)))(
        nodes, gains, subtrees
    )
    has_failed = jnp.broadcast_to(trees.has_failed, is_split.shape[:2])
    return TreeArrays(nodes, importances.astype(trees.importances.dtype), has_failed)


def _find_subtree_ends(right: Array) -> Array:
    """Return one past each node's last descendant, given the (tree, slot) `right` children."""

    def double_distance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        last, _ = carry
        further = jnp.take_along_axis(last, last, 1, mode="promise_in_bounds")
        return further, (further != last).any()

    return (
        lax.while_loop(lambda carry: carry[1], double_distance, (right, jnp.asarray(True)))[0] + 1
    )


def _compute_depths(is_split: Array, subtree_ends: Array) -> Array:
    """Return the depth of each slot of one tree: the number of subtrees that enclose it."""
    n_started = is_split.astype(np.int32)
    n_ended = jnp.zeros_like(n_started).at[subtree_ends].add(n_started, mode="drop")
    return jnp.cumsum(n_started - n_ended, dtype=np.int32) - n_started


def _select_best_splits(is_split: Array, right: Array, gains: Array, max_leaves: Array) -> Array:
    """Apply `growth.best_first.select_best_splits` to the (tree, setting, slot) mask `is_split`.

    `right` and `gains` have shape (tree, slot), and `max_leaves` has shape (tree, setting).
    """
    slots = jnp.arange(right.shape[1], dtype=np.int32)
    is_limited = max_leaves <= is_split.sum(-1)
    split_counts = jnp.where(is_limited, max_leaves - 1, 0).astype(np.int32)
    n_steps = split_counts.max()

    def rank_gains(gains: Array) -> Array:
        negated, order = lax.sort_key_val(-gains, slots)
        starts_rank = negated > jnp.roll(negated, 1) * (1 - TOLERANCE)  # tied gains share a rank
        ranks = starts_rank.at[0].set(False).cumsum(dtype=np.int32)
        return jnp.zeros_like(slots).at[order].set(ranks)

    def select_splits(right: Array, ranks: Array, is_split: Array, split_count: Array) -> Array:
        def apply_best_split(step: Array, masks: tuple[Array, Array]) -> tuple[Array, Array]:
            is_reached, is_applied = masks
            best = jnp.where(is_reached & is_split & ~is_applied, ranks, len(slots)).argmin()
            is_child = (slots == best + 1) | (slots == right[best])
            return is_reached | is_child, is_applied | (slots == best) & (step < split_count)

        return lax.fori_loop(0, n_steps, apply_best_split, (slots == 0, slots < 0))[1]

    select_all = jax.vmap(jax.vmap(select_splits, (None, None, 0, 0)))
    selected = select_all(right, jax.vmap(rank_gains)(gains), is_split, split_counts)
    return jnp.where(is_limited[..., None], selected, is_split)


def _extract_subtree(
    n_features: int, nodes: NodeFields, gains: Array, subtree: Subtrees
) -> tuple[NodeFields, Array]:
    """Return the nodes and importances of `subtree`, in the one tree of `nodes` and `gains`."""
    nodes, gains = jax.tree.map(
        lambda array: array.at[subtree.sources].get(mode="promise_in_bounds"), (nodes, gains)
    )
    slots = jnp.arange(len(gains), dtype=np.int32)
    is_used = slots < subtree.n_nodes
    is_split = is_used & (subtree.right != slots)
    test = jnp.where(is_split, nodes.links[:, 0], 0)
    links = jnp.stack([test, jnp.where(is_split, subtree.right, slots).astype(np.uint32)], -1)
    importances = compute_importances(links, jnp.where(is_split, gains, 0), n_features)
    return zero_slots(nodes._replace(links=links), is_used, is_split), importances
