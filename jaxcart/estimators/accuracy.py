"""The `score` method of all classifiers."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from jaxcart.estimators.placement import handle_placement
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.runtime.arrays import NumpyArray


class AccuracyMixin(ClassifierMixin):
    """scikit-learn's `ClassifierMixin`, with `handle_placement` and a faster `score`."""

    @handle_placement
    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted fraction of the rows of `X` whose predicted label equals `y`."""
        predictions = np.asarray(self.predict(X))
        # `accuracy_score` sorts the labels to check them, which takes longer than a tree predicts.
        if sample_weight is None and _are_plain_labels(y, predictions):
            return int(np.count_nonzero(np.asarray(y) == predictions)) / len(predictions)
        from sklearn.metrics import accuracy_score  # slow to import

        return accuracy_score(y, predictions, sample_weight=sample_weight)


def _are_plain_labels(y: ArrayLike, predictions: NumpyArray) -> bool:
    """Return whether `y` and `predictions` are vectors of one length, of integers or of strings."""
    if predictions.ndim != 1 or getattr(y, "shape", None) != predictions.shape:
        return False
    kind = _get_label_kind(predictions)
    return kind is not None and kind is _get_label_kind(np.asarray(y))


def _get_label_kind(labels: NumpyArray) -> type | None:
    """Return `int` or `str` if all `labels` are of that kind, and else None."""
    if labels.dtype.kind in "biu":
        return int
    is_text = labels.dtype.kind == "U" or (labels.dtype == object and {*map(type, labels)} == {str})
    return str if is_text else None
