"""Bootstrap samples. A forest stores none: each is a function of its member's seed."""

import threading
from typing import cast

import numpy as np
from numpy.typing import NDArray

from jaxcart.ensembles.base import Floats
from jaxcart.inputs.constraints import is_integer
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.weights import SampleWeight
from jaxcart.protocols import TreeModel, is_forest_member
from jaxcart.runtime.memory import require_memory

BYTES_PER_DRAW = 24  # three 8-byte arrays in `RandomState.choice`


class _ThreadLocalGenerator(threading.local):
    """One generator per thread. Creating one takes 50 times as long as seeding it again."""

    def __init__(self) -> None:
        self.generator = np.random.RandomState(0)


_thread_local = _ThreadLocalGenerator()


def resolve_draw_count(max_samples: int | float | None, data: Dataset) -> int:
    """Return the size of a bootstrap sample of `data` for the parameter `max_samples`.

    A float is a fraction of the total weight, as in scikit-learn, where weight k means k copies of
    a row. Weights with a mean below 1 cannot be counts, so it is then a fraction of the rows.
    """
    if max_samples is None:
        return data.n_nonzero_weight_rows
    n_draws = max_samples
    if not is_integer(max_samples):
        total_weight = 0 if data.weight is None else data.weight.sum()
        n_draws = max(1, max_samples * max(total_weight, data.n_nonzero_weight_rows))
    require_memory(
        BYTES_PER_DRAW * n_draws, f"drawing {n_draws:.3g} rows for max_samples={max_samples}"
    )
    return int(n_draws)


def draw_rows(
    seed: int, n_rows: int, n_draws: int | None, weight: SampleWeight
) -> NDArray[np.intp]:
    """Return `n_draws` indices below `n_rows`, drawn with replacement in proportion to `weight`.

    If `n_draws` is None, there is no bootstrap, and the result is all rows of nonzero weight.
    """
    if n_draws is None:
        return np.arange(n_rows) if weight is None else np.flatnonzero(weight)
    if weight is None:
        return _seed_generator(seed).randint(0, n_rows, n_draws)
    rows, probabilities = _compute_probabilities(weight)
    return _seed_generator(seed).choice(rows, n_draws, p=probabilities)


def count_draws(seed: int, n_rows: int, n_draws: int, weight: SampleWeight) -> NDArray[np.intp]:
    """Return how often `draw_rows` draws each row, for the same arguments.

    With unequal weights, `RandomState.choice` bisects their cumulative sums for each uniform
    number. Sorting both together takes a third of that time, and gives the counts directly.
    """
    rows, probabilities = (None, None) if weight is None else _compute_probabilities(weight)
    if probabilities is None:
        return np.bincount(draw_rows(seed, n_rows, n_draws, weight), minlength=n_rows)
    cdf, generator = probabilities.cumsum(), _seed_generator(seed)
    keys = np.concatenate([cdf / cdf[-1], generator.random_sample(n_draws)]).view(np.uint64)
    # These floats order as their bits do. The lowest bit puts a number after an equal sum.
    keys <<= 1
    keys[len(cdf) :] |= 1
    keys.sort()
    counts = np.zeros(n_rows, np.intp)
    counts[rows] = np.diff(np.flatnonzero(keys & 1 == 0), prepend=-1) - 1
    return counts


def _seed_generator(seed: int) -> np.random.RandomState:
    """Return this thread's generator, restarted from `seed`."""
    _thread_local.generator.seed(seed)
    return _thread_local.generator


def _compute_probabilities(weight: Floats) -> tuple[NDArray[np.intp], Floats | None]:
    """Return the rows of nonzero `weight`, and their probabilities or, if those are equal, None.

    Neither zero weights nor equal ones then change a draw.
    """
    rows = np.flatnonzero(weight > 0)
    probabilities = weight[rows] / weight.sum()
    return rows, probabilities if np.ptp(probabilities) else None


def redraw_member_rows(member: TreeModel) -> NDArray[np.intp]:
    """Return the indices of the rows that a forest's `member` was grown on, with duplicates."""
    if not is_forest_member(member):
        raise ValueError("estimators_ holds a tree that no forest grew, so its sample is unknown.")
    seed = cast(int, member.random_state)  # a forest gives each member an integer
    return draw_rows(seed, member.n_samples_, member.n_draws_, member.draw_weight_)
