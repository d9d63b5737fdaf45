"""The cost of every split of a root node, for `split_impurities`."""

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.assemble import compute_threshold
from jaxcart.growth.drivers import LevelwiseDriver
from jaxcart.growth.targets import TargetBatch
from jaxcart.growth.transfer import fetch_prefix
from jaxcart.runtime.arrays import AnyArray


def evaluate_root_splits(
    X: AnyArray, weight: NDArray[np.float64] | None, targets: TargetBatch, driver: LevelwiseDriver
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the thresholds and the costs J(k, t) of the root, with shape (feature, position).

    Position `i` lies after the `i`-th smallest value among the rows of `X` with nonzero `weight`.
    J is the weighted mean impurity of the two children, and is inf between equal values. `driver`
    must be new, and use the presorted splitter on `targets`.
    """
    matrix = np.asarray(X, np.float64)
    sorted_values = np.sort((matrix if weight is None else matrix[weight > 0]).T)
    low, high = sorted_values[:, :-1], sorted_values[:, 1:]
    driver.add_levels(1, np.zeros(()))
    impurity = np.asarray(fetch_prefix(driver.state.nodes.statistics.impurity, 1))[0]
    if driver.counts.n_frontier_nodes:
        decreases = driver.compute_root_decreases()[:, : low.shape[1]]
    else:  # the root is pure, so the kernels did not search it, and no split changes anything
        decreases = np.where((low < high) | (np.isnan(high) > np.isnan(low)), 0, -np.inf)
    costs = np.where(decreases > -np.inf, (impurity - decreases).clip(0, impurity), np.inf)
    return compute_threshold(low, high), targets.unscale_impurity(costs, 0)
