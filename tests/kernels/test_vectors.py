"""The reductions of vectors inside a native function."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcart.kernels.primitives.loops import compile_native
from jaxcart.kernels.primitives.vectors import sum_last_axis
from jaxcart.runtime.settings import use_kernel_settings


@pytest.mark.parametrize("length", [16, 32, 33, 64, 100, 1025])
@use_kernel_settings()
def test_sum_of_any_length_matches_numpy(length):
    values = np.random.default_rng(0).integers(2**50, size=(2, length))
    with jax.default_device("cpu"):
        assert_array_equal(jax.jit(compile_native(sum_last_axis))(values), values.sum(-1))
