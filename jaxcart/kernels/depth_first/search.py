"""The search of one node: the loop over its candidate features.

A drawn feature is searched at once, unless it needs a random threshold in a dense matrix. Those are
listed first, so that the drawn features of one block can be searched together.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.depth_first.chunks import N_LANES, Lane
from jaxcart.kernels.depth_first.codes import DenseCodes, SparseCodes
from jaxcart.kernels.depth_first.random_threshold import Candidates, search_random_thresholds
from jaxcart.kernels.depth_first.rank_histogram import search_rank_histogram
from jaxcart.kernels.depth_first.selection import PreparedNode, SplitSelection
from jaxcart.kernels.depth_first.state import BlockList, SearchScratch
from jaxcart.kernels.primitives.loops import (
    depend_on,
    fori_loop,
    read_element,
    run_if,
    write_element,
)

# The selection, the scratch buffers, and whether a feature varies in the node.
type _Carry = tuple[SplitSelection, SearchScratch, Array]
# The next draw, and the length of `SearchScratch.blocks`.
type _DrawState = tuple[Array, Array, _Carry]


def search_node(
    node: PreparedNode, scratch: SearchScratch
) -> tuple[SplitSelection, SearchScratch, Array]:
    """Return the best split of `node`, the updated `scratch`, and the draw count."""
    search, config, limits = node.search, node.search.config, node.search.state.limits
    if isinstance(matrix := search.features.tables.matrix, SparseCodes):
        scratch = matrix.transpose_small_node(search, scratch)
    # Without sampling, a node whose entries are listed visits only the features that have some.
    columns = None if config.samples_features else scratch.node_columns

    def search_draw(state: _DrawState) -> _DrawState:
        draw, n_blocks, carry = state
        feature = search.sample_feature(draw)[0] if config.samples_features else draw
        if columns is not None:
            feature = jnp.where(columns.n_features > 0, read_element(columns.features, draw), draw)
        may_vary = node.may_vary(feature, carry[1])
        search_feature = partial(_search_feature, node, feature, draw)
        if scratch.blocks is None:
            return -~draw, n_blocks, run_if(may_vary, search_feature, carry)
        is_categorical = search.is_categorical(feature)
        if config.has_categorical_features:
            carry = run_if(may_vary & is_categorical, search_feature, carry)
        assert carry[1].blocks is not None
        blocks, n_blocks = _list_feature(
            carry[1].blocks, n_blocks, feature, draw, may_vary & ~is_categorical
        )
        carry = carry[0], carry[1]._replace(blocks=blocks), carry[2]
        # After `max_features` draws, each one must be searched to know if there is a next.
        n_searched = n_blocks * (-~draw >= limits.max_features)
        carry = fori_loop(0, n_searched, partial(_search_block, node), carry)
        return -~draw, n_blocks - n_searched, carry

    def has_next_draw(state: _DrawState) -> Array:
        draw, _, (_, _, has_varying_feature) = state
        if columns is not None:
            return draw < jnp.where(columns.n_features > 0, columns.n_features, limits.n_features)
        return (draw < limits.max_features) | (~has_varying_feature & (draw < limits.n_features))

    def search_features(state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
        _, (selection, scratch, _) = state
        carry = SplitSelection.create_empty(selection.min_tied_gain), scratch, jnp.bool_(False)
        zero = jnp.int64(0)
        draw, _, carry = lax.while_loop(has_next_draw, search_draw, (zero, zero, carry))
        return draw, carry

    selection = SplitSelection.create_empty(jnp.float64(np.finfo(np.float64).min))
    initial = selection._replace(needs_rescan=jnp.bool_(True)), scratch, jnp.bool_(False)
    n_draws, (selection, scratch, _) = lax.while_loop(
        lambda state: state[1][0].needs_rescan, search_features, (jnp.int64(0), initial)
    )
    return selection, scratch, n_draws


def _list_feature(
    blocks: BlockList, n_blocks: Array, feature: Array, draw: Array, condition: Array
) -> tuple[BlockList, Array]:
    """Return `blocks` and their count, with `feature` and its `draw` added if `condition` holds."""
    block, lane = Lane.from_index(feature)
    lane_mask = read_element(blocks.lane_masks, block)
    return BlockList(
        write_element(blocks.blocks, n_blocks, block),
        write_element(blocks.lane_masks, block, lane_mask | condition.astype(np.int64) << lane),
        write_element(blocks.draws, feature, draw),
    ), n_blocks + (condition & (lane_mask == 0))


def _search_block(node: PreparedNode, index: Array, carry: _Carry) -> _Carry:
    """Return `carry` after the random thresholds of the listed block `index` in `node`."""
    (selection, scratch, has_varying_feature), matrix = carry, node.search.features.tables.matrix
    blocks = scratch.blocks
    assert blocks is not None and isinstance(matrix, DenseCodes)
    block = read_element(blocks.blocks, index)
    lane_mask = read_element(blocks.lane_masks, block)
    candidates = Candidates(block * N_LANES, lane_mask, partial(read_element, blocks.draws))
    entries = matrix.list_block_entries(node.search.segment, block, scratch)
    selection, scratch, is_varying = search_random_thresholds(
        node, candidates, entries, selection, scratch
    )
    lane_masks = write_element(blocks.lane_masks, block, depend_on(0, lane_mask))
    scratch = scratch._replace(blocks=blocks._replace(lane_masks=lane_masks))
    return selection, scratch, has_varying_feature | is_varying


def _search_feature(node: PreparedNode, feature: Array, draw: Array, carry: _Carry) -> _Carry:
    """Return `carry` after `feature`, the `draw` of `node`. Without entries it is constant."""
    config, (selection, scratch, has_varying_feature) = node.config, carry
    entries, scratch = node.list_entries(feature, scratch)

    def search_histogram(carry: _Carry) -> _Carry:
        return search_rank_histogram(node, feature, draw, entries, *carry[:2])

    def search_threshold(carry: _Carry) -> _Carry:
        candidates = Candidates(feature, jnp.int64(1), lambda _: draw)
        return search_random_thresholds(node, candidates, entries, *carry[:2])

    carry, has_entries = (selection, scratch, jnp.bool_(False)), entries.n_entries > 0
    if not config.is_sparse:
        carry = search_histogram(carry)
    elif config.float_code_dtype is None:
        carry = run_if(has_entries, search_histogram, carry)
    else:
        is_categorical = node.search.is_categorical(feature)
        carry = run_if(has_entries & ~is_categorical, search_threshold, carry)
        if config.has_categorical_features:
            carry = run_if(has_entries & is_categorical, search_histogram, carry)
    selection, scratch, is_varying = carry
    scratch = node.record_variation(feature, is_varying, scratch)
    return selection, scratch, has_varying_feature | is_varying
