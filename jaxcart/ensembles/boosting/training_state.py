"""The row-sized state of a boosting fit: the targets, the weights and the raw predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcart.ensembles.base import MAX_SEED, ExecutionOptions, Floats
from jaxcart.ensembles.boosting import row_kernels
from jaxcart.ensembles.boosting.grouped_statistics import create_reducer
from jaxcart.ensembles.boosting.losses import Loss
from jaxcart.ensembles.boosting.raw_predictions import InitialPredictions, RawPredictions
from jaxcart.ensembles.boosting.row_kernels import (
    BoostingRows,
    GradientBatch,
    LeafIndices,
    RowExecutor,
    RowSample,
)
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import Matrix
from jaxcart.inputs.weights import SampleWeight
from jaxcart.protocols import BoostingMember
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.tree.ensemble_predictor import EnsemblePredictor, choose_sum_scale

NO_SEED = 0  # the `seed_` of a fit that makes no random choice


class BoostingProblem(NamedTuple):
    """The inputs that, together with the tree parameters, determine a boosting fit."""

    data: Dataset  # validation rows have zero weight
    validation_weight: SampleWeight  # zero for training rows; None if no rows are set aside
    loss: Loss
    initial: InitialPredictions
    common_learning_rate: float  # see `additive_ensemble.get_common_learning_rate`
    l2_regularization: float
    subsample: float
    seed: int
    options: ExecutionOptions
    retained_iterations: list[list[BoostingMember]]  # the members that `initial` includes


class MeanLosses(NamedTuple):
    """The mean loss of each set of rows, or NaN if the set is empty."""

    in_bag: float
    out_of_bag: float
    validation: float


class TrainingState:
    """Samples rows, computes gradients and losses, and adds trees to the raw predictions.

    It grows no trees. `Booster` passes it new ones, and `replay_boosting` those of a fitted model.
    Callers must be inside `use_kernel_settings()` and `np.errstate(all="ignore")`.
    """

    def __init__(self, problem: BoostingProblem) -> None:
        data, y = problem.data, problem.data.y[:, 0]
        self._subsample, self._seed = problem.subsample, problem.seed
        self._common_learning_rate, self._options = problem.common_learning_rate, problem.options
        self._sample_size = np.int64(max(1, problem.subsample * data.n_nonzero_weight_rows))
        self._sum_scale = max(problem.initial.sum_scale, choose_sum_scale(np.abs(y).max(), 2**32))
        self.executor = executor = RowExecutor(problem.options["device"])
        self._loss = executor.to_device(problem.loss.specialize_for_targets(y, data.weight))
        weight = data.weight
        total_weight = None if weight is None else create_reducer(y, weight).compute_total_weight()
        self.rows = executor.to_device(
            BoostingRows(y, weight, problem.validation_weight, total_weight)
        )
        self.predictions = RawPredictions(
            self._loss,
            self.rows.y,
            problem.initial,
            problem.common_learning_rate,
            self._sum_scale,
            executor,
        )
        if self._loss.has_subgradients:
            self._restore_subgradients(problem)

    def draw_sample(self, iteration_index: int) -> tuple[list[int], RowSample]:
        """Return the seed of each tree in iteration `iteration_index`, and its sample of rows.

        Both depend only on the fit's seed and the index, so a warm start equals a single fit.
        """
        n_scores, all_rows = self.predictions.n_scores, RowSample(self.rows.weight, None)
        if self._seed == NO_SEED:
            return [0] * n_scores, all_rows
        generator = np.random.default_rng([self._seed, iteration_index])
        tree_seeds = generator.integers(MAX_SEED, size=n_scores).tolist()
        if self._subsample == 1:
            return tree_seeds, all_rows
        sample_seed = generator.integers(2**64, dtype=np.uint64)
        return tree_seeds, self.executor.run_kernel(
            row_kernels.sample_rows, self.rows, sample_seed, self._sample_size
        )

    def compute_gradients(self, scores: slice, sample: RowSample) -> tuple[AnyArray, GradientBatch]:
        """Return the raw predictions of the batch `scores`, and their negative gradients."""
        raw_predictions = self.predictions.read_scores(scores)
        return raw_predictions, self.executor.run_kernel(
            row_kernels.compute_gradients,
            self._loss,
            self.rows,
            self.predictions.summary,
            raw_predictions,
            scores.start or None,
            sample,
        )

    def compute_mean_losses(self, loss: Loss, summary: AnyArray, sample: RowSample) -> MeanLosses:
        """Return the means of `loss` for the raw predictions that `summary` describes."""
        means = self.executor.run_kernel(
            row_kernels.compute_losses, loss, self.rows, summary, sample
        )
        return MeanLosses(*self.executor.to_host(means).tolist())

    def add_trees(
        self, values: Floats, leaves: LeafIndices, learning_rate: float, *, dry_run: bool = False
    ) -> AnyArray:
        """Add one tree per score to the raw predictions, and return their new summary.

        Each row gets `learning_rate` times the (n_scores, n_nodes) `values` at its `leaves`. With
        `dry_run`, the raw predictions are not changed.
        """
        factor = learning_rate / self._common_learning_rate / self._sum_scale
        scaled_values = self.executor.to_device(values * factor)
        return self.predictions.add_trees(scaled_values, leaves, dry_run=dry_run)

    def update_subgradients(self, values: Floats, leaves: LeafIndices, sample: RowSample) -> None:
        """Change the loss's subgradients if an iteration's leaf `values` are all zero."""
        if self._loss.has_subgradients and not values.any():
            self._loss = self.executor.run_kernel(
                row_kernels.update_subgradients,
                self._loss,
                self.rows.y,
                sample.in_bag_weight,
                self.predictions.read_scores(),
                self.executor.to_device(values),
                leaves,
            )

    def add_members(
        self, members: Sequence[BoostingMember], X: Matrix, sample: RowSample
    ) -> LeafIndices:
        """Repeat the iteration that grew `members` on `sample`, and return the leaves of `X`."""
        leaves = EnsemblePredictor([member.tree_ for member in members]).find_leaves(
            X, **self._options
        )
        values = _stack_leaf_values(members)
        self.update_subgradients(values, leaves, sample)
        self.add_trees(values, leaves, members[0].learning_rate_)
        return leaves

    def _restore_subgradients(self, problem: BoostingProblem) -> None:
        """Repeat the retained iterations of `problem`, up to the last that changed subgradients."""
        iterations = list(problem.retained_iterations)
        while iterations and _stack_leaf_values(iterations[-1]).any():
            iterations.pop()
        if not iterations:
            return
        initial = problem.initial._replace(tree_sum=np.zeros(problem.initial.tree_sum.shape))
        state = TrainingState(problem._replace(initial=initial, retained_iterations=[]))
        X = self.executor.convert_matrix(problem.data.X)
        for index, members in enumerate(iterations):
            state.add_members(members, X, state.draw_sample(index)[1])
        self._loss = state._loss


def _stack_leaf_values(members: Sequence[BoostingMember]) -> Floats:
    """Return the (n_scores, node capacity) values of `members`, with zero at internal nodes."""
    trees = [member.tree_ for member in members]
    return stack_node_arrays([np.where(tree.is_leaf, tree.value[:, 0, 0], 0) for tree in trees])


def stack_node_arrays(arrays: Sequence[NumpyArray]) -> NumpyArray:
    """Stack one array per tree, padded with zeros, to the shape (n_scores, node capacity).

    There are only a few capacities, so that iterations share their compiled kernels.
    """
    capacity = round_up_capacity(max(map(len, arrays)), 2**7, 2**20)
    stacked = np.zeros((len(arrays), capacity), arrays[0].dtype)
    for row, array in zip(stacked, arrays):
        row[: len(array)] = array
    return stacked
