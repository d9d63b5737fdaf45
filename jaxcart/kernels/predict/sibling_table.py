"""The layout in which a CPU traverses dense rows, and the step from a node to its child in it.

Siblings are adjacent, so a step adds a comparison's result to the left child's index. LLVM may turn
a selection between two indices into a branch, which triples the time, but cannot do so with a sum.

The table is a uint64 array. It starts with a word for each tree: the root's slot, and in the high
32 bits the levels of its first pass. Then follow groups of four words: the *links* of two siblings,
and their *tests*. A node's *slot* is the index of its link.

- A link holds the left child's slot in its low 32 bits, then the feature, and in its top bit
  whether missing values go left. A leaf is its own left child, and sends every row left.
- A split's test is its threshold's `to_sortable_bits`, plus that top bit. A leaf's is `LEAF_TEST`
  plus its node index.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.sort_keys import to_sortable_bits
from jaxcart.kernels.traverse import TraversalArrays, get_child_node

SLOTS_PER_PAIR, TEST_OFFSET = 4, 2
FEATURE_SHIFT, MISSING_LEFT_SHIFT = 32, 63  # of a link's fields
LEAF_TEST = np.uint64(2**64 - 2**32)  # above the sortable bits of infinity


class SiblingTable(NamedTuple):
    """The splits of concatenated trees. A root is the only node of its pair."""

    words: Array
    # Only for categorical splits or surrogates. `words` then has just the word of each tree,
    # and a slot is an index into these arrays.
    arrays: TraversalArrays | None


def read_leaf(table: SiblingTable, slot: Array) -> tuple[Array, Array]:
    """Return whether the uint32 `slot` holds a leaf, and if so its node index."""
    if table.arrays is not None:
        return read_element(table.arrays.links, slot)[1] == slot, slot
    link, test = _read_node(table, slot)
    return link.astype(np.uint32) == slot, test.astype(np.uint32)


def _read_node(table: SiblingTable, slot: Array) -> tuple[Array, Array]:
    """Return the link and the test of the node in the low 32 bits of the scalar `slot`."""
    size = len(table.words)
    # With this bit known to be clear, LLVM adds `TEST_OFFSET` within the load instruction.
    index_mask = (2**32 - 1 if size & (size - 1) else size - 1) & ~TEST_OFFSET
    index = slot.astype(np.uint64) & index_mask
    return read_element(table.words, index), read_element(table.words, index + TEST_OFFSET)


def get_child_slot(
    table: SiblingTable, slot: Array, read_feature: Callable[[Array], Array]
) -> Array:
    """Return the slot of the child that one row goes to, in the low 32 bits of an integer.

    `read_feature` maps a uint32 feature index to the row's float64 value or its sortable bits.
    """
    if table.arrays is not None:
        return get_child_node(table.arrays, slot, read_feature)
    link, test = _read_node(table, slot)
    value = read_feature((link >> FEATURE_SHIFT).astype(np.uint32) & 2**31 - 1)
    key = value if value.dtype == np.uint64 else to_sortable_bits(value)
    # Adding the flag wraps the bits of NaN around to 0.
    return link + (key + (link >> MISSING_LEFT_SHIFT) > test)
