"""Elementwise operations on pytrees: the nested tuples of arrays that hold sums and records."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# A pytree whose structure is fixed while a kernel is traced, but is not known statically. Where a
# function returns the structure that it was given, a type parameter says so instead.
type PyTree = Any


def tree_add[Tree](first: Tree, second: Tree) -> Tree:
    """Return `first + second`, leaf by leaf."""
    return jax.tree.map(lax.add, first, second)


def tree_subtract[Tree](first: Tree, second: Tree) -> Tree:
    """Return `first - second`, leaf by leaf."""
    return jax.tree.map(lax.sub, first, second)


def tree_where[Tree](condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    """Return `if_true` if the scalar `condition` holds and else `if_false`, without a branch."""
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), if_true, if_false)


def tree_stack[Tree](trees: Iterable[Tree]) -> Tree:
    """Return the `trees` stacked along a new first axis, leaf by leaf."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def tree_zeros_like[Tree](template: Tree) -> Tree:
    """Return zeros with the shapes and dtypes of `template`, which may come from `eval_shape`."""
    return jax.tree.map(lambda leaf: lax.full(leaf.shape, 0, leaf.dtype), template)


def fill_min_like[Tree](template: Tree) -> Tree:
    """Return the identity of `max` with the shapes and dtypes of `template`.

    That is -inf for floats, and the minimum of the dtype for integers.
    """

    def fill_min(leaf: Array) -> Array:
        min_value = -np.inf if leaf.dtype.kind == "f" else np.iinfo(leaf.dtype).min
        return lax.full(leaf.shape, min_value, leaf.dtype)

    return jax.tree.map(fill_min, template)


def zero_unless[Tree](condition: ArrayLike, values: Tree) -> Tree:
    """Return `values` if the scalar `condition` holds, and else zeros of the same shapes."""
    return tree_where(condition, values, tree_zeros_like(values))


def allocate_buffers[Tree](capacity: int, element: Tree) -> Tree:
    """Return zeros of shape `(capacity, *leaf.shape)` for each leaf of the example `element`."""
    return jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), element)
