"""The loops over a batch's trees and over their nodes, and the jitted entry point.

The trees grow one after another, into one node table. Each iteration visits one pending node, which
may add two more. Without `max_leaf_nodes` they wait on a stack, so that the table has the nodes in
depth-first order.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.depth_first.codes import NO_POSITION
from jaxcart.kernels.depth_first.state import (
    DepthFirstConfig,
    DepthFirstState,
    PendingNode,
)
from jaxcart.kernels.depth_first.visit import Carry, DepthFirstArguments, visit_node
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.primitives.loops import (
    COMPILER_OPTIONS,
    compile_native,
    fori_loop,
    read_element,
    run_if,
    vectorize_short_loops,
    write_element,
)


@cached_jit(static_argnums=0, donate_argnums=2, compiler_options=COMPILER_OPTIONS)
def grow_nodes(
    config: DepthFirstConfig, arguments: DepthFirstArguments, state: DepthFirstState
) -> DepthFirstState:
    """Return `state`, updated in place, with more nodes.

    The batch is complete if no node of its last tree is pending. Otherwise the host must take the
    entries of `state.categories`, which the next call overwrites, and call again.
    """
    return compile_native(partial(_grow_nodes, config))(arguments, state)


def _grow_nodes(
    config: DepthFirstConfig, arguments: DepthFirstArguments, state: DepthFirstState
) -> DepthFirstState:
    """Run `grow_nodes` inside a native function."""

    def can_continue(state: DepthFirstState, n_elements: Array) -> Array:
        has_time = n_elements < arguments.max_elements
        if state.categories is None:
            return has_time
        return has_time & (state.counts.n_categories < len(state.categories.node) // 2)

    def has_work(carry: Carry) -> Array:
        has_next_tree = carry[0].counts.tree + 1 < arguments.inputs.limits.n_trees
        return ((carry[0].pending.size > 0) | has_next_tree) & can_continue(*carry)

    def grow_tree(carry: Carry) -> Carry:
        create_root = partial(_create_root, config, arguments.inputs)
        state, limits = (
            run_if(carry[0].pending.size == 0, create_root, carry[0]),
            arguments.inputs.limits,
        )
        limits, min_decrease = limits.select_tree_entries(
            (limits, arguments.min_decrease), state.counts.tree * limits.n_rows
        )
        inputs = arguments.inputs._replace(limits=limits)
        tree_arguments = arguments._replace(inputs=inputs, min_decrease=min_decrease)
        return lax.while_loop(
            lambda carry: (carry[0].pending.size > 0) & can_continue(*carry),
            partial(visit_node, config, tree_arguments),
            (state, carry[1]),
        )

    # A finished batch leaves no node pending.
    counts = state.counts._replace(
        tree=jnp.where(arguments.is_new_batch, -1, state.counts.tree),
        n_nodes=jnp.where(arguments.is_new_batch, 0, state.counts.n_nodes),
        n_categories=jnp.int64(0),
    )
    n_elements = jnp.int64(0)
    if config.is_vectorized:
        n_elements = vectorize_short_loops(arguments.max_elements)
    return lax.while_loop(has_work, grow_tree, (state._replace(counts=counts), n_elements))[0]


def _create_root(
    config: DepthFirstConfig, inputs: GrowthInputs, state: DepthFirstState
) -> DepthFirstState:
    """Return `state` with the next tree's root: its rows of nonzero weight in `inputs`."""
    limits, tree, node = inputs.limits, state.counts.tree + 1, state.counts.n_nodes
    offset = tree * limits.n_rows

    def append_row(
        row: Array, carry: tuple[TrainingRows, Array | None, Array]
    ) -> tuple[TrainingRows, Array | None, Array]:
        rows, positions, count = carry
        is_included = read_element(inputs.is_included, offset + row)
        if positions is not None:
            positions = write_element(positions, row, jnp.where(is_included, count, NO_POSITION))
        entry = TrainingRows(*read_element((inputs.y, inputs.weight), offset + row), row)
        return write_element(rows, count, entry), positions, count + is_included

    def forget_feature(feature: Array, ranges: Array) -> Array:
        return write_element(ranges, feature, zero)

    zero = jnp.int64(0)
    initial = state.rows, state.row_positions, zero
    rows, positions, size = fori_loop(0, limits.n_rows, append_row, initial)
    ranges = fori_loop(0, limits.n_features, forget_feature, state.scratch.constant_range)
    seed = limits.select_tree_entries(inputs.seed, offset).astype(np.uint64)
    bounds = (jnp.float64(-np.inf), jnp.float64(np.inf)) if config.has_value_bounds else None
    root, best_priorities = PendingNode(zero, size, zero, seed, bounds), state.best_priorities
    return state._replace(
        counts=state.counts._replace(tree=tree, root=node),
        rows=rows,
        row_positions=positions,
        pending=state.pending.push_item(root, jnp.float64(np.inf)),
        best_priorities=None if best_priorities is None else best_priorities._replace(size=zero),
        scratch=state.scratch._replace(constant_range=ranges),
    )
