"""A driver that divides each level's histogram search among threads, by features.

A thread that lacks the best feature would know only a low gain, and its bounds would exclude few
bins. So the threads search a level up to three times:

1. Each builds its features' histograms, and evaluates the splits between bins.
2. Each starts again from the best gain of all threads, and also searches within bins. Its pool
   still has the histograms of the large nodes.
3. Where the best splits of several threads may tie, one thread searches all features exactly.

The rows are then partitioned once, on one thread.
"""

from itertools import pairwise
from typing import cast

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxcart.growth.drivers import LevelwiseDriver
from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.kernels.growth import steps
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.splitters.histogram.state import (
    BYTES_PER_WORD,
    N_BINS,
    BestBinnedSplit,
    BinnedFeatures,
    SearchRequest,
)
from jaxcart.kernels.splitters.interface import KernelConfig, WorkspaceSizes
from jaxcart.kernels.state import FeatureBlock
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.threads import map_threads


class DividedSearchDriver(LevelwiseDriver):
    """Grows one tree with `HistogramSplitter` on `block`, and searches it on `n_threads`."""

    def __init__(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        inputs: GrowthInputs,
        block: PreparedBlock,
        n_threads: int,
    ) -> None:
        super().__init__(config, sizes, inputs, [block] * n_threads)
        self._n_features = int(block.features.n_features)
        n_words = -(-self._n_features // BYTES_PER_WORD)
        starts = [n_words * index // n_threads * BYTES_PER_WORD for index in range(n_threads)]
        self._feature_ranges = [range(*ends) for ends in pairwise([*starts, self._n_features])]

    def _add_multi_block_level(self, min_decrease: AnyArray) -> None:
        """Add one level, and split its frontier."""
        config, features = self.config, self.blocks[0].features
        self.state = steps.compute_node_statistics(
            config, (features.monotonic, min_decrease), self.state
        )
        if int(self.state.counts.n_frontier_nodes):
            self.state, self._workspaces[0] = steps.apply_splits(
                config,
                (features, [self._find_best_splits()], min_decrease),
                (self.state, self._workspaces[0]),
            )

    def _find_best_splits(self) -> BestBinnedSplit:
        """Return the best split of each frontier node over all features, in NumPy arrays."""
        nodes = np.arange(len(self.state.frontier.node))

        def search_concurrently(
            min_gains: NDArray[np.float64], within_bins: bool
        ) -> BestBinnedSplit:
            """Return the threads' results, with shape (thread, frontier node)."""

            def search_range(index: int) -> BestBinnedSplit:
                return self._search_features(
                    index, self._feature_ranges[index], min_gains, within_bins, True
                )

            results = map_threads(search_range, range(len(self.blocks)), len(self.blocks))
            return jax.tree.map(lambda *arrays: np.stack(arrays), *results)

        results = search_concurrently(np.full(len(nodes), np.finfo(float).min), False)
        results = search_concurrently(np.max(results.selected.min_gain, axis=0), True)
        min_gains = np.max(results.selected.min_gain, axis=0)
        max_gains = np.where(results.gain == np.inf, results.selected.gain, results.gain)
        winners = max_gains.argmax(axis=0)
        best: BestBinnedSplit = jax.tree.map(lambda array: array[winners, nodes], results)

        may_tie = (max_gains >= min_gains).sum(axis=0) > 1
        may_tie[int(self.state.counts.n_frontier_nodes) :] = False
        if may_tie.any():
            min_gains[~may_tie] = np.inf
            exact = self._search_features(0, range(self._n_features), min_gains, True, False)
            for array, exact_array in zip(jax.tree.leaves(best), jax.tree.leaves(exact)):
                array[may_tie] = exact_array[may_tie]
        return best

    def _search_features(
        self,
        thread_index: int,
        feature_range: range,
        min_gains: NDArray[np.float64],
        within_bins: bool,
        may_reuse: bool,
    ) -> BestBinnedSplit:
        """Search `feature_range` with the buffers of `thread_index`, and return its results.

        The last three arguments are those of `SearchRequest`.
        """
        features: FeatureBlock[BinnedFeatures] = self.blocks[0].features
        is_16bit = np.asarray(features.tables.code_mask) >= N_BINS
        starts, stops = (
            np.bincount(is_16bit[:end], minlength=2)
            for end in (feature_range.start, feature_range.stop)
        )
        starts -= starts % [BYTES_PER_WORD, BYTES_PER_WORD // 2]
        request = SearchRequest._make(
            (starts, stops, min_gains, *np.array([within_bins, may_reuse]))
        )
        # NumPy values stand in for the JAX arrays that the record declares.
        first_feature, n_features = cast(Array, np.array([feature_range.start, len(feature_range)]))
        features = features._replace(
            first_feature=first_feature,
            n_features=n_features,
            tables=features.tables._replace(request=request),
        )
        buffers = self._workspaces[thread_index], self._best_splits[thread_index]
        self._workspaces[thread_index], best = steps.find_best_splits(
            self.config, (self.state, features), buffers
        )
        self._best_splits[thread_index] = best
        result: BestBinnedSplit = jax.tree.map(np.array, best)
        return result
