"""Running sums for each group in native loops, with one counter for each group.

A position updates only the counter of its own group, so its cost does not depend on the number of
groups. With several outputs it has a group in each, and updates one counter for each output.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcart.kernels.backends.interface import GroupedSum
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import allocate_buffers, tree_add, tree_stack
from jaxcart.kernels.primitives.vectors import MAX_UNROLLED_GATHER

MAX_ONE_HOT_GROUPS = 16  # up to here, adding a one-hot vector is as fast as updating one counter


def allocate_counters[Amount](
    grouped_sum: GroupedSum[Amount], position: Array
) -> tuple[Amount, Amount]:
    """Return zeroed counters for `grouped_sum`, and a zero total of one position's groups.

    The counters are flat, of shape (n_outputs * n_groups,). The total is a scalar, or has shape
    (n_outputs,). `position` is any position, and is used only to trace the shapes.
    """
    group, amount = jax.eval_shape(grouped_sum.get_item, position)
    zero_total = jax.tree.map(lambda limb: jnp.zeros(group.shape, limb.dtype), amount)
    return allocate_buffers(math.prod(group.shape) * grouped_sum.n_groups, amount), zero_total


def add_to_counters[Amount](
    grouped_sum: GroupedSum[Amount], counters: Amount, position: Array
) -> tuple[Amount, Amount]:
    """Add the amount at `position` to the `counters` of its groups.

    Returns the updated counters, and the totals that those groups had before.
    """
    groups, amount = grouped_sum.get_item(position)

    def add_to_counter(counters: Amount, index: Array) -> tuple[Amount, Amount]:
        earlier_total = read_element(counters, index)
        return write_element(counters, index, tree_add(earlier_total, amount)), earlier_total

    def add_for_output(output: Array, carry: tuple[Amount, Amount]) -> tuple[Amount, Amount]:
        counters, earlier_totals = carry
        index = output * grouped_sum.n_groups + read_element(groups, output)
        counters, earlier_total = add_to_counter(counters, index)
        return counters, write_element(earlier_totals, output, earlier_total)

    if groups.ndim == 0:
        return add_to_counter(counters, groups)
    if len(groups) <= MAX_UNROLLED_GATHER:
        earlier_totals = []
        for output, group in enumerate(groups):
            counters, total = add_to_counter(counters, output * grouped_sum.n_groups + group)
            earlier_totals.append(total)
        return counters, tree_stack(earlier_totals)
    carry = counters, allocate_buffers(len(groups), amount)
    return fori_loop(0, len(groups), add_for_output, carry)


def sum_with_counters[Amount](grouped_sum: GroupedSum[Amount], start: Array, stop: Array) -> Amount:
    """Return the totals of `grouped_sum` over `[start, stop)`, of shape (*outputs, n_groups)."""

    def add_position(position: Array, counters: Amount) -> Amount:
        return add_to_counters(grouped_sum, counters, position)[0]

    counters, zero_total = allocate_counters(grouped_sum, start)
    counters = fori_loop(start, stop, add_position, counters)
    return jax.tree.map(lambda flat, total: flat.reshape(*total.shape, -1), counters, zero_total)
