"""Sums of squares of data that arrives in batches."""

from typing import Self

import jax
from numpy.typing import ArrayLike

from jaxcart.docstrings import inherit_docstring
from jaxcart.metrics.axes import compute_moments_along_axis
from jaxcart.metrics.dispatch import get_default_float, run_metric
from jaxcart.metrics.moments import Moments, merge_moments
from jaxcart.metrics.scores import sums_of_squares
from jaxcart.metrics.summary import SumsOfSquares, finalize_result
from jaxcart.metrics.validation import (
    Conditions,
    check_conditions,
    convert_arguments,
    create_finite_condition,
)
from jaxcart.runtime.arrays import AnyArray


@inherit_docstring(sums_of_squares)
class R2Accumulator:
    """Compute ``sums_of_squares`` over a stream of batches, without storing the batches.

    SST is the total, SSE the explained and SSR the residual sum of squares. The state is a few
    numbers per model. It can be pickled, so that workers' accumulators can be merged.

    Parameters
    ----------
    axis : int
        The axis of each batch that holds the samples.

    Examples
    --------
    >>> from jaxcart import R2Accumulator
    >>> first = R2Accumulator().update([1, 2], [1, 2])
    >>> second = R2Accumulator().update([3, 4], [3, 5])
    >>> float(first.merge(second).result().r2)
    0.8
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis
        self._moments: Moments | None = None

    def __getstate__(self) -> dict[str, object]:
        # Unpickling JAX arrays would cast them to float32 if x64 is off, so NumPy's are stored.
        return {**vars(self), "_moments": jax.device_get(self._moments)}

    def update(
        self, y_true: ArrayLike, y_pred: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add a batch, and return this accumulator. If this raises, the state is unchanged."""
        arrays = convert_arguments(
            self.axis, y_true=y_true, y_pred=y_pred, sample_weight=sample_weight
        )
        moments, conditions = run_metric(_compute_batch_moments, arrays, axis=self.axis)
        check_conditions(conditions, arrays, self.axis)
        return self._add_moments(moments)

    def merge(self, other: "R2Accumulator") -> Self:
        """Add all the batches of ``other``, which is unchanged, and return this accumulator.

        Parameters
        ----------
        other : R2Accumulator
            An accumulator of other samples, for the same models.
        """
        if not isinstance(other, R2Accumulator):
            raise TypeError(f"other must be an R2Accumulator; got {type(other).__name__}.")
        return self if other._moments is None else self._add_moments(other._moments)

    def result(
        self, *, baseline: ArrayLike | None = None, n_features: ArrayLike | None = None
    ) -> SumsOfSquares:
        """Return the :class:`SumsOfSquares` of all the batches so far."""
        if self._moments is None:
            raise ValueError("The accumulator is empty: call update first.")
        arrays = convert_arguments(self.axis, baseline=baseline, n_features=n_features)
        operands = {"moments": self._moments, **arrays}
        sums, conditions = run_metric(finalize_result, operands, dtype=get_default_float())
        check_conditions(conditions, arrays, self.axis)
        return sums

    def _add_moments(self, moments: Moments) -> Self:
        """Merge `moments` into the state, and return this accumulator."""
        if self._moments is not None:
            if moments.ssr.shape != self._moments.ssr.shape:
                raise ValueError(
                    f"The batch scores models of shape {moments.ssr.shape}, but the accumulator "
                    f"holds {self._moments.ssr.shape}."
                )
            moments = run_metric(merge_moments, {"a": self._moments, "b": moments})
        self._moments = moments
        return self


def _compute_batch_moments(axis: int, **samples: AnyArray) -> tuple[Moments, Conditions]:
    """Return the moments of `samples` along `axis`, and their condition. The weight may be 0."""
    moments = compute_moments_along_axis(samples, axis, with_sse_direct=True)
    return moments, create_finite_condition(moments)
