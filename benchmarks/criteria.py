"""Many outputs and many classes. "First ever" less "Warm" is the cost of compiling."""

from functools import partial

import numpy as np

from benchmarks.datasets import Dataset
from benchmarks.trees import create_fit_case


def make_multi_output_dataset(n_rows: int, n_outputs: int, n_classes: int = 0) -> Dataset:
    """Return ten features, and `n_outputs` targets that are different noisy sums of them."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, 10), np.float32).astype(np.float64)
    y = X @ rng.normal(size=(10, n_outputs)) + rng.normal(0, 0.3, (n_rows, n_outputs))
    return X, y.argsort(0).argsort(0) * n_classes // n_rows if n_classes else y


def make_class_per_category_dataset(n_classes: int) -> Dataset:
    """Return one column of 1,000 categories. Each split separates one of `n_classes` classes."""
    codes = np.random.default_rng(0).integers(1000, size=10_000)
    return codes[:, None].astype(np.float64), codes % n_classes


def _choose_row_count(n_outputs: int) -> int:
    return min(50_000, 1_000_000 // n_outputs)


CASES = [
    *(
        create_fit_case(
            f"{_choose_row_count(count):,} × 10, {count:,} outputs"
            + f" of {classes} classes" * bool(classes),
            partial(make_multi_output_dataset, _choose_row_count(count), count, classes),
            max_depth=8,
        )
        for count in (3, 100, 1000)
        for classes in (0, 5)
    ),
    *(
        create_fit_case(
            f"1,000 categories that determine {classes:,} classes",
            partial(make_class_per_category_dataset, classes),
            peer=False,  # scikit-learn supports 255 categories
            categorical_features=[0],
        )
        for classes in (100, 400, 1000)
    ),
]
