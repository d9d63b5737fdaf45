"""The raw predictions of the training rows during a boosting fit.

With many classes, an array of shape (n_scores, n_rows) is most of a fit's memory. The host
therefore stores only one, the sum of the trees. It updates that in *chunks* of rows, since a row's
softmax needs all its scores, and reads it in *batches* of scores, since a tree needs all rows.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting import row_kernels
from jaxcart.ensembles.boosting.losses import Loss
from jaxcart.ensembles.boosting.row_kernels import LeafIndices, RowExecutor
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.threads import divide_range

CHUNK_ELEMENTS = 2**18  # in a chunk of rows or a batch of scores: 2 MiB per temporary array


class InitialPredictions(NamedTuple):
    """The terms of the raw predictions of the training rows, before a fit adds any tree."""

    baseline: Floats  # (n_scores, 1) constants, or the (n_scores, n_rows) output of `init_`
    tree_sum: Floats  # (n_scores, n_rows): the sum of the trees that a warm start keeps
    sum_scale: float  # `tree_sum` is in multiples of this power of two


def count_chunks(n_scores: int, n_rows: int, is_accelerator: bool) -> int:
    """Return the number of chunks of rows, which is also the maximum number of batches."""
    return 1 if is_accelerator or n_scores == 1 else math.ceil(n_scores * n_rows / CHUNK_ELEMENTS)


def _split_range(size: int, n_slices: int) -> list[slice]:
    """Return at most `n_slices` nonempty slices of nearly equal length that cover `range(size)`."""
    return [slice(part.start, part.stop) for part in divide_range(size, n_slices)]


def _concatenate_chunks(chunks: list[AnyArray]) -> AnyArray:
    """Concatenate `chunks` along the rows. A single chunk is neither copied nor transferred."""
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)


class RawPredictions:
    """The raw predictions `baseline + common_learning_rate * sum_scale * tree_sum`.

    `predict` uses the same formula, so both give the same bits. The sum starts from `initial`, and
    is kept in multiples of `sum_scale`, a power of two that prevents overflow. `loss` and `y` are
    on the device of `executor`.

    `batches` holds the slice of scores of each batch, and `summary` the current result of
    `Loss.summarize_predictions`.
    """

    def __init__(
        self,
        loss: Loss,
        y: AnyArray,
        initial: InitialPredictions,
        common_learning_rate: float,
        sum_scale: float,
        executor: RowExecutor,
    ) -> None:
        self._loss, self._executor = loss, executor
        self._factor = np.float64(common_learning_rate * sum_scale)
        n_scores, n_rows = initial.tree_sum.shape
        n_chunks = count_chunks(n_scores, n_rows, executor.is_accelerator)
        self.n_scores: int = n_scores
        self.batches = _split_range(n_scores, n_chunks)
        # NumPy sums a single column in another order, so a chunk has at least two rows.
        self._chunks = _split_range(n_rows, max(1, min(n_chunks, n_rows // 2)))
        self._is_single_chunk = len(self._chunks) == 1
        self._y = [y] if self._is_single_chunk else [y[rows] for rows in self._chunks]
        baseline = initial.baseline
        self._baselines = executor.to_device(
            [baseline if baseline.shape[1] == 1 else baseline[:, rows] for rows in self._chunks]
        )
        self._tree_sums: list[AnyArray] = []
        summaries, scale_ratio = [], initial.sum_scale / sum_scale
        for index, rows in enumerate(self._chunks):
            # A view of broadcast zeros allocates nothing while the first iteration compiles.
            tree_sum = initial.tree_sum[:, rows]
            if scale_ratio != 1:
                tree_sum = tree_sum * scale_ratio
            self._tree_sums.append(executor.to_device(tree_sum))
            scaled_sum = executor.to_device(np.multiply(self._factor, tree_sum, order="C"))
            self._last_chunk, summary = self._add_baseline(index, scaled_sum)
            summaries.append(summary)
        self.summary = _concatenate_chunks(summaries)

    def read_scores(self, scores: slice = slice(None)) -> AnyArray:
        """Return the raw predictions of the batch `scores`, by default all.

        The shape is (batch_size, n_rows). Later iterations do not modify the result.
        """
        if self._is_single_chunk:
            return self._last_chunk if len(self.batches) == 1 else self._last_chunk[scores]
        result = np.empty((len(range(self.n_scores)[scores]), self._chunks[-1].stop))
        for rows, baseline, tree_sum in zip(self._chunks, self._baselines, self._tree_sums):
            result[:, rows] = baseline[scores] + self._factor * tree_sum[scores]
        return result

    def add_trees(
        self, values: AnyArray, leaves: LeafIndices, *, dry_run: bool = False
    ) -> AnyArray:
        """Add the (n_scores, n_nodes) `values` at each row's `leaves`, and return the new summary.

        With `dry_run`, only return the summary, and keep the raw predictions unchanged.
        """
        summaries = []
        for index, rows in enumerate(self._chunks):
            chunk_leaves = leaves if self._is_single_chunk else [array[rows] for array in leaves]
            tree_sum, scaled_sum = self._executor.run_kernel(
                row_kernels.add_trees, self._tree_sums[index], values, chunk_leaves, self._factor
            )
            chunk, summary = self._add_baseline(index, scaled_sum)
            summaries.append(summary)
            if not dry_run:
                self._tree_sums[index], self._last_chunk = tree_sum, chunk
        summary = _concatenate_chunks(summaries)
        if not dry_run:
            self.summary = summary
        return summary

    def _add_baseline(self, chunk_index: int, scaled_sum: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the raw predictions of chunk `chunk_index` for `scaled_sum`, and their summary."""
        y, baseline = self._y[chunk_index], self._baselines[chunk_index]
        return self._executor.run_kernel(
            row_kernels.add_baseline, self._loss, y, baseline, scaled_sum
        )
