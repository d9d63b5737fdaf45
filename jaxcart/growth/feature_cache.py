"""The prepared features of one matrix, shared by all the trees that grow on it."""

import threading
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.growth.features.binning import bin_features
from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.growth.features.sorting import sort_features
from jaxcart.growth.features.sparse_rows import rank_sparse_features
from jaxcart.growth.job import GrowthJob
from jaxcart.growth.strategy import GrowthStrategy
from jaxcart.kernels.splitters.sorting.presorted import PresortedFeatures
from jaxcart.kernels.state import FeatureBlock
from jaxcart.runtime.arrays import AnyArray, pad_to_capacity
from jaxcart.runtime.cancellation import CancellationToken
from jaxcart.runtime.capacities import get_feature_capacity
from jaxcart.runtime.devices import Device, put_on_device


class FeatureCache:
    """Sorts, ranks or bins `X` once for each representation that a strategy asks for.

    It is thread-safe: the first thread that needs a representation computes it, and others wait.
    """

    def __init__(
        self,
        X: AnyArray | sparse.csr_array,
        categorical: NDArray[np.bool_] | None,
        devices: Sequence[Device],
        n_threads: int,
        cancellation: CancellationToken,
    ) -> None:
        self._X, self._categorical = X, categorical
        self._devices, self._n_threads, self._cancellation = devices, n_threads, cancellation
        self._blocks: dict[Hashable, list[PreparedBlock]] = {}
        self._lock = threading.Lock()

    def get_blocks(self, job: GrowthJob, strategy: GrowthStrategy) -> list[PreparedBlock]:
        """Return the feature blocks for `job`, which follows `strategy`.

        Raises MemoryError first if the features and the job's buffers would not fit.
        """
        key = (
            strategy.splitter,
            strategy.backend,
            strategy.binning,
            job.params.random_splitter,
            *job.layout.boundaries,
        )
        with self._lock:
            self._cancellation.raise_if_cancelled()
            job.require_memory(self._devices, include_features=key not in self._blocks)
            if key not in self._blocks:
                self._blocks[key] = self._prepare_blocks(job, strategy)
            blocks = self._blocks[key]
        return self._add_flags(blocks, job, strategy)

    def _prepare_blocks(self, job: GrowthJob, strategy: GrowthStrategy) -> list[PreparedBlock]:
        """Sort, rank or bin the features, as the splitter of `strategy` needs."""
        if isinstance(self._X, sparse.csr_array):
            features = rank_sparse_features(self._X, with_values=job.params.random_splitter)
            device = self._devices[0]
            return [PreparedBlock(device, None, put_on_device(features, device))]
        if strategy.binning is None:
            return sort_features(
                self._X,
                job.layout,
                self._devices,
                is_parallel=strategy.backend == "parallel",
                with_values=job.params.random_splitter,
                n_threads=self._n_threads,
            )
        X, capacity, (device,) = np.asarray(self._X), job.layout.buffer_capacity, self._devices
        tables = bin_features(X, self._categorical, strategy.binning, capacity, self._n_threads)
        first_feature, n_features = np.array([0, X.shape[1]])
        features = FeatureBlock(first_feature, n_features, tables)
        return [PreparedBlock(device, None, put_on_device(features, device))]

    def _add_flags(
        self, blocks: list[PreparedBlock], job: GrowthJob, strategy: GrowthStrategy
    ) -> list[PreparedBlock]:
        """Return `blocks` with the categorical, monotonic and cancellation flags of `job`."""
        capacity, is_parallel = (
            get_feature_capacity(self._X.shape[1]),
            strategy.backend == "parallel",
        )
        categorical, monotonic = (
            None if flags is None else pad_to_capacity(flags, capacity, np.int8)
            for flags in (self._categorical, job.params.monotonic_cst)
        )
        # Only the sorting splitters on a CPU poll the flags: one of their levels can take long.
        is_cancellable = not is_parallel and strategy.splitter != "histogram"
        flags = categorical, monotonic, self._cancellation.flags if is_cancellable else None
        lists_categorical = is_parallel and not job.config.samples_features

        results = []
        for block, feature_range in zip(blocks, job.layout.feature_ranges):
            first_feature, n_features, tables, *_ = block.features
            is_presorted = isinstance(tables, PresortedFeatures)
            if is_presorted and lists_categorical and self._categorical is not None:
                # The parallel backend searches these apart, so that numeric columns stay cheap.
                indices = np.flatnonzero(self._categorical[feature_range])
                indices = indices if len(indices) else np.zeros(1, np.intp)
                tables = tables._replace(
                    categorical_candidates=put_on_device(indices, block.device)
                )
            device_flags = put_on_device(flags, block.device)
            features: FeatureBlock[object] = FeatureBlock._make(
                (first_feature, n_features, tables, *device_flags)
            )
            results.append(block._replace(features=features))
        return results
