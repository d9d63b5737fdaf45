"""A sorting splitter computes the best gain twice, and a compiler may round the two differently."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from jaxcart import DecisionTreeRegressor
from jaxcart.growth import grower
from jaxcart.growth.strategy import override_strategy
from jaxcart.kernels.growth import steps
from jaxcart.kernels.splitters import PresortedSplitter
from jaxcart.kernels.splitters.sorting import select_split
from tests.oracle import assert_same_tree

rng = np.random.default_rng(0)
X, Y = rng.random((60, 3)), rng.random(60)


def fit_with_perturbed_rescan(perturb_gain):
    """Return a tree for which `perturb_gain` was applied to every gain of the second scan."""
    scan_thresholds, grow_levels = select_split.scan_thresholds, steps.grow_levels

    class UncachedSplitter(PresortedSplitter):
        """A new static argument, so that the patched kernel is traced and never reused."""

    def grow_uncached(config, *args):
        return grow_levels(replace(config, splitter=UncachedSplitter()), *args)

    def scan_perturbed(node, scratch, feature, missing_go_to_left, objective, **options):
        def perturb_objective(position, gain):
            return objective(position, perturb_gain(gain))

        return scan_thresholds(
            node, scratch, feature, missing_go_to_left, perturb_objective, **options
        )

    with (
        override_strategy(splitter="presorted", driver="levelwise"),
        patch.object(grower, "precompile_kernels"),
        patch.object(steps, "grow_levels", grow_uncached),
        patch.object(select_split, "scan_thresholds", side_effect=scan_perturbed) as rescan,
    ):
        tree = DecisionTreeRegressor(max_depth=3, device="cpu").fit(X, Y).tree_
    rescan.assert_called()
    return tree


def test_rescan_below_best_gain_selects_closest_split():
    expected = DecisionTreeRegressor(max_depth=3).fit(X, Y).tree_
    actual = fit_with_perturbed_rescan(lambda gain: gain * (1 - 1e-9))
    assert_same_tree(actual, expected, ignored_fields=["impurity", "impurity_decrease"])


def test_rescan_without_allowed_split_raises():
    with pytest.raises(RuntimeError, match="could not be found again"):
        fit_with_perturbed_rescan(lambda gain: gain - np.inf)
