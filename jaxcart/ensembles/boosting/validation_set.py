"""The `X_val` that the caller passes to `fit`: reading it, and its loss in each iteration."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.ensembles.boosting.gradient_trees import LeafFinder
from jaxcart.ensembles.boosting.row_kernels import RowSample
from jaxcart.ensembles.boosting.training_state import (
    BoostingProblem,
    TrainingState,
    stack_node_arrays,
)
from jaxcart.ensembles.warm_start import recode_classes
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.targets import read_labels, read_targets
from jaxcart.inputs.weights import read_weights
from jaxcart.protocols import BoostingMember, Model, copy_with, encode_features

MIN_TARGET_SCALE = 1e-150  # the squares of smaller residuals underflow


def read_validation_set(
    model: Model,
    training_data: Dataset,
    X_val: MatrixLike,
    y_val: ArrayLike | None,
    sample_weight_val: ArrayLike | None,
) -> Dataset | None:
    """Return the validation set of a fit of `model`, encoded like `training_data`, or None."""
    if X_val is None and y_val is None and sample_weight_val is None:
        return None
    if X_val is None or y_val is None:
        name = "X_val" if X_val is None else "y_val"
        raise ValueError(f"A validation set needs both X_val and y_val; got {name}=None.")
    schema, fitted_classes = training_data.schema, training_data.classes
    try:
        matrix = encode_features(copy_with(model, schema_=schema), X_val)
        n_rows = matrix.shape[0]
        classes, y = (
            read_labels(y_val, n_rows) if fitted_classes else (None, read_targets(y_val, n_rows))
        )
        data = Dataset(schema, matrix, y, classes, read_weights(sample_weight_val, n_rows))
    except (TypeError, ValueError) as error:
        error_type = ValueError if isinstance(error, ValueError) else TypeError
        raise error_type(f"X_val, y_val or sample_weight_val is invalid: {error}") from error
    if y.shape[1] != 1:
        raise ValueError(f"y_val must have one output; got shape {y.shape}.")
    if classes is None or fitted_classes is None:
        return data
    known_labels = set(fitted_classes[0].tolist())
    if unknown := [label for label in classes[0].tolist() if label not in known_labels]:
        raise ValueError(f"y_val must hold only the classes of y; got {unknown}.")
    return recode_classes(data, list(fitted_classes))


def check_initial_loss(loss: float | None, data: Dataset) -> None:
    """Raise ValueError if `loss`, on `data` before any iteration, could not rank the iterations."""
    if loss is None or np.isnan(loss):
        raise ValueError("init must predict finite values for X_val; got a validation loss of NaN.")
    scale = np.abs(data.y).max()
    if loss < MIN_TARGET_SCALE**2 and 0 < scale < MIN_TARGET_SCALE:
        raise ValueError(
            f"The validation loss underflows, since the largest |y_val| is {scale}. Scale y up."
        )


class ValidationScorer:
    """Keeps the raw predictions of the rows of `problem`, so that each tree is traversed once.

    Callers must be inside `use_kernel_settings()` and `np.errstate(all="ignore")`.
    """

    def __init__(self, problem: BoostingProblem) -> None:
        self._state = TrainingState(problem)
        executor = self._state.executor
        self._loss = executor.to_device(problem.loss)
        self._leaf_finder = LeafFinder(executor.convert_matrix(problem.data.X), problem.options)

    def add_members(self, members: Sequence[BoostingMember]) -> None:
        """Add the `members` of one iteration to the raw predictions."""
        trees = [member.tree_ for member in members]
        values = stack_node_arrays([tree.value[:, 0, 0] for tree in trees])
        leaves = self._leaf_finder.find_leaves(trees)
        self._state.add_trees(values, leaves, members[0].learning_rate_)

    def compute_loss(self) -> float:
        """Return the weighted mean loss of the current raw predictions."""
        state = self._state
        all_rows = RowSample(state.rows.weight, None)
        return state.compute_mean_losses(self._loss, state.predictions.summary, all_rows).in_bag
