"""Preparation of the features for the two sorting splitters.

The presorted splitter gets sorted keys: each value's rank and row in one integer. The node-sort
splitter gets each row's rank, and sorts those itself. The random splitter also needs the values.
NumPy does the sorting for the sequential backend, and XLA otherwise.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcart.growth.features import host_sort
from jaxcart.growth.features.layout import BlockLayout, PreparedBlock
from jaxcart.kernels.backends.parallel import device_sort
from jaxcart.kernels.primitives.sort_keys import PARTITION_CHUNK_SIZE, SortedColumns
from jaxcart.kernels.splitters.sorting.node_sort import RankedFeatures
from jaxcart.kernels.splitters.sorting.presorted import PresortedFeatures
from jaxcart.kernels.state import FeatureBlock
from jaxcart.runtime.arrays import AnyArray, NumpyArray, allocate_aligned_zeros, pad_to_capacity
from jaxcart.runtime.capacities import get_feature_capacity
from jaxcart.runtime.devices import Device, put_on_device
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.threads import map_threads

MAX_HOST_SORT_ELEMENTS = 2**16  # short columns are sorted together, up to what stays in the cache
MAX_GROUP_ELEMENTS = 2**20  # in the columns that a thread transposes, and may copy, at a time
MAX_DEVICE_SORT_ELEMENTS = 2**24  # in the columns that an accelerator sorts at once


@use_kernel_settings()
def sort_features(
    X: AnyArray,
    layout: BlockLayout,
    devices: Sequence[Device],
    *,
    is_parallel: bool,
    with_values: bool = False,
    n_threads: int = 1,
) -> list[PreparedBlock]:
    """Sort or rank the columns of `X`, and return the blocks of `layout` on `devices` in turn.

    `is_parallel` selects the backend that will read them. `with_values` adds the feature values.
    """
    ranges = layout.feature_ranges
    block_devices = [devices[index % len(devices)] for index in range(layout.n_blocks)]
    buffers: Sequence[AnyArray]
    if is_parallel:
        buffers = [_sort_on_device(X, layout, *block) for block in zip(ranges, block_devices)]
    else:
        buffers = _sort_on_host(np.asarray(X), layout, n_threads)
    blocks = []
    for index, (features, device) in enumerate(zip(ranges, block_devices)):
        values = None
        if with_values:
            values = allocate_aligned_zeros(layout.buffer_capacity, np.float64)
            _view_columns(values, layout)[: features.stop - features.start] = X[:, features].T
        arrays = _create_block(layout, features, buffers[index], values, is_parallel)
        blocks.append(PreparedBlock(device, *put_on_device(arrays, device)))
    return blocks


def sort_traced_features(
    X: jax.Array, layout: BlockLayout, *, is_parallel: bool, with_values: bool = False
) -> tuple[SortedColumns | None, FeatureBlock]:
    """Return the arrays of `sort_features` for a single block, within the program being traced."""
    (features,), values = layout.feature_ranges, None
    if with_values:
        values = jnp.pad(X.T.astype(float), [(0, 0), (0, PARTITION_CHUNK_SIZE)]).ravel()
    buffer = _sort_on_device(X, layout, features, None)
    return _create_block(layout, features, buffer, values, is_parallel)


def sort_targets(y: AnyArray, device: Device | None, *, is_parallel: bool) -> SortedColumns | None:
    """Return the sorted keys of each column of `y`, for a criterion that needs medians.

    They are placed on `device`, which is None if `y` is being traced.
    """
    layout = BlockLayout.create(len(y), np.zeros(y.shape[1], bool), 1, is_presorted=True)
    if device is None:
        return sort_traced_features(jnp.asarray(y), layout, is_parallel=is_parallel)[0]
    return sort_features(y, layout, [device], is_parallel=is_parallel)[0].columns


def _view_columns(buffer: NumpyArray, layout: BlockLayout) -> NumpyArray:
    """Return a (column, row) view of a block's flat `buffer`."""
    n_columns = len(buffer) // layout.stride
    return buffer[: n_columns * layout.stride].reshape(n_columns, -1)[:, : layout.n_rows]


def _create_block(
    layout: BlockLayout,
    features: slice,
    buffer: AnyArray,
    values: AnyArray | None,
    is_parallel: bool,
) -> tuple[SortedColumns | None, FeatureBlock]:
    """Wrap the `buffer` of keys or ranks, and the `values`, of the block that has `features`."""
    count = features.stop - features.start
    missing_first = layout.get_missing_first_features(features)
    scalars = np.array([features.start, count, layout.stride, count + len(missing_first), 0])
    first_feature, n_features, stride, n_columns, first_slot = scalars
    if not layout.is_presorted:
        ranked = RankedFeatures._make((stride, values, buffer, None))
        return None, FeatureBlock(first_feature, n_features, ranked)

    column_indices = column_features = None
    if layout.has_missing_values.any():
        # Two entries for each feature: its first column, and its missing-first one if it has one.
        indices = np.arange(count).repeat(2)
        indices[2 * missing_first + 1] = count + np.arange(len(missing_first))
        capacity = 2 * get_feature_capacity(layout.max_block_features)
        column_indices = pad_to_capacity(indices, capacity, np.int32)
        if is_parallel:  # it searches column by column, since it cannot skip a repeated entry
            owners = np.append(np.arange(count), missing_first)
            column_features = pad_to_capacity(owners, capacity, np.int32)
    tables = PresortedFeatures._make((stride, values, column_indices, column_features, None))
    columns = SortedColumns._make((buffer, stride, n_columns, first_slot))
    return columns, FeatureBlock(first_feature, n_features, tables)


def _sort_on_device(
    X: AnyArray, layout: BlockLayout, features: slice, device: Device | None
) -> jax.Array:
    """Return the buffer of the block that has `features`, computed by XLA on `device` if given."""
    count = features.stop - features.start
    column_features = np.append(np.arange(count), layout.get_missing_first_features(features))
    block_matrix = X[:, features] if layout.n_blocks > 1 else X
    return device_sort.sort_on_device(
        block_matrix if device is None else jax.device_put(block_matrix, device),
        column_features,
        np.arange(len(column_features)) >= count,
        capacity=layout.buffer_capacity,
        batch_size=min(len(column_features), max(1, MAX_DEVICE_SORT_ELEMENTS // layout.n_rows)),
        by_row=not layout.is_presorted,
    )


def _sort_on_host(X: NumpyArray, layout: BlockLayout, n_threads: int) -> list[NumpyArray]:
    """Return the buffer of each block of `layout`, computed by NumPy on up to `n_threads`."""
    n_rows, n_features = X.shape
    dtype = np.uint64 if layout.is_presorted else np.uint32
    buffers = [
        allocate_aligned_zeros(layout.buffer_capacity, dtype) for _ in range(layout.n_blocks)
    ]
    n_threads = host_sort.limit_thread_count(n_threads, X.size)
    columns_per_sort = max(1, MAX_HOST_SORT_ELEMENTS // n_rows)
    # Columns are transposed in groups: 8 values fill a cache line, and 64 take half as long.
    group_size = min(max(8, min(64, MAX_GROUP_ELEMENTS // n_rows)), -(-n_features // n_threads))
    group_size = max(group_size, columns_per_sort)

    def sort_group(task: tuple[NumpyArray, slice, int]) -> None:
        buffer, features, start = task
        stop, columns = min(start + group_size, features.stop), _view_columns(buffer, layout)
        destination = columns[start - features.start : stop - features.start]
        keys = destination if layout.is_presorted else np.empty(destination.shape, np.uint64)
        host_sort.copy_transposed(X[:, start:stop], keys.view(np.float64))
        for first_column in range(0, len(keys), columns_per_sort):
            batch = slice(first_column, first_column + columns_per_sort)
            if layout.is_presorted:
                host_sort.sort_columns(keys[batch])
            else:
                host_sort.rank_columns(keys[batch], destination[batch])
        missing_first = layout.get_missing_first_features(features)
        for column, feature in enumerate(missing_first, features.stop - features.start):
            if start <= features.start + feature < stop:
                host_sort.copy_missing_first(columns[feature], columns[column])

    tasks = [
        (buffer, features, start)
        for buffer, features in zip(buffers, layout.feature_ranges)
        for start in range(features.start, features.stop, group_size)
    ]
    map_threads(sort_group, tasks, n_threads)
    return buffers if layout.is_presorted else _downcast_ranks(buffers)


def _downcast_ranks(buffers: list[NumpyArray]) -> list[NumpyArray]:
    """Return the `buffers` of ranks in 8 or 16 bits if they fit: small nodes read them at random.

    The ranks then start at 0. That rank is reserved only if values are missing, and a missing
    value's rank never fits.
    """
    max_rank = max(int(buffer.max()) for buffer in buffers)
    if max_rank > 2**16:
        return buffers
    dtype = np.uint8 if max_rank <= 2**8 else np.uint16
    results = [allocate_aligned_zeros(len(buffer), dtype) for buffer in buffers]
    for buffer, result in zip(buffers, results):
        np.subtract(buffer, 1, out=result, casting="unsafe")
    return results
