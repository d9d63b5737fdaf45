"""The training sets of `check_tree_builder`: how they are drawn, transformed and shrunk.

hypothesis draws them, but does not shrink them. An incorrect builder often recurses until Python
raises RecursionError, which takes seconds on a table of 15 rows, and hypothesis's shrinker makes
hundreds of failing calls. So the sets are tried in ascending order of size, and the first that
fails is shrunk by deleting rows and columns.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxcart.testing import strategies
from jaxcart.testing.audit_case import Floats
from jaxcart.testing.counterexamples import draw_examples
from jaxcart.testing.strategies import FEATURE_VALUES, TARGET_VALUES, ValueSets, st

# Sets of values on which plain float arithmetic is accurate.
ORDINARY_FEATURES: ValueSets = [np.arange(12), [0, 1], np.arange(4), np.arange(-40, 40, 3) / 10]
ORDINARY_TARGETS: ValueSets = [np.arange(12), [0, 1], np.arange(0, 80, 7) / 10]
MAX_SHRINK_ATTEMPTS = 1000


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The arguments of one call of a builder. An integer `y` holds consecutive class codes."""

    X: Floats
    y: np.ndarray
    sample_weight: Floats | None

    def copy_arguments(self) -> dict[str, np.ndarray]:
        """Return a copy of each argument, by name. `sample_weight` is left out if it is None."""
        return {name: array.copy() for name, array in vars(self).items() if array is not None}

    def select_rows(self, rows: np.ndarray) -> "TrainingSet":
        """Return the set of these `rows`, with its class codes renumbered."""
        y, weight = self.y[rows], self.sample_weight
        if y.dtype.kind == "i":
            y = np.unique(y, return_inverse=True)[1]
        return TrainingSet(self.X[rows], y, None if weight is None else weight[rows])

    def __str__(self) -> str:
        arguments = self.copy_arguments().items()
        return "\n".join(f"  {name} = {array.tolist()}" for name, array in arguments)


def draw_training_sets(
    count: int,
    *,
    max_rows: int,
    n_classes: int | None,
    non_negative: bool,
    missing_values: bool,
    weighted: bool,
    extreme_magnitudes: bool,
) -> list[TrainingSet]:
    """Return `count` training sets of 1 to `max_rows` rows, the smallest first.

    `y` has at most `n_classes` classes. With `non_negative`, it has no negative target and a
    positive sum. The other options are those of `check_tree_builder`.
    """
    feature_values = [*ORDINARY_FEATURES, *(FEATURE_VALUES if extreme_magnitudes else ())]
    target_values = [*ORDINARY_TARGETS, *(TARGET_VALUES if extreme_magnitudes else ())]
    weight_kinds = ["whole", "fractional", *["wide"] * extreme_magnitudes]

    @st.composite
    def training_sets(draw: st.DrawFn) -> TrainingSet:
        row_count = draw(st.integers(1, max_rows))
        X = draw(strategies.tables(row_count, gaps=missing_values, values=feature_values))
        class_count = n_classes and draw(st.integers(min(2, n_classes), n_classes))
        y = draw(
            strategies.targets(
                row_count, n_classes=class_count, non_negative=non_negative, values=target_values
            )
        )
        weight = None
        if weighted:  # implementations differ in whether they count a row of weight 0
            weight = draw(strategies.weights(row_count, draw(st.sampled_from(weight_kinds))))
            weight[weight == 0] = 1
        return TrainingSet(X, y + 0, weight)  # adding 0 turns -0.0 into 0.0

    return sorted(draw_examples(training_sets(), count), key=lambda example: example.X.shape)


def iterate_equivalent_sets(original: TrainingSet) -> Iterator[tuple[str, TrainingSet]]:
    """Yield training sets with the same splits as `original`, each with its invariant's name."""
    X = original.X
    if len(X) > 1:
        yield "row order", original.select_rows(np.arange(len(X))[::-1])
    if X.shape[1] > 1:
        yield "column order", replace(original, X=X[:, ::-1])
    signs = np.resize([1, -1], X.shape[1])  # increasing in even columns, decreasing in odd ones
    yield "monotone transform", replace(original, X=signs * (_rank_columns(X) ** 3 / 2 - 1.25))


def shrink_training_set(
    training_set: TrainingSet, is_failure: Callable[[TrainingSet], bool]
) -> TrainingSet:
    """Return a simplification of `training_set` that `is_failure`, and has no simpler failure."""
    simplifications = _iterate_simplifications(training_set)
    for _ in range(MAX_SHRINK_ATTEMPTS):
        if (candidate := next(simplifications, None)) is None:
            break
        if str(candidate) != str(training_set) and is_failure(candidate):
            training_set, simplifications = candidate, _iterate_simplifications(candidate)
    return training_set


def _iterate_simplifications(original: TrainingSet) -> Iterator[TrainingSet]:
    """Yield `original` with fewer rows, then with fewer columns, then with simpler values."""
    X, y, rows = original.X, original.y, np.arange(len(original.y))
    chunk_size = len(rows) // 2
    while chunk_size:
        for start in range(0, len(rows), chunk_size):
            yield original.select_rows(np.delete(rows, slice(start, start + chunk_size)))
        chunk_size //= 2
    for feature in range(X.shape[1]) if X.shape[1] > 1 else ():
        yield replace(original, X=np.delete(X, feature, axis=1))
        yield replace(original, X=np.where(np.arange(X.shape[1]) == feature, 0, X))
    if original.sample_weight is not None:
        yield replace(original, sample_weight=np.ones(len(rows)))
    yield replace(original, X=_rank_columns(X))
    yield replace(original, X=np.where(np.isnan(X), 0, X))
    target_ranks = np.unique(y, return_inverse=True)[1].astype(y.dtype)
    for simpler_y in target_ranks, np.minimum(target_ranks, 1):
        yield replace(original, y=simpler_y)


def _rank_columns(X: Floats) -> Floats:
    """Return the rank of each element of `X` among its column's distinct values. NaN stays NaN."""
    ranks = np.column_stack([np.unique(x, return_inverse=True)[1] for x in X.T])
    return np.where(np.isnan(X), np.nan, ranks)
