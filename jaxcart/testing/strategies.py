"""hypothesis strategies for small training sets with many edge cases.

hypothesis draws the sizes and each column's set of values, and a seeded generator draws the
elements. A failing example therefore shrinks to few rows and simple sets of values. Each size may
be an integer or a strategy for integers.

>>> from hypothesis import given
>>> @given(problems(gaps=True))
... def test_shapes(problem):
...     assert len(problem.X) == len(problem.y) and np.isnan(problem.X).any()
>>> test_shapes()
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    error.add_note("Install it with: pip install hypothesis")
    raise

from jaxcart.docstrings import inherit_docstring

__all__ = ["Problem", "parameters", "problems", "tables", "targets", "weights"]

Size = int | st.SearchStrategy[int]
ValueSets = Sequence[ArrayLike]

_MAX_FLOAT, _MIN_FLOAT = np.finfo(float).max, np.finfo(float).smallest_subnormal
FEATURE_VALUES: ValueSets = [
    [0.0, 1.0],
    [7.0],
    np.arange(4.0),
    np.arange(-20.0, 20.0),
    np.linspace(-1, 1, 37) ** 3,
    [-np.inf, -_MAX_FLOAT, -1e308, -1.0, 3e38, 1e308, _MAX_FLOAT, np.inf],
    [-np.inf, np.inf],
    np.array([-2, -1, -0.0, 0, 1, 2, 5, 2**52]) * _MIN_FLOAT,
    [-(2.0**-149), -0.0, 0.0, 2.0**-149, 2.0**-148, np.inf],  # subnormal in float32
    1 + np.arange(6) * 2.0**-52,
    -1.7e9 - np.arange(6) * 2.0**-22,
]
CATEGORY_VALUES: ValueSets = [np.arange(n) for n in (2, 3, 4, 5)]
TARGET_VALUES: ValueSets = [
    np.arange(2.0),
    np.arange(5.0),
    np.arange(1, 9) / 10,
    np.arange(30.0) ** 2 / 7,
    1e13 + np.arange(4.0),
    1e-90 * np.arange(4.0),
    [0.0, 1e-9, 3e-9, 1.0, 2.0, 1e9],
]
# The first two values of each kind are always drawn, so that the weights span its range.
WEIGHT_VALUES: dict[str, list[float]] = {
    "whole": [2, 1, 0, 1, 3, 4],
    "fractional": [0.1, 0.7, 0.0, 0.1, 0.2, 0.3, 1 / 3, 2.5],
    "wide": [1e-6, 1e6, 0.0, 3e-6, 0.1, 0.3, 1e6],
    "extreme": [1e-30, 1e30, 0.0, 1e-30, 3e-30, 1e-13, 0.1, 0.3, 1e30],
}
ROW_COUNTS, FEATURE_COUNTS = st.integers(5, 20), st.integers(1, 4)


def _draw_size(draw: st.DrawFn, size: Size, name: str) -> int:
    """Return the integer that `size`, the argument called `name`, is or draws."""
    count = draw(size) if isinstance(size, st.SearchStrategy) else size
    if count < 1:
        raise ValueError(f"{name} must be at least 1; got {count}.")
    return count


def _draw_generator(draw: st.DrawFn, stream_index: int) -> np.random.Generator:
    """Return a generator with a drawn seed.

    hypothesis often repeats a seed, so `stream_index` keeps the arrays of an example independent.
    """
    return np.random.default_rng([stream_index, draw(st.integers(0, 2**32))])


def _draw_value_set(draw: st.DrawFn, value_sets: ValueSets) -> np.ndarray:
    """Return one of `value_sets`. The choice shrinks towards the first."""
    return np.asarray(value_sets[draw(st.integers(0, len(value_sets) - 1))])


@st.composite
def tables(
    draw: st.DrawFn,
    rows: Size = ROW_COUNTS,
    features: Size = FEATURE_COUNTS,
    *,
    gaps: bool = False,
    categorical: Sequence[int] = (),
    values: ValueSets = FEATURE_VALUES,
) -> NDArray[np.float64]:
    """Return a strategy for float64 matrices with many tied values.

    Parameters
    ----------
    rows, features : int or a strategy for one
        The number of rows, and of columns.
    gaps : bool
        Whether each matrix has at least one missing value (NaN).
    categorical : collection of int
        The indices of the columns that hold category codes from 0 to 4.
    values : sequence of sets of numbers
        Each other column is drawn from one set. By default they include a constant,
        adjacent floats, large offsets, subnormals, both zeros, the largest floats and ±inf.

    Examples
    --------
    >>> from jaxcart.testing.strategies import tables
    >>> incomplete = tables(rows=10, features=3, gaps=True, categorical=[0])
    """
    rng, n_rows = _draw_generator(draw, 0), _draw_size(draw, rows, "rows")
    n_features = max([_draw_size(draw, features, "features"), *(k + 1 for k in categorical)])
    value_sets = [
        _draw_value_set(draw, CATEGORY_VALUES if k in categorical else values)
        for k in range(n_features)
    ]
    X = np.column_stack([rng.choice(column, n_rows) for column in value_sets]).astype(float)
    if gaps:
        X[rng.random(X.shape) < rng.choice([0, 0.1, 0.3, 0.9], n_features)] = np.nan
        X[rng.integers(n_rows), rng.integers(n_features)] = np.nan
    return X


@inherit_docstring(tables)
@st.composite
def targets(
    draw: st.DrawFn,
    rows: Size = ROW_COUNTS,
    *,
    n_classes: int | Sequence[int] | None = None,
    outputs: int | None = None,
    non_negative: bool = False,
    values: ValueSets = TARGET_VALUES,
) -> np.ndarray:
    """Return a strategy for targets of shape (rows,) or, for several outputs, (rows, outputs).

    Parameters
    ----------
    n_classes : int, one for each output, or None
        Draw class codes; each occurs once in the first rows. None draws numbers.
    outputs : int or None
        The number of outputs.
    non_negative : bool
        Draw no negative target, and a positive one in the first row, as Poisson loss requires.
    values : sequence of sets of numbers
        Each output is drawn from one set, or from its negation. By default they include ties,
        an offset of 1e13, a scale of 1e-90 and a range of 1e18.

    Examples
    --------
    >>> from jaxcart.testing.strategies import targets
    >>> labels, counts = targets(10, n_classes=3), targets(10, non_negative=True)
    """
    rng, n_rows = _draw_generator(draw, 1), _draw_size(draw, rows, "rows")
    if n_classes is None:
        value_sets = [_draw_value_set(draw, values) for _ in range(outputs or 1)]
        y = np.column_stack([rng.choice(output, n_rows) for output in value_sets]).astype(float)
        if non_negative:
            y[0] = np.where(y.any(axis=0), y.max(axis=0), 1)
        elif draw(st.booleans()):
            y = -y
    else:
        class_counts = np.broadcast_to(n_classes, outputs or np.size(n_classes))
        y = np.column_stack([rng.choice(n, n_rows, p=rng.dirichlet([2] * n)) for n in class_counts])
        y[: class_counts.max()] = np.arange(min(n_rows, class_counts.max()))[:, None] % class_counts
    return y if outputs or isinstance(n_classes, Sequence) else y[:, 0]


@inherit_docstring(tables)
@st.composite
def weights(draw: st.DrawFn, rows: Size = ROW_COUNTS, kind: str = "any") -> NDArray[np.float64]:
    """Return a strategy for sample weights. Any weight but the first two may be 0.

    Parameters
    ----------
    kind : str
        "whole" (integers), "fractional", "wide" (1e-6 to 1e6), "extreme" (1e-30 to 1e30) or "any".

    Examples
    --------
    >>> from jaxcart.testing.strategies import weights
    >>> counts = weights(10, "whole")
    """
    if kind not in ("any", *WEIGHT_VALUES):
        raise ValueError(f"kind must be 'any' or one of {[*WEIGHT_VALUES]}; got {kind!r}.")
    values = WEIGHT_VALUES[draw(st.sampled_from([*WEIGHT_VALUES])) if kind == "any" else kind]
    n_rows = _draw_size(draw, rows, "rows")
    return np.append(values[:2], _draw_generator(draw, 2).choice(values, n_rows))[:n_rows].astype(
        float
    )


def parameters() -> st.SearchStrategy[dict[str, Any]]:
    """Return a strategy for dicts of limits on growth that small data sets reach, often exactly.

    The keys are any subset of ``max_depth``, ``min_samples_split``, ``min_samples_leaf``,
    ``min_weight_fraction_leaf`` and ``min_impurity_decrease``.

    Examples
    --------
    >>> from jaxcart.testing.strategies import parameters
    >>> with_pruning = parameters().map(lambda limits: {**limits, "ccp_alpha": 0.01})
    """
    limits: dict[str, st.SearchStrategy[Any]] = {
        "max_depth": st.integers(1, 5),
        "min_samples_split": st.integers(2, 6),
        "min_samples_leaf": st.integers(1, 3),
        "min_weight_fraction_leaf": st.sampled_from([1e-20, 0.05, 0.1, 0.125, 0.2, 1 / 3, 0.5]),
        "min_impurity_decrease": st.sampled_from([1e-25, 0.01, 1 / 24, 0.125]),
    }
    return st.builds(dict) | st.fixed_dictionaries({}, optional=limits)


class Problem(NamedTuple):
    """Arguments for ``estimator(**parameters).fit(X, y, sample_weight)``, as `problems` draws them.

    Attributes
    ----------
    X, y, sample_weight : arrays
        The arguments of ``fit``. The weights may be None.
    parameters : dict
        The arguments of the constructor.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxcart.testing.strategies import Problem
    >>> X, y, sample_weight, limits = Problem(np.eye(2), np.arange(2), None, {"max_depth": 1})
    """

    X: NDArray[np.float64]
    y: np.ndarray
    sample_weight: NDArray[np.float64] | None
    parameters: dict[str, Any]


@inherit_docstring(tables)
@st.composite
def problems(
    draw: st.DrawFn,
    rows: Size = ROW_COUNTS,
    features: Size = FEATURE_COUNTS,
    *,
    gaps: bool = False,
    categories: bool = False,
    weighted: str | None = None,
    limits: st.SearchStrategy[dict[str, Any]] | None = None,
    **target_options: Any,
) -> Problem:
    """Return a strategy for a `Problem` whose fields are consistent, with shuffled rows.

    Parameters
    ----------
    categories : bool
        Whether at least one column is categorical. ``parameters`` then lists them.
    weighted : str or None
        The ``kind`` of `weights`, or None for no weights.
    limits : strategy for dicts, or None
        Replaces `parameters`.
    target_options : further keywords
        Passed to `targets`, such as ``n_classes``.

    Examples
    --------
    >>> from jaxcart.testing.strategies import problems
    >>> irregular = problems(n_classes=3, gaps=True, categories=True, weighted="any")
    """
    rng = _draw_generator(draw, 3)
    n_rows, n_features = _draw_size(draw, rows, "rows"), _draw_size(draw, features, "features")
    keywords = dict(draw(parameters() if limits is None else limits))
    is_categorical = categories & (rng.random(n_features) < 0.5)
    if categories:
        is_categorical[rng.integers(n_features)] = True
        keywords["categorical_features"] = is_categorical
    categorical = np.flatnonzero(is_categorical).tolist()
    X = draw(tables(n_rows, n_features, gaps=gaps, categorical=categorical))
    y, order = draw(targets(n_rows, **target_options)), rng.permutation(n_rows)
    weight = draw(weights(n_rows, weighted))[order] if weighted else None
    return Problem(X, y[order], weight, keywords)
