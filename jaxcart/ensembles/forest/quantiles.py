"""A regression forest's stored targets: recording them in `fit`, and reading them for quantiles.

Each member holds its own in `leaf_targets_`, so they follow it through warm starts, pruning and
edits of `estimators_`.
"""

from collections.abc import Sequence
from itertools import batched
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.ensembles.base import ExecutionOptions, Floats
from jaxcart.ensembles.forest.bootstrap import redraw_member_rows
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.floats import is_narrow_float
from jaxcart.inputs.targets import as_array, to_finite_floats
from jaxcart.protocols import ForestMember, copy_with, get_leaf_targets
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.leaf_targets import LeafTargets
from jaxcart.tree.quantile_predictor import QuantilePredictor

# An entry is deleted with its key, which a forest replaces whenever its trees change.
_quantile_predictors: WeakKeyDictionary[EnsemblePredictor, QuantilePredictor] = WeakKeyDictionary()


def add_leaf_targets(
    members: Sequence[ForestMember], data: Dataset, options: ExecutionOptions
) -> list[ForestMember]:
    """Return copies of `members`, which were grown on samples of `data`, with `leaf_targets_`.

    A row has the weight that its tree was grown with: its number of draws, or without a bootstrap
    its sample weight.
    """
    n_rows, row_orders = len(data.y), data.y.T.argsort()

    def collect_targets(task: tuple[ForestMember, NDArray[np.integer]]) -> tuple[LeafTargets, ...]:
        member, leaves = task
        weight = data.weight
        if weight is None or member.n_draws_ is not None:
            weight = np.bincount(redraw_member_rows(member), minlength=n_rows).astype(np.float64)
        in_bag_rows = (order[weight[order] > 0] for order in row_orders)
        return tuple(
            LeafTargets.from_sorted_rows(leaves[rows], y[rows], weight[rows])
            for y, rows in zip(data.y.T, in_bag_rows)
        )

    trees, n_threads = [member.tree_ for member in members], options["n_threads"]
    tasks = zip(members, EnsemblePredictor(trees).iterate_leaves(data.X, **options))
    results: list[tuple[LeafTargets, ...]] = []
    for batch in batched(tasks, n_threads):
        results += map_threads(collect_targets, batch, n_threads)
        if len(results) == len(batch):  # the first batch shows the size of the rest
            n_bytes = sum(targets.nbytes for targets in results[0]) * (len(members) - len(batch))
            require_memory(n_bytes, f"keeping the targets of {len(members):,} trees")
    return [copy_with(member, leaf_targets_=targets) for member, targets in zip(members, results)]


def remove_leaf_targets(member: ForestMember) -> ForestMember:
    """Return `member` if it has no `leaf_targets_`, and otherwise a copy without them."""
    if get_leaf_targets(member) is not None:
        member = copy_with(member)
        del vars(member)["leaf_targets_"]
    return member


def get_quantile_predictor(
    predictor: EnsemblePredictor, members: Sequence[ForestMember]
) -> QuantilePredictor:
    """Return the cached quantile predictor of `members`, whose trees `predictor` holds.

    Raises ValueError if a member has no `leaf_targets_`, or those of another tree.
    """
    leaf_targets = tuple([get_leaf_targets(member) or () for member in members])
    cached = _quantile_predictors.get(predictor)
    if cached is not None and cached.leaf_targets == leaf_targets:
        return cached
    for index, (tree, outputs) in enumerate(zip(predictor.trees, leaf_targets)):
        if not outputs:
            subject = f"tree {index} of estimators_" if any(leaf_targets) else "this forest"
            raise ValueError(
                f"predict_quantiles needs the training targets, and {subject} was fitted without "
                "keeping them. Fit again with store_targets=True."
            )
        leaf_counts = [targets.n_leaves for targets in outputs]
        if leaf_counts != [tree.n_leaves] * tree.n_outputs:
            raise ValueError(
                f"leaf_targets_ of tree {index} of estimators_ must have {tree.n_leaves} leaves "
                f"for each of {tree.n_outputs} outputs, as its tree_ has; got {leaf_counts}."
            )
    cached = _quantile_predictors[predictor] = QuantilePredictor(predictor.trees, leaf_targets)
    return cached


def read_quantiles(quantiles: ArrayLike) -> Floats:
    """Return `quantiles`, a number or a sequence of numbers in [0, 1], as a float64 array."""
    array = as_array(quantiles, "quantiles")
    if array.ndim > 1 or array.size == 0:
        raise ValueError(
            f"quantiles must be a number or a non-empty 1D sequence; got shape {array.shape}."
        )
    values = array.ravel()
    if is_narrow_float(values.dtype):  # a float32 0.1 stands for 0.1, not for 0.10000000149
        values = np.array([float(str(value)) for value in values])
    values = to_finite_floats(values, "quantiles")
    if len(outside := values[(values < 0) | (values > 1)]):
        raise ValueError(f"quantiles must be in [0, 1]; got {outside[0]:g}.")
    return values.reshape(array.shape)
