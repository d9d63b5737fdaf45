"""Conversion of the kernels' node tables to the arrays of a `JaxModel`, on the device.

This is the counterpart of `jaxcart.growth.assemble`, which explains node offsets. Shapes must be
static here, so each tree gets as many *slots* as the largest possible tree has nodes. Its nodes
fill the first slots in depth-first order. A left child is thus in the slot after its parent, and a
leaf is recorded as its own right child.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcart.export.jax_model import NodeRecords
from jaxcart.functional.arguments import FitOptions
from jaxcart.functional.subnormals import to_float64
from jaxcart.functional.thresholds import compute_threshold_bits
from jaxcart.growth.assemble import should_send_missing_left
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.job import GrowthJob
from jaxcart.growth.targets import TargetBatch, ldexp
from jaxcart.kernels.backends import Backend
from jaxcart.kernels.backends.interface import get_sort_buffer_size
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.sort_keys import get_key_row, pack_key
from jaxcart.kernels.state import DROPPED, GrowthState


class NodeFields(NamedTuple):
    """The arrays with an entry for each slot. Thresholds are sortable bits, in 32-bit words."""

    links: Array  # (..., slot, 2): 2 * feature + missing_go_to_left, and the right child's slot
    float32_thresholds: Array  # (..., slot, 1)
    float64_thresholds: Array  # (..., slot, 2)
    values: Array  # (..., slot, 1, class)
    value_residuals: Array | None  # as in `Residuals`; None if `values` is float64
    records: NodeRecords


class TreeArrays(NamedTuple):
    """A stack of fitted trees, whose leading axes are (tree, setting) as in `StackLayout`."""

    nodes: NodeFields
    importances: Array  # (..., feature)
    has_failed: Array  # an impurity is invalid or unresolved, or a split was lost


def count_slots(params: Hyperparameters, n_rows: int) -> int:
    """Return the number of slots that any tree within the limits of `params` fits in."""
    return 2 * min(params.get_max_grown_leaves(n_rows), params.max_leaf_nodes or n_rows)


def get_result_shapes(
    options: FitOptions, flat_shape: tuple[int, ...], matrix_shape: tuple[int, ...]
) -> TreeArrays:
    """Return a `jax.ShapeDtypeStruct` for each array of a stack of `flat_shape`."""
    (n_rows, n_features), value_shape = matrix_shape, (1, options.n_classes or 1)

    def describe_array(dtype: DTypeLike, *shape: int) -> Array:
        return cast(Array, jax.ShapeDtypeStruct((*flat_shape, *shape), dtype))

    def describe_nodes(*shape: int, dtype: DTypeLike = np.uint32) -> Array:
        return describe_array(dtype, count_slots(options.params, n_rows), *shape)

    words = describe_nodes(2)
    nodes = NodeFields(
        links=words,
        float32_thresholds=describe_nodes(1),
        float64_thresholds=words,
        values=describe_nodes(*value_shape, dtype=options.float_dtype),
        value_residuals=(
            None if options.float_dtype == np.float64 else describe_nodes(*value_shape, 2)
        ),
        records=NodeRecords(
            n_rows=describe_nodes(dtype=np.int32),
            weight=words,
            impurity=words,
            impurity_decrease=words,
            neighbours=describe_nodes(2, 2),
            saw_missing=describe_nodes(dtype=bool),
        ),
    )
    return TreeArrays(nodes, describe_array(options.float_dtype, n_features), describe_array(bool))


def pack_trees(
    options: FitOptions, job: GrowthJob, targets: TargetBatch, state: GrowthState, X: Array
) -> tuple[TreeArrays, Array]:
    """Return the trees of the final `state` of `job`, with thresholds read from the matrix `X`.

    They have one setting each. Also returns the (tree, slot) impurity decreases in scaled units.
    """
    nodes, right = _assign_slots(job, state, 2 * options.params.get_max_grown_leaves(len(X)))
    table, scaled = state.nodes, targets.scaled
    statistics, split, n_rows = jax.tree.map(
        lambda field: field.at[jnp.maximum(nodes, 0)].get(mode="promise_in_bounds"),
        (table.statistics, table.split, table.location.size),
    )
    is_used, is_split = nodes >= 0, right != jnp.arange(nodes.shape[1])
    is_invalid = ~jnp.isfinite(statistics.impurity + split.impurity_decrease)
    is_invalid |= targets.is_unresolved(statistics.impurity, is_split)

    weight = statistics.weight
    child_weights = jnp.roll(weight, -1, 1), jnp.take_along_axis(weight, right, 1)
    test = 2 * split.feature + should_send_missing_left(split.missing_side, *child_weights)
    links = jnp.stack([jnp.where(is_split, test, 0), right], -1).astype(np.uint32)
    low, high = X[split.low_row, split.feature], X[split.high_row, split.feature]
    thresholds = map(_split_into_words, compute_threshold_bits(low, high, split.random_threshold))

    def unscale_impurity(impurity: Array) -> Array:
        for _ in range(targets.evaluator.degree or 0):
            impurity = ldexp(impurity, -scaled.y_exponent[:, None])
        return _split_into_words(impurity)

    records = NodeRecords(
        n_rows=n_rows,
        weight=_split_into_words(ldexp(weight, -scaled.weight_exponent[:, None])),
        impurity=unscale_impurity(statistics.impurity),
        impurity_decrease=unscale_impurity(split.impurity_decrease),
        neighbours=_split_into_words(jnp.asarray(to_float64(jnp.stack([low, high], -1)))),
        saw_missing=split.missing_side != DROPPED,
    )
    exact_values = statistics.value[..., : options.n_classes or 1]
    exact_values = ldexp(exact_values, -scaled.y_exponent[:, None, None, None])
    values, residuals = exact_values, None
    if options.float_dtype != np.float64:
        # XLA may omit a conversion to float32 and back, but not `reduce_precision`.
        rounded = lax.reduce_precision(exact_values, exponent_bits=8, mantissa_bits=23)
        values, residuals = rounded.astype(np.float32), _split_into_words(exact_values - rounded)
    fields = NodeFields._make((links, *thresholds, values, residuals, records))

    gains = jnp.where(is_split, split.impurity_decrease, 0)
    importances = jax.vmap(compute_importances, (0, 0, None))(links, gains, X.shape[1])
    trees = TreeArrays(
        zero_slots(fields, is_used, is_split),
        importances.astype(options.float_dtype),
        (is_used & is_invalid).any(1),
    )
    return jax.tree.map(lambda array: array[:, None], trees), gains


def zero_slots(nodes: NodeFields, is_used: Array, is_split: Array) -> NodeFields:
    """Return `nodes` with 0 in the slots that are not `is_used`, and in the split fields of leaves.

    The links are unchanged.
    """

    def keep_entries[T](mask: Array, arrays: T) -> T:
        def mask_array(array: Array) -> Array:
            expanded = lax.expand_dims(mask, range(mask.ndim, array.ndim))
            return jnp.where(expanded, array, jnp.zeros((), array.dtype))

        return jax.tree.map(mask_array, arrays)

    records = nodes.records
    return NodeFields(
        nodes.links,
        *keep_entries(is_split, (nodes.float32_thresholds, nodes.float64_thresholds)),
        *keep_entries(is_used, (nodes.values, nodes.value_residuals)),
        NodeRecords(
            *keep_entries(is_used, (records.n_rows, records.weight, records.impurity)),
            *keep_entries(
                is_split, (records.impurity_decrease, records.neighbours, records.saw_missing)
            ),
        ),
    )


def clear_failed_trees(trees: TreeArrays) -> TreeArrays:
    """Return `trees` with each one that has failed replaced by a leaf of NaN, which has no rows."""
    nodes, has_failed = trees.nodes, trees.has_failed[..., None]
    slots = jnp.arange(nodes.links.shape[-2], dtype=np.uint32)
    links = jnp.where(has_failed[..., None], jnp.stack([0 * slots, slots], -1), nodes.links)
    nodes = zero_slots(nodes._replace(links=links), ~has_failed, ~has_failed)
    values = jnp.where(has_failed[..., None, None], np.nan, nodes.values)
    importances = jnp.where(has_failed, np.nan, trees.importances)
    return TreeArrays(nodes._replace(values=values), importances, trees.has_failed)


def compute_importances(links: Array, gains: Array, n_features: int) -> Array:
    """Return each feature's fraction of the (slot,) `gains` of the one tree that has `links`."""
    totals = jnp.zeros(n_features).at[links[:, 0] >> 1].add(gains)
    return jnp.where(totals > 0, totals / totals.sum(), 0)


def _split_into_words(array: Array) -> Array:
    """Return the 32-bit or 64-bit `array` with a last axis of one or two uint32 words."""
    return lax.bitcast_convert_type(array, np.uint32).reshape(*array.shape, -1)


def _assign_slots(job: GrowthJob, state: GrowthState, n_slots: int) -> tuple[Array, Array]:
    """Return the node in each slot, or -1 if there is none, and the slot of its right child.

    Both have shape (tree, `n_slots`). Nodes are indices into the level-order tables of `state`.
    """
    n_rows, n_nodes, offsets = job.layout.n_rows, state.counts.n_nodes, state.nodes.location.offset
    order = _argsort_offsets(job.config.backend, offsets, n_nodes)
    positions, slots = jnp.arange(len(offsets)), jnp.arange(n_slots)
    # For each offset, the position in `order` of the first node that has it.
    first_positions = jnp.full(job.n_trees * n_rows + 1, n_nodes)
    sorted_offsets = jnp.where(positions < n_nodes, offsets[order], len(first_positions))
    first_positions = first_positions.at[sorted_offsets].min(positions, mode="drop")
    roots = first_positions[::n_rows, None]
    starts, stops = roots[:-1], roots[1:]
    nodes = jnp.where(starts + slots < stops, order[starts + slots], -1)
    n_left = jnp.where(nodes >= 0, state.nodes.split.n_left[nodes], 0)
    return nodes, jnp.where(n_left > 0, first_positions[offsets[nodes] + n_left] - starts, slots)


def _argsort_offsets(backend: Backend, offsets: Array, n_nodes: Array) -> Array:
    """Return the stable order of the first `n_nodes` of `offsets`, by the sort of `backend`."""

    def sort_keys(offsets: Array, n_nodes: Array, buffer: Array) -> Array:
        def get_key(node: Array, _: Array) -> Array:
            return pack_key(read_element(offsets, node), node)

        return backend.run_on_range(
            n_nodes, len(offsets), lambda segment: segment.sort_by_rank(buffer, get_key)
        )

    buffer = jnp.zeros(get_sort_buffer_size(len(offsets)), np.uint64)
    return get_key_row(backend.wrap_kernel(sort_keys)(offsets, n_nodes, buffer)[: len(offsets)])
