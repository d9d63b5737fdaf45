"""Predict each training row of a forest with the trees that were grown without it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxcart.ensembles.base import ExecutionOptions, Floats
from jaxcart.ensembles.forest.bootstrap import redraw_member_rows
from jaxcart.ensembles.members import has_matching_leaf_sizes
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.weights import SampleWeight
from jaxcart.protocols import ForestMember
from jaxcart.tree.ensemble_predictor import EnsemblePredictor, choose_sum_scale, compute_scaled_mean
from jaxcart.tree.structure import Tree

N_FOLDS = 5  # of the rows that their weights put in every bootstrap sample


class OutOfBagAccumulator:
    """Sums, for each row of `data`, the leaf values of the trees whose sample lacks that row.

    `tree_counts`, of shape (n_rows,), holds the number of trees in each row's sum.
    """

    def __init__(self, data: Dataset, options: ExecutionOptions) -> None:
        self._data, self._options = data, options
        self._sum_scale = choose_sum_scale(np.abs(data.y).max(), 2**32)
        self._sums = np.zeros((len(data.y), data.y.shape[1], max(data.n_classes or [1])))
        self.tree_counts = np.zeros(len(data.y))

    def add_members(self, members: Sequence[ForestMember], *, check_rows: bool = False) -> None:
        """Add the prediction of each of `members` for its out-of-bag rows.

        With `check_rows`, raise ValueError if a member was grown on other rows than those of
        `data`. That can happen in a warm start, and its in-bag rows would then be scored.
        """
        for member, leaves in zip(members, self._iterate_leaves(members)):
            is_in_bag = np.zeros(max(len(leaves), member.n_samples_), bool)
            is_in_bag[redraw_member_rows(member)] = True
            if check_rows and not has_matching_leaf_sizes(member.tree_, leaves, is_in_bag):
                raise ValueError(
                    "oob_score needs to know which rows each tree was grown on, and the trees "
                    "that warm_start keeps were grown on other rows than these, or on these in "
                    "another order. Pass the earlier rows first, or set oob_score=False."
                )
            self._add_tree(member.tree_, leaves, np.flatnonzero(~is_in_bag))

    def iterate_folds(
        self, draw_weight: SampleWeight
    ) -> Iterator[tuple[NDArray[np.intp], Dataset]]:
        """Yield folds of the rows that need extra trees, each with the dataset that excludes it.

        A row that is in every sample has no out-of-bag prediction. Omitting it from the score is
        harmless if that happened by chance. It biases the score if the row's `draw_weight` is
        above the mean, or if its whole class is in every sample, as a rare class is with balanced
        class weights. The caller grows trees without each fold, and passes them to `add_fold`.
        """
        data = self._data
        weight = np.ones(len(data.y)) if data.weight is None else data.weight
        causes_bias = np.zeros(len(weight), bool)
        if draw_weight is not None and np.ptp(positive := draw_weight[draw_weight > 0]):
            causes_bias = draw_weight > positive.mean()
        for codes, n_classes in zip(data.y.T, data.n_classes or ()):
            counts_by_class = np.bincount(codes, self.tree_counts * (weight > 0), n_classes)
            causes_bias |= (counts_by_class == 0)[codes]
        rows = np.flatnonzero(causes_bias & (self.tree_counts == 0) & (weight > 0))
        rows = rows[np.argsort(data.y[rows, 0], kind="stable")]  # so that the folds are stratified
        for fold_index in range(min(N_FOLDS, len(rows))):
            fold_rows, training_weight = rows[fold_index::N_FOLDS], weight.copy()
            training_weight[fold_rows] = 0
            if (training_weight if draw_weight is None else draw_weight[training_weight > 0]).any():
                yield fold_rows, replace(data, weight=training_weight)

    def add_fold(self, members: Sequence[ForestMember], fold_rows: NDArray[np.intp]) -> None:
        """Add the predictions for `fold_rows` of `members`, which were grown without them."""
        for member, leaves in zip(members, self._iterate_leaves(members)):
            self._add_tree(member.tree_, leaves, fold_rows)

    def compute_means(self) -> Floats:
        """Return the predictions, shape (n_rows, n_outputs, n_classes); NaN if a row has none."""
        counts = np.where(self.tree_counts, self.tree_counts, np.nan)
        return compute_scaled_mean(self._sums, counts[:, None, None], self._sum_scale)

    def _iterate_leaves(self, members: Sequence[ForestMember]) -> Iterator[NDArray[np.integer]]:
        """Yield the leaf index of every row, for each of `members`."""
        trees = [member.tree_ for member in members]
        return EnsemblePredictor(trees).iterate_leaves(self._data.X, **self._options)

    def _add_tree(self, tree: Tree, leaves: NDArray[np.integer], rows: NDArray[np.intp]) -> None:
        """Add the values of `tree` to the sums of `rows`. `leaves` covers all the rows."""
        self._sums[rows] += tree.value.take(leaves[rows], axis=0) / self._sum_scale
        self.tree_counts[rows] += 1
