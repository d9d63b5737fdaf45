"""Building a node's histograms: adding each row's statistics to its bin in every feature.

This is the splitter's inner loop. A CPU commits about one store per cycle, which limits the speed
to about 0.3 ns for each statistic of each row and feature. The code is arranged to add little else.

`histograms` is always `HistogramWorkspace.histograms`, with shape (n_entries, n_statistics).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.sequential.vectorized import VectorizedSegment
from jaxcart.kernels.primitives.loops import (
    fori_loop,
    mask_index,
    prevent_fusion,
    read_element,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import tree_add, tree_zeros_like
from jaxcart.kernels.splitters.histogram.bounds import compute_row_statistics
from jaxcart.kernels.splitters.histogram.node import BinnedNode, BinStatistics
from jaxcart.kernels.splitters.histogram.row_chunks import RowChunk, for_each_chunk, map_origins
from jaxcart.kernels.splitters.histogram.state import (
    BYTES_PER_WORD,
    N_BINS,
    HistogramWorkspace,
    get_feature_index,
)

# The index of one entry, in all axes of the histograms but the last. An int is known when tracing.
_EntryIndex = list[Array | int]


def clear_histogram(histograms: Array, start: Array, n_bins: Array) -> Array:
    """Return `histograms` with `n_bins` entries from `start` on set to zero."""
    zeros = jnp.zeros(histograms.shape[1], np.int64)
    return fori_loop(
        start, start + n_bins, lambda entry, array: write_element(array, entry, zeros), histograms
    )


def subtract_histograms(
    node: BinnedNode,
    histograms: Array,
    minuend_start: Array,
    subtrahend_start: Array | int,
    n_features: Array,
) -> Array:
    """Subtract the bins of the first `n_features` candidates of `node` in one slot from another's.

    The slots start at the entries `minuend_start`, which is updated, and `subtrahend_start`.
    """

    def subtract_entry(entry: Array, histograms: Array) -> Array:
        subtrahend = read_element(histograms, subtrahend_start + entry)
        difference = read_element(histograms, minuend_start + entry) - subtrahend
        return write_element(histograms, minuend_start + entry, difference)

    def subtract_feature(index: Array, histograms: Array) -> Array:
        feature, _ = node.search.get_candidate_feature(None, index)
        fields = node.bins.histogram_offset, node.bins.first_code, node.bins.n_bins
        offset, first_code, n_bins = read_element(fields, feature)
        start = offset + first_code
        return fori_loop(start, start + n_bins, subtract_entry, histograms)

    return fori_loop(0, n_features, subtract_feature, histograms)


def build_histograms(
    node: BinnedNode,
    rows: Segment,
    workspace: HistogramWorkspace,
    slot_start: Array | int,
    n_candidates: Array,
) -> tuple[BinStatistics, HistogramWorkspace]:
    """Add `rows` to the histograms of at least the first `n_candidates` candidate features.

    The histograms start at entry `slot_start`. Returns the total of the rows, and the updated
    `workspace`. The rows are processed in tiles, so that their statistics are computed once and
    stay in the cache for all features. The last tile's remain in `workspace.row_statistics`.
    """
    tile_size = len(workspace.row_statistics[0])

    def add_tile(
        tile_index: Array, carry: tuple[BinStatistics, BinStatistics, Array]
    ) -> tuple[BinStatistics, BinStatistics, Array]:
        total, row_statistics, histograms = carry
        start = rows.start + tile_index * tile_size
        tile = VectorizedSegment(rows.index, start, jnp.minimum(rows.stop - start, tile_size))
        tile_total, row_statistics = tile.sum_and_store(
            partial(compute_row_statistics, node), row_statistics
        )
        accumulator = _TileAccumulator(node, tile, row_statistics, slot_start)
        if node.search.config.samples_features:
            histograms = accumulator.add_sampled_features(
                workspace.feature_keys, n_candidates, histograms
            )
        else:
            histograms = accumulator.add_all_features(n_candidates > 0, histograms)
        return tree_add(total, tile_total), row_statistics, histograms

    n_tiles = lax.div(rows.size + tile_size - 1, np.int64(tile_size))
    zeros = tree_zeros_like(read_element(workspace.row_statistics, 0))
    total, row_statistics, histograms = fori_loop(
        0, n_tiles, add_tile, (zeros, workspace.row_statistics, workspace.histograms)
    )
    return total, workspace._replace(row_statistics=row_statistics, histograms=histograms)


class _TileAccumulator(NamedTuple):
    """Adds a tile of rows to the histograms, in passes that each cover a few features.

    A pass reads each row's codes as one word, and then updates their histograms from it.
    """

    node: BinnedNode
    tile: Segment
    row_statistics: BinStatistics  # arrays indexed by position in the tile
    slot_start: Array | int  # the first entry of the node's histograms

    def add_sampled_features(
        self, feature_keys: Array, n_features: Array, histograms: Array
    ) -> Array:
        """Update the `histograms` of the first `n_features` candidates in `feature_keys`.

        Each sampled feature needs its own registers to locate its code, so a pass covers only four.
        """

        def run_pass(width: int, start: Array | int, index: Array, histograms: Array) -> Array:
            def read_codes(origin: Array) -> Array:
                codes = (self.node.read_code(feature, origin) for feature in features)
                return reduce(lax.add, (code << 8 * index for index, code in enumerate(codes)))

            first = start + index * width
            features = [
                get_feature_index(read_element(feature_keys, first + offset))
                for offset in range(width)
            ]
            add_chunk = partial(self._add_8bit_codes, width, first * N_BINS)
            return self._run_pass(read_codes, add_chunk, histograms)

        n_wide_passes = (n_features + 1) >> 2  # one feature too many is faster than three passes
        n_covered = 4 * n_wide_passes
        histograms = fori_loop(0, n_wide_passes, partial(run_pass, 4, 0), histograms)
        return fori_loop(0, n_features - n_covered, partial(run_pass, 1, n_covered), histograms)

    def add_all_features(self, is_needed: Array, histograms: Array) -> Array:
        """Update the `histograms` of all features if `is_needed`, in a pass for each word of codes.

        A pass may include unused codes, which is faster than several narrow passes.
        """
        node, sizes = self.node, self.node.bins.sizes
        starts: Sequence[Array | int]
        stops: Sequence[Array]
        starts, stops = (0, 0), (sizes.n_8bit_features, sizes.n_16bit_features)
        if (request := node.bins.request) is not None:
            starts, stops = map(jnp.unstack, (request.code_starts, request.code_stops))
        first_16bit_byte = (sizes.n_8bit_features + BYTES_PER_WORD - 1) & -BYTES_PER_WORD
        first_bytes = starts[0], first_16bit_byte + 2 * starts[1]
        n_8bit_words, n_16bit_words = (
            lax.div(n_bytes + BYTES_PER_WORD - 1, np.int64(BYTES_PER_WORD))
            for n_bytes in (stops[0] - starts[0], 2 * (stops[1] - starts[1]))
        )

        def run_pass(index: Array, histograms: Array) -> Array:
            def add_chunk(chunk: RowChunk, codes: Array, histograms: Array) -> Array:
                # Each kind of word has its own loop. All but one run for zero rows.
                for is_kind, add_codes in (
                    (~is_16bit & ~is_half_word, partial(self._add_8bit_codes, 8, byte * N_BINS)),
                    (~is_16bit & is_half_word, partial(self._add_8bit_codes, 4, byte * N_BINS)),
                    (is_16bit, partial(self._add_16bit_codes, first_16bit_byte * N_BINS)),
                ):
                    lanes = chunk._replace(stop=chunk.stop * is_kind)
                    histograms = add_codes(lanes, codes, histograms)
                return histograms

            is_16bit = index >= n_8bit_words
            byte = index * BYTES_PER_WORD + jnp.where(
                is_16bit, first_bytes[1] - n_8bit_words * BYTES_PER_WORD, first_bytes[0]
            )
            is_half_word = stops[0] - byte <= 4
            return self._run_pass(partial(node.read_word, byte), add_chunk, histograms)

        return fori_loop(0, is_needed * (n_8bit_words + n_16bit_words), run_pass, histograms)

    def _run_pass(
        self,
        read_codes: Callable[[Array], Array],
        add_chunk: Callable[[RowChunk, Array, Array], Array],
        histograms: Array,
    ) -> Array:
        """Run `histograms = add_chunk(chunk, codes, histograms)` for each chunk of the tile.

        `read_codes` maps a row of X to its word of codes.
        """

        def visit_chunk(chunk: RowChunk, histograms: Array) -> Array:
            origins = chunk.read_rows(self.node.search.state.rows.origin)
            return add_chunk(chunk, map_origins(read_codes, origins), histograms)

        return for_each_chunk(self.tile, visit_chunk, histograms)

    def _add_8bit_codes(
        self, width: int, start: Array, chunk: RowChunk, codes: Array, histograms: Array
    ) -> Array:
        """Run `_add_rows` for `width` consecutive 8-bit histograms from the slot's entry `start`.

        The histograms are indexed as (pass, feature, code, statistic). In that shape, LLVM can
        prove that no index is out of bounds, and omits the checks.
        """

        def get_entries(word: Array) -> Iterator[_EntryIndex]:
            for index in range(width):
                yield [pass_index, index, (word >> 8 * index) & (N_BINS - 1)]

        pass_index = lax.div(self.slot_start + start, np.int64(width * N_BINS))
        reshaped = histograms.reshape(-1, width, N_BINS, histograms.shape[1])
        return self._add_rows(get_entries, chunk, codes, reshaped).reshape(histograms.shape)

    def _add_16bit_codes(
        self, start: Array, chunk: RowChunk, codes: Array, histograms: Array
    ) -> Array:
        """Run `_add_rows` for four 16-bit features, whose code 0 is the slot's entry `start`."""

        def get_entries(word: Array) -> Iterator[_EntryIndex]:
            for index in range(BYTES_PER_WORD // 2):
                code = (word >> 16 * index) & (2**16 - 1)
                yield [mask_index(histograms, self.slot_start + start + code)]

        return self._add_rows(get_entries, chunk, codes, histograms)

    def _add_rows(
        self,
        get_entries: Callable[[Array], Iterator[_EntryIndex]],
        chunk: RowChunk,
        codes: Array,
        histograms: Array,
    ) -> Array:
        """Add each row of `chunk` to the entries `get_entries(word)`, for its word in `codes`."""

        def add_row(lane: Array, histograms: Array) -> Array:
            row = chunk.first_row + lane
            increments = _get_increments(self.node, self.row_statistics, row - self.tile.start, row)
            for entry in get_entries(read_element(codes, lane)):
                static_index = tuple(part if isinstance(part, int) else None for part in entry)
                dynamic_index = [part for part in entry if not isinstance(part, int)]
                add_to_entry = _create_entry_adder(static_index)
                for first_statistic, values in increments:
                    histograms = add_to_entry(histograms, [*dynamic_index, first_statistic], values)
            return histograms

        return fori_loop(chunk.start, chunk.stop, add_row, histograms)


@cache
def _create_entry_adder(
    static_index: tuple[int | None, ...],
) -> Callable[[Array, list[Array], Array], Array]:
    """Return a function that adds a vector to consecutive statistics of one histogram entry.

    Its `dynamic_index` has a value for each None in `static_index`, and then the first statistic.
    The constants are part of the function so that LLVM sees them. Caching reuses its trace.
    """

    def add_to_entry(histograms: Array, dynamic_index: list[Array], values: Array) -> Array:
        dynamic_parts = (part.astype(np.uint64) for part in dynamic_index)
        start = [
            next(dynamic_parts) if part is None else np.uint64(part)
            for part in (*static_index, None)
        ]
        shape = *(1 for _ in static_index), len(values)
        updated = lax.dynamic_slice(histograms, start, shape) + values.reshape(shape)
        return lax.dynamic_update_slice(histograms, updated, start)

    return prevent_fusion(add_to_entry)


def _get_increments(
    node: BinnedNode, row_statistics: BinStatistics, tile_position: Array, row: Array
) -> list[tuple[Array, Array]]:
    """Return what `row` adds to an entry, as pairs of (first statistic, vector of values).

    A classifier's statistics are a weight for each limb and class, and the count. Only those of the
    row's own class are nonzero, so the others are left out.
    """
    n_classes = node.search.config.evaluator.n_classes
    terms = read_element(row_statistics, tile_position)
    if n_classes is None:
        return [(jnp.int64(0), prevent_fusion(node.to_vector)(terms))]
    (class_index,) = jax.tree.leaves(read_element(node.search.state.rows.y, row))
    weights = [
        (class_index + start, reduce(lax.add, terms[start : start + n_classes[0]])[None])
        for start in range(0, len(terms) - 1, n_classes[0])
    ]
    return [*weights, (jnp.int64(len(terms) - 1), terms[-1][None])]
