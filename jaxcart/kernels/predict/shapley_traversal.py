"""The TreeSHAP traversal: one kernel for CPUs, and one for accelerators.

Both visit the splits in depth-first order without recursion, entering each split before its
descendants and exiting it after them. `jaxcart.kernels.predict.shapley` defines those two steps.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.predict.complete_trees import WIDE_VECTOR_OPTIONS
from jaxcart.kernels.predict.shapley import (
    PADDING_SLOT,
    Quadrature,
    ShapSplits,
    ShapStacks,
    ShapVisitor,
)
from jaxcart.kernels.primitives.loops import compile_native, fori_loop, prevent_fusion, read_element

type _LaneState = tuple[Array, Array, ShapStacks]  # splits entered, splits exited, the stacks


def _count_exited_splits(splits: ShapSplits[Array], index: Array) -> Array:
    """Return how many splits the traversal exits before it enters split `index`.

    Those are all the earlier splits except its ancestors, whose number is its depth.
    """
    return index - (read_element(splits.slot, index) >> 1)


# On a processor that has 512-bit vectors, they save a fifth of the time.
@cached_jit(static_argnums=0, donate_argnums=1, compiler_options=WIDE_VECTOR_OPTIONS)
def add_shap_values_sequential(
    n_slots: int,
    shap_values: Array,
    splits: ShapSplits[Array],
    entries: Array | None,
    quadrature: Quadrature,
    X: Array,
    sizes: Array,
) -> Array:
    """Return `shap_values` plus the contributions of `splits`, by a native loop on a CPU.

    The rows come in tiles. `X` has shape (tile × feature, row in tile), and `shap_values` has shape
    (tile × feature, output, row in tile). Their first axis is padded, and `sizes` holds the numbers
    of tiles and of features. The stacks get `n_slots` slots. `entries` is as in `Subsets`.
    """

    def traverse_tiles(
        stacks: ShapStacks,
        splits: ShapSplits[Array],
        entries: Array | None,
        quadrature: Quadrature,
        X: Array,
        sizes: Array,
    ) -> Array:
        visitor = ShapVisitor(entries, quadrature, X, prevent_fusion)
        n_tiles, n_features = read_element(sizes, 0), read_element(sizes, 1)

        def traverse_tile(tile: Array, stacks: ShapStacks) -> ShapStacks:
            def read_split(index: Array) -> ShapSplits[Array]:
                split = read_element(splits, index)
                return split._replace(feature=tile * n_features + split.feature)

            def exit_split(rank: Array, stacks: ShapStacks) -> ShapStacks:
                return visitor.exit_split(read_split(read_element(splits.postorder, rank)), stacks)

            def cond_fun(carry: tuple[Array, ShapStacks]) -> Array:
                return read_element(splits.slot, carry[0]) != PADDING_SLOT

            def body_fun(carry: tuple[Array, ShapStacks]) -> tuple[Array, ShapStacks]:
                index, stacks = carry
                start, stop = (_count_exited_splits(splits, index + step) for step in (0, 1))
                stacks = visitor.enter_split(read_split(index), stacks)
                return index + 1, fori_loop(start, stop, exit_split, stacks)

            return lax.while_loop(cond_fun, body_fun, (jnp.int64(0), stacks))[1]

        return fori_loop(0, n_tiles, traverse_tile, stacks).shap_values

    stacks = ShapStacks.create(n_slots, quadrature, shap_values)
    return compile_native(traverse_tiles)(stacks, splits, entries, quadrature, X, sizes)


@cached_jit(static_argnums=0, donate_argnums=1)
def add_shap_values_parallel(
    n_slots: int,
    shap_values: Array,
    splits: ShapSplits[Array],
    entries: Array | None,
    quadrature: Quadrature,
    X: Array,
) -> Array:
    """Return `shap_values` plus the contributions of `splits`, on an accelerator.

    `X` has shape (feature, row) and `shap_values` (feature, output, row). `splits` has an extra
    first axis of lanes, which are traversed in lockstep, each with stacks of `n_slots` slots. In
    each iteration a lane exits one split and enters one. If its order does not allow either step
    yet, that step processes the lane's padding split instead. `entries` is as in `Subsets`.
    """
    visitor = ShapVisitor(entries, quadrature, X, lambda function: function)
    n_lanes, capacity = splits.slot.shape
    padding_index = capacity - 1

    def advance_lane(splits: ShapSplits[Array], state: _LaneState) -> _LaneState:
        n_entered, n_exited, stacks = state
        n_required = _count_exited_splits(splits, n_entered)
        should_exit = n_exited < n_required
        index = jnp.where(should_exit, read_element(splits.postorder, n_exited), padding_index)
        stacks = visitor.exit_split(read_element(splits, index), stacks)
        n_exited = n_exited + should_exit
        has_next = read_element(splits.slot, n_entered) != PADDING_SLOT
        should_enter = (n_exited == n_required) & has_next
        index = jnp.where(should_enter, n_entered, padding_index)
        stacks = visitor.enter_split(read_element(splits, index), stacks)
        return n_entered + should_enter, n_exited, stacks

    def create_stacks(_: Array) -> ShapStacks:
        return ShapStacks.create(n_slots, quadrature, jnp.zeros_like(shap_values))

    n_splits, zeros = (splits.slot != PADDING_SLOT).sum(axis=1), jnp.zeros(n_lanes, np.int64)
    _, _, stacks = lax.while_loop(
        lambda state: (state[1] < n_splits).any(),
        partial(jax.vmap(advance_lane), splits),
        (zeros, zeros, jax.vmap(create_stacks)(zeros)),
    )
    return shap_values + stacks.shap_values.sum(axis=0)
