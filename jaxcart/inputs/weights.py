"""Reading `sample_weight`, and multiplying it by `class_weight`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.inputs import warn_caller
from jaxcart.inputs.columns import normalize_category
from jaxcart.inputs.targets import as_array, to_finite_floats

SampleWeight = NDArray[np.float64] | None  # None is a weight of 1 for every row
# The `class_weight` parameter: "balanced", a factor by label, or one such mapping per output.
type ClassWeight = str | Mapping[Any, float] | Sequence[Mapping[Any, float]] | None


def read_weights(sample_weight: ArrayLike | None, n_rows: int) -> SampleWeight:
    """Return `sample_weight` as `n_rows` finite, non-negative floats with a positive sum."""
    if sample_weight is None:
        return None
    weight = as_array(sample_weight, "sample_weight")
    if weight.ndim == 0:
        weight = np.full(n_rows, weight)
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), like X; got {weight.shape}.")
    weight = to_finite_floats(weight, "sample_weight")
    if weight.min() < 0:
        raise ValueError(
            f"Negative values in sample_weight are not allowed; row {weight.argmin()} has "
            f"{weight.min()}."
        )
    return check_total_weight(weight, "sample_weight")


def apply_class_weight(
    class_weight: ClassWeight,
    classes: Sequence[NDArray[Any]],
    y: NDArray[np.intp],
    weight: SampleWeight,
) -> SampleWeight:
    """Return each row's `weight` times the `class_weight` of its class in every output.

    `y` has shape (n_rows, n_outputs), and holds indices into each output's `classes`.
    """
    if class_weight is None:
        return weight
    combined = np.ones(len(y)) if weight is None else weight.copy()
    for output, output_weight in enumerate(_list_output_class_weights(class_weight, len(classes))):
        codes, labels = y[:, output], classes[output]
        if output_weight == "balanced":
            factors = _compute_balanced_factors(np.bincount(codes, weight, len(labels)))
        else:
            factors = _read_class_factors(output_weight, labels.tolist())
        with np.errstate(over="ignore"):
            combined *= factors[codes]
    return check_total_weight(combined, "class_weight times sample_weight")


def check_total_weight(weight: NDArray[np.float64], name: str) -> NDArray[np.float64]:
    """Return `weight`. Raises ValueError, naming `name`, if its sum is zero or overflows."""
    with np.errstate(over="ignore"):
        total = weight.sum()
    if total == 0:
        raise ValueError(f"{name} must be positive for at least one row; got zero for every row.")
    if not math.isfinite(total):
        raise ValueError(f"The total of {name} is too large for float64. Scale it down.")
    return weight


def _list_output_class_weights(class_weight: Any, n_outputs: int) -> list[Any]:
    """Return `class_weight` as a list of `n_outputs` entries, each "balanced" or a mapping."""
    if isinstance(class_weight, str):
        return [class_weight] * n_outputs
    output_weights = [class_weight] if isinstance(class_weight, Mapping) else list(class_weight)
    if len(output_weights) != n_outputs or not all(
        isinstance(output_weight, Mapping) for output_weight in output_weights
    ):
        raise ValueError(
            f"class_weight must be 'balanced' or one dict for each of the {n_outputs} outputs; "
            f"got {class_weight!r}."
        )
    return output_weights


def _compute_balanced_factors(totals: NDArray[Any]) -> NDArray[np.float64]:
    """Return the class factors that equalize the nonzero `totals` and preserve their sum."""
    mean_total = totals.sum() / np.count_nonzero(totals)
    return np.divide(mean_total, totals, out=np.zeros(len(totals)), where=totals > 0)


def _read_class_factors(
    factor_by_label: Mapping[Any, Any], labels: list[Any]
) -> NDArray[np.float64]:
    """Return the factor of each of `labels` in `factor_by_label`, or 1 if it is not listed.

    A key that is not in `labels` raises ValueError if it looks like a misspelling of one.
    """
    for label, factor in factor_by_label.items():
        if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
            raise ValueError(
                f"class_weight must be finite and not negative; class {label!r} has {factor!r}."
            )
    unknown = [label for label in factor_by_label if label not in labels]
    unlisted = [label for label in labels if label not in factor_by_label]
    unlisted_by_spelling = {normalize_category(str(label)): label for label in unlisted}
    for label in unknown:
        if (spelling := normalize_category(str(label))) in unlisted_by_spelling:
            raise ValueError(
                f"class_weight names {label!r}, where y holds {unlisted_by_spelling[spelling]!r}."
            )
    if unknown and unlisted:  # no error, since a fold may lack a class
        warn_caller(
            f"class_weight names {unknown}, which y does not hold, and leaves {unlisted} at 1."
        )
    return np.array([factor_by_label.get(label, 1) for label in labels], dtype=np.float64)
