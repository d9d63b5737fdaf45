"""Constraints on the values of parameters that do not depend on the data."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from types import UnionType
from typing import Any

import numpy as np


class ParameterError(ValueError, TypeError):
    """A parameter has an invalid value or type. Callers may catch ValueError or TypeError."""


@dataclass(frozen=True)
class Constraint:
    """A predicate on a value, and its description. `a | b` allows what either allows."""

    description: str
    is_satisfied_by: Callable[[Any], bool]

    def __or__(self, other: "Constraint") -> "Constraint":
        return Constraint(
            f"{self.description} or {other.description}",
            lambda value: self.is_satisfied_by(value) or other.is_satisfied_by(value),
        )

    def check(self, name: str, value: object, owner: str) -> None:
        """Raise `ParameterError` if `value` is invalid for the parameter `name` of `owner`."""
        if not self.is_satisfied_by(value):
            raise ParameterError(
                f"The {name!r} parameter of {owner} must be {self.description}. "
                f"Got {value!r} instead."
            )


def is_integer(value: object) -> bool:
    """Return whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def allow_integer(low: int) -> Constraint:
    """Return a constraint that allows an integer of at least `low`."""
    return Constraint(f"an int of at least {low}", lambda value: is_integer(value) and value >= low)


def allow_number(low: float, high: float = math.inf, brackets: str = "[]") -> Constraint:
    """Return a constraint that allows an integer or a float between `low` and `high`.

    `brackets` is the interval notation of the bounds: "[)" includes `low` and excludes `high`.
    """

    def is_in_range(value: Any) -> bool:
        if not isinstance(value, float | Real) or isinstance(value, bool):
            return False
        x = float(value)
        return low < x < high or (x, brackets[0]) == (low, "[") or (x, brackets[1]) == (high, "]")

    return Constraint(f"a number in {brackets[0]}{low}, {high}{brackets[1]}", is_in_range)


def allow_fraction(brackets: str) -> Constraint:
    """Return a constraint that allows a float between 0 and 1, with the bounds in `brackets`.

    It rejects integers, which such parameters interpret as counts.
    """
    interval = allow_number(0, 1, brackets)
    return Constraint(
        f"a float in {brackets[0]}0, 1{brackets[1]}",
        lambda value: not is_integer(value) and interval.is_satisfied_by(value),
    )


def allow_options(options: Collection[str]) -> Constraint:
    """Return a constraint that allows the strings in `options`."""
    return Constraint(
        " or ".join(map(repr, sorted(options))),
        lambda value: isinstance(value, str) and value in options,
    )


def allow_instance(types: type | UnionType, description: str) -> Constraint:
    """Return a constraint that allows instances of `types`, called `description` in errors."""
    return Constraint(description, lambda value: isinstance(value, types))


NONE = Constraint("None", lambda value: value is None)
BOOLEAN = allow_instance(bool | np.bool_, "a bool")
SEED = Constraint("an int in [0, 2**32)", lambda value: is_integer(value) and 0 <= value < 2**32)
CLASS_WEIGHT = (
    NONE | allow_options(["balanced"]) | allow_instance(Mapping | list, "a dict or a list of dicts")
)

RUNTIME_CONSTRAINTS = {
    "n_jobs": NONE | Constraint("an int other than 0", lambda n: is_integer(n) and n != 0),
    "random_state": NONE | SEED | allow_instance(np.random.RandomState, "a numpy RandomState"),
    "verbose": allow_integer(0) | BOOLEAN,
}

# categorical_features and monotonic_cst are checked against the data, and device against JAX.
TREE_CONSTRAINTS = {
    **RUNTIME_CONSTRAINTS,
    "splitter": allow_options(["best", "random"]),
    "max_depth": NONE | allow_integer(1),
    "min_samples_split": allow_integer(2) | allow_fraction("(]"),
    "min_samples_leaf": allow_integer(1) | allow_fraction("()"),
    "min_weight_fraction_leaf": allow_number(0, 0.5),
    "max_features": NONE
    | allow_integer(1)
    | allow_fraction("(]")
    | allow_options(["sqrt", "log2"]),
    "max_leaf_nodes": NONE | allow_integer(2),
    "min_impurity_decrease": allow_number(0),
    "ccp_alpha": allow_number(0),
}
