"""The four stages of a boosting iteration.

1. `start_iteration` samples the rows, computes the negative gradients and starts the trees.
2. `apply_iteration` waits for the trees, computes their leaf values and updates the predictions.
3. `score_iteration` computes the mean losses, and releases the iteration's row-sized arrays.
4. `assemble_iterations` builds the tree estimators, of any number of iterations at a time.

The next iteration does not depend on stages 3 and 4. The caller may therefore run them between
stages 1 and 2 of a later iteration, where they overlap with asynchronous tree growth.

With many classes, stages 1 and 2 process the scores in batches, to limit the memory. On an
accelerator, only node-sized arrays are transferred in any stage.
"""

from collections import deque
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting import row_kernels
from jaxcart.ensembles.boosting.gradient_trees import (
    GradientTreeGrower,
    GrownTree,
    StartedTrees,
    restore_node_weights,
)
from jaxcart.ensembles.boosting.losses import LeafSteps, Loss, NewtonLoss
from jaxcart.ensembles.boosting.raw_predictions import count_chunks
from jaxcart.ensembles.boosting.row_kernels import (
    BatchLeafInputs,
    GradientBatch,
    LeafIndices,
    RowSample,
)
from jaxcart.ensembles.boosting.safeguard import safeguard_iteration, safeguard_leaves
from jaxcart.ensembles.boosting.training_state import (
    BoostingProblem,
    MeanLosses,
    TrainingState,
    stack_node_arrays,
)
from jaxcart.ensembles.boosting.validation_set import ValidationScorer
from jaxcart.ensembles.memory_checks import require_boosting_memory
from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.protocols import BoostingMember
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import is_accelerator
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.memory import release_freed_memory
from jaxcart.runtime.settings import use_kernel_settings

# Assembling this many small trees together takes about as long as growing one.
MAX_UNASSEMBLED_TREES = 16
# Trees on more rows, in total, wait no longer: an error that assembly finds should come promptly.
MAX_UNASSEMBLED_ROWS = 2**20


class _StartedBatch(NamedTuple):
    """A batch of scores whose trees may still be growing."""

    raw_predictions: AnyArray  # (batch_size, n_rows)
    gradients: GradientBatch
    trees: StartedTrees


class _FittedBatch(NamedTuple):
    """A batch of scores with its trees and their leaf values."""

    trees: list[GrownTree]
    leaves: LeafIndices
    steps: LeafSteps
    values: Floats  # (batch_size, n_nodes): `steps.step` after `safeguard_leaves`


class StartedIteration(NamedTuple):
    """The result of stage 1."""

    iteration_index: int
    seeds: list[int]  # one per score
    sample: RowSample
    # The batches that are started but not yet fitted. Stage 2 pops them, which frees their arrays.
    batches: deque[_StartedBatch]


class AppliedIteration(NamedTuple):
    """The result of stage 2."""

    trees: list[GrownTree]  # one per score
    leaf_values: Floats  # (n_scores, n_nodes)
    loss: Loss  # specialized for this iteration
    summary: AnyArray  # of the raw predictions after this iteration
    sample: RowSample


class ScoredIteration(NamedTuple):
    """The result of stage 3."""

    trees: list[GrownTree]
    leaf_values: Floats
    losses: MeanLosses  # a validation set's is added in stage 4


class IterationResult(NamedTuple):
    """The result of stage 4. The field names are the keys of a monitor's `details`.

    Each score is a mean loss after the iteration, or NaN if there are no such rows.
    """

    members: list[BoostingMember]  # one per score
    train_score: float
    oob_score: float
    validation_score: float


class Booster:
    """Adds up to `max_iterations` to `problem`, with trees like `template`, at `learning_rate`.

    The constructor raises MemoryError unless the fit has enough memory, with `reserved_bytes` left
    on the host for the caller. `validation_problem` holds the caller's validation set, if any.
    """

    # NumPy's warnings are off in all stages, since `_check_finite` reports an overflow.
    @use_kernel_settings()
    @np.errstate(all="ignore")
    def __init__(
        self,
        template: BaseDecisionTree,
        problem: BoostingProblem,
        learning_rate: float,
        max_iterations: int,
        reserved_bytes: int,
        validation_problem: BoostingProblem | None = None,
    ) -> None:
        self._learning_rate, self._l2_regularization = learning_rate, problem.l2_regularization
        self._scorer = None if validation_problem is None else ValidationScorer(validation_problem)
        device, (n_scores, n_rows) = problem.options["device"], problem.initial.tree_sum.shape
        self._grower = GradientTreeGrower(template, problem, max_iterations * n_scores)
        n_chunks = count_chunks(n_scores, n_rows, is_accelerator(device))
        require_boosting_memory(
            problem.data, n_scores, n_chunks, self._grower.estimate_memory(), reserved_bytes, device
        )
        self._state = TrainingState(problem)
        self._n_rows, self._is_first_batch = n_rows, True
        # `draw_sample` gives the same result for the same index, so it may be called early.
        self._draw_sample = lru_cache(1)(self._state.draw_sample)
        self._draws_early = problem.subsample < 1 and not problem.loss.has_weighted_trees

    def read_raw_predictions(self) -> AnyArray:
        """Return the current raw predictions of the training rows, shape (n_scores, n_rows)."""
        return self._state.predictions.read_scores()

    @use_kernel_settings()
    @np.errstate(all="ignore")
    def compute_initial_losses(self, iteration_index: int) -> MeanLosses:
        """Return the current mean losses, with the sample of iteration `iteration_index`."""
        state = self._state
        _, sample = state.draw_sample(iteration_index)
        _, gradients = state.compute_gradients(state.predictions.batches[0], sample)
        losses = state.compute_mean_losses(gradients.loss, state.predictions.summary, sample)
        return losses._replace(validation=self._scorer.compute_loss()) if self._scorer else losses

    @use_kernel_settings()
    @np.errstate(all="ignore")
    def start_iteration(self, iteration_index: int) -> StartedIteration:
        """Draw the sample of iteration `iteration_index`, and start its first batch of trees."""
        seeds, sample = self._draw_sample(iteration_index)
        iteration = StartedIteration(iteration_index, seeds, sample, deque())
        iteration.batches.append(self._start_batch(iteration, self._state.predictions.batches[0]))
        if self._draws_early and self._grower.is_async:  # while the trees grow
            self._grower.prepare_weight(self._draw_sample(iteration_index + 1)[1].in_bag_weight)
        return iteration

    @use_kernel_settings()
    @np.errstate(all="ignore")
    def apply_iteration(self, iteration: StartedIteration) -> AppliedIteration:
        """Finish the trees of the started `iteration`, and add them to the raw predictions."""
        loss, batches = iteration.batches[0].gradients.loss, []
        for scores in self._state.predictions.batches[1:]:
            # The next batch's trees grow while the host computes this batch's leaf values.
            iteration.batches.append(self._start_batch(iteration, scores))
            batches.append(self._fit_batch(iteration, iteration.batches.popleft()))
        batches.append(self._fit_batch(iteration, iteration.batches.popleft()))

        batch = _concatenate_batches(batches)
        trees, leaves = batch.trees, batch.leaves
        values = self._safeguard_values(loss, batch, iteration.sample)
        self._state.update_subgradients(values, leaves, iteration.sample)
        summary = self._state.add_trees(values, leaves, self._learning_rate)
        return AppliedIteration(trees, values, loss, summary, iteration.sample)

    @use_kernel_settings()
    @np.errstate(all="ignore")
    def score_iteration(self, iteration: AppliedIteration) -> ScoredIteration:
        """Return the applied `iteration` with the mean losses after it."""
        trees, leaf_values, loss, summary, sample = iteration
        losses = self._state.compute_mean_losses(loss, summary, sample)
        return ScoredIteration(trees, leaf_values, losses)

    def should_assemble(self, iterations: Sequence[ScoredIteration]) -> bool:
        """Return whether the `iterations` are enough for one call of `assemble_iterations`."""
        n_trees = len(iterations) * len(iterations[0].trees)
        is_full = n_trees >= MAX_UNASSEMBLED_TREES or n_trees * self._n_rows >= MAX_UNASSEMBLED_ROWS
        return is_full or not self._grower.is_async

    @use_kernel_settings()
    @np.errstate(all="ignore")
    def assemble_iterations(self, iterations: Sequence[ScoredIteration]) -> list[IterationResult]:
        """Return the members and the mean losses of each of the consecutive `iterations`."""
        all_members = self._grower.assemble_members(
            [tree for iteration in iterations for tree in iteration.trees],
            [values for iteration in iterations for values in iteration.leaf_values],
            self._learning_rate,
        )
        results, n_scores = [], self._state.predictions.n_scores
        for batch, (_, _, losses) in zip(batched(all_members, n_scores), iterations):
            if self._scorer:
                self._scorer.add_members(batch)
                losses = losses._replace(validation=self._scorer.compute_loss())
            results.append(IterationResult(list(batch), *losses))
        return results

    def _start_batch(self, iteration: StartedIteration, scores: slice) -> _StartedBatch:
        """Compute the negative gradients of the batch `scores`, and start a tree on each."""
        raw_predictions, gradients = self._state.compute_gradients(scores, iteration.sample)
        self._check_finite(self._state.executor.to_host(gradients.is_finite), iteration)
        executor, total_hessians = self._state.executor, None
        if self._l2_regularization:
            total_hessians = executor.to_host(
                executor.run_kernel(row_kernels.sum_hessians, gradients)
            )
        trees = self._grower.start_trees(
            gradients.negative_gradients,
            gradients.tree_weight,
            iteration.seeds[scores],
            total_hessians,
        )
        return _StartedBatch(raw_predictions, gradients, trees)

    def _fit_batch(self, iteration: StartedIteration, batch: _StartedBatch) -> _FittedBatch:
        """Wait for the trees of `batch`, and return them with their leaf values."""
        executor, loss = self._state.executor, batch.gradients.loss
        y, weight = self._state.rows.y, iteration.sample.in_bag_weight
        trees, leaves = self._grower.wait_for_trees(batch.trees)
        *fields, hessians = zip(*(tree.nodes for tree in trees))
        means, node_weights, is_leaf = map(stack_node_arrays, fields)
        inputs = BatchLeafInputs(
            executor.to_device(means),
            executor.to_device(node_weights),
            leaves,
            batch.raw_predictions,
            batch.gradients.negative_gradients,
            None if hessians[0] is None else stack_node_arrays(hessians),
        )
        penalties = None
        if self._l2_regularization:
            penalties = executor.to_device(self._l2_regularization / node_weights)
        step = executor.to_host(
            executor.run_kernel(row_kernels.compute_leaf_values, loss, inputs, y, weight, penalties)
        )
        self._check_finite(np.isfinite(np.where(is_leaf, step, means)).all(), iteration)
        steps = LeafSteps(*(np.where(is_leaf, array, 0) for array in (step, means, node_weights)))

        values = steps.step
        if isinstance(loss, NewtonLoss):

            def compute_loss_changes(updates: Floats) -> Floats:
                args = loss, inputs, y, weight, executor.to_device(updates)
                return executor.to_host(
                    executor.run_kernel(row_kernels.compute_loss_changes, *args)
                )

            values = safeguard_leaves(loss, steps, self._learning_rate, compute_loss_changes)

        if loss.has_weighted_trees:
            trees = [restore_node_weights(trees[0], self._sum_leaf_weights(inputs, weight))]

        if len(self._state.predictions.batches) > 1:
            # The leaf indices of all batches are kept until the iteration ends, so narrow them.
            index_type = np.min_scalar_type(means.shape[1] - 1)
            leaves = [tree_leaves.astype(index_type) for tree_leaves in leaves]
            if self._is_first_batch:  # compiling its kernels leaves over 200 MiB of freed heap
                release_freed_memory()
                self._is_first_batch = False
        return _FittedBatch(trees, leaves, steps, values)

    def _sum_leaf_weights(self, inputs: BatchLeafInputs, weight: AnyArray | None) -> Floats | None:
        """Return the total `weight` in each leaf of the one tree of `inputs`, or None for None."""
        if weight is None:
            return None
        executor, args = self._state.executor, (weight, inputs.leaves, inputs.node_weights)
        return executor.to_host(executor.run_kernel(row_kernels.sum_leaf_weights, *args))

    def _safeguard_values(self, loss: Loss, batch: _FittedBatch, sample: RowSample) -> Floats:
        """Return the values of `batch`, reduced if they break `monotonic_cst` or raise `loss`."""
        state, (trees, leaves, steps, values) = self._state, batch

        @cache  # most iterations never need it
        def compute_max_loss() -> float:
            current = state.compute_mean_losses(loss, state.predictions.summary, sample)
            return current.in_bag * (1 + TOLERANCE)

        def is_loss_increased(candidate: Floats) -> bool:
            summary = state.add_trees(candidate, leaves, self._learning_rate, dry_run=True)
            new_loss = state.compute_mean_losses(loss, summary, sample).in_bag
            return not new_loss <= compute_max_loss()  # also true for NaN

        constrain_values = partial(self._grower.constrain_values, trees)
        return safeguard_iteration(
            loss, steps, values, self._learning_rate, is_loss_increased, constrain_values
        )

    def _check_finite(self, is_finite: bool | np.bool_, iteration: StartedIteration) -> None:
        """Raise ValueError for an overflow in `iteration`, unless `is_finite`."""
        if not is_finite:
            raise ValueError(
                f"The gradient overflowed in round {iteration.iteration_index + 1}. Lower "
                f"learning_rate={self._learning_rate}, or scale y down."
            )


def _concatenate_batches(batches: list[_FittedBatch]) -> _FittedBatch:
    """Return one batch that has the scores of all `batches`."""
    if len(batches) == 1:
        return batches[0]

    def concatenate_scores(arrays: Sequence[Floats]) -> Floats:
        return stack_node_arrays([row for array in arrays for row in array])

    return _FittedBatch(
        [tree for batch in batches for tree in batch.trees],
        [tree_leaves for batch in batches for tree_leaves in batch.leaves],
        LeafSteps(*map(concatenate_scores, zip(*(batch.steps for batch in batches)))),
        concatenate_scores([batch.values for batch in batches]),
    )
