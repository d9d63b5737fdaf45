"""Reconstruct the inputs on which each tree of a fitted boosting model was grown.

`jaxcart.testing.audit` needs them to check the trees. They are computed by the same code as in
`fit`, so they have the same bits, but from the model's trees: nothing is grown.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.base import BaseBoosting
from jaxcart.ensembles.boosting.training_state import BoostingProblem, TrainingState
from jaxcart.ensembles.members import has_matching_leaf_sizes
from jaxcart.ensembles.warm_start import recode_classes
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.weights import SampleWeight
from jaxcart.migration import check_subsample_reproducible
from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import BoostingMember, copy_with, encode_features
from jaxcart.runtime.settings import use_kernel_settings


class ReplayedIteration(NamedTuple):
    """The members of one iteration, and the inputs on which they were grown."""

    members: list[BoostingMember]  # one per score
    raw_predictions: Floats  # (n_scores, n_rows), before this iteration
    negative_gradients: Floats  # (n_scores, n_rows): the targets of the members
    in_bag_weight: SampleWeight  # (n_rows,); zero outside the iteration's sample
    tree_weight: SampleWeight  # (n_rows,): the weights of the members; see `GradientBatch`


class BoostingReplay(NamedTuple):
    """The inputs of a boosting fit."""

    dataset: Dataset  # encoded by the model's schema and classes; validation rows have zero weight
    initial_raw_predictions: Floats  # (n_scores, 1), or (n_scores, n_rows) with an `init_`
    iterations: Iterator[ReplayedIteration]  # computed lazily


def replay_boosting(
    model: BaseBoosting, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> BoostingReplay:
    """Return the inputs of each iteration of `model`, which was fitted on the other arguments.

    The loss is `model.loss_`. Sampling follows the current parameters of `model`, so the result
    is not that of the fit if a warm start changed them.
    """
    # A copy with no iterations, whose learning rate is the one that `model` factors out.
    initial_model = copy_with(
        model,
        estimators_=model.estimators_[:0],
        learning_rate=model._get_common_learning_rate(),
        loss=model.loss_,
        warm_start=False,
    )
    data = initial_model._validate_fit_inputs(X, y, sample_weight)
    data = replace(data, schema=model.schema_, X=encode_features(model, X))
    if data.classes is not None:
        data = recode_classes(data, get_classes_per_output(model))
    loss = initial_model._create_training_loss(data)
    data, validation_weight = initial_model._split_validation_rows(
        data, model.seed_, model.has_validation_set_
    )
    problem = initial_model._create_problem(X, data, validation_weight, loss)
    iterations = _replay_iterations(problem, model.estimators_.tolist())
    return BoostingReplay(data, problem.initial.baseline, iterations)


def _replay_iterations(
    problem: BoostingProblem, iterations: list[list[BoostingMember]]
) -> Iterator[ReplayedIteration]:
    """Yield the inputs of each of `iterations`, which holds the members fitted to `problem`."""
    with use_kernel_settings(), np.errstate(all="ignore"):
        state = TrainingState(problem)
        executor = state.executor
        X = executor.convert_matrix(problem.data.X)
    for index, members in enumerate(iterations):
        trees = [member.tree_ for member in members]
        with use_kernel_settings(), np.errstate(all="ignore"):  # must not span the `yield`
            _, sample = state.draw_sample(index)
            raw_predictions, gradients = state.compute_gradients(slice(None), sample)
            raw_predictions, targets = executor.to_host(
                (raw_predictions, gradients.negative_gradients)
            )
            weights = executor.to_host((sample.in_bag_weight, gradients.tree_weight))
            leaves = state.add_members(members, X, sample)
        if problem.subsample < 1 and not has_matching_leaf_sizes(
            trees[0], np.asarray(leaves)[0], weights[0] > 0
        ):
            check_subsample_reproducible(trees[0], index)
        yield ReplayedIteration(members, raw_predictions, np.hstack(targets).T, *weights)
