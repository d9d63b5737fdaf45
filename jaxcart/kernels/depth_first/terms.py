"""What each row adds to a bin, as a short vector of int64 words.

A bin has shape (group, word), and holds the fixed-point sums of its rows and their count.

- With one output of more than two classes, each class is a group, and a row adds to its own class
  only. If the weights are integers, one word holds the weight in its low half and the count in its
  high one.
- With two classes, integer weights and few enough rows, a single word holds both weights and the
  count.
- Otherwise there is one group, whose words are all the criterion's sums.

A node's terms are computed once, into `RowTerms`. The rest of its last chunk gets zeros, so the
loops that add terms need no mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.kernels.backends.interface import GroupedSum, Sums
from jaxcart.kernels.backends.sequential.backend import SequentialSegment
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.criteria.evaluator import NodeView, SplitEvaluator, TrainingRows
from jaxcart.kernels.depth_first.chunks import N_LANES, Lane, write_chunk
from jaxcart.kernels.primitives.fixed_point import Limbs
from jaxcart.kernels.primitives.loops import (
    mask_index,
    prevent_fusion,
)
from jaxcart.kernels.primitives.vectors import stack_by_masks, sum_last_axis
from jaxcart.kernels.splitters.interface import SearchConfig

_FIELD_BITS = 21  # of each of the three sums in the single word of two classes


@dataclass(frozen=True)
class TermLayout:
    """Converts between the sums of `evaluator`, which have the shapes `term_shapes`, and bins."""

    evaluator: SplitEvaluator
    term_shapes: Sums
    row_capacity: int  # exceeds the sum of integer weights

    @classmethod
    def create(cls, config: SearchConfig, rows: TrainingRows) -> Self:
        """Return the layout for a tree with `config` and the buffers `rows`."""

        def compute_example_term() -> Sums:
            summary, zero = (
                config.evaluator.allocate_state(config.backend, rows, None)[1],
                jnp.int64(0),
            )
            node = NodeView(SequentialSegment(zero, zero, zero), rows, None, summary)
            return config.evaluator.compute_category_term(node, zero)

        return cls(config.evaluator, jax.eval_shape(compute_example_term), len(rows.origin))

    @property
    def has_class_weights(self) -> bool:
        """Whether the sums are the weights of one output's classes."""
        return isinstance(self.evaluator, ClassCountEvaluator) and self.evaluator.n_outputs == 1

    @property
    def _is_packed(self) -> bool:
        """Whether integer weights share a word with their count."""
        return self.has_class_weights and self.evaluator.weight_dtype == np.int32

    @property
    def _is_single_word(self) -> bool:
        """Whether one word holds the weights of both classes, and the count."""
        is_binary = self.evaluator.value_shape[1] == 2
        return self._is_packed and is_binary and self.row_capacity <= 2**_FIELD_BITS

    @property
    def is_grouped(self) -> bool:
        """Whether each class is a group."""
        is_binary = self.evaluator.value_shape[1] == 2
        return (
            self.has_class_weights
            and not self._is_single_word
            and (self._is_packed or not is_binary)
        )

    @property
    def _n_sums(self) -> int:
        """The number of words before the count, unless they are packed."""
        if self.is_grouped:
            return self.evaluator.n_limbs
        return sum(leaf.size for leaf in jax.tree.leaves(self.term_shapes))

    @property
    def n_words(self) -> int:
        """The number of words of a group, without padding."""
        return 1 if self._is_packed else self._n_sums + 1

    @property
    def bin_shape(self) -> tuple[int, int]:
        """The numbers of groups and words. Three words are padded to a vector of four."""
        n_groups = self.evaluator.value_shape[1] if self.is_grouped else 1
        return n_groups, 4 if self.n_words == 3 else self.n_words

    def compute_term(self, node: NodeView, position: Array) -> Term:
        """Return the term of the row at `position` in `node`, unless `has_class_weights`."""
        sums = self.evaluator.compute_category_term(node, position)
        return Term(None, [*jax.tree.leaves(sums), jnp.int64(1)])

    def compute_class_term(self, class_weights: GroupedSum[Limbs], position: Array) -> Term:
        """Return the term of the row at `position`, whose class and weight `class_weights` has."""
        class_index, weight = class_weights.get_item(position)
        if self._is_single_word:
            return Term(None, [(weight[0] << _FIELD_BITS * class_index) + (1 << 2 * _FIELD_BITS)])
        if self._is_packed:
            return Term(class_index, [weight[0] + 2**32])
        if self.is_grouped:
            return Term(class_index, [*weight, jnp.int64(1)])
        sums = [jnp.where(class_index == index, limb, 0) for limb in weight for index in (0, 1)]
        return Term(None, [*sums, jnp.int64(1)])

    def join_words(self, words: Sequence[Array]) -> Array:
        """Return one row's `Term.words` as one vector, with any padding after them."""
        n_words = self.bin_shape[1]
        if any(array.ndim for array in words):
            padding = jnp.zeros(n_words - sum(array.size for array in words), np.int64)
            return jnp.concatenate([*(array.ravel() for array in words), padding])
        return stack_by_masks(words, n_words)

    def count_rows(self, sums: Array) -> Array:
        """Return the number of rows in `sums`, of shape (group, word)."""
        if self._is_single_word:
            return sums[0, 0] >> 2 * _FIELD_BITS
        return (
            sum_last_axis(sums[:, 0]) >> 32
            if self._is_packed
            else sum_last_axis(sums[:, self._n_sums])
        )

    def to_evaluator_sums(self, sums: Array) -> Sums:
        """Return `sums`, of shape (group, word), in the structure that the evaluator takes."""
        leaves, structure = jax.tree.flatten(self.term_shapes)
        if self._is_single_word:
            weights = sums[0, 0] >> _FIELD_BITS * jnp.arange(2) & 2**_FIELD_BITS - 1
            return jax.tree.unflatten(structure, [weights])
        if self._is_packed:
            return jax.tree.unflatten(structure, [sums[:, 0] & 2**32 - 1])
        if self.is_grouped:
            return jax.tree.unflatten(structure, [sums[:, limb] for limb in range(len(leaves))])
        starts = np.cumsum([0] + [math.prod(leaf.shape) for leaf in leaves])
        return jax.tree.unflatten(
            structure,
            [
                sums[0, start:stop].reshape(leaf.shape)
                for start, stop, leaf in zip(starts, starts[1:], leaves)
            ],
        )


class Term(NamedTuple):
    """What one row adds to a bin."""

    group: Array | None  # None if there is only one
    words: list[Array]  # what the row adds to its group: the sums, and then the count


class RowTerms(NamedTuple):
    """The terms of a node's rows."""

    group: Array | None  # (row,)
    words: Array  # (row, word)

    def write_chunk(self, chunk: Array, terms: Term) -> Self:
        """Return the buffers with `terms`, whose last axis has the lanes, as those of `chunk`."""

        def write_words(first_word: int, buffer: Array, values: Array) -> Array:
            start: list[ArrayLike] = [mask_index(buffer, chunk * N_LANES), np.uint64(first_word)]
            return lax.dynamic_update_slice(buffer, values.reshape(-1, N_LANES).T, start)

        words, first_word = self.words, 0
        for values in terms.words:
            words = prevent_fusion(partial(write_words, first_word))(words, values)
            first_word += values.size // N_LANES
        group = self.group
        if group is not None and terms.group is not None:
            group = write_chunk(group, chunk, terms.group)
        return self._replace(group=group, words=words)

    def add_row(self, histogram: Array, code: Array, row: Lane, sign: int = 1) -> Array:
        """Return `histogram` with `sign` times the term of `row` added to the bin `code`."""
        group = (
            np.uint64(0) if self.group is None else row.read_buffer(self.group).astype(np.uint64)
        )

        def add_words(buffer: Array, histogram: Array) -> Array:
            words = sign * row.read_inline(buffer).reshape(1, 1, -1)
            start: list[ArrayLike] = [mask_index(histogram, code), group, np.uint64(0)]
            sums = lax.dynamic_slice(histogram, start, words.shape)
            return lax.dynamic_update_slice(histogram, sums + words, start)

        return prevent_fusion(add_words)(self.words, histogram)
