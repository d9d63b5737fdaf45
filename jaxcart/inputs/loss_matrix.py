"""Reading `loss_matrix`: the cost of each predicted class, for each true class."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.runtime.arrays import NumpyArray


def read_loss_matrix(loss_matrix: ArrayLike, classes: Sequence[NumpyArray]) -> NDArray[np.float64]:
    """Return a float64 copy of `loss_matrix`, checked against the `classes` of each output.

    Raises ValueError, naming the entry, unless it is square over the classes, finite, non-negative
    and zero on the diagonal, and each class has a positive loss.
    """
    if len(classes) != 1:
        raise ValueError(f"loss_matrix requires y with one output; got {len(classes)}.")
    labels = classes[0].tolist()
    entries = np.asarray(loss_matrix, dtype=object)
    if entries.shape != (len(labels),) * 2:
        raise ValueError(
            f"loss_matrix must have shape {(len(labels),) * 2}, with a row and a column for each "
            f"of the classes {labels!r:.200}; got {entries.shape}."
        )
    _check_axis_labels(loss_matrix, labels)
    for (row, column), entry in np.ndenumerate(entries):
        if not (isinstance(entry, Real) and 0 <= float(entry) < math.inf):
            expected = "a finite number that is not negative"
        elif row == column and entry != 0:
            expected = "0"
        else:
            continue
        raise ValueError(
            f"loss_matrix[{row}, {column}], the loss of predicting {labels[column]!r} for a true "
            f"{labels[row]!r}, must be {expected}; got {entry!r}."
        )
    matrix = entries.astype(np.float64)
    with np.errstate(over="ignore"):
        totals = matrix.sum(axis=1).tolist()
    for row, total in enumerate(totals):
        if len(labels) > 1 and not 0 < total < math.inf:
            raise ValueError(
                f"loss_matrix[{row}], the losses for a true {labels[row]!r}, must have a positive "
                f"and finite sum; got {total}."
            )
    return matrix


def _check_axis_labels(loss_matrix: object, labels: list[object]) -> None:
    """Raise ValueError if `loss_matrix` is a data frame that lists `labels` in another order."""
    if not hasattr(loss_matrix, "columns"):
        return
    for axis in "index", "columns":
        actual = list(getattr(loss_matrix, axis, labels))
        if actual != labels and all(label in actual for label in labels):
            raise ValueError(
                f"loss_matrix.{axis} must be in the order of classes_, {labels}; got {actual}."
            )
