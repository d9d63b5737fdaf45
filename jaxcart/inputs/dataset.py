"""The arguments of `fit`, read and checked once."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.inputs.features import CategoricalFeatures, read_features
from jaxcart.inputs.matrix import Matrix, MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.inputs.targets import read_labels, read_targets
from jaxcart.inputs.weights import ClassWeight, SampleWeight, apply_class_weight, read_weights


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked and encoded training data. The arrays may be the caller's, so never write to them.

    A fold, a bootstrap sample or a boosting iteration is the same record with another `weight` or
    `y`, made with `dataclasses.replace`.
    """

    schema: Schema
    X: Matrix  # (n_rows, n_features), encoded by `schema`
    y: NDArray[Any]  # (n_rows, n_outputs): float64 targets, or indices into `classes`
    classes: tuple[NDArray[Any], ...] | None  # each output's labels; None for regression
    weight: SampleWeight

    @property
    def n_classes(self) -> list[int] | None:
        """The number of classes of each output, or None for regression."""
        return None if self.classes is None else [len(labels) for labels in self.classes]

    @property
    def n_nonzero_weight_rows(self) -> int:
        """The number of rows with a nonzero weight."""
        return len(self.y) if self.weight is None else int(np.count_nonzero(self.weight))

    def apply_class_weight(self, class_weight: ClassWeight) -> "Dataset":
        """Return this dataset with each row's weight multiplied by its `class_weight`."""
        if class_weight is None:
            return self
        assert self.classes is not None
        return replace(
            self, weight=apply_class_weight(class_weight, self.classes, self.y, self.weight)
        )


def read_dataset(
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    classify: bool,
    categorical_features: CategoricalFeatures = "from_dtype",
) -> Dataset:
    """Return `X`, `y` and `sample_weight`, checked and encoded. `classify` reads `y` as labels."""
    schema, matrix = read_features(X, categorical_features)
    n_rows = matrix.shape[0]
    classes, targets = read_labels(y, n_rows) if classify else (None, read_targets(y, n_rows))
    return Dataset(schema, matrix, targets, classes, read_weights(sample_weight, n_rows))
