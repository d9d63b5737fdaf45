"""How much work fits in the memory of an accelerator at once."""

import math

from jaxcart.kernels.backends.parallel.backend import SORT_MEMORY_FACTOR, ParallelBackend
from jaxcart.kernels.criteria import SplitEvaluator
from jaxcart.runtime.capacities import get_key_capacity
from jaxcart.runtime.devices import Device
from jaxcart.runtime.memory import get_free_memory

DEFAULT_FREE_BYTES = 2**32  # assumed for a device that does not report its memory
# Temporary buffers for each (column, row) element, limb and output, as measured by
# `python -m benchmarks.launches`.
BYTES_PER_ELEMENT = 64
MAX_ELEMENTS = 2**30  # a sort indexes the elements with 32-bit integers
MIN_EXACT_SIZE_LANES = 2**18  # from here on, a padded column takes as long as a real one


def get_memory_budget(device: Device) -> int:
    """Return the bytes that growth plans to use on `device`: half of its free memory."""
    return (get_free_memory(device) or DEFAULT_FREE_BYTES) // 2


def create_parallel_backend(
    row_capacity: int, n_columns: int, n_candidates: int, evaluator: SplitEvaluator, device: Device
) -> ParallelBackend:
    """Return a backend whose temporary buffers fit in the memory budget of `device`.

    It has `row_capacity` lanes. A feature block has `n_columns` columns, and a node searches
    `n_candidates`. Small sizes are rounded up, so that similar fits share a compilation.
    """
    if row_capacity < MIN_EXACT_SIZE_LANES:
        n_columns, n_candidates = (
            get_key_capacity(count * row_capacity) // row_capacity
            for count in (n_columns, n_candidates)
        )
    element_bytes = BYTES_PER_ELEMENT * evaluator.n_limbs * evaluator.n_outputs
    max_elements = min(
        SORT_MEMORY_FACTOR * max(n_columns, n_candidates) * row_capacity,
        MAX_ELEMENTS,
        2 ** int(math.log2(max(1, get_memory_budget(device) // element_bytes))),
    )
    return ParallelBackend(row_capacity, n_columns, n_candidates, max_elements)
