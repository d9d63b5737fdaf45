"""The passes over a node's rows that precede its search: its statistics, and its rows' terms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import SequentialSegment
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.criteria.evaluator import NodeStatistics, NodeView, TrainingRows
from jaxcart.kernels.depth_first.chunks import (
    ChunkedSegment,
    broadcast_to_lanes,
    for_each_chunk,
    get_lane_mask,
    list_lanes,
    reduce_lanes,
    write_chunk,
)
from jaxcart.kernels.depth_first.codes import DenseCodes, SparseCodes
from jaxcart.kernels.depth_first.state import SearchScratch
from jaxcart.kernels.depth_first.terms import RowTerms, Term, TermLayout
from jaxcart.kernels.primitives.loops import depend_on, read_element, write_element
from jaxcart.kernels.primitives.pytrees import PyTree, tree_add, tree_zeros_like


@dataclass(frozen=True)
class NodeRows:
    """The `rows` in `segment`. Sums have the shape (group, word)."""

    layout: TermLayout
    matrix: DenseCodes | SparseCodes
    segment: SequentialSegment
    rows: TrainingRows
    work: PyTree  # `DepthFirstState.work`

    def compute_statistics(
        self, scratch: SearchScratch
    ) -> tuple[NodeStatistics, SearchScratch, Array | None]:
        """Return the node's statistics, `scratch`, and the rows' sums if `scratch` has their terms.

        The sums of a classifier's terms are its class weights, so one pass computes both.
        """
        evaluator, segment, rows = self.layout.evaluator, self.segment, self.rows
        if not self.layout.has_class_weights:
            return evaluator.compute_node_statistics(segment, rows, self.work), scratch, None
        assert isinstance(evaluator, ClassCountEvaluator)
        weight_scale = evaluator.choose_weight_scale(segment, rows)
        class_weights = evaluator.create_grouped_sum(rows, weight_scale, lambda row: row)
        compute_term = partial(self.layout.compute_class_term, class_weights)
        scratch, sums = self._store_terms(compute_term, scratch)
        counts = self.layout.to_evaluator_sums(sums)
        statistics = evaluator.summarize_counts(segment, rows, self.work, weight_scale, counts)
        return statistics, scratch, sums

    def prepare_search(
        self, context: PyTree, scratch: SearchScratch, sums: Array | None
    ) -> tuple[PyTree, SearchScratch, Array]:
        """Return the node's summary, `scratch` with the rows' terms, and their sums.

        `scratch`, `sums` and the statistics' `context` are the results of `compute_statistics`.
        """
        if sums is None:
            node = NodeView(self.segment, self.rows, self.work, context)
            scratch, sums = self._store_terms(partial(self.layout.compute_term, node), scratch)
        total = self.layout.to_evaluator_sums(sums)
        return self.layout.evaluator.create_summary(context, total), scratch, sums

    def _store_terms(
        self, compute_term: Callable[[Array], Term], scratch: SearchScratch
    ) -> tuple[SearchScratch, Array]:
        """Return `scratch` with `compute_term(position)` for each row, and the sums of the terms.

        For a dense matrix, this also stores where each row starts.
        """
        matrix, read_origin = self.matrix, partial(read_element, self.rows.origin)
        segment = ChunkedSegment(self.segment.index, self.segment.start, self.segment.size)
        first_origin = read_origin(segment.start)

        def store_chunk(
            chunk: Array, carry: tuple[RowTerms, Array, list[Array]]
        ) -> tuple[RowTerms, Array, list[Array]]:
            (row_terms, entries, totals), is_row = carry, get_lane_mask(chunk, segment.size)
            if isinstance(matrix, DenseCodes):
                origins = jnp.where(is_row, segment.map_lanes(read_origin, chunk), first_origin)
                entries = write_chunk(entries, chunk, matrix.get_row_starts(origins))
            terms = segment.map_lanes(compute_term, chunk)
            terms = terms._replace(words=[jnp.where(is_row, words, 0) for words in terms.words])
            return row_terms.write_chunk(chunk, terms), entries, tree_add(totals, terms.words)

        def add_chunk(chunk: Array, histogram: Array) -> Array:
            for row in list_lanes(chunk):
                histogram = row_terms.add_row(histogram, jnp.int64(0), row)
            return histogram

        zeros = tree_zeros_like(jax.eval_shape(compute_term, segment.start).words)
        # The padding of sparse entries needs a term of 0.
        n_rows = segment.size + isinstance(matrix, SparseCodes)
        initial = scratch.row_terms, scratch.entries, broadcast_to_lanes(zeros)
        row_terms, entries, totals = for_each_chunk(n_rows, store_chunk, initial)
        scratch = scratch._replace(row_terms=row_terms, entries=entries)
        if not self.layout.is_grouped:
            words = [reduce_lanes(lax.add, total) for total in totals]
            return scratch, self.layout.join_words(words)[None]
        histogram = for_each_chunk(segment.size, add_chunk, scratch.histogram)
        sums = read_element(histogram, jnp.int64(0))
        histogram = write_element(histogram, jnp.int64(0), depend_on(0, sums))
        return scratch._replace(histogram=histogram), sums
