"""Kernels that find the leaves of many rows in many trees on an accelerator, and sum them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.traverse import TraversalArrays, get_child_node

# Levels that rows descend between two checks for completion, which synchronize with the host.
STEPS_PER_PASS = 4
UNROLLED_TERMS = 128  # leaf values that an accelerator adds in one kernel launch


@cached_jit(static_argnums=4)
def find_leaves_parallel(
    arrays: TraversalArrays, roots: Array, X: Array, max_depth: Array, n_search_steps: int
) -> Array:
    """Return the int32 (tree, row) leaves of `X`, of shape (row, feature), on an accelerator.

    `roots` has shape (tree,), and no tree is deeper than `max_depth`. `n_search_steps` binary
    search steps must suffice for the longest list of categories.
    """

    def descend_row(node: Array, row: Array) -> Array:
        for _ in range(STEPS_PER_PASS):
            node = get_child_node(arrays, node, partial(read_element, row), n_search_steps)
        return node

    def run_pass(_: Array, nodes: Array) -> Array:
        return jax.vmap(jax.vmap(descend_row), (0, None))(nodes, X)

    nodes = jnp.broadcast_to(roots.astype(np.uint32)[:, None], (len(roots), len(X)))
    n_passes = (max_depth + STEPS_PER_PASS - 1) // STEPS_PER_PASS
    return lax.fori_loop(0, n_passes, run_pass, nodes).astype(np.int32)


@cached_jit
def sum_leaf_values(values: Array, leaves: Array) -> Array:
    """Return `values[leaves]` summed over the first axis, in order, to round as a CPU does.

    `values` has shape (node, ...) and `leaves` has shape (tree, ...).
    """

    def add_term(total: Array, term: Array) -> tuple[Array, None]:
        return total + term, None

    terms = values[leaves]
    return lax.scan(add_term, terms[0], terms[1:], unroll=UNROLLED_TERMS)[0]
