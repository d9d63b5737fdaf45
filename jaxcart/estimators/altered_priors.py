"""Growing a classification tree under a loss matrix, by the altered priors of Breiman et al.

The tree grows with each class weighted by the sum of its row of the matrix. Its impurities stay
those of the altered weights. Its values and node weights are then restored to those of the data.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.weights import check_total_weight
from jaxcart.tree.structure import Tree

type _Floats = NDArray[np.float64]


def _compute_class_factors(loss_matrix: _Floats) -> _Floats:
    """Return the factor on each class's weight: the sum of its row of `loss_matrix`."""
    return loss_matrix.sum(axis=1) if len(loss_matrix) > 1 else np.ones(1)


@np.errstate(over="ignore")
def alter_priors(data: Dataset, loss_matrix: _Floats) -> Dataset:
    """Return `data` with each row's weight multiplied by its class's total in `loss_matrix`."""
    weight = _compute_class_factors(loss_matrix)[data.y[:, 0]]
    if data.weight is not None:
        weight *= data.weight
    return replace(data, weight=check_total_weight(weight, "loss_matrix times sample_weight"))


def restore_priors(
    tree: Tree, data: Dataset, leaves: NDArray[np.intp], loss_matrix: _Floats, may_be_clipped: bool
) -> Tree:
    """Return `tree`, which grew on `alter_priors(data, loss_matrix)`, with the weights of `data`.

    `leaves` has the leaf of each row. If `may_be_clipped`, monotonic bounds apply to the values,
    which are then converted and not recounted.
    """
    class_weights = _sum_class_weights(tree, data, leaves)
    fractions = class_weights
    if may_be_clipped:
        factors = _compute_class_factors(loss_matrix)
        fractions = tree.value[:, 0] * (factors.min() / factors)
    return replace(
        tree,
        value=(fractions / fractions.sum(axis=1, keepdims=True))[:, None],
        weighted_n_node_samples=class_weights.sum(axis=1),
        loss_matrix=loss_matrix,
    )


def _sum_class_weights(tree: Tree, data: Dataset, leaves: NDArray[np.intp]) -> _Floats:
    """Return the (node, class) weights of the rows of `data`, which end in `leaves` of `tree`."""
    n_classes, weight = tree.max_n_classes, data.weight
    cells = leaves * n_classes + data.y[:, 0]
    sums: NDArray[np.float64] = np.zeros(tree.node_count * n_classes)
    if weight is None:
        sums += np.bincount(cells, minlength=len(sums))
    else:  # in ascending order, so that the rounding does not depend on the order of the rows
        order = np.lexsort((weight, cells))
        order = order[weight[order] > 0]
        distinct_cells, starts = np.unique(cells[order], return_index=True)
        sums[distinct_cells] = np.add.reduceat(weight[order], starts)
    sums = sums.reshape(-1, n_classes)
    splits = np.flatnonzero(~tree.is_leaf)
    splits = splits[tree.depth[splits].argsort()]
    for level in reversed(np.split(splits, np.bincount(tree.depth[splits]).cumsum())):
        sums[level] = sums[level + 1] + sums[tree.children_right[level]]
    return sums
