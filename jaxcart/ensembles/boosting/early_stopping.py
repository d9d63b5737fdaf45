"""Early stopping: the validation rows, and the rules that end a boosting fit."""

from collections import deque
from dataclasses import replace

import numpy as np
import sklearn
from numpy.typing import NDArray

from jaxcart.ensembles.base import Floats
from jaxcart.inputs.dataset import Dataset


def split_validation_rows(data: Dataset, fraction: float, seed: int) -> tuple[Dataset, Floats]:
    """Set aside `fraction` of the nonzero-weight rows of `data`, stratified by class.

    Returns `data` with zero weight for those rows, and weights that are zero for all the others.
    No row is removed, so one array of raw predictions covers both sets.
    """
    weight = np.ones(len(data.y)) if data.weight is None else data.weight
    rows = np.flatnonzero(weight)
    strata = None if data.classes is None else data.y[rows, 0]
    try:
        training_rows, validation_rows = sklearn.model_selection.train_test_split(
            rows, test_size=fraction, random_state=seed, stratify=strata
        )
    except ValueError as error:
        raise ValueError(f"validation_fraction={fraction} cannot split y: {error}") from None
    if strata is not None and len(np.unique(data.y[training_rows])) < len(np.unique(strata)):
        raise ValueError(f"validation_fraction={fraction} leaves a class with no training rows.")
    training_data = replace(data, weight=_mask_weight(weight, training_rows))
    return training_data, _mask_weight(weight, validation_rows)


def _mask_weight(weight: Floats, rows: NDArray[np.intp]) -> Floats:
    """Return a copy of `weight` that is zero except at `rows`."""
    masked = np.zeros(len(weight))
    masked[rows] = weight[rows]
    return masked


class EarlyStopping:
    """The stopping rule of scikit-learn's `GradientBoosting…`, for `validation_fraction`.

    A fit stops at the first iteration whose validation loss is not more than `tol` below that of
    any of the `n_iter_no_change` iterations before it.
    """

    def __init__(self, n_iter_no_change: int, tol: float) -> None:
        self._n_iter_no_change, self._tol = n_iter_no_change, tol
        self._recent_losses: deque[float] = deque()

    def should_stop(self, validation_loss: float) -> bool:
        """Record the `validation_loss` of the latest iteration, and return whether to stop."""
        recent = self._recent_losses
        if len(recent) == self._n_iter_no_change:
            if not validation_loss + self._tol < max(recent):
                return True
            recent.popleft()
        recent.append(validation_loss)
        return False


class ValidationSetStopping:
    """The stopping rule of scikit-learn's `HistGradientBoosting…`, for `X_val`.

    A fit stops once none of the last `n_iter_no_change` validation losses is more than `tol` below
    the one before them. `initial_loss` is the loss before the first iteration.
    """

    def __init__(self, n_iter_no_change: int, tol: float, initial_loss: float) -> None:
        self._n_iter_no_change, self._tol = n_iter_no_change, tol
        self._losses = deque([initial_loss])

    def should_stop(self, validation_loss: float) -> bool:
        """Record the `validation_loss` of the latest iteration, and return whether to stop."""
        self._losses.append(validation_loss)
        if len(self._losses) <= self._n_iter_no_change:
            return False
        reference_loss = self._losses.popleft()
        return not min(self._losses) + self._tol < reference_loss
