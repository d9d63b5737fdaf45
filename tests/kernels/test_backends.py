"""Segment operations that no fit runs in both backends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcart.kernels.backends import ParallelBackend, SequentialBackend
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.runtime.settings import use_kernel_settings

N_LANES = 8
GAINS = np.array([2.0, 9.0, 5.0, 7.0])


@pytest.mark.parametrize(
    "backend",
    [SequentialBackend(), ParallelBackend(N_LANES, len(GAINS), len(GAINS), max_elements=64)],
    ids=["sequential", "parallel"],
)
def test_fill_gain_table_with_indices_computes_only_listed_entries(backend):
    def fill_table(segment):
        count, gains = jnp.int64(len(GAINS)), jnp.asarray(GAINS)

        def compute_entry(index, scratch):
            scan = segment.scan_prefix_sums(
                lambda position: (),
                maximize=lambda position, _: read_element(gains, index) - position,
            )
            return scratch, scan.partial_maximum

        _, table, maximum = segment.fill_gain_table(
            count,
            compute_entry,
            None,
            jnp.zeros(len(GAINS) * N_LANES),
            jnp.array([0, 2]),
        )
        entries = [
            segment.reduce_max(segment.read_gain_table(table, count, jnp.int64(index)))
            for index in range(len(GAINS))
        ]
        # The parallel backend can return only values that are the same in all lanes.
        return segment.write_record(jnp.zeros((2, 5)), 0, jnp.stack([*entries, maximum]))[0]

    with use_kernel_settings():
        result = jax.jit(lambda: backend.run_on_range(jnp.int64(3), N_LANES, fill_table))()
    assert result.tolist() == [2, 0, 5, 0, 5]
