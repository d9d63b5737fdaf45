"""Class labels for the JAX and ONNX exports, whose results are arrays of numbers."""

from contextlib import suppress
from decimal import Decimal
from numbers import Real

import numpy as np

from jaxcart.runtime.arrays import NumpyArray


def to_numeric_labels(labels: NumpyArray) -> NumpyArray | None:
    """Return `labels` in a numeric dtype of up to 64 bits that represents them exactly.

    Returns an object array if they are numbers that no such dtype represents, and None if any
    label is not a number.
    """
    if labels.dtype.kind in "biuf" and labels.itemsize <= 8:
        return labels
    if labels.dtype.kind not in "fO":
        return None
    objects = [label.item() if isinstance(label, np.generic) else label for label in labels.flat]
    if not all(isinstance(label, Real | Decimal) for label in objects):
        return None
    for dtype in np.int64, np.uint64, np.float64:
        with suppress(OverflowError):
            if (numbers := np.array(objects, dtype)).tolist() == objects:
                return numbers.reshape(labels.shape)
    return labels.astype(object)
