"""`check_criterion`: search for targets on which a user's criterion is not a valid impurity."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.inputs.constraints import NONE, allow_integer
from jaxcart.kernels.criteria import Criterion
from jaxcart.testing.audit_case import Floats
from jaxcart.testing.oracle.custom_criteria import HostCriterion, get_host_criterion

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

# A difference in impurity below either tolerance counts as a rounding error.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-9, 1e-12
WEIGHT_VALUES = 1.0, 2.0, 3.0, 0.1, 0.7, 1e-3, 1e3
WEIGHT_FACTORS = 0.3, 7e20, 1e-20 / 7
MAX_ROWS = 12


def check_criterion(
    criterion: Criterion,
    targets: "SearchStrategy[ArrayLike] | None" = None,
    *,
    n_classes: int | None = None,
    max_examples: int = 300,
) -> None:
    """Search for a node on which a criterion lacks a property of an impurity.

    An impurity is finite, non-negative, zero on a pure node, and independent of the row order and
    of the weights' scale, and no split raises it. Differences below 1e-9 of the impurity, or below
    1e-12, count as rounding errors. The search is seeded, and needs hypothesis.

    Parameters
    ----------
    criterion : Criterion
        The criterion to check.
    targets : hypothesis strategy or None
        The criterion's domain: a strategy for one target, or for a vector of them. None is
        ``strategies.targets()``, which has both signs, ties, large offsets and tiny scales.
    n_classes : int or None
        The number of classes, for a classifier's criterion. The targets are then class codes.
    max_examples : int
        The number of nodes to try.

    Raises
    ------
    AssertionError
        If a property fails. The message names each one, with a shrunk counter-example.

    Examples
    --------
    >>> from jaxcart import Criterion
    >>> from jaxcart.testing import check_criterion
    >>> gini = Criterion(lambda y, centre: (y,), lambda averages, _: 1 - (averages[0] ** 2).sum())
    >>> check_criterion(gini, n_classes=3, max_examples=20)
    """
    # These modules need hypothesis, which is optional.
    from jaxcart.testing import strategies
    from jaxcart.testing.counterexamples import find_minimal_failure, st

    if not isinstance(criterion, Criterion):
        raise TypeError(f"criterion must be a jaxcart.Criterion; got {criterion!r}.")
    (NONE | allow_integer(1)).check("n_classes", n_classes, "check_criterion")
    allow_integer(1).check("max_examples", max_examples, "check_criterion")
    if targets is None:
        default_targets = strategies.targets(st.integers(1, MAX_ROWS))
        targets = st.integers(0, n_classes - 1) if n_classes else default_targets
    elif not isinstance(targets, st.SearchStrategy):
        raise TypeError(f"targets must be a hypothesis strategy; got {targets!r}.")
    host_criterion = get_host_criterion(criterion, n_classes)

    @st.composite
    def nodes(draw: st.DrawFn) -> _ExampleNode:
        first = np.asarray(draw(targets))
        others = [] if first.ndim else draw(st.lists(targets, max_size=MAX_ROWS - 1))
        y = np.ravel([first, *others])
        if not (np.isin(y, np.arange(n_classes)) if n_classes else np.isfinite(y)).all():
            expected = f"class codes below {n_classes}" if n_classes else "finite numbers"
            raise ValueError(f"targets must draw {expected}; got {y.tolist()}.")
        weight = np.array([draw(st.sampled_from(WEIGHT_VALUES)) for _ in y])
        return _ExampleNode(host_criterion, y, weight)

    failures: dict[str, str] = {}

    def find_new_failures(node: _ExampleNode) -> dict[str, str]:
        return {name: text for name, text in node.find_failures().items() if name not in failures}

    examples = nodes().filter(lambda node: len(node.y))
    while new_failures := find_minimal_failure(examples, find_new_failures, max_examples):
        failures |= new_failures
    if failures:
        raise AssertionError("\n".join(f"{name}: {text}" for name, text in failures.items()))


@dataclass
class _ExampleNode:
    """The targets `y` and the `weight` of a node on which `criterion` is tested."""

    criterion: HostCriterion
    y: np.ndarray
    weight: Floats

    def find_failures(self) -> dict[str, str]:
        """Return a message for each property that fails on this node, by the property's name."""
        failures: dict[str, str] = {}
        example = f"y={self.y.tolist()}, weights={self.weight.tolist()}"
        with np.errstate(all="ignore"):
            for name, message in self._iterate_failures():
                failures.setdefault(name, f"{example}: {message}")
        return failures

    def _compute_impurity(
        self, y: np.ndarray, weight: Floats, centre: Floats | None = None
    ) -> float:
        """Return the impurity of `y` about `centre`, which by default is its mean.

        The sums are plain and in row order, to expose a formula that amplifies rounding errors.
        """
        centre = self._compute_mean(y, weight) if centre is None else centre
        statistics = self.criterion.compute_statistics(self.criterion.encode_targets(y), centre)
        averages = (weight[:, None] * statistics).cumsum(axis=0)[-1:] / weight.cumsum()[-1]
        return float(self.criterion.compute_impurity(averages, centre)[0])

    def _compute_mean(self, y: np.ndarray, weight: Floats) -> Floats:
        """Return the weighted mean of the encoded `y`, summed about its heaviest row."""
        encoded = self.criterion.encode_targets(y)
        origin = encoded[weight.argmax()]
        return origin + weight / weight.sum() @ (encoded - origin)

    def _iterate_failures(self) -> Iterator[tuple[str, str]]:
        """Yield the name of a property and a message for each failed test."""
        y, weight = self.y, self.weight
        impurity = self._compute_impurity(y, weight)
        if not np.isfinite(impurity):
            yield "finite", f"the impurity is {impurity}"
            return
        tolerance = RELATIVE_TOLERANCE * abs(impurity) + ABSOLUTE_TOLERANCE
        if impurity < -tolerance:
            yield "not negative", f"the impurity is {impurity}"
        if (y == y[0]).all() and abs(impurity) > tolerance:
            yield "zero on a pure node", f"the impurity is {impurity}"
        for order in y.argsort(kind="stable"), np.arange(len(y))[::-1]:
            reordered = self._compute_impurity(y[order], weight[order])
            if abs(reordered - impurity) > tolerance:
                message = f"the impurity is {impurity}, but {reordered} in order {order.tolist()}"
                yield "free of row order", message
        for factor in WEIGHT_FACTORS:
            scaled = self._compute_impurity(y, weight * factor)
            if abs(scaled - impurity) > tolerance:
                message = f"the impurity is {impurity}, but {scaled} with weights times {factor}"
                yield "free of the weights' scale", message
        # The split search uses the parent's centre. As nodes, the children then use their own.
        for left_count in range(1, len(y)):
            for centre in None, self._compute_mean(y, weight):
                children = (
                    sum(
                        weight[side].sum() * self._compute_impurity(y[side], weight[side], centre)
                        for side in (slice(left_count), slice(left_count, None))
                    )
                    / weight.sum()
                )
                split = f"when the first {left_count} rows go left"
                if not np.isfinite(children):
                    yield "finite", f"the children's impurity is {children} {split}"
                elif children > impurity + tolerance:
                    message = f"the impurity rises from {impurity} to {children} {split}"
                    yield "no split raises it", message
