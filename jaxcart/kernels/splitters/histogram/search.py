"""The histogram search of one node: which steps run for which feature, and in which order.

All features are first evaluated at their bin boundaries. Only then are the bins' interiors
considered, so that the best gain over all features can exclude as many bins as possible.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import tree_where
from jaxcart.kernels.splitters.histogram.bin_boundary_splits import (
    evaluate_bin_boundaries,
    list_nonempty_bins,
)
from jaxcart.kernels.splitters.histogram.bounds import GainBound, create_gain_bound
from jaxcart.kernels.splitters.histogram.build import (
    build_histograms,
    clear_histogram,
    subtract_histograms,
)
from jaxcart.kernels.splitters.histogram.categories import evaluate_category_subsets
from jaxcart.kernels.splitters.histogram.node import (
    BestSplitState,
    BinnedNode,
    BinStatistics,
    Histogram,
    SearchCarry,
)
from jaxcart.kernels.splitters.histogram.pairwise_splits import evaluate_pairwise_splits
from jaxcart.kernels.splitters.histogram.pool import (
    HistogramSource,
    acquire_histograms,
    update_totals,
)
from jaxcart.kernels.splitters.histogram.state import (
    HAS_MULTI_VALUED_BINS,
    IS_CATEGORICAL,
    N_BINS,
    BestBinnedSplit,
    BinnedFeatures,
    HistogramWorkspace,
    SelectedSplit,
    get_feature_index,
    pack_feature_key,
)
from jaxcart.kernels.splitters.histogram.within_bin_splits import evaluate_within_bins
from jaxcart.kernels.splitters.node_search import NodeSearch, update_if


def search_node(
    search: NodeSearch[BinnedFeatures], workspace: HistogramWorkspace
) -> tuple[BestBinnedSplit, HistogramWorkspace]:
    """Return the best split of the node of `search`, and the updated `workspace`.

    One pass usually suffices. Another follows if an approximate pass had no clear winner, or if a
    chain of near ties left the first tied split unknown.
    """
    first_draw = None
    if search.config.samples_features:
        first_draw = search.find_first_varying_draw(partial(_is_varying, BinnedNode(search)))
    selected, may_reuse = SelectedSplit.create_empty(), jnp.bool_(True)
    if (request := search.features.tables.request) is not None:
        selected = selected._replace(min_gain=read_element(request.min_gains, search.segment.index))
        may_reuse = request.may_reuse_histograms
    initial = BestSplitState.create(selected)._replace(needs_rescan=selected.min_gain < np.inf)
    best, workspace, _ = lax.while_loop(
        lambda carry: carry[0].needs_rescan,
        lambda carry: _run_search_pass(search, first_draw, *carry),
        (initial, workspace, may_reuse),
    )
    return BestBinnedSplit(best.best_gain, best.selected, workspace.left_categories), workspace


def _run_search_pass(
    search: NodeSearch[BinnedFeatures],
    first_draw: Array | None,
    previous: BestSplitState,
    workspace: HistogramWorkspace,
    is_first_pass: Array,
) -> tuple[BestSplitState, HistogramWorkspace, Array]:
    """Search all candidate features once, and return the last three arguments for the next pass.

    Only the first pass may be approximate. A pass that starts with the final `min_gain`, from an
    exact `previous` pass, never needs a rescan.
    """
    source, pool = acquire_histograms(
        search, workspace.pool, len(workspace.histograms), is_first_pass
    )
    node = source.create_node(search)
    rows_total, workspace = _prepare_histograms(node, source, first_draw, workspace)
    total, pool = update_totals(source, pool, rows_total)
    node, slot_start = node.replace_total(total), source.node_slot * source.slot_size

    # An approximate pass has the weight unit of an ancestor, and gains that are off by `margin`.
    assert node.tie_margin is not None
    is_approximate, margin = source.is_approximate(search), node.tie_margin
    unit_ratio = node.search.frontier_node.weight_fraction / search.frontier_node.weight_fraction
    min_gain = previous.selected.min_gain
    min_gain = jnp.where(is_approximate, min_gain / unit_ratio - margin, min_gain)
    initial = BestSplitState.create(SelectedSplit.create_empty()._replace(min_gain=min_gain))
    carry = fori_loop(
        0,
        search.n_candidate_features,
        partial(_evaluate_feature, node, slot_start),
        (initial, workspace._replace(pool=pool)),
    )
    best, workspace = _search_within_bins(create_gain_bound(node, total), slot_start, carry)

    # An approximate pass only identifies the split, and only if no other is within the margin. Its
    # gains are discarded, and a best gain of +inf tells `partition_node` to compute the exact one.
    selected = best.selected._replace(
        gain=(best.selected.gain + margin) * unit_ratio,
        min_gain=lax.max(
            (best.selected.min_gain - margin) * unit_ratio, previous.selected.min_gain
        ),
    )
    approximate = BestSplitState.create(selected)._replace(
        best_gain=jnp.where(best.best_gain > -np.inf, np.inf, -np.inf),
        needs_rescan=best.second_best_gain >= best.selected.min_gain,
    )
    return tree_where(is_approximate, approximate, best), workspace, jnp.bool_(False)


def _is_varying(node: BinnedNode, feature: Array) -> Array:
    """Return whether `feature` has more than one value in `node`."""
    segment = node.search.segment
    first_rank = node.read_row_rank(feature, segment.start)
    return fori_loop(
        segment.start + 1,
        segment.stop,
        lambda row, _: node.read_row_rank(feature, row) != first_rank,
        jnp.bool_(False),
        should_stop=lambda is_different: is_different,
    )


def _is_pairwise(node: BinnedNode, feature_key: Array) -> Array:
    """Return whether `node` is so small that this feature is searched without a histogram."""
    max_rows = read_element(node.bins.max_pairwise_rows, get_feature_index(feature_key))
    return node.search.segment.size <= max_rows


def _prepare_histograms(
    node: BinnedNode,
    source: HistogramSource,
    first_draw: Array | None,
    workspace: HistogramWorkspace,
) -> tuple[BinStatistics, HistogramWorkspace]:
    """List the candidate features of `node`, and produce their histograms as `source` specifies.

    Returns the total of `source.rows`, and the updated `workspace`.
    """
    search, target_start = node.search, source.target_slot * source.slot_size

    def add_candidate(
        index: Array, carry: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        feature_keys, histograms, n_built = carry
        feature, is_enabled = search.get_candidate_feature(first_draw, index)
        feature_key = pack_feature_key(search.get_tie_priority(feature), index, feature)
        first_code, n_bins = read_element((node.bins.first_code, node.bins.n_bins), feature)
        is_enabled &= n_bins > 1
        should_build = is_enabled & ~_is_pairwise(node, feature_key) & (source.rows.size > 0)
        feature_keys = write_element(feature_keys, index, jnp.where(is_enabled, feature_key, -1))
        start = target_start + _get_histogram_offset(node, index, feature) + first_code
        histograms = clear_histogram(histograms, start, should_build * n_bins)
        return feature_keys, histograms, jnp.where(should_build, index + 1, n_built)

    initial = workspace.feature_keys, workspace.histograms, jnp.int64(0)
    feature_keys, histograms, n_built = fori_loop(
        0, search.n_candidate_features, add_candidate, initial
    )
    workspace = workspace._replace(feature_keys=feature_keys, histograms=histograms)
    rows_total, workspace = build_histograms(node, source.rows, workspace, target_start, n_built)
    if source.minuend_slot is None:
        return rows_total, workspace
    n_features = search.n_candidate_features * (source.minuend_slot > 0)
    minuend_start = source.minuend_slot * source.slot_size
    histograms = subtract_histograms(
        node, workspace.histograms, minuend_start, target_start, n_features
    )
    return rows_total, workspace._replace(histograms=histograms)


def _get_histogram_offset(node: BinnedNode, candidate_index: Array, feature: Array) -> Array:
    """Return a candidate's entry for code 0 within a slot. Sampled features are packed together."""
    if node.search.config.samples_features:
        return candidate_index * N_BINS
    return read_element(node.bins.histogram_offset, feature)


def _get_histogram(
    node: BinnedNode, workspace: HistogramWorkspace, slot_start: Array | int, candidate_index: Array
) -> Histogram:
    """Return the histogram of candidate `candidate_index`, in the slot at entry `slot_start`."""
    feature = get_feature_index(read_element(workspace.feature_keys, candidate_index))
    size = read_element(workspace.n_nonempty_bins, candidate_index)
    offset = _get_histogram_offset(node, candidate_index, feature)
    first_code = read_element(node.bins.first_code, feature)
    return Histogram(
        entries=workspace.histograms,
        nonempty_codes=workspace.nonempty_codes,
        candidate_index=candidate_index,
        size=size,
        entry_offset=slot_start + offset,
        code_offset=offset + first_code,
    )


def _run_step_if(
    node: BinnedNode,
    condition: Array,
    step: Callable[[SearchCarry], SearchCarry],
    carry: SearchCarry,
) -> SearchCarry:
    """Return `step(carry)` if `condition` holds, and otherwise `carry`."""
    return update_if(node.search.segment, condition, lambda _, carry: step(carry), carry)


def _evaluate_feature(
    node: BinnedNode, slot_start: Array | int, candidate_index: Array, carry: SearchCarry
) -> SearchCarry:
    """Evaluate one candidate's splits between bins, or all its splits in a very small node."""

    def evaluate_histogram(carry: SearchCarry) -> SearchCarry:
        best, workspace = carry
        feature = get_feature_index(feature_key)
        first_code, n_bins = read_element((node.bins.first_code, node.bins.n_bins), feature)
        histogram = _get_histogram(node, workspace, slot_start, candidate_index)
        histogram = list_nonempty_bins(histogram, first_code, n_bins)
        workspace = workspace._replace(
            nonempty_codes=histogram.nonempty_codes,
            n_nonempty_bins=write_element(
                workspace.n_nonempty_bins, candidate_index, histogram.size
            ),
        )
        evaluate_numeric = partial(evaluate_bin_boundaries, node, histogram, feature_key)
        if not node.search.config.has_categorical_features:
            return evaluate_numeric((best, workspace))
        evaluate_categorical = partial(evaluate_category_subsets, node, histogram, feature_key)
        is_categorical = node.has_flag(IS_CATEGORICAL, feature)
        has_subsets = is_categorical & (histogram.size > 1)
        carry = _run_step_if(node, has_subsets, evaluate_categorical, (best, workspace))
        return _run_step_if(node, ~is_categorical, evaluate_numeric, carry)

    feature_key = read_element(carry[1].feature_keys, candidate_index)
    is_enabled, is_pairwise = feature_key >= 0, _is_pairwise(node, feature_key)
    evaluate_pairwise = partial(evaluate_pairwise_splits, node, feature_key)
    carry = _run_step_if(node, is_enabled & is_pairwise, evaluate_pairwise, carry)
    return _run_step_if(node, is_enabled & ~is_pairwise, evaluate_histogram, carry)


def _search_within_bins(
    bound: GainBound, slot_start: Array | int, carry: SearchCarry
) -> SearchCarry:
    """Evaluate the splits within multi-valued bins that `bound` cannot exclude, in all features."""
    node = bound.node

    def search_feature(candidate_index: Array, carry: SearchCarry) -> SearchCarry:
        _, workspace = carry
        feature_key = read_element(workspace.feature_keys, candidate_index)
        is_multi_valued = node.has_flag(HAS_MULTI_VALUED_BINS, get_feature_index(feature_key))
        should_search = (feature_key >= 0) & is_multi_valued & ~_is_pairwise(node, feature_key)
        histogram = _get_histogram(node, workspace, slot_start, candidate_index)
        step = partial(evaluate_within_bins, bound, histogram, feature_key)
        return _run_step_if(node, should_search, step, carry)

    n_features, request = node.search.n_candidate_features, node.bins.request
    if request is not None:
        n_features *= request.searches_within_bins
    return fori_loop(0, n_features, search_feature, carry)
