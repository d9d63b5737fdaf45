"""The limits by which `strategy` sizes batches: trees that grow together, in one frontier.

The kernels treat the roots of a batch as the nodes of its first level, and each (tree, row) pair as
a row. One call then advances all the trees.
"""

from collections.abc import Hashable, Sequence

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.profile import DatasetProfile
from jaxcart.growth.splitter_selection import should_presort

# On a CPU, a batch saves only the millisecond that each fit spends on calls. It must stay in the
# cache, and be large enough to justify a compilation of its own.
MAX_CPU_BATCH_ROWS = 2**16 - 1
MAX_CPU_BATCH_KEYS = 2**21
MIN_CPU_BATCH_SIZE = 8
# Depth-first growth takes a batch's trees in turn, so only their node table must be small.
MAX_DEPTH_FIRST_BATCH_ROWS = 2**17 - 1
MAX_DEPTH_FIRST_BATCH_SIZE = 32

# A level with this many rows keeps any GPU busy for far longer than its kernel launches take.
MAX_DEVICE_BATCH_ROWS = 2**23 - 1
# These include temporary buffers, as measured by `python -m benchmarks.launches`.
BYTES_PER_KEY, BYTES_PER_ROW = 48, 800


def get_max_cpu_batch_size(profile: DatasetProfile) -> int:
    """Return how many trees on the matrix of `profile` fit in a CPU's cache, or 1 if too few do."""
    max_rows = min(MAX_CPU_BATCH_ROWS, MAX_CPU_BATCH_KEYS // (_count_columns(profile) + 2))
    size = max_rows // profile.n_rows
    return size if size >= MIN_CPU_BATCH_SIZE else 1


def get_max_depth_first_batch_size(n_rows: int) -> int:
    """Return how many trees on `n_rows` rows share one node table, and one call's overhead."""
    return max(1, min(MAX_DEPTH_FIRST_BATCH_SIZE, MAX_DEPTH_FIRST_BATCH_ROWS // n_rows))


def get_max_device_batch_size(
    profile: DatasetProfile, params: Hyperparameters, memory_budget: int
) -> int:
    """Return how many trees with `params` fit in `memory_budget` bytes, and at least 1."""
    n_columns = _count_columns(profile)
    if not should_presort(params.max_features, profile.n_features):
        n_columns = 4 * (params.max_features or 0)  # sorting needs more memory than partitioning
    row_bytes = BYTES_PER_ROW + BYTES_PER_KEY * n_columns
    return max(1, min(MAX_DEVICE_BATCH_ROWS, memory_budget // row_bytes) // profile.n_rows)


def _count_columns(profile: DatasetProfile) -> int:
    """Return an upper bound on the sorted columns: a feature with missing values has two."""
    return profile.n_features * (1 + bool(profile.has_missing_values.any()))


def assign_batches(keys: Sequence[Hashable], max_size: int, batches_few: bool) -> list[list[int]]:
    """Return the indices of `keys` in batches of at most `max_size`, each with one distinct key.

    The batches of one key have nearly equal sizes. Unless `batches_few`, the trees of a key that
    occurs only a few times grow one by one.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    batches = []
    for indices in groups.values():
        should_batch = batches_few or 2 * len(indices) > min(max_size, 2 * MIN_CPU_BATCH_SIZE)
        n_batches = -(-len(indices) // max_size) if should_batch else len(indices)
        batches += [indices[first::n_batches] for first in range(n_batches)]
    return batches
