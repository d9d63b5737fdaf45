"""The joblib task that grows a batch of a forest's trees."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxcart.ensembles.forest.bootstrap import count_draws
from jaxcart.ensembles.members import mark_missing_features
from jaxcart.estimators.tasks import TaskContext
from jaxcart.estimators.trees import apply_pruning
from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.profile import find_missing_features
from jaxcart.runtime.devices import is_accelerator, resolve_devices
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.tree.structure import Tree

_growers_lock = threading.Lock()  # not a field, since a task must be picklable


@dataclass(eq=False)
class ForestTask(TaskContext):
    """Grows a forest's trees. Each batch runs on one thread, and the devices take turns."""

    params: Hyperparameters
    n_draws: int | None  # the size of a bootstrap sample; None for no bootstrap
    balance_classes: bool  # within each bootstrap sample

    @use_kernel_settings()
    def __post_init__(self) -> None:
        is_sampled = self.n_draws is not None
        self._has_missing_values = find_missing_features(self.data.X) if is_sampled else None

    def create_growers(self, n_threads: int = 1) -> None:
        """Fill `growers` in place with one grower per device, unless it is filled already.

        The thread that calls `fit` calls this first, since JAX's default device is thread-local.
        In a worker process the list arrives empty, and the first batch fills it. The trees that
        an accelerator has grown are assembled on `n_threads`.
        """
        X, categorical_mask = self.data.X, self.data.schema.categorical_mask
        with _growers_lock:
            if not self.growers:
                self.growers[:] = [
                    TreeGrower(
                        X,
                        categorical_mask,
                        devices=[device],
                        n_threads=n_threads if is_accelerator(device) else 1,
                        is_reused=True,
                    )
                    for device in resolve_devices(self.template.device, X)
                ]

    def grow_batch(self, batch_index: int, seeds: Sequence[int]) -> list[Tree]:
        """Return one pruned tree for each of `seeds`. `batch_index` selects the device."""
        self.create_growers()
        grower = self.growers[batch_index % len(self.growers)]
        specs = [self._create_tree_spec(seed) for seed in seeds]
        return [
            mark_missing_features(apply_pruning(self.template, tree), self._has_missing_values)
            for tree in grower.grow_trees(specs, n_classes=self.data.n_classes)
        ]

    def _create_tree_spec(self, seed: int) -> TreeSpec:
        """Return the spec of the tree with `seed`. A row's weight is how often it was drawn."""
        data, n_rows = self.data, len(self.data.y)
        if self.n_draws is not None:
            counts = count_draws(seed, n_rows, self.n_draws, data.weight)
            data = replace(data, weight=counts.astype(np.float64))
        if self.balance_classes:
            data = data.apply_class_weight("balanced")
        return TreeSpec(data.y, data.weight, self.params, seed)
